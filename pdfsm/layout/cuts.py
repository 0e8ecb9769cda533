"""A cut is some units of some buffers of one part. Cuts are how a receiver asks for bytes."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Annotated, TypeAlias

import msgspec
import numpy as np
from msgspec import Meta

from pdfsm.layout.buffers import MAX_BUFFERS, MAX_TOKENS
from pdfsm.layout.pairing import Part
from pdfsm.layout.plan import Indices

MAX_CUTS = 256
Units: TypeAlias = range | Indices
_Buffer = Annotated[int, Meta(ge=0, le=MAX_BUFFERS)]
_Unit = Annotated[int, Meta(ge=0, le=2 * MAX_TOKENS)]


class Cut(msgspec.Struct, frozen=True, array_like=True):
    """Buffers `first` up to `last` of a part; units `start` up to `stop`, or those of them in `listed`."""

    part: _Buffer
    first: _Buffer
    last: _Buffer
    start: _Unit
    stop: _Unit
    step: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] = 1
    listed: bytes = b""

    def __post_init__(self) -> None:
        if self.first >= self.last or self.start >= self.stop or len(self.listed) % 4:
            raise ValueError("the cut is empty or torn")
        if self.listed and not self.start <= np.min(self.units) <= np.max(self.units) < self.stop:
            raise ValueError("the cut lists units outside its range")

    @classmethod
    def of(cls, part: int, first: int, last: int, units: Units) -> Cut:
        start, stop = int(units[0]), int(units[-1]) + 1
        if isinstance(units, range):
            return cls(part, first, last, start, stop, units.step)
        listed = b"" if stop - start == len(units) else units.astype("<i4").tobytes()
        return cls(part, first, last, start, stop, 1, listed)

    @property
    def units(self) -> Units:
        if self.listed:
            return np.frombuffer(self.listed, "<i4").astype(np.int64)
        return range(self.start, self.stop, self.step)


def as_indices(units: Units) -> Indices:
    return np.arange(units.start, units.stop, units.step) if isinstance(units, range) else units


def size_bytes(parts: Sequence[Part], cuts: Sequence[Cut]) -> int:
    return sum((cut.last - cut.first) * len(cut.units) * parts[cut.part].unit_bytes for cut in cuts)


def take(parts: Sequence[Part], todo: deque[Cut], limit_bytes: int) -> list[Cut]:
    """Removes at most `limit_bytes` from the front of `todo`, but at least one unit."""
    taken: list[Cut] = []
    while todo and len(taken) < MAX_CUTS:
        cut = todo[0]
        part, units = parts[cut.part], cut.units
        buffers = min(cut.last - cut.first, limit_bytes // (len(units) * part.unit_bytes))
        if not buffers and taken:
            break
        todo.popleft()
        split = cut.first + max(1, buffers)
        if split < cut.last:
            todo.appendleft(msgspec.structs.replace(cut, first=split))
        if not buffers:
            count = max(1, limit_bytes // part.unit_bytes)
            if count > part.block:
                count -= int(units[count]) % part.block
            if count < len(units):
                todo.appendleft(Cut.of(cut.part, cut.first, split, units[count:]))
            return [Cut.of(cut.part, cut.first, split, units[:count])]
        taken.append(msgspec.structs.replace(cut, last=split))
        limit_bytes -= buffers * len(units) * part.unit_bytes
    return taken
