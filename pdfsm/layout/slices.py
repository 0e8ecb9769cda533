"""A slice is some units of some buffers of one shard mapping. Slices are how a receiver asks for bytes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Annotated, TypeAlias

import msgspec
import numpy as np
from msgspec import Meta

from pdfsm.layout.buffers import MAX_BUFFERS, MAX_TOKENS
from pdfsm.layout.pairing import ShardMapping
from pdfsm.layout.plan import Indices

MAX_SLICES = 256
Units: TypeAlias = range | Indices
_Buffer = Annotated[int, Meta(ge=0, le=MAX_BUFFERS)]
_Unit = Annotated[int, Meta(ge=0, le=2 * MAX_TOKENS)]


class Slice(msgspec.Struct, frozen=True, array_like=True):
    """Buffers `first` up to `last` of a mapping; units `start` up to `stop`, or those of them in `listed`."""

    mapping: _Buffer
    first: _Buffer
    last: _Buffer
    start: _Unit
    stop: _Unit
    step: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] = 1
    listed: bytes = b""

    def __post_init__(self) -> None:
        if self.first >= self.last or self.start >= self.stop or len(self.listed) % 4:
            raise ValueError("the slice is empty or torn")
        if self.listed and not self.start <= np.min(self.units) <= np.max(self.units) < self.stop:
            raise ValueError("the slice lists units outside its range")

    @classmethod
    def of(cls, mapping: int, first: int, last: int, units: Units) -> Slice:
        start, stop = int(units[0]), int(units[-1]) + 1
        if isinstance(units, range):
            return cls(mapping, first, last, start, stop, units.step)
        listed = b"" if stop - start == len(units) else units.astype("<i4").tobytes()
        return cls(mapping, first, last, start, stop, 1, listed)

    def joined(self, other: Slice) -> Slice | None:
        """Both as one, if `other` has the same units of the buffers that follow."""
        if msgspec.structs.replace(self, first=self.last, last=max(other.last, self.last + 1)) != other:
            return None
        return msgspec.structs.replace(self, last=other.last)

    @property
    def units(self) -> Units:
        if self.listed:
            return np.frombuffer(self.listed, "<i4").astype(np.int64)
        return range(self.start, self.stop, self.step)


def as_indices(units: Units) -> Indices:
    return np.arange(units.start, units.stop, units.step) if isinstance(units, range) else units


def size_bytes(mappings: Sequence[ShardMapping], slices: Iterable[Slice]) -> int:
    total = 0
    for each in slices:
        total += (each.last - each.first) * len(each.units) * mappings[each.mapping].unit_bytes
    return total


def take(mappings: Sequence[ShardMapping], todo: deque[Slice], limit_bytes: int) -> tuple[list[Slice], int]:
    """Removes at most `limit_bytes` from the front of `todo`, but at least one unit. With their size."""
    taken: list[Slice] = []
    free_bytes = limit_bytes
    while todo and len(taken) < MAX_SLICES:
        each = todo[0]
        mapping, units = mappings[each.mapping], each.units
        buffers = min(each.last - each.first, free_bytes // (len(units) * mapping.unit_bytes))
        if not buffers and taken:
            break
        todo.popleft()
        split = each.first + max(1, buffers)
        if split < each.last:
            todo.appendleft(msgspec.structs.replace(each, first=split))
        if not buffers:
            count = max(1, limit_bytes // mapping.unit_bytes)
            if count > mapping.block:
                count -= int(units[count]) % mapping.block
            if count < len(units):
                todo.appendleft(Slice.of(each.mapping, each.first, split, units[count:]))
            units = units[:count]
            return [Slice.of(each.mapping, each.first, split, units)], len(units) * mapping.unit_bytes
        taken.append(each if split == each.last else msgspec.structs.replace(each, last=split))
        free_bytes -= buffers * len(units) * mapping.unit_bytes
    return taken, limit_bytes - free_bytes
