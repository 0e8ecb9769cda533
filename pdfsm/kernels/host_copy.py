"""Carries out a copy plan in host memory, in a few numpy calls that release the GIL."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np
import numpy.typing as npt

from pdfsm.layout.plan import Indices, Plan, Rect, Side

# numpy views need a buffer. This one spans all addresses from 1 on, and is read only where a plan points.
_ADDRESS_SPACE: Any = (ctypes.c_char * (1 << 57)).from_address(1)
# `take` needs no temporary, but costs a call per buffer and an index per run.
_MIN_TAKE_BYTES = 256 << 10
_MIN_TAKE_RUN_BYTES = 64


def host_bytes(address: int, size_bytes: int) -> npt.NDArray[np.uint8]:
    return np.ndarray((size_bytes,), np.uint8, _ADDRESS_SPACE, address - 1)


def copy(plan: Plan) -> None:
    for rect in plan:
        source, target = _packed(rect, rect.src), _packed(rect, rect.dst)
        if target is not None and source is None and _take(rect, target):
            continue
        if source is None:
            runs, index = _scattered(rect, rect.src)
            source = runs[index]
        if target is None:
            runs, index = _scattered(rect, rect.dst)
            runs[index] = source
        else:
            target[...] = source


def _view(address: int, rect: Rect, rows: int, row_stride: int, side: Side) -> npt.NDArray[Any]:
    shape, strides = (rows, *rect.shape), (row_stride, *side.strides)
    return np.ndarray(shape, f"V{rect.run_bytes}", _ADDRESS_SPACE, address - 1, strides)


def _packed(rect: Rect, side: Side) -> npt.NDArray[Any] | None:
    """The side as a plain array, if its rows follow each other without gaps."""
    row_bytes = rect.run_bytes * math.prod(rect.shape)
    rows, bases = side.rows, side.bases
    if rows[-1] - rows[0] != (len(rows) - 1) * row_bytes or (rows[1:] - rows[:-1] != row_bytes).any():
        return None
    if len(bases) > 1 and (bases[1:] - bases[:-1] != len(rows) * row_bytes).any():
        return None
    return _view(int(bases[0] + rows[0]), rect, len(bases) * len(rows), row_bytes, side)


def _scattered(rect: Rect, side: Side) -> tuple[npt.NDArray[Any], Indices]:
    """A view in which a row starts at every byte, so that one index reaches all buffers at once."""
    starts = (side.bases[:, None] + side.rows).ravel()
    low = int(starts.min())
    return _view(low, rect, int(starts.max()) - low + 1, 1, side), starts - low


def _take(rect: Rect, target: npt.NDArray[Any]) -> bool:
    buffer_bytes = rect.size_bytes // len(rect.src.bases)
    if (
        buffer_bytes < _MIN_TAKE_BYTES
        or rect.run_bytes < _MIN_TAKE_RUN_BYTES
        or not target.flags.c_contiguous
    ):
        return False
    offsets = rect.offsets(rect.src)
    low = int(offsets.min())
    unit = math.gcd(rect.run_bytes, int(np.gcd.reduce(offsets - low)))
    if unit < _MIN_TAKE_RUN_BYTES:
        return False
    index = ((offsets - low)[:, None] // unit + np.arange(rect.run_bytes // unit)).ravel()
    span_bytes = (int(index.max()) + 1) * unit
    outputs = target.reshape(-1).view(np.uint8).reshape(len(rect.src.bases), -1, unit)
    for base, output in zip(rect.src.bases.tolist(), outputs, strict=True):
        np.take(host_bytes(base + low, span_bytes).reshape(-1, unit), index, 0, output, "clip")
    return True
