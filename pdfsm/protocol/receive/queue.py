"""Cuts what the requests want into transfers. Peers take turns; `waiting` orders one peer's requests."""

from __future__ import annotations

from collections import deque

from pdfsm._events import FailureReason
from pdfsm.layout import slices
from pdfsm.protocol.link.commands import Job
from pdfsm.protocol.link.context import Context
from pdfsm.protocol.receive.recv_buffer import RecvBuffer
from pdfsm.protocol.receive.source import RecvSession, SenderPeer
from pdfsm.protocol.receive.transfer import RecvSegment, Transfer
from pdfsm.wire.messages import MAX_SEGMENTS, Caps

# A checksum needs scratch memory as large as its transfer.
_VERIFIED_SHARE_OF_RING = 16


class TransferQueue:
    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.buffers: dict[str, RecvBuffer] = {}
        self.backlog: dict[SenderPeer, None] = {}
        self.copying: dict[Job, Transfer] = {}

    def buffer_for(self, caps: Caps) -> RecvBuffer | None:
        """It may not be open yet."""
        buffer = self.buffers.get(caps.path)
        if buffer is None and caps.mode != "read":
            buffer = self.buffers[caps.path] = RecvBuffer(self.ctx, caps)
            self.ctx.start(buffer, "wanted")
        elif buffer is not None and buffer.info is None:
            self.ctx.signal(buffer, "wanted")
        return buffer

    def pump(self) -> None:
        """Starts transfers until no peer can take one. Whoever finds a ring full is first next time."""
        turns, full = deque(self.backlog), set[str]()
        while turns:
            peer = turns.popleft()
            if not peer.waiting:
                self.backlog.pop(peer, None)
            elif peer.terms.paths[0].path not in full and self._take_turn(peer, full):
                turns.append(peer)

    def _take_turn(self, peer: SenderPeer, full: set[str]) -> bool:
        caps, first = peer.terms.paths[0], peer.waiting.first
        # A TokenSpeed peer answers in any order, and only once every rank has asked, so it gets no limit.
        if len(peer.transfers) >= caps.max_in_flight and not peer.foreign:
            return False
        buffer = self.buffer_for(caps)
        if buffer is not None and buffer.error:
            self._give_up(peer, buffer)
            return True
        if buffer is not None and buffer.info is None:
            return False
        assert peer.info is not None
        limit_bytes, least_bytes = caps.max_transfer_bytes, _least_bytes(first)
        staging_bytes = min(self.ctx.config.staging_bytes, peer.info.staging_bytes)
        if peer.terms.verify:
            limit_bytes = min(limit_bytes, staging_bytes // _VERIFIED_SHARE_OF_RING)
        if buffer is not None and (ring := buffer.ring) is not None:
            if least_bytes > staging_bytes:
                problem = f"{least_bytes} bytes from {peer.name} must move at once, and staging_bytes is"
                first.fail(
                    FailureReason.LIMIT_EXCEEDED, f"{problem} {staging_bytes}. Raise it on both sides."
                )
                return True
            share_bytes = ring.share_bytes(peer.staged_bytes)
            if peer.staged_bytes and peer.staged_bytes + least_bytes > share_bytes and not peer.foreign:
                return False
            if least_bytes > (free_bytes := ring.largest_free_bytes):
                full.add(caps.path)
                return False
            limit_bytes = min(limit_bytes, share_bytes // caps.max_in_flight, free_bytes, staging_bytes)
        self.backlog[peer] = self.backlog.pop(peer)
        self._start(peer, buffer, _cut(peer, max(limit_bytes, least_bytes)))
        return True

    def _start(self, peer: SenderPeer, buffer: RecvBuffer | None, segments: list[RecvSegment]) -> None:
        idle = [each.session for each in segments if not each.session.source.in_flight.transfers]
        self.ctx.start(Transfer(peer, buffer, segments, self.copying), "granted")
        for session in idle:
            session.signal("posted")

    def _give_up(self, peer: SenderPeer, buffer: RecvBuffer) -> None:
        if peer.terms.can_reject(buffer.path):
            peer.fall_back(buffer.path, f"on the receiver {buffer.error}")
            return
        for session in list(peer.waiting):
            peer.waiting.discard(session)
            problem = f"the {buffer.path} path could not be opened: {buffer.error}"
            session.fail(FailureReason.TRANSPORT_ERROR, problem)


def _least_bytes(session: RecvSession) -> int:
    """One unit. A TokenSpeed peer takes one destination for all of an item's rows."""
    if session.peer.foreign:
        return slices.size_bytes(session.mappings, session.todo)
    return session.mappings[session.todo[0].mapping].unit_bytes


def _cut(peer: SenderPeer, limit_bytes: int) -> list[RecvSegment]:
    """As much as fits, of as many requests as it takes. One that has more goes to the back."""
    segments: list[RecvSegment] = []
    free_bytes = limit_bytes
    while peer.waiting and len(segments) < MAX_SEGMENTS:
        session = peer.waiting.first
        if _least_bytes(session) > free_bytes:
            break
        # A transfer ends as a whole, so a request that can fill one alone does not delay those before it.
        if segments and slices.size_bytes(session.mappings, session.todo) > limit_bytes:
            break
        if not segments:
            peer.waiting.note_transfer(session)
        taken = slices.take(session.mappings, session.todo, free_bytes)
        segments.append(RecvSegment(session, taken, slices.size_bytes(session.mappings, taken)))
        free_bytes -= segments[-1].size_bytes
        peer.waiting.discard(session)
        if session.todo:
            peer.waiting.add(session, session.source.priority)
            break
    return segments
