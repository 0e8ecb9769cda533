"""What becomes of each request inside vLLM's engine core, whose scheduler asserts on a wrong report."""

import socket
from dataclasses import replace

import pytest
import torch

pytest.importorskip("vllm.v1", reason="this needs vLLM: tools/run vllm newest")

from vllm.lora.request import LoRARequest

import pdfsm
from pdfsm.engine.fingerprint import fingerprint
from pdfsm.engine.handover import HandOver, Place, Ticket
from pdfsm.engine.hooks import wrap
from tests.engine import peers
from tests.hosts.vllm.engine_core import PDFSM, until
from tests.hosts.vllm.model_stand_in import Layer, histories, values
from tests.hosts.vllm.pairs import (
    PACKED,
    PREFILL,
    TOKEN_BYTES,
    await_claims,
    ending,
    offer,
    paired,
    ranks,
    refusal,
    save_model,
    serve,
)
from tests.ops.probes import free_ports

pytest_plugins = ["tests.hosts.vllm.pairs"]
PROMPT = range(100, 140)
NAMED = {"settings": {"model_id": peers.MODEL_ID}}


def is_untouched(engine):
    return not any(shard.tensor.any() for worker in engine.workers for _, shard in worker.shards.values())


@pytest.mark.parametrize(
    "other",
    [{"layers": [replace(PACKED, isa="neon")]}, {"block_size": 32}, {"layers": [Layer()]}],
    ids=["packing", "block-size", "backend"],
)
def test_a_cache_that_means_something_else_is_never_loaded(start, log, other):
    prefill, decode = start([PACKED], None, other, layout="LBHNC")
    assert "layout_mismatch" in refusal(prefill, decode, log) and is_untouched(decode)


def test_a_full_prefix_hit_loads_nothing_and_frees_prefill(start):
    prefill, decode = start()
    for name in "first", "again":
        assert serve(prefill, decode, name, range(33)) == 1
    assert (
        prefill.count("transfers", "send", "done") == 2 and prefill.count("bytes", "send") == 33 * TOKEN_BYTES
    )


@pytest.mark.parametrize("rejected", [False, True])
def test_a_request_that_was_never_scheduled_frees_prefill_in_one_decode_step(start, rejected):
    prefill, decode = start()
    params = offer(prefill, "r", PROMPT)
    decode.add("r", [0] if rejected else PROMPT, params, fields={"abort_immediately": rejected})
    decode.core.abort_requests(["r"])
    decode.step()
    until(lambda: prefill.is_idle, prefill)
    assert serve(prefill, decode, "r", PROMPT) == 1


def test_an_abort_during_the_load_frees_both_sides(start):
    prefill, decode = start()
    decode.add("r", PROMPT, offer(prefill, "r", PROMPT))
    decode.step()
    decode.core.abort_requests(["r"])
    assert not decode.is_idle
    until(lambda: decode.is_idle, decode)  # Prefill has not stepped, so only the abort can end this load.
    until(lambda: prefill.is_idle, prefill)
    assert serve(prefill, decode, "r", PROMPT) == 1


def test_an_aborted_prefill_holds_nothing(engine):
    prefill = engine("kv_producer")
    prefill.add("r", range(100), PREFILL)
    prefill.step()
    prefill.core.abort_requests(["r"])
    assert prefill.is_idle


def test_a_preempted_request_is_not_loaded_again(start):
    prefill, decode = start()
    decode.add("r", PROMPT, offer(prefill, "r", PROMPT), 6)
    until(lambda: decode.tokens.get("r"), prefill, decode)
    assert decode.core.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert ending("r", decode, prefill) == "length"
    assert decode.computed["r"] > len(PROMPT) and decode.count("transfers", "load", "done") == 1


def test_another_prompt_fails_even_before_it_has_blocks_and_is_then_recomputed(start):
    prefill, decode = start(transfer=PDFSM | {"kv_load_failure_policy": "recompute"})
    with decode.full():
        decode.add("r", range(40), offer(prefill, "r", PROMPT))
        until(lambda: prefill.is_idle and decode.count("transfers", "load", "failed"), prefill, decode)
    assert ending("r", decode) == "length" and decode.computed["r"] == 40


