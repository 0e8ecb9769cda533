"""Where a host sleeps in `wait`. The endpoints of one group wake each other's, since it polls them all."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable

_groups: dict[int, list[Waiter]] = {}
os.register_at_fork(after_in_child=_groups.clear)


class Waiter:
    def __init__(self, group: object, has_news: Callable[[], bool]) -> None:
        self._key, self._has_news, self._is_stopped = id(self if group is None else group), has_news, False
        self._alarms: set[threading.Lock] = set()
        """A held lock for each sleeping thread. An interrupt could leave a `threading.Event` locked for good,
        and `SimpleQueue.get` sleeps for ever if its timeout runs out as it begins."""
        self._mates = _groups.setdefault(self._key, [])
        self._mates.append(self)

    def wait(self, timeout_s: float, before_sleep: Callable[[], None]) -> bool:
        deadline, alarm = time.monotonic() + timeout_s, threading.Lock()
        alarm.acquire()
        try:
            self._alarms.add(alarm)
            while not self._is_stopped and True not in [each._has_news() for each in self._mates[:]]:
                before_sleep()
                left_s = max(0.0, deadline - time.monotonic())
                if not alarm.acquire(timeout=min(left_s, threading.TIMEOUT_MAX)):
                    return False
            return True
        finally:
            self._alarms.discard(alarm)

    def wake_group(self) -> None:
        for each in self._mates[:]:
            each._wake()

    def close(self) -> None:
        self._is_stopped = True
        self._wake()
        self._mates.remove(self)
        if not self._mates:
            _groups.pop(self._key, None)

    def _wake(self) -> None:
        for alarm in self._alarms.copy():
            if alarm.locked():
                with contextlib.suppress(RuntimeError):  # Another thread was quicker.
                    alarm.release()
