"""What the executor needs of the outside, beside the transports. The checker and the simulator fake it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from pdfsm.protocol.link.commands import Post
from pdfsm.transports.base import TransportError
from pdfsm.wire.messages import Address, Envelope
from pdfsm.wire.routes import NoRoute, RouteTable

_log = logging.getLogger("pdfsm")
_T = TypeVar("_T")
_R = TypeVar("_R")


class Task(Generic[_T, _R]):
    """A call that may block. Once it is `done`, the executor passes it to `then`."""

    def __init__(
        self, name: str, function: Callable[[_T], _R], about: _T, then: Callable[[Task[_T, _R]], None]
    ) -> None:
        self.name, self.function, self.about, self.then = name, function, about, then
        self.result: _R | None = None
        self.error: str | None = None
        self.done = False

    def run(self) -> None:
        try:
            self.result = self.function(self.about)
        except Exception as error:
            self.error = explain(error)
        self.done = True

    def finish(self) -> None:
        self.then(self)


class Runnable(Protocol):
    name: str
    done: bool

    def run(self) -> None: ...

    def finish(self) -> None: ...


class Helpers(Protocol):
    def submit(self, task: Runnable) -> None:
        """Runs it on another thread, not behind one that is stuck, and then wakes the endpoint."""


class Network(Protocol):
    def receive(self, deliver: Callable[[Envelope], None]) -> bool:
        """Never waits. Returns whether more may have arrived."""

    def catch_up(self) -> bool:
        """The records have moved. Returns whether that gave the network something to do."""

    def post(self, post: Post) -> bool:
        """Never waits. False if the link's socket is gone."""

    def hang_up(self, link: int) -> None: ...

    def look_up(self, server: Address) -> RouteTable | NoRoute:
        """May block."""


def explain(error: Exception) -> str:
    """The cause, for the requests that it fails. One that nobody foresaw is logged too."""
    if isinstance(error, TransportError | OSError | ValueError):
        return str(error)
    _log.error("a transport failed unexpectedly", exc_info=error)
    return repr(error)