def test_losing_prefill_fails_the_load_on_all_ranks(start):
    prefill, decode = start(decode=ranks(2) | {"settings": {"bootstrap_timeout_s": 3600}})
    params = offer(prefill, "r", PROMPT)
    prefill.close()
    decode.add("r", PROMPT, params)
    assert ending("r", decode) == "error"


def test_bad_parameters_fail_their_request_alone(start, log):
    prefill, decode = start()
    params = offer(prefill, "r", PROMPT)
    for name, value in [("remote_host", None), ("remote_port", "x"), ("remote_request_id", 5)]:
        decode.add(name, range(3), params | {name: value})
        assert ending(name, decode) == "error" and f"not {value!r}" in log.messages[-1]
    for at, plain in enumerate((None, {}, {"do_remote_prefill": False})):
        decode.add(str(at), range(3), plain)
        assert ending(str(at), decode) == "length"
    assert log.text.count("names no prefill") == 1
    decode.add("r", PROMPT, params)
    assert ending("r", decode, prefill) == "length" and decode.computed["r"] == 1


def test_a_client_may_choose_any_request_id(start):
    assert serve(*start(), "a long \N{SNOWMAN}\n%s" * 500, PROMPT) == 1


def test_the_wrong_role_computes_locally_and_says_so(start, log):
    prefill, decode = start()
    assert offer(decode, "r", PROMPT) is None and "needs kv_role=kv_producer" in log.text
    prefill.add("r", PROMPT, {"do_remote_prefill": True})
    assert ending("r", prefill) == "length" and "needs kv_role=kv_consumer" in log.text


def test_samples_that_share_a_prefill_fetch_it_once(start):
    prefill, decode = start()
    params = offer(prefill, "r", PROMPT)
    for name in "0_r", "1_r":
        decode.add(name, PROMPT, params)
    assert [ending(name, decode, prefill) for name in ("0_r", "1_r")] == ["length"] * 2
    assert decode.computed == {"0_r": 1, "1_r": len(PROMPT)}


def test_every_sample_of_every_prompt_loads_its_own_prefill(start):
    def ids(call, suffix):
        return [f"{sample}_cmpl-{call}-{index}-{suffix}{index}" for index in range(2) for sample in range(2)]

    (prefill, decode), prompts = start(), [range(5), range(5), range(20, 27), range(20, 27)]
    params = [offer(prefill, *each) for each in zip(ids("x-1", "1234567"), prompts, strict=True)][1]
    for each in zip(ids("y", "abcdef0"), prompts, strict=True):
        decode.add(*each, params)
    until(lambda: len(decode.endings) == 4 and prefill.is_idle, prefill, decode)
    assert list(decode.computed.values()) == [1] * 4


def test_engines_in_both_roles_serve_each_other(engine):
    first, second = engine("kv_both", **ranks(2)), engine("kv_both")
    assert serve(first, second, "there", PROMPT) == serve(second, first, "back", range(7)) == 1


def test_data_parallel_engines_and_their_endpoints_get_ports_of_their_own(engine):
    port = free_ports(8)
    settings = {"port": port, "metrics_port": port + 2, "host_memory_bytes": 1 << 20}
    engines = [engine("kv_both", settings=settings, parallel={"data_parallel_index": at}) for at in range(2)]
    assert [offer(each, "r", PROMPT)["remote_port"] - port for each in engines] == [0, 1]
    halves = [each.half for each in engines]
    ends = [
        end for each in halves for end in (each.sending.sender, each.loading.receiver, each.early.receiver)
    ]
    assert [each.metrics_port - port for each in ends] == [*range(2, 8)]


def test_a_prefill_that_gave_loopback_for_another_machine_is_named(start, log):
    prefill, decode = start()
    params = offer(prefill, "r", PROMPT) | {"remote_port": 1}  # As seen from another machine.
    decode.add("r", PROMPT, params)
    assert ending("r", decode) == "error"
    assert "has given 127.0.0.1:1 as its address: there, set VLLM_HOST_IP" in log.text


