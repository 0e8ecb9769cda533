"""The only place that starts an endpoint's threads."""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import TypeAlias

OnDeath: TypeAlias = Callable[[str, BaseException], None]

# A process aborts if it exits while a thread is inside Mooncake, whose first contact can take 60 s.
_MAX_EXIT_WAIT_S = 65.0
_stragglers: list[threading.Thread] = []


class Threads:
    def __init__(self, on_death: OnDeath) -> None:
        self._on_death = on_death
        self._running: list[threading.Thread] = []

    def start(self, name: str, target: Callable[[], None]) -> None:
        thread = threading.Thread(target=self._run, args=(name, target), name=f"pdfsm-{name}", daemon=True)
        thread.start()
        self._running = [*filter(threading.Thread.is_alive, self._running), thread]

    def _run(self, name: str, target: Callable[[], None]) -> None:
        # The same share of the CPU, but waking up does not preempt the scheduler in the middle of its step.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        self.guard(name, target)

    def guard(self, name: str, target: Callable[[], None]) -> bool:
        try:
            target()
        except BaseException as error:
            self._on_death(name, error)
            return False
        return True

    def join(self, timeout_s: float) -> None:
        _join(self._running, timeout_s)
        _stragglers[:] = filter(threading.Thread.is_alive, _stragglers + self._running)


class Worker:
    """Runs jobs one after the other. A job that raises does not stop those behind it."""

    def __init__(self, threads: Threads, name: str) -> None:
        self._threads, self._name = threads, name
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def start(self) -> None:
        self._threads.start(self._name, self._run)

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def stop(self) -> None:
        self._jobs.put(None)

    def _run(self) -> None:
        while (job := self._jobs.get()) is not None:
            self._threads.guard(self._name, job)
            del job


def _join(threads: list[threading.Thread], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


atexit.register(_join, _stragglers, _MAX_EXIT_WAIT_S)
