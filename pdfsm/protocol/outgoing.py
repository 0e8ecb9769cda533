"""A request on the sending side. It offers what is computed, and serves what the receiver pulls."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import attrs

from pdfsm._events import FailureReason, Succeeded
from pdfsm.fsm.record import action, event, guard
from pdfsm.layout.cuts import Cut, size_bytes
from pdfsm.layout.planner import Memory
from pdfsm.protocol.commands import Gate, Watch, Write
from pdfsm.protocol.request import Request
from pdfsm.protocol.room import OutLeg, Room
from pdfsm.wire.messages import Accept, Dropped, Landed, Offer, Path, Pull, Token, printable

if TYPE_CHECKING:
    from pdfsm.protocol.sender import SenderNode


@attrs.frozen(eq=False)
class Chunk:
    """The tokens up to `stop`, readable layer by layer as `gate` lets them go."""

    stop: int
    last: bool
    memory: Memory
    gate: Gate | None = None


@attrs.frozen(eq=False)
class Order:
    """A pull, as it arrived."""

    leg: OutLeg
    pull: Pull
    frame: Sequence[bytes]


class Outgoing(Request):
    __slots__ = (
        "chunks", "legs", "memory", "offered", "room", "room_number", "shown", "stages", "start",
        "watch", "writes",
    )  # fmt: skip

    SIGNALS = Request.SIGNALS | {"claimed", "ready", "send", "written", "finished", "closing"}
    PULL_SIGNAL: ClassVar[str]
    node: SenderNode

    def __init__(
        self, node: SenderNode, request_id: str, room: int, fingerprint: str | None, stages: int
    ) -> None:
        super().__init__(node, request_id, str(room), fingerprint)
        self.room_number, self.stages = room, stages
        self.room: Room | None = None
        self.legs: list[OutLeg] = []
        self.chunks: deque[Chunk] = deque()
        """The first is being offered. It begins at token `start`."""
        self.start = 0
        self.watch: Watch | None = None
        self.memory: Memory | None = None
        self.offered: tuple[int, int, int, bool, bool] = (0, 0, 0, False, False)
        self.shown: Memory | None = None
        self.writes: dict[Write, None] = {}

    def let_go(self) -> None:
        self.watch = None

    # What a kind of cargo adds.

    def seal(self) -> tuple[bool, Token | None]:
        """Whether the last offer may go, and the token it carries."""
        return True, None

    def tables_for(self, leg: OutLeg) -> tuple[bytes, ...] | None:
        return None

    def read(self, order: Order) -> tuple[Sequence[Cut], list[tuple[int, int]]]:
        """The cuts that an order asks for, and where their packed bytes go. Raises `ValueError`."""
        cuts = order.pull.cuts
        self._check_offered(order.leg, cuts)
        return cuts, [(order.pull.address, size_bytes(order.leg.parts, cuts))]

    def places(self) -> Sequence[int]:
        return (self.room_number,)

    def waiting_for(self) -> str:
        if self.failure is not None:
            return f"{len(self.writes)} writes to end" if self.writes else ""
        if self.chunks and self._passed < self.stages:
            return f"the forward pass to finish layer {self._passed + 1} of {self.stages}"
        if self.chunks and self.chunks[0].last and not self.seal()[0]:
            return "set_first_token"
        if self.is_unclaimed():
            return f"a receiver to register room {self.room_number}; {len(self.legs)} of its ranks have"
        if unready := [leg.peer.name for leg in self.legs if not leg.ready]:
            return f"the destination from {', '.join(unready)}"
        if not self.chunks or not self.chunks[0].last:
            return "the host to send the next chunk" if self.chunks else "the host to send"
        unfinished = [leg.peer.name for leg in self.legs if not leg.finished]
        return f"the bytes to reach {', '.join(unfinished)}" if unfinished else ""

    @property
    def _passed(self) -> int:
        if self.watch is None or self.watch.passed >= self.stages:
            return self.stages
        return self.watch.passed - self.watch.passed % self.node.config.layer_interval

    # Guards.

    @guard
    def is_unclaimed(self) -> bool:
        return not self.legs or len(self.legs) < self.legs[0].claim.fanout

    @guard
    def knows_destination(self) -> bool:
        return not self.is_unclaimed() and all(leg.ready for leg in self.legs)

    @guard
    def has_offered(self) -> bool:
        return any(self.offered)

    @guard
    def is_under_way(self) -> bool:
        """Waiting for the host's next chunk, or for the receiver's pages, is mere queueing."""
        if not self.chunks:
            return False
        return bool(self.writes) or self._passed < self.stages or (self.chunks[0].last and not self.seal()[0])

    @guard
    def is_delivered(self) -> bool:
        sealed = self.offered[4]
        return sealed and not self.writes and all(leg.finished for leg in self.legs)

    @guard
    def is_quiet(self) -> bool:
        return self.failure is not None and not self.writes

    @guard
    def fingerprints_differ(self, leg: OutLeg) -> bool:
        return (
            None not in (self.fingerprint, leg.claim.fingerprint)
            and self.fingerprint != leg.claim.fingerprint
        )

    @guard
    def is_out_of_bounds(self, order: Order) -> bool:
        return self._objection(order) is not None

    # Actions.

    @action
    def enter_room(self) -> None:
        self.room = self.node.enter(self.room_number, "registered", self)

    @action
    def accept_claim(self, leg: OutLeg) -> None:
        self.legs.append(leg)
        origin = hashlib.blake2b(self.key, digest_size=12).digest()
        leg.peer.send(Accept(leg.claim.ticket, origin))

    @action
    def queue_chunk(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.memory = chunk.memory

    @action
    def bind_step(self) -> None:
        """Moves on past finished chunks, and ties the first unfinished one to its gate."""
        while self.chunks:
            gate = self.chunks[0].gate
            if gate is not None and self.watch is None:
                self.watch = Watch(self, gate, self.stages)
                self.node.commands.append(self.watch)
            if len(self.chunks) == 1 or self._passed < self.stages:
                return
            self.start, self.watch = self.chunks.popleft().stop, None

    @action
    def offer(self) -> None:
        if not self.chunks or not self.knows_destination():
            return
        chunk, passed = self.chunks[0], self._passed
        sealed, token = self.seal() if chunk.last and passed == self.stages else (False, None)
        offered = (self.start, chunk.stop, passed, chunk.last, sealed)
        if offered == self.offered or not (passed or self.start):
            return
        for leg in self.legs:
            tables = None if self.shown is self.memory else self.tables_for(leg)
            offer = Offer(leg.claim.ticket, *offered, token, tables, self.node.halts)
            leg.peer.send(offer, bulky=bool(tables or (token and token.top_logprobs)))
        self.offered, self.shown = offered, self.memory

    @action
    def write(self, order: Order) -> None:
        assert self.memory is not None
        leg, (cuts, spans) = order.leg, self.read(order)
        write = Write(
            link=leg.peer.link,
            pull=order.pull,
            leg=(self, leg),
            landing=leg.peer.landing,
            parts=leg.parts,
            cuts=cuts,
            size_bytes=sum(size for _, size in spans),
            source=self.memory,
            spans=spans,
            destination=leg.destination,
            verify=leg.peer.terms.verify,
        )
        self.writes[write] = None
        if order.pull.path is Path.CUDA_IPC and not write.verify:
            self.node.signal(self, "written", write)  # The receiver has read; it only asks if we still hold.
        else:
            self.node.commands.append(write)

    @action
    def decline(self, order: Order) -> None:
        order.leg.close(self.failure)  # The cause must reach the receiver first.
        order.leg.peer.send(Dropped(order.pull.number, True, "the request has ended"))

    @action
    def confirm_write(self, write: Write) -> None:
        del self.writes[write]
        self.moved_bytes += write.size_bytes
        self.node.moved_bytes += write.size_bytes
        write.leg[1].peer.send(Landed(write.pull.number, write.checksum))

    @action
    def disown_write(self, write: Write) -> None:
        self.writes.pop(write, None)
        why = printable(write.error or "the request has ended")
        write.leg[1].peer.send(Dropped(write.pull.number, write.clean, why))

    @guard
    def write_failed(self, write: Write) -> bool:
        return write.error is not None

    @action
    def halt(self) -> None:
        for write in self.writes:
            write.revoked = True
        if self.watch is not None:
            self.watch.revoked = True
        if self.chunks and self.has_offered():
            self.node.halts += any(Path.CUDA_IPC in leg.peer.terms.paths for leg in self.legs)
        self.leave_room()

    @action
    def leave_room(self) -> None:
        if self.room is not None:
            self.node.signal(self.room, "left", self.failure)
        self.room = self.memory = self.shown = None
        self.chunks.clear()

    @action
    def abandon_writes(self) -> None:
        """Safe, because an abandoned write is never confirmed: whatever it reads, no result depends on it."""
        self.writes.clear()

    @action
    def blame_fingerprint(self, leg: OutLeg) -> None:
        self.blame(
            FailureReason.REQUEST_MISMATCH,
            f"room {self.room_number} has the fingerprint {self.fingerprint!r} here and "
            f"{leg.claim.fingerprint!r} on {leg.peer.name}. The router paired two different requests.",
        )

    @action
    def blame_order(self, order: Order) -> None:
        self.blame(FailureReason.REQUEST_MISMATCH, f"{order.leg.peer.name} {self._objection(order)}")

    @action
    def blame_no_claim(self) -> None:
        self.blame(
            FailureReason.CLAIM_TIMEOUT,
            f"no receiver registered room {self.room_number} on all its ranks "
            f"within {self.limit('claim_timeout_s')}. "
            "Check that the router gives both sides the same room and DP rank.",
        )

    @event
    def succeeded(self) -> Succeeded:
        return Succeeded(self.id)

    def _objection(self, order: Order) -> str | None:
        peer, path = order.leg.peer, order.pull.path
        try:
            _, spans = self.read(order)
        except ValueError as error:
            return str(error)
        if path not in peer.terms.paths:
            return f"asked for the path {path}, which was not agreed"
        if path is Path.CUDA_IPC:
            return None
        if peer.landing is None or peer.landing.path is not path:
            return "asked for bytes before it registered its memory"
        if path is Path.DIRECT:
            return None if order.leg.destination else "asked for a direct write without its page tables"
        low, high = peer.landing.base, peer.landing.base + peer.landing.size_bytes
        for address, size in spans:
            if not low <= address <= high - size:
                return f"asked for {size} bytes at {address:#x}, but registered only {low:#x} to {high:#x}"
        return None

    def _check_offered(self, leg: OutLeg, cuts: Sequence[Cut]) -> None:
        start, stop, stages, last, _ = self.offered
        if not cuts or not self.has_offered():
            raise ValueError("asked for nothing, or before anything was offered")
        for cut in cuts:
            if cut.part >= len(leg.parts) or cut.last > len(leg.parts[cut.part].stages):
                raise ValueError("asked for a buffer that this rank does not owe it")
            part = leg.parts[cut.part]
            group, computed = part.src.layout, part.stages[cut.last - 1] < stages
            limit = stop if computed else start
            if part.whole_pages:
                limit = (limit + (group.page_size - 1 if computed and last else 0)) // group.page_size
            if (group.moves_last and not (computed and last)) or (cut.stop > limit and not group.slots):
                raise ValueError(f"asked for units up to {cut.stop}, which were not offered")
