"""A KV request with several receivers, each of which succeeds or fails alone: `specs/kv_fan_out.toml`."""

from __future__ import annotations

from pdfsm._events import FailureReason
from pdfsm.fsm.record import action, guard
from pdfsm.protocol.send.kv import KVSendRequest
from pdfsm.protocol.send.manager import SendManager
from pdfsm.protocol.send.request import RequestedSegment
from pdfsm.protocol.send.session import Claimant, SendSession, Withdrawal
from pdfsm.wire.messages import Failure, Served


class KVFanOutRequest(KVSendRequest):
    """`receivers` falls with each one that fails."""

    __slots__ = ("loss", "placed")

    SPEC = "kv_fan_out"
    SIGNALS = KVSendRequest.SIGNALS | {"dropped"}

    def __init__(
        self,
        manager: SendManager,
        request_id: str,
        room: int,
        fingerprint: str | None,
        layers: int,
        receivers: int,
    ) -> None:
        super().__init__(manager, request_id, room, fingerprint, layers)
        self.receivers = receivers
        self.loss: Failure | None = None
        """Why the first one failed."""
        self.placed: frozenset[bytes] | None = None
        """Who has a place, as the group's first rank has said."""

    def waiting_for(self) -> str:
        if (
            self.is_unclaimed()
            and self.room
            and self.count_destinations("finished") == len(self.destinations)
        ):
            missing = self.receivers - len(self.destinations)
            return f"{missing} of {self.room.receivers} receivers to register room {self.rooms[0]}"
        return super().waiting_for()

    def is_moving(self) -> bool:
        return self.has_live_writes()

    @property
    def served(self) -> Served:
        return Served(tuple(each.names[0] for each in self.destinations), self.loss)

    @property
    def place_holders(self) -> Served:
        assert self.room is not None
        return Served(tuple(name for each in self.room.claimants for name in each.names), None)

    # Guards.

    @guard
    def knows_places(self) -> bool:
        room, info = self.room, self.ctx.info
        if info.rank or info.ranks == 1 or room is None or room.request is not self:
            return False
        return (room.gives_places and len(room.claimants) >= room.receivers) or self.is_delivered()

    @guard
    def is_delivered(self) -> bool:
        return super().is_delivered() and (
            not self.ctx.info.rank or (bool(self.placed) and not self._unplaced())
        )

    @guard
    def was_dropped(self, fact: SendSession | RequestedSegment) -> bool:
        return (fact if isinstance(fact, SendSession) else fact.session).claimant.failure is not None

    @guard
    def was_the_last(self, claimant: Claimant) -> bool:
        return self.receivers <= _places(claimant) and all(each is claimant for each in self.destinations)

    @guard
    def has_a_receiver(self) -> bool:
        return bool(self.count_destinations("accepted"))

    @guard
    def has_live_writes(self) -> bool:
        return any(write.error is None for write in self.writes)

    @guard
    def has_void_writes(self) -> bool:
        return any(write.error is not None for write in self.writes)

    @guard
    def served_nobody(self, reports: list[Served]) -> bool:
        """A receiver has succeeded only if every rank has served it."""
        return not set.intersection(*(set(each.receivers) for each in reports))

    # Actions.

    @action
    def note_places(self, reports: list[Served]) -> None:
        self.placed = frozenset(reports[0].receivers)

    @action
    def refuse_unplaced(self) -> None:
        for claimant in self._unplaced():
            assert self.room is not None
            self._refuse(claimant, self.room.surplus())

    @action
    def drop_destination(self, claimant: Claimant) -> None:
        self.loss, self.receivers = self.loss or claimant.failure, self.receivers - _places(claimant)
        self.destinations.pop(claimant, None)
        self.void_writes(claimant)
        if claimant.may_be_reading:
            self.publish_stop()
        self.resume_transfers()

    @action
    def fail_last(self, claimant: Claimant) -> None:
        assert claimant.failure is not None
        self.note_failure(claimant.failure)

    @action
    def fail_unserved(self, reports: list[Served]) -> None:
        unknown = Failure(FailureReason.PEER_LOST.value, "the ranks served different receivers", True)
        self.adopt_failure([each.loss for each in reports if each.loss] or [unknown])

    @action
    def refuse_fingerprint(self, session: SendSession) -> None:
        self._refuse(session.claimant, self.fingerprint_failure(session))

    @action
    def refuse_bounds(self, requested: RequestedSegment) -> None:
        self._refuse(requested.session.claimant, self.bounds_failure(requested))

    @action
    def refuse_stalled(self) -> None:
        for write, each in self.writes.items():
            if write.error is None:
                session = each.session
                problem = f"no write to {session.peer.name} ended for {self.limit('transfer_timeout_s')}"
                self._refuse(session.claimant, self.ctx.failure(FailureReason.TRANSFER_TIMEOUT, problem))

    @action
    def refuse_missing(self) -> None:
        assert self.room is not None
        problem = f"room {self.rooms[0]} took claims only for {self.limit('claim_timeout_s')}"
        self.receivers, failure = (
            len(self.destinations),
            self.ctx.failure(FailureReason.CLAIM_TIMEOUT, problem),
        )
        self.room.signal("overdue", failure)
        for destination in self.destinations:
            if not destination.is_all("accepted"):
                self._refuse(destination, failure)

    @action
    def abandon_void_writes(self) -> None:
        self.writes = {write: each for write, each in self.writes.items() if write.error is None}

    def _unplaced(self) -> list[Claimant]:
        placed = self.placed
        return [
            each for each in self.destinations if placed and each.size > 0 and placed.isdisjoint(each.names)
        ]

    def _refuse(self, claimant: Claimant, failure: Failure) -> None:
        assert self.room is not None
        self.room.signal("cancelled", Withdrawal(claimant, failure))


def _places(dropped: Claimant) -> int:
    return 0 if dropped.failure and dropped.failure.is_surplus else 1
