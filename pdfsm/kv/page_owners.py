"""Which destination pages live requests will write, so that no two get the same one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pdfsm.layout.buffers import Layout
from pdfsm.layout.plan import Indices


class PageOwners:
    """A call costs in proportion to its own pages."""

    def __init__(self, layout: Layout) -> None:
        self._groups = layout.groups
        self._taken = [np.zeros(group.pages, bool) for group in layout.groups]
        self._written: dict[str, Sequence[Indices]] = {}

    def take(self, request_id: str, written: Sequence[Indices]) -> None:
        self.release(request_id)  # An interrupt may have cut its first `receive` short.
        for index, pages in enumerate(written):
            if np.count_nonzero(taken := self._taken[index][pages]):
                page = pages[taken.argmax()]
                owner = next(name for name, theirs in self._written.items() if page in theirs[index])
                raise ValueError(
                    f"page {page} of group {self._groups[index].name!r} is the destination of the live "
                    f"request {owner!r}: reuse a page only after that request's final event"
                )
        self._written[request_id] = written
        for flags, pages in zip(self._taken, written, strict=True):
            flags[pages] = True

    def release(self, request_id: str) -> None:
        for flags, pages in zip(self._taken, self._written.pop(request_id, ()), strict=False):
            flags[pages] = False
