"""The thing that lives a lifecycle, and the names it lends to its spec."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

_Method = TypeVar("_Method", bound=Callable[..., Any])
Kind = Literal["guard", "action", "event"]
Counts: TypeAlias = dict[str, int]
"""How many of a record's children are in each set of states. An ended child stays in its last."""
_NO_SETS: frozenset[str] = frozenset()


def _marker(kind: Kind) -> Callable[[_Method], _Method]:
    def mark(method: _Method) -> _Method:
        method.__dict__["kind"] = kind
        return method

    return mark


# Each takes `self`, and may take the signal's fact as well.
guard = _marker("guard")
action = _marker("action")
event = _marker("event")


class Record:
    """Only the driver writes these attributes. A child that finds its parent late may name it."""

    __slots__ = ("assembled", "key", "parent", "running", "sets", "siblings", "state", "voted")

    SPEC: ClassVar[str]
    SIGNALS: ClassVar[frozenset[str]]
    """What the code raises. The spec must declare exactly these, beside its clocks and conditions."""
    SETS: ClassVar[frozenset[str]] = frozenset()
    """The sets of states that the code asks about. It never names a state."""

    def __init__(self, key: bytes = b"") -> None:
        self.key = key
        """Names the record across ranks."""
        self.state = ""
        self.sets: frozenset[str] = _NO_SETS
        """Those of `SETS` that have its state."""
        self.siblings: Counts | None = None
        """Where it is counted."""
        self.parent: Record | None = None
        """Whose guards read those counts."""
        self.assembled = False
        self.running: list[str] = []
        self.voted: list[str] = []

    def release(self) -> None:
        """Once ended, drops whatever refers back to it: a host may run without the cycle collector."""

    # For a user's additions to a request's lifecycle.

    def call_user(self, function: Callable[[Any], object], name: str, fact: object) -> bool:
        raise NotImplementedError

    def user_event(self, name: str) -> object:
        raise NotImplementedError

    def fail_by_policy(self, text: str) -> None:
        raise NotImplementedError

    @guard
    def lacks_a_rank(self) -> bool:
        return not self.assembled


def vocabulary(record: type[Record], kind: Kind) -> dict[str, Callable[..., Any]]:
    names = {
        name
        for base in record.__mro__
        for name, member in vars(base).items()
        if callable(member) and getattr(member, "kind", None) == kind
    }
    # An event's method is named like `failed`, and the spec says `Failed`.
    return {
        name.title().replace("_", "") if kind == "event" else name: getattr(record, name) for name in names
    }
