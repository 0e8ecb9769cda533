import ctypes
import itertools
import math
import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from pdfsm.kernels import copy_stream, copy_table
from pdfsm.kernels.cuda_driver import CudaError, pin, unpin
from pdfsm.kernels.device_copy import DeviceCopier
from pdfsm.kernels.raw_memory import tensor_at
from pdfsm.layout.plan import Rect, Side, contiguous
from tests.kernels.devices import busy_stream, gpu, import_triton, on_every_device

POOL_BYTES = 2**21
with_both = pytest.mark.parametrize("use_triton", [True, False], ids=["triton", "torch"])


def copier_for(device, use_triton):
    if use_triton:
        import_triton(device)
    return DeviceCopier(torch.device(device), use_triton=use_triton)


def noise(size_bytes, device, seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    values = torch.randint(256, (size_bytes,), dtype=torch.uint8, device=device, generator=generator)
    if values.is_cuda:
        torch.cuda.synchronize()
    return values


def random_side(rng, start, counts, run_bytes, alignment):
    """Disjoint runs, with the axes nested in a random order, padded, and sometimes running backwards."""
    steps, span = [0] * len(counts), run_bytes
    for axis in rng.permutation(len(counts)):
        steps[axis] = (-(-span // alignment) + int(rng.integers(2))) * alignment
        span = steps[axis] * counts[axis]
    start += alignment * int(rng.integers(3))
    for axis in range(2, len(counts)):
        if rng.random() < 0.2:
            start, steps[axis] = start + steps[axis] * (counts[axis] - 1), -steps[axis]
    bases, rows = (rng.permutation(counts[axis]) * steps[axis] for axis in (0, 1))
    return Side(bases + start, rows, tuple(steps[2:]))


def random_plan(rng, src, dst):
    plan = []
    for part in range(rng.integers(1, 6)):
        alignment = int(rng.choice([1, 2, 4, 8, 16, 16]))
        counts = [int(n) for n in rng.integers(1, 4, 2 + rng.integers(6))]
        longest = max(1, min(1500, 4000 // math.prod(counts)) // alignment)
        run_bytes = alignment * int(rng.integers(1, longest + 1)) + int(rng.choice([0, 0, 0, 3]))
        starts = (pool.data_ptr() + part * (POOL_BYTES // 8) for pool in (src, dst))
        sides = [random_side(rng, start, counts, run_bytes, alignment) for start in starts]
        plan.append(Rect(*sides, tuple(counts[2:]), run_bytes))
    return plan


def check_against_a_loop(copier, plan, src, dst):
    source, expected = src.cpu().numpy(), dst.cpu().numpy().copy()
    for rect in plan:
        counts = (len(rect.src.bases), len(rect.src.rows), *rect.shape)
        for base, row, *index in itertools.product(*map(range, counts)):
            a, b = (
                int(side.bases[base] + side.rows[row] + np.dot(index, side.strides)) - pool.data_ptr()
                for side, pool in ((rect.src, src), (rect.dst, dst))
            )
            expected[b : b + rect.run_bytes] = source[a : a + rect.run_bytes]
    copier.copy(plan)
    assert np.array_equal(dst.cpu().numpy(), expected)


@on_every_device
@with_both
def test_random_plans_move_their_bytes_and_no_others(device, use_triton):
    copier, src = copier_for(device, use_triton), noise(POOL_BYTES, device)
    for seed in range(25 if device == "cpu" else 150):
        dst = noise(POOL_BYTES, device, seed + 1)
        check_against_a_loop(copier, random_plan(np.random.default_rng(seed), src, dst), src, dst)


@on_every_device
@pytest.mark.parametrize(("shift", "size_bytes"), [(0, 1), (0, 16384), (0, 16400), (0, 50001), (1, 3073)])
def test_long_runs_cross_tiles(device, shift, size_bytes):
    src, dst = noise(2**16, device), noise(2**16, device, 1)
    plan = [contiguous(src.data_ptr() + shift, dst.data_ptr() + 32, size_bytes)]
    check_against_a_loop(copier_for(device, True), plan, src, dst)


def test_bases_too_large_to_count_in_32_bits_are_split(monkeypatch):
    monkeypatch.setattr(copy_table, "MAX_BASE_WORDS", 64)
    src, dst = noise(2**15, "cpu"), noise(2**15, "cpu", 1)
    rng = np.random.default_rng(0)
    sides = [random_side(rng, pool.data_ptr(), [1, 3, 3], 1600, 16) for pool in (src, dst)]
    plan = [Rect(*sides, (3,), 1600)]
    assert copy_table.encode(plan).num_rects == 18
    check_against_a_loop(copier_for("cpu", True), plan, src, dst)


def test_an_odd_tail_leaves_the_rest_of_a_run_wide():
    table = copy_table.encode([contiguous(4096, 8192, 1003)])
    headers = table.entries[: 2 * copy_table.HEADER_FIELDS].reshape(2, -1)
    assert headers[:, 1:3].tolist() == [[16, 62], [1, 11]]


@with_both
def test_empty_and_malformed_plans_write_nothing(use_triton):
    copier, src, dst = copier_for("cpu", use_triton), noise(64, "cpu"), torch.zeros(64, dtype=torch.uint8)
    good = contiguous(src.data_ptr(), dst.data_ptr(), 64)
    no_rows = [Side(side.bases, side.rows[:0], ()) for side in (good.src, good.dst)]
    copier.copy([])
    copier.copy([Rect(*no_rows, (), 8), Rect(good.src, good.dst, (), 0)])
    with pytest.raises(ValueError, match="1 bases of 0 rows"):
        copier.copy([good, Rect(good.src, no_rows[1], (), 8)])
    with pytest.raises(ValueError, match="strides"):
        copier.copy([good, Rect(good.src, good.dst, (2,), 8)])
    assert not dst.any()


@on_every_device
def test_a_tensor_at_an_address_shares_its_bytes(device):
    pool = torch.zeros(8, dtype=torch.uint8, device=device)
    tensor_at(pool.data_ptr() + 3, 2, device).fill_(9)
    assert pool.tolist() == [0, 0, 0, 9, 9, 0, 0, 0]


@on_every_device
def test_everything_runs_without_triton(device):
    script = f"""
import sys
sys.modules["triton"] = None
import torch
from pdfsm.dcp import plan_dcp_decode_metadata
from pdfsm.kernels.device_copy import DeviceCopier
from pdfsm.layout.plan import contiguous
pool, lens, indptr = (torch.tensor(values, device="{device}") for values in ([2, 4, 0, 0], [4], [0, 4]))
DeviceCopier(pool.device).copy([contiguous(pool.data_ptr(), pool.data_ptr() + 16, 16)])
plan_dcp_decode_metadata(lens, indptr, pool, False, {{}}, 1, dcp_rank=1, dcp_size=2)
print(pool.tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[2, 2, 2, 4]\n"


@gpu
@with_both
def test_pages_beyond_4_gib(use_triton):
    src = noise(5 * 2**30, "cuda").view(-1, 2**15)
    dst = torch.zeros_like(src)
    rng = np.random.default_rng(0)
    taken, given = (rng.permutation(len(src))[:140_000] for _ in range(2))
    sides = [
        Side(np.array([pool.data_ptr()]), pages * 2**15, ()) for pool, pages in ((src, taken), (dst, given))
    ]
    expected = torch.zeros_like(dst)
    expected[given] = src[taken]
    torch.cuda.synchronize()
    copier_for("cuda", use_triton).copy([Rect(*sides, (), 2**15)])
    assert torch.equal(dst, expected)


@gpu
@pytest.mark.parametrize("shift", [0, 1])
def test_one_run_longer_than_4_gib(shift):
    src = noise(5 * 2**30, "cuda")[shift:]
    dst = torch.zeros_like(src)
    torch.cuda.synchronize()
    copier_for("cuda", True).copy([contiguous(src.data_ptr(), dst.data_ptr(), len(src))])
    assert torch.equal(dst, src)


@gpu
def test_a_copy_neither_compiles_nor_waits_for_the_default_stream(monkeypatch):
    copier, src, dst = copier_for("cuda", True), noise(POOL_BYTES, "cuda"), noise(POOL_BYTES, "cuda", 1)
    monkeypatch.setattr("pdfsm.kernels.copy_kernel.launch._kernel", None)
    with busy_stream():
        copier.copy(random_plan(np.random.default_rng(0), src, dst))
        copier.copy([contiguous(src.data_ptr(), dst.data_ptr(), POOL_BYTES)])
    assert torch.equal(dst, src)


@gpu
def test_threads_share_a_copier():
    copier, src, dst = copier_for("cuda", True), noise(POOL_BYTES, "cuda"), noise(POOL_BYTES, "cuda", 1)
    plans = [
        [contiguous(src.data_ptr() + at, dst.data_ptr() + at, 4096)] for at in range(0, POOL_BYTES, 4096)
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(copier.copy, plans))
    assert torch.equal(dst, src)


@gpu
@with_both
def test_a_pinned_shared_mapping_serves_as_either_end(use_triton):
    copier, src, dst = copier_for("cuda", use_triton), noise(POOL_BYTES, "cuda"), noise(POOL_BYTES, "cuda", 1)
    with os.fdopen(os.memfd_create("ring"), "r+b") as file:
        file.truncate(POOL_BYTES)
        ring = mmap.mmap(file.fileno(), POOL_BYTES)
        address = ctypes.addressof(ctypes.c_char.from_buffer(ring))
        mapped = pin(address, POOL_BYTES)
        copier.copy([contiguous(src.data_ptr(), mapped, POOL_BYTES)])
        assert file.read() == src.cpu().numpy().tobytes()
        copier.copy([contiguous(mapped, dst.data_ptr(), POOL_BYTES)])
        unpin(address)
    with pytest.raises(CudaError, match="cuMemHostUnregister"):
        unpin(address)
    assert torch.equal(dst, src)


@gpu
@with_both
def test_more_copies_than_slots_start_behind_a_busy_stream(use_triton):
    copier, src, dst = copier_for("cuda", use_triton), noise(POOL_BYTES, "cuda"), noise(POOL_BYTES, "cuda", 1)
    size_bytes = POOL_BYTES // (32 * copy_stream.SLOTS if use_triton else 2 * copy_stream.SLOTS)
    with torch.cuda.stream(copier._stream._stream), busy_stream():
        copies = [
            copier.start([contiguous(src.data_ptr() + at, dst.data_ptr() + at, size_bytes)])
            for at in range(0, POOL_BYTES, size_bytes)
        ]
        assert not any(copy.done() for copy in copies)
    while not copies[-1].done():
        pass
    assert all(copy.done() for copy in copies)
    assert torch.equal(dst, src)


@gpu
def test_a_table_larger_than_all_slots_starts_behind_a_busy_stream():
    copier, src, dst = copier_for("cuda", True), noise(POOL_BYTES, "cuda"), noise(POOL_BYTES, "cuda", 1)
    rows = np.arange(POOL_BYTES)
    sides = Side(np.array([src.data_ptr()]), rows, ()), Side(np.array([dst.data_ptr()]), rows[::-1], ())
    with torch.cuda.stream(copier._stream._stream), busy_stream():
        copy = copier.start([Rect(*sides, (), 1)])
        assert not copy.done()
    copy.wait()
    assert torch.equal(dst, src.flip(0))


def in_new_process(script, **environment):
    imports = (
        "import torch; from pdfsm.kernels import cuda_driver; from pdfsm.layout.plan import contiguous;"
        "from pdfsm.kernels.device_copy import DeviceCopier\n"
    )
    command = [sys.executable, "-c", imports + script]
    child = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=100)
    assert child.returncode == 0, child.stderr
    return child


@gpu
def test_a_copy_that_faults_raises_when_asked():
    script = """
copy = DeviceCopier("cuda").start([contiguous(4096, 8192, 64)])
try:
    while not copy.done():
        pass
except cuda_driver.CudaError as error:
    print(error.code)
"""
    assert in_new_process(script).stdout == "CUDA_ERROR_ILLEGAL_ADDRESS\n"


@gpu
def test_without_a_c_compiler_torch_copies_and_the_doctor_says_so(tmp_path):
    script = """
import logging
from pdfsm.doctor.memory import check_cuda
logging.basicConfig()
pool = torch.tensor([2, 4, 0, 0], device="cuda")
for _ in range(2):
    DeviceCopier("cuda").copy([contiguous(pool.data_ptr(), pool.data_ptr() + 16, 16)])
print(pool.tolist(), [each.topic for each in check_cuda() if each.status != "ok"])
"""
    child = in_new_process(script, CC=str(tmp_path / "absent"), TRITON_CACHE_DIR=str(tmp_path))
    assert child.stdout == "[2, 4, 2, 4] ['triton']\n"
    assert child.stderr.count("Triton cannot compile") == 1


@gpu
def test_ignoring_captures_makes_no_context():
    script = """
cuda_driver.ignore_captures()
print(torch._C._cuda_hasPrimaryContext(0))
"""
    assert in_new_process(script).stdout == "False\n"
