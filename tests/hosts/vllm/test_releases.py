"""The connector inside vLLM's own engine core, for each release: `tools/run vllm releases`.

The stand-in model checks every value that a forward pass would read, so a wrong transfer shows in `wrong`.
"""

import inspect
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm.v1", reason="this needs vLLM: tools/run vllm newest")

import vllm
from prometheus_client import REGISTRY
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging, KVConnectorProm
from vllm.platforms import current_platform
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.kv_cache_interface import AttentionSpec

from pdfsm import FirstToken
from pdfsm.engine.hooks import wrap
from pdfsm.hosts.vllm import PdfsmConnector, _buffers, _memory
from tests.hosts.vllm.engine_core import PDFSM, until
from tests.hosts.vllm.model_stand_in import Layer
from tests.hosts.vllm.pairs import (
    DENSE,
    MLA,
    MODELS,
    PACKED,
    PREFILL,
    check_serving,
    paired,
    ranks,
    refusal,
    serve,
)

pytest_plugins = ["tests.hosts.vllm.pairs"]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("senders", "receivers"), [(1, 1), (2, 1), (1, 2)])
def test_kinds_of_cache(start, model, senders, receivers):
    check_serving(*start(MODELS[model], ranks(senders), ranks(receivers)))


def test_a_window_arrives_wherever_its_edges_fall(start):
    """With 17 tokens the last begins a block. With 39 the first that it reads ends one."""
    prefill, decode = start(MODELS["window"])
    for length in 2, 17, 24, 33, 38, 39, 40, 55, 65:
        assert serve(prefill, decode, str(length), range(length * 7, length * 8)) == 1


@pytest.mark.parametrize("chunk", [32, 24])
@pytest.mark.parametrize("is_cached", [True, False])
def test_a_chunk_of_local_attention_arrives_wherever_its_edges_fall(start, chunk, is_cached):
    prefill, decode = start([Layer("chunked", chunk=chunk), Layer()], enable_prefix_caching=is_cached)
    assert [each.is_chunked for each in decode.half._engine.groups].count(True) == 1
    for length in 2, 17, chunk, chunk + 1, chunk + 2, 2 * chunk, 2 * chunk + 1, 3 * chunk + 1, 113:
        assert serve(prefill, decode, str(length), range(length * 7, length * 8)) == 1


def test_packed_blocks_are_split_by_head(start):
    check_serving(*start([PACKED] * 2, None, ranks(2), layout="LBHNC"))


def test_ranks_that_share_a_head(start):
    heads = {"num_key_value_heads": 2}
    check_serving(*start([Layer(heads=2)] * 2, ranks(4), ranks(2), hf_overrides=heads))


@pytest.mark.parametrize("model", ["dense", "window"])
def test_prefill_sends_its_first_token_with_logprobs(start, model):
    prefill, decode = start(MODELS[model])
    loading, events = decode.half.loading, []
    wrap(loading, "hear", lambda hear, heard, **options: (events.extend(heard), hear(heard, **options)))
    prefill.add("cached", range(33))
    until(lambda: prefill.endings, prefill)
    prefill.add("other", range(500, 503), logprobs=1)
    prefill.add("r", range(40), PREFILL, logprobs=2)
    until(lambda: "r" in prefill.endings, prefill)
    decode.add("r", range(40), prefill.endings["r"][1])
    until(lambda: decode.endings, prefill, decode)
    [token], best = prefill.tokens["r"], [(101, -1.0), (102, -2.0)]
    assert events[-1].first_token == FirstToken(token, logprob=-token, top_logprobs=best, cached_tokens=32)


def test_mamba_state_is_refused_to_a_model_without_it_by_name(start, log):
    text = refusal(*start(None, {"layers": MODELS["mamba2"]}, {"layers": DENSE}), log)
    assert "only the sender holds vLLM's Mamba state" in text


@pytest.mark.parametrize("model", ["mamba2", "window"])
def test_hybrid_models_without_prefix_caching(start, model):
    check_serving(*start(MODELS[model], enable_prefix_caching=False))


@pytest.mark.parametrize(
    ("model", "prefill", "decode"),
    [
        pytest.param("dense", ranks(pp=2), ranks(2), id="pp2-tp2"),
        pytest.param("mamba2", ranks(2, pp=2), ranks(), id="hybrid-tp2pp2-tp1"),
        pytest.param("window", ranks(), ranks(pp=2), id="window-tp1-pp2"),
        pytest.param("mla", ranks(), ranks(2, dcp=2), id="tp1-dcp2"),
        pytest.param("mla", ranks(4, dcp=4), ranks(2, dcp=2), id="dcp4-dcp2"),
        pytest.param(
            "sparse", ranks(2, dcp=2, interleave=16), ranks(4, dcp=4, interleave=16), id="dcp-blocks"
        ),
        pytest.param("mla", ranks(pcp=2), ranks(), id="pcp2-tp1"),
        pytest.param("dense", {"block_size": 32}, {"layout": "LBHNC"}, id="block-size-and-order"),
        pytest.param("dense", {"kernel_block_size": 4}, {"layout": "LHBNC"} | ranks(2), id="split-blocks"),
        pytest.param("dense", {"layout": "BLHNC"}, ranks(2), id="cross-layer-blocks"),
    ],
)
def test_parallel_shapes(start, model, prefill, decode):
    check_serving(*start(MODELS[model], prefill, decode))


