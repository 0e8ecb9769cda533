"""A transport in each mode. The fake ones promise no more than `transports/base.py` does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import attrs
import msgspec
import numpy as np

from pdfsm.check.fake.io import FakeIO
from pdfsm.check.fake.memory import RINGS_BASE
from pdfsm.layout.plan import Plan
from pdfsm.transports.base import Connection, Handle, Registration, Transport
from pdfsm.transports.staging import StagedTransport
from pdfsm.wire.messages import Caps, Descriptor


@attrs.frozen
class Path:
    name: str
    kind: Literal["write", "read", "shared", "staged"]
    """`shared` writes slots by itself, and has new memory after a fence. `staged` is the production
    wrapper around a transport that writes, and keeps its memory."""
    max_transfer_bytes: int = 1 << 20
    max_in_flight: int = 2
    publishes_stops: bool = False
    min_unstaged_run_bytes: int | None = None
    unavailable_reason: str = ""

    @property
    def mode(self) -> str:
        return "staged" if self.kind == "shared" else self.kind


@attrs.frozen
class _RingMemory:
    address: int
    copy_address: int
    size_bytes: int


def make_transport(io: FakeIO, path: Path, bases: Sequence[int], staging_bytes: int) -> Transport:
    if path.kind != "staged":
        return FakeTransport(io, path, tuple(bases))
    address = _new_ring(io)
    inner, ring = FakeTransport(io, path, (address,)), _RingMemory(address, address, staging_bytes)
    staged = StagedTransport(inner, ring, io, io.clock, path.min_unstaged_run_bytes)  # type: ignore[arg-type]
    staged.caps = msgspec.structs.replace(staged.caps, path=path.name)
    return staged


def _new_ring(io: FakeIO) -> int:
    io.rings += 1
    return io.rings * RINGS_BASE


class FakeTransport(Transport):
    def __init__(self, io: FakeIO, path: Path, addresses: tuple[int, ...]) -> None:
        self.io, self.path, self.addresses, self.registered = io, path, addresses, 0
        limits = path.max_transfer_bytes, path.max_in_flight
        self.caps = Caps("fake", path.name, path.mode, *limits, unavailable_reason=path.unavailable_reason)

    def register(self) -> Registration:
        self.io.raise_if_failing()
        self.registered += 1
        name = f"{self.io.name}/{self.path.name}/{self.registered}"
        if self.path.kind != "shared":
            return FakeRegistration(self.io, Descriptor(name, self.addresses), 0)
        address = _new_ring(self.io)
        return FakeRegistration(self.io, Descriptor(name, (address,)), address)

    def connect(self, descriptor: Descriptor) -> Connection:
        self.io.raise_if_failing()
        return FakeConnection(self.io, self.path, descriptor)


class FakeRegistration(Registration):
    def __init__(self, io: FakeIO, descriptor: Descriptor, address: int) -> None:
        self.io, self.descriptor, self.address = io, descriptor, address
        io.open.add(descriptor.name)

    def publish_stops(self, count: int) -> None:
        self.io.stops = count

    def fence(self) -> None:
        self.io.unfenced += self.io.failing
        self.io.raise_if_failing()
        self.io.open.remove(self.descriptor.name)


class FakeConnection(Connection):
    def __init__(self, io: FakeIO, path: Path, descriptor: Descriptor) -> None:
        self.io, self.path, self.name = io, path, descriptor.name
        self.addresses, self.is_open = np.array(descriptor.addresses, np.int64), True
        self.seen_stops: int | None = None
        self.reads_in_doubt: set[str] = set()
        io.connections += 1

    def submit(self, plan: Plan) -> Handle:
        assert self.is_open
        return self.io.begin("read" if self.path.kind == "read" else "write", plan, self, self.name)

    def stops(self) -> int | None:
        return self.seen_stops if self.path.publishes_stops else None

    def close(self) -> None:
        self.io.unclosed += self.io.failing
        self.io.raise_if_failing()
        self.is_open = False
        self.io.connections -= 1
        self.io.open -= self.reads_in_doubt
