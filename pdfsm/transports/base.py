"""The seam under the protocol. The core decides what may move and when memory is safe; a transport, how.

Calls that may block are made on a helper thread. All others are made on any thread, one at a time, often
the scheduler's own, and must return at once. Whatever a call raises fails only the transfers that needed it.
`docs/custom_transports.md` is the public contract, and `pdfsm conformance` tests it.
"""

from __future__ import annotations

import abc
from typing import Literal, Protocol, TypeAlias

from pdfsm.layout.plan import Indices, Plan
from pdfsm.wire.messages import Caps, Descriptor

Status: TypeAlias = Literal["pending", "done", "failed", "in_doubt"]
"""`done` means stored. After `failed` nothing more is written. After `in_doubt`, anything still may be."""


class TransportError(Exception):
    """A transport cannot do what was asked. The text names the cause."""


class Handle(abc.ABC):
    """A plan under way. It is polled until it is no longer pending, and never after that."""

    error = ""
    poll_interval_s: float | None = None
    """How soon it is worth polling again. `None` if its end wakes the endpoint."""

    @abc.abstractmethod
    def poll(self) -> Status: ...

    def cancel(self) -> None:  # noqa: B027
        """It must not stay pending on account of the peer. Its connection's other handles may end with it."""


class Connection(abc.ABC):
    """The way to one peer's registered memory."""

    addresses: Indices
    """For each of the peer's regions, the address that stands for it in plans."""
    sizes: Indices | None = None
    """How far plans may reach from each, unless the peer itself refuses what goes too far."""

    @abc.abstractmethod
    def submit(self, plan: Plan) -> Handle:
        """Writes to the peer, or in the `read` mode reads from it. If it raises, no byte has moved."""

    def stops(self) -> int | None:
        """What the peer last passed to `Registration.publish_stops`, if that can be known without asking."""
        return None

    def is_lost(self) -> bool:
        """Whether it is known to have ended. The next transfer then connects anew, and does not fail."""
        return False

    @abc.abstractmethod
    def close(self) -> None:
        """May block. No handle is pending. Afterwards, none that was in doubt touches this rank's memory."""


class Registration(abc.ABC):
    """This rank's memory, open to peers."""

    descriptor: Descriptor
    address = 0
    """In the `staged` mode: where this rank's copier finds the ring, for as long as this object lives."""
    copier: Copier | None = None
    """Empties that ring, in place of the rank's own."""

    def publish_stops(self, count: int) -> None:  # noqa: B027
        """In the `read` mode, this can spare each read its confirmation."""

    @abc.abstractmethod
    def fence(self) -> None:
        """May block. Afterwards no peer changes what this rank will read, even once it registers again."""


class Transport(abc.ABC):
    """One path. It allocates in its constructor."""

    caps: Caps
    registers_on_demand = False
    """For the receiver: wait for a peer that takes this path, and do not register at start-up."""
    descriptors_per_peer = 8
    """How many open files each peer takes on this rank. A peer that would not fit is refused."""
    is_optional = False
    """If registering fails at start-up, the endpoint goes on without this path."""

    @abc.abstractmethod
    def register(self) -> Registration:
        """May block. Opens the receiver's ring or cache to writes, or the sender's cache to reads."""

    @abc.abstractmethod
    def connect(self, descriptor: Descriptor) -> Connection:
        """May block, and must not hold up other connections meanwhile."""

    def is_working(self) -> bool:
        """Whether threads of its own may be waiting for the GIL. A busy host's polls then hand it over."""
        return False

    def close(self) -> None:  # noqa: B027
        """May block. Its registrations and connections have been ended, unless such a call is stuck."""


class Copier(Protocol):
    """Carries out plans between addresses that this rank's device can reach."""

    def start(self, plan: Plan) -> Handle: ...

    def prepare(self, plan: Plan) -> Plan:
        """The same plan, which will now start sooner."""

    def checksum(self, plan: Plan) -> int:
        """May block. Of the bytes that the plan would pack from address 0 on."""
