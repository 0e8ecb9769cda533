"""Between machines: one-sided writes through the Mooncake engine. `staging` wraps it for the staged path."""

from __future__ import annotations

import contextlib
import logging
import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from pdfsm._config import is_loopback
from pdfsm.access.policy import INSECURE_CURE, Access
from pdfsm.layout.plan import Plan, descriptors
from pdfsm.transports import rdma_cards
from pdfsm.transports.base import Connection, Handle, Registration, Status, Transport, TransportError
from pdfsm.transports.memory import Block
from pdfsm.transports.mooncake import engine as mooncake_engine
from pdfsm.transports.mooncake.engine import NO_BATCH, Engine, Site
from pdfsm.transports.mooncake.rdma import RdmaWriter
from pdfsm.transports.setup import NO_POOL, Setup, ring_bytes, unavailable
from pdfsm.transports.staging import StagedTransport, staged_caps
from pdfsm.wire.messages import Caps, Descriptor

_log = logging.getLogger("pdfsm")
_NO_CUDA = "the Mooncake wheel has no CUDA support: install pdfsm[cuda12] or pdfsm[cuda13] in its place"
Regions = Sequence[tuple[int, int]]
# From these lengths on, a run costs less as a descriptor of its own than as part of a gather.
_MIN_TCP_RUN_BYTES = 512 << 10
_MIN_RDMA_RUN_BYTES = 32 << 10
_MAX_OUTSTANDING = 256
_TCP_CONNECTIONS, _MIN_PART_BYTES = 4, 256 << 10
# The engine writes in order of submission. It is given only this much, so that a small write can go first.
_MAX_SUBMITTED_BYTES, _SMALL_WRITE_BYTES = 24 << 20, 4 << 20
_POLL_INTERVAL_S = 0.0002
# A transfer is a few milliseconds of the link, or at worst a tenth of a second of descriptors.
_TCP = Caps(
    "mooncake", "direct", "write", 16 << 20, 4, carrier="TCP", carrier_setting="rdma_device", max_runs=1024
)
_RDMA = msgspec.structs.replace(_TCP, max_transfer_bytes=128 << 20, carrier="RDMA", max_runs=0)
_TCP_ENGINE_DESCRIPTORS, _RELAY_DESCRIPTORS = 7, 3


def mooncake_paths(setup: Setup) -> list[Transport | Caps]:
    config = setup.config
    if config.transport not in ("auto", "mooncake"):
        return _neither(setup, f"transport is {config.transport!r}")
    cards, no_cards = rdma_cards.choose_connected(config.rdma_device, setup.device)
    if cards and (variable := mooncake_engine.variable_against_rdma()):
        raise ValueError(f"rdma_device is set, but {variable} would keep Mooncake from RDMA: unset one")
    if not cards and (config.transport == "mooncake" or not is_loopback(setup.ip)) and not config.rdma_device:
        rdma_cards.warn_if_unused()
    if not cards and config.transport == "auto":
        return _paths_for_tokenspeed(setup, no_cards)
    if not (cards or config.insecure or is_loopback(setup.ip)):
        raise ValueError(
            f"Mooncake would use TCP, as {no_cards}. That cannot check a secret, and host {setup.ip} is "
            f"beyond loopback. Use transport='auto' or 'tcp' (PDFSM_TRANSPORT), or {INSECURE_CURE}"
        )
    try:
        _load(setup)
    except TransportError as error:
        asked = "RDMA" if cards else "transport='mooncake'"
        raise ImportError(f"{asked} was asked for, but {error}") from None
    return _rdma_paths(setup, ",".join(cards)) if cards else _tcp_paths(setup)


def _load(setup: Setup) -> None:
    if setup.config.port_range is not None and mooncake_engine.installed_wheels():
        mooncake_engine.keep_within(setup.config.port_range)
    mooncake_engine.load(ipv6=_needs_ipv6(setup))


def _needs_ipv6(setup: Setup) -> bool:
    """An engine dials its peers in one family only. On `::`, the advertised name tells which."""
    if setup.ip == "::":
        with contextlib.suppress(OSError, UnicodeError):
            return all(each[0] != socket.AF_INET for each in socket.getaddrinfo(setup.host, None))
    return ":" in setup.ip or ":" in setup.host


def _site(setup: Setup) -> Site:
    return Site(setup.ip, setup.host, Access.of(setup.config))


