"""What vLLM demands of a connector, over real endpoints."""

import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import pdfsm
from pdfsm.engine.fingerprint import fingerprint
from pdfsm.engine.handover import HandOver, Place, Ticket
from tests.cluster import until
from tests.engine import checkpoints, peers
from tests.hosts.vllm.engine import BLOCKS, CONTENT, Engine, Model
from tests.ops.probes import free_ports

PROMPT = range(100, 119)
CPU = Model(backend="CPU_ATTN", isa="amx", order="LBHNC")
MLA = Model(backend="FLASHMLA", spec="MLAAttentionSpec", heads=1)


@pytest.fixture
def prefill(cluster):
    # Blocks must come back because decode said so, not because time ran out.
    return Engine(cluster, "kv_producer", claim_timeout_s=3600)


@pytest.fixture
def decode(cluster):
    return Engine(cluster, "kv_consumer")


def settle(*engines):
    until(lambda: not any(engine.sending or engine.loading for engine in engines), *engines)


def transfer(prefill, decode, request_id="r", prompt=PROMPT, cached_tokens=0):
    request = decode.add(request_id, prompt, prefill.prefill(request_id, prompt))
    assert decode.schedule(request, cached_tokens) == len(prompt) - cached_tokens
    settle(prefill, decode)
    return request


def is_served(prefill, decode, *arguments):
    request = transfer(prefill, decode, *arguments)
    return decode.outcomes[request.request_id] == "loaded" and not decode.wrong_positions(request)


def test_only_what_decode_lacks_is_loaded(cluster, path):
    prefill, decode = (Engine(cluster, role, **path) for role in ("kv_producer", "kv_consumer"))
    request = transfer(prefill, decode, cached_tokens=8)
    assert decode.outcomes == {"r": "loaded"}
    assert decode.wrong_positions(request) == set(range(8))


@pytest.mark.parametrize(
    ("source", "senders", "destination", "receivers"),
    [
        pytest.param(Model(), 2, Model("FLASHINFER", order="LBHNC", block_size=8), 1, id="other-backend"),
        pytest.param(Model(block_size=8, kernel_block_size=2), 1, Model(order="LHBNC"), 2, id="split-blocks"),
        pytest.param(Model(order="BLHNC"), 1, Model(), 1, id="cross-layer"),
        pytest.param(Model(), 4, Model(), 2, id="replicated-heads"),
        pytest.param(CPU, 1, CPU, 2, id="opaque"),
        pytest.param(MLA, 2, MLA, 1, id="mla"),
    ],
)
def test_layouts_and_tensor_parallel_sizes(cluster, source, senders, destination, receivers):
    prefill = Engine(cluster, "kv_producer", source, senders)
    assert is_served(prefill, Engine(cluster, "kv_consumer", destination, receivers))


@pytest.mark.parametrize(
    "other",
    [replace(CPU, isa="neon"), replace(CPU, block_size=8), Model(), replace(CPU, name="other")],
    ids=["packing", "block-size", "backend", "model"],
)
def test_a_cache_that_means_something_else_is_never_loaded(cluster, other):
    decode = Engine(cluster, "kv_consumer", other)
    transfer(Engine(cluster, "kv_producer", CPU, claim_timeout_s=3600), decode)
    assert decode.outcomes == {"r": "failed"}
    assert decode.on_workers(lambda worker: any(each.any() for each in worker.tensors.values())) == [False]


def test_blocks_are_held_while_decode_queues_beyond_the_claim_timeout(cluster, decode):
    def states(worker):
        loading = worker.connector._worker.loading
        return [loading.receiver.status(each) for each in loading._live]

    prefill = Engine(cluster, "kv_producer", claim_timeout_s=0.2)
    request = decode.add("queued", PROMPT, prefill.prefill("queued", PROMPT))
    until(lambda: decode.on_workers(states) == [["Bootstrapped"]], decode)
    prefill.prefill("abandoned", PROMPT)
    until(lambda: "abandoned" not in prefill.sending, prefill, decode)
    assert prefill.sending == {"queued"}
    decode.schedule(request)
    settle(prefill, decode)
    assert decode.outcomes["queued"] == "loaded" and not decode.wrong_positions(request)


