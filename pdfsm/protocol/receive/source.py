"""Where a request comes from: a source per room, and a session per rank of it."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import attrs
import msgspec

from pdfsm._events import BootstrapInfo, FailureReason
from pdfsm.fsm.record import Record
from pdfsm.layout.pairing import ShardMapping
from pdfsm.layout.plan import Indices
from pdfsm.layout.slices import Slice
from pdfsm.protocol.link.context import Context
from pdfsm.protocol.link.peer import Peer, PeerOwner
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.receive.recv_range import NOTHING_READY, RecvRange
from pdfsm.protocol.receive.waiting import Waiting
from pdfsm.wire.messages import (
    Address,
    BufferInfo,
    Cancel,
    ChunkReady,
    Failure,
    PathRejected,
    Shard,
    format_addr,
    printable,
)
from pdfsm.wire.routes import SenderGroup


class SenderPeer(Peer):
    __slots__ = (
        "backlog", "buffer", "foreign", "pp_rank", "rank", "sessions", "staged_bytes", "transfers", "waiting",
    )  # fmt: skip

    def __init__(
        self, ctx: Context, owner: PeerOwner, group: SenderGroup, rank: int, backlog: dict[SenderPeer, None]
    ) -> None:
        """`backlog` lists the peers that have waiting sessions, in the order of their turns."""
        super().__init__(ctx, owner, group.epoch, group.addresses[rank], group.wire)
        self.link, self.backlog, self.rank, self.foreign = ctx.draw(), backlog, rank, group.foreign
        self.pp_rank = group.pp_rank
        self.sessions: dict[int, RecvSession] = {}
        self.waiting: Waiting[RecvSession] = Waiting()
        self.transfers: dict[int, Record] = {}
        """Those that count against its share. `staged_bytes` is what they hold of a ring."""
        self.staged_bytes = 0
        self.buffer: BufferInfo | None = None
        """Our memory, as last named to it."""

    @property
    def name(self) -> str:
        if self.info is None and self.pp_rank is not None:
            return f"sender stage {self.pp_rank} at {format_addr(self.address)}"
        return super().name

    def fall_back(self, path: str, why: str) -> None:
        if self.terms.reject(path, why):
            self.send(PathRejected(path, printable(why)))


@attrs.define(eq=False)
class InFlight:
    """What transfers have of one request."""

    transfers: int = 0
    page_holds: int = 0
    unsafe: str = ""
    """Why its pages may be written even after its final event."""


@attrs.define(eq=False)
class Source:
    """One room that a request claims, from every stage of its sender."""

    request: Request
    in_flight: InFlight
    info: BootstrapInfo
    shard: Shard | None = None
    name: bytes = b""
    """Tells the request from others in the same room."""
    range: RecvRange | None = None
    priority: int = 0
    sessions: list[RecvSession] = attrs.Factory(list)
    lost: RecvSession | None = None
    """An earlier claim that was lost with its link, and that the sender may have heard of."""
    lost_epochs: frozenset[int] = frozenset()
    claimed_stages: frozenset[int | None] = frozenset()
    is_routed: bool = False
    is_superseded: bool = False

    @property
    def server(self) -> Address:
        return self.info.host, self.info.port

    def close(self, sessions: Sequence[RecvSession], failure: Failure | None = None) -> None:
        failure = failure or self.request.failure
        if failure is not None and len(self.request.rooms) > 1:
            # Each room is a request of its own to its sender, so one's failure is news to the others.
            failure = msgspec.structs.replace(failure, by_sender=False)
        for session in sessions:
            session.close(failure)


@attrs.define(eq=False)
class RecvSession:
    """A source's claim at one sender rank."""

    source: Source
    peer: SenderPeer
    claim_id: int
    fanout: int
    is_open: bool = True
    accepted: bool = False
    origin: bytes | None = None
    announced: bool = False
    mappings: Sequence[ShardMapping] = ()
    chunk: ChunkReady = NOTHING_READY
    tables: tuple[Indices, ...] = ()
    todo: deque[Slice] = attrs.Factory(deque)
    transfers: dict[Record, None] = attrs.Factory(dict)
    unasked_bytes: int = 0
    finished: bool = False
    failure: Failure | None = None

    def signal(self, signal: str, fact: object = None) -> None:
        self.peer.ctx.signal(self.source.request, signal, fact)

    def fail(self, reason: FailureReason, problem: str) -> None:
        self.signal("broken", self.peer.ctx.failure(reason, problem))

    def want(self, slices: Sequence[Slice]) -> None:
        """Layers that pile up while transfers are in flight become one slice."""
        for each in slices:
            if self.todo and (joined := self.todo[-1].joined(each)) is not None:
                self.todo[-1] = joined
            else:
                self.todo.append(each)
        if self.todo and self.is_open and self.peer.is_open:
            waiting = self.peer.waiting
            last = None if self in waiting or self.transfers else waiting.newest
            waiting.add(self, self.source.priority)
            self.peer.backlog[self.peer] = None
            if last is not None and last.transfers:
                # It has just had its turn, and goes on moving meanwhile.
                waiting.discard(last)
                waiting.add(last, last.source.priority)

    def close(self, failure: Failure | None) -> None:
        listening = self.peer.sessions.pop(self.claim_id, None) is not None
        # Closing after the work is done is no news that should fail anyone.
        if listening and failure and not (self.finished and failure.reason is FailureReason.CLOSED):
            self.peer.send(Cancel(self.claim_id, failure))
        if self.is_open:
            self.is_open = False
            self.peer.waiting.discard(self)
            for transfer in list(self.transfers):
                self.peer.ctx.signal(transfer, "withdrawn")
