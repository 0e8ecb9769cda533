"""Explores a scenario breadth first: all it can reach without a fault, then with one, and so on.

A state is explored once, with the fewest faults that lead to it. So a counterexample has as few faults
as possible, and among those as few steps.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping

import attrs

from pdfsm.check import user_code
from pdfsm.check.properties import Property, Violation
from pdfsm.check.scenario import Fault, Scenario
from pdfsm.check.state import State
from pdfsm.check.steps import Free
from pdfsm.check.system import Move, System
from pdfsm.fsm.machine import Machine

MAX_STATES = 5_000_000
_OBJECTS_PER_COLLECTION = 20_000


class TooLarge(Exception):
    """The scenario was not explored completely, so nothing is known."""


@attrs.frozen
class Counterexample:
    broken: Property
    detail: str
    steps: list[str]


@attrs.frozen
class Result:
    states: int
    counterexample: Counterexample | None = None


def check(scenario: Scenario, machines: Mapping[str, Machine], max_states: int = MAX_STATES) -> Result:
    if any(map(user_code.guard_names, machines.values())):
        scenario = attrs.evolve(scenario, faults=scenario.faults | {Fault.GUARD})
        machines = user_code.invertible(machines)
    search = _Search(System(scenario, machines), max_states)
    try:
        with _undisturbed():
            search.run()
    except Violation as violation:
        with _undisturbed():
            steps = search.story()
        return Result(len(search.states), Counterexample(violation.broken, violation.detail, steps))
    return Result(len(search.states))


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Injected faults make the ranks log warnings, and copying ranks keeps the cycle collector busy."""
    log, thresholds = logging.getLogger("pdfsm"), gc.get_threshold()
    was_disabled, log.disabled = log.disabled, True
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        log.disabled = was_disabled
        gc.set_threshold(*thresholds)


class _Search:
    def __init__(self, system: System, max_states: int) -> None:
        self.system, self.max_states = system, max_states
        self.states: list[State] = []
        self.numbers: dict[State, int] = {}
        self.arrivals: list[tuple[int, Move | None]] = []
        """For each state: the one before it, and the move between them."""
        self.at: tuple[int, Move | None] = (-1, None)

    def run(self) -> None:
        self._add(self.system.initial())
        by_depth: dict[int, list[int]] = {}
        for faults in range(self.system.scenario.budget + 1):
            by_depth = self._explore(by_depth, faults)

    def _explore(self, earlier: dict[int, list[int]], faults: int) -> dict[int, list[int]]:
        """Finds the states that need one fault more than the `earlier` ones, by their number of steps."""
        system, first = self.system, len(self.states) if faults else 0
        by_depth: dict[int, list[int]] = {0: [] if faults else [0]}
        comes_from: dict[int, list[int]] = defaultdict(list)
        finishing = []
        for depth in itertools.count():
            known = len(self.states)
            for number in earlier.get(depth, ()):
                for move in system.fault_moves(self.states[number]):
                    self._make(number, move)
            for number in by_depth[depth]:
                moves = system.free_moves(self.states[number])
                reliable = [self._make(number, move) for move in moves if move[0] is not Free.POSSIBLE]
                reliable = [each for each in reliable if each != number]  # A deadline may change nothing.
                for move in moves:
                    if move[0] is Free.POSSIBLE:
                        self._make(number, move)
                self._check(number, at_rest=not reliable, faults=faults)
                if not reliable or min(reliable) < first:
                    finishing.append(number)
                else:
                    for successor in reliable:
                        comes_from[successor].append(number)
            by_depth[depth + 1] = list(range(known, len(self.states)))
            if known == len(self.states) and depth >= len(earlier):
                break
        self._check_all_can_finish(first, finishing, comes_from)
        return by_depth

    def _make(self, number: int, move: Move) -> int:
        self.at = number, move
        state = self.system.make(self.states[number], move)
        known = self.numbers.get(state)
        return self._add(state) if known is None else known

    def _add(self, state: State) -> int:
        if len(self.states) >= self.max_states:
            raise TooLarge(f"{self.system.scenario.name} has more than {self.max_states:,} states")
        self.numbers[state] = number = len(self.states)
        self.states.append(state)
        self.arrivals.append(self.at)
        return number

    def _check(self, number: int, at_rest: bool, faults: int) -> None:
        self.at, state = (number, None), self.states[number]
        if not faults and not self.system.scenario.doomed and any(local.failures for local in state.ranks):
            raise Violation(Property.NO_NEEDLESS_FAILURE, "a request fails although nothing went wrong")
        if at_rest:
            self.system.check_at_rest(state)

    def _check_all_can_finish(
        self, first: int, finishing: list[int], comes_from: dict[int, list[int]]
    ) -> None:
        """Walks back from the states at rest, over steps that are sure to come: no fault, and so no abort."""
        can_finish = set(finishing)
        while finishing:
            for number in comes_from.pop(finishing.pop(), ()):
                if number not in can_finish:
                    can_finish.add(number)
                    finishing.append(number)
        for number in range(first, len(self.states)):
            if number not in can_finish:
                self.at, waiting = (number, None), self.system.waiting(self.states[number])
                raise Violation(
                    Property.CAN_FINISH, f"from here it goes round for ever{waiting and ', and '}{waiting}"
                )

    def story(self) -> list[str]:
        """The steps up to the violation, each with what it caused."""
        path, (number, move) = [], self.at
        while number >= 0:
            if move is not None:
                path.append((self.states[number], move))
            number, move = self.arrivals[number]
        return [self._tell(state, move) for state, move in reversed(path)]

    def _tell(self, state: State, move: Move) -> str:
        kind, index, label, *_ = move
        caused: list[str] = []
        self.system.transcript = caused
        with contextlib.suppress(Violation):
            self.system.make(state, move)
        fault = f" [fault: {kind}]" if isinstance(kind, Fault) else ""
        return f"{self.system.names[index]}: {label}{fault}{' -> ' if caused else ''}{'; '.join(caused)}"
