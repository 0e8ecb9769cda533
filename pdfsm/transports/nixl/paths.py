"""Through NIXL: the receiver reads the sender's cache, or the sender writes the pages or a ring.

NIXL cannot cancel a request, and deregistered memory is still written. So every fence destroys an agent.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import threading
import time
import weakref
from collections.abc import Sequence

import msgspec
import numpy as np

from pdfsm.layout.plan import Plan, contiguous
from pdfsm.transports.base import Connection, Handle, Registration, Transport, TransportError
from pdfsm.transports.memory import Block
from pdfsm.transports.nixl import agent as nixl_agent
from pdfsm.transports.nixl.agent import Agent, Memory
from pdfsm.transports.nixl.initiator import Initiator, Request, Target
from pdfsm.transports.nixl.lanes import LanedTransport
from pdfsm.transports.nixl.options import Settings, neighbourhood
from pdfsm.transports.setup import NO_POOL, Region, Setup, unavailable
from pdfsm.transports.sharing import machine
from pdfsm.transports.staging import StagedTransport, staged_caps
from pdfsm.wire.messages import Caps, Descriptor, Positive

_MAX_TRANSFER_BYTES, _MAX_IN_FLIGHT, _SOCKETS_PER_LANE = 64 << 20, 4, 3
# Where the CPU makes the copies, in each mode: at most so many agents, each with two shorter transfers.
_MAX_LANES, _MAX_LANE_BYTES = {"read": 8, "write": 4, "staged": 4}, 32 << 20
# From this length on, a run costs less as a descriptor of its own than as part of a gather and a scatter.
_MIN_READ_RUN_BYTES = {"CMA": 16 << 10, "CUDA IPC": 1 << 20, "RDMA": 16 << 10}
_MACHINE = "machine (with one user and process namespace)"
_PROBE_BYTES = 4096
_MAX_TCP_RUNS = 8192  # Each takes about 10 us.
# A cancelled request that ends by itself this soon saves replacing the agent.
_GRACE_S = 0.2
_old_rings: list[mmap.mmap] = []
# The driver counts other processes' mappings of a ring, but a sender in this one has none.
_own_rings: weakref.WeakValueDictionary[str, Block] = weakref.WeakValueDictionary()


class _Published(msgspec.Struct, frozen=True):
    metadata: bytes
    gpu: int | None
    first_region_bytes: Positive


def nixl_paths(setup: Setup) -> list[Transport | Caps]:
    settings = Settings(setup)
    nixl_agent.load()
    chosen = settings.options.mode
    paths: list[Transport | Caps] = []
    with contextlib.ExitStack() as on_failure:
        for mode in ("read", "write", "staged"):
            caps = _caps(settings, mode, setup.config.staging_bytes)
            why = _unavailable_reason(setup, settings, mode)
            if why and mode == chosen and why != NO_POOL:
                raise ValueError(f"transport_options asks for the mode {mode!r}, but {why}")
            try:
                path = unavailable(caps, why) if why else _open(setup, settings, caps)
            except TransportError as error:
                if mode != "read" or chosen != "auto":
                    raise
                path = unavailable(caps, str(error))
            if isinstance(path, Transport):
                path.descriptors_per_peer = _SOCKETS_PER_LANE * _lanes(settings, mode)
                on_failure.callback(path.close)
            paths.append(path)
        on_failure.pop_all()
    return paths


def _caps(settings: Settings, mode: str, ring_bytes: int) -> Caps:
    scope = settings.network, f"kind of network (the receiver has {settings.network})"
    caps = Caps(
        "nixl", mode, mode, _MAX_TRANSFER_BYTES, _MAX_IN_FLIGHT, *scope, carrier=settings.carrier(mode),
        near_scope=neighbourhood(), near_carrier=settings.near_carrier(mode),
        max_runs=_MAX_TCP_RUNS * (mode == "write" and settings.network == "TCP"),
    )  # fmt: skip
    if (lanes := _lanes(settings, mode)) > 1:
        caps = msgspec.structs.replace(caps, max_transfer_bytes=_MAX_LANE_BYTES, max_in_flight=2 * lanes)
    if mode == "read" and settings.network == "TCP":
        run_bytes = _MIN_READ_RUN_BYTES.get(settings.local, 0)
        return msgspec.structs.replace(caps, scope=machine(), scope_name=_MACHINE, min_run_bytes=run_bytes)
    if mode == "read":
        return msgspec.structs.replace(caps, min_run_bytes=_MIN_READ_RUN_BYTES["RDMA"])
    return staged_caps(caps, ring_bytes) if mode == "staged" else caps


def _lanes(settings: Settings, mode: str) -> int:
    """Each registers the memory anew, which costs nothing without a card or a GPU."""
    on_gpu = settings.has_ring_on_device if mode == "staged" else settings.is_on_gpu
    return 1 if on_gpu or settings.network != "TCP" else min(_MAX_LANES[mode], len(os.sched_getaffinity(0)))


def _unavailable_reason(setup: Setup, settings: Settings, mode: str) -> str:
    chosen = settings.options.mode
    if not setup.cache:
        return "" if mode == "staged" else NO_POOL
    if mode != chosen and (chosen != "auto" or mode == "write" or (mode == "read" and not settings.is_ucx)):
        return f"the mode is {chosen!r}"
    return settings.why_unsafe(mode)


def _open(setup: Setup, settings: Settings, caps: Caps) -> Transport:
    if setup.is_sender == (caps.mode == "read"):
        return _TargetTransport(setup, settings, caps)

    def initiator(regions: Sequence[Region], on_gpu: bool) -> Transport:
        start = functools.partial(_InitiatorTransport, setup, settings, caps, regions, on_gpu)
        return LanedTransport(start, _lanes(settings, caps.mode))

    if caps.mode != "staged":
        return initiator(setup.cache, settings.is_on_gpu)
    ring = Block.private(setup.config.staging_bytes, setup.device, settings.has_ring_on_device)
    inner = initiator([Region(ring.address, ring.size_bytes)], settings.has_ring_on_device)
    staged = StagedTransport(inner, ring, setup.copier, time.monotonic)
    staged.caps = caps
    return staged


class _TargetTransport(Transport):
    """The side whose memory the peers read or write."""

    def __init__(self, setup: Setup, settings: Settings, caps: Caps) -> None:
        self.caps, self._setup, self._settings = caps, setup, settings
        self.is_optional = caps.mode == "read" and settings.options.mode == "auto"

    def register(self) -> Registration:
        setup, settings = self._setup, self._settings
        ring, regions, on_gpu = None, setup.cache, settings.is_on_gpu
        if self.caps.mode == "staged":
            ring, on_gpu = self._new_ring(), settings.has_ring_on_device
            regions = [Region(ring.address, ring.size_bytes)]
        memory = Memory(regions, setup.device.index if on_gpu else None)
        return _Registration(Agent(settings.backend(self.caps.mode), memory), memory, ring)

    def connect(self, descriptor: Descriptor) -> Connection:
        raise TransportError(f"in the mode {self.caps.mode!r}, it is the other side that connects")

    def _new_ring(self) -> Block:
        """Within a machine, a frozen sender can write its old ring after the fence. So each is new memory."""
        size_bytes, device = self._setup.config.staging_bytes, self._setup.device
        if self._settings.has_ring_on_device:
            return Block.private(size_bytes, device, on_device=True)
        memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        ring = Block(memory, device)
        if self._settings.options.shared_memory:
            weakref.finalize(ring, _keep_addresses, memory).atexit = False
        return ring


def _keep_addresses(memory: mmap.mmap) -> None:
    """CMA writes to an address, whatever is there by then. So the pages go, and the range stays taken."""
    _old_rings.append(memory)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_DONTNEED)


class _Registration(Registration):
    def __init__(self, agent: Agent, memory: Memory, ring: Block | None) -> None:
        self._agent, self._ring = agent, ring
        addresses, sizes = zip(*memory.regions, strict=True)
        published = _Published(agent.metadata(), memory.gpu, sizes[0])
        self.descriptor = Descriptor(agent.name, addresses, msgspec.msgpack.encode(published))
        if ring is not None:
            self.address, _own_rings[agent.name] = ring.copy_address, ring

    def fence(self) -> None:
        self._agent.destroy()


class _InitiatorTransport(Transport):
    """The side that reads or writes. One agent serves all peers, until a request has to be stopped."""

    def __init__(
        self, setup: Setup, settings: Settings, caps: Caps, regions: Sequence[Region], on_gpu: bool
    ) -> None:
        self.caps, self._setup, self._backend = caps, setup, settings.backend(caps.mode)
        self._memory = Memory(regions, setup.device.index if on_gpu else None)
        self._lock, self._is_closed = threading.Lock(), False
        self._scratch: Block | None = None
        self._initiator = self._start()

    def register(self) -> Registration:
        raise TransportError(f"in the mode {self.caps.mode!r}, it is the other side that registers")

    def connect(self, descriptor: Descriptor) -> Connection:
        connection = _Connection(self, descriptor)
        with self._lock:
            if self._initiator.is_retired and not self._is_closed:
                self._initiator = self._start()
        if self.caps.mode == "read":
            try:
                self._probe(connection)
            except BaseException:
                self.forget(connection.target)
                raise
        return connection

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._initiator.retire(abandon=True)
        self.destroy(self._initiator)

    def submit(self, target: Target, plan: Plan) -> Request:
        request = self._initiator.submit(target, plan) or self._initiator.submit(target, plan)
        if request is None:  # Twice, because the first may have been replaced meanwhile.
            raise TransportError("NIXL has no agent")
        return request

    def forget(self, target: Target) -> None:
        self._initiator.forget(target)

    def destroy(self, initiator: Initiator) -> None:
        """The other peers' requests finish on it, and their next ones go to its successor."""
        with self._lock:
            if initiator is self._initiator and not self._is_closed:
                with contextlib.suppress(TransportError, RuntimeError):  # `connect` tries again.
                    self._initiator = self._start()
            initiator.retire()
        initiator.join()

    def _start(self) -> Initiator:
        regions, gpu = list(self._memory.regions), self._memory.gpu
        if self.caps.mode == "read":
            self._scratch = self._scratch or Block.private(_PROBE_BYTES, self._setup.device, on_device=True)
            regions.append(Region(self._scratch.address, _PROBE_BYTES))
        agent = Agent(self._backend, Memory(regions, gpu))
        return Initiator(agent, "READ" if self.caps.mode == "read" else "WRITE", gpu, self._setup.wake)

    def _probe(self, connection: _Connection) -> None:
        """Only a read shows whether UCX can make one without the sender's process."""
        assert self._scratch is not None
        size_bytes = min(_PROBE_BYTES, connection.first_region_bytes)
        plan = [contiguous(int(connection.addresses[0]), self._scratch.address, size_bytes)]
        deadline = time.monotonic() + self._setup.config.bootstrap_timeout_s
        while not self._is_closed:
            initiator = self._initiator
            probe = initiator.submit(connection.target, plan, is_probe=True)
            if probe is not None and not probe.ended.wait(deadline - time.monotonic()):
                raise TransportError("the sender's NIXL agent does not answer")
            if probe is not None and probe.status == "done":
                return
            if initiator is self._initiator:
                raise TransportError(
                    f"{probe.error if probe else 'NIXL has no agent'}: the sender is gone, or UCX has "
                    "neither RDMA, CMA nor CUDA IPC to its cache"
                )
        raise TransportError("the endpoint is closed")


