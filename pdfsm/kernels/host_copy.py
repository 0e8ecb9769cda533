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
# `take` gathers without a temporary, but needs an index for every stretch of equal, aligned size.
_MIN_TAKE_BYTES = 64


def host_bytes(address: int, size_bytes: int) -> npt.NDArray[np.uint8]:
    return np.ndarray((size_bytes,), np.uint8, _ADDRESS_SPACE, address - 1)


def copy(plan: Plan) -> None:
    for rect in plan:
        if rect.dst.packed and _take(rect):
            continue
        source, index = _view(rect, rect.src)
        values = source[index]
        target, index = _view(rect, rect.dst)
        target[index] = values


def _view(rect: Rect, side: Side) -> tuple[npt.NDArray[Any], Indices | slice]:
    """A scattered side is seen as having a row at every byte, so that one index reaches all its buffers."""
    index: Indices | slice = slice(None)
    if side.packed:
        low, rows = int(side.bases[0]), len(side.bases) * len(side.rows)
        row_stride = rect.run_bytes * math.prod(rect.shape)
    else:
        starts = (side.bases[:, None] + side.rows).ravel()
        low = int(starts.min())
        index = starts - low
        rows, row_stride = int(index.max()) + 1, 1
    shape, strides = (rows, *rect.shape), (row_stride, *side.strides)
    return np.ndarray(shape, f"V{rect.run_bytes}", _ADDRESS_SPACE, low - 1, strides), index


def _take(rect: Rect) -> bool:
    if rect.run_bytes < _MIN_TAKE_BYTES:
        return False
    target, starts = int(rect.dst.bases[0]), rect.addresses(rect.src)
    low, high = int(starts.min()), int(starts.max()) + rect.run_bytes
    index = starts - low
    unit = math.gcd(rect.run_bytes, int(np.gcd.reduce(index)))
    # numpy would copy everything once more if the source's span enclosed the target.
    if unit < _MIN_TAKE_BYTES or low < target < high:
        return False
    index //= unit
    if unit < rect.run_bytes:
        index = (index[:, None] + np.arange(rect.run_bytes // unit)).ravel()
    output = host_bytes(target, len(index) * unit).reshape(-1, unit)
    host_bytes(low, high - low).reshape(-1, unit).take(index, 0, output, "clip")
    return True
