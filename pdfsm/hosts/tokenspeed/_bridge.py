"""Speaks for TokenSpeed peers, which know only their frames, so that the lifecycles need not know of them.

Each bridge plays the missing half of a pdfsm link. What it cannot make up for is listed under
"Embedding peers" in `docs/tokenspeed_0_1_0.md`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import attrs
import msgspec

from pdfsm._events import FailureReason
from pdfsm.hosts.tokenspeed._frames import (
    REGISTER_ROOM_SENTINEL,
    STATUS_FAILED,
    STATUS_SUCCESS,
    EmbeddingArgsRegisterInfo,
    EmbeddingTransferInfo,
    Status,
)
from pdfsm.layout.slices import Slice, size_bytes
from pdfsm.protocol.link.commands import Post
from pdfsm.protocol.link.rows import ANY_WIDTH
from pdfsm.protocol.receive.manager import RecvManager
from pdfsm.protocol.send.embedding import EmbeddingSendRequest
from pdfsm.protocol.send.manager import SendManager
from pdfsm.runtime.network import Bridge
from pdfsm.wire import messages as wire
from pdfsm.wire.messages import MAX_NUMBER, WIRE_VERSION, Address, Caps, Envelope, Message, PeerInfo
from pdfsm.wire.routes import NO_WIRE, RouteTable

# No transfer is allowed more than it must have, which is one item.
_STAGED = Caps("mooncake", "staged", "staged", max_transfer_bytes=1, max_in_flight=1)
_ALL_MEMORY = (1 << 62) - 1
_TRANSFERS_PER_RING = 16
# No pdfsm rank draws an epoch this high.
_BRIDGED = 1 << 62
_Send: TypeAlias = Callable[[int, Address, Sequence[bytes]], bool]
_ManagerT = TypeVar("_ManagerT", bound=SendManager | RecvManager)
_RecordT = TypeVar("_RecordT", wire.Claim, PeerInfo)


@attrs.define(eq=False)
class _Link:
    number: int
    address: Address
    sent: int = 0


def bridge_for(manager: SendManager | RecvManager, send: _Send) -> Bridge:
    return (
        _EncoderBridge(manager, send) if isinstance(manager, SendManager) else _PrefillBridge(manager, send)
    )


def _info(epoch: int, address: Address) -> PeerInfo:
    traits: dict[str, Any] = {"takes_whole_claims": True, "has_checksums": False, "title": "TokenSpeed"}
    return PeerInfo(epoch, 0, 1, address, (_STAGED,), MAX_NUMBER, **traits)


class _Bridge(Generic[_ManagerT]):
    def __init__(self, manager: _ManagerT, send: _Send) -> None:
        self.manager: _ManagerT = manager
        self.ctx, self._send = manager.ctx, send

    def read(self, frame: Sequence[bytes]) -> None:
        try:
            self._read(frame)
        except (ValueError, msgspec.MsgspecError):
            self.ctx.dropped["malformed"] += 1

    def adopt(self, table: RouteTable) -> RouteTable:
        groups = {
            dp_rank: msgspec.structs.replace(group, epoch=group.epoch | _BRIDGED, wire=WIRE_VERSION)
            for dp_rank, group in table.groups.items()
            if group.wire == NO_WIRE
        }
        return msgspec.structs.replace(table, groups=table.groups | groups)

    def catch_up(self) -> bool:
        return False

    def _say(self, link: _Link, message: Message) -> None:
        peer = self.manager.peers.get(link.number)
        if peer is not None or not link.sent:
            link.sent += 1
            nonce, from_sender = peer.nonce if peer else 0, not self.manager.IS_SENDER
            self.manager.deliver(Envelope(link.number, nonce, from_sender, link.sent - 1, (message,)))

    def _post(self, link: _Link, frame: Sequence[bytes]) -> None:
        if not self._send(link.number, link.address, frame):
            self.manager.disconnected(link.number)

    def _read(self, frame: Sequence[bytes]) -> None:
        raise NotImplementedError


@attrs.define(eq=False)
class _PreAlloc:
    frame: EmbeddingTransferInfo
    expiry: float
    unanswered: int = 0
    failed: bool = False


@attrs.define(eq=False)
class _PrefillLink(_Link):
    session: str = ""
    claims: dict[int, _PreAlloc] = attrs.Factory(dict)
    transfers: dict[int, int] = attrs.Factory(dict)
    """The claim of each."""


class _EncoderBridge(_Bridge[SendManager]):
    """To the protocol, a TokenSpeed pre-alloc is a claim, and later the transfers of its rows."""

    def __init__(self, manager: SendManager, send: _Send) -> None:
        super().__init__(manager, send)
        self._links: dict[int, _PrefillLink] = {}
        self._sessions: dict[tuple[Address, str], _PrefillLink] = {}

    def _read(self, frame: Sequence[bytes]) -> None:
        if frame[0] == REGISTER_ROOM_SENTINEL.encode():
            EmbeddingArgsRegisterInfo.from_zmq(frame)  # It names no bounds, so there is nothing to keep.
            return
        info = EmbeddingTransferInfo.from_zmq(frame)
        info.span = info.span or info.n_tokens
        shard = wire.Shard(
            info.row_start, info.n_tokens, info.span, info.hidden, info.dtype, ANY_WIDTH * info.has_deepstack
        )
        claim = _validated(wire.Claim(self.ctx.draw(), info.room, info.required_dst_info_num, None, shard))
        link = self._link(info)
        if link is None or any(each.frame == info for each in link.claims.values()):
            self.ctx.dropped["stale"] += 1
            return
        link.claims[claim.claim_id] = _PreAlloc(info, self.ctx.now + self.ctx.config.claim_timeout_s)
        self._say(link, claim)
        self._say(link, wire.DstReady(claim.claim_id))
        self._expire(link)  # A busy link is never pinged.

    def _link(self, info: EmbeddingTransferInfo) -> _PrefillLink | None:
        key = address, session = (info.endpoint, info.dst_port), info.mooncake_session_id
        if key not in self._sessions and not self.ctx.closed:
            link = _PrefillLink(self.ctx.draw(), address, session=session)
            peer = _validated(_info(0, address))
            self._sessions[key] = self._links[link.number] = link
            self._say(link, wire.Hello(peer, self.ctx.info.epoch))
            self._say(link, wire.BufferInfo(_STAGED.path, wire.Descriptor(session, (0,)), _ALL_MEMORY))
        return self._sessions.get(key)

    def intercept(self, post: Post) -> bool:
        if post.link not in self._links:
            return False
        for message in post.message.messages:
            self._answer(self._links[post.link], message)
        return True

    def _answer(self, link: _PrefillLink, message: Message) -> None:
        if isinstance(message, wire.Ping) and link.claims:
            self._expire(link)
            self._say(link, wire.Pong())
        elif isinstance(message, wire.Bye):
            for claim_id, claim in list(link.claims.items()):
                claim.failed, claim.unanswered = True, 0
                self._conclude(link, claim_id)
        elif isinstance(message, wire.ChunkReady) and message.sealed and message.claim_id in link.claims:
            self._ask(link, message.claim_id)
        elif isinstance(message, wire.Cancel) and message.claim_id in link.claims:
            link.claims[message.claim_id].failed = True
            self._conclude(link, message.claim_id)
        elif isinstance(message, wire.TransferDone | wire.TransferFailed):
            claim_id = link.transfers.pop(message.number)
            why = message.why if isinstance(message, wire.TransferFailed) else message.void.get(0)
            if claim_id in link.claims:
                link.claims[claim_id].unanswered -= 1
                if why is not None:
                    self._withdraw(link, claim_id, FailureReason.TRANSPORT_ERROR, f"a write failed: {why}")
                self._conclude(link, claim_id)

    def _ask(self, link: _PrefillLink, claim_id: int) -> None:
        claim, peer = link.claims[claim_id], self.manager.peers.get(link.number)
        request = peer.sessions[claim_id].room.request if peer and claim_id in peer.sessions else None
        shape, frame = request.shape if isinstance(request, EmbeddingSendRequest) else None, claim.frame
        claim.failed |= shape is None
        for index, mapping in enumerate(shape.mappings if shape else ()):
            address = frame.dst_deepstack_ptr if index else frame.dst_embedding_ptr
            step = max(1, self.ctx.config.staging_bytes // _TRANSFERS_PER_RING // mapping.unit_bytes)
            for done in range(0, frame.n_tokens, step):
                start, rows, number = (
                    frame.row_start + done,
                    min(step, frame.n_tokens - done),
                    self.ctx.draw(),
                )
                segment = wire.Segment(
                    claim_id, rows * mapping.unit_bytes, (Slice(index, 0, 1, start, start + rows),)
                )
                link.transfers[number], claim.unanswered = claim_id, claim.unanswered + 1
                offset = address + done * mapping.unit_bytes
                self._say(link, wire.TransferRequest(number, _STAGED.path, offset, (segment,)))
        self._conclude(link, claim_id)

    def _conclude(self, link: _PrefillLink, claim_id: int) -> None:
        """Even a failure waits for the writes under way, since the peer reuses its slot soon after."""
        claim = link.claims[claim_id]
        if not claim.unanswered:
            del link.claims[claim_id]
            status = STATUS_FAILED if claim.failed else STATUS_SUCCESS
            self._post(link, Status(claim.frame.room, status, self.ctx.info.rank).to_zmq())
            if not claim.failed:
                self._say(link, wire.Finished(claim_id))

    def _expire(self, link: _PrefillLink) -> None:
        overdue = itertools.takewhile(lambda each: each[1].expiry <= self.ctx.now, link.claims.items())
        for claim_id, claim in list(overdue):
            if claim.frame.room in self.manager.rooms.parked:
                problem = "its pre-alloc outlasted claim_timeout_s"
                self._withdraw(link, claim_id, FailureReason.CLAIM_TIMEOUT, problem)
                self._conclude(link, claim_id)

    def _withdraw(self, link: _PrefillLink, claim_id: int, reason: FailureReason, problem: str) -> None:
        link.claims[claim_id].failed = True
        problem = f"for the TokenSpeed receiver at {wire.format_addr(link.address)}, {problem}"
        failure = msgspec.structs.replace(self.ctx.failure(reason, problem), by_sender=False)
        self._say(link, wire.Cancel(claim_id, failure))

    def forget(self, link: int) -> None:
        if (ended := self._links.pop(link, None)) is not None:
            del self._sessions[ended.address, ended.session]


@attrs.define(eq=False)
class _EncoderLink(_Link):
    rank: int = 0
    unasked: dict[int, wire.Claim] = attrs.Factory(dict)
    buffer: wire.BufferInfo | None = None


@attrs.frozen
class _Awaited:
    link: _EncoderLink
    transfer: int | None
    expiry: float


class _PrefillBridge(_Bridge[RecvManager]):
    """To the protocol, a TokenSpeed encoder has every item at once, and its status answers the transfer."""

    def __init__(self, manager: RecvManager, send: _Send) -> None:
        super().__init__(manager, send)
        self._links: dict[int, _EncoderLink] = {}
        self._awaited: dict[tuple[int, int], _Awaited] = {}
        """By room and encoder rank, which is all that a status names."""
        self._rowless: list[tuple[_EncoderLink, wire.Claim]] = []

    def catch_up(self) -> bool:
        """The encoder waits for a frame from every rank, also from one with no rows."""
        buffer = self.manager.queue.buffers.get(_STAGED.path)
        if not self._rowless or buffer is None or buffer.info is None:
            return False
        rowless, self._rowless = self._rowless, []
        for link, claim in rowless:
            if self._await(link, claim.room, None):
                self._prealloc(link, claim, buffer.info, 0, 0)
            else:
                self._rowless.append((link, claim))
        return len(self._rowless) < len(rowless)

    def _read(self, frame: Sequence[bytes]) -> None:
        status = Status.from_zmq(frame)
        key = status.room, status.engine_rank
        if status.status not in (STATUS_FAILED, STATUS_SUCCESS) or key not in self._awaited:
            self.ctx.dropped["stale"] += 1
            return
        awaited = self._awaited.pop(key)
        if awaited.transfer is not None:
            why = "it reported a failure, and TokenSpeed sends no reason"
            done, failed = (
                wire.TransferDone(awaited.transfer),
                wire.TransferFailed(awaited.transfer, why, True),
            )
            self._say(awaited.link, done if status.status == STATUS_SUCCESS else failed)

    def intercept(self, post: Post) -> bool:
        peer = self.manager.peers.get(post.link)
        if post.link not in self._links and peer is not None and peer.epoch & _BRIDGED:
            self._links[post.link] = _EncoderLink(post.link, post.address, rank=peer.rank)
        if post.link not in self._links:
            return False
        for message in post.message.messages:
            self._answer(self._links[post.link], message)
        return True

    def _answer(self, link: _EncoderLink, message: Message) -> None:
        if isinstance(message, wire.Hello):
            self._say(link, wire.Welcome(_info(message.to_epoch, link.address)))
        elif isinstance(message, wire.Ping | wire.BufferInfo):
            # The encoder discards register frames, so repeating one shows whether it is still connected.
            link.buffer = message if isinstance(message, wire.BufferInfo) else link.buffer
            if link.buffer is not None:
                ring, ours = link.buffer.descriptor, self.ctx.info.address
                frame = EmbeddingArgsRegisterInfo(REGISTER_ROOM_SENTINEL, *ours, ring.name, ring.addresses[0])
                self._post(link, frame.to_zmq())
            self._say(link, wire.Pong())
        elif isinstance(message, wire.Claim):
            link.unasked[message.claim_id] = message
            self._say(link, wire.Accept(message.claim_id, b"tokenspeed"))
        elif isinstance(message, wire.DstReady) and (shard := link.unasked[message.claim_id].shard):
            self._say(link, wire.ChunkReady(message.claim_id, 0, shard.span, 1, True, True))
        elif isinstance(message, wire.TransferRequest):
            self._ask(link, message)
        elif isinstance(message, wire.Finished | wire.Cancel):
            claim = link.unasked.pop(message.claim_id, None)
            if claim is not None and isinstance(message, wire.Finished):
                self._rowless.append((link, claim))

    def _ask(self, link: _EncoderLink, message: wire.TransferRequest) -> None:
        (segment,), peer = message.segments, self.manager.peers.get(link.number)
        session = peer.sessions.get(segment.claim_id) if peer else None
        claim = link.unasked.pop(segment.claim_id, None)
        if session and claim and link.buffer and self._await(link, claim.room, message.number):
            self._prealloc(
                link, claim, link.buffer, message.offset, size_bytes(session.mappings, segment.slices[:1])
            )
        else:
            why = "an earlier pre-alloc for this room is unanswered, and a status would not tell them apart"
            self._say(link, wire.TransferFailed(message.number, why, False))

    def _prealloc(
        self,
        link: _EncoderLink,
        claim: wire.Claim,
        buffer: wire.BufferInfo,
        offset: int,
        embedding_bytes: int,
    ) -> None:
        assert claim.shard is not None
        shard, deepstack = claim.shard, bool(claim.shard.deepstack_width)
        address, rows = buffer.descriptor.addresses[0] + offset, shard.rows if embedding_bytes else 0
        deepstack_address = (address + embedding_bytes) * deepstack
        frame = EmbeddingTransferInfo(
            claim.room, *self.ctx.info.address, buffer.descriptor.name, address, deepstack_address,
            rows, shard.hidden, shard.dtype, deepstack, claim.fanout, shard.row_start, shard.span,
        )  # fmt: skip
        self._post(link, frame.to_zmq())

    def _await(self, link: _EncoderLink, room: int, transfer: int | None) -> bool:
        """False if another pre-alloc awaits the very same status."""
        now, config = self.ctx.now, self.ctx.config
        while self._awaited and next(iter(self._awaited.values())).expiry <= now:
            del self._awaited[next(iter(self._awaited))]
        awaited = _Awaited(link, transfer, now + max(config.claim_timeout_s, config.transfer_timeout_s))
        return self._awaited.setdefault((room, link.rank), awaited) is awaited

    def forget(self, link: int) -> None:
        if (ended := self._links.pop(link, None)) is not None:
            self._awaited = {key: each for key, each in self._awaited.items() if each.link is not ended}
            self._rowless = [entry for entry in self._rowless if entry[0] is not ended]


def _validated(record: _RecordT) -> _RecordT:
    """A frame's values must pass the same bounds as a message's."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(record), type=type(record))
    except OverflowError as error:
        raise ValueError(str(error)) from None
