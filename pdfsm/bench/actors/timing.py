"""Small measurements that several actors share."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from pdfsm.bench.work import Place

_STEP_ITERATIONS = 20_000
_BATCHES = 20
_SLEEP_US = 50
_usleep_with_gil = ctypes.PyDLL(None).usleep


def join_group(place: Place, name: str, rank: int, ranks: int) -> Any:
    """A side's ranks share one host."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = Path(place.folder, Path(name).name).as_uri()
    dist.init_process_group("gloo", store, world_size=ranks, rank=rank)
    return dist.group.WORLD


def time_s(function: Callable[..., object], *arguments: object) -> float:
    start_s = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_s


def host_step() -> None:
    """A scheduler's own Python: a fixed amount of it, about a millisecond, that needs the GIL throughout."""
    total = 0
    for number in range(_STEP_ITERATIONS):
        total += number * number


def hold_gil(duration_s: float) -> None:
    """Holds the GIL without using a core. As with real work, time lost to other threads is added."""
    longest_s, last_s = 2 * _usual_sleep_s(), time.perf_counter()
    while duration_s > 0:
        _usleep_with_gil(_SLEEP_US)
        now_s = time.perf_counter()
        duration_s -= min(now_s - last_s, longest_s)
        last_s = now_s


@functools.cache
def _usual_sleep_s() -> float:
    return statistics.median([time_s(_usleep_with_gil, _SLEEP_US) for _ in range(51)])


def poll_time_s(poll: Callable[[], object], calls: int, work_s: float) -> float:
    """The median call. With no work between them, calls are timed in batches, since one can be too quick."""
    batch, times_s = 1 if work_s else max(1, calls // _BATCHES), []
    for _ in range(calls // batch):
        until_s = time.perf_counter() + work_s
        while time.perf_counter() < until_s:
            pass
        start_s = time.perf_counter()
        for _ in range(batch):
            poll()
        times_s.append((time.perf_counter() - start_s) / batch)
    return statistics.median(times_s)


def forget_peak() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_resident_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * max(map(int, re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status)))
