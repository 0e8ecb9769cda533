"""The two paths of `tcp`, and the port and the threads that they share."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Iterator, Sequence

import msgspec

from pdfsm._config import Config, is_loopback
from pdfsm.access.policy import Access
from pdfsm.transports.base import Connection, Registration, Transport, TransportError
from pdfsm.transports.bounce import with_bounce_buffer
from pdfsm.transports.memory import Block
from pdfsm.transports.setup import NO_POOL, Region, Setup, unavailable
from pdfsm.transports.staging import StagedTransport, staged_caps
from pdfsm.transports.tcp import frames
from pdfsm.transports.tcp.dialer import Dialer
from pdfsm.transports.tcp.handshake import Key, Offer
from pdfsm.transports.tcp.inbound import OpenMemory
from pdfsm.transports.tcp.listener import Listener
from pdfsm.transports.tcp.options import Options
from pdfsm.transports.tcp.outbound import Streams
from pdfsm.transports.tcp.workers import Workers
from pdfsm.wire.messages import Caps, Descriptor, format_addr

# With shorter runs a call moves so little that a gather or a scatter costs less.
_MIN_RUN_BYTES = 4096
_DIRECT = Caps("tcp", "tcp_direct", "write", 32 << 20, 4, carrier="TCP")
# A larger ring is for a quicker link, but an urgent request waits for whole transfers.
_STAGED = msgspec.structs.replace(_DIRECT, max_transfer_bytes=64 << 20)
# Beside a GPU, each transfer takes the GIL from a host that is launching kernels, so they are few and large.
GPU_SLOT_BYTES = 128 << 20
_GPU_STAGED = msgspec.structs.replace(_DIRECT, max_transfer_bytes=GPU_SLOT_BYTES, max_in_flight=3)
# The ring is in host memory, which is not what runs short.
_GPU_RING_FACTOR = 4
_STAGED_PATH = "tcp_staged"


def tcp_paths(setup: Setup) -> list[Transport | Caps]:
    config, on_gpu = setup.config, setup.device.type == "cuda"
    ring_caps = _GPU_STAGED if on_gpu else _STAGED
    ring_bytes = config.staging_bytes * (_GPU_RING_FACTOR if on_gpu else 1)
    caps = msgspec.structs.replace(
        staged_caps(ring_caps, ring_bytes), path=_STAGED_PATH, ring_bytes=ring_bytes
    )
    if config.transport not in ("auto", "tcp"):
        return [unavailable(each, f"transport is {config.transport!r}") for each in (_DIRECT, caps)]
    options = Options.of(config.transport_options)
    station, ring = _Station(setup, options), Block.private(ring_bytes, setup.device)
    inner = TcpTransport(ring_caps, station, [Region(ring.address, ring.size_bytes)])
    copier = with_bounce_buffer(setup.copier, ring, bounce_bytes(config))
    staged = StagedTransport(inner, ring, copier, time.monotonic, None if on_gpu else _MIN_RUN_BYTES)
    staged.caps, staged.descriptors_per_peer = caps, inner.descriptors_per_peer
    # On loopback a local path nearly always serves, so the port and the threads wait for a peer.
    staged.registers_on_demand = config.transport == "auto" and is_loopback(setup.ip)
    if not staged.registers_on_demand:
        station.start()
    if no_direct := _why_not_direct(setup, options):
        return [unavailable(_DIRECT, no_direct), staged]
    min_run_bytes = _MIN_RUN_BYTES if options.path == "auto" else 0
    direct = TcpTransport(msgspec.structs.replace(_DIRECT, min_run_bytes=min_run_bytes), station, setup.cache)
    direct.registers_on_demand = staged.registers_on_demand
    return [direct, staged]


def bounce_bytes(config: Config) -> int:
    """What `tcp` takes of a GPU: its largest slot."""
    return staged_caps(_GPU_STAGED, config.staging_bytes * _GPU_RING_FACTOR).max_transfer_bytes


def _why_not_direct(setup: Setup, options: Options) -> str:
    if not setup.cache:
        return NO_POOL
    if setup.device.type == "cuda":
        return "a socket cannot reach GPU memory"
    return "the option path is 'staged'" if options.path == "staged" else ""


class TcpTransport(Transport):
    def __init__(self, caps: Caps, station: _Station, regions: Sequence[Region]) -> None:
        self.caps, self._station, self._regions = caps, station, regions
        station.users += 1
        self.descriptors_per_peer, self._is_closed = station.streams_per_peer, False

    def register(self) -> Registration:
        return self._station.register(self._regions)

    def connect(self, descriptor: Descriptor) -> Connection:
        return self._station.connect(descriptor)

    def is_working(self) -> bool:
        return self._station.is_working()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._station.leave()


class _Station:
    """A rank's threads, and a receiver's port."""

    def __init__(self, setup: Setup, options: Options) -> None:
        self.users = 0
        self.streams_per_peer = 1 + options.streams  # The first is for the answers.
        self._setup, self._options, self._access = setup, options, Access.of(setup.config)
        self._dialer, self._lock = Dialer(self._access, setup.config.peer_timeout_s), threading.Lock()
        self._movers: Workers | None = None
        self._clerk: Workers | None = None
        """It reads the answers, which then wait for no frame."""
        self._listener: Listener | None = None

    def start(self) -> None:
        try:
            with self._started():
                pass
        except BaseException:
            self.leave()
            raise

    def register(self, regions: Sequence[Region]) -> Registration:
        setup, options, token = self._setup, self._options, secrets.token_bytes(32)
        with self._started() as movers:
            self._listener = self._listener or Listener(setup.ip, setup.config.port_range, self._access)
            addresses = tuple(frames.region_address(index) for index in range(len(regions)))
            offer = Offer(self._listener.port, options.streams, options.compression, token)
            descriptor = Descriptor(setup.host, addresses, offer.encode())
            return OpenMemory(descriptor, regions, Key(self._access.secret, token), self._listener, movers)

    def connect(self, descriptor: Descriptor) -> Connection:
        offer, wake = Offer.decode(descriptor.data), self._setup.wake
        address, wishes = (descriptor.name, offer.port), (self._options.compression, offer.compression)
        compression = next(each for each in ("off", "on", "auto") if each in wishes)
        count = min(self.streams_per_peer, 1 + max(1, offer.streams))
        streams = self._dialer.dial(address, Key(self._access.secret, offer.token), count)
        try:
            with self._started() as movers:
                clerk = self._clerk
                assert clerk is not None
                return Streams(
                    format_addr(address), descriptor.addresses, streams, compression, movers, clerk, wake
                )
        except BaseException:
            for each in streams:
                each.close()
            raise

    def is_working(self) -> bool:
        return any(each is not None and each.is_working() for each in (self._movers, self._clerk))

    def leave(self) -> None:
        with self._lock:
            self.users -= 1
            if not self.users:
                for each in (self._dialer, self._listener, self._movers, self._clerk):
                    if each is not None:
                        each.close()

    @contextlib.contextmanager
    def _started(self) -> Iterator[Workers]:
        with self._lock:
            if not self.users:
                raise TransportError("the endpoint is closed")
            try:
                # With one to spare, the streams of a lone peer never take turns.
                self._movers = self._movers or Workers("tcp", self._options.streams + 1)
                if self._setup.is_sender:
                    self._clerk = self._clerk or Workers("tcp-clerk", 1)
                yield self._movers
            except (OSError, RuntimeError) as error:
                raise TransportError(f"tcp cannot start: {error}") from None
