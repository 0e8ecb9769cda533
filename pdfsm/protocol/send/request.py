"""A request on the sending side: `specs/send.toml`."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence

import attrs

from pdfsm._events import FailureReason, Succeeded
from pdfsm.fsm.record import Record, action, event, guard
from pdfsm.layout.pairing import ShardMapping
from pdfsm.layout.planner import Memory
from pdfsm.layout.slices import size_bytes
from pdfsm.protocol.link.commands import Job, PublishStops, Range, ReadyEvent
from pdfsm.protocol.link.peer import Peer
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.send.room import Room, RoomRequest, Rooms
from pdfsm.protocol.send.session import Claimant, SendSession
from pdfsm.wire.messages import ChunkReady, Failure, Segment, TableUpdate, Token

_NAMED_OBSTACLES = 3
ENDED = "the request has ended"


@attrs.define(eq=False)
class Chunk:
    """The tokens up to `stop`, readable layer by layer as `ready` lets them go."""

    stop: int
    last: bool
    memory: Memory
    ready: ReadyEvent | None = None


@attrs.define(eq=False)
class RequestedSegment:
    """One segment of a transfer, as a question to its request. That fills in the last four fields."""

    transfer: Record
    job: Job
    session: SendSession
    segment: Segment
    index: int
    remote: int | None
    """Its offset in the receiver's ring, if it goes there."""
    objection: str | None
    is_deferred: bool = False
    foreseen: Range | None = None
    range: Range | None = None
    confirmed: bool = False


