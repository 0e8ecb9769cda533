"""The sending side of the protocol: it routes each message to its room, request or write."""

from __future__ import annotations

from pdfsm._events import FailureReason
from pdfsm.fsm.record import Record
from pdfsm.protocol.link.commands import Job
from pdfsm.protocol.link.manager import Manager
from pdfsm.protocol.send.claimant import ReceiverPeer, SendSession
from pdfsm.protocol.send.room import Rooms
from pdfsm.protocol.send.writes import Writes
from pdfsm.wire import tables
from pdfsm.wire.messages import (
    BufferInfo,
    Cancel,
    Claim,
    DstReady,
    Envelope,
    Failure,
    Finished,
    Hello,
    Message,
    PathRejected,
    TransferRequest,
)


class SendManager(Manager[ReceiverPeer]):
    IS_SENDER = True

    def _set_up(self) -> None:
        self.rooms = Rooms(self.ctx)
        self.writes = Writes(self.ctx)

    def completed(self, job: Job) -> None:
        self.writes.completed(job)

    def lost(self, link: int, failure: Failure) -> None:
        for session in list(self.peers.pop(link).sessions.values()):
            self._end_claim(session, "peer_lost", failure)

    def _to_close(self) -> list[Record]:
        return [*self.peers.values(), *self.rooms.by_number.values(), *self.driver.voters.values()]

    def _meet(self, envelope: Envelope) -> None:
        ctx, hello = self.ctx, envelope.messages[0]
        if not isinstance(hello, Hello) or hello.to_epoch != ctx.info.epoch or ctx.closed:
            ctx.dropped["stale"] += 1
            return
        peer = self.peers[envelope.link] = ReceiverPeer(ctx, self, envelope.link, hello.info)
        ctx.start(peer, "hello", hello.info)
        if len(self.peers) > ctx.config.max_peers:
            problem = f"it serves max_peers={ctx.config.max_peers} ranks already. Raise that limit."
            ctx.signal(peer, "closing", ctx.failure(FailureReason.LIMIT_EXCEEDED, problem))

    def _hear(self, link: int, message: Message) -> None:
        peer = self.peers[link]
        if isinstance(message, TransferRequest):
            self.writes.serve(peer, message)
        elif isinstance(message, DstReady | Finished | Cancel):
            if message.claim_id in peer.sessions:
                self._hear_of(peer.sessions[message.claim_id], message)
        elif isinstance(message, Claim) and message.claim_id not in peer.sessions:
            self._claim(peer, message)
        elif isinstance(message, BufferInfo):
            peer.buffer = message
        elif isinstance(message, PathRejected):
            peer.terms.reject(message.path, message.why)
        else:
            self.ctx.dropped["foreign"] += 1

    def _claim(self, peer: ReceiverPeer, claim: Claim) -> None:
        limit = self.ctx.config.max_unclaimed_rooms
        if len(self.rooms.parked) >= limit and claim.room not in self.rooms.by_number:
            problem = (
                f"max_unclaimed_rooms={limit} rooms wait for its host to register them. Raise that limit."
            )
            peer.send(Cancel(claim.claim_id, self.ctx.failure(FailureReason.LIMIT_EXCEEDED, problem)))
            return
        session = peer.sessions[claim.claim_id] = SendSession(peer, claim)
        self.rooms.enter(claim.room, "claimed", session)

    def _hear_of(self, session: SendSession, message: DstReady | Finished | Cancel) -> None:
        request = session.room.request
        if isinstance(message, Cancel):
            self._end_claim(session, "cancelled", message.failure)
        elif isinstance(message, DstReady):
            session.ready, session.tables = True, tables.unpack(message.tables)
            if request is not None:
                self.ctx.signal(request, "dst_ready")
        elif request is None:
            self.ctx.dropped["foreign"] += 1
        else:
            session.finished = True
            request.add_moved(message.unasked_bytes)
            self.ctx.signal(request, "finished")

    def _end_claim(self, session: SendSession, signal: str, failure: Failure) -> None:
        session.failure = failure
        session.close(None)
        session.room.signal(signal, session)
