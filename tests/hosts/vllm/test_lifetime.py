"""What prefill does with the blocks that it holds when decode dies, and when it is stopped itself."""

import time

import pytest

pytest.importorskip("vllm.v1", reason="this needs vLLM: tools/run vllm newest")

from pdfsm.engine.fingerprint import fingerprint
from pdfsm.engine.handover import HandOver, Place
from pdfsm.hosts.vllm import _worker
from pdfsm.hosts.vllm._settings import read_settings
from tests.cluster import Cluster
from tests.engine import peers
from tests.hosts.vllm.engine_core import until
from tests.hosts.vllm.pairs import PREFILL, await_claims, ending, offer, paired, ranks
from tests.pools import attention

pytest_plugins = ["tests.hosts.vllm.pairs"]
PROMPT = range(40)
NIXL_LEASE_S = 30


@pytest.mark.parametrize(("death", "peer_timeout_s"), [("kill", 3600), ("freeze", 4)])
def test_claimed_blocks_are_let_go_when_decode_dies(engine, death, peer_timeout_s):
    """The lease is an hour here. A closed link frees them at once, and silence after `peer_timeout_s`."""
    defaults = read_settings({})[0]
    assert defaults.peer_timeout_s < defaults.claim_timeout_s <= NIXL_LEASE_S
    prefill = engine("kv_producer", settings={"model_id": peers.MODEL_ID, "peer_timeout_s": peer_timeout_s})
    with Cluster() as cluster:
        decode = cluster.receiver(
            attention(4, dim=16, dtype=prefill.layers[0].dtype), model_id=peers.MODEL_ID
        )
        source, mark = (
            HandOver.from_params(offer(prefill, "r", PROMPT), peers.CONFIG, False),
            fingerprint([*PROMPT]),
        )
        decode.register("r", source.source(Place(), mark), fingerprint=mark)
        await_claims(prefill)
        assert not prefill.is_idle
        getattr(decode, death)()
        until(lambda: prefill.is_idle, prefill)
    assert prefill.count("transfers", "send", "failed") == 1


def stop(prefill):
    """As vLLM's workers do when they exit."""
    return [each.thread.submit(each.connector.shutdown) for each in prefill.workers]


@pytest.mark.parametrize("senders", [1, 2])
def test_a_stopping_prefill_lets_decode_take_what_is_computed(start, monkeypatch, senders):
    monkeypatch.setattr(_worker, "_DRAIN_S", 3600)
    prefill, decode = start(prefill=ranks(senders))
    params = offer(prefill, "r", PROMPT)
    prefill.add("unfinished", range(500, 700), PREFILL)
    prefill.step()
    exits = stop(prefill)
    decode.add("r", PROMPT, params)
    assert ending("r", decode) == "length" and decode.computed["r"] == 1
    assert [each.result(30) for each in exits] == [None] * senders


def test_a_stopping_prefill_gives_up_on_a_decode_that_has_no_blocks(start, monkeypatch):
    monkeypatch.setattr(_worker, "_DRAIN_S", 0.1)
    prefill, decode = start(prefill=ranks(2))
    with decode.full():
        decode.add("r", PROMPT, offer(prefill, "r", PROMPT))
        await_claims(prefill, decode)
        assert [each.result(30) for each in stop(prefill)] == [None] * 2
    assert ending("r", decode) == "error"


def cross(start, senders):
    """Each cache holds one of two prompts, and the router's calls overtake each other."""
    small = {"num_gpu_blocks_override": 12, "max_model_len": 160}
    prefill, decode = start(prefill=ranks(senders) | {"settings": {"claim_timeout_s": 2}}, **small)
    calls = {name: (range(at, at + 130), paired(prefill, name)) for name, at in (("a", 0), ("b", 200))}
    for engine, order, side in (decode, "ab", 1), (prefill, "ba", 0):
        for name in order:
            engine.add(name, calls[name][0], calls[name][1][side])
    return prefill, decode


@pytest.mark.parametrize("parallel", [ranks(1), ranks(2), ranks(1, 2)], ids=["alone", "tp", "pp"])
def test_requests_that_the_sides_take_in_opposite_orders_are_all_served(start, parallel):
    """Each cache holds three of the eight prompts. No deadline can help, since the lease is an hour."""
    prefill, decode = start(prefill=parallel, num_gpu_blocks_override=16, max_model_len=160)
    calls = [(str(at), range(100 * at, 100 * at + 70), paired(prefill, str(at))) for at in range(8)]
    for engine, order, side in (decode, calls, 1), (prefill, calls[::-1], 0):
        for name, prompt, params in order:
            engine.add(name, prompt, params[side])
    assert [ending(name, decode, prefill) for name, *_ in calls] == ["length"] * 8
    until(lambda: prefill.is_idle and decode.is_idle, prefill, decode)
    admission = prefill.core.scheduler.connector._admission
    assert set(decode.computed.values()) == {1} and not admission._unplaced | admission._holding


def test_a_router_that_calls_decode_afterwards_gets_a_prompt_of_any_size_computed(start):
    prefill, decode = start(num_gpu_blocks_override=12, max_model_len=160)
    for name, at in ("a", 0), ("b", 200):
        first, second = paired(prefill, name)
        prefill.add(name, range(at, at + 130), first)
        assert ending(name, prefill) == "length"
        decode.add(name, range(at, at + 130), second)
        assert ending(name, decode, prefill) == "length" and decode.computed[name] == 1


@pytest.mark.parametrize("senders", [1, 2])
def test_two_full_caches_do_not_wait_for_each_other_for_ever(start, senders, log):
    prefill, decode = cross(start, senders)
    assert [ending(name, decode, prefill) for name in "ab"] == ["length", "error"]
    assert "each other" in log.text and decode.computed["a"] == 1
    until(lambda: prefill.is_idle and decode.is_idle, prefill, decode)


def test_a_prefill_that_is_merely_full_keeps_what_decode_will_take(start):
    prefill, decode = start(
        prefill={"settings": {"claim_timeout_s": 2}}, num_gpu_blocks_override=12, max_model_len=160
    )
    with decode.full():
        for name, at in ("a", 0), ("b", 200):
            for engine, params in zip((prefill, decode), paired(prefill, name), strict=True):
                engine.add(name, range(at, at + 130), params)
        deadline_s = time.monotonic() + 3
        until(lambda: time.monotonic() > deadline_s, prefill, decode)
    assert [ending(name, decode, prefill) for name in "ab"] == ["length"] * 2
