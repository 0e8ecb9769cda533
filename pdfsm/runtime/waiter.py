"""A host in `wait`. The endpoints of one group wake each other's, since it polls them all."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable

from pdfsm.runtime.interrupts import DeferredSignals
from pdfsm.runtime.progress import ProgressThread

_LEAVE_TIMEOUT_S = 2.0
_groups: dict[int, list[Waiter]] = {}
os.register_at_fork(after_in_child=_groups.clear)


class Waiter:
    """The first thread that waits takes the endpoint's turns. Any other only sleeps."""

    def __init__(self, group: object, has_news: Callable[[], bool], wake_leader: Callable[[], None]) -> None:
        self._key, self._has_news, self._is_stopped = id(self if group is None else group), has_news, False
        self._wake_leader, self._leading, self._leader = wake_leader, threading.Lock(), 0
        self._alarms: set[threading.Lock] = set()
        """A held lock for each sleeping thread. An interrupt could leave a `threading.Event` locked for good,
        and `SimpleQueue.get` sleeps for ever if its timeout runs out as it begins."""
        self._mates = _groups.setdefault(self._key, [])
        self._mates.append(self)

    def wait(self, timeout_s: float, progress: ProgressThread) -> bool:
        deadline_s, lead = time.monotonic() + timeout_s, progress.lead
        while not self._is_over():
            if time.monotonic() >= deadline_s:
                return False
            if not self._lead(lead, deadline_s):
                return self._follow(deadline_s)
        return True

    def wake_group(self) -> None:
        for each in self._mates[:]:
            each._wake()

    def close(self) -> None:
        self._is_stopped = True
        self._wake()
        self._leading.acquire(timeout=_LEAVE_TIMEOUT_S)  # The leader sleeps on descriptors that close next.
        self._mates.remove(self)
        if not self._mates:
            _groups.pop(self._key, None)

    def _is_over(self) -> bool:
        return self._is_stopped or True in [each._has_news() for each in self._mates[:]]

    def _lead(self, lead: Callable[[float, Callable[[], bool]], None], deadline_s: float) -> bool:
        with DeferredSignals() as signals:
            if not self._leading.acquire(blocking=False):
                return False
            try:
                self._leader = threading.get_ident()
                lead(deadline_s, lambda: signals.has_caught or self._is_over())
            finally:
                self._leader = 0
                self._leading.release()
        return True

    def _follow(self, deadline_s: float) -> bool:
        alarm = threading.Lock()
        alarm.acquire()
        try:
            self._alarms.add(alarm)
            while not self._is_over():
                if not alarm.acquire(
                    timeout=min(max(0.0, deadline_s - time.monotonic()), threading.TIMEOUT_MAX)
                ):
                    return False
            return True
        finally:
            self._alarms.discard(alarm)

    def _wake(self) -> None:
        if self._leader not in (0, threading.get_ident()):
            self._wake_leader()
        for alarm in self._alarms.copy() if self._alarms else ():
            if alarm.locked():
                with contextlib.suppress(RuntimeError):  # Another thread was quicker.
                    alarm.release()
