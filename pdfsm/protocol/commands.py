"""Work that the protocol asks of the world. Each docstring says how the outcome is reported."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import attrs

from pdfsm.fsm.record import Record
from pdfsm.layout.cuts import Cut
from pdfsm.layout.pairing import Part
from pdfsm.layout.planner import Memory
from pdfsm.wire.messages import Address, Envelope, Path, Pull, Register


class Gate(Protocol):
    def stages_passed(self) -> int:
        """How many layers the host's device has finished. Any large number means all."""


@attrs.frozen
class Post:
    """Send in order over the link's own connection. If that is gone: `node.disconnected(link)`."""

    link: int
    address: Address
    envelope: Envelope | None
    frame: Sequence[bytes] = ()


@attrs.frozen
class HangUp:
    """Close the link's connection after what was posted, and give up its writes. Each is still reported."""

    link: int


@attrs.frozen
class LookUp:
    """`node.signal(route, "answered", RouteTable or NoRoute)`."""

    route: Record
    server: Address


@attrs.define(eq=False)
class Watch:
    """Whenever the gate has moved, set `passed` and `node.signal(request, "computed")`, until `over`."""

    request: Record
    gate: Gate
    stages: int
    passed: int = 0
    revoked: bool = False

    @property
    def over(self) -> bool:
        return self.revoked or self.passed >= self.stages


@attrs.frozen
class Opened:
    """`handle` is the world's own, and comes back in the commands that need it."""

    register: Register
    handle: Any = None


@attrs.frozen
class OpenInlet:
    """`node.signal(inlet, "opened", Opened)`, or `"broken"` with the cause."""

    inlet: Record
    path: Path


@attrs.frozen
class DestroyInlet:
    """`node.signal(inlet, "destroyed")`, once no write through it can land any more."""

    inlet: Record
    handle: Any


@attrs.define(eq=False)
class Write:
    """Serve a pull, unless `revoked` by then. Fill in the outcome, then `node.written(write)`.

    The packed bytes go to `spans`, one after the other. The direct path writes into `destination`.
    On the CUDA IPC path there is nothing to write, only a checksum to take.
    """

    link: int
    pull: Pull
    leg: Any
    landing: Register | None
    parts: Sequence[Part]
    cuts: Sequence[Cut]
    size_bytes: int
    source: Memory
    spans: Sequence[tuple[int, int]]
    destination: Memory | None
    verify: bool
    revoked: bool = False

    error: str | None = None
    clean: bool = True
    checksum: int | None = None


@attrs.define(eq=False)
class Copy:
    """Make the last copy, unless `revoked` by then. Fill in the outcome, then `node.copied(copy)`.

    `source` is an address in the ring of `handle`, the sender's cache as exported in `ipc`, or `None`
    when the bytes are in place already. With `verify`, take the checksum of the destination.

    After a read in place, set `held` if the sender's published `halts` are still no more than these.
    """

    link: int
    piece: Any
    parts: Sequence[Part]
    cuts: Sequence[Cut]
    size_bytes: int
    source: int | Memory | None
    destination: Memory
    handle: Any
    ipc: bytes
    verify: bool
    halts: int = 0
    revoked: bool = False

    error: str | None = None
    checksum: int | None = None
    held: bool = False


Command: TypeAlias = Post | HangUp | LookUp | Watch | OpenInlet | DestroyInlet | Write | Copy