def test_a_decode_on_loopback_tells_that_another_machine_cannot_reach_it(start, log):
    prefill, decode = start()
    decode.add(
        "r", PROMPT, offer(prefill, "r", PROMPT) | {"remote_host": "192.0.2.1"}
    )  # It is never dialled.
    assert ending("r", decode) == "error"
    assert "cannot reach this decode at 127.0.0.1: set VLLM_HOST_IP" in log.text


def test_a_repeated_decode_call_does_not_wait_for_the_claim_timeout(start):
    prefill, decode = start(enable_prefix_caching=False)
    assert serve(prefill, decode, "r", PROMPT) == 1
    decode.add("again", PROMPT, prefill.endings["r"][1])
    assert ending("again", decode, prefill) == "error"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"image": ("name", 1)}, {"image": ("name", 2)}),
        ({"fields": {"prompt_embeds": torch.zeros(40, 4)}}, {"fields": {"prompt_embeds": torch.eye(40, 4)}}),
        ({"fields": {"lora_request": LoRARequest("a", 1, "a")}}, {}),
    ],
    ids=["image", "embeddings", "lora"],
)
def test_equal_tokens_are_told_apart_by_what_else_the_model_saw(start, ours, theirs):
    prefill, decode = start(enable_prefix_caching=False)
    for name, options, outcome in ("same", ours, "length"), ("other", theirs, "error"):
        decode.add(name, PROMPT, offer(prefill, name, PROMPT, **ours), **options)
        assert ending(name, decode, prefill) == outcome


def test_the_same_weights_and_image_pair_from_two_paths_and_other_weights_do_not(engine, tmp_path):
    prefill = engine("kv_producer")
    for seed, outcome in enumerate(("length", "error")):
        decode = engine("kv_consumer", folder=save_model(tmp_path / str(seed), seed))
        params = offer(prefill, outcome, PROMPT, image=("salted with one path", 1))
        decode.add("r", PROMPT, params, image=("salted with another", 1))
        assert ending("r", decode, prefill) == outcome
    assert is_untouched(decode)


def test_with_a_secret_decode_dials_only_what_a_prefill_signed(start):
    prefill, decode = start(settings={"secret": "shared"})
    with socket.create_server(("127.0.0.1", 0)) as bait:
        port, params = bait.getsockname()[1], offer(prefill, "r", PROMPT)
        named = {"do_remote_prefill": True, "transfer_id": "x", "remote_bootstrap_addr": f"127.0.0.1:{port}"}
        for name, forged in ("port", params | {"remote_port": port}), ("named", named), ("r", params):
            decode.add(name, PROMPT, forged)
            assert ending(name, decode, prefill) == ("length" if name == "r" else "error")
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_the_variable_turns_off_trust_in_a_transfer_id(start, log, monkeypatch):
    monkeypatch.setenv("PDFSM_TRUST_TRANSFER_ID", "0")
    prefill, decode = start()
    decode.add("r", PROMPT, paired(prefill, "x")[1])
    assert ending("r", decode) == "error" and "trust_transfer_id" in log.text


def test_the_request_s_priority_reaches_the_receiver(start):
    (prefill, decode), seen = start(scheduling_policy="priority"), []
    wrap(decode.half.loading.receiver, "receive", lambda call, *a, **k: (seen.append(k), call(*a, **k)))
    decode.add("r", PROMPT, offer(prefill, "r", PROMPT), fields={"priority": -5})
    assert ending("r", decode, prefill) == "length" and [each["priority"] for each in seen] == [5]


def test_a_request_that_vllm_will_compute_whole_holds_no_blocks_of_prefill_meanwhile(start):
    prefill, decode = start()
    with decode.full():
        decode.add("r", PROMPT, offer(prefill, "r", PROMPT), prompt_logprobs=1)
        until(lambda: prefill.is_idle, prefill, decode)
    assert ending("r", decode) == "length" and decode.computed["r"] == len(PROMPT)
    assert prefill.count("transfers", "send", "done") == 1 and not prefill.count("bytes", "send")


