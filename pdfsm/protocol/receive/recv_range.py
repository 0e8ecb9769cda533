"""Turns a sender's chunks into the slices that one destination still needs."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Sequence

import attrs
import numpy as np
import numpy.typing as npt

from pdfsm.layout.buffers import MAX_BUFFERS, GroupLayout
from pdfsm.layout.pairing import ShardMapping
from pdfsm.layout.plan import Indices
from pdfsm.layout.planner import UNOWNED, Memory
from pdfsm.layout.slices import Slice, Units, as_indices
from pdfsm.wire.messages import ChunkReady

NOTHING_READY = ChunkReady(0, 0, 0, 0, False, False)
_NOBODY = -1


@attrs.define(eq=False)
class RecvRange:
    """Of the request's `total` tokens, this rank wants those from `first` up to `stop`."""

    memory: Memory
    total: int
    first: int
    stop: int
    masked: frozenset[int] = frozenset()
    """The groups whose tables have pages that this rank does not own."""
    prefixes: tuple[int, ...] = ()
    """By group, in place of `first`."""
    at_most: bool = False
    """Whether the sender's last chunk may still lower `total`."""
    _suppliers: dict[tuple[int, ...], tuple[ShardMapping, npt.NDArray[np.int32]]] = attrs.Factory(dict)
    """Where several senders may hold a unit: who gives it."""

    def objection(
        self,
        mappings: Sequence[ShardMapping],
        table_sizes: Sequence[int],
        before: ChunkReady,
        chunk: ChunkReady,
    ) -> str | None:
        least = max(self.prefixes, default=self.first) if self.at_most else self.total
        if chunk.stop > self.total or (chunk.last and chunk.stop < least):
            count = chunk.stop if chunk.last else f"at least {chunk.stop}"
            return f"sends {count} tokens, and {f'{least} to ' * self.at_most}{self.total} are expected here"
        is_further = chunk.layers >= max(before.layers, before.coming)
        same_chunk = is_further and (chunk.start, chunk.stop) == (before.start, before.stop)
        follows = not before.last and chunk.start >= before.stop
        if (
            before.sealed
            or chunk.start > chunk.stop
            or not (follows or (same_chunk and chunk.last == before.last))
        ):
            return f"announced tokens {chunk.start} to {chunk.stop} after {before.start} to {before.stop}"
        for mapping in mappings:
            if chunk.sealed and (not chunk.last or chunk.layers <= mapping.layers[-1]):
                return "ended before it had announced every layer"
            if mapping.src.group >= len(table_sizes):
                return "did not show its page tables"
            if mapping.dst.layout.slots and chunk.last:
                held, wanted = table_sizes[mapping.src.group], len(self.memory.tables[mapping.dst.group])
                if held < wanted and held != 1:
                    group = mapping.dst.layout.name
                    return f"sends {held} slots of group {group!r}, and {wanted} are expected here"
        return None

    def settle(self, total: int) -> None:
        if self.at_most:
            self.total, self.stop, self.at_most = total, total, False

    def add_slices(
        self,
        slices: deque[Slice],
        supplier: int,
        mappings: Sequence[ShardMapping],
        tables: Sequence[Indices],
        before: ChunkReady,
        chunk: ChunkReady,
    ) -> None:
        """What `chunk` adds to `before`, as (tokens, layers) rectangles cut to each mapping."""
        done = before.layers
        areas: list[tuple[int, int, int, int, bool]] = []
        if (chunk.start, chunk.stop, chunk.last) != (before.start, before.stop, before.last):
            if chunk.start:
                areas += (
                    (before.start, before.stop, done, MAX_BUFFERS, False),
                    (before.stop, chunk.start, 0, MAX_BUFFERS, False),
                )
            done = 0
        areas.append((chunk.start, chunk.stop, done, chunk.layers, chunk.last))
        for start, stop, low, high, last in areas:
            for index, mapping in enumerate(mappings):
                first = bisect.bisect_left(mapping.layers, low)
                end = bisect.bisect_left(mapping.layers, high)
                if first < end and (last or (start < stop and not mapping.dst.layout.moves_last)):
                    units = self._wanted(mapping, 0 if mapping.dst.layout.moves_last else start, stop, last)
                    if mapping.src.layout.spread:
                        units = self._assign(supplier, mapping, tables[mapping.src.group], as_indices(units))
                    if len(units):
                        _append(slices, Slice.of(index, first, end, units))

    @property
    def is_spread(self) -> bool:
        return bool(self._suppliers)

    def watch_coverage(self, mappings: Sequence[ShardMapping]) -> None:
        for mapping in mappings:
            if mapping.src.layout.spread and mapping.region not in self._suppliers:
                self._suppliers[mapping.region] = mapping, np.full(self.total, _NOBODY, np.int32)

    def gap(self) -> str | None:
        """After every sender's last chunk: what none of them holds."""
        for mapping, suppliers in self._suppliers.values():
            units = as_indices(self._wanted(mapping, 0, self.total, True))
            if len(missing := units[suppliers[units] == _NOBODY]):
                unit = "page" if mapping.whole_pages else "token"
                return f"no sender rank owns {unit} {missing[0]} of group {mapping.src.layout.name!r}"
        return None

    def _wanted(self, mapping: ShardMapping, start: int, stop: int, last: bool) -> Units:
        group, table = mapping.dst.layout, self.memory.tables[mapping.dst.group]
        if group.slots:
            return range(len(table))
        prefix = self.prefixes[mapping.dst.group] if self.prefixes else self.first
        first, stop = group.first_token(self.total, prefix), min(stop, self.stop)
        if first >= stop:
            return range(0)
        units: Units
        if mapping.whole_pages:
            size = group.page_size
            units = range(max(first, start) // size, (stop + (size - 1 if last else 0)) // size)
        else:
            start = max(first, start)
            units = range(start + (group.dcp_rank - start) % group.dcp_size, stop, group.dcp_size)
        if mapping.dst.group in self.masked:
            units = as_indices(units)
            return units[_owned(mapping, group, table, units)]
        return units

    def _assign(self, supplier: int, mapping: ShardMapping, table: Indices, units: Indices) -> Indices:
        """Each unit goes to the first sender that announces it, so it is written once."""
        suppliers = self._suppliers[mapping.region][1]
        units = units[_owned(mapping, mapping.src.layout, table, units)]
        suppliers[units[suppliers[units] == _NOBODY]] = supplier
        mine: Indices = units[suppliers[units] == supplier]
        return mine


def _append(slices: deque[Slice], new: Slice) -> None:
    """Layers that pile up while transfers are in flight become one slice."""
    if slices and (joined := slices[-1].joined(new)) is not None:
        slices[-1] = joined
    else:
        slices.append(new)


def _owned(
    mapping: ShardMapping, group: GroupLayout, table: Indices, units: Indices
) -> npt.NDArray[np.bool_]:
    rows, dealt_to = np.divmod(units, group.dcp_size)
    owned: npt.NDArray[np.bool_] = dealt_to == group.dcp_rank
    if group.partial or len(table):
        entries = rows // (1 if mapping.whole_pages else group.page_size)
        owned &= entries < len(table)
        owned[owned] = table[entries[owned]] != UNOWNED
    return owned
