"""Where a sender's request and the receiver's claims meet: `specs/room.toml`."""

from __future__ import annotations

from collections import OrderedDict

from pdfsm._events import FailureReason
from pdfsm.fsm.record import Record, action, guard
from pdfsm.protocol.link.context import Context
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.send.destination import Destination, SendSession
from pdfsm.wire.messages import Accept, Failure


class Rooms:
    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.by_number: dict[int, Room] = {}
        self.parked: set[int] = set()
        """Claimed, and not yet registered."""
        self.endings: OrderedDict[int, Room] = OrderedDict()
        self.stops = 0
        """How many requests have stopped while a receiver may have been reading them."""

    def enter(self, number: int, signal: str, fact: object) -> None:
        if number in self.by_number:
            self.ctx.signal(self.by_number[number], signal, fact)
        else:
            self.by_number[number] = Room(self, number)
            self.ctx.start(self.by_number[number], signal, fact)

    def request_in(self, number: int) -> Request | None:
        return self.by_number[number].request if number in self.by_number else None

    def leave(self, number: int, request: Request) -> None:
        if self.request_in(number) is request:
            self.ctx.signal(self.by_number[number], "left", request.failure)


class Room(Record):
    __slots__ = ("ctx", "destination", "ending", "host_knows", "number", "request", "rooms")

    SPEC = "room"
    SIGNALS = frozenset({"registered", "claimed", "cancelled", "peer_lost", "left", "crowded_out", "closing"})

    def __init__(self, rooms: Rooms, number: int) -> None:
        super().__init__()
        self.ctx, self.rooms, self.number = rooms.ctx, rooms, number
        self.reset()

    @guard
    def is_rival(self, session: SendSession) -> bool:
        return not self.destination.admits(session)

    @guard
    def is_refused(self, session: SendSession) -> bool:
        return session.peer.terms.refusal is not None

    @guard
    def host_was_told(self) -> bool:
        return self.host_knows

    @guard
    def all_were_told(self) -> bool:
        return self.host_knows and self.destination.is_complete

    @guard
    def had_finished(self, session: SendSession) -> bool:
        return session.finished

    @action
    def reset(self) -> None:
        self.rooms.endings.pop(self.number, None)
        self.request: Request | None = None
        self.ending: Failure | None = None
        self.destination, self.host_knows = Destination(), False

    @action
    def count_claim(self, session: SendSession) -> None:
        self.destination.add(session)

    @action
    def park(self, session: SendSession) -> None:
        self.rooms.parked.add(self.number)
        session.peer.send(Accept(session.claim.claim_id, None))

    @action
    def pair(self, request: Request) -> None:
        self.rooms.parked.discard(self.number)
        self.request, self.host_knows = request, True
        for session in self.destination.sessions:
            self.introduce(session)

    @action
    def introduce(self, session: SendSession) -> None:
        assert self.request is not None
        self.ctx.signal(self.request, "claimed", session)

    @action
    def note_collision(self) -> None:
        problem = f"two live requests share room {self.number}. Give each request a room of its own."
        self.ending = self.ctx.failure(FailureReason.ROOM_COLLISION, problem)

    @action
    def note_refusal(self, session: SendSession) -> None:
        self.ending = session.peer.terms.refusal

    @action
    def note_withdrawal(self, session: SendSession) -> None:
        self.ending = session.failure

    @action
    def note_ending(self, failure: Failure | None) -> None:
        self.ending = failure

    @action
    def reject_claim(self, session: SendSession) -> None:
        session.close(self.ending)

    @action
    def fail_newcomer(self, request: Request) -> None:
        self.host_knows = True
        self.ctx.signal(request, "cancelled", self.ending)

    @action
    def fail_request(self) -> None:
        assert self.request is not None
        self.fail_newcomer(self.request)

    @action
    def report_loss(self) -> None:
        assert self.request is not None
        self.ctx.signal(self.request, "peer_lost", self.ending)

    @action
    def close_claims(self) -> None:
        for session in self.destination.sessions:
            session.close(self.ending)
        self.destination.sessions, self.request = [], None
        self.rooms.parked.discard(self.number)

    @action
    def remember(self) -> None:
        endings = self.rooms.endings
        endings[self.number] = self
        if len(endings) > self.ctx.config.max_unclaimed_rooms:
            self.ctx.signal(endings.popitem(last=False)[1], "crowded_out")

    @action
    def forget(self) -> None:
        self.rooms.endings.pop(self.number, None)
        del self.rooms.by_number[self.number]
