"""A request on the receiving side. It claims rooms, and turns the senders' offers into pieces to pull."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pdfsm._events import BootstrapInfo, FailureReason
from pdfsm.fsm.record import action, guard
from pdfsm.layout.pairing import Part
from pdfsm.layout.plan import Indices
from pdfsm.protocol.claims import InLeg, Item
from pdfsm.protocol.commands import Copy, Gate, Watch
from pdfsm.protocol.intake import Piece
from pdfsm.protocol.pulling import Pulling
from pdfsm.wire.messages import (
    Failure,
    Finished,
    Offer,
    Path,
    Ready,
    Receipt,
    pack_tables,
    spell,
    unpack_tables,
)

if TYPE_CHECKING:
    from pdfsm.protocol.receiver import ReceiverNode


class Incoming(Pulling):
    __slots__ = ("items", "legs", "offered", "parked", "unaccepted", "unfinished", "unrouted", "watch")

    SIGNALS = Pulling.SIGNALS | {"routed", "accepted", "offered"}

    def __init__(
        self, node: ReceiverNode, request_id: str, infos: Sequence[BootstrapInfo], fingerprint: str | None
    ) -> None:
        super().__init__(node, request_id, ",".join([str(info.room) for info in infos]), fingerprint)
        self.items = [Item(self, info, has_siblings=len(infos) > 1) for info in infos]
        self.legs: list[InLeg] = []
        self.watch: Watch | None = None
        self.moving = {}
        # Counted, so that a guard costs the same however many items there are.
        self.unrouted, self.unaccepted, self.parked, self.unfinished = len(infos), 0, 0, 0
        self.offered = False

    def note_accept(self, leg: InLeg, origin: bytes | None) -> None:
        self.unaccepted -= not leg.accepted
        self.parked += (origin is None) - (leg.accepted and leg.origin is None)
        leg.accepted, leg.origin = True, origin

    def let_go(self) -> None:
        for item in self.items:
            item.legs, item.lost, item.demand = [], None, None
        self.items, self.legs, self.watch = [], [], None

    # What a kind of cargo adds.

    def parts_for(self, leg: InLeg) -> Sequence[Part]:
        return leg.peer.terms.parts

    def objection(self, leg: InLeg, offer: Offer) -> str | None:
        if leg.item.demand is None or not leg.announced or leg.origin is None:
            return "offered bytes before it was asked"
        return leg.item.demand.objection(leg.parts, self._tables(leg, offer), leg.offer, offer)

    def await_gate(self, gate: Gate | None) -> None:
        """The host's own work on the destination must end before ours begins."""
        if gate is not None:
            self.watch = Watch(self, gate, 1)
            self.node.commands.append(self.watch)

    def places(self) -> Sequence[BootstrapInfo]:
        return [item.info for item in self.items]

    def waiting_for(self) -> str:
        def senders(legs: list[InLeg]) -> str:
            return ", ".join(dict.fromkeys(leg.peer.name for leg in legs))

        if self.failure is not None:
            exposed = [leg for leg in self.legs if any(piece.touches_pages for piece in leg.pieces)]
            return f"writes from {senders(exposed)} to end" if exposed else ""
        for item in self.items:
            if not item.legs:
                route = self.node.routes.get(item.server)
                return f"the bootstrap server at {spell(item.server)}" + (
                    f": {route.problem}" if route else ""
                )
        if legs := [leg for leg in self.legs if not leg.accepted]:
            return f"an answer from {senders(legs)}"
        if legs := [leg for leg in self.legs if leg.origin is None]:
            return f"{senders(legs)} to register room {legs[0].item.info.room}"
        if not all(leg.announced for leg in self.legs):
            return "the host's stream" if self.watch else "the host to call receive"
        if legs := [leg for leg in self.legs if leg.pieces or leg.todo]:
            return f"bytes from {senders(legs)}"
        legs = [leg for leg in self.legs if not leg.finished]
        return f"{senders(legs)} to send" if legs else ""

    @property
    def receipt(self) -> Receipt:
        origins = tuple(tuple(sorted({leg.origin or b"" for leg in item.legs})) for item in self.items)
        return Receipt(origins, next((leg.offer.token for leg in self.legs if leg.offer.token), None))

    # Guards.

    @guard
    def is_reachable(self) -> bool:
        return not (self.unrouted or self.unaccepted)

    @guard
    def is_unreached(self) -> bool:
        return not self.is_reachable()

    @guard
    def is_unclaimed(self) -> bool:
        return bool(self.parked)

    @guard
    def has_offer(self) -> bool:
        return self.offered

    @guard
    def is_under_way(self) -> bool:
        """Waiting for an offer, or for a turn in the ring, is mere queueing."""
        gated = self.watch is not None and not self.watch.over
        return gated or bool(self.moving)

    @guard
    def has_everything(self) -> bool:
        return not (self.unrouted or self.unfinished)

    @guard
    def shares_a_room(self) -> bool:
        return bool(self._rivals())

    @guard
    def had_finished(self, leg: InLeg) -> bool:
        return leg.finished

    @guard
    def was_never_accepted(self, leg: InLeg) -> bool:
        """Then the sender may just have restarted, and nothing of this request was lost with it."""
        lost = leg.failure is not None and leg.failure.reason is FailureReason.PEER_LOST
        return lost and not any(each.accepted for each in leg.item.legs)

    @guard
    def was_forgotten(self, leg: InLeg) -> bool:
        """The sender did not restart after all, so it may have ended its request over the lost link."""
        lost = leg.item.lost
        return lost is not None and leg.origin is None and leg.peer.group == lost.peer.group

    @guard
    def is_withdrawn(self, leg: InLeg) -> bool:
        return not leg.is_open

    @guard
    def contradicts_request(self, fact: tuple[InLeg, Offer]) -> bool:
        return self.objection(*fact) is not None

    @guard
    def has_mixed_origins(self, receipts: list[Receipt]) -> bool:
        """Sender ranks that meant different requests by one room cannot know it, but the receivers can."""
        rooms = zip(*(receipt.origins for receipt in receipts), strict=True)
        return any(len({origin for origins in room for origin in origins}) > 1 for room in rooms)

    # Actions.

    @action
    def find_senders(self) -> None:
        for item in self.items:
            self.node.rooms[item.info] = self
            self.node.find(item)

    @action
    def claim_room(self, item: Item) -> None:
        for leg in self.node.claim(item):
            self.unrouted -= not item.legs
            self.unaccepted, self.unfinished = self.unaccepted + 1, self.unfinished + 1
            item.legs.append(leg)
            self.legs.append(leg)

    @action
    def find_sender_again(self, leg: InLeg) -> None:
        if leg.peer.card is not None or len(leg.item.legs) > 1:
            leg.item.lost = leg
        leg.item.close(leg.item.legs, leg.failure)
        self.legs = [each for each in self.legs if each.item is not leg.item]
        count, leg.item.legs = len(leg.item.legs), []
        self.unrouted += 1
        self.unaccepted, self.unfinished = self.unaccepted - count, self.unfinished - count
        self.node.find(leg.item)

    @action
    def announce_destination(self, fact: object) -> None:
        if self.watch is not None and not self.watch.over:
            return
        for leg in [fact] if isinstance(fact, InLeg) else fact.legs if isinstance(fact, Item) else self.legs:
            terms, demand = leg.peer.terms, leg.item.demand
            if demand and leg.is_open and terms.paths and not terms.refusal and not leg.announced:
                leg.announced, leg.parts = True, self.parts_for(leg)
                demand.watch_coverage(leg.parts)
                tables = pack_tables(demand.memory.tables) if Path.DIRECT in terms.paths else ()
                leg.peer.send(Ready(leg.ticket, tables), bulky=bool(tables))

    @action
    def queue_pulls(self, fact: tuple[InLeg, Offer]) -> None:
        leg, offer = fact
        assert leg.item.demand is not None
        leg.tables = self._tables(leg, offer)
        leg.todo += leg.item.demand.cuts(leg.item.legs.index(leg), leg.parts, leg.tables, leg.offer, offer)
        leg.offer, self.offered = offer, True
        self.node.intake.queue(leg)
        if all(each.offer.sealed for each in leg.item.legs) and (gap := leg.item.demand.gap()):
            self.blame(FailureReason.REQUEST_MISMATCH, f"{gap}. Check the senders' ownership masks.")
            self.node.signal(self, "broken", self.failure)

    @action
    def finish_leg(self, fact: tuple[InLeg, Offer] | Piece | Copy) -> None:
        leg = fact[0] if isinstance(fact, tuple) else fact.leg if isinstance(fact, Piece) else fact.piece.leg
        if leg.offer.sealed and not (leg.todo or leg.pieces or leg.finished or self.failure):
            leg.finished, self.unfinished = True, self.unfinished - 1
            leg.peer.send(Finished(leg.ticket, leg.unasked_bytes))

    @action
    def halt(self) -> None:
        if self.watch is not None:
            self.watch.revoked = True
        self.leave_rooms()

    @action
    def leave_rooms(self) -> None:
        for item in self.items:
            item.close(item.legs)
            self.node.leave(item)

    @action
    def blame_collision(self) -> None:
        for info, rival in self._rivals():
            problem = f"two live requests share room {info.room} of {spell((info.host, info.port))}"
            self.blame(FailureReason.ROOM_COLLISION, f"{problem}. Give each request a room of its own.")
            self.node.signal(rival, "broken", self.failure)

    @action
    def blame_mixed_origins(self) -> None:
        detail = (
            "the sender's ranks filled one room from different requests. Give each request a room of its own."
        )
        self.adopt_failure([Failure(FailureReason.ROOM_COLLISION, detail, by_sender=False)])

    @action
    def blame_peer(self, leg: InLeg) -> None:
        assert leg.failure is not None
        self.note_failure(leg.failure)

    @action
    def blame_lost_claim(self, leg: InLeg) -> None:
        assert leg.item.lost is not None
        self.blame_peer(leg.item.lost)

    @action
    def blame_offer(self, fact: tuple[InLeg, Offer]) -> None:
        problem = f"in room {fact[0].item.info.room}, {fact[0].peer.name} {self.objection(*fact)}"
        self.blame(FailureReason.REQUEST_MISMATCH, f"{problem}. Both sides must describe the same request.")

    @action
    def blame_unreached(self) -> None:
        problem = f"waited {self.limit('bootstrap_timeout_s')} for {self.waiting_for()}"
        self.blame(
            FailureReason.BOOTSTRAP_TIMEOUT,
            f"{problem}. Check that the sender runs, and both advertise_host.",
        )

    @action
    def blame_no_claim(self) -> None:
        problem = f"waited {self.limit('claim_timeout_s')} for {self.waiting_for()}"
        self.blame(
            FailureReason.CLAIM_TIMEOUT, f"{problem}. Check that the router gives both sides the same room."
        )

    def _rivals(self) -> list[tuple[BootstrapInfo, Incoming]]:
        rooms = self.node.rooms
        return [(item.info, rooms[item.info]) for item in self.items if item.info in rooms]

    def _tables(self, leg: InLeg, offer: Offer) -> tuple[Indices, ...]:
        if offer.tables is not None:
            return unpack_tables(offer.tables)
        return leg.tables or tuple(
            np.empty(0, np.int64) for _ in range(1 + max((part.src.group for part in leg.parts), default=0))
        )
