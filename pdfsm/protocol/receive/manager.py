"""The receiving side of the protocol: it routes each message to its request or transfer."""

from __future__ import annotations

from pdfsm.fsm.record import Record
from pdfsm.protocol.link.commands import Command, Job
from pdfsm.protocol.link.manager import Manager
from pdfsm.protocol.receive.queue import TransferQueue
from pdfsm.protocol.receive.request import RecvRequest
from pdfsm.protocol.receive.route import Routes
from pdfsm.protocol.receive.source import RecvSession, SenderPeer
from pdfsm.wire import tables
from pdfsm.wire.messages import Accept, Cancel, ChunkReady, Failure, Message, TransferDone, TransferFailed


class RecvManager(Manager[SenderPeer]):
    IS_SENDER = False

    def _set_up(self) -> None:
        self.queue = TransferQueue(self.ctx)
        self.routes = Routes(self.ctx, self, self.peers, self.queue.backlog)

    @property
    def error(self) -> str:
        buffers = list(self.queue.buffers.values())
        return next((f"on the {each.path} path {each.error}" for each in buffers if each.unfenced), "")

    def flush(self) -> list[Command]:
        if self.queue.backlog:
            self.queue.pump()
        return super().flush()

    def completed(self, job: Job) -> None:
        transfer = self.queue.copying.pop(job)
        transfer.note_copy(job)
        self.ctx.signal(transfer, "copied", job)

    def give_up(self) -> None:
        for buffer in self.queue.buffers.values():
            self.ctx.signal(buffer, "broken", "it did not end before close() had to return")
        for request in list(self.driver.voters.values()):
            if isinstance(request, RecvRequest) and request.in_flight.page_holds:
                request.in_flight.unsafe = "a copy into the pages did not end before close() had to return"
                self.ctx.signal(request, "unfenced")

    def connected(self, link: int) -> None:
        if paths := self.peers[link].terms.paths:
            self.queue.buffer_for(paths[0])

    def silent(self, link: int) -> None:
        self.routes.doubt(self.peers[link])

    def lost(self, link: int, failure: Failure) -> None:
        peer = self.peers.pop(link)
        self.routes.forget(peer.epoch)
        self.queue.backlog.pop(peer, None)
        for transfer in list(peer.transfers.values()):
            self.ctx.signal(transfer, "peer_lost")
        sessions, peer.sessions = peer.sessions, {}
        for session in sessions.values():
            session.failure = failure
            session.signal("peer_lost", session)

    def _to_close(self) -> list[Record]:
        return [*self.peers.values(), *self.routes.searches.values(), *self.queue.buffers.values()]

    def _hear(self, link: int, message: Message) -> None:
        peer = self.peers[link]
        if isinstance(message, TransferDone | TransferFailed):
            if message.number in peer.transfers:  # Or else a fence has ended that attempt.
                signal = "done" if isinstance(message, TransferDone) else "failed"
                self.ctx.signal(peer.transfers[message.number], signal, message)
        elif not isinstance(message, Accept | ChunkReady | Cancel):
            self.ctx.dropped["foreign"] += 1
        elif message.claim_id in peer.sessions:
            self._hear_of(peer.sessions[message.claim_id], message)

    def _hear_of(self, session: RecvSession, message: Accept | ChunkReady | Cancel) -> None:
        if isinstance(message, Cancel):
            del session.peer.sessions[session.claim_id]
            session.signal("cancelled", message.failure)
        elif session.peer.terms.refusal is not None:
            session.signal("broken", session.peer.terms.refusal)
        elif isinstance(message, Accept):
            request = session.source.request
            assert isinstance(request, RecvRequest)
            # The sender compares them too, unless it knows no ids, like TokenSpeed.
            if message.origin is not None and message.model_id != request.model_id:
                session.signal("broken", request.model_failure(session.peer, message.model_id))
            else:
                request.note_accept(session, message.origin)
                session.signal("accepted", session)
        else:
            if message.tables:
                session.tables = tables.unpack(message.tables, session.tables)
            session.signal("chunk_ready", (session, message))
