"""Work that the protocol asks for. Each docstring says how the outcome is reported."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import attrs

from pdfsm.fsm.record import Record
from pdfsm.layout.pairing import ShardMapping
from pdfsm.layout.plan import Indices, Plan
from pdfsm.layout.planner import Memory
from pdfsm.layout.slices import Slice
from pdfsm.wire.messages import Address, Descriptor, Envelope


class ReadyEvent(Protocol):
    @property
    def is_layerwise(self) -> bool:
        """If not, all layers are done at once."""

    def layers_done(self) -> int:
        """How many layers the host's device has finished. Any large number means all."""

    def poll_interval_s(self, layers: int, wake: Callable[[], None]) -> float | None:
        """How soon to look whether so many are finished. `None` if they cannot be until `wake` is called."""


@attrs.frozen
class Post:
    """Send in order over the link's own socket. If that is gone: `manager.disconnected(link)`."""

    link: int
    address: Address
    message: Envelope


@attrs.frozen
class HangUp:
    """Close the link's socket after what was posted."""

    link: int


@attrs.frozen
class LookUp:
    """Signals `answered` to the route, with a `RouteTable` or `NoRoute`."""

    route: Record
    server: Address


@attrs.define(eq=False)
class EventWatch:
    """Whenever the event has moved, sets `done` and signals `computed` to the request, until `over`."""

    request: Record
    event: ReadyEvent
    layers: int
    done: int = 0
    revoked: bool = False

    @property
    def over(self) -> bool:
        return self.revoked or self.done >= self.layers

    def has_moved(self) -> bool:
        return not self.over and self.event.layers_done() > self.done

    def poll_interval_s(self, layer_interval: int, wake: Callable[[], None]) -> float | None:
        awaited = min(self.done - self.done % layer_interval + layer_interval, self.layers)
        return self.event.poll_interval_s(awaited, wake)


@attrs.frozen
class Register:
    """Signals `opened` to the buffer with a `Descriptor`, or `broken` with the cause."""

    buffer: Record
    path: str


@attrs.frozen
class Fence:
    """Signals `fenced` to the buffer once no write can land in it any more, or `broken` with the cause."""

    buffer: Record
    path: str


@attrs.frozen
class Connect:
    """Signals `connected` to the connection, or `refused` with the cause."""

    connection: Record
    path: str
    descriptor: Descriptor


@attrs.frozen
class Disconnect:
    """Signals `disconnected` to the connection, or `refused` with the cause."""

    connection: Record
    in_doubt: Sequence[Job]


@attrs.frozen
class PublishStops:
    """Shows the receivers that read this cache how many requests have stopped. It is done at once."""

    count: int


@attrs.define(eq=False)
class Range:
    """One request's part of a job. It is left out once it has an `error`, which planning it may set too."""

    index: int
    mappings: Sequence[ShardMapping]
    slices: Sequence[Slice]
    size_bytes: int
    local: Memory
    remote: int | tuple[Indices, ...]
    """An offset in the ring, or the peer's page tables."""
    error: str | None = None
    checksum: int | None = None


@attrs.define(eq=False)
class Job:
    """Bytes to move or to sum. Its outcome is filled in, and then signalled.

    Its `connection` gets `ended` or `lost`. Without one, its `owner` gets `copied`.
    """

    owner: Record
    link: int
    ranges: Sequence[Range]
    path: str = ""
    descriptor: Descriptor | None = None
    connection: Record | None = None
    may_move: bool = True
    """To a new connection, if its own turns out to have ended."""
    is_cancelled: bool = False
    """Its owner has asked. A connection that it moves to has not heard that."""
    planned: tuple[Record | None, Sequence[Range], Plan] | None = None
    """The connection and the ranges for which `PlanAhead` made a plan."""

    error: str | None = None
    in_doubt: bool = False
    """Some of it may still be written at any time."""
    unusable: bool = False
    """The path did not connect."""
    stops: int | None = None
    """After a read: how many requests the sender had stopped by then, if it shows that."""


class Write(Job):
    """From this rank's pages into the peer's memory."""


@attrs.define(eq=False, kw_only=True)
class Probe(Write):
    """From a fixed pattern into the peer's ring, for `pdfsm doctor`."""

    number: int
    offset: int
    size_bytes: int


class Read(Job):
    """From the peer's pages into this rank's."""


class Scatter(Job):
    """From this rank's ring into its pages."""


class Checksum(Job):
    """Of this rank's pages, for each range."""


@attrs.frozen
class PlanAhead:
    """Does all of a job that does not need its data. Nothing is reported."""

    job: Job


@attrs.frozen
class CancelJob:
    """It is still reported, as soon as it can no longer touch this rank's memory."""

    job: Job


Command: TypeAlias = (
    Post | HangUp | LookUp | EventWatch | Register | Fence | Connect | Disconnect | PublishStops
    | Job | PlanAhead | CancelJob
)  # fmt: skip
