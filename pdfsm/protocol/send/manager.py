"""The sending side of the protocol: it routes each message to its room, session or transfer."""

from __future__ import annotations

from pdfsm._events import FailureReason
from pdfsm.fsm.record import Record
from pdfsm.protocol.link.manager import MISPLACED, Manager
from pdfsm.protocol.send.room import Rooms
from pdfsm.protocol.send.session import ReceiverPeer, SendSession
from pdfsm.protocol.send.transfer import SendTransfer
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

_SIGNALS: dict[type, str] = {Finished: "finished", DstReady: "dst_ready", Cancel: "cancelled"}


class SendManager(Manager[ReceiverPeer]):
    IS_SENDER = True

    def _set_up(self) -> None:
        self.rooms = Rooms(self.ctx)

    def lost(self, link: int, failure: Failure) -> None:
        for session in self.peers.pop(link).sessions.values():
            self.ctx.signal(session, "peer_lost", failure)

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
        if isinstance(message, (Finished, DstReady, Cancel)):
            if (session := peer.sessions.get(message.claim_id)) is not None:
                self.ctx.signal(session, _SIGNALS[type(message)], message)
        elif isinstance(message, TransferRequest):
            self.ctx.start(SendTransfer(peer, message), "asked")
        elif isinstance(message, Claim) and message.claim_id not in peer.sessions:
            self._claim(SendSession(peer, message))
        elif isinstance(message, BufferInfo):
            peer.note_buffer(message)
        elif isinstance(message, PathRejected):
            peer.terms.reject(message.path, message.why)
        else:
            self.ctx.dropped[MISPLACED] += 1

    def _claim(self, session: SendSession) -> None:
        room, limit = session.claim.room, self.ctx.config.max_unclaimed_rooms
        if len(self.rooms.parked) >= limit and room not in self.rooms.by_number:
            problem = (
                f"max_unclaimed_rooms={limit} rooms wait for its host to register them. Raise that limit."
            )
            session.reject(self.ctx.failure(FailureReason.LIMIT_EXCEEDED, problem))
        else:
            self.rooms.enter(room, "claimed", session)
