"""Logs each request that waits unusually long, once, with what it waits for."""

from __future__ import annotations

import contextlib
import itertools
import logging
import time

from pdfsm.observe.escaping import escaped
from pdfsm.observe.journal import Account, Journal

CHECK_INTERVAL_S = 1.0
LEAST_WAIT_S, _TIMES_THE_USUAL = 10.0, 5
_SMOOTHING = 1 / 64
_LINES_PER_CHECK = 16
_log = logging.getLogger("pdfsm")


class Stragglers:
    """Under load every request queues, so what is unusual follows the times of recent successes."""

    def __init__(self, journal: Journal, lock: contextlib.AbstractContextManager[object], rank: int) -> None:
        self._journal, self._lock = journal, lock
        self._level = logging.DEBUG if rank else logging.WARNING  # The first names a rank that is behind.
        self._usual_s = self._checked_s = 0.0

    def note_success(self, account: Account) -> None:
        self._usual_s += _SMOOTHING * (account.since_s - account.born_s - self._usual_s)

    def check(self) -> None:
        if (now := time.monotonic()) - self._checked_s < CHECK_INTERVAL_S / 2:
            return
        self._checked_s, limit_s = now, max(LEAST_WAIT_S, _TIMES_THE_USUAL * self._usual_s)
        if self._journal.oldest_s(now) < limit_s:
            return
        with self._lock:
            old = itertools.takewhile(
                lambda each: now - each[1].born_s >= limit_s, self._journal.accounts.items()
            )
            due = list(itertools.islice((each for each in old if not each[1].is_logged), _LINES_PER_CHECK))
            stories = [self._journal.story(request.id) for request, _ in due]
        for (_, account), story in zip(due, stories, strict=True):
            assert story is not None
            account.is_logged = True
            text = "request %r has been live for %.0f s, and waits for %s"
            _log.log(self._level, text, story.request_id, now - account.born_s, escaped(story.waiting_for))