def test_a_full_prefix_hit_loads_nothing_and_frees_prefill(prefill, decode):
    request = decode.add("r", range(17), prefill.prefill("r", range(17)))
    assert decode.schedule(request, cached_tokens=16) == 0
    until(lambda: not prefill.sending, prefill, decode)
    assert prefill.on_workers(lambda worker: worker.connector.get_kv_connector_stats().data["send done"]) == [
        [1]
    ]


@pytest.mark.parametrize("rejected", [False, True])
def test_a_request_that_was_never_scheduled_frees_prefill_in_one_decode_step(prefill, decode, rejected):
    request = decode.add("r", [0] if rejected else PROMPT, prefill.prefill("r", PROMPT), rejected)
    assert decode.finish(request, "abort") is None
    decode.poll()
    settle(prefill)
    assert is_served(prefill, decode, "r")


def test_an_abort_during_the_load_is_reported_once(prefill, decode):
    request = decode.add("r", PROMPT, prefill.prefill("r", PROMPT))
    decode.schedule(request)
    decode.poll()
    decode.finish(request, "abort")
    settle(decode)  # Prefill has not stepped, so only the abort can end this load.
    assert decode.outcomes == {"r": "failed"}
    settle(prefill)
    assert is_served(prefill, decode, "r")


def test_an_aborted_prefill_holds_nothing(prefill):
    assert prefill.prefill("r", PROMPT, "abort") is None
    assert not prefill.sending


def test_a_preempted_request_is_not_loaded_again(prefill, decode):
    request = transfer(prefill, decode)
    assert decode.schedule(request, cached_tokens=len(PROMPT)) == 0
    request.blocks = []
    assert decode.schedule(request) == 0
    decode.finish(request, "stop")
    assert is_served(prefill, decode, "next")


def test_another_prompt_fails_even_before_it_has_blocks_and_is_then_recomputed(prefill, decode):
    request = decode.add("r", range(len(PROMPT)), prefill.prefill("r", PROMPT))
    until(lambda: not prefill.sending, prefill, decode)
    assert is_served(prefill, decode, "next")
    decode.schedule(request)
    settle(decode)
    assert decode.outcomes["r"] == "failed"
    assert decode.schedule(request) == 0


@pytest.mark.parametrize("ending", ["kill", "shutdown"])
def test_losing_prefill_fails_the_load(cluster, prefill, ending):
    decode = Engine(cluster, "kv_consumer", ranks=2, bootstrap_timeout_s=3600)
    params = prefill.prefill("r", PROMPT)
    prefill.poll()
    if ending == "kill":
        prefill.side.kill()
    else:
        prefill.connector.shutdown()
        prefill.on_workers(lambda worker: worker.connector.shutdown())
    decode.schedule(decode.add("r", PROMPT, params))
    settle(decode)
    assert decode.outcomes == {"r": "failed"}


def test_bad_parameters_fail_their_request_alone(prefill, decode, caplog):
    params = prefill.prefill("r", PROMPT)
    for name, value in [("remote_host", None), ("remote_port", "x"), ("remote_request_id", 5)]:
        decode.schedule(decode.add(name, range(3), params | {name: value}))
        settle(decode)
        assert decode.outcomes[name] == "failed"
        assert f"not {value!r}" in caplog.messages[-1]
    for plain in None, {}, "text", {"do_remote_prefill": False}:
        assert decode.schedule(decode.add("plain", range(3), plain)) == 0
    decode.schedule(decode.add("r", PROMPT, params))
    settle(prefill, decode)
    assert decode.outcomes["r"] == "loaded"


def test_a_client_may_choose_any_request_id(prefill, decode):
    assert is_served(prefill, decode, "a long \N{SNOWMAN}\n%s" * 500)


