"""Where a sender's request and the receivers' claims meet: `specs/room.toml`."""

from __future__ import annotations

from collections import OrderedDict

import msgspec

from pdfsm._events import MAX_RECEIVERS, FailureReason
from pdfsm.fsm.record import Record, action, guard
from pdfsm.layout import stages
from pdfsm.protocol.link.context import Context
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.send.session import Claimant, SendSession, Withdrawal
from pdfsm.wire.messages import Failure

# A router retries soon, so only the latest few latecomers are worth remembering.
_MAX_DOUBTS = 512


class RoomRequest(Request):
    """What a room knows of the host's request."""

    __slots__ = ("receivers",)

    receivers: int


class Rooms:
    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.by_number: dict[int, Room] = {}
        self.parked: dict[int, Room] = {}
        """Claimed, and not yet registered."""
        self.endings: OrderedDict[int, Room] = OrderedDict()
        self.doubts: OrderedDict[int, Room] = OrderedDict()
        self.stops = 0
        """How many requests have stopped while a receiver may have been reading them."""

    def enter(self, number: int, signal: str, fact: object) -> Room:
        if (room := self.by_number.get(number)) is not None:
            self.ctx.signal(room, signal, fact)
        else:
            room = self.by_number[number] = Room(self, number)
            self.ctx.start(room, signal, fact)
        return room

    def file(self, room: Room, index: dict[int, Room] | None = None) -> None:
        """A room is in one index at most, and in none once its number has gone to another."""
        if self.by_number.get(room.number) is room:
            for each in (self.parked, self.endings, self.doubts):
                each.pop(room.number, None)
            if index is not None:
                index[room.number] = room
        for kept, limit in ((self.endings, self.ctx.config.max_unclaimed_rooms), (self.doubts, _MAX_DOUBTS)):
            if len(kept) > limit:
                kept.popitem(last=False)[1].signal("crowded_out")


