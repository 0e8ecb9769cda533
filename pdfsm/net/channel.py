"""The control plane's sockets: one to listen on, and one for each link."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Sequence

import zmq

from pdfsm import _ports
from pdfsm._config import is_address
from pdfsm.access.policy import Access
from pdfsm.net.inbox import Inbox
from pdfsm.wire.messages import Address, format_addr

_LINGER_MS = 500
_DESCRIPTORS_TO_START = 8
# A peer with this many unread messages counts as disconnected, which bounds what a frozen one costs.
_MAX_UNREAD = 65536
MAX_RECEIVED_AT_ONCE = 256
# A listener has only its opening to say.
_MAX_ANSWER_BYTES = 1024
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)


def resolve(host: str) -> str:
    """The numeric address to bind. IPv4 wins, as it does for a peer that connects by name."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"host {host!r} cannot be resolved: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def own_address(ip: str) -> str:
    """Where this machine reaches a socket that it has bound to `ip`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(ip, ip)


class _Lookup(threading.Thread):
    """A peer's name. ZMQ would resolve it on its one I/O thread, and keep every other link waiting."""

    def __init__(self, address: Address, wake: Callable[[], None]) -> None:
        super().__init__(name="pdfsm-resolve", daemon=True)
        self.address, self._wake = address, wake
        self.ip: str | None = None
        """Empty if the name is unknown."""
        self.waiting: list[Sequence[bytes]] = []

    def run(self) -> None:
        try:
            self.ip = resolve(self.address[0])
        except ValueError:
            self.ip = ""
        self._wake()


class Channel:
    def __init__(self, ip: str, max_links: int, port_range: _ports.PortRange | None, access: Access) -> None:
        self._lookups: dict[int, _Lookup] = {}
        self._links: dict[int, zmq.Socket[bytes]] = {}
        max_sockets = 4 * max_links + 1024
        with contextlib.ExitStack() as spare:  # ZMQ aborts the process if it runs out while it starts.
            for _ in range(_DESCRIPTORS_TO_START):
                spare.callback(os.close, os.eventfd(0))
        self._context = zmq.Context()
        try:
            self._context.set(zmq.MAX_SOCKETS, min(max_sockets, self._context.get(zmq.SOCKET_LIMIT)))
            self._context.socket(zmq.PUSH).close()  # The first socket starts it.
            self.inbox = Inbox(ip, port_range, access, max_sockets)
        except BaseException:
            self._context.term()
            raise
        self.port = self.inbox.port

    def receive(self) -> list[list[bytes]]:
        if self._lookups:
            self._connect_resolved()
        return self.inbox.receive(MAX_RECEIVED_AT_ONCE)

    def send(self, link: int, address: Address, parts: Sequence[bytes]) -> bool:
        """Never waits. False if the link's connection is gone."""
        try:
            if (connection := self._links.get(link)) is None:
                if not is_address(address[0]):
                    return self._send_once_resolved(link, address, parts)
                connection = self._connect(link, address)
            for part in parts[:-1]:
                connection.send(part, _MORE)
            connection.send(parts[-1], _NOBLOCK)
        except (zmq.ZMQError, ValueError, RuntimeError):
            return False
        return True

    def hang_up(self, link: int) -> None:
        self._lookups.pop(link, None)
        if link in self._links:
            self._links.pop(link).close()

    def close(self) -> None:
        for link in list(self._links):
            self.hang_up(link)
        self.inbox.close()
        self._context.term()

    def _send_once_resolved(self, link: int, address: Address, parts: Sequence[bytes]) -> bool:
        """A name that is unknown ends the link. The next link asks again."""
        if link not in self._lookups:
            self._lookups[link] = _Lookup(address, self.inbox.wake)
            self._lookups[link].start()
        lookup = self._lookups[link]
        lookup.waiting.append(parts)
        return lookup.ip != "" and len(lookup.waiting) < _MAX_UNREAD

    def _connect_resolved(self) -> None:
        for link, lookup in list(self._lookups.items()):
            if lookup.ip:
                del self._lookups[link]
                for parts in lookup.waiting:
                    self.send(link, (lookup.ip, lookup.address[1]), parts)

    def _connect(self, link: int, address: Address) -> zmq.Socket[bytes]:
        connection = self._links[link] = self._context.socket(zmq.PUSH)
        connection.setsockopt(zmq.IPV6, ":" in address[0])
        connection.setsockopt(zmq.LINGER, _LINGER_MS)
        connection.setsockopt(zmq.SNDHWM, _MAX_UNREAD)
        connection.setsockopt(zmq.MAXMSGSIZE, _MAX_ANSWER_BYTES)
        # The peer needs its GIL to answer. How long to wait for that is `peer_timeout_s`.
        connection.setsockopt(zmq.HANDSHAKE_IVL, 0)
        # Reconnecting would hide that messages were lost. Without it, the next send fails.
        connection.setsockopt(zmq.RECONNECT_IVL, -1)
        connection.connect(f"tcp://{format_addr(address)}")
        return connection
