import math
import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest

from pdfsm.kernels import host_copy
from pdfsm.layout.plan import Rect, Side, contiguous
from tests.kernels.test_device_copy import POOL_BYTES, check_against_a_loop, noise, random_plan

both_ways = pytest.mark.parametrize("gathers", [True, False], ids=["gather", "scatter"])
# Per rectangle: bases, rows, shape and run bytes.
ONE_CALL = {
    "one-page requests": [(4, 1, (), 32768)] * 64,
    "short runs": [(4, 2, (16,), 256)] * 64,
    "few long runs": [(2, 3, (), 2**20)],
    "few runs": [(2, 100, (), 3 * 2048)],
    "one run": [(1, 1, (), 2**22 + 1)],
    "partial pages": [(4, 3, (), 32768), (4, 1, (), 5 * 2048)] * 8,
}


def slot_between_buffers(geometries, gathers, gap_bytes=64):
    """A pool of noise, and a plan between a slot in its middle and pages on both sides of that."""
    size_bytes = sum(bases * rows * math.prod(shape) * run for bases, rows, shape, run in geometries)
    pool = noise(7 * size_bytes + 2**16, "cpu")
    slot, page, plan = pool.data_ptr() + 3 * size_bytes, pool.data_ptr(), []
    for num_bases, num_rows, shape, run_bytes in geometries:
        row_bytes = math.prod(shape) * run_bytes
        bases, rows = np.arange(num_bases), np.arange(num_rows) * row_bytes
        base_bytes = num_rows * row_bytes
        packed = Side(slot + bases * base_bytes, rows, (run_bytes,) * len(shape), packed=True)
        starts = page + bases // 2 * 2 * base_bytes + bases % 2 * (4 * size_bytes + gap_bytes)
        rect = Rect(Side(starts, 2 * rows[::-1], (2 * run_bytes,) * len(shape)), packed, shape, run_bytes)
        plan.append(rect if gathers else rect.reversed())
        slot, page = slot + rect.size_bytes, page + (num_bases + 1) // 2 * 2 * base_bytes
    return pool, plan


def outcome(pool, plan):
    expected = pool.numpy().copy()
    for rect in plan:
        for a, b in zip(*(rect.addresses(s) - pool.data_ptr() for s in (rect.src, rect.dst)), strict=True):
            expected[b : b + rect.run_bytes] = expected[a : a + rect.run_bytes]
    return expected


def test_random_plans_move_their_bytes_and_no_others():
    src = noise(POOL_BYTES, "cpu")
    for seed in range(40):
        dst = noise(POOL_BYTES, "cpu", seed + 1)
        check_against_a_loop(host_copy, random_plan(np.random.default_rng(seed), src, dst), src, dst)


@both_ways
@pytest.mark.parametrize("gap_bytes", [0, 1, 16])
@pytest.mark.parametrize("run_bytes", [1, 24, 1001, 4096, 2**17, 2**17 + 1])
def test_any_size_and_alignment_is_copied(gathers, gap_bytes, run_bytes):
    geometries = [(2, 3, (), run_bytes), (2, 0, (), 8), (2, 1, (2,), run_bytes), (2, 2, (), 7)]
    pool, plan = slot_between_buffers(geometries, gathers, gap_bytes)
    expected = outcome(pool, plan)
    host_copy.copy(plan)
    assert np.array_equal(pool.numpy(), expected)


@both_ways
def test_a_gap_in_the_slot_is_left_alone(gathers):
    pool, plan = slot_between_buffers([(2, 2, (), 4096)] * 3, gathers)
    expected = outcome(pool, plan[::2])
    host_copy.copy(plan[::2])
    assert np.array_equal(pool.numpy(), expected)


def test_an_empty_plan_needs_no_call():
    assert host_copy.prepare([contiguous(4096, 8192, 0)]) == []


@both_ways
@pytest.mark.parametrize("name", ONE_CALL)
@pytest.mark.parametrize("gap_bytes", [0, 64])
def test_a_slot_takes_one_call_and_no_temporary(name, gathers, gap_bytes):
    pool, plan = slot_between_buffers(ONE_CALL[name], gathers, gap_bytes)
    before, expected = pool.numpy().copy(), outcome(pool, plan)
    (call,) = host_copy.prepare(plan)
    assert np.array_equal(pool.numpy(), before)
    tracemalloc.start()
    try:
        call()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**16
    assert np.array_equal(pool.numpy(), expected)


@both_ways
@pytest.mark.parametrize("name", ONE_CALL)
@pytest.mark.parametrize("gap_bytes", [0, 64])
def test_the_whole_copy_ends_while_another_thread_keeps_the_gil(name, gathers, gap_bytes):
    pool, plan = slot_between_buffers(ONE_CALL[name], gathers, gap_bytes)
    before, expected, now = pool.numpy().tobytes(), outcome(pool, plan).tobytes(), pool.numpy().data
    (call,) = host_copy.prepare(plan)
    in_call, verdicts, deadline = False, [], time.monotonic() + 10

    def keep_the_gil():
        while not in_call and time.monotonic() < deadline:
            time.sleep(0)
        while bytes(now) != expected and time.monotonic() < deadline:
            pass
        verdicts.append(in_call and bytes(now) == expected)

    interval_s, thread = sys.getswitchinterval(), threading.Thread(target=keep_the_gil)
    sys.setswitchinterval(1000)  # So the GIL changes hands only where it is released.
    try:
        thread.start()
        while not verdicts and time.monotonic() < deadline:
            now[:] = before
            in_call = True
            call()
            in_call = False
        thread.join()
    finally:
        sys.setswitchinterval(interval_s)
    assert verdicts == [True]
