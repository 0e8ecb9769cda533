"""The bytes that `pdfsm doctor` asks a sender for. Both can compute them, and they come from no cache."""

from __future__ import annotations

import hashlib

import numpy as np

from pdfsm.layout.plan import Indices, Plan, Rect, Side

RUN_BYTES, _SHIFTS, _SHIFT_BYTES = 4096 * 64, 251, 256
PATTERN_BYTES = RUN_BYTES + _SHIFTS * _SHIFT_BYTES


def pattern() -> bytes:
    """It does not compress."""
    return hashlib.shake_128(b"pdfsm").digest(PATTERN_BYTES)


def plan(source: int, destination: int, size_bytes: int, number: int) -> Plan:
    """Each run of each transfer starts elsewhere in the pattern, so one that is stale or misplaced shows."""
    starts, run_bytes = _runs(size_bytes, number)
    src = Side(np.array([source]), starts, ())
    return [Rect(src, Side(np.array([destination]), np.arange(len(starts)) * run_bytes, ()), (), run_bytes)]


def expected(size_bytes: int, number: int) -> bytes:
    """At most `size_bytes`: only whole runs are sent."""
    (starts, run_bytes), source = _runs(size_bytes, number), pattern()
    return b"".join(source[start : start + run_bytes] for start in starts.tolist())


def _runs(size_bytes: int, number: int) -> tuple[Indices, int]:
    run_bytes = min(size_bytes, RUN_BYTES)
    return (number % _SHIFTS + np.arange(size_bytes // run_bytes)) % _SHIFTS * _SHIFT_BYTES, run_bytes
