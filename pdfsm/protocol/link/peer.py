"""The link to one rank of the other side: `specs/peer.toml`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from pdfsm._events import FailureReason
from pdfsm.fsm.record import Record, action
from pdfsm.protocol.link import handshake
from pdfsm.protocol.link.commands import HangUp, Post
from pdfsm.protocol.link.connection import Connections
from pdfsm.protocol.link.context import Context
from pdfsm.wire.messages import (
    MAX_BATCH,
    Address,
    Bye,
    Envelope,
    Failure,
    Hello,
    Message,
    PeerInfo,
    Ping,
    Welcome,
    format_addr,
)

_FULL_ENVELOPE_BYTES = 1 << 20


class PeerOwner(Protocol):
    def has_mail(self, link: int) -> None: ...

    def why_no_room(self, link: int) -> str: ...

    def connected(self, link: int) -> None: ...

    def silent(self, link: int) -> None: ...

    def lost(self, link: int, failure: Failure) -> None: ...


class Peer(Record):
    """Delivers each message once and in order, or ends. A lost message therefore never goes unnoticed."""

    __slots__ = (
        "address", "connections", "ctx", "epoch", "info", "link", "nonce", "outbox", "outbox_bytes", "owner",
        "received", "sent", "terms",
    )  # fmt: skip

    SPEC = "peer"
    SIGNALS = frozenset({"dial", "hello", "welcome", "heard", "gap", "bye", "disconnected", "closing"})
    SETS = frozenset({"open"})

    def __init__(self, ctx: Context, owner: PeerOwner, link: int, epoch: int, address: Address) -> None:
        super().__init__()
        self.ctx, self.owner, self.link, self.epoch, self.address = ctx, owner, link, epoch, address
        self.nonce = self.sent = self.received = self.outbox_bytes = 0
        self.info: PeerInfo | None = None
        self.terms, self.connections = handshake.Terms(), Connections(ctx)
        self.outbox: list[Message] = []

    @property
    def is_open(self) -> bool:
        return "open" in self.sets

    @property
    def name(self) -> str:
        if self.info is None:
            return f"the sender at {format_addr(self.address)}"
        return handshake.name(self.info, not self.ctx.is_sender)

    @property
    def path(self) -> str:
        """The one in use, if there is one yet."""
        return self.terms.paths[0].path if self.terms.paths else ""

    def take(self, envelope: Envelope) -> Sequence[Message]:
        """Its messages, if it is the next one."""
        first, signal = envelope.messages[0], self.ctx.signal
        if self.info is None and isinstance(first, Welcome) and envelope.sequence == 0:
            self.nonce, self.received = envelope.nonce, 1
            signal(self, "welcome", first.info)
        elif self.info is None and envelope.sequence > 0:
            signal(self, "gap")  # The welcome is missing.
        elif self.info is None or envelope.nonce != self.nonce or envelope.sequence < self.received:
            self.ctx.dropped["stale"] += 1
        elif envelope.sequence > self.received:
            signal(self, "gap")
        else:
            self.received += 1
            signal(self, "heard")
            return envelope.messages
        return ()

    def send(self, message: Message, bulk_bytes: int = 0) -> None:
        """Messages are batched until the manager flushes, and held back until the other side has answered."""
        if "open" in self.sets:
            if not self.outbox:
                self.owner.has_mail(self.link)
            self.outbox.append(message)
            self.outbox_bytes += bulk_bytes
            if self.outbox_bytes > _FULL_ENVELOPE_BYTES:
                self.flush()

    def flush(self) -> None:
        if self.info is not None:
            outbox, self.outbox, self.outbox_bytes = self.outbox, [], 0
            for start in range(0, len(outbox), MAX_BATCH):
                self._post(outbox[start : start + MAX_BATCH])

    def _post(self, messages: Sequence[Message]) -> None:
        envelope = Envelope(self.link, self.nonce, self.ctx.is_sender, self.sent, tuple(messages))
        self.ctx.command(Post(self.link, self.address, envelope))
        self.sent += 1

    @action
    def send_hello(self) -> None:
        if self.sent or not self._close_unless_it_fits():
            self.sent = 0
            self._post([Hello(self.ctx.info, self.epoch)])

    @action
    def send_welcome(self) -> None:
        self._post([Welcome(self.ctx.info)])

    @action
    def compare_infos(self, info: PeerInfo) -> None:
        self.info, ours = info, self.ctx.info
        self.terms = handshake.conclude(ours, info) if self.ctx.is_sender else handshake.conclude(info, ours)
        self.owner.has_mail(self.link)
        if not self._close_unless_it_fits():
            self.owner.connected(self.link)

    @action
    def send_ping(self) -> None:
        self.send(Ping())

    @action
    def report_silence(self) -> None:
        self.owner.silent(self.link)

    @action
    def leave(self, failure: Failure) -> None:
        self.outbox.append(Bye(failure))
        self.flush()
        self.hang_up(failure)

    @action
    def hang_up(self, failure: Failure) -> None:
        self.outbox.clear()
        self.connections.give_up("the link has ended")
        self.ctx.command(HangUp(self.link))
        self.owner.lost(self.link, failure)

    @action
    def leave_over_silence(self) -> None:
        limit = f"peer_timeout_s={self.ctx.config.peer_timeout_s:g}"
        self._leave_over(f"{self.name} was silent for {limit}: it died or froze, or the network is cut")

    @action
    def leave_over_gap(self) -> None:
        self._leave_over(f"a message from {self.name} was lost with its connection")

    @action
    def leave_over_disconnect(self) -> None:
        self._leave_over(f"the connection to {self.name} broke: it died, restarted or stopped reading")

    def _close_unless_it_fits(self) -> bool:
        """Returns whether it closes."""
        if problem := self.owner.why_no_room(self.link):
            failure = self.ctx.failure(FailureReason.LIMIT_EXCEEDED, f"{self.name} is refused: {problem}")
            self.ctx.signal(self, "closing", failure)
        return bool(problem)

    def _leave_over(self, problem: str) -> None:
        self.leave(self.ctx.failure(FailureReason.PEER_LOST, f"{problem}. Retry the request."))
