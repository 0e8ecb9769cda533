"""One receiver rank's claim on one room: `specs/send_session.toml`."""

from __future__ import annotations

from typing import Protocol

import attrs

from pdfsm.fsm.record import Counts, Record, action
from pdfsm.layout.plan import Indices
from pdfsm.protocol.link.context import Context
from pdfsm.protocol.link.peer import Peer, PeerOwner
from pdfsm.protocol.link.request import Request
from pdfsm.wire import tables
from pdfsm.wire.messages import (
    Accept,
    BufferInfo,
    Cancel,
    ChunkReady,
    Claim,
    DstReady,
    Failure,
    Finished,
    PeerInfo,
)


class ReceiverPeer(Peer):
    __slots__ = ("buffer", "sessions")

    info: PeerInfo

    def __init__(self, ctx: Context, owner: PeerOwner, link: int, info: PeerInfo) -> None:
        super().__init__(ctx, owner, link, info.epoch, info.address)
        self.nonce, self.received = ctx.draw(), 1
        self.sessions: dict[int, SendSession] = {}
        self.buffer: BufferInfo | None = None

    def note_buffer(self, buffer: BufferInfo) -> None:
        self.buffer = buffer


class SessionOwner(Protocol):
    """The room of a claim. A later use of the same number is another room."""

    request: Request | None

    @property
    def is_tentative(self) -> bool: ...

    def signal(self, signal: str, fact: object = None) -> None: ...


@attrs.frozen(eq=False)
class Withdrawal:
    claimant: Claimant
    failure: Failure
    is_unpaired: bool = False


class SendSession(Record):
    __slots__ = ("claim", "claimant", "ctx", "peer", "room", "tables")

    SPEC = "send_session"
    SIGNALS = frozenset(
        {"counted", "parked", "accepted", "dst_ready", "finished", "cancelled", "peer_lost", "ended"}
    )
    SETS = frozenset({"open", "accepted", "ready", "finished"})

    def __init__(self, peer: ReceiverPeer, claim: Claim) -> None:
        super().__init__()
        self.ctx, self.peer, self.claim = peer.ctx, peer, claim
        self.tables: tuple[Indices, ...] = ()

    def join(self, room: SessionOwner, claimant: Claimant) -> None:
        self.room, self.claimant = room, claimant
        self.ctx.start(self, "counted", None, claimant.counts)

    def reject(self, failure: Failure | None) -> None:
        self.ctx.start(self, "ended", failure)

    def release(self) -> None:
        self.peer.sessions.pop(self.claim.claim_id, None)

    @action
    def listen(self) -> None:
        self.peer.sessions[self.claim.claim_id] = self

    @action
    def send_parked(self) -> None:
        self.peer.send(Accept(self.claim.claim_id, None))

    @action
    def send_accept(self, request: Request) -> None:
        self.parent = request
        self.peer.send(Accept(self.claim.claim_id, request.digest, request.model_id, self.room.is_tentative))

    @action
    def send_cancel(self, failure: Failure | None) -> None:
        if failure is not None:
            self.peer.send(Cancel(self.claim.claim_id, failure))

    @action
    def note_tables(self, message: DstReady) -> None:
        self.tables = tables.unpack(message.tables)

    @action
    def report_ready(self) -> None:
        if (request := self.room.request) is not None:
            self.ctx.signal(request, "dst_ready")

    @action
    def report_finished(self, message: Finished) -> None:
        if (request := self.room.request) is not None:
            request.add_moved(message.unasked_bytes)
        if self.room.is_tentative:
            self.room.signal("served")

    @action
    def report_cancel(self, message: Cancel) -> None:
        self.room.signal("cancelled", Withdrawal(self.claimant, message.failure, message.is_unpaired))

    @action
    def report_loss(self, failure: Failure) -> None:
        self.room.signal("peer_lost", Withdrawal(self.claimant, failure))


class Claimant:
    """One receiver's request: its claims from every rank of every stage, and what they have been told."""

    __slots__ = ("announced", "counts", "failure", "fanouts", "peers", "request", "sessions", "shown", "size")

    def __init__(self, request: bytes) -> None:
        self.request = request
        self.failure: Failure | None = None
        self.counts: Counts = dict.fromkeys(SendSession.SETS, 0)
        self.sessions: list[SendSession] = []
        self.peers: dict[int, list[ReceiverPeer]] = {}
        self.fanouts: dict[int, int] = {}
        """Both are by stage."""
        self.size = -1
        """How many sessions it must have, once all of them are here and their stages leave no gap."""
        self.announced: ChunkReady | None = None
        self.shown: tuple[int, bool] | None = None
        """`stop` and `last` of the chunk whose page tables it has."""

    @property
    def names(self) -> list[bytes]:
        """One for each stage that has claimed, and the same on every sender rank."""
        return [b"%d %b" % (peers[0].epoch, self.request) for _, peers in sorted(self.peers.items())]

    @property
    def infos(self) -> list[PeerInfo]:
        """One for each stage that has claimed."""
        return [peers[0].info for peers in self.peers.values()]

    @property
    def is_complete(self) -> bool:
        if self.size > 0:
            return True
        stages = self.infos[0].pp_size
        return len(self.peers) == stages and sum(map(len, self.peers.values())) == sum(self.fanouts.values())

    @property
    def may_be_reading(self) -> bool:
        agreed = (caps for peers in self.peers.values() for peer in peers for caps in peer.terms.agreed)
        return self.announced is not None and any(caps.mode == "read" for caps in agreed)

    def is_all(self, states: str) -> bool:
        return self.counts[states] == self.size

    def admits(self, session: SendSession) -> bool:
        """Whether the claim can belong to the same request as those before it."""
        info, claim = session.peer.info, session.claim
        if (claim.request, info.pp_size) != (self.request, self.infos[0].pp_size):
            return False
        peers = self.peers.get(info.pp_rank)
        return peers is None or (
            (info.epoch, claim.fanout) == (peers[0].epoch, self.fanouts[info.pp_rank])
            and len(peers) < claim.fanout
            and all(each.address != info.address for each in peers)
        )

    def has_made(self, session: SendSession) -> bool:
        """Whether the claim is this request's, as when it claims again over a new link."""
        peers = self.peers.get(session.peer.info.pp_rank)
        return session.claim.request == self.request and bool(peers and peers[0].epoch == session.peer.epoch)

    def add(self, session: SendSession) -> None:
        stage, claim = session.peer.info.pp_rank, session.claim
        self.peers.setdefault(stage, []).append(session.peer)
        self.fanouts[stage] = claim.fanout
        self.sessions.append(session)
        # If its stages leave a gap in another sender stage, that one names the layers. This one only waits.
        if self.is_complete and claim.buffers in (
            0,
            sum([len(i.layout.buffers) for i in self.infos if i.layout]),
        ):
            self.size = sum(self.fanouts.values())

    def close(self, failure: Failure | None) -> None:
        self.failure = self.failure or failure
        sessions, self.sessions = self.sessions, []
        for session in sessions:
            if "open" in session.sets:
                session.ctx.signal(session, "ended", self.failure)
