"""Which of the specs' transitions were taken, and that no state changed without one."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TypeAlias

from pdfsm._lifecycles import RECORDS, shipped_machines
from pdfsm.check.properties import Property, Violation
from pdfsm.fsm.driver import Observer
from pdfsm.fsm.machine import Machine, Rule
from pdfsm.fsm.record import Record
from tools.simulator.clock import Clock

Edge: TypeAlias = tuple[str, str, int]
"""A spec, a state, and the index of a transition that leaves it."""

_HEARTBEATS = ("heard", "ping_due")


class _RecordingMachine(Machine):
    def __init__(self, machine: Machine, record: type[Record]) -> None:
        super().__init__(machine.spec, record)
        self.taken: set[tuple[str, int]] = set()

    def fire(self, record: Record, signal: str, fact: object) -> Rule | None:
        source, rule = record.state, super().fire(record, signal, fact)
        taken = rule and rule.transition
        if record.state != ((taken and taken.to) or source):
            raise Violation(Property.SPEC_RUNS, f"{signal} took {label(record)} to {record.state}")
        self.taken.add((source, id(taken)))
        return rule


class Coverage:
    """Machines that note what they fire, over all the runs that use them."""

    def __init__(self, machines: Mapping[str, Machine]) -> None:
        self.machines = {each.SPEC: _RecordingMachine(machines[each.SPEC], each) for each in RECORDS}

    def edges(self) -> dict[Edge, bool]:
        """Whether each was taken."""
        return {
            (name, source, index): (source, id(each)) in machine.taken
            for name, machine in self.machines.items()
            for index, each in enumerate(machine.spec.transitions)
            for source in each.sources
        }

    def describe(self, edge: Edge) -> str:
        name, source, index = edge
        each = self.machines[name].spec.transitions[index]
        guards = [*(f" if {guard}" for guard in each.if_), *(f" unless {guard}" for guard in each.unless)]
        return f"{name}: {source} on {each.on}{''.join(guards)}"


@functools.cache
def shipped_coverage() -> Coverage:
    return Coverage(shipped_machines())


class StateLog(Observer):
    """Follows every record of one rank."""

    def __init__(self, clock: Clock, name: str) -> None:
        self._clock, self._name = clock, name
        self.states: dict[Record, str] = {}

    def started(self, record: Record, now: float) -> None:
        self.states[record] = record.state

    def fired(self, record: Record, signal: str, source: str, now: float) -> None:
        if self.states[record] != source:
            problem = f"went from {self.states[record]} to {source} without a transition"
            raise Violation(Property.SPEC_RUNS, f"{label(record)} on {self._name} {problem}")
        self.states[record] = record.state
        if signal not in _HEARTBEATS:
            self._clock.counts["signals"] += 1
            if self._clock.transcript:
                move = source if source == record.state else f"{source} => {record.state}"
                self._clock.say(self._name, f"  {label(record)}: {signal} ({move})")

    def voted(self, record: Record, signal: str, now: float) -> None:
        if self._clock.transcript:
            self._clock.say(self._name, f"  {label(record)}: votes {signal}")

    def ended(self, record: Record, now: float) -> None:
        del self.states[record]


def label(record: Record) -> str:
    names = (getattr(record, name, None) for name in ("id", "number", "link", "path", "claim_id"))
    return f"{record.SPEC} {next((name for name in names if name is not None), '')}".strip()
