"""Cuts what the requests want into transfers. Peers take turns; `waiting` orders one peer's requests."""

from __future__ import annotations

from collections import deque

from pdfsm._events import FailureReason
from pdfsm.layout import slices
from pdfsm.protocol.link.context import Context
from pdfsm.protocol.receive.recv_buffer import RecvBuffer
from pdfsm.protocol.receive.session import RecvSession, SenderPeer
from pdfsm.protocol.receive.transfer import RecvSegment, Transfer
from pdfsm.wire.messages import MAX_SEGMENTS, Caps

# A checksum needs scratch memory as large as its transfer.
_VERIFIED_SHARE_OF_RING = 16
# In a ring that holds only a few units, a reserved slot could keep out a request that is ready.
_RESERVED_UNITS = 4


class TransferQueue:
    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.buffers: dict[str, RecvBuffer] = {}
        self.backlog: dict[SenderPeer, None] = {}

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
        peers = list(self.backlog)
        turns, full = deque(peers), set[str]()
        while turns:
            peer = turns.popleft()
            if not peer.waiting:
                self.backlog.pop(peer, None)
            elif peer.terms.paths[0].path not in full and self._take_turn(peer, full):
                turns.append(peer)
        for peer in peers:
            for session in peer.expecting:
                if session.is_open and session.ahead and not self.backlog:
                    self._reserve(peer, session)
            peer.expecting.clear()

    def _take_turn(self, peer: SenderPeer, full: set[str]) -> bool:
        assert peer.info is not None
        caps, first, is_limited = peer.terms.paths[0], peer.waiting.first, not peer.info.takes_whole_claims
        if len(peer.transfers) >= caps.max_in_flight and is_limited:
            return False
        buffer = self.buffer_for(caps)
        if buffer is not None and buffer.error:
            self._give_up(peer, buffer)
            return True
        if buffer is not None and buffer.info is None:
            return False
        least_bytes, staging_bytes = _least_bytes(first), self._staging_bytes(peer)
        if buffer is not None and (ring := buffer.ring) is not None:
            if least_bytes > staging_bytes:
                problem = f"{least_bytes} bytes from {peer.name} must move at once, and staging_bytes is"
                first.fail(
                    FailureReason.LIMIT_EXCEEDED, f"{problem} {staging_bytes}. Raise it on both sides."
                )
                return True
            held_bytes = _held_bytes(peer) if is_limited else 0
            if held_bytes and held_bytes + least_bytes > ring.share_bytes(held_bytes):
                return False
            if least_bytes > ring.largest_free_bytes:
                full.add(caps.path)
                return False
        self.backlog[peer] = self.backlog.pop(peer)
        limit_bytes = max(self._limit_bytes(peer, buffer) if is_limited else 0, least_bytes)
        self.ctx.start(Transfer(peer, buffer, _cut(peer, limit_bytes)), "granted")
        return True

    def _reserve(self, peer: SenderPeer, session: RecvSession) -> None:
        """Bytes that are ready keep half of the link's places, and half of the ring."""
        caps = peer.terms.paths[0]
        if caps.mode == "write" or 2 * (len(peer.transfers) + 1) > caps.max_in_flight:
            return
        buffer = self.buffer_for(caps)
        limit_bytes = self._limit_bytes(peer, buffer)
        if buffer is not None and buffer.ring is not None:
            spare_bytes = buffer.ring.size_bytes // 2 - buffer.ring.used_bytes
            limit_bytes = min(limit_bytes, spare_bytes) if buffer.info and not buffer.error else 0
        if (
            _RESERVED_UNITS * session.mappings[session.ahead[0].mapping].unit_bytes <= limit_bytes
            or not buffer
        ):
            segment = RecvSegment(session, *session.take(session.ahead, limit_bytes), session.chunk)
            self.ctx.start(Transfer(peer, buffer, [segment]), "reserved")

    def _staging_bytes(self, peer: SenderPeer) -> int:
        assert peer.info is not None
        return min(self.ctx.config.staging_bytes, peer.info.staging_bytes)

    def _limit_bytes(self, peer: SenderPeer, buffer: RecvBuffer | None) -> int:
        caps = peer.terms.paths[0]
        limits = [caps.max_transfer_bytes]
        if peer.terms.verify:
            limits.append(self._staging_bytes(peer) // _VERIFIED_SHARE_OF_RING)
        if buffer is not None and (ring := buffer.ring) is not None:
            share_bytes = ring.share_bytes(_held_bytes(peer))
            limits += share_bytes // caps.max_in_flight, ring.largest_free_bytes
        return min(limits)

    def _give_up(self, peer: SenderPeer, buffer: RecvBuffer) -> None:
        if peer.terms.can_reject(buffer.path):
            peer.fall_back(buffer.path, f"on the receiver {buffer.error}")
            return
        for session in list(peer.waiting):
            peer.waiting.discard(session)
            problem = f"the {buffer.path} path could not be opened: {buffer.error}"
            session.fail(FailureReason.TRANSPORT_ERROR, problem)


def _held_bytes(peer: SenderPeer) -> int:
    return sum([each.slot_bytes for each in peer.transfers.values()])


def _least_bytes(session: RecvSession) -> int:
    if session.peer.info is not None and session.peer.info.takes_whole_claims:
        return slices.size_bytes(session.mappings, session.todo)
    return session.mappings[session.todo[0].mapping].unit_bytes


def _cut(peer: SenderPeer, limit_bytes: int) -> list[RecvSegment]:
    """As much as fits, of as many requests as it takes. One that has more goes to the back."""
    segments: list[RecvSegment] = []
    waiting, free_bytes = peer.waiting, limit_bytes
    waiting.note_transfer(session := waiting.first)
    while True:
        segments.append(RecvSegment(session, *session.take(session.todo, free_bytes)))
        free_bytes -= segments[-1].size_bytes
        waiting.discard(session)
        if session.todo:
            waiting.add(session, session.source.priority)
        if session.todo or not waiting or len(segments) == MAX_SEGMENTS:
            return segments
        session = waiting.first
        size_bytes = slices.size_bytes(session.mappings, session.todo)
        # A transfer ends as a whole, so a request that can fill one alone does not delay those before it.
        if size_bytes > free_bytes and (size_bytes > limit_bytes or _least_bytes(session) > free_bytes):
            return segments
