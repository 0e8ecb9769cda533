"""A few threads that serve any number of descriptors."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import platform
import select
import struct
import threading
from collections.abc import Callable, Generator
from typing import TypeAlias

from pdfsm.transports.tcp.calls import checked, libc, libc_with_gil

Steps: TypeAlias = Generator[int, None, None]
"""The work on one descriptor. Each step is short whatever the peer does, and yields what it waits for."""
READABLE, WRITABLE = select.EPOLLIN, select.EPOLLOUT
RESUMED, NOTHING = 0, -1
"""The next step comes after a call to `resume`, or at once."""

_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "IQ")
_NO_EVENT = bytes(_EVENT.size)
_ADD, _DELETE, _MODIFY = 1, 2, 3
_STOP = 0


class Watch:
    """Steps that the workers take, one thread at a time."""

    def __init__(
        self, workers: Workers, descriptor: int, steps: Steps, on_end: Callable[[Exception | None], None]
    ) -> None:
        """`on_end` is called once, with what the steps raised. Keep the descriptor open until then."""
        self._workers, self._descriptor, self._steps = workers, descriptor, steps
        self._on_end: Callable[[Exception | None], None] | None = on_end
        self._lock, self._is_stopping, self._number = threading.Lock(), False, next(workers.numbers)

    def start(self, events: int) -> None:
        self._workers.watches[self._number] = self
        checked(self._workers.control(_ADD, self._descriptor, events | select.EPOLLONESHOT, self._number))

    def resume(self, events: int) -> None:
        self._workers.control(_MODIFY, self._descriptor, events | select.EPOLLONESHOT, self._number)

    def stop(self) -> None:
        """Waits for the step that is under way. No other follows."""
        self._is_stopping = True
        with self._lock:
            self._end(None)

    def serve(self) -> None:
        with self._lock:
            try:
                while not self._is_stopping:
                    events = next(self._steps)
                    if events != NOTHING:
                        return self.resume(events) if events != RESUMED else None
                    if not self._workers.has_spare():  # Others may be waiting, so it takes its turn.
                        return self.resume(READABLE | WRITABLE)
            except Exception as error:
                self._end(None if isinstance(error, StopIteration) else error)

    def _end(self, error: Exception | None) -> None:
        on_end, self._on_end, self._is_stopping = self._on_end, None, True
        if on_end is not None:
            self._workers.control(_DELETE, self._descriptor, 0, self._number)
            self._workers.watches.pop(self._number, None)
            self._steps.close()
            on_end(error)


class Workers:
    def __init__(self, name: str, count: int) -> None:
        self.watches: dict[int, Watch] = {}
        self.numbers = itertools.count(_STOP + 1)
        self._threads: list[threading.Thread] = []
        # The kernel writes a thread's event here, which shows it at work before it has the GIL again.
        self._flags, self._no_flags = bytearray(count * _EVENT.size), count * _NO_EVENT
        kind = ctypes.c_char * _EVENT.size
        self._events = [kind.from_buffer(self._flags, index * _EVENT.size) for index in range(count)]
        self._poll = self._stop = -1
        try:
            self._poll = checked(libc.epoll_create1(os.O_CLOEXEC))
            self._stop = os.eventfd(0, os.EFD_CLOEXEC)
            checked(self.control(_ADD, self._stop, READABLE, _STOP))
            for event in self._events:
                thread = threading.Thread(target=self._run, args=(event,), name=f"pdfsm-{name}", daemon=True)
                thread.start()
                self._threads.append(thread)
        except BaseException:
            self.close()
            raise

    def control(self, operation: int, descriptor: int, events: int, number: int) -> int:
        result: int = libc_with_gil.epoll_ctl(self._poll, operation, descriptor, _EVENT.pack(events, number))
        return result

    def has_spare(self) -> bool:
        return _NO_EVENT in map(bytes, self._events)

    def is_working(self) -> bool:
        return self._flags != self._no_flags

    def close(self) -> None:
        if self._threads:
            os.eventfd_write(self._stop, 1)
        while self._threads:
            self._threads.pop().join()
        for watch in list(self.watches.values()):
            watch.stop()
        descriptors, self._poll, self._stop = (self._poll, self._stop), -1, -1
        for each in descriptors:
            if each >= 0:
                os.close(each)

    def _run(self, event: ctypes.Array[ctypes.c_char]) -> None:
        # As for the endpoint's own threads: waking up does not preempt the scheduler.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        while True:
            event.raw = _NO_EVENT
            # Asking first with the GIL kept spares getting it back when there is work already.
            if (
                libc_with_gil.epoll_wait(self._poll, event, 1, 0) > 0
                or libc.epoll_wait(self._poll, event, 1, -1) > 0
            ):
                if (number := _EVENT.unpack(event.raw)[1]) == _STOP:
                    return
                self._serve(number)

    def _serve(self, number: int) -> None:
        if (watch := self.watches.get(number)) is not None:
            watch.serve()