def _paths_for_tokenspeed(setup: Setup, no_cards: str) -> list[Transport | Caps]:
    """Mooncake's TCP admits anyone, so `auto` starts it only for embedding peers that have nothing else."""
    if setup.cache or setup.config.secret is not None:
        return _neither(setup, no_cards)
    try:
        _load(setup)
    except (TransportError, ValueError) as error:
        return _neither(setup, str(error))
    direct, staged = _tcp_paths(setup)
    assert isinstance(staged, Transport)
    caps = unavailable(staged.caps, "it cannot authenticate, and is kept for TokenSpeed's peers")
    staged.caps, staged.registers_on_demand = msgspec.structs.replace(caps, is_last_resort=True), True
    return [direct, staged]


def _neither(setup: Setup, reason: str) -> list[Transport | Caps]:
    return [unavailable(caps, reason) for caps in (_TCP, staged_caps(_TCP, setup.config.staging_bytes))]


def _tcp_paths(setup: Setup) -> list[Transport | Caps]:
    """The direct path opens the whole cache to a port, and gains little here, so it has to be asked for."""
    config, on_gpu = setup.config, setup.device.type == "cuda"
    no_direct = ""
    if not setup.cache:
        no_direct = NO_POOL
    elif not setup.is_sender and config.mooncake_path != "direct":
        no_direct = f"mooncake_path is {config.mooncake_path!r}"
    elif on_gpu and not mooncake_engine.supports_cuda():
        no_direct = _NO_CUDA
    direct = MooncakeTransport(_site(setup), None, setup.cache)
    ring = Block.private(config.staging_bytes, setup.device)
    inner = MooncakeTransport(_site(setup), None, [(ring.address, ring.size_bytes)])
    run_bytes = None if on_gpu else _MIN_TCP_RUN_BYTES
    staged = StagedTransport(inner, ring, setup.copier, time.monotonic, run_bytes)
    staged.registers_on_demand = not no_direct
    per_peer = _TCP_CONNECTIONS + _TCP_ENGINE_DESCRIPTORS * setup.is_sender
    direct.descriptors_per_peer = staged.descriptors_per_peer = per_peer
    return [unavailable(direct.caps, no_direct) if no_direct else direct, staged]


def _rdma_paths(setup: Setup, cards: str) -> list[Transport | Caps]:
    """All memory is registered at start-up: a sender's here, and a receiver's by the registry."""
    config, no_gpu_direct = setup.config, ""
    if setup.device.type == "cuda":
        if not mooncake_engine.supports_cuda():
            no_gpu_direct = _NO_CUDA
        elif not rdma_cards.has_gpu_direct():
            no_gpu_direct = f"the cards cannot reach GPU memory: {rdma_cards.GPU_DIRECT_CURE}"
    if no_gpu_direct:
        _log.warning("RDMA goes through host memory, as %s", no_gpu_direct)
    no_direct = no_gpu_direct if setup.cache else NO_POOL
    if config.mooncake_path == "staged":
        no_direct = "mooncake_path is 'staged'"
    link_gbps = 0 if no_gpu_direct else rdma_cards.rate_gbps(cards.split(","))
    ring = Block.private(ring_bytes(config, setup.device, link_gbps), setup.device, not no_gpu_direct)
    regions = [(ring.address, ring.size_bytes)]
    writer = RdmaWriter(_site(setup), cards, ring) if setup.is_sender else None
    direct = MooncakeTransport(_site(setup), cards, setup.cache, writer)
    if config.mooncake_path == "auto":
        direct.is_optional = True
        direct.caps = msgspec.structs.replace(direct.caps, min_run_bytes=_MIN_RDMA_RUN_BYTES)
    if writer is not None:
        try:
            writer.engine.register(regions)
            no_direct = no_direct or _register_cache(writer, setup.cache, direct.is_optional)
        except BaseException:
            writer.close()
            raise
    inner = MooncakeTransport(_site(setup), cards, regions, writer)
    staged = StagedTransport(inner, ring, setup.copier, time.monotonic)
    staged.caps = msgspec.structs.replace(staged.caps, ring_bytes=ring.size_bytes)
    direct.descriptors_per_peer = staged.descriptors_per_peer = _RELAY_DESCRIPTORS
    return [unavailable(direct.caps, no_direct) if no_direct else direct, staged]


