"""A spec bound to its record class. The only module that imports `transitions`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import transitions

from pdfsm.fsm.functions import UserFunction
from pdfsm.fsm.record import Record, vocabulary
from pdfsm.fsm.spec import Spec, Transition

_Callback: TypeAlias = Callable[[Any, Any], Any]


def _with_fact(method: Callable[..., Any]) -> _Callback:
    return method if method.__code__.co_argcount > 1 else lambda record, _fact: method(record)


def _calling(function: UserFunction, name: str) -> Callable[..., bool]:
    return lambda record, fact=None: record.call_user(function, name, fact)


def _emitting(name: str) -> _Callback:
    return lambda record, _fact: record.user_event(name)


class Firing:
    """The argument that `transitions` hands to guards and callbacks."""

    __slots__ = ("events", "fact", "record", "taken")

    def __init__(self, record: Record, fact: object) -> None:
        self.record, self.fact = record, fact
        self.taken: Transition | None = None
        self.events: list[object] | None = None


class _QuietState(transitions.State):
    def enter(self, event_data: Any) -> None:
        """States have no callbacks here."""

    exit = enter


class _QuietMachine(transitions.Machine):
    """The library's own logs every step at INFO, the level at which servers run."""

    state_cls = _QuietState

    def callbacks(self, funcs: Any, event_data: Any) -> None:
        for each in funcs:
            each(*event_data.args)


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
        for each in spec.transitions:
            self._machine.add_transition(
                each.on,
                list(each.sources),
                each.to,
                conditions=[self._condition(each)] if each.guarded else None,
                after=self._effect(each),
            )
        self.handled = {(source, each.on) for each in spec.transitions for source in each.sources}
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
        firing = Firing(record, fact)
        self._machine.events[signal].trigger(record, firing)
        return firing

    def _condition(self, transition: Transition) -> Callable[[Firing], bool]:
        wanted = [(_with_fact(self._guards[name]), True) for name in transition.if_]
        wanted += [(_with_fact(self._guards[name]), False) for name in transition.unless]

        def holds(firing: Firing) -> bool:
            for test, value in wanted:  # noqa: SIM110
                if bool(test(firing.record, firing.fact)) is not value:
                    return False
            return True

        return holds

    def _effect(self, transition: Transition) -> Callable[[Firing], None]:
        actions = [_with_fact(self._actions[name]) for name in transition.do]
        if (text := transition.fail) is not None:
            actions.insert(0, lambda record, _fact: record.fail_by_policy(text))
        emits = [_with_fact(self._events[name]) for name in transition.events]

        def effect(firing: Firing) -> None:
            firing.taken = transition
            for act in actions:
                act(firing.record, firing.fact)
            if emits:
                firing.events = [emit(firing.record, firing.fact) for emit in emits]

        return effect
