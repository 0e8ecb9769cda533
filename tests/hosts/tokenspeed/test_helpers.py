"""The small names: enums, functions and records."""

import http.server
import importlib
import json
import pickle
import socket
import sys
import threading
import types
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch

import pdfsm
from pdfsm.hosts import tokenspeed as ts
from tests.cluster import endings
from tests.hosts.tokenspeed.pools import AttentionPool, MambaPool, MLATokenToKVPool

VECTORS = Path(__file__).parents[2] / "vectors"
HELPERS = json.loads((VECTORS / "helpers.json").read_text())
FRAMES = json.loads((VECTORS / "embedding_frames.json").read_text())


def test_the_adapter_imports_no_host(cluster):
    def modules(_):
        importlib.import_module("pdfsm.hosts.tokenspeed")
        return [name for name in sys.modules if name.startswith("tokenspeed")]

    assert cluster.side().run(modules) == [[]]


def test_enums():
    names = {
        ts.DisaggregationMode: "NULL PREFILL DECODE ENCODE",
        ts.TransferBackend: "MOONCAKE MOONCAKE_ASYNC",
        ts.KVClassType: "MANAGER_PREFILL MANAGER_DECODE MANAGER SENDER RECEIVER BOOTSTRAP_SERVER",
    }
    for kind, members in names.items():
        assert [kind(name.lower()).name for name in members.split()] == [each.name for each in kind]
    order = ["Failed", "Bootstrapping", "Bootstrapped", "WaitingForInput", "Transferring", "Success"]
    assert [getattr(ts.TransferPoll, name) for name in order] == [0, 1, 2, 3, 4, 5]


def test_helper_vectors():
    functions = {
        "is_step_ready": ts.StepCounter.is_step_ready,
        "group_concurrent_contiguous": lambda *lists: list(
            ts.group_concurrent_contiguous(*map(np.array, lists))
        ),
        "kv_to_page_indices": lambda indices, size: ts.kv_to_page_indices(np.array(indices), size).tolist(),
        "kv_to_page_num": ts.kv_to_page_num,
    }
    for name, cases in HELPERS.items():
        assert [functions[name](*case["in"]) for case in cases] == [case["out"] for case in cases]
    assert ts.kv_to_page_indices(torch.tensor([8, 9, 10, 11, 0]), 4).tolist() == [2, 0]
    with pytest.raises(ValueError, match="2 source indices and 1 dest"):
        ts.group_concurrent_contiguous([1, 2], [1])


@pytest.mark.parametrize("name", FRAMES)
def test_frame_vectors(name):
    kind = getattr(ts, name)
    for case in FRAMES[name]:
        parts, record = [bytes.fromhex(part) for part in case["frames_hex"]], kind(**case["fields"])
        assert record.to_zmq() == parts
        assert kind.from_zmq(parts) == kind.from_zmq([*parts, b"more"]) == record
        assert list(attrs.asdict(record)) == list(case["fields"])
        with pytest.raises(ValueError, match="parts"):
            kind.from_zmq(parts[:-1])
    assert FRAMES["EmbeddingArgsRegisterInfo"][0]["fields"]["room"] == ts.REGISTER_ROOM_SENTINEL


def test_fast_queue():
    queue, taken = ts.FastQueue(), []
    with pytest.raises(ts.FastQueue.Empty):
        queue.get_nowait()
    reader = threading.Thread(target=lambda: taken.extend(queue.get() for _ in range(100)))
    reader.start()
    for item in range(101):
        queue.put(item)
    reader.join()
    assert [*taken, queue.get_nowait()] == list(range(101))


def test_allocator_and_step_counter():
    slots = ts.ReqToMetadataIdxAllocator(2)
    assert [slots.alloc(), slots.alloc(), slots.alloc()] == [0, 1, None]
    slots.free(1)
    slots.free(0)
    for wrong in (0, 2):
        with pytest.raises(ValueError, match="slot"):
            slots.free(wrong)
    assert (slots.available_size(), slots.alloc()) == (2, 1)
    counter = ts.StepCounter("cpu", 0)
    counter.advance_step(2, 1)
    counter.record_cache()
    assert (counter.current_step(), counter.query_ready_cache_step(), counter.query_ready_aux_step()) == (
        (2, 1),
        1,
        0,
    )


