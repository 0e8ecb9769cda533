"""A copy plan: a few strided rectangles over index arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import attrs
import numpy as np
import numpy.typing as npt

Indices: TypeAlias = npt.NDArray[np.int64]
_COPIED_ENTRIES, _FEW_VALUES = 4096, 32


@attrs.frozen(eq=False)
class Side:
    """One end of a rectangle. A run starts at `bases[b] + rows[n] + sum(i * stride)`, all in bytes."""

    bases: Indices
    rows: Indices
    strides: tuple[int, ...]
    packed: bool = False
    """Known to be one contiguous stretch, in the order of bases, rows and shape."""


@attrs.frozen(eq=False)
class Rect:
    """For every base, row and index of `shape`, `run_bytes` contiguous bytes go from `src` to `dst`."""

    src: Side
    dst: Side
    shape: tuple[int, ...]
    run_bytes: int

    @property
    def size_bytes(self) -> int:
        return len(self.src.bases) * len(self.src.rows) * math.prod(self.shape) * self.run_bytes

    def reversed(self) -> Rect:
        return Rect(self.dst, self.src, self.shape, self.run_bytes)

    def offsets(self, side: Side) -> Indices:
        """Where each run of one base starts, relative to that base."""
        offsets = side.rows
        for size, stride in zip(self.shape, side.strides, strict=True):
            offsets = (offsets[:, None] + np.arange(size) * stride).ravel()
        return offsets

    def addresses(self, side: Side) -> Indices:
        return (side.bases[:, None] + self.offsets(side)).ravel()


Plan: TypeAlias = Sequence[Rect]


def contiguous(src: int, dst: int, size_bytes: int) -> Rect:
    origin = np.zeros(1, np.int64)
    return Rect(Side(origin + src, origin, ()), Side(origin + dst, origin, ()), (), size_bytes)


def shifted(plan: Plan, by_bytes: int) -> list[Rect]:
    """The same plan, with its destination that much further on."""
    return [
        Rect(
            each.src,
            Side(each.dst.bases + by_bytes, each.dst.rows, each.dst.strides, each.dst.packed),
            each.shape,
            each.run_bytes,
        )
        for each in plan
    ]


def descriptors(plan: Plan) -> tuple[Indices, Indices, Indices]:
    """The plan as (source, destination, length) triples, with neighbours merged within each buffer."""
    sources, destinations, lengths = [], [], []
    for rect in plan:
        src, dst = rect.offsets(rect.src), rect.offsets(rect.dst)
        if len(src) == 1 == len(rect.src.bases):  # As from a ring. It spares ten calls.
            sources.append(rect.src.bases + src)
            destinations.append(rect.dst.bases + dst)
            lengths.append(np.array([rect.run_bytes]))
            continue
        breaks = (np.diff(src) != rect.run_bytes) | (np.diff(dst) != rect.run_bytes)
        starts = np.flatnonzero(np.append(True, breaks))
        sources.append((rect.src.bases[:, None] + src[starts]).ravel())
        destinations.append((rect.dst.bases[:, None] + dst[starts]).ravel())
        lengths.append(np.tile(np.diff(starts, append=len(src)) * rect.run_bytes, len(rect.src.bases)))
    return np.concatenate(sources), np.concatenate(destinations), np.concatenate(lengths)


def are_below(values: Indices, stop: int) -> bool:
    """And not negative. For a few values, Python is quicker than numpy."""
    if len(values) > _FEW_VALUES:
        return int(values.view(np.uint64).max()) < stop
    return not (listed := values.tolist()) or (min(listed) >= 0 and max(listed) < stop)


def extended(table: Indices, start: int, entries: npt.NDArray[np.integer]) -> Indices:
    """`table[:start]` and then `entries`. A long table grows in place, at a cost in proportion to them."""
    start = min(start, len(table))
    stop, room = start + len(entries), table.base
    if stop <= _COPIED_ENTRIES:
        return np.concatenate((table[:start], entries), dtype=np.int64)
    if not isinstance(room, np.ndarray) or len(room) < stop:
        room = np.empty(2 * stop if start else stop, np.int64)
        room[:start] = table[:start]
    room[start:stop] = entries
    return room[:stop]
