"""The order in which one peer's requests get their transfers."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import Generic, TypeVar

# After so many transfers that went ahead by priority, one goes to the request that has waited longest.
_MAX_PASSED = 7
_T = TypeVar("_T")


class Waiting(Generic[_T]):
    """The highest priority comes first, and equal ones take turns."""

    __slots__ = ("_by_priority", "_in_order", "_passed", "_priorities")

    def __init__(self) -> None:
        self._in_order: dict[_T, int] = {}
        self._by_priority: dict[int, dict[_T, None]] = {}
        self._priorities: list[int] = []
        self._passed = 0

    def __bool__(self) -> bool:
        return bool(self._in_order)

    def __contains__(self, item: _T) -> bool:
        return item in self._in_order

    def __iter__(self) -> Iterator[_T]:
        return iter(self._in_order)

    @property
    def first(self) -> _T:
        is_overdue = self._passed >= _MAX_PASSED
        return next(iter(self._in_order if is_overdue else self._by_priority[self._priorities[-1]]))

    @property
    def newest(self) -> _T | None:
        return next(reversed(self._in_order), None)

    def note_transfer(self, leader: _T) -> None:
        """`leader` was `first`, and has not been taken out yet."""
        self._passed = 0 if leader is next(iter(self._in_order)) else self._passed + 1

    def add(self, item: _T, priority: int) -> None:
        if priority not in self._by_priority:
            self._by_priority[priority] = {}
            bisect.insort(self._priorities, priority)
        self._in_order[item], self._by_priority[priority][item] = priority, None

    def discard(self, item: _T) -> None:
        if (priority := self._in_order.pop(item, None)) is not None:
            del self._by_priority[priority][item]
            if not self._by_priority[priority]:
                del (
                    self._by_priority[priority],
                    self._priorities[bisect.bisect_left(self._priorities, priority)],
                )
