"""Joins the ranks of each side, and then the sides, into whole requests."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import attrs

from pdfsm.observe.trace.reading import Life, Trace
from pdfsm.observe.trace_rows import PHASES, End, Phase


@attrs.frozen(eq=False)
class Side:
    """One request on the ranks of one group."""

    lives: list[Life]

    @property
    def spec(self) -> str:
        return self.lives[0].trace.header.spec

    @property
    def request_id(self) -> str:
        return self.lives[0].start.request_id or ""

    @property
    def rooms(self) -> tuple[int, ...]:
        return self.lives[0].start.rooms

    @property
    def start_s(self) -> float:
        return min(life.start_s for life in self.lives)

    @property
    def stop_s(self) -> float:
        return max(life.stop_s for life in self.lives)

    @property
    def ends(self) -> list[End]:
        return [life.end for life in self.lives if life.end is not None]

    @property
    def moved_bytes(self) -> int:
        return sum(end.moved_bytes for end in self.ends)

    def spent_s(self) -> dict[tuple[str, Phase], float]:
        """By stage and phase, on the rank that the others waited for."""
        totals = []
        for life in self.lives:
            totals.append(defaultdict[tuple[str, Phase], float](float))
            for span in life.spans():
                totals[-1][span.stage, span.phase] += span.stop_s - span.start_s
        return max(totals, key=lambda total: sum(time_s for key, time_s in total.items() if key[1] != "poll"))

    def phases_s(self) -> dict[Phase, float]:
        spent = self.spent_s().items()
        return {name: sum(time_s for (_, phase), time_s in spent if phase == name) for name in PHASES}


@attrs.frozen(eq=False)
class Transfer:
    """A receiver's request and the senders' that it met, or one side alone. The receiver comes last."""

    sides: list[Side]

    @property
    def start_s(self) -> float:
        return min(side.start_s for side in self.sides)

    @property
    def duration_s(self) -> float:
        return max(side.stop_s for side in self.sides) - self.start_s


def merge(traces: Sequence[Trace]) -> list[Transfer]:
    sides = sorted(_sides(traces), key=lambda side: side.start_s)
    senders: defaultdict[tuple[str, int], list[Side]] = defaultdict(list)
    transfers, met = [], dict[Side, None]()
    for side in sides:
        if side.spec.endswith("_send") and side.rooms:
            senders[side.spec.removesuffix("_send"), side.rooms[0]].append(side)
    for side in sides:
        if not (side.spec.endswith("_send") and side.rooms):
            rivals = (senders[side.spec.removesuffix("_receive"), room] for room in side.rooms)
            partners = [partner for each in rivals for partner in _take_partners(side, each, met)]
            transfers.append(Transfer([*partners, side]))
    transfers += [Transfer([side]) for unmatched in senders.values() for side in unmatched if side not in met]
    return sorted(transfers, key=lambda transfer: transfer.start_s)


def _sides(traces: Sequence[Trace]) -> list[Side]:
    """An id may be used again, so the ranks' requests are matched by their turn with it."""
    sides: defaultdict[object, list[Life]] = defaultdict(list)
    for trace in sorted(traces, key=lambda each: each.header.rank):
        turns = Counter[object]()
        for life in trace.lives:
            if life.start.request_id is not None:
                key = trace.header.group, life.start.request_id, life.start.rooms
                sides[key, turns[key]].append(life)
                turns[key] += 1
    return [Side(lives) for lives in sides.values()]


def _take_partners(receiver: Side, senders: list[Side], met: dict[Side, None]) -> Iterator[Side]:
    """One for each sender stage. A sender stays in the list while it has other receivers to meet."""
    peers = {address for end in receiver.ends for address in end.peers}
    if receiver.ends and not peers:
        return
    while partner := _nearest(receiver, senders, peers):
        met[partner] = None
        theirs = {address for end in partner.ends for address in end.peers}
        if theirs <= {life.trace.header.address for life in receiver.lives}:
            senders.remove(partner)
        yield partner
        if not (peers := peers - {life.trace.header.address for life in partner.lives}):
            return


def _nearest(receiver: Side, senders: list[Side], peers: set[str]) -> Side | None:
    """Of the senders with this room that the receiver was linked to, the nearest in time."""

    def fits(sender: Side) -> bool:
        return not peers or any(life.trace.header.address in peers for life in sender.lives)

    def distance_s(sender: Side) -> float:
        return max(0.0, sender.start_s - receiver.stop_s, receiver.start_s - sender.stop_s)

    split = bisect.bisect(senders, receiver.start_s, key=lambda sender: sender.start_s)
    nearest = [
        next((senders[index] for index in indices if fits(senders[index])), None)
        for indices in (range(split - 1, -1, -1), range(split, len(senders)))
    ]
    return min(filter(None, nearest), key=distance_s, default=None)
