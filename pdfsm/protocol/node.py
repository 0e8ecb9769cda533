"""One rank's side of the protocol. It is not thread-safe, and does no I/O: see `commands`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import ClassVar

from pdfsm._config import Config, timeouts
from pdfsm._events import MAX_ROOM, FailureReason
from pdfsm.fsm.driver import Driver, Observer
from pdfsm.fsm.machine import Machine
from pdfsm.fsm.record import Record
from pdfsm.protocol import handshake
from pdfsm.protocol.commands import Command
from pdfsm.protocol.peer import Peer
from pdfsm.protocol.request import Request
from pdfsm.wire.messages import Bye, Card, Envelope, Failure, Message, Ping, Pong, Welcome, printable


class Node:
    IS_SENDER: ClassVar[bool]
    SIDE: ClassVar[str]

    def __init__(
        self,
        card: Card,
        config: Config,
        machines: Mapping[str, Machine],
        seed: int,
        observer: Observer | None = None,
    ) -> None:
        """`seed` must be random, and differ between ranks: link numbers and nonces count up from it."""
        self.card, self.config = card, config
        self.driver = Driver(machines, timeouts(config), card.rank, card.ranks, observer)
        self.commands: list[Command] = []
        self.peers: dict[int, Peer] = {}
        self.unflushed: dict[Peer, None] = {}
        self.collisions: dict[Hashable, Request] = {}
        self.refusal: Failure | None = None
        """Once set, every new request fails with it."""
        self.closed = False
        self.moved_bytes = 0
        self.dropped: Counter[str] = Counter()
        self._seed = seed

    def signal(self, record: Record, signal: str, fact: object = None) -> None:
        self.driver.signal(record, signal, fact)

    def register(self, request: Request) -> None:
        self.driver.start(request, "registered")
        if self.refusal is not None:
            self.signal(request, "broken", self.refusal)

    def deliver(self, envelope: Envelope | None, frame: Sequence[bytes] = ()) -> None:
        if envelope is None or envelope.from_sender == self.IS_SENDER:
            self.dropped["foreign"] += 1
            return
        peer, first = self.peers.get(envelope.link), envelope.messages[0]
        if peer is None:
            self.stranger(envelope)
        elif peer.card is None and isinstance(first, Welcome) and envelope.sequence == 0:
            peer.nonce, peer.received = envelope.nonce, 1
            self.signal(peer, "welcome", first.card)
        elif peer.card is None and envelope.sequence > 0:
            self.signal(peer, "gap")  # The welcome is missing.
        elif peer.card is None or envelope.nonce != peer.nonce or envelope.sequence < peer.received:
            self.dropped["stale"] += 1
        elif envelope.sequence > peer.received:
            self.signal(peer, "gap")
        else:
            peer.received += 1
            self.signal(peer, "heard")
            for message in envelope.messages:
                if peer.link in self.peers:
                    self._hear(peer, message, frame if message is envelope.messages[-1] else ())

    def disconnected(self, link: int) -> None:
        if link in self.peers:
            self.signal(self.peers[link], "disconnected")

    def has_work(self) -> bool:
        return bool(self.commands or self.unflushed)

    def flush(self) -> list[Command]:
        peers, self.unflushed = self.unflushed, {}
        for peer in peers:
            peer.flush()
        commands, self.commands = self.commands, []
        return commands

    def refuse(self, reason: FailureReason, problem: str) -> None:
        self.refusal = self.refusal or self.failure(reason, problem)

    def fail_all(self, reason: FailureReason, problem: str) -> None:
        """Fails every request, now and in future."""
        self.refusal = self.failure(reason, problem)
        for request in list(self.driver.voters.values()):
            self.signal(request, "broken", self.refusal)

    def leave_group(self, problem: str) -> None:
        self.fail_all(FailureReason.GROUP_FAILED, problem)
        self.driver.leave_group()

    def close(self) -> None:
        """The requests' final events follow, once the commands are done and their votes counted."""
        self.closed = True
        self.fail_all(FailureReason.CLOSED, "the endpoint was closed")
        self.driver.leave_group()
        for record in self.others():
            self.signal(record, "closing", self.refusal)

    def failure(self, reason: FailureReason, problem: str) -> Failure:
        return Failure(
            reason, printable(f"{handshake.name(self.card, self.IS_SENDER)}: {problem}"), self.IS_SENDER
        )

    def draw(self) -> int:
        self._seed = self._seed % MAX_ROOM + 1
        return self._seed

    def _hear(self, peer: Peer, message: Message, frame: Sequence[bytes]) -> None:
        if isinstance(message, Ping):
            peer.send(Pong())
        elif isinstance(message, Bye):
            self.signal(peer, "bye", message.failure)
        elif not isinstance(message, Pong):
            self.hear(peer, message, frame)

    # What a side adds.

    def others(self) -> list[Record]:
        """The live records that are not requests."""
        return list(self.peers.values())

    def stranger(self, envelope: Envelope) -> None:
        self.dropped["stale"] += 1

    def met(self, peer: Peer) -> None:
        """The cards have been compared."""

    def hear(self, peer: Peer, message: Message, frame: Sequence[bytes]) -> None:
        raise NotImplementedError

    def lost(self, peer: Peer, failure: Failure) -> None:
        raise NotImplementedError