@pytest.mark.parametrize("model", ["dense", "mamba2"])
def test_with_a_transfer_id_each_layer_leaves_while_the_next_is_computed(start, model):
    def pause(name):
        deadline = time.monotonic() + 10
        while name.endswith("1.attn") and receiver.stats().bytes_moved <= moved[-1]:
            assert time.monotonic() < deadline, "the layer has not moved"
            time.sleep(0.001)
        if name.endswith("1.attn"):
            moved.append(receiver.stats().bytes_moved)

    prefill, decode = start(MODELS[model])
    receiver, moved, params = decode.half.loading.receiver, [0], paired(prefill, "x")
    decode.add("r", range(129), params[1], 2)
    until(lambda: decode.half.loading._live, decode)
    prefill.after_layer = pause
    prefill.add("r", range(129), params[0])
    until(lambda: decode.endings and prefill.is_idle, prefill, decode)
    assert len(moved) > 3 and decode.computed["r"] == 2


def test_a_preempted_prefill_is_sent_again(start):
    prefill, decode = start(DENSE, {"num_gpu_blocks_override": 40})
    params = paired(prefill, "x")
    decode.add("r", range(200), params[1], 2)
    prefill.add("r", range(200), params[0])
    until(lambda: decode.half.loading.receiver.stats().bytes_moved, decode, prefill)
    assert prefill.core.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert prefill.core.scheduler.requests["r"].num_preemptions
    until(lambda: decode.endings and prefill.is_idle, prefill, decode)
    assert decode.endings["r"][0] == "length" and decode.computed["r"] == 2


@pytest.mark.parametrize("model", ["dense", "window"])
def test_the_next_turn_starts_from_what_decode_computed(start, model):
    prefill, decode = start(
        MODELS[model], settings={"bidirectional_kv_xfer": True, "kv_recompute_threshold": 8}
    )
    for name, first, change in ("same", 0, 0), ("edited", 500, 1):
        serve(prefill, decode, name, range(first, first + 32), max_tokens=40)
        answer = [decode.tokens[name][0] + change, *decode.tokens[name][1:]]
        params = decode.endings[name][1]
        assert serve(prefill, decode, f"{name}2", [*range(first, first + 32), *answer, 1, 2, 3], params) == 1
        until(lambda name=name: name not in decode.core.scheduler.requests, decode)
    assert prefill.computed["same2"] <= 4 < 40 <= prefill.computed["edited2"]


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_a_failed_load_of_a_hybrid_model_follows_the_policy(start, policy):
    prefill, decode = start(MODELS["mamba2"], transfer=PDFSM | {"kv_load_failure_policy": policy})
    prefill.add("r", range(70), PREFILL)
    until(lambda: prefill.endings, prefill)
    prefill.close()
    decode.add("r", range(70), prefill.endings["r"][1])
    until(lambda: decode.endings and decode.is_idle, decode)
    assert decode.endings["r"][0] == ("error" if policy == "fail" else "length")


@pytest.mark.skipif(not hasattr(KVConnectorBase_V1, "kv_cache_access"), reason="it has no virtual memory")
def test_a_virtual_cache_is_made_exportable_and_leaves_room_for_the_rings(start, monkeypatch):
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker import extensible_kv_cache as cache

    monkeypatch.setattr(_memory, "needed_bytes", lambda config, sends, receives: 100 * receives)
    monkeypatch.setattr(_memory, "_ring_bytes", {})
    for engine, handle_types, left in zip(start(DENSE), (1, 0), (1000, 900), strict=True):
        assert PdfsmConnector.kv_cache_access(engine.config.kv_transfer_config).name == "REGISTERS"
        engine.config.cache_config.enable_extensible_kv_cache = True
        with set_current_vllm_config(engine.config):
            assert cache.kv_cache_export_handle_types(engine.config) == handle_types
        assert cache.reserve_mm_ipc_gpu_memory(1000, None) == left
    assert "reserve_mm_ipc_gpu_memory" in cache.measure_kv_cache_blocks.__code__.co_names


