"""One batch of bytes from one sender rank: `specs/transfer.toml`."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from pdfsm._events import FailureReason
from pdfsm.fsm.record import Record, action, guard
from pdfsm.layout.slices import Slice
from pdfsm.protocol.link.commands import CancelJob, Checksum, Job, Range, Read, Scatter
from pdfsm.protocol.receive.recv_buffer import RecvBuffer
from pdfsm.protocol.receive.source import RecvSession, SenderPeer
from pdfsm.wire.messages import Segment, TransferDone, TransferFailed, TransferRequest


@attrs.define(eq=False)
class RecvSegment:
    """One session's part of a transfer."""

    session: RecvSession
    slices: Sequence[Slice]
    size_bytes: int
    error: tuple[FailureReason, str] | None = None
    checksum: int | None = None
    """The sender's."""


class Transfer(Record):
    __slots__ = (
        "asked", "buffer", "caps", "copying", "ctx", "number", "offset", "page_holds", "peer", "segments",
        "size_bytes", "stops",
    )  # fmt: skip

    SPEC = "transfer"
    SIGNALS = frozenset(
        {"granted", "done", "failed", "copied", "withdrawn", "peer_lost", "fencing", "fenced", "unfenced"}
    )

    def __init__(
        self,
        peer: SenderPeer,
        buffer: RecvBuffer | None,
        segments: list[RecvSegment],
        copying: dict[Job, Transfer],
    ) -> None:
        """`copying` tells whose job has completed."""
        super().__init__()
        self.ctx, self.peer, self.caps, self.buffer = peer.ctx, peer, peer.terms.paths[0], buffer
        self.segments, self.size_bytes = segments, sum([each.size_bytes for each in segments])
        self.number, self.copying, self.asked = peer.ctx.draw(), copying, False
        self.stops = min([each.session.chunk.stops for each in segments])
        self.offset: int | None = None
        self.page_holds: list[RecvSession] | None = None
        peer.transfers[self.number] = self
        for each in segments:
            each.session.transfers[self] = None
            each.session.source.in_flight.transfers += 1

    def holds(self) -> set[str]:
        """What it really keeps from others, which must be what its state says."""
        held = {"slot": self.offset, "pages": self.page_holds}
        return {name for name, value in held.items() if value is not None}

    def release(self) -> None:
        self._leave_peer()
        self._unexpose()
        for each in self.segments:
            del each.session.transfers[self]
            each.session.source.in_flight.transfers -= 1

    # Guards.

    @guard
    def is_staged(self) -> bool:
        return self.caps.mode == "staged"

    @guard
    def is_read(self) -> bool:
        return self.caps.mode == "read"

    @guard
    def verifies(self) -> bool:
        return self.peer.terms.verify

    @guard
    def is_unwanted(self) -> bool:
        return not any(each.session.is_open for each in self.segments)

    @guard
    def has_ended_request(self) -> bool:
        return not all(each.session.is_open for each in self.segments)

    @guard
    def copy_failed(self, job: Job) -> bool:
        return job.error is not None

    @guard
    def source_was_held(self, job: Job) -> bool:
        """If no request has stopped on the sender since it announced these, then none of these has."""
        return job.stops is not None and job.stops <= self.stops

    @guard
    def may_still_land(self, answer: TransferFailed) -> bool:
        return answer.in_doubt

    @guard
    def can_fall_back(self, outcome: TransferFailed | Job) -> bool:
        return outcome.unusable and self.peer.terms.can_reject(self.caps.path)

    # Memory.

    @action
    def take_slot(self) -> None:
        assert self.buffer is not None and self.buffer.ring is not None
        self.offset = self.buffer.ring.take(self.size_bytes)
        self.peer.staged_bytes += self.size_bytes

    @action
    def free_slot(self) -> None:
        if self.offset is not None and self.buffer is not None and self.buffer.ring is not None:
            self.buffer.ring.give_back(self.offset)
            self.peer.staged_bytes -= self.size_bytes if self.number in self.peer.transfers else 0
        self.offset = None

    @action
    def hold_pages(self) -> None:
        """The pages of a request that has ended may be the host's again, so only the others are touched."""
        if self.page_holds is None:
            self.page_holds = [each.session for each in self.segments if each.session.is_open]
            for session in self.page_holds:
                session.source.in_flight.page_holds += 1

    @action
    def release_pages(self) -> None:
        sessions, self.page_holds = self.page_holds or [], None
        for session in sessions:
            session.source.in_flight.page_holds -= 1
            if not session.is_open:
                session.signal("released")

    @action
    def retire(self) -> None:
        """No answer counts any more, yet the write may land."""
        assert self.buffer is not None
        self._leave_peer()
        self.buffer.retire(self.size_bytes)

    @action
    def fence(self) -> None:
        assert self.buffer is not None
        self.ctx.signal(self.buffer, "fence")

    @action
    def report_unsafe_pages(self) -> None:
        what, why = ("write", self.buffer.error) if self.buffer else ("read", "it could not be cancelled")
        for session in self.page_holds or ():
            problem = f"a {what} from {self.peer.name} over the {self.caps.path} path may still land"
            session.source.in_flight.unsafe = f"{problem}, as {why}"
            session.signal("unfenced")

    # Moving bytes.

    @action
    def post(self) -> None:
        peer, buffer = self.peer, self.buffer
        if buffer is not None and buffer.info is not None:
            buffer.exposed[self] = None
            if peer.buffer != buffer.info:
                peer.buffer = buffer.info
                peer.send(buffer.info)
        segments = [
            Segment(each.session.claim_id, each.size_bytes, tuple(each.slices)) for each in self.segments
        ]
        bulk_bytes = sum([32 + len(each.listed) for segment in segments for each in segment.slices])
        peer.send(TransferRequest(self.number, self.caps.path, self.offset or 0, tuple(segments)), bulk_bytes)
        self.asked = True

    @action
    def note_answer(self, answer: TransferDone) -> None:
        self._unexpose()
        for index, each in enumerate(self.segments):
            each.checksum = answer.checksums.get(index)
            if index in answer.void:
                each.error = FailureReason.TRANSPORT_ERROR, self._write_problem(answer.void[index])

    @action
    def read(self) -> None:
        assert self.peer.info is not None
        path = self.caps.path
        self._start(Read(self.peer.link, self.number, self._ranges(), path, self.peer.info.readable[path]))

    @action
    def fence_reads(self) -> None:
        for job, transfer in self.copying.items():
            if isinstance(job, Read) and job.link == self.peer.link:
                self.ctx.signal(transfer, "fencing")

    @action
    def cancel_read(self) -> None:
        self.ctx.command(CancelJob(next(job for job, owner in self.copying.items() if owner is self)))

    @action
    def scatter(self) -> None:
        self._start(Scatter(self.peer.link, self.number, self._ranges(), self.caps.path))

    @action
    def checksum(self) -> None:
        self._start(Checksum(self.peer.link, self.number, self._ranges()))

    def note_copy(self, job: Job) -> None:
        for each in job.ranges:
            if each.error is not None:
                self.segments[each.index].error = (
                    FailureReason.TRANSPORT_ERROR,
                    self._copy_problem(each.error),
                )

    @action
    def compare_checksums(self, job: Job) -> None:
        for each in job.ranges:
            segment = self.segments[each.index]
            if segment.error is None and each.checksum != segment.checksum:
                segment.error = (
                    FailureReason.CHECKSUM_MISMATCH,
                    f"{each.size_bytes} bytes had the checksum {segment.checksum} on {self.peer.name} and "
                    f"have {each.checksum} here. Check the link, and that no host writes pages in transfer.",
                )

    # Telling the requests.

    @action
    def count(self) -> None:
        for each in self._wanted():
            if each.error is not None:
                each.session.fail(*each.error)
            else:
                each.session.unasked_bytes += 0 if self.asked else each.size_bytes
                each.session.signal("landed", each)

    @action
    def requeue(self) -> None:
        for each in self._wanted():
            each.session.todo.extendleft(reversed(each.slices))
            each.session.want(())
            each.session.signal("released")

    @action
    def fall_back(self, outcome: TransferFailed | Job) -> None:
        why = outcome.why if isinstance(outcome, TransferFailed) else outcome.error
        self.peer.fall_back(self.caps.path, f"on the {'sender' if self.asked else 'receiver'} {why}")

    @action
    def fail_write(self, answer: TransferFailed) -> None:
        for each in self._wanted():
            each.session.fail(FailureReason.TRANSPORT_ERROR, self._write_problem(answer.why))

    @action
    def fail_copy(self, job: Job) -> None:
        for each in self._wanted():
            each.session.fail(FailureReason.TRANSPORT_ERROR, self._copy_problem(job.error))

    def _wanted(self) -> list[RecvSegment]:
        return [each for each in self.segments if each.session.is_open]

    def _ranges(self) -> list[Range]:
        ranges, offset = [], self.offset or 0
        for index, each in enumerate(self.segments):
            session, wanted = each.session, each.session.source.range
            if session.is_open and wanted is not None and each.error is None:
                remote = session.tables if self.is_read() else offset
                ranges.append(
                    Range(index, session.mappings, each.slices, each.size_bytes, wanted.memory, remote)
                )
            offset += each.size_bytes
        return ranges

    def _start(self, job: Job) -> None:
        self.copying[job] = self
        self.ctx.command(job)

    def _leave_peer(self) -> None:
        if self.peer.transfers.pop(self.number, None) is not None and self.offset is not None:
            self.peer.staged_bytes -= self.size_bytes

    def _unexpose(self) -> None:
        if self.buffer is not None:
            self.buffer.exposed.pop(self, None)

    def _write_problem(self, why: str) -> str:
        return f"{self.peer.name} could not write over the {self.caps.path} path: {why}"

    def _copy_problem(self, why: str | None) -> str:
        return f"bytes from {self.peer.name} could not be copied: {why}"