def test_poll_and_all_reduce(cluster, monkeypatch):
    def reduce(host):
        statuses = [[5, 2, 0], [1, 5, 5]][host.rank]
        pollers = {
            each: types.SimpleNamespace(poll=lambda status=status: status)
            for each, status in enumerate(statuses)
        }
        return ts.poll_and_all_reduce(pollers.values(), host.group), ts.poll_and_all_reduce([], host.group)

    assert cluster.side(2).run(reduce) == [([1, 2, 0], [])] * 2
    pollers = [types.SimpleNamespace(poll=lambda: ts.TransferPoll.Success)] * 200
    for probability, statuses in (("0", {5}), ("0.5", {0, 5}), ("1", {0})):
        monkeypatch.setenv("DISAGGREGATION_TEST_FAILURE_PROB", probability)
        assert set(ts.poll_and_all_reduce(pollers, None)) == statuses


def test_get_kv_args_joins_the_pools_and_leaves_them_alone():
    target, draft, mamba = AttentionPool((1, 3)), MLATokenToKVPool(layer_ids=(0,)), MambaPool((0, 2))
    args = ts.get_kv_args(5, 1, "mlx5_0", target, draft, mamba, total_heads=4)
    assert [len(each) for each in target.infos] == [4, 4, 4] and target.layer_ids == [1, 3]
    assert args.kv_data_ptrs == [tensor.data_ptr() for tensor in target.tensors + draft.tensors]
    assert (args.kv_item_lens, args.kv_unit_lens) == ([256] * 4 + [64], [16] * 5)
    assert args.kv_data_lens == [48 * item for item in args.kv_item_lens]
    assert (args.offsets, args.kv_layer_ids) == ([[0, 2], [1, 3], [4]], [1, 3, 4])
    assert (args.engine_rank, args.gpu_id, args.ib_device, args.target_layer_num, args.draft_layer_num) == (
        5,
        1,
        "mlx5_0",
        2,
        1,
    )
    assert (args.state_type, args.state_layer_ids, args.state_item_lens) == ("mamba", [0, 2, 0, 2], [192] * 4)
    assert args.mamba_offsets == args.aux_data_ptrs == args.aux_data_lens == args.aux_item_lens == []
    assert (args.dtype, args.total_heads, args.replicated) == (torch.float16, 4, False)
    assert (args.draft_total_heads, args.draft_replicated, args.state_dtypes) == (
        None,
        True,
        [torch.float16] * 4,
    )


def test_get_kv_args_of_a_bare_pool():
    pool = types.SimpleNamespace(
        layer_num=2,
        get_contiguous_buf_infos=lambda: ([64, 128], [64, 64], [8, 8]),
        get_layerwise_buf_info_offsets=lambda start=0: [[start], [start + 1]],
    )
    args = ts.get_kv_args(0, 0, None, pool, None)
    assert (args.kv_unit_lens, args.kv_layer_ids, args.state_type, args.state_data_ptrs) == (
        [1, 1],
        [0, 1],
        "none",
        [],
    )
    assert (args.dtype, args.total_heads, args.page_size) == (None, None, None)
    pool.get_contiguous_buf_unit_lens = lambda: [1]
    with pytest.raises(ValueError, match="2 buffers, but 1 unit"):
        ts.get_kv_args(0, 0, None, pool, None)


def test_is_mla_backend():
    class Sparse(MLATokenToKVPool):
        pass

    assert [ts.is_mla_backend(kind()) for kind in (MLATokenToKVPool, Sparse, AttentionPool)] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("fields", [("prefill", "u"), ("decode", "u", 1), ("encode", "u"), ("null", "u", 1)])
def test_a_wrong_registry_request(fields):
    with pytest.raises(ValueError, match="prefill"):
        ts.PDRegistryRequest(*fields)


def test_register_disaggregation_server(monkeypatch):
    posts = []

    class Balancer(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(200 if len(posts) == 1 else 503)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Balancer) as server:
        thread = threading.Thread(target=lambda: [server.handle_request() for _ in range(2)], daemon=True)
        thread.start()
        url = f"http://127.0.0.1:{server.server_port}"
        ts.register_disaggregation_server("prefill", 8000, 8998, url)
        monkeypatch.setenv("PDFSM_ADVERTISE_HOST", "::1")
        with pytest.warns(UserWarning, match="503"):
            ts.register_disaggregation_server("decode", 8001, 8998, f"{url}/")
        thread.join()
    assert posts == [
        ("/register", {"mode": "prefill", "registry_url": "http://127.0.0.1:8000", "bootstrap_port": 8998}),
        ("/register", {"mode": "decode", "registry_url": "http://[::1]:8001", "bootstrap_port": None}),
    ]
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(TimeoutError):
        ts.register_disaggregation_server(
            "decode", 1, None, f"http://127.0.0.1:{silent.getsockname()[1]}", timeout_s=0.05
        )


