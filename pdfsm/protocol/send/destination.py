"""Where a request goes: a destination per receiver group, and a session per rank of it."""

from __future__ import annotations

import attrs

from pdfsm._events import FailureReason
from pdfsm.layout.plan import Indices
from pdfsm.protocol.link.context import Context
from pdfsm.protocol.link.peer import Peer, PeerOwner
from pdfsm.wire.messages import BufferInfo, Cancel, Claim, Failure, PeerInfo


class ReceiverPeer(Peer):
    __slots__ = ("buffer", "sessions")

    def __init__(self, ctx: Context, owner: PeerOwner, link: int, info: PeerInfo) -> None:
        super().__init__(ctx, owner, info.epoch, info.address, info.wire)
        self.link, self.nonce, self.received = link, ctx.draw(), 1
        self.sessions: dict[int, SendSession] = {}
        self.buffer: BufferInfo | None = None


@attrs.define(eq=False)
class SendSession:
    """One receiver rank's claim on one room."""

    peer: ReceiverPeer
    claim: Claim
    ready: bool = False
    tables: tuple[Indices, ...] = ()
    finished: bool = False
    failure: Failure | None = None

    @property
    def rank(self) -> int:
        assert self.peer.info is not None
        return self.peer.info.rank

    def close(self, failure: Failure | None) -> None:
        is_open = self.peer.sessions.pop(self.claim.claim_id, None) is not None
        # Closing after the work is done is no news that should fail anyone.
        if is_open and failure and not (self.finished and failure.reason is FailureReason.CLOSED):
            self.peer.send(Cancel(self.claim.claim_id, failure))


@attrs.define(eq=False)
class Destination:
    """The claims of one receiver group's request."""

    sessions: list[SendSession] = attrs.Factory(list)
    ranks: set[int] = attrs.Factory(set)
    epoch: int = 0
    fanout: int = -1

    @property
    def is_complete(self) -> bool:
        return len(self.ranks) == self.fanout

    def add(self, session: SendSession) -> None:
        self.epoch, self.fanout = session.peer.epoch, session.claim.fanout
        self.ranks.add(session.rank)
        self.sessions.append(session)

    def admits(self, session: SendSession) -> bool:
        """Whether the claim can belong to the same request as those before it."""
        alike = (session.peer.epoch, session.claim.fanout) == (self.epoch, self.fanout)
        return not self.ranks or (alike and not self.is_complete and session.rank not in self.ranks)
