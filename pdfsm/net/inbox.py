"""A rank's control port. Strangers stay at its door, so a turn reads only from peers."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import platform
import select
import socket
import struct
from collections import Counter, deque
from collections.abc import Callable

from pdfsm import _ports
from pdfsm.access.door import Dialogue, Door
from pdfsm.access.policy import Access
from pdfsm.net import zmtp
from pdfsm.wire import codec
from pdfsm.wire.messages import Envelope

_CHUNK_BYTES, _CHUNKS_AT_ONCE, _MAX_EVENTS, _MAX_UNCOUNTED = 256 << 10, 16, 256, 4096
# These calls keep the GIL. Regaining it from a busy host would take 5 ms for each.
_libc = ctypes.PyDLL(None, use_errno=True)
_EVENT = struct.Struct("=4xi4x" if platform.machine() == "x86_64" else "=8xi4x")  # Of epoll: the descriptor.
_CHUNK_SIZE = ctypes.c_size_t(_CHUNK_BYTES)
_Arrival = tuple[zmtp.Reader, list[list[bytes]]]


class Inbox:
    def __init__(
        self, ip: str, port_range: _ports.PortRange | None, access: Access, max_connections: int
    ) -> None:
        self.wake: Callable[[], None] = lambda: None
        """Has `receive` called soon."""
        self._dropped: Counter[str] = Counter()
        self._door: Door[_Arrival] | None = None
        self._access, self._max_connections = access, max_connections
        self._connections: dict[int, tuple[socket.socket, zmtp.Reader]] = {}
        self._arrivals: deque[tuple[socket.socket, _Arrival]] = deque()
        self._refusals: deque[str] = deque(maxlen=_MAX_UNCOUNTED)
        self._unread: list[list[bytes]] = []
        self._chunk = ctypes.create_string_buffer(_CHUNK_BYTES)
        self._events = ctypes.create_string_buffer(_EVENT.size * _MAX_EVENTS)
        self._epoll = select.epoll()
        try:
            self._listener = _ports.listen_within(ip, port_range)
        except BaseException:
            self._epoll.close()
            raise
        self.port: int = self._listener.getsockname()[1]
        self.descriptor = self._epoll.fileno()
        """The descriptor is readable while bytes wait."""

    def open(self, is_current: Callable[[Envelope], bool], dropped: Counter[str]) -> None:
        """Until now, connections have waited in the kernel.

        The door's thread asks `is_current` whether a message was written to this start of this rank.
        `receive` adds to `dropped` what was refused there.
        """
        self._dropped, meet = dropped, functools.partial(self._meet, is_current)
        self._door = Door("control", self._listener, meet, self._admit)

    def receive(self, limit: int) -> list[list[bytes]]:
        while self._refusals:
            self._dropped[self._refusals.popleft()] += 1
        while self._arrivals:
            self._take(*self._arrivals.popleft())
        for _ in range(_CHUNKS_AT_ONCE):
            if len(self._unread) >= limit or not self._read_ready():
                break
        messages, self._unread = self._unread[:limit], self._unread[limit:]
        return messages

    def close(self) -> None:
        (self._door or self._listener).close()
        for connection, _ in (*self._arrivals, *self._connections.values()):
            connection.close()
        self._arrivals.clear()
        self._connections.clear()
        self._epoll.close()
        self.descriptor = -1

    def _meet(self, is_current: Callable[[Envelope], bool], connection: socket.socket) -> Dialogue[_Arrival]:
        """With a secret, a connection proves itself by a signed message that cannot be an old one."""
        reader, secret = zmtp.Reader(), self._access.secret
        if secret is None and not self._access.trusts(connection):
            self._refuse("unauthenticated")
            return None
        connection.send(zmtp.OPENING)
        if secret is None:
            return reader, []
        while True:
            messages = reader.feed((yield _CHUNK_BYTES))
            for parts in messages:
                try:
                    envelope = codec.decode(parts, secret)
                except codec.Malformed as error:
                    self._refuse(error.kind)
                    return None
                if envelope is not None and is_current(envelope):
                    return reader, [parts, *messages]
                self._refuse("stale")

    def _refuse(self, kind: str) -> None:
        self._refusals.append(kind)
        self.wake()

    def _admit(self, connection: socket.socket, arrival: _Arrival) -> None:
        if len(self._connections) + len(self._arrivals) >= self._max_connections:
            connection.close()
            return
        with contextlib.suppress(OSError):  # A machine that vanishes closes nothing.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._arrivals.append((connection, arrival))
        self.wake()

    def _take(self, connection: socket.socket, arrival: _Arrival) -> None:
        reader, messages = arrival
        self._unread += messages
        try:
            self._epoll.register(connection, select.EPOLLIN)
        except OSError:
            connection.close()
        else:
            self._connections[connection.fileno()] = connection, reader

    def _read_ready(self) -> bool:
        """One chunk from each connection that has bytes. Returns whether more may be waiting."""
        count = _libc.epoll_wait(self.descriptor, self._events, _MAX_EVENTS, 0)
        has_more = count == _MAX_EVENTS
        for index in range(count):
            (descriptor,) = _EVENT.unpack_from(self._events, index * _EVENT.size)
            has_more |= self._read(descriptor) == _CHUNK_BYTES
        return bool(has_more)

    def _read(self, descriptor: int) -> int:
        size_bytes: int = _libc.recv(descriptor, self._chunk, _CHUNK_SIZE, 0)
        if size_bytes < 0 and ctypes.get_errno() in (errno.EAGAIN, errno.EINTR):
            return 0
        connection, reader = self._connections[descriptor]
        with contextlib.suppress(ValueError):
            if size_bytes > 0:
                self._unread.extend(reader.feed(memoryview(self._chunk)[:size_bytes]))
                return size_bytes
        del self._connections[descriptor]
        self._epoll.unregister(descriptor)  # Closing does not, while a forked child has it too.
        connection.close()
        return 0
