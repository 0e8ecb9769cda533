"""A receiver's transfer, as its sender serves it: `specs/send_transfer.toml`."""

from __future__ import annotations

from pdfsm.fsm.record import Record, action, guard
from pdfsm.protocol.link.commands import Checksum, Job, Probe, Write
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.send.request import ENDED, RequestedSegment
from pdfsm.protocol.send.session import ReceiverPeer
from pdfsm.wire.messages import PROBE_CLAIM, TransferDone, TransferFailed, TransferRequest, printable

_NO_JOB = Write(Record(), 0, ())


class SendTransfer(Record):
    __slots__ = ("ctx", "job", "members", "message", "number", "peer")

    SPEC = "send_transfer"
    SIGNALS = frozenset({"asked", "checked", "copied", "vouched"})

    def __init__(self, peer: ReceiverPeer, message: TransferRequest) -> None:
        super().__init__()
        self.ctx, self.peer, self.message, self.number = peer.ctx, peer, message, message.number
        mode = next((caps.mode for caps in peer.terms.agreed if caps.path == message.path), None)
        descriptor = peer.buffer.descriptor if peer.buffer and mode != "read" else None
        self.job = Write(self, peer.link, (), message.path, descriptor)
        self.members: list[tuple[Request, RequestedSegment]] = []
        objection, offset = self._objection(mode), message.offset
        first = message.segments[0]
        if first.claim_id == PROBE_CLAIM and mode == "staged" and first.size_bytes and objection is None:
            about = self, peer.link, (), message.path, descriptor
            self.job = Probe(*about, number=message.number, offset=offset, size_bytes=first.size_bytes)
            return
        for index, segment in enumerate(message.segments):
            session = peer.sessions.get(segment.claim_id)
            if session is not None and (request := session.room.request) is not None:
                remote = offset if mode == "staged" else None
                self.members.append(
                    (request, RequestedSegment(self, self.job, session, segment, index, remote, objection))
                )
            offset += segment.size_bytes

    def release(self) -> None:
        self.members, self.job = [], _NO_JOB

    @guard
    def is_early(self) -> bool:
        return True in [each.is_deferred for _, each in self.members]

    @guard
    def verifies(self) -> bool:
        return self.peer.terms.verify and any(each.range is not None for _, each in self.members)

    @guard
    def has_bytes(self, summed: Job | None) -> bool:
        if self.job.descriptor is None or not self.peer.is_open or (summed and summed.error):
            return False
        return isinstance(self.job, Probe) or any(each.range is not None for _, each in self.members)

    @guard
    def was_replaced(self) -> bool:
        """The receiver has fenced meanwhile."""
        buffer, job = self.peer.buffer, self.job
        return (
            buffer is not None and buffer.path == job.path and job.descriptor not in (None, buffer.descriptor)
        )

    @action
    def ask_requests(self) -> None:
        for request, each in self.members:
            if each.range is None:
                self.ctx.signal(request, "requested", each)
        self.ctx.signal(self, "checked")

    @action
    def plan(self) -> None:
        self.job.ranges = [each.foreseen for _, each in self.members if each.foreseen is not None]
        if self.job.descriptor is not None:
            self.peer.connections.submit(self.job, "foreseen")

    @action
    def checksum(self) -> None:
        self.ctx.command(
            Checksum(self, self.peer.link, [each.range for _, each in self.members if each.range])
        )

    @action
    def release_ended(self) -> None:
        for request, each in self.members:
            if each.range is not None and each.range.error is not None:
                self.ctx.signal(request, "written", each)

    @action
    def write(self) -> None:
        self.job.ranges = [each.range for _, each in self.members if each.range is not None]
        self.peer.connections.submit(self.job)

    @action
    def note_replaced(self) -> None:
        self.job.error = "the peer has replaced its memory"

    @action
    def ask_to_vouch(self, ended: Job | None) -> None:
        self.job.error = error = self.job.error or (ended.error if ended else None)
        for request, each in self.members:
            if each.range is not None:
                each.range.error = each.range.error or error
            self.ctx.signal(request, "written", each)
        self.ctx.signal(self, "vouched")

    @action
    def answer(self) -> None:
        if (job := self.job).error is not None:
            self.peer.send(TransferFailed(self.number, printable(job.error), job.in_doubt, job.unusable))
            return
        void, checksums = dict.fromkeys(range(len(self.message.segments)), ENDED), {}
        for _, each in self.members:
            if each.confirmed:
                del void[each.index]
            elif each.range is not None and each.range.error:
                void[each.index] = printable(each.range.error)
            if each.range is not None and each.range.checksum is not None:
                checksums[each.index] = each.range.checksum
        self.peer.send(TransferDone(self.number, void, checksums))

    def _objection(self, mode: str | None) -> str | None:
        buffer, message = self.peer.buffer, self.message
        if mode is None:
            return f"asked for the path {message.path}, which was not agreed"
        if mode != "read" and (buffer is None or buffer.path != message.path):
            return "asked for bytes before it registered its memory"
        stop = message.offset + sum([segment.size_bytes for segment in message.segments])
        if mode == "staged" and buffer is not None and stop > buffer.size_bytes:
            return f"asked for bytes {message.offset} to {stop}, but registered only {buffer.size_bytes}"
        return None
