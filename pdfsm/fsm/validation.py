"""Finds what is wrong with a spec: a name that the code lacks, a case left unsaid, a wait without end."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from pdfsm.fsm.functions import Functions
from pdfsm.fsm.record import Record, vocabulary
from pdfsm.fsm.spec import Spec, Transition, is_python, unknown

_Problems = Iterator[tuple[str, str]]


def problems(spec: Spec, record: type[Record], timeouts: Collection[str], functions: Functions) -> _Problems:
    """Pairs of key and text. A key ends in `=name` where one name is at fault. Only the first is reliable."""
    yield from _names(spec, record, timeouts)
    yield from _additions(spec, record, timeouts, functions)
    yield from _signals(spec)
    yield from _transitions(spec)
    yield from _states(spec)
    yield from _dead_rules(spec)


def _unknown(key: str, kind: str, names: Iterable[str | None], known: Collection[str]) -> _Problems:
    for name in names:
        if name is not None and name not in known and not (kind in ("guard", "action") and is_python(name)):
            yield f"{key}={name}", unknown(kind, name, known)


def _names(spec: Spec, record: type[Record], timeouts: Collection[str]) -> _Problems:
    guards, actions = vocabulary(record, "guard"), vocabulary(record, "action")
    events = {*vocabulary(record, "event"), *spec.events}
    clocks = [name for name, signal in spec.signals.items() if signal.after]
    yield from _unknown("name", "lifecycle", [spec.name], [record.SPEC])
    yield from _unknown("initial", "state", [spec.initial], spec.states)
    for name, states in spec.sets.items():
        yield from _unknown(f"sets.{name}", "state", states, spec.states)
    for name in sorted(record.SIGNALS - spec.signals.keys()):
        yield f"signals.{name}", "is raised by the code, and not declared"
    for name in sorted(record.SETS - spec.sets.keys()):
        yield f"sets.{name}", "is asked about by the code, and not declared"
    for name, signal in spec.signals.items():
        key = f"signals.{name}"
        if signal.is_fact:
            yield from _unknown(key, "signal", [name], record.SIGNALS)
        yield from _unknown(f"{key}.after", "timeout", [signal.after], {*timeouts, *spec.timeouts})
        yield from _unknown(f"{key}.when", "guard", [signal.when], guards)
        yield from _unknown(f"{key}.while", "guard", [signal.while_], guards)
        if signal.carries and not hasattr(record, signal.carries):
            yield f"{key}.carries", f"unknown attribute {signal.carries!r}"
    for name, state in spec.states.items():
        yield from _unknown(f"states.{name}.deadlines", "deadline", state.deadlines, clocks)
        yield from _unknown(f"states.{name}.lease", "signal", [state.lease], record.SIGNALS)
        yield from _unknown(f"states.{name}.ignore", "signal", state.ignore, spec.signals)
    for index, each in enumerate(spec.transitions):
        key = f"transitions[{index}]"
        yield from _unknown(f"{key}.from", "state", each.sources, spec.states)
        yield from _unknown(f"{key}.to", "state", [each.to], spec.states)
        yield from _unknown(f"{key}.on", "signal", [each.on], spec.signals)
        yield from _unknown(f"{key}.if", "guard", each.if_, guards)
        yield from _unknown(f"{key}.unless", "guard", each.unless, guards)
        yield from _unknown(f"{key}.do", "action", each.do, actions)
        yield from _unknown(f"{key}.restart", "deadline", each.restart, clocks)
        yield from _unknown(f"{key}.emit", "event", each.events, events)


def _additions(
    spec: Spec, record: type[Record], timeouts: Collection[str], functions: Functions
) -> _Problems:
    """A user's own timeouts, events, failures and Python."""
    for name in spec.timeouts.keys() & set(timeouts):
        yield f"timeouts.{name}", "is set in Config: choose another name"
    built_in = vocabulary(record, "event")
    for name in built_in.keys() & set(spec.events):
        yield "events", f"{name!r} is one of pdfsm's own events: choose another name"
    for key, name in _python_names(spec):
        if not spec.agreed:
            yield key, "only a request's lifecycle may name Python"
        elif problem := functions.problem(name):
            yield f"{key}={name}", problem
    for index, each in enumerate(spec.transitions):
        key, is_agreed = f"transitions[{index}]", spec.signals[each.on].agree
        if (each.fail is not None or each.events) and not spec.agreed:
            yield key, "only a request's lifecycle may fail or emit"
        if each.fail is not None and each.to:
            yield f"{key}.fail", "cannot have `to`: the ranks enter Draining together, on `fault`"
        if any(name in built_in for name in each.events[:-1]):
            yield f"{key}.emit", "must have pdfsm's own event last"
        if is_agreed and (guard := next(filter(is_python, each.if_ + each.unless), None)):
            yield (
                key,
                f"{guard} could answer differently on each rank: make it the `when` of an agreed signal",
            )