def _register_cache(writer: RdmaWriter, cache: Regions, is_optional: bool) -> str:
    try:
        writer.engine.register(cache)
    except TransportError as error:
        if not is_optional:
            raise
        return str(error)
    return ""


class MooncakeTransport(Transport):
    def __init__(
        self, site: Site, rdma_device: str | None, regions: Regions, writer: RdmaWriter | None = None
    ) -> None:
        """`regions` is this rank's memory. A sender on RDMA has registered it with `writer`."""
        self.caps = _RDMA if rdma_device else _TCP
        self._site, self._rdma_device, self._regions, self._writer = site, rdma_device, regions, writer

    def register(self) -> Registration:
        engine = Engine(self._site, self._rdma_device, receives=True)
        try:
            engine.register(self._regions)
            token = engine.sign() if self._rdma_device else engine.data_port
        except BaseException:
            engine.destroy()
            raise
        addresses = tuple(address for address, _ in self._regions)
        return _Registration(engine, Descriptor(engine.name, addresses, token))

    def connect(self, descriptor: Descriptor) -> Connection:
        """On TCP each has an engine of its own, which registers nothing and so exposes nothing."""
        if self._writer is not None:
            return self._writer.connect(descriptor)
        mooncake_engine.check_reach(descriptor.name, descriptor.data)
        engine = Engine(self._site, None)
        try:
            engine.connect(descriptor.name)
        except BaseException:
            engine.destroy()
            raise
        return _Connection(engine, descriptor)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class _Registration(Registration):
    def __init__(self, engine: Engine, descriptor: Descriptor) -> None:
        self._engine, self.descriptor = engine, descriptor

    def fence(self) -> None:
        self._engine.destroy()


class _Connection(Connection):
    def __init__(self, engine: Engine, descriptor: Descriptor) -> None:
        self.engine, self.target, self.submitted_bytes = engine, descriptor.name, 0
        self.addresses = np.array(descriptor.addresses, np.int64)

    def submit(self, plan: Plan) -> Handle:
        return _Write(self, plan)

    def close(self) -> None:
        self.engine.destroy()


class _Write(Handle):
    """Mooncake's waiting calls spin a core, and it misreports a batch, so each run is submitted alone."""

    poll_interval_s = _POLL_INTERVAL_S

    def __init__(self, connection: _Connection, plan: Plan) -> None:
        self._connection = connection
        runs = list(zip(*(column.tolist() for column in descriptors(plan)), strict=True))
        self._waiting = deque(runs if len(runs) >= _TCP_CONNECTIONS else _split(runs))
        self._is_small = sum([each.size_bytes for each in plan]) <= _SMALL_WRITE_BYTES
        self._submitted: deque[tuple[int, int]] = deque()

    def poll(self) -> Status:
        try:
            if not self.error:
                return self._advance()
        except TransportError as error:
            self.error = str(error)
        while self._submitted:
            self._connection.submitted_bytes -= self._submitted.popleft()[1]
        return "in_doubt"

    def cancel(self) -> None:
        self.error = "the write was given up"

    def _advance(self) -> Status:
        connection, waiting, submitted = self._connection, self._waiting, self._submitted
        native, target = connection.engine.native, connection.target
        while submitted and (status := native.transfer_check_status(submitted[0][0])):
            connection.submitted_bytes -= submitted.popleft()[1]
            if status < 0:
                raise TransportError(f"Mooncake's write to {target} failed")
        while waiting and len(submitted) < _MAX_OUTSTANDING:
            if connection.submitted_bytes >= _MAX_SUBMITTED_BYTES and not self._is_small:
                break
            source, destination, size_bytes = waiting.popleft()
            if (batch := native.transfer_submit_write(target, source, destination, size_bytes)) in NO_BATCH:
                raise TransportError(f"Mooncake cannot reach {target}")
            submitted.append((batch, size_bytes))
            connection.submitted_bytes += size_bytes
        return "pending" if submitted or waiting else "done"


def _split(runs: Sequence[tuple[int, ...]]) -> Iterator[tuple[int, ...]]:
    """One write takes only one of the engine's connections to its peer."""
    for source, destination, size_bytes in runs:
        part_bytes = max(_MIN_PART_BYTES, -(-size_bytes // _TCP_CONNECTIONS))
        for start in range(0, size_bytes, part_bytes):
            yield source + start, destination + start, min(part_bytes, size_bytes - start)
