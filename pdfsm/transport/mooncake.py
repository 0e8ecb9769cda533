"""Between machines: one-sided writes through the Mooncake engine. `staging` wraps it for the staged path."""

from __future__ import annotations

import ipaddress
import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from pdfsm.layout.plan import Plan, descriptors
from pdfsm.transport import mooncake_engine
from pdfsm.transport.base import Connection, Handle, Registration, Status, Transport, TransportError
from pdfsm.transport.memory import Block
from pdfsm.transport.mooncake_engine import Engine
from pdfsm.transport.setup import NO_POOL, Setup, unavailable
from pdfsm.transport.staging import StagedTransport, staged_caps
from pdfsm.wire.messages import Caps, Descriptor

Regions = Sequence[tuple[int, int]]
# From this length on, a run costs less over TCP as a descriptor of its own than as part of a gather.
_MIN_UNSTAGED_RUN_BYTES = 512 << 10
_MAX_OUTSTANDING = 256
_POLL_INTERVAL_S = 0.0002
_NO_BATCH = (0, (1 << 64) - 1)


def mooncake_paths(setup: Setup) -> list[Transport | Caps]:
    config, on_gpu = setup.config, setup.device.type == "cuda"
    direct = MooncakeTransport(setup.host, config.rdma_device, setup.cache)
    if off := _unavailable_reason(setup):
        return [
            unavailable(caps, off) for caps in (direct.caps, staged_caps(direct.caps, config.staging_bytes))
        ]
    no_direct = ""
    if not setup.cache:
        no_direct = NO_POOL
    elif not setup.is_sender and config.mooncake_path != "direct":
        no_direct = "mooncake_path is 'staged'"
    elif on_gpu and not getattr(mooncake_engine.load(), "SUPPORT_CUDA", False):
        no_direct = "the Mooncake wheel has no CUDA support"
    # A network card reads device memory; TCP needs it in pinned host memory.
    ring = Block.private(config.staging_bytes, setup.device, on_device=config.rdma_device is not None)
    inner = MooncakeTransport(setup.host, config.rdma_device, [(ring.address, ring.size_bytes)])
    run_bytes = None if on_gpu or config.rdma_device is not None else _MIN_UNSTAGED_RUN_BYTES
    staged = StagedTransport(inner, ring, setup.copier, time.monotonic, run_bytes)
    # An engine listens on all interfaces, so one that is likely to stay unused starts only on demand.
    direct.registers_on_demand = config.transport == "auto" and ipaddress.ip_address(setup.ip).is_loopback
    staged.registers_on_demand = direct.registers_on_demand or not no_direct
    return [unavailable(direct.caps, no_direct) if no_direct else direct, staged]


def _unavailable_reason(setup: Setup) -> str:
    config = setup.config
    if config.transport not in ("auto", "mooncake"):
        return f"transport is {config.transport!r}"
    if config.rdma_device is not None:
        present = mooncake_engine.rdma_devices()
        # Mooncake would take TCP without a word.
        if missing := set(config.rdma_device.split(",")) - set(present):
            raise ValueError(
                f"rdma_device {min(missing)!r} does not exist; this machine has {present or 'none'}"
            )
        if mooncake_engine.forces_tcp():
            raise ValueError("rdma_device is set, but MC_FORCE_TCP would make Mooncake take TCP: unset one")
    try:
        mooncake_engine.load(ipv6=":" in setup.host)
    except TransportError as error:
        if config.transport == "mooncake":
            raise ImportError(f"transport='mooncake' was asked for, but {error}") from None
        return str(error)
    return ""


class MooncakeTransport(Transport):
    def __init__(self, host: str, rdma_device: str | None, regions: Regions) -> None:
        """`regions` is this rank's memory, as an address and a size for each buffer."""
        # A transfer is a few milliseconds of the link.
        self.caps = Caps("mooncake", "direct", "write", (128 if rdma_device else 16) << 20, 4)
        self._host, self._rdma_device, self._regions = host, rdma_device, regions

    def register(self) -> Registration:
        engine = Engine(self._host, self._rdma_device, receives=True)
        try:
            engine.register(_merged(self._regions))
        except BaseException:
            engine.destroy()
            raise
        return _Registration(engine, Descriptor(engine.name, tuple(address for address, _ in self._regions)))

    def connect(self, descriptor: Descriptor) -> Connection:
        """Each has an engine of its own, because first contact with a frozen peer blocks a whole engine."""
        engine = Engine(self._host, self._rdma_device)
        try:
            if self._rdma_device is not None:  # TCP sources need none, and so stay out of a stranger's reach.
                engine.register(_merged(self._regions))
            engine.connect(descriptor.name)
        except BaseException:
            engine.destroy()
            raise
        return _Connection(engine, descriptor)


class _Registration(Registration):
    def __init__(self, engine: Engine, descriptor: Descriptor) -> None:
        self._engine, self.descriptor = engine, descriptor

    def fence(self) -> None:
        self._engine.destroy()


class _Connection(Connection):
    def __init__(self, engine: Engine, descriptor: Descriptor) -> None:
        self._engine, self._target = engine, descriptor.name
        self.addresses = np.array(descriptor.addresses, np.int64)

    def submit(self, plan: Plan) -> Handle:
        return _Write(self._engine, self._target, plan)

    def close(self) -> None:
        self._engine.destroy()


class _Write(Handle):
    """Mooncake's waiting calls spin a core, and it misreports a batch, so each run is submitted alone."""

    poll_interval_s = _POLL_INTERVAL_S

    def __init__(self, engine: Engine, target: str, plan: Plan) -> None:
        self._engine, self._target = engine, target
        self._waiting = deque(zip(*(column.tolist() for column in descriptors(plan)), strict=True))
        self._submitted: deque[int] = deque()

    def poll(self) -> Status:
        try:
            return "in_doubt" if self.error else self._advance()
        except TransportError as error:
            self.error = str(error)
            return "in_doubt"

    def cancel(self) -> None:
        self.error = "the write was given up"

    def _advance(self) -> Status:
        native, submitted = self._engine.native, self._submitted
        while submitted and (status := native.transfer_check_status(submitted[0])):
            submitted.popleft()
            if status < 0:
                raise TransportError(f"Mooncake's write to {self._target} failed")
        while self._waiting and len(submitted) < _MAX_OUTSTANDING:
            if (batch := native.transfer_submit_write(self._target, *self._waiting.popleft())) in _NO_BATCH:
                raise TransportError(f"Mooncake cannot reach {self._target}")
            submitted.append(batch)
        return "pending" if submitted else "done"


def _merged(regions: Regions) -> list[tuple[int, int]]:
    """Mooncake refuses regions that overlap."""
    merged: list[list[int]] = []
    for start, size_bytes in sorted(regions):
        if merged and start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], start + size_bytes)
        else:
            merged.append([start, start + size_bytes])
    return [(start, stop - start) for start, stop in merged]
