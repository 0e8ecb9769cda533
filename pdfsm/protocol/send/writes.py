"""Serves a receiver's transfers. Each is one write, of which every request vouches for its own segment."""

from __future__ import annotations

import attrs

from pdfsm.protocol.link.commands import Checksum, Job, Write
from pdfsm.protocol.link.context import Context
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.send.claimant import ReceiverPeer
from pdfsm.protocol.send.request import ENDED, RequestedSegment
from pdfsm.wire.messages import (
    PROBE_CLAIM,
    Descriptor,
    TransferDone,
    TransferFailed,
    TransferRequest,
    printable,
)


@attrs.define(eq=False)
class _Batch:
    peer: ReceiverPeer
    message: TransferRequest
    descriptor: Descriptor | None
    """Where to write. After a read there is nothing to write."""
    members: list[tuple[Request, RequestedSegment]] = attrs.Factory(list)


class Writes:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self.batches: dict[Job, _Batch] = {}

    def serve(self, peer: ReceiverPeer, message: TransferRequest) -> None:
        mode = next((caps.mode for caps in peer.terms.agreed if caps.path == message.path), None)
        batch = _Batch(peer, message, peer.buffer.descriptor if peer.buffer and mode != "read" else None)
        objection, offset = _objection(peer, message, mode), message.offset
        for index, segment in enumerate(message.segments):
            session = peer.sessions.get(segment.claim_id)
            request = session.room.request if session else None
            if session is not None and request is not None:
                requested = RequestedSegment(
                    session, segment, index, offset if mode == "staged" else None, objection
                )
                batch.members.append((request, requested))
                self._ctx.signal(request, "requested", requested)
            offset += segment.size_bytes
        ranges = [each.range for _, each in batch.members if each.range is not None]
        job = Checksum(peer.link, message.number, ranges)
        if ranges and peer.terms.verify:
            self._start(job, batch)
        else:
            self._write(job, batch)

    def completed(self, job: Job) -> None:
        batch = self.batches.pop(job)
        if isinstance(job, Checksum) and job.error is None and batch.peer.is_open:
            self._write(job, batch)
        else:
            self._answer(job, batch)

    def _start(self, job: Job, batch: _Batch) -> None:
        self.batches[job] = batch
        self._ctx.command(job)

    def _write(self, job: Job, batch: _Batch) -> None:
        buffer = batch.peer.buffer
        if buffer is not None and buffer.path == batch.message.path and buffer.descriptor != batch.descriptor:
            job.error = "the peer has replaced its memory"  # It fenced while the checksums were taken.
            self._answer(job, batch)
        elif (
            job.ranges or batch.message.segments[0].claim_id == PROBE_CLAIM
        ) and batch.descriptor is not None:
            self._start(Write(job.link, job.number, job.ranges, batch.message.path, batch.descriptor), batch)
        else:
            self._answer(job, batch)

    def _answer(self, job: Job, batch: _Batch) -> None:
        for each in job.ranges:
            each.error = each.error or job.error
        void = dict.fromkeys(range(len(batch.message.segments)), ENDED)
        for request, requested in batch.members:
            self._ctx.signal(request, "written", requested)
            if requested.confirmed:
                del void[requested.index]
            elif requested.range is not None and requested.range.error:
                void[requested.index] = printable(requested.range.error)
        if job.error is not None:
            batch.peer.send(TransferFailed(job.number, printable(job.error), job.in_doubt, job.unusable))
        else:
            checksums = {each.index: each.checksum for each in job.ranges if each.checksum is not None}
            batch.peer.send(TransferDone(job.number, void, checksums))


def _objection(peer: ReceiverPeer, message: TransferRequest, mode: str | None) -> str | None:
    if mode is None:
        return f"asked for the path {message.path}, which was not agreed"
    if mode != "read" and (peer.buffer is None or peer.buffer.path != message.path):
        return "asked for bytes before it registered its memory"
    stop = message.offset + sum([segment.size_bytes for segment in message.segments])
    if mode == "staged" and peer.buffer is not None and stop > peer.buffer.size_bytes:
        return f"asked for bytes {message.offset} to {stop}, but registered only {peer.buffer.size_bytes}"
    return None
