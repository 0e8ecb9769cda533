"""What every request has, whatever it moves and whichever side it is on."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from pdfsm._events import Bootstrapped, Failed, FailureReason
from pdfsm.fsm.record import Record, action, event, guard
from pdfsm.wire.messages import Failure

if TYPE_CHECKING:
    from pdfsm.protocol.node import Node

_AS_SEEN_BY_PEER = {
    FailureReason.ABORTED: FailureReason.PEER_ABORTED,
    FailureReason.CLOSED: FailureReason.PEER_LOST,
}


class Request(Record):
    __slots__ = ("failure", "fingerprint", "id", "moved_bytes", "node", "verdict")

    SIGNALS = frozenset({"registered", "computed", "abort", "cancelled", "peer_lost", "broken"})
    node: Node

    def __init__(self, node: Node, request_id: str, rooms: str, fingerprint: str | None) -> None:
        # Ranks that give one id different rooms do not mean the same request.
        super().__init__(f"{rooms} {request_id}".encode(errors="surrogatepass"))
        self.node, self.id, self.fingerprint = node, request_id, fingerprint
        self.moved_bytes = 0
        self.failure: Failure | None = None
        """Why this rank stopped. The group's choice among those is the `verdict`."""
        self.verdict: Failure | None = None

    def blame(self, reason: FailureReason, problem: str) -> None:
        self.note_failure(self.node.failure(reason, problem))

    def limit(self, name: str) -> str:
        return f"{name}={getattr(self.node.config, name):g}"

    def waiting_for(self) -> str:
        """What keeps this rank from voting for the next state, or nothing."""
        raise NotImplementedError

    def places(self) -> Sequence[Hashable]:
        """The request's rooms, as this side tells them apart."""
        raise NotImplementedError

    @guard
    def has_failed(self) -> bool:
        return self.failure is not None

    @guard
    def joins_a_collision(self) -> bool:
        """A request that collided has left its room, but counts as being there until its final event."""
        return any(place in self.node.collisions for place in self.places())

    @action
    def note_failure(self, failure: Failure) -> None:
        self.failure = self.failure or failure
        if self.failure.reason is FailureReason.ROOM_COLLISION:
            self.node.collisions.update(dict.fromkeys(self.places(), self))

    @action
    def share_the_blame(self) -> None:
        collisions = self.node.collisions
        self.failure = next(collisions[place].failure for place in self.places() if place in collisions)

    @action
    def clear_collision(self) -> None:
        for place in self.places() if self.failure else ():
            if self.node.collisions.get(place) is self:
                del self.node.collisions[place]

    @action
    def blame_abort(self, detail: str) -> None:
        self.blame(FailureReason.ABORTED, f"the request was aborted{detail and ': '}{detail}")

    @action
    def blame_stall(self) -> None:
        problem = f"no progress for {self.limit('transfer_timeout_s')}, waiting for {self.waiting_for()}"
        self.blame(FailureReason.TRANSFER_TIMEOUT, problem)

    @action
    def adopt_failure(self, failures: list[Failure]) -> None:
        """The oldest cause that arose on this side, else the oldest."""
        self.verdict = min(failures, key=lambda failure: failure.by_sender != self.node.IS_SENDER)
        self.note_failure(self.verdict)

    @action
    def blame_absent_ranks(self, ranks: list[int]) -> None:
        detail = (
            f"ranks {ranks} of the {self.node.SIDE}'s group did not register this request and room within "
            f"{self.limit('group_timeout_s')}. All ranks must register it, at about the same time."
        )
        self.adopt_failure([Failure(FailureReason.GROUP_FAILED, detail, self.node.IS_SENDER)])

    @event
    def bootstrapped(self) -> Bootstrapped:
        return Bootstrapped(self.id)

    @event
    def failed(self) -> Failed:
        assert self.verdict is not None
        reason = self.verdict.reason
        if self.verdict.by_sender != self.node.IS_SENDER:
            reason = _AS_SEEN_BY_PEER.get(reason, reason)
        return Failed(self.id, reason, self.verdict.detail)
