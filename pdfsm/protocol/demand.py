"""Turns a sender's offers into the cuts that one destination still needs."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

import attrs
import numpy as np
import numpy.typing as npt

from pdfsm.layout.buffers import GroupLayout
from pdfsm.layout.cuts import Cut, Units, as_indices
from pdfsm.layout.pairing import Part
from pdfsm.layout.plan import Indices
from pdfsm.layout.planner import UNOWNED, Memory
from pdfsm.wire.messages import Offer

NOTHING_OFFERED = Offer(0, 0, 0, 0, False, False)
_NOBODY = -1


@attrs.define(eq=False)
class Demand:
    """Of the request's `total` tokens, this rank wants those from `first` up to `stop`."""

    memory: Memory
    total: int
    first: int
    stop: int
    masked: frozenset[int] = frozenset()
    """The groups whose tables have pages that this rank does not own."""
    _suppliers: dict[tuple[int, ...], tuple[Part, npt.NDArray[np.int32]]] = attrs.Factory(dict)
    """Where several senders may hold a unit: who gives it."""

    def objection(
        self, parts: Sequence[Part], tables: Sequence[Indices], before: Offer, offer: Offer
    ) -> str | None:
        if offer.stop > self.total or (offer.last and offer.stop != self.total):
            count = offer.stop if offer.last else f"at least {offer.stop}"
            return f"sends {count} tokens, and {self.total} are expected here"
        same_chunk = (offer.start, offer.stop) == (
            before.start,
            before.stop,
        ) and offer.stages >= before.stages
        follows = not before.last and offer.start >= before.stop
        if (
            before.sealed
            or offer.start > offer.stop
            or not (follows or (same_chunk and offer.last == before.last))
        ):
            return f"offered tokens {offer.start} to {offer.stop} after {before.start} to {before.stop}"
        for part in parts:
            if offer.sealed and (not offer.last or offer.stages <= part.stages[-1]):
                return "ended before it had offered every layer"
            if part.src.group >= len(tables):
                return "did not show its page tables"
            if part.dst.layout.slots and offer.last:
                held, wanted = len(tables[part.src.group]), len(self.memory.tables[part.dst.group])
                if held < wanted and held != 1:
                    group = part.dst.layout.name
                    return f"sends {held} slots of group {group!r}, and {wanted} are expected here"
        return None

    def cuts(
        self, supplier: int, parts: Sequence[Part], tables: Sequence[Indices], before: Offer, offer: Offer
    ) -> list[Cut]:
        """What `offer` adds to `before`, as (tokens, stages) rectangles cut to each part."""
        done = before.stages
        areas = []
        if (offer.start, offer.stop, offer.last) != (before.start, before.stop, before.last):
            areas += [
                (before.start, before.stop, done, None, False),
                (before.stop, offer.start, 0, None, False),
            ]
            done = 0
        cuts = []
        for start, stop, low, high, last in (
            *areas,
            (offer.start, offer.stop, done, offer.stages, offer.last),
        ):
            for index, part in enumerate(parts):
                first = bisect.bisect_left(part.stages, low)
                end = len(part.stages) if high is None else bisect.bisect_left(part.stages, high)
                if first < end and (last or (start < stop and not part.dst.layout.moves_last)):
                    units = self._wanted(part, 0 if part.dst.layout.moves_last else start, stop, last)
                    if part.src.layout.spread:
                        units = self._assign(supplier, part, tables[part.src.group], as_indices(units))
                    if len(units):
                        cuts.append(Cut.of(index, first, end, units))
        return cuts

    def watch_coverage(self, parts: Sequence[Part]) -> None:
        for part in parts:
            if part.src.layout.spread and part.region not in self._suppliers:
                self._suppliers[part.region] = part, np.full(self.total, _NOBODY, np.int32)

    def gap(self) -> str | None:
        """After every sender's last offer: what none of them holds."""
        for part, suppliers in self._suppliers.values():
            units = as_indices(self._wanted(part, 0, self.total, True))
            if len(missing := units[suppliers[units] == _NOBODY]):
                unit = "page" if part.whole_pages else "token"
                return f"no sender rank owns {unit} {missing[0]} of group {part.src.layout.name!r}"
        return None

    def _wanted(self, part: Part, start: int, stop: int, last: bool) -> Units:
        group, table = part.dst.layout, self.memory.tables[part.dst.group]
        if group.slots:
            return range(len(table))
        first, stop = group.first_token(self.total, self.first), min(stop, self.stop)
        if first >= stop:
            return range(0)
        units: Units
        if part.whole_pages:
            size = group.page_size
            units = range(max(first, start) // size, (stop + (size - 1 if last else 0)) // size)
        else:
            start = max(first, start)
            units = range(start + (group.dcp_rank - start) % group.dcp_size, stop, group.dcp_size)
        if part.dst.group in self.masked:
            units = as_indices(units)
            return units[_owned(part, group, table, units)]
        return units

    def _assign(self, supplier: int, part: Part, table: Indices, units: Indices) -> Indices:
        """Each unit goes to the first sender that offers it, so it is written once."""
        suppliers = self._suppliers[part.region][1]
        units = units[_owned(part, part.src.layout, table, units)]
        suppliers[units[suppliers[units] == _NOBODY]] = supplier
        mine: Indices = units[suppliers[units] == supplier]
        return mine


def _owned(part: Part, group: GroupLayout, table: Indices, units: Indices) -> npt.NDArray[np.bool_]:
    rows, dealt_to = np.divmod(units, group.dcp_size)
    owned: npt.NDArray[np.bool_] = dealt_to == group.dcp_rank
    if group.partial or len(table):
        entries = rows // (1 if part.whole_pages else group.page_size)
        owned &= np.append(table, UNOWNED)[np.minimum(entries, len(table))] != UNOWNED
    return owned
