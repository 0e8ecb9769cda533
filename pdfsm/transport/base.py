"""What a transport is: somewhere to land bytes, and a way to write there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeAlias

from pdfsm.protocol.commands import Write
from pdfsm.transport.memory import Block
from pdfsm.wire.messages import Register

Progress: TypeAlias = Callable[[], bool]
"""Whether a write has landed. Raises `TransportError` if it failed, which does not mean that it stopped."""


class Landing(Protocol):
    register: Register
    ring: Block | None

    def destroy(self) -> None:
        """Once this returns, no write changes anything that we will read."""


class Writer(Protocol):
    """Writes to one landing, from one thread."""

    def start(self, write: Write) -> Progress | None:
        """`None` if there is no room to stage it yet. Sets `write.clean` to False before any byte leaves."""

    def close(self) -> None: ...


class Transport(Protocol):
    def open_landing(self, direct: bool) -> Landing: ...

    def open_writer(self, landing: Register) -> Writer: ...
