"""The control plane's sockets: one to listen on, and one for each link."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Sequence
from typing import cast

import zmq

from pdfsm.wire.codec import MAX_MESSAGE_BYTES
from pdfsm.wire.messages import Address, format_addr

_LINGER_MS = 500
_DESCRIPTORS_TO_START = 8
# A peer with this many unread messages counts as disconnected, which bounds what a frozen one costs.
_MAX_UNREAD = 65536
MAX_RECEIVED_AT_ONCE = 256
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


def resolve(host: str) -> str:
    """The numeric address to bind. IPv4 wins, as it does for a peer that connects by name."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"host {host!r} cannot be resolved: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


class Channel:
    def __init__(self, ip: str, max_links: int) -> None:
        with contextlib.ExitStack() as spare:  # ZMQ aborts the process if it runs out while it starts.
            for _ in range(_DESCRIPTORS_TO_START):
                spare.callback(os.close, os.eventfd(0))
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, min(4 * max_links + 1024, self._context.get(zmq.SOCKET_LIMIT)))
        self._links: dict[int, zmq.Socket[bytes]] = {}
        self.listener = self._context.socket(zmq.PULL)
        self.listener.setsockopt(zmq.IPV6, ":" in ip)
        self.listener.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        self.listener.setsockopt(zmq.LINGER, 0)
        try:
            self.listener.bind(f"tcp://{format_addr((ip, 0))}")
        except zmq.ZMQError as error:
            self.close()
            raise OSError(
                error.errno,
                f"cannot listen on {ip}: {error.strerror}. Set host to an address of this machine",
            ) from None
        self.descriptor = cast(int, self.listener.get(zmq.FD))
        """Readable when messages may have arrived since `receive` last ran dry."""
        self.port = int(self.listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def receive(self) -> list[list[bytes]]:
        messages: list[list[bytes]] = []
        while len(messages) < MAX_RECEIVED_AT_ONCE and cast(int, self.listener.get(_EVENTS)) & _READABLE:
            parts = [self.listener.recv(_NOBLOCK, copy=False)]
            while parts[-1].more:
                parts.append(self.listener.recv(_NOBLOCK, copy=False))
            messages.append([part.bytes for part in parts])
        return messages

    def send(self, link: int, address: Address, parts: Sequence[bytes]) -> bool:
        """Never waits. False if the link's connection is gone."""
        try:
            connection = self._links.get(link) or self._connect(link, address)
            for part in parts[:-1]:
                connection.send(part, _MORE)
            connection.send(parts[-1], _NOBLOCK)
        except (zmq.ZMQError, ValueError):
            return False
        return True

    def hang_up(self, link: int) -> None:
        if link in self._links:
            self._links.pop(link).close()

    def close(self) -> None:
        for link in list(self._links):
            self.hang_up(link)
        self.listener.close()
        self._context.term()

    def _connect(self, link: int, address: Address) -> zmq.Socket[bytes]:
        connection = self._links[link] = self._context.socket(zmq.PUSH)
        connection.setsockopt(zmq.IPV6, ":" in address[0])
        connection.setsockopt(zmq.LINGER, _LINGER_MS)
        connection.setsockopt(zmq.SNDHWM, _MAX_UNREAD)
        # Reconnecting would hide that messages were lost. Without it, the next send fails.
        connection.setsockopt(zmq.RECONNECT_IVL, -1)
        connection.connect(f"tcp://{format_addr(address)}")
        return connection
