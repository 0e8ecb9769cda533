"""A rank's one port. It passes on the connections that prove a key."""

from __future__ import annotations

import functools
import socket
from collections.abc import Callable
from typing import TypeAlias

from pdfsm import _ports
from pdfsm.access.door import Dialogue, Door, read_exactly
from pdfsm.access.policy import Access
from pdfsm.transports.tcp import calls
from pdfsm.transports.tcp.handshake import MESSAGE_BYTES, NAME_BYTES, Key

Admit: TypeAlias = Callable[[bytes, socket.socket], None]
"""Takes over a connection, given the name that its peer's streams share."""


class Listener:
    def __init__(self, ip: str, port_range: _ports.PortRange | None, access: Access) -> None:
        self.keys: dict[Key, Admit] = {}
        self._access = access
        listening = _ports.listen_within(ip, port_range)
        door = Door("tcp-door", listening, self._meet, lambda stream, admit: admit(stream))
        self.port, self.close = door.port, door.close

    def _meet(self, stream: socket.socket) -> Dialogue[Callable[[socket.socket], None]]:
        if self._access.secret is None and not self._access.trusts(stream):
            return None
        greeting = yield from read_exactly(MESSAGE_BYTES)
        for key, admit in self.keys.copy().items():
            if key.made(greeting, "greeting"):
                calls.send_now(stream, challenge := key.message("challenge", greeting))
                response = yield from read_exactly(MESSAGE_BYTES)
                if key.made(response, "response", challenge):
                    return functools.partial(admit, response[:NAME_BYTES])
        return None
