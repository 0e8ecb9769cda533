"""A request's dealings with one sender rank: `specs/recv_session.toml`."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Protocol

import attrs
import msgspec

from pdfsm._events import BootstrapInfo, FailureReason
from pdfsm.fsm.record import Counts, Record, action, guard
from pdfsm.layout.pairing import ShardMapping
from pdfsm.layout.plan import Indices
from pdfsm.layout.slices import Slice, take
from pdfsm.protocol.link.context import Context
from pdfsm.protocol.link.peer import Peer, PeerOwner
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.receive.recv_range import NOTHING_READY, RecvRange
from pdfsm.protocol.receive.waiting import Waiting
from pdfsm.wire import tables
from pdfsm.wire.messages import (
    Accept,
    Address,
    BufferInfo,
    Cancel,
    ChunkReady,
    Claim,
    DstReady,
    Failure,
    Finished,
    PathRejected,
    Shard,
    format_addr,
    printable,
)
from pdfsm.wire.routes import SenderGroup

_UNPAIRED = Accept(0, None)


class Batch(Protocol):
    """What its sessions and its link know of a transfer."""

    sets: frozenset[str]
    number: int

    @property
    def slot_bytes(self) -> int: ...

    def holds_pages_of(self, session: RecvSession) -> bool: ...

    def signal(self, signal: str, fact: object = None) -> None: ...


class SenderPeer(Peer):
    __slots__ = ("backlog", "buffer", "expecting", "pp_rank", "rank", "sessions", "transfers", "waiting")

    def __init__(
        self, ctx: Context, owner: PeerOwner, group: SenderGroup, rank: int, backlog: dict[SenderPeer, None]
    ) -> None:
        """`backlog` lists the peers that have waiting sessions, in the order of their turns."""
        super().__init__(ctx, owner, ctx.draw(), group.epoch, group.addresses[rank])
        self.backlog, self.rank, self.pp_rank = backlog, rank, group.pp_rank
        self.sessions: dict[int, RecvSession] = {}
        self.waiting: Waiting[RecvSession] = Waiting()
        self.expecting: list[RecvSession] = []
        """Those that have heard of a chunk ahead since the last turn."""
        self.transfers: dict[int, Batch] = {}
        """Those that count against its share."""
        self.buffer: BufferInfo | None = None
        """Our memory, as last named to it."""

    @property
    def name(self) -> str:
        if self.info is None and self.pp_rank is not None:
            return f"sender stage {self.pp_rank} at {format_addr(self.address)}"
        return super().name

    def enqueue(self, session: RecvSession) -> None:
        last = None if session.transfers or session in self.waiting else self.waiting.newest
        self.waiting.add(session, session.source.priority)
        self.backlog[self] = None
        if last is not None and last.transfers:  # It has just had its turn, and goes on moving meanwhile.
            self.waiting.discard(last)
            self.waiting.add(last, last.source.priority)

    def show(self, buffer: BufferInfo) -> None:
        if self.buffer != buffer:
            self.buffer = buffer
            self.send(buffer)

    def fall_back(self, path: str, why: str) -> None:
        if self.terms.reject(path, why):
            self.send(PathRejected(path, printable(why)))


class SourceOwner(Request):
    """What a session knows of its request."""

    __slots__ = ("counts", "unsafe_cause")

    counts: Counts
    """Of its sessions and its pending claims."""
    unsafe_cause: str
    """Why its pages may be written even after its final event."""

    def note_unsafe(self, cause: str) -> None:
        self.unsafe_cause = cause
        self.ctx.signal(self, "unfenced")

    def mappings_for(self, session: RecvSession) -> Sequence[ShardMapping]:
        return session.peer.terms.mappings

    def objection(self, chunk: ChunkReady) -> str | None:
        return None


@attrs.define(eq=False)
class Source:
    """One room that a request claims, from every stage of its sender. It is a part of that request."""

    request: SourceOwner
    info: BootstrapInfo
    shard: Shard | None = None
    name: bytes = b""
    """Tells the request from others in the same room."""
    range: RecvRange | None = None
    priority: int = 0
    sessions: list[RecvSession] = attrs.Factory(list)
    claimed_stages: frozenset[int | None] = frozenset()
    lost: dict[int, Failure] = attrs.Factory(dict)
    """By the sender's epoch: why a claim was lost that it may have heard of."""

    @property
    def server(self) -> Address:
        return self.info.host, self.info.port


