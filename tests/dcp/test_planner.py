import importlib
import itertools
import json
import random
from pathlib import Path

import pytest
import torch

from pdfsm.dcp import _planner, plan_dcp_decode_metadata, prepare_decode_context_parallel_metadata
from tests.kernels.devices import CUDA, busy_stream, gpu, import_triton

VECTORS = json.loads((Path(__file__).parents[1] / "vectors/dcp.json").read_text())
DECODE_TENSORS = ("kv_lens", "kv_indptr", "kv_indices")
EXTEND_TENSORS = ("seq_lens", "extend_prefix_lens", "extend_seq_lens", "req_pool_indices", "req_to_token")


@pytest.fixture(params=["triton", "torch"])
def implementation(request):
    return request.param


@pytest.fixture(params=["cpu", CUDA])
def device(request, implementation, monkeypatch):
    if implementation == "triton":
        import_triton(request.param)
    module = importlib.import_module(f"pdfsm.dcp._with_{implementation}")
    monkeypatch.setattr(_planner, "_implementation", lambda device: module)
    return request.param


def ranks(case):
    return {name: case[name] for name in ("dcp_rank", "dcp_size")}


def decode_tensors(case, device, dtype=torch.int32):
    return [torch.tensor(case[name], dtype=dtype, device=device) for name in DECODE_TENSORS]


def decode(case, tensors):
    plan_dcp_decode_metadata(*tensors, False, {}, len(case["kv_lens"]), **ranks(case))
    return tensors


