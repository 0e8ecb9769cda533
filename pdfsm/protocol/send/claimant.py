"""Who claims a room: a session per receiver rank, and a claimant per receiver's request."""

from __future__ import annotations

from typing import Protocol

import attrs

from pdfsm._events import FailureReason
from pdfsm.layout.buffers import Layout
from pdfsm.layout.plan import Indices
from pdfsm.protocol.link.context import Context
from pdfsm.protocol.link.peer import Peer, PeerOwner
from pdfsm.protocol.link.request import Request
from pdfsm.wire.messages import BufferInfo, Cancel, Claim, Failure, PeerInfo


class ReceiverPeer(Peer):
    __slots__ = ("buffer", "sessions")

    def __init__(self, ctx: Context, owner: PeerOwner, link: int, info: PeerInfo) -> None:
        super().__init__(ctx, owner, info.epoch, info.address, info.wire)
        self.link, self.nonce, self.received = link, ctx.draw(), 1
        self.sessions: dict[int, SendSession] = {}
        self.buffer: BufferInfo | None = None


class SessionOwner(Protocol):
    """The room of a claim. A later use of the same number is another room."""

    request: Request | None

    def signal(self, signal: str, fact: object = None) -> None: ...


@attrs.define(eq=False)
class SendSession:
    """One receiver rank's claim on one room."""

    peer: ReceiverPeer
    claim: Claim
    room: SessionOwner = attrs.field(init=False)
    claimant: Claimant = attrs.field(init=False)
    ready: bool = False
    tables: tuple[Indices, ...] = ()
    finished: bool = False
    failure: Failure | None = None

    def close(self, failure: Failure | None) -> None:
        is_open = self.peer.sessions.pop(self.claim.claim_id, None) is not None
        # Closing after the work is done is no news that should fail anyone.
        if is_open and failure and not (self.finished and failure.reason is FailureReason.CLOSED):
            self.peer.send(Cancel(self.claim.claim_id, failure))


@attrs.define(eq=False)
class _Stage:
    epoch: int
    fanout: int
    layout: Layout | None
    ranks: set[int] = attrs.Factory(set)


@attrs.define(eq=False)
class Claimant:
    """The claims of one receiver's request, from every rank of every pipeline stage."""

    request: bytes
    pp_size: int
    failure: Failure | None = None
    stages: dict[int, _Stage] = attrs.Factory(dict)
    sessions: list[SendSession] = attrs.Factory(list)
    count: int = 0
    is_complete: bool = False

    @property
    def name(self) -> bytes:
        """The same on every sender rank, once it is complete."""
        return b"%d %b" % (self.stages[0].epoch, self.request)

    def admits(self, session: SendSession) -> bool:
        """Whether the claim can belong to the same request as those before it."""
        info, claim = info_of(session), session.claim
        if (claim.request, info.pp_size) != (self.request, self.pp_size):
            return False
        stage = self.stages.get(info.pp_rank)
        return stage is None or (
            (info.epoch, claim.fanout) == (stage.epoch, stage.fanout)
            and len(stage.ranks) < stage.fanout
            and info.rank not in stage.ranks
        )

    def has_made(self, session: SendSession) -> bool:
        """Whether the claim is this request's, as when it claims again over a new link."""
        info = info_of(session)
        stage = self.stages.get(info.pp_rank)
        return session.claim.request == self.request and stage is not None and stage.epoch == info.epoch

    def add(self, session: SendSession) -> None:
        info, stages = info_of(session), self.stages
        if info.pp_rank not in stages:
            stages[info.pp_rank] = _Stage(info.epoch, session.claim.fanout, info.layout)
        stages[info.pp_rank].ranks.add(info.rank)
        session.claimant, self.count = self, self.count + 1
        self.sessions.append(session)
        self.is_complete = len(stages) == self.pp_size and self.count == sum(
            [stage.fanout for stage in stages.values()]
        )

    def close(self, failure: Failure | None) -> None:
        self.failure = self.failure or failure
        sessions, self.sessions = self.sessions, []
        for session in sessions:
            session.close(self.failure)


def info_of(session: SendSession) -> PeerInfo:
    assert session.peer.info is not None
    return session.peer.info