class SendRequest(RoomRequest):
    __slots__ = ("chunks", "deferred", "destinations", "layers", "room", "start", "table", "writes")

    SIGNALS = Request.SIGNALS | {
        "claimed",
        "dst_ready",
        "send",
        "requested",
        "written",
        "closing",
    }

    def __init__(
        self,
        rooms: Rooms,
        collisions: dict[Hashable, Request],
        request_id: str,
        room: int,
        fingerprint: str | None,
        layers: int,
    ) -> None:
        super().__init__(rooms.ctx, collisions, request_id, (room,), fingerprint)
        self.table, self.layers, self.start, self.receivers = rooms, layers, 0, 1
        self.room: Room | None = None
        self.destinations: dict[Claimant, None] = {}
        self.chunks: deque[Chunk] = deque()
        """The first is being announced, and begins at token `start`. The last has the newest page tables."""
        self.writes: dict[Range, RequestedSegment] = {}
        self.deferred: list[RequestedSegment] = []

    # What a payload adds.

    def awaits_token(self) -> bool:
        return False

    def final_token(self) -> Token | None:
        return None

    def table_updates(self, session: SendSession, shown_tokens: int) -> tuple[TableUpdate, ...]:
        return ()

    def mappings_for(self, session: SendSession) -> Sequence[ShardMapping]:
        return session.peer.terms.mappings

    def objection(self, session: SendSession, segment: Segment, is_due: bool = False) -> str | None:
        """Unless it `is_due`, a segment may have what the next announcement will."""
        chunk, mappings = session.claimant.announced, self.mappings_for(session)
        if not segment.slices or chunk is None:
            return "asked for nothing, or before anything was announced"
        layers = chunk.layers if is_due else max(chunk.layers, chunk.coming)
        for each in segment.slices:
            if each.mapping >= len(mappings) or each.last > len(mappings[each.mapping].layers):
                return "asked for a buffer that this rank does not owe it"
            mapping = mappings[each.mapping]
            group, computed = mapping.src.layout, mapping.layers[each.last - 1] < layers
            limit, is_final = chunk.stop if computed else chunk.start, computed and chunk.last
            if mapping.whole_pages:
                limit = (limit + (group.page_size - 1 if is_final else 0)) // group.page_size
            if (group.moves_last and not is_final) or (each.stop > limit and not group.slots):
                return f"asked for units up to {each.stop}, which were not announced"
        if (actual_bytes := size_bytes(mappings, segment.slices)) != segment.size_bytes:
            return f"made room for {segment.size_bytes} bytes, and asked for {actual_bytes}"
        return None

    def places(self) -> Sequence[int]:
        return self.rooms

    def peers(self) -> list[Peer]:
        return [peer for each in self.destinations for peers in each.peers.values() for peer in peers]

    def is_moving(self) -> bool:
        return bool(self.writes)

    def waiting_for(self) -> str:
        sessions = [session for each in self.destinations for session in each.sessions]
        if self.failure is not None:
            return f"{len(self.writes)} writes to end" if self.writes else ""
        if self.chunks and self._layers_done < self.layers:
            return f"the forward pass to finish layer {self._layers_done + 1} of {self.layers}"
        if self.chunks and self.chunks[0].last and self.awaits_token():
            return "set_first_token"
        if not self.count_destinations("accepted"):
            return f"a receiver to register room {self.rooms[0]}; {len(sessions)} of its ranks have"
        if unready := [each.peer.name for each in sessions if "ready" not in each.sets]:
            return f"the destination from {', '.join(unready)}"
        if not self.chunks or not self.chunks[0].last:
            return "the host to send the next chunk" if self.chunks else "the host to send"
        unfinished = [each.peer.name for each in sessions if "finished" not in each.sets]
        return f"the bytes to reach {', '.join(unfinished)}" if unfinished else ""

    def count_destinations(self, states: str) -> int:
        """Those whose sessions are all in that set."""
        count = 0
        for each in self.destinations:
            count += each.counts[states] == each.size
        return count

    @property
    def _layers_done(self) -> int:
        if self.watch is None or self.watch.done >= self.layers:
            return self.layers
        return self.watch.done - self.watch.done % self.ctx.config.layer_interval

    # Guards.

    @guard
    def has_entered(self) -> bool:
        return self.room is not None

    @guard
    def is_unclaimed(self) -> bool:
        return self.failure is None and self.count_destinations("accepted") < self.receivers

    @guard
    def knows_destination(self) -> bool:
        return bool(self.count_destinations("ready"))

    @guard
    def has_announced(self) -> bool:
        return bool(self.chunks) and any(each.announced for each in self.destinations)

    @guard
    def is_under_way(self) -> bool:
        """Waiting for the host's next chunk, or for the receiver's pages, is mere queueing."""
        if not self.chunks:
            return False
        if self.is_moving() or (self.watch is not None and self._layers_done < self.layers):
            return True
        return self.chunks[0].last and self.awaits_token()

    @guard
    def is_delivered(self) -> bool:
        if self.writes or not self.chunks:
            return False
        for each in self.destinations:
            if each.counts["finished"] != each.size or not (each.announced and each.announced.sealed):
                return False
        return len(self.destinations) >= max(1, self.receivers)

    @guard
    def is_drained(self) -> bool:
        return self.failure is not None and not self.writes

    @guard
    def fingerprints_differ(self, session: SendSession) -> bool:
        """The model's, which is its id, or the prompt's, which counts only if both sides give one."""
        ours, theirs = self.fingerprint, session.claim.fingerprint
        return self.model_id != session.claim.model_id or (None not in (ours, theirs) and ours != theirs)

    @guard
    def is_out_of_bounds(self, requested: RequestedSegment) -> bool:
        return (self.objection(requested.session, requested.segment) or requested.objection) is not None

    @guard
    def is_early(self, requested: RequestedSegment) -> bool:
        chunk = requested.session.claimant.announced
        return bool(
            chunk and chunk.coming and self.objection(requested.session, requested.segment, is_due=True)
        )

    @guard
    def write_failed(self, requested: RequestedSegment) -> bool:
        return requested.range is None or requested.range.error is not None

    # Actions.

    @action
    def enter_room(self) -> None:
        self.room = self.table.enter(self.rooms[0], "registered", self)

    @action
    def accept_claim(self, session: SendSession) -> None:
        self.destinations[session.claimant] = None
        self.ctx.signal(session, "accepted", self)

    @action
    def queue_chunk(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)

    @action
    def watch_layers(self) -> None:
        """Moves on past finished chunks, and watches the first unfinished one."""
        while self.chunks:
            if self.watch is None:
                self.await_event(self.chunks[0].ready, self.layers)
            if len(self.chunks) == 1 or self._layers_done < self.layers:
                return
            self.start, self.watch = self.chunks.popleft().stop, None

    @action
    def announce_chunk(self) -> None:
        """One that is not computed yet too, so that the receiver can check it and work ahead."""
        for destination in self.destinations if self.chunks else ():
            if destination.is_all("ready"):
                self._announce(destination)

    def _announce(self, destination: Claimant) -> None:
        chunk, newest, done = self.chunks[0], (self.chunks[-1].stop, self.chunks[-1].last), self._layers_done
        sealed = chunk.last and done == self.layers and not self.awaits_token()
        token = self.final_token() if sealed else None
        coming = self.layers if not done and chunk.ready and not chunk.ready.is_layerwise else 0
        about, shown = (self.start, chunk.stop, done, chunk.last, sealed), destination.shown
        if (announced := ChunkReady(0, *about, coming=coming)) == destination.announced:
            return
        for session in destination.sessions:
            tables = () if shown == newest else self.table_updates(session, shown[0] if shown else 0)
            bulk_bytes = (token.size_bytes if token else 0) + (
                sum([len(each.entries) for each in tables]) if tables else 0
            )
            session.peer.send(
                ChunkReady(session.claim.claim_id, *about, token, tables, self.table.stops, coming),
                bulk_bytes,
            )
        destination.announced, destination.shown = announced, newest

    @action
    def defer_write(self, requested: RequestedSegment) -> None:
        requested.foreseen, requested.is_deferred = requested.foreseen or self._range(requested), True
        self.deferred.append(requested)

    @action
    def resume_transfers(self) -> None:
        """They ask again."""
        deferred, self.deferred = self.deferred, []
        for each in deferred:
            each.is_deferred = False
            self.ctx.signal(each.transfer, "asked")

    @action
    def join_write(self, requested: RequestedSegment) -> None:
        requested.range = requested.foreseen or self._range(requested)
        self.writes[requested.range] = requested

    def _range(self, requested: RequestedSegment) -> Range:
        session, segment = requested.session, requested.segment
        remote = session.tables if requested.remote is None else requested.remote
        mappings, memory = self.mappings_for(session), self.chunks[-1].memory
        return Range(requested.index, mappings, segment.slices, segment.size_bytes, memory, remote)

    @action
    def confirm_write(self, requested: RequestedSegment) -> None:
        self.disown_write(requested)
        self.add_moved(requested.segment.size_bytes)
        requested.confirmed = True

    @action
    def disown_write(self, requested: RequestedSegment) -> None:
        if requested.range is not None:
            self.writes.pop(requested.range, None)

    @action
    def abandon_writes(self) -> None:
        """Safe, because an abandoned write is never confirmed: whatever it reads, no result depends on it."""
        self.writes.clear()

    @action
    def stop(self) -> None:
        self.void_writes()
        if self.watch is not None:
            self.watch.revoked = True
        if self.chunks and any(each.may_be_reading for each in self.destinations):
            self.publish_stop()
        self.leave_room()
        self.resume_transfers()

    def void_writes(self, only: Claimant | None = None) -> None:
        """One that still waits for its connection will never begin, so it does not keep the source."""
        for write, each in list(self.writes.items()):
            if only in (None, each.session.claimant):
                write.error = write.error or ENDED
                if each.session.peer.connections.is_waiting(each.job):
                    del self.writes[write]

    def publish_stop(self) -> None:
        self.table.stops += 1
        self.ctx.command(PublishStops(self.table.stops))

    @action
    def leave_room(self) -> None:
        if self.room is not None and self.room.request is self:
            self.room.signal("left", self.failure)
        self.chunks.clear()

    @action
    def fail_fingerprint(self, session: SendSession) -> None:
        self.note_failure(self.fingerprint_failure(session))

    def fingerprint_failure(self, session: SendSession) -> Failure:
        if self.model_id != session.claim.model_id:
            return self.model_failure(session.peer, session.claim.model_id)
        return self.ctx.failure(
            FailureReason.REQUEST_MISMATCH,
            f"room {self.rooms[0]} has the fingerprint {self.fingerprint!r} here and "
            f"{session.claim.fingerprint!r} on {session.peer.name}. The router paired different requests, "
            "or the two servers tokenize differently.",
        )

    @action
    def fail_bounds(self, requested: RequestedSegment) -> None:
        self.note_failure(self.bounds_failure(requested))

    def bounds_failure(self, requested: RequestedSegment) -> Failure:
        problem = self.objection(requested.session, requested.segment) or requested.objection
        return self.ctx.failure(FailureReason.REQUEST_MISMATCH, f"{requested.session.peer.name} {problem}")

    @action
    def fail_no_claim(self) -> None:
        problem = f"no receiver registered room {self.rooms[0]} on all its ranks{self._missing_stages()}"
        cure = "Check that the router gives both sides the same room and DP rank."
        if blocked := [*self.ctx.unreachable.copy().values()][-_NAMED_OBSTACLES:]:
            cure = f"Meanwhile {'; '.join(blocked)}. Check the firewall, advertise_host and port_range."
        self.fail(FailureReason.CLAIM_TIMEOUT, f"{problem} within {self.limit('claim_timeout_s')}. {cure}")

    def _missing_stages(self) -> str:
        missing = [
            stage
            for each in self.destinations
            for stage in range(each.infos[0].pp_size)
            if stage not in each.peers
        ]
        return f" (its stage {missing[0]} has not)" if missing else ""

    @event
    def succeeded(self) -> Succeeded:
        return Succeeded(self.id)
