"""Keeps a loop running after SIGTERM until its transfers have ended."""

from __future__ import annotations

import logging
import time
from typing import Any

import torch
import torch.distributed as dist

from pdfsm import EmbeddingSender, KVReceiver, KVSender

_ROUNDS_PER_VOTE = 32
_log = logging.getLogger("tokenspeed.pdfsm")


class Stopping:
    """Each round has collectives, so a rank that left alone would break the others' transfers."""

    def __init__(self, world: Any, endpoint: KVSender | KVReceiver | EmbeddingSender) -> None:
        self._world, self._endpoint = world, endpoint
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
            limit_s = self._endpoint.config.transfer_timeout_s
            self._deadline_s = time.monotonic() + limit_s
            self._endpoint.refuse_new()
            _log.info("pdfsm drains %d transfers, for at most %g s", in_flight, limit_s)
        return is_asked and not is_busy
