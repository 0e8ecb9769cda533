"""The tally of latched votes. Every rank counts the same ballots, so every rank holds the same tally."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs

Vote: TypeAlias = tuple[bytes, str, Any]
"""A record's key, a signal, and what the vote carries."""

JOINED = ""
"""The vote that a rank casts by having the record at all."""


@attrs.define
class Entry:
    absent: set[int]
    voters: int
    votes: dict[str, dict[int, Any]] = attrs.Factory(dict)
    fired: set[str] = attrs.Factory(set)

    def verdict(self, signal: str, rule: str) -> list[Any] | None:
        """What the votes carry, oldest first, once `rule` is met. For "absent", the missing ranks."""
        votes = self.votes[signal]
        if rule == "absent":
            return sorted(self.absent) or None
        if self.absent or (rule == "all" and len(votes) < self.voters):
            return None
        return list(votes.values())


class Tally:
    def __init__(self, size: int) -> None:
        self.size = size
        self.entries: dict[bytes, Entry] = {}
        self._seals = 0

    def add(self, ballots: Sequence[Sequence[Vote]]) -> list[bytes]:
        """Counts one ballot per rank, and returns the keys they touched in an order common to all ranks."""
        touched: dict[bytes, None] = {}
        for rank, ballot in enumerate(ballots):
            for key, signal, carried in ballot:
                entry = self.entries.get(key)
                if signal == JOINED:
                    if entry is None:
                        entry = self.entries[key] = Entry(set(range(self.size)), self.size)
                    entry.absent.discard(rank)
                elif entry is None:
                    continue
                else:
                    entry.votes.setdefault(signal, {})[rank] = carried
                touched[key] = None
        return list(touched)

    def seal(self, key: bytes, member: bool) -> bytes:
        """Goes on without the absent ranks, under a new key, so that a latecomer starts afresh."""
        entry = self.entries.pop(key)
        self._seals += 1
        sealed = b"\xff%d" % self._seals
        if member:
            entry.voters -= len(entry.absent)
            entry.absent.clear()
            self.entries[sealed] = entry
        return sealed
