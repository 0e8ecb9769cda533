"""The one driver. It knows nothing of what its records move, opens nothing, and reads no clock.

A signal that the ranks do not agree on runs its actions at once, on this rank, so bytes move between
polls. The loader forbids it to change state or emit. States and events therefore follow from `count`
alone, which sees the same ballots on every rank.
"""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from typing import Any

from pdfsm.fsm.agreement import JOINED, Tally, Vote
from pdfsm.fsm.machine import Machine
from pdfsm.fsm.record import Counts, Record


class Observer:
    """Told of everything that happens to a record. It must change nothing."""

    def started(self, record: Record, now: float) -> None: ...

    def fired(self, record: Record, signal: str, source: str, now: float) -> None: ...

    def recounted(self, record: Record, now: float) -> None:
        """Its children have changed their states."""

    def voted(self, record: Record, signal: str, now: float) -> None: ...

    def ended(self, record: Record, now: float) -> None: ...


class Driver:
    def __init__(
        self,
        machines: Mapping[str, Machine],
        timeouts: Mapping[str, float],
        rank: int = 0,
        size: int = 1,
        observer: Observer | None = None,
    ) -> None:
        own = {name: each for machine in machines.values() for name, each in machine.spec.timeouts.items()}
        self.machines, self.rank = machines, rank
        self.timeouts: Mapping[str, float] = {**timeouts, **own}
        self.observer = observer or Observer()
        self.now = 0.0
        self.events: list[Any] = []
        self.votes: list[tuple[Record, str, Any]] = []
        self.urgent = False
        """Whether the votes not yet taken are worth an exchange of their own."""
        self.tally = Tally(size)
        self.voters: dict[bytes, Record] = {}
        # All clocks of one timeout run equally long, so the order of starting is the order of expiry.
        self.clocks: dict[str, OrderedDict[tuple[Record, str], float]] = {
            name: OrderedDict() for name in self.timeouts
        }
        self._queue: deque[tuple[Record, str, object]] = deque()
        self._firing = False
        self._stale: dict[Record, None] = {}
        self._absence = {
            name for machine in machines.values() for name, rule in machine.agreed if rule == "absent"
        }

    def start(
        self,
        record: Record,
        signal: str,
        fact: object = None,
        siblings: Counts | None = None,
        parent: Record | None = None,
    ) -> None:
        """From now on, a child is counted among its `siblings`, and `settle` reviews its `parent`."""
        machine = self.machines[record.SPEC]
        record.state, record.siblings, record.parent = machine.spec.initial, siblings, parent
        record.sets = machine.sets[record.state]
        if siblings is not None:
            for name in record.sets:
                siblings[name] += 1
        if parent is not None:
            self._stale[parent] = None
        self.observer.started(record, self.now)
        if machine.agreed:
            self.voters[record.key] = record
            record.assembled = self.tally.size == 1
            self.votes.append((record, JOINED, None))
            self._hurry_if_awaited(record)
        self.signal(record, signal, fact)

    def signal(self, record: Record, signal: str, fact: object = None) -> None:
        """Runs to completion: what an action raises is fired after it, in order."""
        queue = self._queue
        if self._firing or queue:
            queue.append((record, signal, fact))
            if self._firing:
                return
            record, signal, fact = queue.popleft()
        self._firing = True
        try:
            self._fire(record, signal, fact)
            while queue:
                self._fire(*queue.popleft())
        finally:
            self._firing = False

    def settle(self) -> None:
        """Reviews each parent whose counts have changed: once, however many children that took."""
        while self._stale:
            stale, self._stale = self._stale, {}
            for record in stale:
                if record.state not in (machine := self.machines[record.SPEC]).final:
                    self.observer.recounted(record, self.now)
                    self._review(machine, record)

    def next_deadline(self) -> float:
        return min([next(iter(due.values())) for due in self.clocks.values() if due], default=math.inf)

    def expire(self) -> None:
        for due in self.clocks.values():
            while due and next(iter(due.values())) <= self.now:
                self.ring(*next(iter(due)))

    def postpone(self, by_s: float, but: str) -> None:
        """Stops all clocks except those of one timeout, for a time in which this rank did not run."""
        for timeout, due in self.clocks.items():
            for clock in due if timeout != but else ():
                due[clock] += by_s

    def ring(self, record: Record, clock: str) -> None:
        """One running clock runs out."""
        machine = self.machines[record.SPEC]
        self._stop(machine, record, clock)
        if machine.spec.signals[clock].agree:
            self._vote(machine, record, clock)
        else:
            self.signal(record, clock)

    def take_votes(self) -> list[Vote]:
        votes, self.votes, self.urgent = self.votes, [], False
        return [
            (each.key, signal, carried)
            for each, signal, carried in votes
            if self.voters.get(each.key) is each
        ]

    def count(self, ballots: Sequence[Sequence[Vote]]) -> None:
        for key in self.tally.add(ballots):
            entry, record = self.tally.entries[key], self.voters.get(key)
            # A record started while the ballots were on their way is no member yet.
            if record is not None and self.rank not in entry.absent:
                self._decide(record)
            elif entry.absent and not self._absence.isdisjoint(entry.votes):
                self.tally.seal(key, member=False)
            elif record is not None:
                self._hurry_if_awaited(record)
        self.votes = [vote for vote in self.votes if self.voters.get(vote[0].key) is vote[0]]

    def leave_group(self) -> None:
        """From now on this rank decides alone. The caller must first have failed every live record."""
        self.tally, self.rank, self.votes, self.urgent = Tally(1), 0, [], True
        for record in self.voters.values():
            signals = self.machines[record.SPEC].spec.signals
            self.votes.append((record, JOINED, None))
            self.votes += [(record, name, _carried(record, signals[name].carries)) for name in record.voted]

    def _hurry_if_awaited(self, record: Record) -> None:
        """Joining is no news by itself, unless the other ranks' votes wait for it."""
        entry = self.tally.entries.get(record.key)
        self.urgent |= entry is not None and bool(entry.votes)

    def _decide(self, record: Record) -> None:
        """Fires agreed signals in the spec's order. One that the state ignores stays latched."""
        machine, entry = self.machines[record.SPEC], self.tally.entries[record.key]
        if not entry.absent and not record.assembled:
            record.assembled = True
            self._review(machine, record)
        pending = [each for each in machine.agreed if each[0] in entry.votes and each[0] not in entry.fired]
        while record.state not in machine.final:
            for signal, rule in pending:
                if (verdict := entry.verdict(signal, rule)) is None:
                    continue
                if rule == "absent":
                    del self.voters[record.key]
                    record.key, record.assembled = self.tally.seal(record.key, member=True), True
                    self.voters[record.key] = record
                if signal in machine.handled[record.state]:
                    pending.remove((signal, rule))
                    entry.fired.add(signal)
                    self.signal(record, signal, verdict)
                    break
            else:
                return

    def _fire(self, record: Record, signal: str, fact: object) -> None:
        machine, source = self.machines[record.SPEC], record.state
        if source in machine.final:
            return
        if (taken := machine.fire(record, signal, fact)) is not None:
            self.observer.fired(record, signal, source, self.now)
            for clock in taken.restart:
                if clock in record.running:
                    self._stop(machine, record, clock)
            for emit, has_fact in taken.emits:
                self.events.append(emit(record, fact) if has_fact else emit(record))
            if taken.changes and record.parent is not None:
                self._stale[record.parent] = None
        if record.running or record.state not in machine.unwatched:
            self._review(machine, record)

    def _review(self, machine: Machine, record: Record) -> None:
        """Brings the record's clocks, votes and conditions in line with what is now true."""
        deadlines, conditions = machine.watched[record.state]
        running, voted = record.running, record.voted
        for clock in running[:] if running else ():
            if clock not in deadlines:
                self._stop(machine, record, clock)
        if record.state in machine.final:
            if machine.agreed:
                del self.voters[record.key], self.tally.entries[record.key]
            self.observer.ended(record, self.now)
            record.release()
            record.parent = None
            return
        for clock, waiting in deadlines.items():
            if waiting is not None and not waiting(record):
                if clock in running:
                    self._stop(machine, record, clock)
            elif clock not in running and clock not in voted:
                timeout = machine.spec.signals[clock].after or ""
                running.append(clock)
                self.clocks[timeout][record, clock] = self.now + self.timeouts[timeout]
        for signal, holds in machine.votes:
            if signal not in voted and holds(record):
                self._vote(machine, record, signal)
        for signal, holds in conditions:
            if holds(record):
                # Ahead of all else that is queued, while the condition is still true.
                self._queue.appendleft((record, signal, None))
                break

    def _stop(self, machine: Machine, record: Record, clock: str) -> None:
        record.running.remove(clock)
        del self.clocks[machine.spec.signals[clock].after or ""][record, clock]

    def _vote(self, machine: Machine, record: Record, signal: str) -> None:
        declared = machine.spec.signals[signal]
        record.voted.append(signal)
        self.votes.append((record, signal, _carried(record, declared.carries)))
        self.urgent |= not declared.lazy
        self.observer.voted(record, signal, self.now)


def _carried(record: Record, attribute: str | None) -> Any:
    return getattr(record, attribute) if attribute else None
