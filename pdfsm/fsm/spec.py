"""A lifecycle as it is written in `specs/`, with all that it extends merged in."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from typing import Annotated, Literal, TypeAlias

import msgspec

VERSION = 3
Seconds: TypeAlias = Annotated[float, msgspec.Meta(gt=0, le=1e9)]


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    about: str = ""


class Signal(_Table, frozen=True, kw_only=True):
    """Raised by a fact from outside, by a clock (`after`), or by a guard that turns true (`when`).

    With `agree`, raising it only casts this rank's vote, which carries the record's attribute `carries`.
    """

    after: str | None = None
    while_: str | None = msgspec.field(default=None, name="while")
    when: str | None = None
    agree: Literal["all", "any", "absent"] | None = None
    carries: str | None = None
    lazy: bool = False

    @property
    def is_fact(self) -> bool:
        return not (self.after or self.when)


class State(_Table, frozen=True, kw_only=True):
    final: bool = False
    holds: tuple[str, ...] = ()
    may_hold: tuple[str, ...] = ()
    deadlines: tuple[str, ...] = ()
    lease: str | None = None
    ignore: tuple[str, ...] = ()
    """Filled in from the spec's table `ignore`."""


class Transition(_Table, frozen=True, kw_only=True):
    """Without `to`, the state stays. The first transition whose guards pass is taken."""

    sources: tuple[str, ...] = msgspec.field(name="from")
    on: str
    if_: tuple[str, ...] = msgspec.field(default=(), name="if")
    unless: tuple[str, ...] = ()
    to: str | None = None
    do: tuple[str, ...] = ()
    restart: tuple[str, ...] = ()
    emit: str | tuple[str, ...] | None = None
    fail: str | None = None
    """Stops the request on this rank, with this text as the cause."""

    @property
    def events(self) -> tuple[str, ...]:
        return (self.emit,) if isinstance(self.emit, str) else self.emit or ()

    @property
    def guarded(self) -> bool:
        return bool(self.if_ or self.unless)


class Hook(_Table, frozen=True, kw_only=True):
    """Adds to every transition that has this `from`, `on` and `to`, as far as they are given."""

    sources: tuple[str, ...] = msgspec.field(default=(), name="from")
    on: str | None = None
    to: str | None = None
    do: tuple[str, ...] = ()
    emit: str | None = None


class Spec(_Table, frozen=True, kw_only=True):
    version: int
    name: str
    initial: str
    signals: dict[str, Signal]
    states: dict[str, State]
    transitions: tuple[Transition, ...]
    sets: dict[str, tuple[str, ...]] = {}
    """Names for several states at once. The loader writes them out in each `from`."""
    timeouts: dict[str, Seconds] = {}
    events: tuple[str, ...] = ()
    """These two are the spec's own, beside those of the code."""

    @property
    def agreed(self) -> bool:
        """Whether the ranks of a group run this lifecycle together."""
        return any(signal.agree for signal in self.signals.values())

    def must_cover(self, state: str) -> list[str]:
        """What can be raised in a state. A vote that it does not take stays latched."""
        return [
            name
            for name, each in self.signals.items()
            if each.is_fact or name in self.states[state].deadlines
        ]

    def always_takes(self, state: str, signal: str) -> bool:
        return any(not each.guarded for each in self.leaving(state, signal))

    def leaving(self, state: str, signal: str) -> list[Transition]:
        return [each for each in self.transitions if each.on == signal and state in each.sources]


def is_python(name: str) -> bool:
    """Whether a guard or an action is a user's `module.function`."""
    return "." in name


def unknown(kind: str, name: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(name, known, 1, 0.0)
    hint = f" (the nearest is {nearest[0]!r}); known are {', '.join(sorted(known))}" if nearest else ""
    return f"unknown {kind} {name!r}{hint}"


class SpecError(ValueError):
    def __init__(self, file: object, key: str, problem: str) -> None:
        super().__init__(file, key, problem)  # So that it can be pickled, as engines' workers do.

    def __str__(self) -> str:
        return ": ".join(map(str, self.args))
