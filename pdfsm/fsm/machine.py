"""A spec bound to its record class. The only module that imports `transitions`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, cast

import transitions

from pdfsm.fsm.functions import UserFunction
from pdfsm.fsm.record import Record, vocabulary
from pdfsm.fsm.spec import Spec, Transition

_IGNORED: tuple[Any, list[Rule]] = None, []
_Guard: TypeAlias = Callable[[Any], object]
_Method: TypeAlias = tuple[Callable[..., Any], bool]
"""With whether it takes the signal's fact."""


def _callables(methods: Mapping[str, Callable[..., Any]], names: Iterable[str]) -> list[_Method]:
    return [(methods[name], methods[name].__code__.co_argcount > 1) for name in names]


def _calling(function: UserFunction, name: str) -> Callable[..., bool]:
    return lambda record, fact=None: record.call_user(function, name, fact)


def _emitting(name: str) -> Callable[[Record], object]:
    return lambda record: record.user_event(name)


class Rule(transitions.Transition):
    """A spec's transition out of one state, with its methods. The library's own logs every step."""

    def __init__(self, *arguments: Any, transition: Transition, machine: Machine) -> None:
        super().__init__(*arguments)
        self.transition, self.restart = transition, transition.restart
        self.guards = [(*each, True) for each in _callables(machine.guards, transition.if_)]
        self.guards += [(*each, False) for each in _callables(machine.guards, transition.unless)]
        self.actions = _callables(machine.actions, transition.do)
        if (text := transition.fail) is not None:
            self.actions.insert(0, (lambda record: record.fail_by_policy(text), False))
        self.emits = _callables(machine.events, transition.events)
        before, self.sets = (machine.sets[each] for each in (self.source, self.dest or self.source))
        self.changes = [(name, 1 if name in self.sets else -1) for name in sorted(before ^ self.sets)]

    def execute(self, event_data: Any) -> bool:
        return self.take(event_data.model, *event_data.args)

    def take(self, record: Record, fact: object) -> bool:
        for test, has_fact, wanted in self.guards:
            if (not (test(record, fact) if has_fact else test(record))) is wanted:
                return False
        if self.dest:
            record.state, record.sets = self.dest, self.sets
            if (siblings := record.siblings) is not None:
                for name, change in self.changes:
                    siblings[name] += change
        for act, has_fact in self.actions:
            act(record, fact) if has_fact else act(record)
        return True


class _Event(transitions.Event):
    def _trigger(self, event_data: Any) -> Any:
        """Without the callbacks and the logging, and it returns the transition that was taken."""
        for each in self.transitions[event_data.model.state]:
            if each.execute(event_data):
                return each
        return None


class _Machine(transitions.Machine):
    transition_cls, event_cls = Rule, _Event


class Watched(NamedTuple):
    """What the driver looks after while a record is in one state."""

    deadlines: dict[str, _Guard | None]
    conditions: list[tuple[str, _Guard]]


class Machine:
    """One per spec, shared by all its records."""

    def __init__(self, spec: Spec, record: type[Record], functions: Mapping[str, UserFunction] = {}) -> None:
        self.spec, self.record, self.functions = spec, record, functions
        users = {name: _calling(function, name) for name, function in functions.items()}
        self.guards = guards = vocabulary(record, "guard") | users
        self.actions = vocabulary(record, "action") | users
        self.events = vocabulary(record, "event") | {name: _emitting(name) for name in spec.events}
        self.sets = {
            state: frozenset(name for name in record.SETS if state in spec.sets[name])
            for state in spec.states
        }
        # Records are never added as models: `add_model` searches a list, and cannot serve slotted classes.
        self._machine = machine = _Machine(
            model=None, states=list(spec.states), initial=spec.initial, auto_transitions=False
        )
        for each in spec.transitions:
            machine.add_transition(each.on, list(each.sources), each.to, transition=each, machine=self)
        self.handled: dict[str, dict[str, tuple[Any, list[Rule]]]] = {state: {} for state in spec.states}
        """By state and signal: the event, if that can change the state, and its transitions."""
        for signal, event in machine.events.items():
            for state, rules in cast(dict[str, list[Rule]], event.transitions).items():
                self.handled[state][signal] = event if any(each.dest for each in rules) else None, rules
        self.final = {name for name, state in spec.states.items() if state.final}
        self.agreed = [(name, signal.agree) for name, signal in spec.signals.items() if signal.agree]
        whens = [(name, each, guards[each.when]) for name, each in spec.signals.items() if each.when]
        self.votes = [(name, when) for name, signal, when in whens if signal.agree]
        self.watched = {
            name: Watched(
                {clock: guards.get(spec.signals[clock].while_ or "") for clock in state.deadlines},
                [
                    (signal, when)
                    for signal, each, when in whens
                    if not each.agree and spec.leaving(name, signal)
                ],
            )
            for name, state in spec.states.items()
        }
        self.unwatched = {
            name for name, each in self.watched.items() if not (any(each) or self.votes or name in self.final)
        }

    def fire(self, record: Record, signal: str, fact: object) -> Rule | None:
        """Where a signal cannot change the state, a trigger would cost more than its actions."""
        event, rules = self.handled[record.state].get(signal, _IGNORED)
        if event is not None:
            taken: Rule | None = event.trigger(record, fact)
            return taken
        for each in rules:
            if each.take(record, fact):
                return each
        return None