@pytest.mark.parametrize("call", ["sleep", "discard"])
def test_sleep_and_wake(start, monkeypatch, call):
    monkeypatch.setattr(type(current_platform), "is_sleep_mode_available", lambda _: True)
    monkeypatch.setattr("vllm.config.model.is_cumem_allocator_available", lambda: True, raising=False)
    prefill, decode = start(DENSE, ranks(2), enable_sleep_mode=True)
    assert serve(prefill, decode, "before", range(40)) == 1
    for engine in prefill, decode:
        assert engine.core.reset_prefix_cache()
        engine.core.collective_rpc(call, args=(1 if call == "sleep" else ("kv_cache",),))
        engine.core.collective_rpc("wake_up", kwargs={"tags": ["weights"]})
        assert {each.slept_with for each in engine.workers} == {(None, None)}
        assert not engine.half.sending and not engine.half.loading
        for tags in ["kv_cache"], None:
            engine.core.collective_rpc("wake_up", kwargs={"tags": tags})
    assert serve(prefill, decode, "after", range(40)) == 1


def test_a_pause_does_not_wait_for_blocks_that_nobody_asks_for(start):
    prefill, _ = start(DENSE)
    prefill.add("r", range(40), PREFILL)
    until(lambda: prefill.endings, prefill)
    assert prefill.core.scheduler.has_requests()
    prefill.core.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    until(lambda: not prefill.core.scheduler.has_requests(), prefill)  # Its lease is an hour.


def test_a_decode_that_gets_no_images_loads_them_and_keeps_them_apart(start):
    prefill, decode = start(DENSE)
    stats = decode.half.loading.receiver.stats
    for name, image, loaded_tokens in ("a", "red", 40), ("b", "blue", 40), ("c", "red", 8):
        before = stats().bytes_moved
        prefill.add(name, range(40), PREFILL, image=(image, len(image)))
        until(lambda name=name: name in prefill.endings, prefill)
        decode.add(name, range(40), prefill.endings[name][1])
        until(lambda name=name: name in decode.endings, prefill, decode)
        assert decode.endings[name][0] == "length"
        assert stats().bytes_moved - before == loaded_tokens * 4 * 4 * 32 * 4


def test_inside_a_multi_connector_it_serves_and_reports(start):
    children = [PDFSM | {"kv_role": "kv_both"}]
    transfer = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": children}}
    prefill, decode = start(DENSE, transfer=transfer)
    assert serve(prefill, decode, "r", range(40)) == 1
    lines, log = [], KVConnectorLogging(decode.config.kv_transfer_config)
    metrics = KVConnectorProm(decode.config, ["engine"], {0: ["0"]})
    for data in decode.stats:
        log.observe(data)
        metrics.observe(data)
    log.log(lambda text, figures: lines.append(text % figures))
    assert "'pdfsm loads done': 1" in lines[0]
    moved = REGISTRY.get_sample_value(
        "vllm:pdfsm_bytes_total", {"engine": "0", "direction": "load", "carrier": "shared memory"}
    )
    assert moved == 40 * 4 * 4 * 32 * 4


def test_the_id_follows_the_weights_and_their_version(start, log):
    prefill, decode = start(DENSE, ranks(2, pp=2))
    prefill.core.collective_rpc("load_weights", args=(1,))
    assert "differ in weights:" in refusal(prefill, decode, log)
    decode.on_workers(lambda worker: worker.load_weights(1))  # Behind the engine core's back.
    decode.core.set_weight_version("v1")
    assert "differ in version:" in refusal(prefill, decode, log, "again")
    prefill.core.set_weight_version("v1")
    assert serve(prefill, decode, "served", range(40)) == 1


def test_a_request_that_is_computed_across_an_update_is_not_served(start, log):
    prefill, decode = start(DENSE, max_num_batched_tokens=16)
    prefill.add("r", range(40), PREFILL)
    prefill.step()
    prefill.core.collective_rpc("load_weights", args=(1,))
    assert "updated while it was in flight" in refusal(prefill, decode, log, "r")


def test_a_load_that_ended_just_before_an_update_is_not_used(start):
    prefill, decode = start(DENSE)
    prefill.add("r", range(40), PREFILL)
    until(lambda: prefill.endings, prefill)
    decode.add("r", range(40), prefill.endings["r"][1])
    loading = decode.half.loading
    loading.poll = lambda polls: {}
    until(lambda: prefill.is_idle, prefill, decode)
    del loading.poll
    decode.core.collective_rpc("load_weights", args=(1,))
    until(lambda: decode.endings, decode)
    assert decode.endings["r"][0] == "error"


def test_a_model_id_pairs_what_an_operator_means(start):
    prefill, decode = start(DENSE, settings={"model_id": "meant"})
    prefill.core.collective_rpc("load_weights", args=(1,))
    assert serve(prefill, decode, "r", range(40)) == 1


def test_other_rope_settings_are_refused(start, log):
    rope = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}}
    assert "differ in rope:" in refusal(*start(DENSE, {"hf_overrides": rope}), log)