class RecvSession(Record):
    __slots__ = (
        "ahead", "answer", "chunk", "claim_id", "ctx", "mappings", "owed_bytes", "peer", "request",
        "source", "tables", "todo",
        "transfers", "unasked_bytes",
    )  # fmt: skip

    SPEC = "recv_session"
    SIGNALS = frozenset({
        "claim", "linked", "destination", "answered", "chunk_ready", "granted", "released", "placed",
        "replaced", "withdrawn", "peer_lost", "cancelled", "ended",
    })  # fmt: skip
    SETS = frozenset(
        {
            "open",
            "unanswered",
            "wanted",
            "answered",
            "parked",
            "paired",
            "started",
            "moving",
            "complete",
            "undrained",
        }
    )

    def __init__(self, source: Source, peer: SenderPeer) -> None:
        super().__init__()
        self.ctx, self.source, self.request, self.peer = peer.ctx, source, source.request, peer
        self.claim_id, self.answer, self.chunk, self.unasked_bytes = (
            peer.ctx.draw(),
            _UNPAIRED,
            NOTHING_READY,
            0,
        )
        self.mappings: Sequence[ShardMapping] = ()
        self.tables: tuple[Indices, ...] = ()
        """The sender's. There are none until the destination is offered."""
        self.todo: deque[Slice] = deque()
        self.ahead: deque[Slice] = deque()
        """What will be ready with the next chunk."""
        self.transfers: dict[Batch, None] = {}
        self.owed_bytes = 0
        """What transfers have taken, and have neither landed nor put back."""

    @property
    def is_open(self) -> bool:
        return "open" in self.sets

    def release(self) -> None:
        self.peer.sessions.pop(self.claim_id, None)
        self.transfers.clear()

    def of_its_stage(self) -> list[RecvSession]:
        return [each for each in self.source.sessions if each.peer.epoch == self.peer.epoch]

    def is_stage_unanswered(self) -> bool:
        return all("unanswered" in each.sets for each in self.of_its_stage())

    def fail(self, reason: FailureReason, problem: str) -> None:
        self.ctx.signal(self.request, "broken", self.ctx.failure(reason, problem))

    def take(self, wanted: deque[Slice], limit_bytes: int) -> tuple[list[Slice], int]:
        taken, size_bytes = take(self.mappings, wanted, limit_bytes)
        self.owed_bytes += size_bytes
        return taken, size_bytes

    def put_back(self, slices: Sequence[Slice], size_bytes: int, awaited: ChunkReady | None) -> None:
        """`awaited` is the chunk whose bytes were still being computed when they were taken."""
        self.owed_bytes -= size_bytes
        (self.ahead if awaited == self.chunk else self.todo).extendleft(reversed(slices))
        if self.todo and self.peer.is_open:
            self.peer.enqueue(self)

    def land(self, size_bytes: int, was_asked: bool) -> None:
        self.owed_bytes -= size_bytes
        self.unasked_bytes += 0 if was_asked else size_bytes
        self.ctx.signal(self.request, "landed", size_bytes)

    # Guards.

    @guard
    def has_failed(self) -> bool:
        return self.request.failure is not None

    @guard
    def is_linked(self) -> bool:
        return self.peer.info is not None

    @guard
    def is_paired(self, answer: Accept) -> bool:
        return answer.origin is not None

    @guard
    def does_not_fit(self, answer: Accept) -> bool:
        """The sender compares the caches and the model ids too, unless it knows none."""
        differs = answer.origin is not None and answer.model_id != self.request.model_id
        return differs or self.peer.terms.refusal is not None

    @guard
    def was_forgotten(self) -> bool:
        """The sender did not restart after all, so it may have ended its request over the lost link."""
        return self.peer.epoch in self.source.lost

    @guard
    def can_claim_again(self, failure: Failure) -> bool:
        return failure.reason is FailureReason.PEER_LOST and self.is_stage_unanswered()

    @guard
    def contradicts_request(self, chunk: ChunkReady) -> bool:
        return self._objection(chunk) is not None

    @guard
    def has_transfers(self) -> bool:
        return any("ahead" not in each.sets for each in self.transfers)

    @guard
    def is_complete(self) -> bool:
        is_here = self.chunk.sealed and not (self.todo or self.owed_bytes or self.request.failure)
        return is_here and (not self.answer.is_tentative or self._is_placed())

    @guard
    def is_drained(self) -> bool:
        return not any(each.holds_pages_of(self) for each in self.transfers)

    # Actions.

    @action
    def send_claim(self, claim: Claim) -> None:
        self.peer.sessions[self.claim_id] = self
        self.peer.send(claim)

    @action
    def offer_destination(self) -> None:
        """If it is there. Each of the things that it needs comes once, so it is offered once."""
        terms, wanted, watch = self.peer.terms, self.source.range, self.request.watch
        if wanted and terms.paths and (watch is None or watch.over):
            self.mappings = self.request.mappings_for(self)
            self.tables = (tables.EMPTY,) * (1 + max([each.src.group for each in self.mappings], default=0))
            wanted.watch_coverage(self.mappings)
            ours = tuple(map(tables.pack, wanted.memory.tables)) if terms.has_mode("write") else ()
            self.peer.send(DstReady(self.claim_id, ours), sum([len(each.entries) for each in ours]))

    @action
    def note_answer(self, answer: Accept) -> None:
        self.answer = answer
        for each in self.source.sessions if self._is_placed() else ():
            if each.answer.is_tentative:
                self.ctx.signal(each, "placed")

    @action
    def queue_slices(self, chunk: ChunkReady) -> None:
        wanted, before, self.chunk = self.source.range, self.chunk, chunk
        assert wanted is not None
        if chunk.tables:
            self.tables = tables.unpack(chunk.tables, self.tables)
        if chunk.last:
            wanted.settle(chunk.stop)
        if before.coming:
            for each in self.transfers:
                each.signal("ready")
            self.todo += self.ahead
            self.ahead.clear()
        about = self.peer.rank, self.mappings, self.tables
        wanted.add_slices(self.todo, *about, _once_computed(before), chunk)
        if self.todo:
            self.peer.enqueue(self)
        if chunk.coming:
            wanted.add_slices(self.ahead, *about, chunk, _once_computed(chunk))
            self.peer.expecting.append(self)
            self.peer.backlog[self.peer] = None
        if (
            wanted.is_spread
            and all(each.chunk.sealed for each in self.source.sessions)
            and (gap := wanted.gap())
        ):
            self.fail(FailureReason.REQUEST_MISMATCH, f"{gap}. Check the senders' ownership masks.")

    @action
    def send_finished(self) -> None:
        self.peer.send(Finished(self.claim_id, self.unasked_bytes))

    @action
    def send_cancel(self, fact: object) -> None:
        failure = fact if isinstance(fact, Failure) else self.request.failure
        assert failure is not None
        if len(self.request.rooms) > 1:
            # Each room is a request of its own to its sender, so one's failure is news to the others.
            failure = msgspec.structs.replace(failure, by_sender=False)
        self.peer.send(Cancel(self.claim_id, failure, self.answer.origin is None))

    @action
    def withdraw_transfers(self) -> None:
        self.peer.waiting.discard(self)
        for each in self.transfers:
            each.signal("withdrawn")

    @action
    def report_gone(self, failure: Failure) -> None:
        self.ctx.signal(self.request, "sender_gone", (self, failure))

    @action
    def report_loss(self, failure: Failure) -> None:
        self.ctx.signal(self.request, "peer_lost", failure)

    @action
    def report_cancel(self, message: Cancel) -> None:
        self.ctx.signal(self.request, "cancelled", message.failure)

    @action
    def fail_misfit(self, answer: Accept) -> None:
        failure = self.peer.terms.refusal or self.request.model_failure(self.peer, answer.model_id)
        self.ctx.signal(self.request, "broken", failure)

    @action
    def fail_lost_claim(self) -> None:
        self.report_loss(self.source.lost[self.peer.epoch])

    @action
    def fail_chunk(self, chunk: ChunkReady) -> None:
        problem = f"in room {self.source.info.room}, {self.peer.name} {self._objection(chunk)}"
        self.fail(FailureReason.REQUEST_MISMATCH, f"{problem}. Both sides must describe the same request.")

    def _is_placed(self) -> bool:
        return self.request.counts["paired"] == self.request.counts["wanted"]

    def _objection(self, chunk: ChunkReady) -> str | None:
        if self.source.range is None or not self.tables or self.answer.origin is None:
            return "announced bytes before it was asked"
        sizes = tables.sizes(chunk.tables, self.tables)
        return self.request.objection(chunk) or self.source.range.objection(
            self.mappings, sizes, self.chunk, chunk
        )


def _once_computed(chunk: ChunkReady) -> ChunkReady:
    return msgspec.structs.replace(chunk, layers=chunk.coming) if chunk.coming else chunk