def test_the_wrong_role_computes_locally_and_says_so(prefill, decode, caplog):
    assert decode.prefill("r", PROMPT) is None
    assert "needs kv_role=kv_producer" in caplog.text
    assert prefill.schedule(prefill.add("r", PROMPT, {"do_remote_prefill": True})) == 0
    assert "needs kv_role=kv_consumer" in caplog.text


def test_samples_that_share_a_prefill_fetch_it_once(prefill, decode):
    params = prefill.prefill("r", PROMPT)
    samples = [decode.add(f"{index}_r", PROMPT, params) for index in range(2)]
    assert [decode.schedule(sample) for sample in samples] == [len(PROMPT), 0]
    settle(prefill, decode)
    assert decode.outcomes == {"0_r": "loaded"}


def test_engines_in_both_roles_serve_each_other(cluster):
    first, second = Engine(cluster, "kv_both", ranks=2), Engine(cluster, "kv_both")
    assert is_served(first, second, "there")
    assert is_served(second, first, "back", range(7))


def test_data_parallel_engines_answer_on_their_own_ports(cluster, decode):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    engines = [Engine(cluster, "kv_producer", dp_index=3, port=port - 3), Engine(cluster, "kv_producer")]
    prompts = [range(9), range(50, 60)]
    params = [engine.prefill("r", prompt) for engine, prompt in zip(engines, prompts, strict=True)]
    assert params[0]["remote_port"] == port != params[1]["remote_port"]
    requests = [decode.add(str(index), prompts[index], params[index]) for index in range(2)]
    for request in requests:
        decode.schedule(request)
    settle(decode, *engines)
    assert not any(decode.wrong_positions(request) for request in requests)


def test_every_sample_of_every_prompt_loads_its_own_prefill(prefill, decode):
    def ids(call, suffix):
        return [f"{sample}_cmpl-{call}-{index}-{suffix}{index}" for index in range(2) for sample in range(2)]

    prompts = [range(5), range(5), range(20, 27), range(20, 27)]
    params = [prefill.prefill(*each) for each in zip(ids("x-1", "1234567"), prompts, strict=True)][1]
    requests = [decode.add(*each, params) for each in zip(ids("y", "abcdef0"), prompts, strict=True)]
    assert [decode.schedule(each) for each in requests] == [5, 5, 7, 7]
    settle(prefill, decode)
    assert set(decode.outcomes.values()) == {"loaded"}
    assert not any(map(decode.wrong_positions, requests))


def test_a_repeated_decode_call_does_not_wait_for_the_claim_timeout(cluster, prefill):
    decode, params = Engine(cluster, "kv_consumer", claim_timeout_s=3600), prefill.prefill("r", PROMPT)
    for request_id in "first", "again":
        decode.schedule(request := decode.add(request_id, PROMPT, params))
        settle(prefill, decode)
        decode.finish(request, "stop")
    assert decode.outcomes == {"first": "loaded", "again": "failed"}


def test_blocks_that_nobody_asks_for_give_way_to_waiting_requests(cluster):
    prefill = Engine(cluster, "kv_producer", claim_timeout_s=3600)
    prefill.on_workers(lambda worker: setattr(worker.connector._worker.sending, "_starved_lease_s", 0))
    prefill.prefill("abandoned", PROMPT)
    prefill.poll()
    assert prefill.sending
    prefill.add("waiting", PROMPT, None)
    settle(prefill)


def image(pixel, identifier="hash"):
    names = {"identifier": identifier, "mm_hash": identifier, "mm_position": SimpleNamespace(offset=2)}
    data = {"pixel_values": SimpleNamespace(data=torch.full((3, 8), pixel))}
    return {"mm_features": [SimpleNamespace(data=data, **names)]}