class _Connection(Connection):
    def __init__(self, transport: _InitiatorTransport, descriptor: Descriptor) -> None:
        try:
            published = msgspec.msgpack.decode(descriptor.data, type=_Published)
        except msgspec.DecodeError as error:
            raise TransportError(f"the peer's NIXL descriptor is malformed: {error}") from None
        if not descriptor.addresses:
            raise TransportError("the peer's NIXL descriptor names no memory")
        self.first_region_bytes = published.first_region_bytes
        self.addresses = np.array(descriptor.addresses, np.int64)
        self.target = Target(descriptor.name, published.metadata, published.gpu)
        self._transport, self._ring = transport, _own_rings.get(descriptor.name)
        self._unfinished: list[Request] = []

    def submit(self, plan: Plan) -> Handle:
        request = self._transport.submit(self.target, plan)
        self._unfinished = [*(each for each in self._unfinished if each.status != "done"), request]
        return request

    def close(self) -> None:
        deadline = time.monotonic() + _GRACE_S
        for request in self._unfinished:
            has_ended = request.ended.wait(deadline - time.monotonic())
            # A write that has failed reads no more. Parts of a failed read may still be landing.
            if not has_ended or (request.status == "in_doubt" and self._transport.caps.mode == "read"):
                self._transport.destroy(request.initiator)
        self._transport.forget(self.target)
        self._unfinished, self._ring = [], None