def decoded(case):
    rank, size, entries = case["dcp_rank"], case["dcp_size"], case["kv_indices"]
    shares = [
        entries[at : at + n][rank::size] for at, n in zip(case["kv_indptr"], case["kv_lens"], strict=False)
    ]
    packed = [slot // size for share in shares for slot in share]
    indptr = [0, *itertools.accumulate(map(len, shares))]
    tail = case["kv_indptr"][len(indptr) :]
    return [list(map(len, shares)), indptr + tail, packed + entries[len(packed) :]]


def decode_case(rng, lens, size, num_entries=None):
    indptr = [0, *itertools.accumulate(lens)]
    entries = rng.choices(range(2**31), k=num_entries or indptr[-1] + rng.randrange(3))
    tensors = {"kv_lens": lens, "kv_indptr": [*indptr, -7], "kv_indices": entries}
    return tensors | {"dcp_size": size, "dcp_rank": rng.randrange(size)}


def extend(case, device, dtype=torch.int32, **changes):
    arguments = {name: torch.tensor(case[name], dtype=dtype, device=device) for name in EXTEND_TENSORS}
    arguments |= {"extend_prefix_lens_cpu": case["extend_prefix_lens"], "seq_lens_sum": sum(case["seq_lens"])}
    arguments |= {"kv_buffer_shape": (9, 1, 4), "kv_cache_dtype": torch.bfloat16, "kv_cache_device": device}
    return prepare_decode_context_parallel_metadata(**(arguments | ranks(case) | changes))


def index_lists(plan):
    tensors = (plan.dcp_kv_indptr, plan.dcp_kv_indices, plan.dcp_local_prefix_kv_indices)
    assert {tensor.dtype for tensor in tensors} == {torch.int32}
    return [tensor.tolist() for tensor in tensors]


@pytest.mark.parametrize("replay", [False, True])
def test_decode_equals_the_recorded_vectors(device, replay):
    for vector in VECTORS["decode"]:
        case, out = vector["in"], vector["out"]
        tensors, on_host = decode_tensors(case, device), torch.tensor(out["kv_lens"])
        plan_dcp_decode_metadata(*tensors, replay, {"kv_len_arr_cpu": on_host}, len(on_host), **ranks(case))
        entries = out["kv_indices"] + case["kv_indices"][len(out["kv_indices"]) :]
        assert [tensor.tolist() for tensor in tensors] == [out["kv_lens"], out["kv_indptr"], entries]
        assert on_host.tolist() == out["kv_lens"]


def test_extend_equals_the_recorded_vectors(device):
    for vector in VECTORS["extend"]:
        case, out = vector["in"], vector["out"]
        plan = extend(case, device, kv_buffer_shape=case["kv_buffer_shape"])
        assert index_lists(plan) == [
            out["dcp_kv_indptr"],
            out["dcp_kv_indices"],
            out["dcp_local_prefix_kv_indices"],
        ]
        assert plan.dcp_extend_prefix_lens_sum == out["dcp_extend_prefix_lens_sum"]
        assert list(plan.dcp_kv_buffer.shape) == out["dcp_kv_buffer_shape"]
        assert (plan.dcp_kv_buffer.dtype, plan.dcp_kv_buffer.device.type) == (torch.bfloat16, device)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_decode_of_long_and_empty_requests(device, dtype):
    rng = random.Random(0)
    batches = [([], 2), ([0, 0], 3), ([1, 1, 1], 8), ([3, 2], 1), ([9000, 0, 1, 2049], 2)]
    if device == "cuda":
        batches += [(rng.choices(range(8192), k=64), 2), (rng.choices(range(40), k=2500), 8)]
    for lens, size in batches:
        case = decode_case(rng, lens, size)
        assert [tensor.tolist() for tensor in decode(case, decode_tensors(case, device, dtype))] == decoded(
            case
        )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_extend_of_long_and_empty_requests(device, dtype):
    rng = random.Random(0)
    batches = [[], [(0, 3), (0, 0)], [(5000, 1), (0, 7), (1025, 1100), (2, 0)]]
    if device == "cuda":
        batches += [
            [(rng.randrange(n), rng.randrange(n)) for _ in range(k)] for n, k in ((4096, 64), (20, 2500))
        ]
    for batch in batches:
        prefixes, news = [prefix for prefix, _ in batch], [new for _, new in batch]
        table = [rng.choices(range(10**6), k=max(prefixes, default=0) + 1) for _ in range(len(batch) + 1)]
        rows = rng.sample(range(len(table)), len(batch))
        lens = list(map(sum, batch))
        case = dict(
            zip(EXTEND_TENSORS, (lens, prefixes, news, rows, table), strict=True), dcp_rank=1, dcp_size=3
        )
        old, fresh = itertools.count(), itertools.count(sum(prefixes))
        order = [next(kind) for prefix, new in batch for kind in [old] * prefix + [fresh] * new]
        owned = [s // 3 for row, n in zip(rows, prefixes, strict=True) for s in table[row][:n] if s % 3 == 1]
        plan = extend(case, device, dtype, extend_prefix_lens_cpu=torch.tensor(prefixes, dtype=dtype))
        assert index_lists(plan) == [[0, *itertools.accumulate(lens)], order, owned]


def test_one_rank_needs_no_extend_plan():
    assert extend(VECTORS["extend"][0]["in"], "cpu", dcp_rank=0, dcp_size=1) is None


@pytest.mark.parametrize(
    ("lists", "changes", "words"),
    [
        ({"extend_seq_lens": [9]}, {}, "9 prefix and 9 new tokens"),
        ({"req_pool_indices": [2]}, {}, "row 2 of req_to_token"),
        ({"req_pool_indices": [-1]}, {}, "row -1 of req_to_token"),
        ({"req_to_token": [[1, 2]]}, {}, "needs 9 slots"),
        ({}, {"seq_lens_sum": 16}, "add up to 17"),
        ({}, {"extend_prefix_lens_cpu": [1]}, "adds up to 1,"),
        ({}, {"extend_prefix_lens_cpu": [4, 5]}, "2 entries, for 1 requests"),
        ({"extend_seq_lens": [4, 4]}, {}, "extend_seq_lens has 2 entries"),
        ({"req_to_token": [1]}, {}, "2-dimensional"),
        ({}, {"seq_lens": [17]}, "must be a tensor"),
        ({}, {"dcp_rank": 3}, "dcp_rank must be an integer from 0 to 2"),
    ],
)
def test_an_extend_batch_that_does_not_add_up_is_named(device, lists, changes, words):
    with pytest.raises(ValueError, match=words):
        extend(VECTORS["extend"][0]["in"] | lists, device, **changes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dcp_size": 0}, "dcp_size"),
        ({"dcp_rank": -1}, "dcp_rank"),
        ({"bs": 1}, "kv_lens has 2 entries"),
        ({"kv_indptr": torch.tensor([0, 2])}, "need 3"),
        ({"kv_indices": torch.zeros(4)}, "int32 or int64"),
        ({"kv_indices": torch.arange(8)[::2]}, "contiguous"),
        ({"kv_indices": torch.arange(4, device="meta")}, "on meta"),
        ({"kv_indices": torch.arange(3)}, "has only 3"),
    ],
)
def test_a_wrong_decode_argument_is_named_and_nothing_changes(changes, words):
    lens = torch.tensor([2, 2])
    arguments = {
        "kv_lens": lens,
        "kv_indptr": torch.tensor([0, 2, 4]),
        "kv_indices": torch.arange(4),
        "bs": 2,
    }
    arguments |= {"init_metadata_replay": False, "fast_decode_kwargs": {}, "dcp_rank": 0, "dcp_size": 2}
    with pytest.raises(ValueError, match=words):
        plan_dcp_decode_metadata(**(arguments | changes))
    assert lens.tolist() == [2, 2]


@pytest.mark.parametrize("implementation", ["triton"])
def test_lengths_beyond_the_entries_write_nothing_outside_them(device):
    case = decode_case(random.Random(0), [50, 50], 2)
    lens, indptr, entries = decode_tensors(case, device)
    decode(case, [lens, indptr, entries[:10]])
    assert entries[10:].tolist() == case["kv_indices"][10:]


@gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_decode_never_waits_and_a_graph_replays_it_on_new_lengths(device):
    rng, graph = random.Random(0), torch.cuda.CUDAGraph()
    cases = [
        decode_case(rng, rng.choices(range(n), k=16), 2, 2**17) | {"dcp_rank": 1} for n in (9, 8192, 500)
    ]
    decode(cases[0], decode_tensors(cases[0], device))
    tensors = decode_tensors(cases[0], device)
    with busy_stream():
        decode(cases[0], tensors)
    with torch.cuda.graph(graph):
        decode(cases[0], tensors)
    for case in cases:
        for tensor, fresh in zip(tensors, decode_tensors(case, device), strict=True):
            tensor.copy_(fresh)
        graph.replay()
        assert [tensor.tolist() for tensor in tensors] == decoded(case)


@gpu
def test_extend_reads_a_table_larger_than_4_gib():
    case = VECTORS["extend"][0]["in"]
    table = torch.zeros((2**13 + 1, 2**18), dtype=torch.int32, device="cuda")
    table[-1, :18] = torch.tensor(case["req_to_token"][0])
    plan = extend(case | {"req_pool_indices": [2**13]}, "cuda", req_to_token=table)
    assert index_lists(plan)[2] == VECTORS["extend"][0]["out"]["dcp_local_prefix_kv_indices"]