def test_fp8_caches_must_mean_the_same(start, log, monkeypatch):
    def fp8(name="fp8", scale=1.0):
        return {"kv_cache_dtype": name, "layers": [Layer(dtype=torch.uint8, scale=scale)] * 2}

    prefill, decode = start(None, fp8(scale=0.25), fp8())
    text = refusal(prefill, decode, log)
    assert "differ in kv_scales:" in text and "kv_scales=0.25" in text and "kv_scales=1" in text
    monkeypatch.setattr(type(current_platform), "fp8_dtype", lambda _: torch.float8_e4m3fnuz)
    prefill, other_name = start(None, fp8(), fp8("fp8_e4m3"))
    assert serve(prefill, other_name, "r", range(40)) == 1
    text = refusal(prefill, decode, log, "other format")
    assert "float8_e4m3fnuz" in text and re.search(r"float8_e4m3fn\b", text)


@pytest.mark.parametrize(
    ("layer", "decode_ranks"), [(Layer(), {}), (Layer("window"), {}), (MLA, ranks(2, dcp=2))]
)
@pytest.mark.parametrize("length", [20, 33, 61])
def test_a_hybrid_model_s_loaded_blocks_keep_nothing_stale(start, layer, decode_ranks, length):
    def check(worker):
        group, shard = worker.shards["model.layers.1.attn"]
        blocks = [each for each in tables[group] if each]
        assert blocks and not shard.tensor[blocks].isnan().any()

    prefill, decode = start([Layer("mamba2"), layer], None, decode_ranks)
    decode.on_workers(lambda worker: worker.shards["model.layers.1.attn"][1].tensor.fill_(torch.nan))
    prefill.add("r", range(length), PREFILL)
    until(lambda: prefill.endings, prefill)
    decode.add("r", range(length), prefill.endings["r"][1])
    until(lambda: decode.core.scheduler.finished_recving_kv_req_ids, prefill, decode)
    tables = decode.core.scheduler.kv_cache_manager.get_block_ids("r")
    decode.on_workers(check)
    until(lambda: decode.endings, prefill, decode)


def test_vllm_has_the_methods_through_which_its_weights_change():
    """The connector leaves alone a worker that lacks one, as other platforms' may."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu_worker import Worker

    names = "init_weight_transfer_engine", "start_weight_update", "finish_weight_update", "get_model"
    assert all(hasattr(Worker, name) for name in names)
    parameters = list(inspect.signature(GPUModelRunner.reload_weights).parameters)
    assert parameters == ["self", "weights_iterator", "weights_path", "is_checkpoint_format"]


def test_vllm_has_the_method_in_which_a_room_without_the_middleware_is_refused():
    source = Path(inspect.getfile(vllm)).with_name("entrypoints") / "generate/base/serving.py"
    assert re.search(
        r"class GenerateBaseServing.*def _with_kv_transfer_rejection_cleanup", source.read_text(), re.S
    )


@pytest.mark.skipif(not hasattr(torch.ops._C, "cpu_attn_reshape_and_cache"), reason="it has no CPU kernels")
@pytest.mark.parametrize(
    ("isa", "size", "dtype"),
    [("vec", 64, torch.float32), ("vec16", 80, torch.bfloat16), ("vec", 64, torch.float8_e4m3fn)],
)
def test_the_views_show_what_the_cpu_s_kernel_has_written(isa, size, dtype):
    from vllm import _custom_ops

    name, slots = "fp8" if dtype.itemsize == 1 else "auto", torch.tensor([3, 31, 70])
    if name == "fp8" and not torch.cpu._is_avx512_supported():
        pytest.skip("its fp8 needs AVX-512")
    given = torch.randn(2, 3, 2, size).to(dtype).to(torch.float32 if name == "fp8" else dtype)
    tensor = torch.zeros(4, 2, 32, 2 * size, dtype=torch.uint8 if name == "fp8" else dtype)
    halves = tensor.view(4, 2, 64, size).chunk(2, 2)
    _custom_ops.cpu_attn_reshape_and_cache(*given, *halves, slots, isa, kv_cache_dtype=name)
    spec = AttentionSpec(block_size=32, num_kv_heads=2, head_size=size, dtype=tensor.dtype)
    module = SimpleNamespace(isa=isa, get_attn_backend=lambda: SimpleNamespace(get_name=lambda: "CPU_ATTN"))
    config = SimpleNamespace(
        cache_config=SimpleNamespace(cache_dtype=name),
        parallel_config=SimpleNamespace(tensor_parallel_size=1),
    )
    views = _buffers.Layer("attn", tensor, spec, module, config).attention(0, True, False)
    for view, wanted in zip(views, given, strict=True):
        assert view.tensor.dtype == dtype and view.tensor.float().flatten(0, 1)[slots].equal(wanted.float())
