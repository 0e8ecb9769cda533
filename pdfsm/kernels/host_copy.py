"""Carries out a copy plan in host memory, in a few native calls that each release the GIL once."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from pdfsm.layout.plan import Indices, Plan, Rect, Side

_Call: TypeAlias = Callable[[], object]

# numpy views need a buffer. This one spans all addresses, and is touched only where a plan points. It starts
# below address 0: numpy takes a view that wraps around to overlap nothing, and so makes no temporary copy.
_BELOW_ZERO = 1 << 48
_SPAN_BYTES = 1 << 57
_ADDRESS_SPACE: Any = (ctypes.c_char * (_BELOW_ZERO + _SPAN_BYTES)).from_address(-_BELOW_ZERO)
# `take` needs an index for every unit of equal, aligned size. Below this size only few are worth making.
_MIN_UNIT_BYTES = 64
_CHEAP_INDICES = 2**14
# Runs of different lengths share a call if they divide into units of this size.
_MIN_SHARED_BYTES = 256
# An indexed assignment keeps the GIL up to this many items, and an item's size is a C int.
_GIL_KEPT_ITEMS = 500
_MAX_ITEM_BYTES = 2**30


def host_bytes(address: int, size_bytes: int) -> npt.NDArray[np.uint8]:
    return _view(address, (size_bytes,), np.uint8)


def copy(plan: Plan) -> None:
    for call in prepare(plan):
        call()


def prepare(plan: Plan) -> list[_Call]:
    """Calls that carry out the plan when made in order, on any thread. No source may overlap a target.

    Rectangles whose packed sides adjoin share one call. A copy takes two, through a temporary, if neither
    side is packed, or if it gathers from buffers that are not aligned alike to 64 bytes.
    """
    calls: list[_Call] = []
    for rects, size_bytes, unit in _batches(plan):
        src, dst = rects[0].src, rects[0].dst
        if len(rects) == 1 and (size_bytes == unit or (src.packed and dst.packed)):
            calls.append(functools.partial(ctypes.memmove, _start(dst), _start(src), size_bytes))
        elif dst.packed:
            calls += _gather(_addresses(rects, "src", unit), unit, host_bytes(_start(dst), size_bytes))
        elif src.packed:
            calls += _scatter(host_bytes(_start(src), size_bytes), _addresses(rects, "dst", unit), unit)
        else:
            packed = np.empty(size_bytes, np.uint8)
            calls += _gather(_addresses(rects, "src", unit), unit, packed)
            calls += _scatter(packed, _addresses(rects, "dst", unit), unit)
    return calls


def _batches(plan: Plan) -> Iterator[tuple[list[Rect], int, int]]:
    """Neighbours that can share a call, their size in bytes, and a unit that divides all their runs."""
    rects: list[Rect] = []
    total = unit = 0
    end = None
    for rect in plan:
        if not (size_bytes := rect.size_bytes):
            continue
        gathers, run_bytes = rect.dst.packed, rect.run_bytes
        start = _start(rect.dst) if gathers else _start(rect.src) if rect.src.packed else None
        shared = math.gcd(unit, run_bytes)
        if rects and ((gathers, start) != end or (run_bytes != unit and shared < _MIN_SHARED_BYTES)):
            yield rects, total, unit
            rects, total, shared = [], 0, run_bytes
        rects.append(rect)
        total, unit = total + size_bytes, shared
        end = None if start is None else (gathers, start + size_bytes)
    if rects:
        yield rects, total, unit


def _start(side: Side) -> int:
    return side.bases.item(0) + side.rows.item(0)


def _addresses(rects: Sequence[Rect], end: str, unit: int) -> Indices:
    """Where each unit starts on that side, in packed order. Rectangles of one geometry are done together."""

    def geometry(pair: tuple[Rect, Side]) -> tuple[int, int, tuple[int, ...], tuple[int, ...], int]:
        rect, side = pair
        return len(side.bases), len(side.rows), rect.shape, side.strides, rect.run_bytes

    parts = []
    pairs = [(rect, getattr(rect, end)) for rect in rects]
    for (num_bases, num_rows, shape, strides, run_bytes), alike in itertools.groupby(pairs, geometry):
        sides = [side for _, side in alike]
        bases = np.concatenate([side.bases for side in sides]).reshape(-1, num_bases, 1)
        starts = (bases + np.concatenate([side.rows for side in sides]).reshape(-1, 1, num_rows)).ravel()
        for size, stride in zip((*shape, run_bytes // unit), (*strides, unit), strict=True):
            starts = _repeated(starts, size, stride)
        parts.append(starts)
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _repeated(starts: Indices, count: int, stride: int) -> Indices:
    return starts if count == 1 else (starts[:, None] + np.arange(count) * stride).ravel()


def _gather(starts: Indices, run_bytes: int, packed: npt.NDArray[np.uint8]) -> list[_Call]:
    unit = _aligned_unit(starts, run_bytes)
    if unit < min(run_bytes, _MIN_UNIT_BYTES) and len(packed) > unit * _CHEAP_INDICES:
        return _gather_unaligned(starts, run_bytes, packed)
    units, index = _units(starts, run_bytes, unit)
    return [functools.partial(units.take, index, 0, packed.reshape(-1, unit), "clip")]


def _aligned_unit(starts: Indices, run_bytes: int) -> int:
    """The largest size that divides the runs and the distances between them."""
    reduce = np.bitwise_or.reduce if run_bytes.bit_count() == 1 else np.gcd.reduce  # The first is cheaper.
    return math.gcd(run_bytes, int(reduce(starts - starts[0])))


def _units(starts: Indices, run_bytes: int, unit: int) -> tuple[npt.NDArray[np.uint8], Indices]:
    """All memory as rows of `unit` bytes, and the runs' index in it."""
    index = starts // unit
    index += 1
    units = _view(starts.item(0) % unit - unit, (_SPAN_BYTES // unit, unit), np.uint8)
    return units, _repeated(index, run_bytes // unit, 1)


def _gather_unaligned(starts: Indices, run_bytes: int, packed: npt.NDArray[np.uint8]) -> list[_Call]:
    if (found := _items(starts, run_bytes)) is None:
        return [_memmove(run, host_bytes(at, run_bytes)) for at, run in _runs(starts, packed)]
    items, index = found
    taken: list[npt.NDArray[Any]] = []
    return [
        lambda: taken.append(items[index]),
        lambda: _memmove(packed, taken.pop())(),
    ]


def _scatter(packed: npt.NDArray[np.uint8], starts: Indices, run_bytes: int) -> list[_Call]:
    many = len(starts) > _GIL_KEPT_ITEMS and run_bytes <= _MAX_ITEM_BYTES
    if many and _aligned_unit(starts, run_bytes) == run_bytes:  # `put` costs least per run.
        units, index = _units(starts, run_bytes, run_bytes)
        item = f"V{run_bytes}"
        return [functools.partial(units.view(item).put, index, packed.view(item), "clip")]
    if (found := _items(starts, run_bytes)) is None:
        return [_memmove(host_bytes(at, run_bytes), run) for at, run in _runs(starts, packed)]
    items, index = found
    values = packed.view(items.dtype).reshape(-1, *items.shape[1:])
    return [functools.partial(operator.setitem, items, index, values)]


def _items(starts: Indices, run_bytes: int) -> tuple[npt.NDArray[Any], Indices] | None:
    """A view with an item at every address, and the runs' index in it. `None` for long runs of odd size."""
    count = int(starts.max()) + run_bytes + 1
    # numpy refuses a view whose items add up to more than `maxsize` bytes.
    largest = min(sys.maxsize // count, _MAX_ITEM_BYTES)
    wanted = max(min(largest, len(starts) * run_bytes // (_GIL_KEPT_ITEMS + 1)), 1)
    item_bytes = run_bytes if run_bytes <= wanted else math.gcd(run_bytes, 1 << wanted.bit_length() - 1)
    if item_bytes >= min(run_bytes, _MIN_UNIT_BYTES):
        index = _repeated(starts + 1, run_bytes // item_bytes, item_bytes)
        return _view(-1, (count,), f"V{item_bytes}", (1,)), index
    # With a second axis numpy releases the GIL for any number of items, but also while it checks the index.
    return (_view(-1, (count, 1), f"V{run_bytes}", (1, 1)), starts + 1) if run_bytes <= largest else None


def _runs(starts: Indices, packed: npt.NDArray[np.uint8]) -> Iterator[tuple[int, npt.NDArray[np.uint8]]]:
    return zip(starts.tolist(), packed.reshape(len(starts), -1), strict=True)


def _memmove(target: npt.NDArray[Any], source: npt.NDArray[Any]) -> _Call:
    to, of = (array.ctypes.data_as(ctypes.c_void_p) for array in (target, source))  # They keep it alive.
    return functools.partial(ctypes.memmove, to, of, source.nbytes)


def _view(address: int, shape: tuple[int, ...], dtype: Any, strides: Any = None) -> npt.NDArray[Any]:
    return np.ndarray(shape, dtype, _ADDRESS_SPACE, address + _BELOW_ZERO, strides)