def adapter(name):
    return {
        "lora_request": SimpleNamespace(lora_name=name, lora_int_id=1, lora_path=name, load_inplace=False)
    }


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (image(1), image(2)),
        ({"prompt_embeds": torch.zeros(19, 4)}, {"prompt_embeds": torch.eye(19, 4)}),
        (adapter("a"), {}),
    ],
    ids=["image", "embeddings", "lora"],
)
def test_equal_tokens_are_told_apart_by_what_else_the_model_saw(prefill, decode, ours, theirs):
    for name, fields in ("same", ours), ("other", theirs):
        decode.schedule(decode.add(name, PROMPT, prefill.prefill(name, PROMPT, **ours), **fields))
        settle(prefill, decode)
    assert decode.outcomes == {"same": "loaded", "other": "failed"}


def test_with_a_secret_decode_dials_only_what_a_prefill_signed(cluster):
    prefill, decode = (Engine(cluster, role, secret="shared") for role in ("kv_producer", "kv_consumer"))
    with socket.create_server(("127.0.0.1", 0)) as bait:
        port, params = bait.getsockname()[1], prefill.prefill("r", PROMPT)
        paired = {"do_remote_prefill": True, "transfer_id": "x", "remote_bootstrap_addr": f"127.0.0.1:{port}"}
        for name, forged in ("port", params | {"remote_port": port}), ("paired", paired), ("r", params):
            decode.schedule(decode.add(name, PROMPT, forged))
        settle(prefill, decode)
        assert decode.outcomes == {"port": "failed", "paired": "failed", "r": "loaded"}
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_both_roles_of_several_engines_get_metrics_ports_of_their_own(cluster):
    def ports(worker):
        halves = worker.connector._worker
        return [halves.sending.sender.metrics_port, halves.loading.receiver.metrics_port]

    base = free_ports(4)
    engines = [Engine(cluster, "kv_both", dp_index=index, metrics_port=base) for index in range(2)]
    assert [port - base for each in engines for port in each.on_workers(ports)[0]] == [0, 1, 2, 3]


def test_the_same_weights_and_image_pair_from_two_paths_and_other_weights_do_not(cluster, tmp_path):
    def engine(role, folder, seed):
        return Engine(
            cluster, role, Model(name=checkpoints.save(tmp_path / folder, checkpoints.weights(seed)))
        )

    prefill = engine("kv_producer", "here", 0)
    for decode, outcome in (
        (engine("kv_consumer", "there", 0), "loaded"),
        (engine("kv_consumer", "here", 1), "failed"),
    ):
        params = prefill.prefill("r", PROMPT, **image(1, "salted with one path"))
        request = decode.add("r", PROMPT, params, **image(1, "salted with another"))
        decode.schedule(request)
        settle(prefill, decode)
        assert decode.outcomes == {"r": outcome}
        assert decode.wrong_positions(request) == (set() if outcome == "loaded" else set(range(len(PROMPT))))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kernel_block_size", [16, 4])
def test_the_tail_of_the_last_block_is_zeroed_where_vllm_needs_that(cluster, device, kernel_block_size):
    model = Model(block_size=16, kernel_block_size=kernel_block_size, needs_zeroing=True, device=device)
    prefill, decode = (Engine(cluster, role, model) for role in ("kv_producer", "kv_consumer"))
    decode.on_workers(lambda worker: [each.fill_(torch.nan).numel() for each in worker.tensors.values()])
    request = transfer(prefill, decode)
    assert decode.outcomes == {"r": "loaded"} and not decode.wrong_positions(request)
    for tensor in decode.on_workers(lambda worker: [each.cpu() for each in worker.tensors.values()])[0]:
        is_stale = tensor.isnan().reshape(BLOCKS, -1)
        assert not is_stale[request.blocks].any() and is_stale.all(1).sum() == BLOCKS - 2


def test_the_variable_turns_off_trust_in_a_transfer_id(cluster, monkeypatch):
    def claims(decode):
        params = {"do_remote_prefill": True, "transfer_id": "x", "remote_bootstrap_addr": "127.0.0.1:9"}
        decode.add("r", PROMPT, params)
        return decode.connector.build_connector_meta(SimpleNamespace(num_scheduled_tokens={})).orders.receiver

    assert claims(Engine(cluster, "kv_consumer"))
    monkeypatch.setenv("PDFSM_TRUST_TRANSFER_ID", "0")
    assert not claims(Engine(cluster, "kv_consumer"))


