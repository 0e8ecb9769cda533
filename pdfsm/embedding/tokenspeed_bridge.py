"""Speaks for TokenSpeed peers, which know only their frames, so that the lifecycles need not know of them.

Each bridge plays the missing half of a pdfsm link. What it cannot make up for is listed under
"Embedding peers" in `docs/tokenspeed.md`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import msgspec

from pdfsm._events import MAX_ROOM, FailureReason
from pdfsm.embedding.requests import EmbeddingOutgoing
from pdfsm.embedding.rows import ANY_WIDTH
from pdfsm.protocol.commands import Command, HangUp, Post
from pdfsm.protocol.intake import PIECES_PER_RING
from pdfsm.protocol.node import Node
from pdfsm.protocol.peer import Peer
from pdfsm.protocol.receiver import ReceiverNode
from pdfsm.protocol.sender import SenderNode
from pdfsm.wire import messages as wire
from pdfsm.wire.embedding_frames import (
    REGISTER_ROOM_SENTINEL,
    STATUS_FAILED,
    STATUS_SUCCESS,
    EmbeddingArgsRegisterInfo,
    EmbeddingTransferInfo,
    Status,
)
from pdfsm.wire.messages import Address, Card, Envelope, Message, Path
from pdfsm.wire.routes import SenderGroup

_PATHS = {path: "" if path is Path.STAGED else "TokenSpeed knows only Mooncake" for path in Path}
_ALL_MEMORY = (1 << 62) - 1
_NO_TICKET = -1


@attrs.define(eq=False)
class _Link:
    number: int
    address: Address
    session: str = ""
    rank: int = 0
    sent: int = 0
    claims: dict[int, Any] = attrs.Factory(dict)
    register_frame: Sequence[bytes] = ()


class _Bridge(Node):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._links: dict[int, _Link] = {}

    def deliver(self, envelope: Envelope | None, frame: Sequence[bytes] = ()) -> None:
        if envelope is not None:
            super().deliver(envelope, frame)
            return
        try:
            self._read(frame)
        except (ValueError, msgspec.MsgspecError):
            self.dropped["malformed"] += 1

    def flush(self) -> list[Command]:
        result: list[Command] = []
        while commands := super().flush():
            for command in commands:
                if isinstance(command, Post) and command.envelope and command.link in self._links:
                    for message in command.envelope.messages:
                        self._answer(self._links[command.link], message, command.frame, result)
                    continue
                result.append(command)
                if isinstance(command, HangUp) and command.link in self._links:
                    self._forget(self._links.pop(command.link))
        return result

    def _say(self, link: _Link, message: Message, frame: Sequence[bytes] = ()) -> None:
        peer = self.peers.get(link.number)
        if peer is not None or not link.sent:
            link.sent += 1
            nonce = peer.nonce if peer else 0
            super().deliver(
                Envelope(link.number, nonce, not self.IS_SENDER, link.sent - 1, (message,)), frame
            )

    def _read(self, frame: Sequence[bytes]) -> None:
        raise NotImplementedError

    def _answer(self, link: _Link, message: Message, frame: Sequence[bytes], out: list[Command]) -> None:
        raise NotImplementedError

    def _forget(self, link: _Link) -> None:
        raise NotImplementedError


@attrs.define(eq=False)
class _PreAlloc:
    frame: EmbeddingTransferInfo
    expiry: float
    unanswered: set[int] = attrs.Factory(set)
    failed: bool = False


class EncoderNode(_Bridge, SenderNode):
    """To the node, a TokenSpeed pre-alloc is a claim, and later the pulls for its rows."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sessions: dict[tuple[Address, str], _Link] = {}
        self._tickets: dict[int, int] = {}

    def _read(self, frame: Sequence[bytes]) -> None:
        if frame[0] == REGISTER_ROOM_SENTINEL.encode():
            EmbeddingArgsRegisterInfo.from_zmq(frame)  # It names no bounds, so there is nothing to keep.
            return
        info = EmbeddingTransferInfo.from_zmq(frame)
        info.span = info.span or info.n_tokens
        shard = wire.Shard(
            info.row_start, info.n_tokens, info.span, info.hidden, info.dtype, ANY_WIDTH * info.has_deepstack
        )
        claim = _validated(wire.Claim(self.draw(), info.room, info.required_dst_info_num, None, shard))
        link = self._link(info)
        if link is None or any(each.frame == info for each in link.claims.values()):
            self.dropped["stale"] += 1
            return
        link.claims[claim.ticket] = _PreAlloc(info, self.driver.now + self.config.claim_timeout_s)
        self._say(link, claim)
        self._say(link, wire.Ready(claim.ticket))
        self._expire(link)  # A busy link is never pinged.

    def _link(self, info: EmbeddingTransferInfo) -> _Link | None:
        key = (info.endpoint, info.dst_port), info.mooncake_session_id
        if key not in self._sessions and not self.closed:
            link = _Link(self.draw(), *key)
            card = _validated(Card(0, link.number, 1, link.address, "", _PATHS, MAX_ROOM, foreign=True))
            self._sessions[key] = self._links[link.number] = link
            self._say(link, wire.Hello(card, self.card.group))
            self._say(link, wire.Register(Path.STAGED, link.session, 0, _ALL_MEMORY))
        return self._sessions.get(key)

    def _answer(self, link: _Link, message: Message, frame: Sequence[bytes], out: list[Command]) -> None:
        if isinstance(message, wire.Ping) and link.claims:
            self._expire(link)
            self._say(link, wire.Pong())
        elif isinstance(message, wire.Bye):
            for ticket, claim in list(link.claims.items()):
                claim.failed, claim.unanswered = True, set()
                self._conclude(link, ticket, out)
        elif isinstance(message, wire.Offer) and message.sealed and message.ticket in link.claims:
            self._pull(link, message.ticket)
            self._conclude(link, message.ticket, out)
        elif isinstance(message, wire.Cancel) and message.ticket in link.claims:
            link.claims[message.ticket].failed = True
            self._conclude(link, message.ticket, out)
        elif isinstance(message, wire.Landed | wire.Dropped):
            ticket = self._tickets.pop(message.number, _NO_TICKET)
            if ticket in link.claims:
                link.claims[ticket].unanswered.discard(message.number)
                if isinstance(message, wire.Dropped):
                    self._withdraw(
                        link, ticket, FailureReason.TRANSPORT_ERROR, f"a write failed: {message.why}"
                    )
                self._conclude(link, ticket, out)

    def _pull(self, link: _Link, ticket: int) -> None:
        whole = link.claims[ticket].frame
        request = self.rooms[whole.room].request if whole.room in self.rooms else None
        if not isinstance(request, EmbeddingOutgoing) or request.shape is None:
            link.claims[ticket].failed = True
            return
        row_bytes = [part.unit_bytes for part in request.shape.parts]
        step = max(1, self.config.staging_bytes // PIECES_PER_RING // sum(row_bytes))
        for done in range(0, whole.n_tokens, step):
            piece = attrs.evolve(
                whole,
                row_start=whole.row_start + done,
                n_tokens=min(step, whole.n_tokens - done),
                dst_embedding_ptr=min(whole.dst_embedding_ptr + done * row_bytes[0], _ALL_MEMORY),
                dst_deepstack_ptr=min(whole.dst_deepstack_ptr + done * row_bytes[-1], _ALL_MEMORY),
            )
            number = self.draw()
            self._tickets[number] = ticket
            link.claims[ticket].unanswered.add(number)
            self._say(link, wire.Pull(ticket, number, Path.STAGED), piece.to_zmq())

    def _conclude(self, link: _Link, ticket: int, out: list[Command]) -> None:
        """Even a failure waits for the writes under way, since the peer reuses its slot soon after."""
        claim = link.claims[ticket]
        if not claim.unanswered:
            del link.claims[ticket]
            status = Status(
                claim.frame.room, STATUS_FAILED if claim.failed else STATUS_SUCCESS, self.card.rank
            )
            out.append(Post(link.number, link.address, None, status.to_zmq()))
            if not claim.failed:
                self._say(link, wire.Finished(ticket))

    def _expire(self, link: _Link) -> None:
        overdue = itertools.takewhile(lambda each: each[1].expiry <= self.driver.now, link.claims.items())
        for ticket, claim in list(overdue):
            if claim.frame.room in self.parked:
                self._withdraw(
                    link, ticket, FailureReason.CLAIM_TIMEOUT, "its pre-alloc outlasted claim_timeout_s"
                )
                self._conclude(link, ticket, self.commands)

    def _withdraw(self, link: _Link, ticket: int, reason: FailureReason, problem: str) -> None:
        link.claims[ticket].failed = True
        failure = self.failure(
            reason, f"for the TokenSpeed receiver at {wire.format_addr(link.address)}, {problem}"
        )
        self._say(link, wire.Cancel(ticket, msgspec.structs.replace(failure, by_sender=False)))

    def _forget(self, link: _Link) -> None:
        del self._sessions[link.address, link.session]
        self._tickets = {
            number: ticket for number, ticket in self._tickets.items() if self._is_claimed(ticket)
        }

    def _is_claimed(self, ticket: int) -> bool:
        return any(ticket in link.claims for link in self._links.values())


@attrs.define(eq=False)
class _Claimed:
    claim: wire.Claim
    pulled: bool = False


@attrs.frozen
class _Awaited:
    link: _Link
    pull: int | None
    expiry: float


class PrefillNode(_Bridge, ReceiverNode):
    """To the node, a TokenSpeed encoder offers every item at once, and its status answers the pull."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._awaited: dict[tuple[int, int], _Awaited] = {}
        """By room and encoder rank, which is all that a status names."""
        self._rowless: list[tuple[_Link, wire.Claim]] = []

    def dial(self, group: SenderGroup) -> list[tuple[Peer, int]]:
        partners = super().dial(group)
        for peer, _ in partners if group.foreign else ():
            rank = group.addresses.index(peer.address)
            self._links.setdefault(peer.link, _Link(peer.link, peer.address, rank=rank))
        return partners

    def flush(self) -> list[Command]:
        commands = super().flush()
        inlet = self.intake.inlets.get(Path.STAGED)
        if self._rowless and inlet is not None and inlet.opened is not None:
            rowless, self._rowless = self._rowless, []
            for link, claim in rowless:
                if self._await(link, claim.room, None):
                    frame = self._rowless_frame(claim, inlet.opened.register)
                    commands.append(Post(link.number, link.address, None, frame))
                else:
                    self._rowless.append((link, claim))
        return commands

    def _rowless_frame(self, claim: wire.Claim, ring: wire.Register) -> list[bytes]:
        """The encoder waits for a frame from every rank, also from one with no rows."""
        assert claim.shard is not None
        shard, deepstack = claim.shard, bool(claim.shard.deepstack_width)
        return EmbeddingTransferInfo(
            claim.room, *self.card.address, ring.name, ring.base, ring.base * deepstack, 0,
            shard.hidden, shard.dtype, deepstack, claim.fanout, shard.row_start, shard.span,
        ).to_zmq()  # fmt: skip

    def _read(self, frame: Sequence[bytes]) -> None:
        status = Status.from_zmq(frame)
        key = status.room, status.engine_rank
        if status.status not in (STATUS_FAILED, STATUS_SUCCESS) or key not in self._awaited:
            self.dropped["stale"] += 1
            return
        awaited = self._awaited.pop(key)
        if awaited.pull is not None:
            failed = wire.Dropped(
                awaited.pull, False, "it reported a failure, and TokenSpeed sends no reason"
            )
            self._say(awaited.link, wire.Landed(awaited.pull) if status.status == STATUS_SUCCESS else failed)

    def _answer(self, link: _Link, message: Message, frame: Sequence[bytes], out: list[Command]) -> None:
        if isinstance(message, wire.Hello):
            self._say(
                link,
                wire.Welcome(Card(message.to_group, 0, 1, link.address, "", _PATHS, MAX_ROOM, foreign=True)),
            )
        elif isinstance(message, wire.Ping | wire.Register):
            # The encoder discards register frames, so repeating one shows whether it is still connected.
            link.register_frame = frame if isinstance(message, wire.Register) else link.register_frame
            out += [Post(link.number, link.address, None, link.register_frame)] if link.register_frame else []
            self._say(link, wire.Pong())
        elif isinstance(message, wire.Claim):
            link.claims[message.ticket] = _Claimed(message)
            self._say(link, wire.Accept(message.ticket, b"tokenspeed"))
        elif isinstance(message, wire.Ready):
            self._say(
                link,
                wire.Offer(message.ticket, 0, link.claims[message.ticket].claim.shard.span, 1, True, True),
            )
        elif isinstance(message, wire.Pull):
            self._prealloc(link, message, frame, out)
        elif isinstance(message, wire.Finished | wire.Cancel):
            claimed = link.claims.pop(message.ticket, None)
            if claimed and not claimed.pulled and isinstance(message, wire.Finished):
                self._rowless.append((link, claimed.claim))

    def _prealloc(self, link: _Link, pull: wire.Pull, frame: Sequence[bytes], out: list[Command]) -> None:
        claimed = link.claims[pull.ticket]
        if claimed.pulled or not self._await(link, claimed.claim.room, pull.number):
            why = "an earlier pre-alloc for this room is unanswered, and a status would not tell them apart"
            self._say(link, wire.Dropped(pull.number, True, why))
            return
        claimed.pulled = True
        out.append(Post(link.number, link.address, None, frame))

    def _await(self, link: _Link, room: int, pull: int | None) -> bool:
        """False if another pre-alloc awaits the very same status."""
        now = self.driver.now
        while self._awaited and next(iter(self._awaited.values())).expiry <= now:
            del self._awaited[next(iter(self._awaited))]
        awaited = _Awaited(link, pull, now + max(self.config.claim_timeout_s, self.config.transfer_timeout_s))
        return self._awaited.setdefault((room, link.rank), awaited) is awaited

    def _forget(self, link: _Link) -> None:
        self._awaited = {key: each for key, each in self._awaited.items() if each.link is not link}
        self._rowless = [entry for entry in self._rowless if entry[0] is not link]


def _validated(record: Any) -> Any:
    """A frame's values must pass the same bounds as a message's."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(record), type=type(record))
    except OverflowError as error:
        raise ValueError(str(error)) from None
