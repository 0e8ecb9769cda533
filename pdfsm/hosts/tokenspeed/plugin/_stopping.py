"""Keeps a loop running after SIGTERM until its transfers have ended."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

DRAIN_S = 20.0
"""Within the 30 s that Kubernetes gives a pod by default."""
_ROUNDS_PER_VOTE = 32
_log = logging.getLogger("tokenspeed.pdfsm")


class Stopping:
    """Each round has collectives, so a rank that left alone would break the others' transfers."""

    def __init__(self, world: Any, refuse_new: Callable[[], None]) -> None:
        self._world, self._refuse_new = world, refuse_new
        self._rounds = 0
        self._deadline_s: float | None = None

    def is_due(self, is_asked: bool, in_flight: int) -> bool:
        """Every rank calls it once a round, and all get the same answer."""
        is_late = self._deadline_s is not None and time.monotonic() > self._deadline_s
        is_busy = in_flight > 0 and not is_late
        if self._world is not None:
            self._rounds += 1
            if self._rounds % _ROUNDS_PER_VOTE:
                return False
            votes = torch.tensor([is_asked, is_busy], dtype=torch.int32, device="cpu")
            dist.all_reduce(votes, group=self._world)
            is_asked, is_busy = map(bool, votes.tolist())
        if is_asked and self._deadline_s is None:
            self._deadline_s = time.monotonic() + DRAIN_S
            self._refuse_new()
            _log.info("pdfsm drains %d transfers, for at most %g s", in_flight, DRAIN_S)
        return is_asked and not is_busy