def test_prepare_abort(monkeypatch):
    names = [
        f"input_{kind}_logprobs_{part}" for kind in ("token", "top", "token_ids") for part in ("val", "idx")
    ]
    request = types.SimpleNamespace(return_logprob=False, **dict.fromkeys(names, (1,)))
    ts.prepare_abort(request, "why", 500)
    reason = request.finished_reason
    assert (reason.message, reason.status_code, reason.err_type.name) == ("why", 500, "UnknownError")
    assert request.input_top_logprobs_val == (1,)

    host = types.SimpleNamespace(
        FINISH_ABORT=lambda message, **fields: (message, fields),
        ABORT_CODE=types.SimpleNamespace(UnknownError=522),
    )
    monkeypatch.setitem(sys.modules, "tokenspeed.runtime.engine.request_types", host)
    request.return_logprob = True
    ts.prepare_abort(request, "why")
    assert request.finished_reason == ("why", {"status_code": None, "err_type": 522})
    assert [getattr(request, name) for name in names] == [[]] * 6


@pytest.mark.parametrize("kind", [ts.EmbeddingTransferError, ts.KVTransferError])
def test_errors_name_room_endpoint_and_reason(kind):
    assert str(kind(7, "why")) == f"{kind.__name__}(bootstrap_room=7): why"
    error = pickle.loads(pickle.dumps(kind(7, "why", "h:1")))
    assert str(error) == f"{kind.__name__}(bootstrap_room=7, remote_endpoint=h:1): why"


def test_settings_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("PDFSM_SECRET", "123")
    monkeypatch.setenv("PDFSM_VERIFY", "1")
    monkeypatch.setenv("PDFSM_PEER_TIMEOUT_S", "2.5")
    assert ts.EmbeddingManagerArgs(9, 1, "::1").config() == pdfsm.Config(
        bootstrap=("::1", 9), secret="123", verify=True, peer_timeout_s=2.5
    )
    monkeypatch.setenv("PDFSM_STAGING_BYTES", "1G")
    with pytest.raises(ValueError, match="PDFSM_STAGING_BYTES must be an integer, not '1G'"):
        ts.EmbeddingManagerArgs(9, 1).config()


def test_an_embedding_chunk_is_read_after_its_event(cluster):
    def send(host):
        host.ring = ring = torch.zeros(2, 12, dtype=torch.bfloat16)
        args = ts.EmbeddingArgs(0, 0, None, ring[0].data_ptr(), 24)
        assert (args.deepstack_data_ptr, args.deepstack_data_len) == (0, 0)
        event = types.SimpleNamespace(synchronize=lambda: ring.copy_(torch.arange(24).view(2, 12)))
        chunk = ts.EmbeddingChunk(
            7, args.embedding_data_ptr, 3, 2, "torch.bfloat16", 12, ring[1].data_ptr(), 4, 24, event
        )
        host.endpoint = pdfsm.EmbeddingSender(
            attrs.evolve(ts.EmbeddingManagerArgs(0, 1).config(), transport="local")
        )
        host.endpoint.register("r", chunk.room)
        host.endpoint.send("r", *chunk.tensors())
        return host.endpoint.port

    encoder, prefill = cluster.side(), cluster.side().start("EmbeddingReceiver")
    info = pdfsm.BootstrapInfo("127.0.0.1", encoder.run(send)[0], 7)
    prefill.register("r", [pdfsm.EmbeddingItem(info, 3, 2, torch.bfloat16, 4)])
    (ready,) = endings("r", prefill)
    assert ready.embeddings[0].flatten().tolist() == list(range(6))
    assert ready.deepstack[0].flatten().tolist() == list(range(12, 24))
    with pytest.raises(ValueError, match="13 bytes are not 3 rows of 2"):
        ts.EmbeddingChunk(7, 64, 3, 2, "torch.bfloat16", 13).tensors()
