"""With `host_memory_bytes`, a decode that has no blocks takes the KV all the same."""

import pytest
import torch

pytest.importorskip("vllm.v1", reason="this needs vLLM: tools/run vllm newest")

from pdfsm.engine.metrics import key
from tests.hosts.vllm.engine_core import until
from tests.hosts.vllm.pairs import (
    DENSE,
    MODELS,
    TOKEN_BYTES,
    await_claims,
    ending,
    offer,
    paired,
    ranks,
    serve,
)

pytest_plugins = ["tests.hosts.vllm.pairs"]
PROMPT = range(40)


def budget(size_bytes=1 << 22):
    return {"settings": {"host_memory_bytes": size_bytes}}


def arrive(prefill, decode, request_id, prompt):
    decode.add(request_id, prompt, offer(prefill, request_id, prompt))
    until(lambda: prefill.is_idle, prefill, decode)


def is_empty(decode):
    pools = [each.connector._worker.early.receiver for each in decode.workers]
    return all(each.free_bytes + each._pool.cell_bytes > each._budget_bytes for each in pools)


@pytest.mark.parametrize(
    ("model", "prefill", "decode"),
    [
        *(pytest.param(model, {}, {}, id=model) for model in MODELS),
        pytest.param("mamba2", {}, ranks(2), id="hybrid-tp2"),
        pytest.param("window", ranks(2), ranks(pp=2), id="window-pp2"),
        pytest.param("mla", {}, ranks(2, dcp=2), id="dcp2"),
        pytest.param(
            "sparse", ranks(2, dcp=2, interleave=16), ranks(4, dcp=4, interleave=16), id="dcp-blocks"
        ),
        pytest.param("dense", {}, {"layout": "LBHNC", "kernel_block_size": 4}, id="split-blocks"),
    ],
)
def test_prefill_is_free_before_decode_has_blocks(start, model, prefill, decode):
    prefill, decode = start(MODELS[model], prefill, decode | budget())
    prompts = {"a": range(5), "b": range(100, 140), "c": range(200, 265), "d": range(300, 401)}
    with decode.full():
        for each in prompts.items():
            arrive(prefill, decode, *each)
        assert not decode.computed and not is_empty(decode)
    until(lambda: decode.is_idle, decode)
    assert decode.computed == dict.fromkeys(prompts, 1) and is_empty(decode)


@pytest.mark.parametrize("length", [40, 33], ids=["partial", "full"])
def test_a_prefix_that_decode_has_cached_is_not_written(start, length):
    prefill, decode = start(decode=budget() | {"max_num_seqs": 1})
    assert serve(prefill, decode, "first", range(33)) == 1
    for _, shard in prefill.workers[0].shards.values():
        shard.tensor.neg_()
    wrong, prefill.wrong = prefill.wrong, set()
    decode.add("running", range(500, 505), max_tokens=400)
    decode.step()
    arrive(prefill, decode, "r", range(length))
    assert prefill.wrong and not is_empty(decode)
    prefill.wrong = wrong
    decode.core.abort_requests(["running"])
    assert ending("r", decode) == "length" and decode.computed["r"] == 1 and is_empty(decode)


def test_a_request_that_gets_blocks_at_once_goes_straight_to_them(start):
    prefill, decode = start(decode=budget())
    assert serve(prefill, decode, "r", PROMPT) == 1
    assert not decode.half.early.receiver.stats().bytes_moved


@pytest.mark.parametrize("size_bytes", [0, 48 * TOKEN_BYTES])
def test_what_exceeds_the_budget_waits_on_prefill(start, size_bytes):
    prefill, decode = start(decode=budget(size_bytes))
    with decode.full():
        if size_bytes:
            arrive(prefill, decode, "fits", range(100, 140))
        decode.add("r", PROMPT, offer(prefill, "r", PROMPT))
        await_claims(prefill, decode)
        assert decode.half.loading._live and list(prefill.core.scheduler.requests) == ["r"]
    until(lambda: decode.is_idle and prefill.is_idle, prefill, decode)
    assert set(decode.computed.values()) == {1} and len(decode.computed) == 1 + bool(size_bytes)


def test_blocks_that_come_before_the_kv_are_filled_when_it_does_even_after_a_preempted_prefill(start):
    prefill, decode = start(decode=budget(208 * TOKEN_BYTES))
    params = paired(prefill, "x")
    with decode.full():
        decode.add("r", range(200), params[1])
        prefill.add("r", range(200), params[0])
        prefill.step()
        until(lambda: decode.half.early.receiver.stats().bytes_moved, decode)
    decode.step()
    assert prefill.core.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert ending("r", decode, prefill) == "length" and decode.computed["r"] == 1 and is_empty(decode)


def test_the_requests_of_both_receivers_are_counted(start):
    prefill, decode = start(decode=budget(48 * TOKEN_BYTES))
    with decode.full():
        for name in "ab":
            decode.add(name, PROMPT, paired(prefill, name)[1])
        until(lambda: [2] in [each.get(key("requests", "load")) for each in decode.stats], decode)
        assert len(decode.half.early._live) == len(decode.half.loading._live) == 1


def test_the_request_outlives_its_prefill(start):
    prefill, decode = start(decode=budget())
    with decode.full():
        arrive(prefill, decode, "r", PROMPT)
        until(lambda: decode.half.early._arrived, decode)
        prefill.close()
    assert ending("r", decode) == "length" and decode.computed["r"] == 1


@pytest.mark.parametrize("event", ["abort", "update", "sleep"])
def test_kv_that_is_of_no_use_any_more_is_dropped(start, event):
    prefill, decode = start(decode=budget() | ranks(2))
    with decode.full():
        arrive(prefill, decode, "r", PROMPT)
        until(lambda: decode.half.early._arrived, decode)
        if event == "abort":
            decode.core.abort_requests(["r"])
        elif event == "update":
            decode.core.collective_rpc("load_weights", args=(1,))
        else:
            decode.on_workers(lambda worker: worker.connector.unregister_kv_caches())
            decode.on_workers(lambda worker: worker.connector.restore_kv_caches())
        until(lambda: is_empty(decode), decode)
    assert event == "abort" or ending("r", decode) == "error"
    assert not decode.computed


def test_a_hybrid_model_s_filled_blocks_keep_nothing_stale(start):
    prefill, decode = start([MODELS["mamba2"][0], DENSE[0]], decode=budget())
    group, shard = decode.workers[0].shards["model.layers.1.attn"]
    with decode.full():
        arrive(prefill, decode, "r", PROMPT)
        shard.tensor.fill_(torch.nan)
    until(lambda: decode.core.scheduler.finished_recving_kv_req_ids, decode)
    assert not shard.tensor[decode.core.scheduler.kv_cache_manager.get_block_ids("r")[group]].isnan().any()
