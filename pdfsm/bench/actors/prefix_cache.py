"""A decode scheduler's page allocator, with prefix reuse. Its free list gets more shuffled as it runs."""

from __future__ import annotations

import itertools
from collections import Counter, OrderedDict
from typing import NamedTuple

from pdfsm.bench.trace_file import BLOCK_TOKENS
from pdfsm.bench.work import Arrival


class Lease(NamedTuple):
    arrival: Arrival
    pages: list[int]
    hits: int
    """How many leading blocks were cached."""


class PrefixCache:
    def __init__(self, pool_pages: int, page_tokens: int) -> None:
        self._page_tokens, self._block_pages = page_tokens, BLOCK_TOKENS // page_tokens
        self._free = list(range(pool_pages - 1, 0, -1))
        self._cached: dict[int, list[int]] = {}
        self._users = Counter[int]()
        self._unused = OrderedDict[int, None]()

    def lease(self, arrival: Arrival) -> Lease | None:
        """`None` until enough other requests have ended. The last token is never a hit."""
        reusable = arrival.blocks[: (arrival.tokens - 1) // BLOCK_TOKENS]
        hits = list(itertools.takewhile(self._cached.__contains__, reusable))
        needed = -(-arrival.tokens // self._page_tokens) - len(hits) * self._block_pages
        evictable = len(self._unused) - sum(block in self._unused for block in hits)
        if len(self._free) + evictable * self._block_pages < needed:
            return None
        for block in hits:
            self._users[block] += 1
            self._unused.pop(block, None)
        while len(self._free) < needed:
            self._free += reversed(self._cached.pop(self._unused.popitem(last=False)[0]))
        reused = [page for block in hits for page in self._cached[block]]
        return Lease(arrival, reused + [self._free.pop() for _ in range(needed)], len(hits))

    def release(self, lease: Lease) -> None:
        """Keeps the whole blocks. The tail goes first, so that it is also evicted first."""
        whole = lease.arrival.tokens // BLOCK_TOKENS
        self._free += reversed(lease.pages[whole * self._block_pages :])
        for index in reversed(range(whole)):
            block = lease.arrival.blocks[index]
            pages = lease.pages[index * self._block_pages : (index + 1) * self._block_pages]
            if index < lease.hits:
                self._users[block] -= 1
            elif self._cached.setdefault(block, pages) is not pages:
                self._free += reversed(pages)
            if not self._users[block]:
                self._unused[block] = None