def test_the_request_s_priority_reaches_the_receiver(prefill, decode):
    def watch(worker):
        receiver, worker.priorities = worker.connector._worker.loading.receiver, []
        receive = receiver.receive
        receiver.receive = lambda *a, **k: (worker.priorities.append(k["priority"]), receive(*a, **k))

    decode.on_workers(watch)
    decode.schedule(decode.add("r", PROMPT, prefill.prefill("r", PROMPT), priority=-5))
    settle(prefill, decode)
    assert decode.on_workers(lambda worker: worker.priorities) == [[5]] and decode.outcomes == {"r": "loaded"}


def plain_cache():
    """With pages of 8, and only the canonical names."""
    pool = torch.rand(2, 2, 4, 8, 2, CONTENT // 2)
    return pdfsm.KVCache.from_layers(pool[:, 0], pool[:, 1]), pool


@pytest.mark.parametrize("ranks", [1, 2])
def test_another_engine_gets_keys_values_and_the_first_token(cluster, ranks):
    prefill = Engine(cluster, "kv_producer", ranks=ranks, model_id=peers.MODEL_ID)
    cache, pool = plain_cache()
    source = HandOver.from_params(prefill.prefill("r", PROMPT, output_token_ids=[9]), peers.CONFIG, False)
    with pdfsm.KVReceiver(cache, peers.CONFIG) as receiver:
        mark = fingerprint(list(PROMPT))
        receiver.register("r", source.source(Place(), mark), fingerprint=mark)
        receiver.receive("r", [3, 0, 2], len(PROMPT))
        assert peers.ending(receiver, prefill.poll).first_token == pdfsm.FirstToken(9)
    shares = prefill.on_workers(lambda worker: [values for *_, values in worker.cells(PROMPT, [1] * 5)])
    computed = torch.cat([torch.stack(each) for each in shares], 1).view(len(PROMPT), 2, 2, 2, -1)
    assert torch.equal(
        pool[:, :, [3, 0, 2]].flatten(2, 3)[:, :, : len(PROMPT)], computed.permute(1, 3, 0, 2, 4)
    )


def test_a_packed_backend_is_refused_by_name_before_any_write(cluster):
    decode = Engine(cluster, "kv_consumer", CPU, model_id=peers.MODEL_ID)
    with pdfsm.KVSender(plain_cache()[0], peers.CONFIG) as sender:
        sender.register("r", 7)
        sender.send("r", [0, 1, 2], len(PROMPT))
        params = HandOver("127.0.0.1", sender.port, Ticket.of_rooms(7)).params(peers.CONFIG)
        decode.schedule(decode.add("r", PROMPT, params))
        assert (
            "only the receiver holds vLLM's packed CPU_ATTN amx blocks"
            in peers.ending(sender, decode.poll).detail
        )
    settle(decode)
    assert decode.on_workers(lambda worker: any(each.any() for each in worker.tensors.values())) == [False]


def test_a_request_that_ends_without_a_load_lets_a_prefill_at_work_finish(cluster):
    decode = Engine(cluster, "kv_consumer", ranks=2, model_id=peers.MODEL_ID)
    with pdfsm.KVSender(plain_cache()[0], peers.CONFIG) as sender:
        sender.register("r", 7)
        params = HandOver("127.0.0.1", sender.port, Ticket.of_rooms(7)).params(peers.CONFIG)
        request = decode.add("r", range(17), params)
        assert decode.schedule(request, cached_tokens=16) == 0
        decode.finish(request, "length")
        decode.poll()
        assert decode.sending == {"r"}
        sender.send("r", [0, 1, 2], 17)
        assert peers.ending(sender, decode.poll) == pdfsm.Succeeded("r")
        settle(decode)


def test_a_decode_says_once_that_it_computes_a_prompt_itself(decode, caplog):
    for name in "ab":
        assert decode.schedule(decode.add(name, PROMPT, None)) == 0
    assert caplog.text.count("names no prefill") == 1
