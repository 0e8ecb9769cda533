"""One rank's network, helper threads and copier, and the work that is pending on them."""

from __future__ import annotations

import enum
import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs

from pdfsm.check.fake.memory import CellMemory, Cells
from pdfsm.layout.plan import Plan
from pdfsm.protocol.link.commands import HangUp, Job, Post
from pdfsm.runtime.tasks import Runnable
from pdfsm.transports.base import Connection, Handle, Status, TransportError
from pdfsm.wire.messages import Address, Envelope
from pdfsm.wire.routes import NoRoute, RouteTable

FAILURE = "it failed"


class Outcome(enum.StrEnum):
    DONE = "done"
    FAILED = "failed"
    """A task raises. An operation leaves junk, and writes nothing afterwards."""
    IN_DOUBT = "in_doubt"
    """An operation reports an error, and its junk may land at any time."""
    HUNG = "hung"
    """It stays pending, and an operation's junk may land at any time. Cancelling it leaves it in doubt."""
    CORRUPT = "corrupt"
    """An operation leaves junk, and reports success."""


class Store(NamedTuple):
    """Cells on their way into the memory of the rank named `to`."""

    to: str
    through: str
    """It lands only while that is in the rank's `FakeIO.open`."""
    number: int
    """Of its transfer."""
    cells: Cells
    late: bool
    """If so, it lands at any time or never. If not, before anything that follows it in the outbox."""


class Source(NamedTuple):
    """What a read finds at its peer. The default is a process that is gone."""

    values: Mapping[int, Hashable] = {}
    stops: int | None = None


@attrs.define(eq=False)
class Operation(Handle):
    """A plan under way: a write to a peer, a read from one, or a copy (a gather or a scatter)."""

    kind: Literal["write", "read", "copy"]
    moves: tuple[tuple[int, int], ...]
    cells: Cells = ()
    """What it would store, were it carried out the moment it began."""
    connection: Connection | None = None
    through: str = ""
    """The name of the peer's registration."""
    job: Job | None = None
    status: Status = "pending"
    error: str = ""
    cancelled: bool = False
    hung: bool = False

    @property
    def peer(self) -> str:
        return self.through.partition("/")[0]

    @property
    def number(self) -> int:
        """Of its transfer."""
        transfer: Any = self.job and self.job.owner
        return int(transfer.number)

    def poll(self) -> Status:
        return self.status

    def cancel(self) -> None:
        self.cancelled = self.kind != "copy"

    def outcomes(self) -> tuple[Outcome, ...]:
        """The first needs no fault."""
        if self.cancelled:
            return (Outcome.IN_DOUBT,)
        if self.hung:
            return ()
        return (Outcome.DONE, Outcome.FAILED) if self.kind == "copy" else tuple(Outcome)


@attrs.define(eq=False)
class Call:
    """A task on a helper thread: a lookup, register, fence, connect, disconnect or checksum."""

    task: Runnable
    hung: bool = False

    @property
    def kind(self) -> str:
        return self.task.name

    def outcomes(self) -> tuple[Outcome, ...]:
        """The first needs no fault. Lookups have a timeout, and a checksum waits for no peer."""
        if self.hung:
            return ()
        can_hang = self.kind not in ("lookup", "checksum")
        return (Outcome.DONE, Outcome.FAILED, Outcome.HUNG) if can_hang else (Outcome.DONE, Outcome.FAILED)


Work: TypeAlias = Operation | Call


class FakeIO:
    """The executor's `Network`, `Helpers` and `Copier`."""

    def __init__(self, name: str, memory: CellMemory) -> None:
        self.name, self.memory, self.now = name, memory, 0.0
        self.pending: list[Work] = []
        self.incoming: list[Envelope] = []
        self.outbox: list[Post | HangUp | Store] = []
        self.open: set[str] = set()
        """The registrations that are not fenced, and the reads in doubt whose connection is not closed."""
        self.connections = self.rings = self.stops = 0
        """Open connections, rings ever allocated, and the stops that were last published."""
        self.unfenced = self.unclosed = 0
        """The registrations and connections that stay open because ending them failed."""
        self.broken_links: set[int] = set()
        """Posts on these find the socket gone."""
        self.failing = False
        """While set, every call of a transport, the copier or the bootstrap server raises."""
        self.answer: RouteTable | NoRoute | None = None

    def clock(self) -> float:
        return self.now

    def raise_if_failing(self) -> None:
        if self.failing:
            raise TransportError(FAILURE)

    def begin(
        self,
        kind: Literal["write", "read", "copy"],
        plan: Plan,
        connection: Connection | None = None,
        through: str = "",
    ) -> Operation:
        self.raise_if_failing()
        moves, values = self.memory.moves(plan), {} if kind == "read" else self.memory.values
        cells = tuple([(dst, values.get(src)) for src, dst in moves])
        self.pending.append(operation := Operation(kind, moves, cells, connection, through))
        return operation

    # Network.

    def receive(self, deliver: Callable[[Envelope], None]) -> bool:
        incoming, self.incoming = self.incoming, []
        for envelope in incoming:
            deliver(envelope)
        return False

    def catch_up(self) -> bool:
        return False

    def post(self, post: Post) -> bool:
        if post.link not in self.broken_links:
            self.outbox.append(post)
        return post.link not in self.broken_links

    def hang_up(self, link: int) -> None:
        self.broken_links.discard(link)
        self.outbox.append(HangUp(link))

    def look_up(self, server: Address) -> RouteTable | NoRoute:
        self.raise_if_failing()
        assert self.answer is not None
        return self.answer

    # Helpers.

    def submit(self, task: Runnable) -> None:
        self.pending.append(Call(task))

    # Copier.

    def start(self, plan: Plan) -> Handle:
        return self.begin("copy", plan)

    def prepare(self, plan: Plan) -> Plan:
        return plan

    def checksum(self, plan: Plan) -> int:
        self.raise_if_failing()
        packed = sorted((dst, repr(self.memory.values.get(src))) for src, dst in self.memory.moves(plan))
        return zlib.crc32(repr(packed).encode())
