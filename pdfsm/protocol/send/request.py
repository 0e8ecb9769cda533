"""A request on the sending side: `specs/send.toml`."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable, Sequence

import attrs

from pdfsm._events import FailureReason, Succeeded
from pdfsm.fsm.record import action, event, guard
from pdfsm.layout.pairing import ShardMapping
from pdfsm.layout.planner import Memory
from pdfsm.layout.slices import size_bytes
from pdfsm.protocol.link.commands import PublishStops, Range, ReadyEvent
from pdfsm.protocol.link.peer import Peer
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.send.claimant import SendSession
from pdfsm.protocol.send.destination import Destination
from pdfsm.protocol.send.room import RoomRequest, Rooms
from pdfsm.wire.messages import Accept, ChunkReady, Failure, Segment, TableUpdate, Token

_NAMED_OBSTACLES = 3
ENDED = "the request has ended"


@attrs.frozen(eq=False)
class Chunk:
    """The tokens up to `stop`, readable layer by layer as `ready` lets them go."""

    stop: int
    last: bool
    memory: Memory
    ready: ReadyEvent | None = None


@attrs.define(eq=False)
class RequestedSegment:
    """One segment of a transfer, on its way through its request's lifecycle."""

    session: SendSession
    segment: Segment
    index: int
    remote: int | None
    """Its offset in the receiver's ring, if it goes there."""
    objection: str | None
    range: Range | None = None
    confirmed: bool = False


