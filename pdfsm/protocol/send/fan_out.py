"""A KV request with several receivers, each of which succeeds or fails alone: `specs/kv_fan_out.toml`."""

from __future__ import annotations

from collections.abc import Iterable

from pdfsm._events import FailureReason
from pdfsm.fsm.record import action, guard
from pdfsm.protocol.link.commands import Range
from pdfsm.protocol.send.claimant import Claimant, SendSession
from pdfsm.protocol.send.destination import Destination
from pdfsm.protocol.send.kv import KVSendRequest
from pdfsm.protocol.send.manager import SendManager
from pdfsm.protocol.send.request import ENDED, RequestedSegment
from pdfsm.wire.messages import Failure, Served


class KVFanOutRequest(KVSendRequest):
    __slots__ = ("is_admitting", "live", "losses")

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
        self.receivers, self.is_admitting = receivers, True
        self.live: dict[Claimant, Destination] = {}
        self.losses: list[Failure] = []
        """Why each of the others failed."""

    def destinations(self) -> Iterable[Destination]:
        return self.live.values()

    def destination_of(self, session: SendSession) -> Destination:
        return self.live.get(session.claimant) or Destination()

    def waiting_for(self) -> str:
        if self.failure is None and self.is_unclaimed() and all(c.is_served for c in self.destinations()):
            return f"{self._missing()} of {self.receivers} receivers to register room {self.rooms[0]}"
        return super().waiting_for()

    def is_moving(self) -> bool:
        return self.has_live_writes()

    @property
    def served(self) -> Served:
        return Served(tuple(each.name for each in self.live), next(iter(self.losses), None))

    # Guards.

    @guard
    def is_unclaimed(self) -> bool:
        return self.is_admitting and self._missing() > 0

    @guard
    def knows_destination(self) -> bool:
        return any(each.is_ready for each in self.destinations())

    @guard
    def has_announced(self) -> bool:
        return any(each.announced for each in self.destinations())

    @guard
    def is_delivered(self) -> bool:
        is_settled = self.live and not (self.writes or self.is_unclaimed())
        return bool(is_settled) and all(each.is_served for each in self.destinations())

    @guard
    def was_dropped(self, fact: SendSession | RequestedSegment) -> bool:
        return (fact if isinstance(fact, SendSession) else fact.session).claimant.failure is not None

    @guard
    def was_the_last(self, claimant: Claimant) -> bool:
        others = [each for each in self.live if each is not claimant]
        return not others and (len(self.losses) + 1 == self.receivers or not self.is_admitting)

    @guard
    def has_a_receiver(self) -> bool:
        return any(each.is_complete for each in self.destinations())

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
    def add_destination(self, session: SendSession) -> None:
        self.live.setdefault(session.claimant, Destination())

    @action
    def drop_destination(self, claimant: Claimant) -> None:
        assert claimant.failure is not None
        self.losses.append(claimant.failure)
        destination = self.live.pop(claimant, None)
        for write in self._writes_to(claimant):
            write.error = write.error or ENDED
        if destination is not None and destination.may_be_reading:
            self.publish_stop()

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
        self._refuse(session, self.fingerprint_failure(session))

    @action
    def refuse_bounds(self, requested: RequestedSegment) -> None:
        self._refuse(requested.session, self.bounds_failure(requested))

    @action
    def refuse_stalled(self) -> None:
        for write, session in self.writes.items():
            if write.error is None:
                problem = f"no write to {session.peer.name} ended for {self.limit('transfer_timeout_s')}"
                self._refuse(session, self.ctx.failure(FailureReason.TRANSFER_TIMEOUT, problem))

    @action
    def refuse_missing(self) -> None:
        assert self.room is not None
        problem = f"room {self.rooms[0]} took claims only for {self.limit('claim_timeout_s')}"
        self.is_admitting, failure = False, self.ctx.failure(FailureReason.CLAIM_TIMEOUT, problem)
        self.room.signal("overdue", failure)
        for destination in self.destinations():
            if not destination.is_complete:
                self._refuse(destination.sessions[0], failure)

    @action
    def abandon_void_writes(self) -> None:
        self.writes = {write: session for write, session in self.writes.items() if write.error is None}

    def _missing(self) -> int:
        return self.receivers - len(self.losses) - sum(each.is_complete for each in self.destinations())

    def _writes_to(self, claimant: Claimant) -> list[Range]:
        return [write for write, session in self.writes.items() if session.claimant is claimant]

    def _refuse(self, session: SendSession, failure: Failure) -> None:
        session.failure = session.failure or failure
        session.room.signal("cancelled", session)
