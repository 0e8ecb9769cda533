"""The only place that starts an endpoint's threads, and the helpers that do what blocks."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import queue
import threading
import time
from collections.abc import Callable

from pdfsm.runtime.tasks import Runnable

# A process aborts if it exits while a thread is inside Mooncake, whose first contact can take 60 s.
_MAX_EXIT_WAIT_S = 65.0
_stragglers: list[threading.Thread] = []


class Threads:
    def __init__(self, on_start: Callable[[], None]) -> None:
        self.on_death: Callable[[str, BaseException], None] | None = None
        self._on_start = on_start
        self._running: list[threading.Thread] = []

    def start(self, name: str, target: Callable[[], None]) -> None:
        thread = threading.Thread(target=self._run, args=(name, target), name=f"pdfsm-{name}", daemon=True)
        thread.start()
        self._running = [*filter(threading.Thread.is_alive, self._running), thread]

    def join(self, timeout_s: float) -> None:
        _join(self._running, timeout_s)
        _stragglers[:] = filter(threading.Thread.is_alive, _stragglers + self._running)
        self.on_death = None

    def _run(self, name: str, target: Callable[[], None]) -> None:
        # The same share of the CPU, but waking up does not preempt the scheduler in the middle of its step.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        try:
            self._on_start()
            target()
        except BaseException as error:
            if self.on_death is not None:
                self.on_death(name, error)


class HelperPool:
    """One thread stays. A task that finds it busy gets its own, or waits for it if none can be started."""

    def __init__(self, threads: Threads, wake: Callable[[], None]) -> None:
        self._threads, self._wake = threads, wake
        self._queue: queue.SimpleQueue[Runnable | None] = queue.SimpleQueue()
        self._queued: set[Runnable] = set()
        threads.start("helper", self._serve)

    def submit(self, task: Runnable) -> None:
        if self._queued:
            with contextlib.suppress(RuntimeError):
                self._threads.start(task.name, functools.partial(self._run, task))
                return
        self._queued.add(task)
        self._queue.put(task)

    def stop(self) -> None:
        self._queue.put(None)

    def _serve(self) -> None:
        while (task := self._queue.get()) is not None:
            self._run(task)
            del task

    def _run(self, task: Runnable) -> None:
        task.run()
        self._queued.discard(task)
        self._wake()


def _join(threads: list[threading.Thread], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


atexit.register(_join, _stragglers, _MAX_EXIT_WAIT_S)