def test_blocks_are_held_while_decode_queues_beyond_the_claim_timeout(start):
    prefill, decode = start(prefill={"settings": {"claim_timeout_s": 0.2}})
    with decode.full():
        decode.add("queued", PROMPT, offer(prefill, "queued", PROMPT))
        until(lambda: not prefill.half.sending.sender.is_unclaimed(*prefill.half.sending._live), decode)
        await_claims(prefill, decode)
        offer(prefill, "abandoned", range(40))
        until(lambda: prefill.count("transfers", "send", "expired"), prefill, decode)
        assert list(prefill.core.scheduler.requests) == ["queued"]
    assert ending("queued", decode, prefill) == "length" and decode.computed["queued"] == 1


def test_blocks_that_nobody_asks_for_give_way_to_waiting_requests(engine, monkeypatch):
    monkeypatch.setattr("pdfsm.hosts.vllm._offers._STARVED_LEASE_SHARE", 0)
    prefill = engine("kv_producer")
    offer(prefill, "abandoned", PROMPT)
    with prefill.full():
        prefill.step()
        assert "abandoned" in prefill.core.scheduler.requests
        prefill.add("waiting", range(20))
        assert ending("waiting", prefill) == "length"


def plain_cache():
    """With pages of 8, and only the canonical names."""
    pool = torch.rand(4, 2, 8, 8, 4, 16)
    return pdfsm.KVCache.from_layers(pool[:, 0], pool[:, 1]), pool


def from_another_engine(sender):
    sender.register("r", 7)
    return HandOver("127.0.0.1", sender.port, Ticket.of_rooms(7)).params(peers.CONFIG)


@pytest.mark.parametrize("senders", [1, 2])
def test_another_engine_gets_keys_values_and_the_first_token(engine, senders):
    prefill, (cache, pool), pages = (
        engine("kv_producer", **NAMED, **ranks(senders)),
        plain_cache(),
        [3, 0, 2, 7, 5],
    )
    source = HandOver.from_params(offer(prefill, "r", PROMPT), peers.CONFIG, False)
    with pdfsm.KVReceiver(cache, peers.CONFIG) as receiver:
        mark = fingerprint(list(PROMPT))
        receiver.register("r", source.source(Place(), mark), fingerprint=mark)
        receiver.receive("r", pages, len(PROMPT))
        assert peers.ending(receiver, prefill.step).first_token == pdfsm.FirstToken(*prefill.tokens["r"])
    ids = torch.arange(4 * 32).view(4, 2, 16)
    for layer in range(4):
        computed = torch.stack([values(each, layer, ids) for each in histories(PROMPT)]).float()
        assert torch.equal(pool[layer][:, pages].flatten(1, 2), computed.permute(2, 0, 1, 3))


def test_a_packed_backend_is_refused_by_name_before_any_write(engine):
    decode = engine("kv_consumer", [PACKED] * 4, layout="LBHNC", **NAMED)
    with pdfsm.KVSender(plain_cache()[0], peers.CONFIG) as sender:
        decode.add("r", PROMPT, from_another_engine(sender))
        sender.send("r", range(5), len(PROMPT))
        detail = peers.ending(sender, decode.step).detail
    assert "only the receiver holds vLLM's packed CPU_ATTN amx blocks" in detail
    assert ending("r", decode) == "error" and is_untouched(decode)


def test_a_request_that_ends_without_a_load_lets_a_prefill_at_work_finish(engine):
    decode = engine("kv_consumer", **NAMED, **ranks(2))
    decode.add("cached", range(17))
    ending("cached", decode)
    with pdfsm.KVSender(plain_cache()[0], peers.CONFIG) as sender:
        decode.add("r", range(17), from_another_engine(sender))
        assert ending("r", decode) == "length" and not decode.is_idle
        sender.send("r", [0, 1, 2], 17)
        assert peers.ending(sender, decode.step) == pdfsm.Succeeded("r")
        until(lambda: decode.is_idle, decode)
