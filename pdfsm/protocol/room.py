"""Where a sender's request and the receiver's claims meet: `specs/room.toml`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from pdfsm._events import FailureReason
from pdfsm.fsm.record import Record, action, guard
from pdfsm.layout.pairing import Part
from pdfsm.layout.planner import Memory
from pdfsm.protocol.peer import Peer
from pdfsm.wire.messages import Accept, Cancel, Claim, Failure

if TYPE_CHECKING:
    from pdfsm.protocol.outgoing import Outgoing
    from pdfsm.protocol.sender import SenderNode


@attrs.define(eq=False)
class OutLeg:
    """One receiver rank's claim on one room."""

    peer: Peer
    claim: Claim
    parts: Sequence[Part]
    ready: bool = False
    destination: Memory | None = None
    finished: bool = False
    failure: Failure | None = None

    @property
    def rank(self) -> int:
        assert self.peer.card is not None
        return self.peer.card.rank

    def close(self, failure: Failure | None) -> None:
        is_open = self.peer.legs.pop(self.claim.ticket, None) is not None
        # Closing after the work is done is no news that should fail anyone.
        if is_open and failure and not (self.finished and failure.reason is FailureReason.CLOSED):
            self.peer.send(Cancel(self.claim.ticket, failure))


class Room(Record):
    __slots__ = ("claimants", "ending", "fanout", "group", "host_knows", "legs", "node", "number", "request")

    SPEC = "room"
    SIGNALS = frozenset({"registered", "claimed", "cancelled", "peer_lost", "left", "crowded_out", "closing"})

    def __init__(self, node: SenderNode, number: int) -> None:
        super().__init__()
        self.node, self.number = node, number
        self.legs: list[OutLeg] = []
        self.start_afresh()

    @guard
    def is_rival(self, leg: OutLeg) -> bool:
        """Whether the claim belongs to another request than those before it."""
        same_request = (leg.peer.group, leg.claim.fanout) == (self.group, self.fanout)
        full = len(self.claimants) == self.fanout
        return bool(self.claimants) and (not same_request or full or leg.rank in self.claimants)

    @guard
    def is_refused(self, leg: OutLeg) -> bool:
        return leg.peer.terms.refusal is not None

    @guard
    def host_was_told(self) -> bool:
        return self.host_knows

    @guard
    def all_were_told(self) -> bool:
        return self.host_knows and len(self.claimants) == self.fanout

    @guard
    def had_finished(self, leg: OutLeg) -> bool:
        return leg.finished

    @action
    def start_afresh(self) -> None:
        self.node.endings.pop(self.number, None)
        self.request: Outgoing | None = None
        self.claimants: set[int] = set()
        self.group, self.fanout = 0, -1
        self.ending: Failure | None = None
        self.host_knows = False

    @action
    def count_claim(self, leg: OutLeg) -> None:
        self.group, self.fanout = leg.peer.group, leg.claim.fanout
        self.claimants.add(leg.rank)
        self.legs.append(leg)

    @action
    def park(self, leg: OutLeg) -> None:
        self.node.parked.add(self.number)
        leg.peer.send(Accept(leg.claim.ticket, None))

    @action
    def seat(self, request: Outgoing) -> None:
        self.node.parked.discard(self.number)
        self.request, self.host_knows = request, True
        for leg in self.legs:
            self.introduce(leg)

    @action
    def introduce(self, leg: OutLeg) -> None:
        assert self.request is not None
        self.node.signal(self.request, "claimed", leg)

    @action
    def note_collision(self) -> None:
        problem = f"two live requests share room {self.number}. Give each request a room of its own."
        self.ending = self.node.failure(FailureReason.ROOM_COLLISION, problem)

    @action
    def note_refusal(self, leg: OutLeg) -> None:
        self.ending = leg.peer.terms.refusal

    @action
    def note_withdrawal(self, leg: OutLeg) -> None:
        self.ending = leg.failure

    @action
    def note_ending(self, failure: Failure | None) -> None:
        self.ending = failure

    @action
    def turn_away(self, leg: OutLeg) -> None:
        leg.close(self.ending)

    @action
    def fail_newcomer(self, request: Outgoing) -> None:
        self.host_knows, request.room = True, None
        self.node.signal(request, "cancelled", self.ending)

    @action
    def fail_request(self) -> None:
        assert self.request is not None
        self.fail_newcomer(self.request)

    @action
    def report_loss(self) -> None:
        assert self.request is not None
        self.request.room = None
        self.node.signal(self.request, "peer_lost", self.ending)

    @action
    def close_claims(self) -> None:
        for leg in self.legs:
            leg.close(self.ending)
        self.legs, self.request = [], None
        self.node.parked.discard(self.number)

    @action
    def remember(self) -> None:
        endings = self.node.endings
        endings[self.number] = self
        if len(endings) > self.node.config.max_unclaimed_rooms:
            self.node.signal(endings.popitem(last=False)[1], "crowded_out")

    @action
    def forget(self) -> None:
        self.node.endings.pop(self.number, None)
        del self.node.rooms[self.number]
