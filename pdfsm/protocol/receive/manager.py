"""The receiving side of the protocol: it routes each message to its session or transfer."""

from __future__ import annotations

from pdfsm.fsm.record import Record
from pdfsm.protocol.link.commands import Command
from pdfsm.protocol.link.manager import MISPLACED, Manager
from pdfsm.protocol.receive.queue import TransferQueue
from pdfsm.protocol.receive.request import RecvRequest
from pdfsm.protocol.receive.route import Routes
from pdfsm.protocol.receive.senders import Senders
from pdfsm.protocol.receive.session import SenderPeer
from pdfsm.wire.messages import Accept, Cancel, ChunkReady, Failure, Message, TransferDone, TransferFailed

_SIGNALS: dict[type, str] = {
    Accept: "answered", ChunkReady: "chunk_ready", Cancel: "cancelled", TransferDone: "done",
    TransferFailed: "failed",
}  # fmt: skip


class RecvManager(Manager[SenderPeer]):
    IS_SENDER = False

    def _set_up(self) -> None:
        self.queue = TransferQueue(self.ctx)
        self.senders = Senders(self.ctx, self, self.peers, self.queue.backlog)
        self.routes = Routes(self.senders)

    @property
    def error(self) -> str:
        unfenced = [each for each in list(self.queue.buffers.values()) if "unfenced" in each.sets]
        return next((f"on the {each.path} path {each.error}" for each in unfenced), "")

    def flush(self) -> list[Command]:
        if self.queue.backlog:
            self.queue.pump()
        return super().flush()

    def give_up(self) -> None:
        for buffer in self.queue.buffers.values():
            self.ctx.signal(buffer, "broken", "it did not end before close() had to return")
        for request in list(self.driver.voters.values()):
            if isinstance(request, RecvRequest) and not request.is_drained():
                request.note_unsafe("a copy into the pages did not end before close() had to return")

    def connected(self, link: int) -> None:
        peer = self.peers[link]
        if peer.terms.paths:
            self.queue.buffer_for(peer.terms.paths[0])
        for session in peer.sessions.values():
            self.ctx.signal(session, "linked")

    def silent(self, link: int) -> None:
        self.routes.doubt(self.peers[link])

    def lost(self, link: int, failure: Failure) -> None:
        peer = self.peers.pop(link)
        self.senders.forget(peer.epoch)
        self.queue.backlog.pop(peer, None)
        for transfer in peer.transfers.values():
            transfer.signal("peer_lost")
        for session in peer.sessions.values():
            self.ctx.signal(session, "peer_lost", failure)

    def _to_close(self) -> list[Record]:
        return [*self.peers.values(), *self.routes.searches.values(), *self.queue.buffers.values()]

    def _hear(self, link: int, message: Message) -> None:
        peer = self.peers[link]
        if isinstance(message, (ChunkReady, Accept, Cancel)):
            if (session := peer.sessions.get(message.claim_id)) is not None:
                self.ctx.signal(session, _SIGNALS[type(message)], message)
        elif not isinstance(message, (TransferDone, TransferFailed)):
            self.ctx.dropped[MISPLACED] += 1
        elif message.number in peer.transfers:  # Or else a fence has ended that attempt.
            peer.transfers[message.number].signal(_SIGNALS[type(message)], message)