def _python_names(spec: Spec) -> Iterator[tuple[str, str]]:
    named = [(f"signals.{name}.when", each.when) for name, each in spec.signals.items()]
    named += [(f"signals.{name}.while", each.while_) for name, each in spec.signals.items()]
    for index, each in enumerate(spec.transitions):
        fields = {"if": each.if_, "unless": each.unless, "do": each.do}
        named += [(f"transitions[{index}].{field}", name) for field in fields for name in fields[field]]
    return ((key, name) for key, name in named if name and is_python(name))


def _signals(spec: Spec) -> _Problems:
    for name, signal in spec.signals.items():
        if signal.after and signal.when:
            yield f"signals.{name}", "has both `after` and `when`"
        if signal.while_ and not signal.after:
            yield f"signals.{name}.while", "needs `after`"
        if signal.agree and signal.is_fact:
            yield f"signals.{name}.agree", "needs `after` or `when`, which casts the vote"
        if (signal.carries or signal.lazy) and not signal.agree:
            yield f"signals.{name}", "`carries` and `lazy` need `agree`"


def _transitions(spec: Spec) -> _Problems:
    for index, each in enumerate(spec.transitions):
        key, signal = f"transitions[{index}]", spec.signals[each.on]
        for source in each.sources:
            if spec.states[source].final:
                yield f"{key}.from", f"leaves the final state {source}"
            if _shadowed(each, spec.leaving(source, each.on)):
                yield key, f"can never fire in {source}: an earlier transition on {each.on!r} has no guard"
        if spec.agreed and not signal.agree and (each.to or each.emit):
            place = f"{key}.emit={each.events[0]}" if each.events and not each.to else key
            yield place, f"changes state or emits on {each.on!r}, which the ranks do not agree on"
        if signal.when and not signal.agree and (each.guarded or each.to in (None, *each.sources)):
            yield key, f"must change state without a guard, or the condition {each.on!r} fires for ever"


def _shadowed(transition: Transition, rivals: list[Transition]) -> bool:
    position = next(index for index, rival in enumerate(rivals) if rival is transition)
    return any(not rival.guarded for rival in rivals[:position])


def _states(spec: Spec) -> _Problems:
    reachable = _reach(spec, spec.initial)
    for name in spec.states:
        if name not in reachable:
            yield f"states.{name}", f"is unreachable from {spec.initial}"
    for name, state in spec.states.items():
        key = f"states.{name}"
        if state.final:
            if state.deadlines or state.lease or state.holds or state.may_hold:
                yield key, "is final, so it can neither hold nor wait"
            continue
        for signal in state.ignore:
            if spec.always_takes(name, signal):
                yield f"{key}.ignore={signal}", f"lists {signal!r}, which {name} always handles"
        exits = [*state.deadlines, *filter(None, [state.lease])]
        if not exits:
            yield key, "waits without a way out: give it a deadline or a lease"
        for signal in exits:
            if not spec.leaving(name, signal):
                yield f"{key}={signal}", f"waits without a way out: nothing happens on {signal!r}"
        for signal in spec.must_cover(name):
            if not spec.always_takes(name, signal) and signal not in state.ignore:
                yield f"{key}={signal}", f"neither handles nor ignores {signal!r}"
        if not any(spec.states[other].final for other in _reach(spec, name)):
            yield key, "waits without a way out: no final state can be reached from it"


def _dead_rules(spec: Spec) -> _Problems:
    """A user's own failures, events and Python that nothing could set off."""
    running = {name for state in spec.states.values() for name in state.deadlines}
    for name, signal in spec.signals.items():
        if signal.when and not any(each.on == name for each in spec.transitions):
            yield f"signals.{name}", "would have no effect: no transition is on it"
    # Merging may have cut one rule into several, by their states.
    first = {(each.on, each.if_, each.unless) for each in spec.transitions if spec.initial in each.sources}
    for index, each in enumerate(spec.transitions):
        key, names = f"transitions[{index}]", each.if_ + each.unless + each.do
        if each.fail is None and not set(each.events) & set(spec.events) and not any(map(is_python, names)):
            continue
        if spec.signals[each.on].after and each.on not in running:
            yield key, f"can never fire: no state lists {each.on!r} among its deadlines"
        if each.on == "registered" and (each.on, each.if_, each.unless) not in first:
            yield key, f"can never fire: 'registered' comes only in {spec.initial}"
        if both := set(each.if_) & set(each.unless):
            yield key, f"can never fire: {min(both)} is under both `if` and `unless`"


def _reach(spec: Spec, start: str) -> set[str]:
    found, frontier = {start}, [start]
    while frontier:
        state = frontier.pop()
        for each in spec.transitions:
            if state in each.sources and each.to and each.to not in found:
                found.add(each.to)
                frontier.append(each.to)
    return found
