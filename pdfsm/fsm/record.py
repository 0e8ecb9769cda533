"""The thing that lives a lifecycle, and the names it lends to its spec."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar

_Method = TypeVar("_Method", bound=Callable[..., Any])
Kind = Literal["guard", "action", "event"]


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
    """Only the driver writes these attributes."""

    __slots__ = ("assembled", "key", "running", "state", "voted")

    SPEC: ClassVar[str]
    SIGNALS: ClassVar[frozenset[str]]
    """What the code raises. The spec must declare exactly these, beside its clocks and conditions."""

    def __init__(self, key: bytes = b"") -> None:
        self.key = key
        """Names the record across ranks."""
        self.state = ""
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

    def fail_by_policy(self, text: str, signal: str) -> None:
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
