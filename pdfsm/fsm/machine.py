"""A spec bound to its record class. The only module that imports `transitions`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import transitions

from pdfsm.fsm.functions import UserFunction
from pdfsm.fsm.record import Record, vocabulary
from pdfsm.fsm.spec import Spec, Transition

_Method: TypeAlias = tuple[Callable[..., Any], bool]
"""With whether it takes the signal's fact."""


def _callables(methods: Mapping[str, Callable[..., Any]], names: Iterable[str]) -> list[_Method]:
    return [(methods[name], methods[name].__code__.co_argcount > 1) for name in names]


def _calling(function: UserFunction, name: str) -> Callable[..., bool]:
    return lambda record, fact=None: record.call_user(function, name, fact)


def _emitting(name: str) -> Callable[[Record], object]:
    return lambda record: record.user_event(name)


class Firing:
    """The argument that `transitions` hands to guards and callbacks."""

    __slots__ = ("events", "fact", "record", "taken")

    def __init__(self, record: Record, fact: object) -> None:
        self.record, self.fact = record, fact
        self.taken: Transition | None = None
        self.events: list[object] | None = None


class _Bound:
    """A spec's transition with its methods."""

    def __init__(self, transition: Transition, machine: Machine) -> None:
        self.transition = transition
        self.guards = [(*each, True) for each in _callables(machine._guards, transition.if_)]
        self.guards += [(*each, False) for each in _callables(machine._guards, transition.unless)]
        self.actions = _callables(machine._actions, transition.do)
        if (text := transition.fail) is not None:
            self.actions.insert(0, (lambda record: record.fail_by_policy(text, transition.on), False))
        self.emits = _callables(machine._events, transition.events)

    def holds(self, firing: Firing) -> bool:
        for test, has_fact, wanted in self.guards:
            if bool(test(firing.record, firing.fact) if has_fact else test(firing.record)) is not wanted:
                return False
        return True

    def take(self, firing: Firing) -> None:
        firing.taken, record, fact = self.transition, firing.record, firing.fact
        for act, has_fact in self.actions:
            act(record, fact) if has_fact else act(record)
        if self.emits:
            firing.events = [
                emit(record, fact) if has_fact else emit(record) for emit, has_fact in self.emits
            ]


class _QuietTransition(transitions.Transition):
    """The library's own logs every step, some at INFO, the level at which servers run."""

    def __init__(self, *arguments: Any, bound: _Bound) -> None:
        super().__init__(*arguments)
        self._bound = bound

    def execute(self, event_data: Any) -> bool:
        (firing,), bound = event_data.args, self._bound
        if bound.guards and not bound.holds(firing):
            return False
        if self.dest:
            event_data.machine.set_state(event_data.machine.states[self.dest], firing.record)
        bound.take(firing)
        return True


class _QuietMachine(transitions.Machine):
    transition_cls = _QuietTransition


class Machine:
    """One per spec, shared by all its records."""

    def __init__(self, spec: Spec, record: type[Record], functions: Mapping[str, UserFunction] = {}) -> None:
        self.spec, self.record, self.functions = spec, record, functions
        users = {name: _calling(function, name) for name, function in functions.items()}
        self._guards = vocabulary(record, "guard") | users
        self._actions = vocabulary(record, "action") | users
        self._events = vocabulary(record, "event") | {name: _emitting(name) for name in spec.events}
        # Records are never added as models: `add_model` searches a list, and cannot serve slotted classes.
        self._machine = _QuietMachine(
            model=None, states=list(spec.states), initial=spec.initial, auto_transitions=False
        )
        rows: dict[tuple[str, str], list[_Bound]] = {}
        for each in spec.transitions:
            bound = _Bound(each, self)
            self._machine.add_transition(each.on, list(each.sources), each.to, bound=bound)
            for source in each.sources:
                rows.setdefault((source, each.on), []).append(bound)
        self.handled = set(rows)
        self._staying = {key: row for key, row in rows.items() if not any(each.transition.to for each in row)}
        self.final = {name for name, state in spec.states.items() if state.final}
        self.agreed = [(name, signal.agree) for name, signal in spec.signals.items() if signal.agree]
        watched = [(name, each, self._guards[each.when]) for name, each in spec.signals.items() if each.when]
        self.votes = [(name, when) for name, signal, when in watched if signal.agree]
        self.conditions = {
            state: [
                (name, when)
                for name, each, when in watched
                if not each.agree and (state, name) in self.handled
            ]
            for state in spec.states
        }
        self.deadlines = {
            name: {clock: self._guards.get(spec.signals[clock].while_ or "") for clock in state.deadlines}
            for name, state in spec.states.items()
        }

    def fire(self, record: Record, signal: str, fact: object) -> Firing:
        """Most signals cannot change the state, and for those a trigger would cost more than the actions."""
        firing = Firing(record, fact)
        if (row := self._staying.get((record.state, signal))) is None:
            self._machine.events[signal].trigger(record, firing)
            return firing
        for each in row:
            if not each.guards or each.holds(firing):
                each.take(firing)
                break
        return firing
