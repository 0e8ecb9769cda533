"""A request on the receiving side: `specs/receive.toml`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from pdfsm._events import BootstrapInfo, FailureReason
from pdfsm.fsm.record import action, guard
from pdfsm.layout.pairing import ShardMapping
from pdfsm.protocol.link import model_ids
from pdfsm.protocol.link.peer import Peer
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.receive.route import Routes
from pdfsm.protocol.receive.source import InFlight, RecvSession, Source
from pdfsm.protocol.receive.transfer import RecvSegment
from pdfsm.wire import tables
from pdfsm.wire.messages import ChunkReady, DstReady, Failure, Finished, Receipt, format_addr

_LISTED_PAGES = 256
_MIXED_REQUESTS = (
    "the sender's ranks filled one room from different requests. "
    "Give each request a room of its own, and one id on all ranks and stages."
)


class RecvRequest(Request):
    __slots__ = (
        "in_flight", "parked", "routes", "sessions", "sources", "started", "unaccepted", "unfinished",
        "unrouted",
    )  # fmt: skip

    SIGNALS = Request.SIGNALS | {
        "routed",
        "accepted",
        "chunk_ready",
        "posted",
        "landed",
        "released",
        "unfenced",
    }

    def __init__(
        self,
        routes: Routes,
        collisions: dict[Hashable, Request],
        request_id: str,
        infos: Sequence[BootstrapInfo],
        fingerprint: str | None,
    ) -> None:
        super().__init__(routes.ctx, collisions, request_id, [info.room for info in infos], fingerprint)
        self.routes, self.in_flight, self.started = routes, InFlight(), False
        self.sources = [Source(self, self.in_flight, info) for info in infos]
        self.sessions: list[RecvSession] = []
        # Counted, so that a guard costs the same however many sources there are.
        self.unrouted, self.unaccepted, self.parked, self.unfinished = len(infos), 0, 0, 0

    def note_accept(self, session: RecvSession, origin: bytes | None) -> None:
        self.unaccepted -= not session.accepted
        self.parked += (origin is None) - (session.accepted and session.origin is None)
        session.accepted, session.origin = True, origin

    def release(self) -> None:
        for source in self.sources:
            source.sessions, source.lost, source.range = [], None, None
        self.sources, self.sessions, self.watch = [], [], None

    # What a payload adds.

    def mappings_for(self, session: RecvSession) -> Sequence[ShardMapping]:
        return session.peer.terms.mappings

    def objection(self, session: RecvSession, chunk: ChunkReady) -> str | None:
        if session.source.range is None or not session.announced or session.origin is None:
            return "announced bytes before it was asked"
        return session.source.range.objection(session.mappings, session.tables, session.chunk, chunk)

    def enter(self) -> None:
        self.find_senders()

    def places(self) -> Sequence[BootstrapInfo]:
        return [source.info for source in self.sources]

    def peers(self) -> list[Peer]:
        return [session.peer for session in self.sessions]

    def is_moving(self) -> bool:
        return bool(self.in_flight.transfers)

    def waiting_for(self) -> str:
        def senders(sessions: list[RecvSession]) -> str:
            return ", ".join(dict.fromkeys(each.peer.name for each in sessions))

        if self.failure is not None:
            writing = [each for each in self.sessions if each.transfers]
            return f"writes from {senders(writing)} to end" if self.in_flight.page_holds else ""
        for source in self.sources:
            if not source.is_routed:
                route = self.routes.searches.get(source.server)
                problem = f": {route.problem}" if route else ""
                return f"the bootstrap server at {format_addr(source.server)}{problem}"
        if sessions := [each for each in self.sessions if not each.accepted]:
            return f"an answer from {senders(sessions)}"
        if sessions := [each for each in self.sessions if each.origin is None]:
            return f"{senders(sessions)} to register room {sessions[0].source.info.room}"
        if not all(each.announced for each in self.sessions):
            return "the host's stream" if self.watch else "the host to call receive"
        if sessions := [each for each in self.sessions if each.transfers or each.todo]:
            return f"bytes from {senders(sessions)}"
        sessions = [each for each in self.sessions if not each.finished]
        return f"{senders(sessions)} to send" if sessions else ""

    def is_sender_absent(self) -> bool:
        """Nothing listens where its sender should be, or that sender does not know the room."""
        searches = [self.routes.searches.get(each.server) for each in self.sources if not each.is_routed]
        return bool(self.parked) or any(route.is_refused for route in searches if route)

    @property
    def receipt(self) -> Receipt:
        origins = [tuple(sorted({each.origin or b"" for each in source.sessions})) for source in self.sources]
        token = next((each.chunk.token for each in self.sessions if each.chunk.token), None)
        return Receipt(
            tuple(origins), token, self.sessions[0].chunk.stop if self.sessions else 0, self.model_id
        )

    @property
    def unsafe(self) -> Failure | None:
        if not self.in_flight.unsafe:
            return None
        pages = [
            f"{table[:_LISTED_PAGES].tolist()}{' and more' * (len(table) > _LISTED_PAGES)}"
            for source in self.sources
            for table in (source.range.memory.tables if source.range else ())
        ]
        problem = f"{self.in_flight.unsafe}. Restart the process before you reuse this request's pages"
        return self.ctx.failure(FailureReason.FENCE_FAILED, f"{problem}: {', '.join(pages)}")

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
    def has_chunk(self) -> bool:
        return self.started

    @guard
    def is_under_way(self) -> bool:
        """Waiting for a chunk, or for a turn in the ring, is mere queueing."""
        return bool(self.in_flight.transfers) or (self.watch is not None and not self.watch.over)

    @guard
    def has_everything(self) -> bool:
        return not (self.unrouted or self.unfinished)

    @guard
    def is_drained(self) -> bool:
        return self.failure is not None and (not self.in_flight.page_holds or bool(self.in_flight.unsafe))

    @guard
    def shares_a_room(self) -> bool:
        return bool(self._rivals())

    @guard
    def had_finished(self, session: RecvSession) -> bool:
        return session.finished

    @guard
    def was_never_accepted(self, session: RecvSession) -> bool:
        """Then the sender may just have restarted, and nothing of this request was lost with it."""
        lost = session.failure is not None and session.failure.reason is FailureReason.PEER_LOST
        return lost and not any(each.accepted for each in session.of_its_stage())

    @guard
    def was_forgotten(self, session: RecvSession) -> bool:
        """The sender did not restart after all, so it may have ended its request over the lost link."""
        return session.origin is None and session.peer.epoch in session.source.lost_epochs

    @guard
    def is_withdrawn(self, session: RecvSession) -> bool:
        return not session.is_open

    @guard
    def contradicts_request(self, fact: tuple[RecvSession, ChunkReady]) -> bool:
        return self.objection(*fact) is not None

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
            self.routes.rooms.setdefault(source.info, {})[self] = None
            self.routes.find(source)

    @action
    def claim_room(self, source: Source) -> None:
        for session in self.routes.claim(source):
            self.unrouted, source.is_routed = self.unrouted - (not source.is_routed), True
            self.unaccepted, self.unfinished = self.unaccepted + 1, self.unfinished + 1
            source.sessions.append(session)
            self.sessions.append(session)

    @action
    def find_sender_again(self, session: RecvSession) -> None:
        source, lost = session.source, session.of_its_stage()
        if session.peer.info is not None or len(lost) > 1:
            source.lost, source.lost_epochs = session, source.lost_epochs | {session.peer.epoch}
        source.close(lost, session.failure)
        self.sessions = [each for each in self.sessions if each not in lost]
        source.sessions = [each for each in source.sessions if each not in lost]
        source.claimed_stages -= {session.peer.pp_rank}
        self.unrouted, source.is_routed = self.unrouted + source.is_routed, False
        self.unaccepted, self.unfinished = self.unaccepted - len(lost), self.unfinished - len(lost)
        self.routes.find(source)

    @action
    def announce_destination(self, fact: object) -> None:
        if self.watch is not None and not self.watch.over:
            return
        sessions = fact.sessions if isinstance(fact, Source) else self.sessions
        for session in [fact] if isinstance(fact, RecvSession) else sessions:
            terms, wanted = session.peer.terms, session.source.range
            if wanted and session.is_open and terms.paths and not session.announced:
                session.announced, session.mappings = True, self.mappings_for(session)
                groups = 1 + max([each.src.group for each in session.mappings], default=0)
                session.tables = (tables.EMPTY,) * groups
                wanted.watch_coverage(session.mappings)
                ours = tuple(map(tables.pack, wanted.memory.tables)) if terms.has_mode("write") else ()
                session.peer.send(DstReady(session.claim_id, ours), sum([len(each.entries) for each in ours]))

    @action
    def queue_slices(self, fact: tuple[RecvSession, ChunkReady]) -> None:
        (session, chunk), source = fact, fact[0].source
        assert source.range is not None
        supplier = session.peer.rank
        if chunk.last:
            source.range.settle(chunk.stop)
        session.want(source.range.slices(supplier, session.mappings, session.tables, session.chunk, chunk))
        session.chunk, self.started = chunk, True
        if all(each.chunk.sealed for each in source.sessions) and (gap := source.range.gap()):
            self.fail(FailureReason.REQUEST_MISMATCH, f"{gap}. Check the senders' ownership masks.")
            self.ctx.signal(self, "broken", self.failure)

    @action
    def count_bytes(self, segment: RecvSegment) -> None:
        self.add_moved(segment.size_bytes)

    @action
    def finish_session(self, fact: tuple[RecvSession, ChunkReady] | RecvSegment) -> None:
        session = fact[0] if isinstance(fact, tuple) else fact.session
        if session.chunk.sealed and not (
            session.todo or session.transfers or session.finished or self.failure
        ):
            session.finished, self.unfinished = True, self.unfinished - 1
            session.peer.send(Finished(session.claim_id, session.unasked_bytes))

    @action
    def stop(self) -> None:
        if self.watch is not None:
            self.watch.revoked = True
        self.leave_rooms()

    @action
    def leave_rooms(self) -> None:
        for source in self.sources:
            source.close(source.sessions)
            self.routes.leave(source)

    @action
    def adopt_unsafe_pages(self, failures: list[Failure | None]) -> None:
        """It outranks whatever else went wrong, on any rank."""
        self.verdict = next(filter(None, failures), self.verdict)

    @action
    def fail_unsafe_pages(self) -> None:
        self.failure = self.failure or self.ctx.failure(FailureReason.TRANSPORT_ERROR, self.in_flight.unsafe)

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
    def fail_peer(self, session: RecvSession) -> None:
        assert session.failure is not None
        self.note_failure(session.failure)

    @action
    def fail_lost_claim(self, session: RecvSession) -> None:
        assert session.source.lost is not None
        self.fail_peer(session.source.lost)

    @action
    def fail_chunk(self, fact: tuple[RecvSession, ChunkReady]) -> None:
        problem = f"in room {fact[0].source.info.room}, {fact[0].peer.name} {self.objection(*fact)}"
        self.fail(FailureReason.REQUEST_MISMATCH, f"{problem}. Both sides must describe the same request.")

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

    def _rivals(self) -> list[tuple[BootstrapInfo, Request]]:
        rooms = self.routes.rooms
        return [(source.info, rival) for source in self.sources for rival in rooms.get(source.info, ())]
