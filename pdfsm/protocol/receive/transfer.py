"""One batch of bytes from one sender rank: `specs/transfer.toml`."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from pdfsm._events import FailureReason
from pdfsm.fsm.record import Record, action, guard
from pdfsm.layout.slices import Slice
from pdfsm.protocol.link.commands import Checksum, Job, Range, Read, Scatter
from pdfsm.protocol.receive.recv_buffer import RecvBuffer
from pdfsm.protocol.receive.session import RecvSession, SenderPeer
from pdfsm.wire.messages import ChunkReady, Segment, TransferDone, TransferFailed, TransferRequest


@attrs.define(eq=False)
class RecvSegment:
    """One session's part of a transfer."""

    session: RecvSession
    slices: Sequence[Slice]
    size_bytes: int
    awaited: ChunkReady | None = None
    """The chunk that was still being computed when it was cut."""
    error: tuple[FailureReason, str] | None = None
    checksum: int | None = None
    """The sender's."""


class Transfer(Record):
    """It alone holds slots and pages. Whoever needs to know asks it."""

    __slots__ = (
        "buffer", "caps", "ctx", "job", "number", "offset", "page_holds", "peer", "segments", "size_bytes",
        "stops",
    )  # fmt: skip

    SPEC = "transfer"
    SIGNALS = frozenset({
        "granted", "reserved", "ready", "done", "failed", "copied", "withdrawn", "peer_lost", "fencing",
        "fenced",
        "unfenced",
    })  # fmt: skip
    SETS = frozenset({"ahead", "in_doubt"})

    def __init__(self, peer: SenderPeer, buffer: RecvBuffer | None, segments: list[RecvSegment]) -> None:
        super().__init__()
        self.ctx, self.peer, self.caps, self.buffer = peer.ctx, peer, peer.terms.paths[0], buffer
        self.segments, self.size_bytes = segments, sum([each.size_bytes for each in segments])
        self.number, self.stops = peer.ctx.draw(), 0
        self.offset: int | None = None
        self.page_holds: dict[RecvSession, None] | None = None
        self.job: Job | None = None
        """Its latest."""
        peer.transfers[self.number] = self
        for each in segments:
            each.session.transfers[self] = None

    @property
    def slot_bytes(self) -> int:
        return 0 if self.offset is None else self.size_bytes

    def holds_pages_of(self, session: RecvSession) -> bool:
        return session in (self.page_holds or ())

    def signal(self, signal: str, fact: object = None) -> None:
        self.ctx.signal(self, signal, fact)

    def release(self) -> None:
        self.peer.transfers.pop(self.number, None)
        self._unexpose()
        self.job = None
        for each in self.segments:
            each.session.transfers.pop(self, None)
            self.ctx.signal(each.session, "released")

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
        return not self._wanted()

    @guard
    def has_ended_request(self) -> bool:
        return len(self._wanted()) < len(self.segments)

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

    @action
    def free_slot(self) -> None:
        if self.offset is not None and self.buffer is not None and self.buffer.ring is not None:
            self.buffer.ring.give_back(self.offset)
        self.offset = None

    @action
    def hold_pages(self) -> None:
        """The pages of a request that has ended may be the host's again, so only the others are touched."""
        if self.page_holds is None:
            self.page_holds = {each.session: None for each in self._wanted()}

    @action
    def release_pages(self) -> None:
        sessions, self.page_holds = self.page_holds or (), None
        for session in sessions:
            if "open" not in session.sets:
                self.ctx.signal(session, "released")

    @action
    def retire(self) -> None:
        """No answer counts any more, yet the write may land."""
        assert self.buffer is not None
        self.peer.transfers.pop(self.number, None)
        self.ctx.signal(self.buffer, "retired")

    @action
    def fence(self) -> None:
        assert self.buffer is not None
        self.ctx.signal(self.buffer, "fence")

    @action
    def report_unsafe_pages(self) -> None:
        what, why = ("write", self.buffer.error) if self.buffer else ("read", "it could not be cancelled")
        for session in self.page_holds or ():
            problem = f"a {what} from {self.peer.name} over the {self.caps.path} path may still land"
            session.request.note_unsafe(f"{problem}, as {why}")

    # Moving bytes.

    @action
    def post(self) -> None:
        peer, buffer = self.peer, self.buffer
        if buffer is not None and buffer.info is not None:
            buffer.exposed[self] = self.size_bytes
            peer.show(buffer.info)
        segments = [
            Segment(each.session.claim_id, each.size_bytes, tuple(each.slices)) for each in self.segments
        ]
        bulk_bytes = sum([32 + len(each.listed) for segment in segments for each in segment.slices])
        peer.send(TransferRequest(self.number, self.caps.path, self.offset or 0, tuple(segments)), bulk_bytes)

    @action
    def note_answer(self, answer: TransferDone) -> None:
        self._unexpose()
        for index, each in enumerate(self.segments):
            each.checksum = answer.checksums.get(index)
            if index in answer.void:
                each.error = FailureReason.TRANSPORT_ERROR, self._write_problem(answer.void[index])

    @action
    def plan(self) -> None:
        self.peer.connections.submit(self._read_job(), "foreseen")

    @action
    def read(self) -> None:
        self.stops = min([each.session.chunk.stops for each in self.segments])
        self.peer.connections.submit(self.job if self.job and self.page_holds else self._read_job())

    @action
    def fence_reads(self) -> None:
        for each in self.peer.transfers.values():
            if isinstance(each, Transfer) and each.is_read():
                each.signal("fencing")

    @action
    def cancel_read(self) -> None:
        assert self.job is not None and self.job.connection is not None
        self.job.is_cancelled = True
        self.ctx.signal(self.job.connection, "cancelled", self.job)

    @action
    def scatter(self) -> None:
        self.job = Scatter(self, self.peer.link, self._ranges(), self.caps.path)
        self.ctx.command(self.job)

    @action
    def checksum(self) -> None:
        self.job = Checksum(self, self.peer.link, self._ranges())
        self.ctx.command(self.job)

    @action
    def compare_checksums(self, job: Job) -> None:
        self._note_copy()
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
    def report_start(self) -> None:
        for each in self.segments:
            if "moving" not in each.session.sets:
                self.ctx.signal(each.session, "granted")

    @action
    def count(self, fact: TransferDone | Job) -> None:
        self._note_copy()
        for each in self._wanted():
            if each.error is not None:
                each.session.fail(*each.error)
            else:
                each.session.land(each.size_bytes, not isinstance(fact, Read))

    @action
    def requeue(self) -> None:
        for each in self._wanted():
            each.session.put_back(each.slices, each.size_bytes, each.awaited)

    @action
    def fall_back(self, outcome: TransferFailed | Job) -> None:
        why = f"sender {outcome.why}" if isinstance(outcome, TransferFailed) else f"receiver {outcome.error}"
        self.peer.fall_back(self.caps.path, f"on the {why}")

    @action
    def fail_write(self, answer: TransferFailed) -> None:
        for each in self._wanted():
            each.session.fail(FailureReason.TRANSPORT_ERROR, self._write_problem(answer.why))

    @action
    def fail_copy(self, job: Job) -> None:
        for each in self._wanted():
            each.session.fail(FailureReason.TRANSPORT_ERROR, self._copy_problem(job.error))

    def _wanted(self) -> list[RecvSegment]:
        return [each for each in self.segments if "open" in each.session.sets]

    def _read_job(self) -> Job:
        assert self.peer.info is not None
        path = self.caps.path
        self.job = Read(self, self.peer.link, self._ranges(), path, self.peer.info.readable[path])
        return self.job

    def _ranges(self) -> list[Range]:
        self._note_copy()
        ranges, offset, is_read = [], self.offset or 0, self.is_read()
        for index, each in enumerate(self.segments):
            session, wanted = each.session, each.session.source.range
            if "open" in session.sets and wanted is not None and each.error is None:
                remote = session.tables if is_read else offset
                ranges.append(
                    Range(index, session.mappings, each.slices, each.size_bytes, wanted.memory, remote)
                )
            offset += each.size_bytes
        return ranges

    def _note_copy(self) -> None:
        for each in self.job.ranges if self.job else ():
            if each.error is not None:
                self.segments[each.index].error = (
                    FailureReason.TRANSPORT_ERROR,
                    self._copy_problem(each.error),
                )

    def _unexpose(self) -> None:
        if self.buffer is not None:
            self.buffer.exposed.pop(self, None)

    def _write_problem(self, why: str) -> str:
        return f"{self.peer.name} could not write over the {self.caps.path} path: {why}"

    def _copy_problem(self, why: str | None) -> str:
        return f"bytes from {self.peer.name} could not be copied: {why}"
