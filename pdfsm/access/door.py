"""A listening port at which connections wait, within fixed bounds, until they have shown who they are."""

from __future__ import annotations

import contextlib
import logging
import select
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeAlias, TypeVar

import attrs

from pdfsm import _ports
from pdfsm.access.descriptors import descriptor_limit

_log = logging.getLogger("pdfsm")
_T = TypeVar("_T")
Dialogue: TypeAlias = Generator[int, bytes, _T | None]
"""It yields how many bytes it takes at most, and gets some. It returns `None` to close the connection."""

MAX_VISITORS, MAX_VISITOR_BYTES, MAX_HELD_BYTES, TIMEOUT_S = 128, 8 << 20, 32 << 20, 10.0
# A peer needs one round trip. For this long, no newcomer takes its place.
_GRACE_S = 0.1
_PAUSE_S, _LAST_DESCRIPTORS, _CHUNK_BYTES = 0.01, 16, 1 << 16


@attrs.define(eq=False)
class _Visitor:
    connection: socket.socket
    ip: str
    since_s: float
    dialogue: Dialogue[Any]
    wanted_bytes: int = 0
    size_bytes: int = 0


class Door(Generic[_T]):
    """One thread runs all dialogues, so neither callback may block. Sockets are handed on non-blocking."""

    def __init__(
        self,
        name: str,
        listener: socket.socket,
        meet: Callable[[socket.socket], Dialogue[_T]],
        admit: Callable[[socket.socket, _T], None],
    ) -> None:
        """It owns `listener`, also if this raises."""
        self._listener, self._meet, self._admit = listener, meet, admit
        self.port: int = listener.getsockname()[1]
        self._visitors: dict[int, _Visitor] = {}
        """By descriptor, the oldest first."""
        self._poller, self._paused_until, self._stopping = select.poll(), 0.0, False
        listener.setblocking(False)
        self._thread = threading.Thread(target=self._run, name=f"pdfsm-{name}", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            listener.close()
            raise
        _ports.listening.add(self.port)

    def close(self) -> None:
        if not self._stopping:
            self._stopping = True
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self._thread.join()
            self._listener.close()
            _ports.listening.discard(self.port)
            del self._meet, self._admit  # Their owner holds this, and the cycle collector may be off.

    def _run(self) -> None:
        while not self._stopping:
            try:
                self._take_turn()
            except Exception:
                _log.exception("a connection to port %d could not be handled", self.port)
                time.sleep(_GRACE_S)
        for visitor in list(self._visitors.values()):
            self._release(visitor).close()

    def _take_turn(self) -> None:
        now, oldest = time.monotonic(), next(iter(self._visitors.values()), None)
        is_paused = now < self._paused_until
        due = self._paused_until if is_paused else oldest.since_s + TIMEOUT_S if oldest else None
        self._poller.register(self._listener, 0 if is_paused else select.POLLIN)
        ready = dict(self._poller.poll(None if due is None else max(0.0, due - now) * 1000))
        for descriptor in ready.keys() & self._visitors.keys():
            self._hear(self._visitors[descriptor])
        while sum([each.size_bytes for each in self._visitors.values()]) > MAX_HELD_BYTES:
            self._release(max(self._visitors.values(), key=lambda each: each.size_bytes)).close()
        for visitor in [each for each in self._visitors.values() if each.since_s + TIMEOUT_S <= now]:
            self._release(visitor).close()
        if self._listener.fileno() in ready and self._make_room():
            self._accept()

    def _make_room(self) -> bool:
        """At the cost of the address that has the most visitors."""
        if len(self._visitors) < min(MAX_VISITORS, max(4, descriptor_limit() // 32)):
            return True
        ((ip, _),) = Counter(each.ip for each in self._visitors.values()).most_common(1)
        oldest = next(each for each in self._visitors.values() if each.ip == ip)
        if time.monotonic() < oldest.since_s + _GRACE_S:
            self._paused_until = time.monotonic() + _PAUSE_S
            return False
        self._release(oldest).close()
        return True

    def _accept(self) -> None:
        try:
            connection, address = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # No descriptor is left. The connection stays in the kernel's queue.
            self._paused_until = time.monotonic() + _GRACE_S
            return
        if connection.fileno() >= descriptor_limit() - _LAST_DESCRIPTORS:  # Every lower number is taken.
            self._paused_until = time.monotonic() + _PAUSE_S
        connection.setblocking(False)
        visitor = _Visitor(connection, address[0], time.monotonic(), self._meet(connection))
        self._visitors[connection.fileno()] = visitor
        self._poller.register(connection, select.POLLIN)
        self._advance(visitor, b"")

    def _hear(self, visitor: _Visitor) -> None:
        try:
            data = visitor.connection.recv(min(visitor.wanted_bytes, _CHUNK_BYTES))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        visitor.size_bytes += len(data)
        if data and visitor.size_bytes <= MAX_VISITOR_BYTES:
            self._advance(visitor, data)
        else:
            self._release(visitor).close()

    def _advance(self, visitor: _Visitor, data: bytes) -> None:
        try:
            visitor.wanted_bytes = visitor.dialogue.send(data) if data else next(visitor.dialogue)
            return
        except StopIteration as end:
            outcome = end.value
        except (OSError, ValueError):
            outcome = None
        connection = self._release(visitor)
        if outcome is None:
            connection.close()
        else:
            self._admit(connection, outcome)

    def _release(self, visitor: _Visitor) -> socket.socket:
        del self._visitors[visitor.connection.fileno()]
        self._poller.unregister(visitor.connection)
        return visitor.connection


def read_exactly(size_bytes: int) -> Generator[int, bytes, bytes]:
    """For a dialogue."""
    received = bytearray()
    while len(received) < size_bytes:
        received += yield size_bytes - len(received)
    return bytes(received)