class SendRequest(RoomRequest):
    __slots__ = ("chunks", "destination", "layers", "start", "table", "writes")

    SIGNALS = Request.SIGNALS | {
        "claimed",
        "dst_ready",
        "send",
        "requested",
        "written",
        "finished",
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
        self.table, self.layers, self.destination = rooms, layers, Destination()
        self.chunks: deque[Chunk] = deque()
        """The first is being announced, and begins at token `start`. The last has the newest page tables."""
        self.start, self.receivers, self.room = 0, 1, None
        self.writes: dict[Range, SendSession] = {}

    # What a payload adds, or a request with several receivers.

    def destinations(self) -> Iterable[Destination]:
        return (self.destination,)

    def destination_of(self, session: SendSession) -> Destination:
        return self.destination

    def seal(self) -> tuple[bool, Token | None]:
        """Whether the last chunk may be announced as final, and the token it carries."""
        return True, None

    def table_updates(self, session: SendSession, shown_tokens: int) -> tuple[TableUpdate, ...]:
        return ()

    def mappings_for(self, session: SendSession) -> Sequence[ShardMapping]:
        return session.peer.terms.mappings

    def objection(self, session: SendSession, segment: Segment) -> str | None:
        announced, mappings = self.destination_of(session).announced, self.mappings_for(session)
        if not segment.slices or announced is None:
            return "asked for nothing, or before anything was announced"
        start, stop, layers, last, _ = announced
        for each in segment.slices:
            if each.mapping >= len(mappings) or each.last > len(mappings[each.mapping].layers):
                return "asked for a buffer that this rank does not owe it"
            mapping = mappings[each.mapping]
            group, computed = mapping.src.layout, mapping.layers[each.last - 1] < layers
            limit = stop if computed else start
            if mapping.whole_pages:
                limit = (limit + (group.page_size - 1 if computed and last else 0)) // group.page_size
            if (group.moves_last and not (computed and last)) or (each.stop > limit and not group.slots):
                return f"asked for units up to {each.stop}, which were not announced"
        if (actual_bytes := size_bytes(mappings, segment.slices)) != segment.size_bytes:
            return f"made room for {segment.size_bytes} bytes, and asked for {actual_bytes}"
        return None

    def enter(self) -> None:
        self.enter_room()

    def places(self) -> Sequence[int]:
        return self.rooms

    def peers(self) -> list[Peer]:
        return [session.peer for each in self.destinations() for session in each.sessions]

    def is_moving(self) -> bool:
        return bool(self.writes)

    def waiting_for(self) -> str:
        sessions = [session for each in self.destinations() for session in each.sessions]
        if self.failure is not None:
            return f"{len(self.writes)} writes to end" if self.writes else ""
        if self.chunks and self._layers_done < self.layers:
            return f"the forward pass to finish layer {self._layers_done + 1} of {self.layers}"
        if self.chunks and self.chunks[0].last and not self.seal()[0]:
            return "set_first_token"
        if not any(each.is_complete for each in self.destinations()):
            return f"a receiver to register room {self.rooms[0]}; {len(sessions)} of its ranks have"
        if unready := [each.peer.name for each in sessions if not each.ready]:
            return f"the destination from {', '.join(unready)}"
        if not self.chunks or not self.chunks[0].last:
            return "the host to send the next chunk" if self.chunks else "the host to send"
        unfinished = [each.peer.name for each in sessions if not each.finished]
        return f"the bytes to reach {', '.join(unfinished)}" if unfinished else ""

    @property
    def _layers_done(self) -> int:
        if self.watch is None or self.watch.done >= self.layers:
            return self.layers
        return self.watch.done - self.watch.done % self.ctx.config.layer_interval

    # Guards.

    @guard
    def is_unclaimed(self) -> bool:
        return not self.destination.is_complete

    @guard
    def knows_destination(self) -> bool:
        return self.destination.is_ready

    @guard
    def has_announced(self) -> bool:
        return self.destination.announced is not None

    @guard
    def is_under_way(self) -> bool:
        """Waiting for the host's next chunk, or for the receiver's pages, is mere queueing."""
        if not self.chunks:
            return False
        if self.is_moving() or self._layers_done < self.layers:
            return True
        return self.chunks[0].last and not self.seal()[0]

    @guard
    def is_delivered(self) -> bool:
        return not self.writes and self.destination.is_served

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
    def write_failed(self, requested: RequestedSegment) -> bool:
        return requested.range is None or requested.range.error is not None

    # Actions.

    @action
    def enter_room(self) -> None:
        self.table.enter(self.rooms[0], "registered", self)

    @action
    def accept_claim(self, session: SendSession) -> None:
        self.destination_of(session).add(session)
        session.peer.send(Accept(session.claim.claim_id, self.digest, self.model_id))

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
        for destination in self.destinations() if self.chunks else ():
            if destination.is_ready:
                self._announce(destination)

    def _announce(self, destination: Destination) -> None:
        chunk, newest, done = self.chunks[0], (self.chunks[-1].stop, self.chunks[-1].last), self._layers_done
        sealed, token = self.seal() if chunk.last and done == self.layers else (False, None)
        announced, shown = (self.start, chunk.stop, done, chunk.last, sealed), destination.shown
        if announced == destination.announced or not (done or self.start):
            return
        token_bytes = token.size_bytes if token else 0
        for session in destination.sessions:
            tables = () if shown == newest else self.table_updates(session, shown[0] if shown else 0)
            message = ChunkReady(session.claim.claim_id, *announced, token, tables, self.table.stops)
            session.peer.send(message, token_bytes + sum([len(each.entries) for each in tables]))
        destination.announced, destination.shown = announced, newest

    @action
    def join_write(self, requested: RequestedSegment) -> None:
        session, segment = requested.session, requested.segment
        remote = session.tables if requested.remote is None else requested.remote
        mappings, memory = self.mappings_for(session), self.chunks[-1].memory
        requested.range = Range(requested.index, mappings, segment.slices, segment.size_bytes, memory, remote)
        self.writes[requested.range] = session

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
        for write in self.writes:
            write.error = write.error or ENDED
        if self.watch is not None:
            self.watch.revoked = True
        if self.chunks and any(each.may_be_reading for each in self.destinations()):
            self.publish_stop()
        self.leave_room()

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
            f"{session.claim.fingerprint!r} on {session.peer.name}. The router paired different requests.",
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
        claimants = [each.sessions[0].claimant for each in self.destinations() if each.sessions]
        missing = [stage for each in claimants for stage in range(each.pp_size) if stage not in each.stages]
        return f" (its stage {missing[0]} has not)" if missing else ""

    @event
    def succeeded(self) -> Succeeded:
        return Succeeded(self.id)
