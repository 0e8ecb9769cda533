"""A request on the receiving side: `specs/receive.toml`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from pdfsm._events import BootstrapInfo, FailureReason
from pdfsm.fsm.record import action, guard
from pdfsm.protocol.link import model_ids
from pdfsm.protocol.link.peer import Peer
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.receive.pending_claim import PendingClaim
from pdfsm.protocol.receive.route import Route, Routes
from pdfsm.protocol.receive.session import RecvSession, Source, SourceOwner
from pdfsm.wire.messages import Failure, Receipt, format_addr

_LISTED_PAGES = 256
_NO_CHILDREN = dict.fromkeys(sorted(RecvSession.SETS | PendingClaim.SETS), 0)
_MIXED_REQUESTS = (
    "the sender's ranks filled one room from different requests. "
    "Give each request a room of its own, and one id on all ranks and stages."
)


class RecvRequest(SourceOwner):
    __slots__ = ("routes", "sources")

    SIGNALS = Request.SIGNALS | {"landed", "sender_gone", "unfenced"}

    def __init__(
        self,
        routes: Routes,
        collisions: dict[Hashable, Request],
        request_id: str,
        infos: Sequence[BootstrapInfo],
        fingerprint: str | None,
    ) -> None:
        super().__init__(routes.ctx, collisions, request_id, [info.room for info in infos], fingerprint)
        self.routes, self.counts, self.unsafe_cause = routes, _NO_CHILDREN.copy(), ""
        self.sources = [Source(self, info) for info in infos]

    @property
    def sessions(self) -> list[RecvSession]:
        return [each for source in self.sources for each in source.sessions]

    def release(self) -> None:
        for source in self.sources:
            source.sessions, source.range = [], None
        self.sources, self.watch = [], None

    def places(self) -> Sequence[BootstrapInfo]:
        return [source.info for source in self.sources]

    def peers(self) -> list[Peer]:
        return [session.peer for session in self.sessions]

    def is_moving(self) -> bool:
        return bool(self.counts["moving"])

    def waiting_for(self) -> str:
        def senders(states: str, inside: bool = True) -> str:
            names = (each.peer.name for each in self.sessions if (states in each.sets) is inside)
            return ", ".join(dict.fromkeys(names))

        if self.failure is not None:
            return "" if self.is_drained() else f"writes from {senders('undrained')} to end"
        for route in self._searches():
            return f"the bootstrap server at {format_addr(route.server)}: {route.problem}"
        if names := senders("unanswered"):
            return f"an answer from {names}"
        if names := senders("parked"):
            room = next(each.source.info.room for each in self.sessions if "parked" in each.sets)
            return f"{names} to register room {room}"
        if not all(each.tables for each in self.sessions):
            return "the host's stream" if self.watch else "the host to call receive"
        if names := senders("moving") or ", ".join(each.peer.name for each in self.sessions if each.todo):
            return f"bytes from {names}"
        return f"{names} to send" if (names := senders("complete", inside=False)) else ""

    def is_sender_absent(self) -> bool:
        """Nothing listens where its sender should be, or that sender does not know the room."""
        return self.is_unclaimed() or any(route.is_refused for route in self._searches())

    @property
    def receipt(self) -> Receipt:
        origins, token, tokens = [], None, 0
        for source in reversed(self.sources):
            origins.append(tuple(sorted({each.answer.origin or b"" for each in source.sessions})))
            for each in reversed(source.sessions):
                token, tokens = each.chunk.token or token, each.chunk.stop
        return Receipt(tuple(origins[::-1]), token, tokens, self.model_id)

    @property
    def unsafe(self) -> Failure | None:
        if not self.unsafe_cause:
            return None
        pages = [
            f"{table[:_LISTED_PAGES].tolist()}{' and more' * (len(table) > _LISTED_PAGES)}"
            for source in self.sources
            for table in (source.range.memory.tables if source.range else ())
        ]
        problem = f"{self.unsafe_cause}. Restart the process before you reuse this request's pages"
        return self.ctx.failure(FailureReason.FENCE_FAILED, f"{problem}: {', '.join(pages)}")

    # Guards.

    @guard
    def has_entered(self) -> bool:
        return self in self.routes.senders.rooms.get(self.sources[0].info, ())

    @guard
    def is_reachable(self) -> bool:
        return self.counts["answered"] == self.counts["wanted"] > 0 and self.failure is None

    @guard
    def is_unreached(self) -> bool:
        return bool(self.counts["unrouted"] or self.counts["unanswered"])

    @guard
    def is_unclaimed(self) -> bool:
        return bool(self.counts["parked"])

    @guard
    def has_chunk(self) -> bool:
        return bool(self.counts["started"])

    @guard
    def is_under_way(self) -> bool:
        """Waiting for a chunk, or for a turn in the ring, is mere queueing."""
        return bool(self.counts["moving"]) or (self.watch is not None and not self.watch.over)

    @guard
    def has_everything(self) -> bool:
        return self.counts["complete"] == self.counts["wanted"] > 0 and self.failure is None

    @guard
    def is_drained(self) -> bool:
        return self.failure is not None and (not self.counts["undrained"] or bool(self.unsafe_cause))

    @guard
    def shares_a_room(self) -> bool:
        return bool(self._rivals())

    @guard
    def has_mixed_origins(self, receipts: list[Receipt]) -> bool:
        """Sender ranks that filled a room from different requests or models cannot know it. Receivers can."""
        if len(receipts) == 1:
            return max(map(len, receipts[0].origins), default=0) > 1
        if any(each.model_id != receipts[0].model_id for each in receipts):
            return True
        rooms = zip(*(receipt.origins for receipt in receipts), strict=True)
        return any(len({origin for origins in room for origin in origins}) > 1 for room in rooms)

    # Actions.

    @action
    def find_senders(self) -> None:
        for source in self.sources:
            self.routes.senders.rooms.setdefault(source.info, {})[self] = None
            self.routes.find(source)

    @action
    def find_sender_again(self, fact: tuple[RecvSession, Failure]) -> None:
        (session, failure), source = fact, fact[0].source
        lost = session.of_its_stage()
        if session.peer.info is not None or len(lost) > 1:
            source.lost[session.peer.epoch] = failure
        for each in lost:
            self.ctx.signal(each, "withdrawn", failure)
        source.sessions = [each for each in source.sessions if each not in lost]
        source.claimed_stages -= {session.peer.pp_rank}
        self.routes.find(source)

    @action
    def announce_destination(self) -> None:
        if self.watch is None or self.watch.over:
            for session in self.sessions:
                self.ctx.signal(session, "destination")

    @action
    def count_bytes(self, size_bytes: int) -> None:
        self.add_moved(size_bytes)

    @action
    def stop(self) -> None:
        if self.watch is not None:
            self.watch.revoked = True
        self.leave_rooms()

    @action
    def leave_rooms(self) -> None:
        rooms = self.routes.senders.rooms
        for source in self.sources:
            for session in source.sessions if self.failure else ():
                self.ctx.signal(session, "ended")
            if source in self.routes.pending:
                self.ctx.signal(self.routes.pending[source], "ended")
            if self in (requests := rooms.get(source.info, {})):
                del requests[self]
                if not requests:
                    del rooms[source.info]

    @action
    def adopt_unsafe_pages(self, failures: list[Failure | None]) -> None:
        """It outranks whatever else went wrong, on any rank."""
        self.verdict = next(filter(None, failures), self.verdict)

    @action
    def fail_unsafe_pages(self) -> None:
        self.failure = self.failure or self.ctx.failure(FailureReason.TRANSPORT_ERROR, self.unsafe_cause)

    @action
    def fail_collision(self) -> None:
        for info, rival in self._rivals():
            problem = f"two live requests share room {info.room} of {format_addr((info.host, info.port))}"
            self.fail(FailureReason.ROOM_COLLISION, f"{problem}. Give each request a room of its own.")
            self.ctx.signal(rival, "broken", self.failure)

    @action
    def fail_mixed_origins(self, receipts: list[Receipt]) -> None:
        reason, detail = FailureReason.ROOM_COLLISION, _MIXED_REQUESTS
        first, *others = dict.fromkeys(each.model_id for each in receipts)
        if others:
            reason = FailureReason.MODEL_MISMATCH
            detail = model_ids.difference(first, others[0], "one rank of each side", "another")
        self.adopt_failure([Failure(reason.value, detail, by_sender=False)])

    @action
    def fail_unreached(self) -> None:
        problem = f"waited {self.limit('bootstrap_timeout_s')} for {self.waiting_for()}"
        cure = "Check that the sender runs, and both advertise_host."
        if blocked := next(
            filter(None, (self.ctx.unreachable.get(each.server) for each in self.sources)), ""
        ):
            cure = f"Meanwhile {blocked}. Check the firewall, advertise_host and port_range."
        self.fail(FailureReason.BOOTSTRAP_TIMEOUT, f"{problem}. {cure}")

    @action
    def fail_no_claim(self) -> None:
        problem = f"waited {self.limit('claim_timeout_s')} for {self.waiting_for()}"
        cure = "Check that the router gives both sides the same room."
        self.fail(FailureReason.CLAIM_TIMEOUT, f"{problem}. {cure}")

    def _searches(self) -> list[Route]:
        return [self.routes.searches[each.server] for each in self.sources if each in self.routes.pending]

    def _rivals(self) -> list[tuple[BootstrapInfo, Request]]:
        rooms = self.routes.senders.rooms
        return [(source.info, rival) for source in self.sources for rival in rooms.get(source.info, ())]
