"""The thread that serves one peer's pulls, so that a frozen peer holds up no other."""

from __future__ import annotations

import queue
from collections import deque
from collections.abc import Callable, Mapping

from pdfsm.protocol.commands import Write
from pdfsm.transport.base import Progress, Transport, Writer
from pdfsm.transport.memory import Copier, TransportError
from pdfsm.wire.messages import Path, Register

# Mooncake has no call that sleeps until a write ends. We look again after a share of the time waited.
_PAUSE_SHARE = 1 / 16
_SHORTEST_PAUSE_S = 0.0002
_LONGEST_PAUSE_S = 0.005


class Outlet:
    def __init__(
        self, transports: Mapping[str, Transport], copier: Copier, report: Callable[[Write], None]
    ) -> None:
        self._transports, self._copier, self._report = transports, copier, report
        self._inbox: queue.SimpleQueue[Write | None] = queue.SimpleQueue()
        self._queued: deque[Write] = deque()
        self._flying: dict[Write, Progress] = {}
        self._writer: Writer | None = None
        self._landing: Register | None = None
        self._spoilt = False
        """After a failure the writer's connections may be stale, so it is replaced once it is idle."""

    def submit(self, write: Write) -> None:
        self._inbox.put(write)

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        pause_s, idle_s, why = _SHORTEST_PAUSE_S, 0.0, "the link has ended"
        try:
            while self._fetch(pause_s if self._flying or self._queued else None):
                idle_s += pause_s
                while self._reap() | self._start_next():
                    idle_s = 0.0
                pause_s = min(max(idle_s * _PAUSE_SHARE, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        except BaseException as error:
            why = f"its outlet thread failed with {error!r}"
            raise
        finally:
            self._drop_writer(why)
            while self._queued:
                self._end(self._queued.popleft(), why)

    def _fetch(self, timeout_s: float | None) -> bool:
        try:
            write = self._inbox.get(timeout=timeout_s)
            while write is not None:
                self._queued.append(write)
                write = self._inbox.get_nowait()
        except queue.Empty:
            return True
        return False

    def _start_next(self) -> bool:
        if not self._queued:
            return False
        write, error = self._queued[0], None
        try:
            if write.revoked:
                error = "the request has ended"
            elif write.verify and write.checksum is None:
                write.checksum = self._copier.checksum(write.parts, write.cuts, write.source, is_source=True)
                return True
            elif write.pull.path is not Path.CUDA_IPC:
                writer = self._writer_for(write)
                if writer is None or (progress := writer.start(write)) is None:
                    return False
                self._flying[self._queued.popleft()] = progress
                return True
        except (TransportError, ValueError) as problem:
            error, self._spoilt = str(problem), True
        self._end(self._queued.popleft(), error)
        return True

    def _writer_for(self, write: Write) -> Writer | None:
        assert write.landing is not None
        if write.landing != self._landing or (self._spoilt and not self._flying):
            self._drop_writer("the receiver has replaced its memory")
        if self._writer is None:
            self._writer = self._transports[write.pull.path.transport].open_writer(write.landing)
            self._landing = write.landing
        return None if self._spoilt else self._writer

    def _reap(self) -> bool:
        count = len(self._flying)
        for write, progress in list(self._flying.items()):
            try:
                if not progress():
                    continue
                write.clean, error = True, None
            except TransportError as problem:
                error, self._spoilt = str(problem), True
            del self._flying[write]
            self._end(write, error)
        return len(self._flying) < count

    def _drop_writer(self, why: str) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer, self._landing, self._spoilt = None, None, False
        while self._flying:
            self._end(self._flying.popitem()[0], why)

    def _end(self, write: Write, error: str | None) -> None:
        write.error = error
        self._report(write)
