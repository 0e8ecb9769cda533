"""The link to one rank of the other side: `specs/peer.toml`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pdfsm._events import FailureReason
from pdfsm.fsm.record import Record, action
from pdfsm.protocol import handshake
from pdfsm.protocol.commands import HangUp, Post
from pdfsm.wire.messages import (
    MAX_BATCH,
    Address,
    Bye,
    Card,
    Envelope,
    Failure,
    Hello,
    Message,
    Ping,
    Register,
    Welcome,
    spell,
)

if TYPE_CHECKING:
    from pdfsm.protocol.node import Node


class Peer(Record):
    """Delivers each message once and in order, or ends. A lost message therefore never goes unnoticed."""

    __slots__ = (
        "address", "card", "group", "landing", "legs", "link", "node", "nonce", "outbox",
        "received", "sent", "terms",
    )  # fmt: skip

    SPEC = "peer"
    SIGNALS = frozenset(
        {"dial", "hello", "welcome", "heard", "register_frame", "gap", "bye", "disconnected", "closing"}
    )

    def __init__(self, node: Node, link: int, group: int, address: Address) -> None:
        super().__init__()
        self.node, self.link, self.group, self.address = node, link, group, address
        self.nonce = self.sent = self.received = 0
        self.card: Card | None = None
        self.terms = handshake.Terms([], [])
        self.landing: Register | None = None
        """The receiver's memory, as last registered over this link."""
        self.legs: dict[int, Any] = {}
        self.outbox: list[Message] = []

    @property
    def name(self) -> str:
        if self.card is None:
            return f"the sender at {spell(self.address)}"
        return handshake.name(self.card, not self.node.IS_SENDER)

    def send(self, message: Message, frame: Sequence[bytes] = (), bulky: bool = False) -> None:
        """Messages are batched until the node flushes, and held back until the other side has answered."""
        self.outbox.append(message)
        if frame or bulky:
            self.flush(frame)
        else:
            self.node.unflushed[self] = None

    def flush(self, frame: Sequence[bytes] = ()) -> None:
        """A frame belongs to the last message."""
        while self.outbox and self.card is not None and self.link in self.node.peers:
            batch, self.outbox = self.outbox[:MAX_BATCH], self.outbox[MAX_BATCH:]
            self._post(batch, () if self.outbox else frame)

    def _post(self, messages: Sequence[Message], frame: Sequence[bytes] = ()) -> None:
        envelope = Envelope(self.link, self.nonce, self.node.IS_SENDER, self.sent, tuple(messages))
        self.node.commands.append(Post(self.link, self.address, envelope, frame))
        self.sent += 1

    @action
    def send_hello(self) -> None:
        self.sent = 0
        self._post([Hello(self.node.card, self.group)])

    @action
    def send_welcome(self) -> None:
        self._post([Welcome(self.node.card)])

    @action
    def compare_cards(self, card: Card) -> None:
        self.card = card
        cards = (self.node.card, card) if self.node.IS_SENDER else (card, self.node.card)
        self.terms = handshake.conclude(*cards)
        self.node.unflushed[self] = None
        self.node.met(self)

    @action
    def note_ring(self, register: Register) -> None:
        self.landing = register

    @action
    def send_ping(self) -> None:
        self.send(Ping())

    @action
    def leave(self, failure: Failure) -> None:
        self.send(Bye(failure))
        self.flush()
        self.hang_up(failure)

    @action
    def hang_up(self, failure: Failure) -> None:
        del self.node.peers[self.link]
        self.outbox.clear()
        self.node.commands.append(HangUp(self.link))
        self.node.lost(self, failure)

    @action
    def leave_over_silence(self) -> None:
        limit = f"peer_timeout_s={self.node.config.peer_timeout_s:g}"
        self._leave_over(f"{self.name} was silent for {limit}: it died or froze, or the network is cut")

    @action
    def leave_over_gap(self) -> None:
        self._leave_over(f"a message from {self.name} was lost with its connection")

    @action
    def leave_over_disconnect(self) -> None:
        self._leave_over(f"the connection to {self.name} broke: it died, restarted or stopped reading")

    def _leave_over(self, problem: str) -> None:
        self.leave(self.node.failure(FailureReason.PEER_LOST, f"{problem}. Retry the request."))
