"""How many peers fit this process's limit of open files."""

from __future__ import annotations

import logging
import os
import resource
from collections.abc import Iterable, Mapping

_log = logging.getLogger("pdfsm")
LINK_DESCRIPTORS = 3
"""A connection each way, and ZMQ's mailbox."""


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def open_descriptors() -> int:
    try:  # From Linux 6.2 on, the folder's size is their number.
        return os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd"))
    except OSError:
        return descriptor_limit()


class DescriptorBudget:
    """A peer opens its descriptors only later, so counting those that are open would admit too many."""

    def __init__(self, costs: Mapping[str, int]) -> None:
        """`costs` is what a peer takes on each path, beside its link."""
        self._costs, self._at_start, self._has_warned = costs, open_descriptors(), False

    def shortage(self, others: Iterable[str], path: str) -> str:
        """Why one more peer does not fit. Each is given by its path, which is empty until it is known."""
        limit, costs = descriptor_limit(), [self._cost(each) for each in others]
        # For the host, for strangers, and for telling a peer that it is refused, which takes a link.
        spare = (32 + limit // 16) // (1 if path else 2)
        if max(self._at_start + sum(costs), open_descriptors()) + self._cost(path) + spare <= limit:
            return ""
        problem = f"beside {len(costs)} peers, one more would exceed its limit of {limit} open files"
        if not self._has_warned:
            self._has_warned = True
            _log.warning("this endpoint refuses new peers: %s. Raise `ulimit -n`", problem)
        return f"{problem}. Raise `ulimit -n`."

    def _cost(self, path: str) -> int:
        return LINK_DESCRIPTORS + self._costs.get(path, 0)