class Room(Record):
    __slots__ = ("claimants", "ctx", "ending", "number", "receivers", "request", "rooms")

    SPEC = "room"
    SIGNALS = frozenset({
        "registered", "claimed", "cancelled", "peer_lost", "served", "overdue", "left", "crowded_out",
        "closing",
    })  # fmt: skip

    def __init__(self, rooms: Rooms, number: int) -> None:
        super().__init__()
        self.ctx, self.rooms, self.number = rooms.ctx, rooms, number
        self.request: Request | None = None
        self.ending: Failure | None = None
        self.reset()

    @property
    def is_tentative(self) -> bool:
        """Whether it is the first rank of a later stage, which learns from the receivers who has a place."""
        return self.receivers > 1 and self.ctx.info.pp_rank > 0 and not self.ctx.info.rank

    @property
    def gives_places(self) -> bool:
        return self.receivers == 1 or not (self.ctx.info.rank or self.ctx.info.pp_rank)

    def signal(self, signal: str, fact: object = None) -> None:
        self.ctx.signal(self, signal, fact)

    # Guards.

    @guard
    def is_rival(self, session: SendSession) -> bool:
        return len(self.claimants) >= self.receivers and self._claimant_of(session) is None

    @guard
    def is_surplus(self, session: SendSession) -> bool:
        if self.gives_places:
            return self.is_rival(session)
        is_full = self._is_settled() or len(self.claimants) >= 2 * MAX_RECEIVERS
        return is_full and self._claimant_of(session) is None

    @guard
    def is_first_claim(self) -> bool:
        return not self.claimants and self.receivers == 1

    @guard
    def is_expected(self, session: SendSession) -> bool:
        """It is of a request that has ended, or one of several receivers that have not all come."""
        return (self.receivers > max(1, len(self.claimants))) or self._claimant_of(session) is not None

    @guard
    def contests(self, session: SendSession) -> bool:
        return session.claim.shared or (bool(self._live()) and self._claimant_of(session) is None)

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
        return bool(earlier) and all("finished" in each.sets for each in same_rank or earlier)

    @guard
    def is_overfull(self, session: SendSession) -> bool:
        return len(self._live()) >= MAX_RECEIVERS and self._claimant_of(session) is None

    @guard
    def is_refused(self, session: SendSession) -> bool:
        return self._refusal(session) is not None

    @guard
    def has_others(self, fact: SendSession | Withdrawal) -> bool:
        own = fact.claimant if isinstance(fact, Withdrawal) else self._claimant_of(fact)
        return any(each is not own for each in self._live())

    @guard
    def was_unpaired(self, withdrawal: Withdrawal) -> bool:
        return withdrawal.is_unpaired

    @guard
    def takes_several(self, request: RoomRequest) -> bool:
        return request.receivers > 1

    @guard
    def has_succeeded(self, failure: Failure | None) -> bool:
        return failure is None

    @guard
    def all_were_told(self) -> bool:
        return len(self.claimants) >= self.receivers and all(each.is_complete for each in self.claimants)

    # Actions.

    @action
    def reset(self) -> None:
        self.claimants: list[Claimant] = []
        self.receivers = 1

    @action
    def count_claim(self, session: SendSession) -> None:
        claimant = self._claimant_of(session)
        if claimant is None:
            for earlier in self._failed_tries(session):  # A request takes one place, however often it tries.
                self.claimants.remove(earlier)
            if self.request is None and len(self.claimants) >= MAX_RECEIVERS:
                self.claimants.remove(next(each for each in self.claimants if each.failure))
            self.claimants.append(claimant := Claimant(session.claim.request))
        claimant.add(session)
        session.join(self, claimant)
        if claimant.failure is not None:
            claimant.close(None)

    @action
    def park(self, session: SendSession) -> None:
        self.rooms.file(self, self.rooms.parked)
        self.ctx.signal(session, "parked")

    @action
    def pair(self, request: RoomRequest) -> None:
        """Live claims take the places first. Withdrawn ones fill the rest, unless there is only one."""
        self.rooms.file(self)
        self.request, self.receivers = request, request.receivers
        ended = [each for each in self.claimants if each.failure and not each.failure.is_surplus]
        claimants = [*self._live(), *(ended if self.receivers > 1 else ())]
        self.claimants = claimants[: self.receivers] if self.gives_places else claimants
        for claimant in claimants[len(self.claimants) :]:
            claimant.close(self.surplus())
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
    def note_retry(self) -> None:
        problem = (
            f"room {self.number} was used again after its request had failed on one side only, and the other "
            "side got that earlier failure. Give a retry a room of its own."
        )
        self.ending = self.ctx.failure(FailureReason.ROOM_COLLISION, problem)

    @action
    def note_refusal(self, session: SendSession) -> None:
        self.ending = self._refusal(session)

    @action
    def note_withdrawal(self, withdrawal: Withdrawal) -> None:
        self.ending = withdrawal.failure

    @action
    def note_ending(self, failure: Failure | None) -> None:
        self.ending = failure

    @action
    def reject_claim(self, session: SendSession) -> None:
        session.reject(self.ending)

    @action
    def reject_retry(self, session: SendSession) -> None:
        session.reject(self._failed_tries(session)[0].failure)

    @action
    def reject_surplus(self, session: SendSession) -> None:
        session.reject(self.surplus())

    @action
    def refuse_late(self, session: SendSession) -> None:
        session.claimant.close(self.ending)

    @action
    def drop_claimant(self, fact: SendSession | Withdrawal) -> None:
        self._drop(fact.claimant, fact.failure if isinstance(fact, Withdrawal) else self._refusal(fact))

    @action
    def drop_surplus(self) -> None:
        if self._is_settled():
            for claimant in [each for each in self._live() if not each.is_all("finished")]:
                self._drop(claimant, self.surplus())

    @action
    def fail_newcomer(self, request: RoomRequest) -> None:
        self.receivers = max(self.receivers, request.receivers)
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

    @action
    def remember(self) -> None:
        self.rooms.file(self, self.rooms.endings)

    @action
    def remember_doubt(self) -> None:
        self.rooms.file(self, self.rooms.doubts)

    @action
    def forget(self) -> None:
        self.rooms.file(self)
        if self.rooms.by_number.get(self.number) is self:
            del self.rooms.by_number[self.number]

    def _live(self) -> list[Claimant]:
        return [each for each in self.claimants if each.failure is None]

    def _is_settled(self) -> bool:
        if not self.is_tentative:
            return False
        return (
            sum([bool(each.failure) or each.is_all("finished") for each in self.claimants]) >= self.receivers
        )

    def _failed_tries(self, session: SendSession) -> list[Claimant]:
        return [each for each in self.claimants if each.failure is not None and each.has_made(session)]

    def _claimant_of(self, session: SendSession) -> Claimant | None:
        found = [each for each in self.claimants if each.admits(session)]
        return min(found, key=lambda each: each.failure is not None) if found else None

    def _drop(self, claimant: Claimant, failure: Failure | None) -> None:
        if claimant.failure is None:
            claimant.close(failure)
            if self.request is not None:
                self.ctx.signal(self.request, "dropped", claimant)
            if failure is not None and failure.is_surplus:  # It had no place to spend.
                self.claimants.remove(claimant)

    def surplus(self) -> Failure:
        limit = f"receivers={self.receivers}" if self.request else f"the limit of {MAX_RECEIVERS}"
        problem = f"room {self.number} has more claims than {limit}. Check what the router tells the sender."
        return msgspec.structs.replace(
            self.ctx.failure(FailureReason.ROOM_COLLISION, problem), is_surplus=True
        )

    def _refusal(self, session: SendSession) -> Failure | None:
        """Only here do all of a receiver's stages meet."""
        info, ours = session.peer.info, self.ctx.info.layout
        if session.peer.terms.refusal is not None or info.pp_size == 1 or ours is None:
            return session.peer.terms.refusal
        claimant = session.claimant if session.state else self._claimant_of(session)
        known = {each.pp_rank: each.layout for each in [*(claimant.infos if claimant else ()), info]}
        layouts = [layout for _, layout in sorted(known.items()) if layout]
        if len(layouts) < info.pp_size:
            return None
        problem = stages.overlap("receiver", layouts) or stages.gap("receiver", layouts, ours)
        return self.ctx.failure(FailureReason.LAYOUT_MISMATCH, stages.explained(problem)) if problem else None
