"""One rank's side of the protocol. It is not thread-safe, and does no I/O: see `commands`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import ClassVar, Generic, TypeVar

from pdfsm._config import Config, timeouts
from pdfsm._events import FailureReason
from pdfsm.fsm.driver import Driver, Observer
from pdfsm.fsm.machine import Machine
from pdfsm.fsm.record import Record
from pdfsm.protocol.link.commands import Command
from pdfsm.protocol.link.context import Context
from pdfsm.protocol.link.peer import Peer
from pdfsm.protocol.link.request import Request
from pdfsm.wire.messages import Bye, Envelope, Failure, Hello, Message, PeerInfo, Ping, Pong

MISPLACED = "foreign"
"""The label of a message that is not for this side."""
_PeerT = TypeVar("_PeerT", bound=Peer, covariant=True)


class Manager(Generic[_PeerT]):
    IS_SENDER: ClassVar[bool]

    def __init__(
        self,
        info: PeerInfo,
        config: Config,
        machines: Mapping[str, Machine],
        seed: int,
        observer: Observer | None = None,
    ) -> None:
        """`seed` must be random, and differ between ranks: link numbers and nonces count up from it."""
        self.driver = Driver(machines, timeouts(config), info.rank, info.ranks, observer)
        self.ctx = Context(info, config, self.IS_SENDER, self.driver, seed)
        self.peers: dict[int, _PeerT] = {}
        self.collisions: dict[Hashable, Request] = {}
        self.refusal: Failure | None = None
        """Once set, every new request fails with it."""
        self.heard = 0
        """Messages so far, heartbeats aside."""
        self.shortage: Callable[[Iterable[str], str], str] = lambda _others, _path: ""
        """Why this process has no room for a peer on that path, beside peers on the others."""
        self._unflushed: dict[int, None] = {}
        self._set_up()

    def register(self, request: Request) -> None:
        self.ctx.start(request, "registered")
        if self.refusal is not None:
            self.ctx.signal(request, "broken", self.refusal)

    def is_current(self, envelope: Envelope) -> bool:
        """Whether it was written to this start of this rank. Any thread may ask."""
        first, epoch = envelope.messages[0], self.ctx.info.epoch
        is_greeted = isinstance(first, Hello) and first.to_epoch == epoch
        return is_greeted or envelope.link == epoch or envelope.link in self.peers

    def deliver(self, envelope: Envelope) -> None:
        if envelope.from_sender == self.IS_SENDER:
            self.ctx.dropped[MISPLACED] += 1
        elif (peer := self.peers.get(envelope.link)) is None:
            self._meet(envelope)
        else:
            for message in peer.take(envelope):
                if not isinstance(message, (Ping, Pong, Bye)):
                    if "open" in peer.sets:
                        self.heard += 1
                        self._hear(peer.link, message)
                elif isinstance(message, Ping):
                    peer.send(Pong())
                elif isinstance(message, Bye):
                    self.ctx.signal(peer, "bye", message.failure)

    def disconnected(self, link: int) -> None:
        if link in self.peers:
            self.ctx.signal(self.peers[link], "disconnected")

    def flush(self) -> list[Command]:
        self.driver.settle()
        if self._unflushed:
            links, self._unflushed = self._unflushed, {}
            for link in links:
                if link in self.peers:
                    self.peers[link].flush()
        commands, self.ctx.commands = self.ctx.commands, []
        return commands

    def refuse(self, reason: FailureReason, problem: str) -> None:
        self.refusal = self.refusal or self.ctx.failure(reason, problem)

    def fail_all(self, reason: FailureReason, problem: str) -> None:
        """Fails every request, now and in future."""
        self.refusal = self.ctx.failure(reason, problem)
        for request in list(self.driver.voters.values()):
            self.ctx.signal(request, "broken", self.refusal)

    def leave_group(self, problem: str) -> None:
        self.fail_all(FailureReason.GROUP_FAILED, problem)
        self.driver.leave_group()

    def close(self) -> None:
        """The requests' final events follow, once the commands are done and their votes counted."""
        self.ctx.closed = True
        self.fail_all(FailureReason.CLOSED, "the endpoint was closed")
        self.driver.leave_group()
        for record in self._to_close():
            self.ctx.signal(record, "closing", self.refusal)

    def why_no_room(self, link: int) -> str:
        paths = {each.link: each.path for each in self.peers.values()}
        path = paths.pop(link)
        return self.shortage(paths.values(), path)

    def has_mail(self, link: int) -> None:
        self._unflushed[link] = None

    # What a side adds.

    @property
    def error(self) -> str:
        """What makes this rank unhealthy, or nothing."""
        return ""

    def give_up(self) -> None:
        """After `close`: ends the requests whose commands have not ended in time."""

    def connected(self, link: int) -> None:
        """The terms have been concluded."""

    def silent(self, link: int) -> None:
        """Nothing has come for a ping's interval."""

    def lost(self, link: int, failure: Failure) -> None:
        raise NotImplementedError

    def _set_up(self) -> None:
        raise NotImplementedError

    def _to_close(self) -> list[Record]:
        raise NotImplementedError

    def _meet(self, envelope: Envelope) -> None:
        self.ctx.dropped["stale"] += 1

    def _hear(self, link: int, message: Message) -> None:
        raise NotImplementedError
