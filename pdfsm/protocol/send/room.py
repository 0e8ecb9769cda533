"""Where a sender's request and the receivers' claims meet: `specs/room.toml`."""

from __future__ import annotations

from collections import OrderedDict

from pdfsm._events import MAX_RECEIVERS, FailureReason
from pdfsm.fsm.record import Record, action, guard
from pdfsm.layout import stages
from pdfsm.protocol.link.context import Context
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.send.claimant import Claimant, SendSession, SessionOwner, info_of
from pdfsm.wire.messages import Accept, Failure


class RoomRequest(Request):
    """What a room knows of the host's request."""

    __slots__ = ("receivers", "room")

    receivers: int
    room: SessionOwner | None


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


class Room(Record):
    __slots__ = (
        "claimants", "contested", "ctx", "ending", "host_knows", "number", "receivers", "request", "rooms",
        "too_late",
    )  # fmt: skip

    SPEC = "room"
    SIGNALS = frozenset(
        {"registered", "claimed", "cancelled", "peer_lost", "overdue", "left", "crowded_out", "closing"}
    )

    def __init__(self, rooms: Rooms, number: int) -> None:
        super().__init__()
        self.ctx, self.rooms, self.number = rooms.ctx, rooms, number
        self.claimants: list[Claimant] = []
        self.host_knows = False
        self.reset()

    def signal(self, signal: str, fact: object = None) -> None:
        self.ctx.signal(self, signal, fact)

    # Guards.

    @guard
    def is_rival(self, session: SendSession) -> bool:
        return len(self.claimants) >= self.receivers and self._claimant_of(session) is None

    @guard
    def has_failed_before(self, session: SendSession) -> bool:
        return self._claimant_of(session) is None and bool(self._failed_tries(session))

    @guard
    def is_shared(self, session: SendSession) -> bool:
        return session.claim.shared

    @guard
    def is_superseded(self, session: SendSession) -> bool:
        return session.claim.superseded and self.receivers == 1 and self._claimant_of(session) is None

    @guard
    def is_next_use(self, session: SendSession) -> bool:
        """The request before it has all its bytes, and only the host's poll is missing."""
        earlier = [each for claimant in self.claimants for each in claimant.sessions]
        same_rank = [each for each in earlier if each.peer is session.peer]
        return bool(earlier) and all(each.finished for each in same_rank or earlier)

    @guard
    def is_overfull(self, session: SendSession) -> bool:
        return len(self._live()) >= MAX_RECEIVERS and self._claimant_of(session) is None

    @guard
    def is_refused(self, session: SendSession) -> bool:
        return self._refusal(session) is not None

    @guard
    def has_others(self, session: SendSession) -> bool:
        own = self._owner(session)
        return any(each is not own for each in self._live())

    @guard
    def is_contested(self) -> bool:
        return self.contested

    @guard
    def takes_several(self, request: RoomRequest) -> bool:
        return request.receivers > 1

    @guard
    def host_was_told(self) -> bool:
        return self.host_knows

    @guard
    def all_were_told(self) -> bool:
        claimants = self.claimants
        return self.host_knows and len(claimants) >= self.receivers and all(c.is_complete for c in claimants)

    @guard
    def had_finished(self, session: SendSession) -> bool:
        return session.finished

    # Actions.

    @action
    def reset(self) -> None:
        """Claims that were withdrawn before the host came still count, if it expects several receivers."""
        self.rooms.endings.pop(self.number, None)
        self.request: Request | None = None
        self.ending: Failure | None = None
        self.too_late: Failure | None = None
        self.claimants = [] if self.host_knows else self.claimants
        self.host_knows, self.contested, self.receivers = False, False, 1

    @action
    def count_claim(self, session: SendSession) -> None:
        claimant = self._claimant_of(session)
        if claimant is None:
            self.contested |= bool(self._live())
            for earlier in self._failed_tries(session):  # A request takes one place, however often it tries.
                self.claimants.remove(earlier)
            if len(self.claimants) >= MAX_RECEIVERS:
                self.claimants.remove(next(each for each in self.claimants if each.failure))
            claimant = Claimant(session.claim.request, info_of(session).pp_size, self.too_late)
            self.claimants.append(claimant)
        session.room, self.contested = self, self.contested or session.claim.shared
        claimant.add(session)
        if claimant.failure is not None:
            claimant.close(None)

    @action
    def park(self, session: SendSession) -> None:
        if session.claimant.failure is None:
            self.rooms.parked.add(self.number)
            session.peer.send(Accept(session.claim.claim_id, None))

    @action
    def pair(self, request: RoomRequest) -> None:
        """Live claims take the places first. Withdrawn ones fill the rest, unless there is only one."""
        self.rooms.parked.discard(self.number)
        self.request, self.host_knows, self.receivers, request.room = request, True, request.receivers, self
        ended = [each for each in self.claimants if each.failure] if self.receivers > 1 else []
        claimants = [*self._live(), *ended]
        self.claimants = claimants[: self.receivers]
        for claimant in claimants[self.receivers :]:
            claimant.close(self._surplus())
        for claimant in self.claimants:
            if claimant.failure is not None:
                self.ctx.signal(request, "dropped", claimant)
            for session in claimant.sessions:
                self.introduce(session)

    @action
    def introduce(self, session: SendSession) -> None:
        assert self.request is not None
        if session.claimant.failure is None:
            self.ctx.signal(self.request, "claimed", session)

    @action
    def pass_on(self, session: SendSession) -> None:
        """Its number goes to a new room. The request and its claims still reach this one."""
        del self.rooms.by_number[self.number]
        self.rooms.enter(self.number, "claimed", session)

    @action
    def note_collision(self) -> None:
        problem = f"two live requests share room {self.number}. Give each request a room of its own."
        self.ending = self.ctx.failure(FailureReason.ROOM_COLLISION, problem)

    @action
    def note_refusal(self, session: SendSession) -> None:
        self.ending = self._refusal(session)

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
    def reject_retry(self, session: SendSession) -> None:
        session.close(self._failed_tries(session)[0].failure)

    @action
    def reject_surplus(self, session: SendSession) -> None:
        session.close(self._surplus())

    @action
    def drop_claimant(self, session: SendSession) -> None:
        self._drop(session.claimant, session.failure or self._refusal(session))

    @action
    def stop_admitting(self, failure: Failure) -> None:
        self.too_late = failure

    @action
    def fail_newcomer(self, request: RoomRequest) -> None:
        self.host_knows, self.receivers = True, max(self.receivers, request.receivers)
        self.ctx.signal(request, "cancelled", self.ending)

    @action
    def fail_request(self) -> None:
        assert self.request is not None
        self.ctx.signal(self.request, "cancelled", self.ending)

    @action
    def report_loss(self) -> None:
        assert self.request is not None
        self.ctx.signal(self.request, "peer_lost", self.ending)

    @action
    def close_claims(self) -> None:
        for claimant in self.claimants:
            claimant.close(self.ending)
        self.request = None
        if self._has_number():
            self.rooms.parked.discard(self.number)

    @action
    def remember(self) -> None:
        endings = self.rooms.endings
        if self._has_number():
            endings[self.number] = self
        if len(endings) > self.ctx.config.max_unclaimed_rooms:
            self.ctx.signal(endings.popitem(last=False)[1], "crowded_out")

    @action
    def forget(self) -> None:
        if self._has_number():
            self.rooms.endings.pop(self.number, None)
            del self.rooms.by_number[self.number]

    def _has_number(self) -> bool:
        return self.rooms.by_number.get(self.number) is self

    def _live(self) -> list[Claimant]:
        return [each for each in self.claimants if each.failure is None]

    def _failed_tries(self, session: SendSession) -> list[Claimant]:
        return [each for each in self.claimants if each.failure is not None and each.has_made(session)]

    def _claimant_of(self, session: SendSession) -> Claimant | None:
        found = [each for each in self.claimants if each.admits(session)]
        return min(found, key=lambda each: each.failure is not None) if found else None

    def _owner(self, session: SendSession) -> Claimant | None:
        """Whether or not the claim has been counted."""
        counted = (each for each in self.claimants if session in each.sessions)
        return next(counted, None) or self._claimant_of(session)

    def _drop(self, claimant: Claimant, failure: Failure | None) -> None:
        if claimant.failure is None:
            claimant.close(failure)
            if self.request is not None:
                self.ctx.signal(self.request, "dropped", claimant)

    def _surplus(self) -> Failure:
        limit = f"receivers={self.receivers}" if self.host_knows else f"the limit of {MAX_RECEIVERS}"
        problem = f"room {self.number} has more claims than {limit}. Check what the router tells the sender."
        return self.ctx.failure(FailureReason.ROOM_COLLISION, problem)

    def _refusal(self, session: SendSession) -> Failure | None:
        """Only here do all of a receiver's stages meet."""
        info, ours = info_of(session), self.ctx.info.layout
        if session.peer.terms.refusal is not None or info.pp_size == 1 or ours is None:
            return session.peer.terms.refusal
        claimant = self._owner(session)
        known = {rank: stage.layout for rank, stage in claimant.stages.items()} if claimant else {}
        layouts = [layout for _, layout in sorted({**known, info.pp_rank: info.layout}.items()) if layout]
        if len(layouts) < info.pp_size:
            return None
        problem = stages.overlap("receiver", layouts) or stages.gap("receiver", layouts, ours)
        return self.ctx.failure(FailureReason.LAYOUT_MISMATCH, stages.explained(problem)) if problem else None
