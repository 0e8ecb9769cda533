"""Links to a running sender as a receiver would, and has each rank send bytes that are checked here."""

from __future__ import annotations

import contextlib
import secrets
import select
import socket
import time
import types
from collections import Counter
from collections.abc import Iterator

import attrs
import torch

from pdfsm._config import Config, check_exposure, secret_key
from pdfsm.access.policy import Access
from pdfsm.doctor.findings import Finding, ok, problem, warning
from pdfsm.kernels.cuda_driver import CudaError
from pdfsm.kernels.raw_memory import tensor_at
from pdfsm.layout import probe
from pdfsm.net.channel import Channel, resolve
from pdfsm.protocol.link import handshake
from pdfsm.transports.base import Registration, TransportError
from pdfsm.transports.copier import HostCopier
from pdfsm.transports.memory import Block
from pdfsm.transports.registry import TransportRegistry
from pdfsm.transports.setup import Region, Setup
from pdfsm.wire import codec, messages
from pdfsm.wire.messages import Address, Caps, Envelope, Message, PeerInfo, format_addr
from pdfsm.wire.routes import SenderGroup

_ANSWER_TIMEOUT_S = 3.0
_RING_BYTES, _CACHE_BYTES = 64 << 20, 2 << 20
_MOST_ROUNDS = 8
_CURE = "open that port to the sender, and set PDFSM_ADVERTISE_HOST and PDFSM_PORT_RANGE as decode does"


def own_address_towards(server: Address) -> str:
    with socket.create_connection(server, _ANSWER_TIMEOUT_S) as connection:
        return str(connection.getsockname()[0])


class _Trouble(Exception):
    pass


class Visitor(contextlib.ExitStack):
    """It registers no request, and no page of the sender is read or written."""

    def __init__(self, config: Config, deadline_s: float) -> None:
        super().__init__()
        config, ip = attrs.evolve(config, staging_bytes=_RING_BYTES), resolve(config.host)
        check_exposure(config, ip)
        self._link = self._nonce = self._sent = self._number = 0
        self._deadline_s, self._unread = deadline_s, list[Message]()
        self._device, self._cache = _stand_in_cache()
        with contextlib.ExitStack() as stack:
            self._channel = Channel(ip, 1, config.port_range, Access.of(config))
            stack.callback(self._channel.close)
            self._channel.inbox.open(lambda envelope: envelope.link == self._link, Counter())
            cache = [Region(self._cache.address, _CACHE_BYTES)]
            setup = Setup(config, False, ip, self._device, cache, HostCopier(lambda: None), lambda: None)
            self._registry = TransportRegistry(setup)
            stack.callback(self._registry.close)
            self.push(stack.pop_all())
        self._secret, self._address = secret_key(config), (setup.host, self._channel.port)

    def visit(self, name: str, group: SenderGroup, rank: int, measuring_s: float) -> Iterator[Finding]:
        self._link, self._nonce, self._sent, self._peer = secrets.randbits(62), 0, 0, group.addresses[rank]
        paths, ranks = tuple(self._registry.paths), len(group.addresses)
        ours = PeerInfo(self._link, rank, ranks, self._address, paths, _RING_BYTES, layout=group.layout)
        self._send(messages.Hello(ours, group.epoch))
        welcome = self._await(messages.Welcome, time.monotonic() + _ANSWER_TIMEOUT_S)
        if isinstance(welcome, messages.Welcome):
            yield ok("way back", f"{name} reaches {format_addr(self._address)}")
            yield self._try_data_plane(name, handshake.conclude(welcome.info, ours), measuring_s)
        else:
            yield problem("way back", f"{name} cannot reach {format_addr(self._address)}", _CURE)
        self._send(messages.Bye(messages.Failure("closed", "pdfsm doctor is done", False)))
        self._channel.hang_up(self._link)

    def _try_data_plane(self, name: str, terms: handshake.Terms, measuring_s: float) -> Finding:
        if terms.refusal is not None:
            cure = "set PDFSM_TRANSPORT and PDFSM_RDMA_DEVICE as decode does"
            return warning("data plane", terms.refusal.detail, cure)
        # The other paths join two caches. Their transport's ring has the same ports and the same carrier.
        served = terms.paths[0]
        rings = (each for each in terms.paths if (each.transport, each.mode) == (served.transport, "staged"))
        way = f"{served.transport} ({served.path})"
        if (path := next(rings, None)) is None:
            text = f"{name} would serve by {way}, which has no ring to send test bytes to"
            return warning("data plane", text, "try a request")
        try:
            size_bytes, rate = self._measure(path, measuring_s)
        except TransportError as error:
            return problem("data plane", str(error), "see the findings about this machine")
        except _Trouble as trouble:
            text, cure = trouble.args
            return problem("data plane", f"{name} serves by {way}, but {text}", cure)
        moved = f"{size_bytes / 2**20:,.1f} MiB at {rate / 1e9:.2f} GB/s ({8 * rate / 1e9:.1f} Gb/s)"
        return ok(
            "data plane", f"{name} serves by {way} over {path.carrier or path.path}: {moved}, all right"
        )

    def _measure(self, path: Caps, measuring_s: float) -> tuple[int, float]:
        """How many bytes were checked, and the rate of the quickest round. The first one also connects."""
        registrations = self._registry.registrations
        if path.path not in registrations:
            registrations[path.path] = self._registry.transports[path.path].register()
        ring, slots = registrations[path.path], path.max_in_flight
        self._send(messages.BufferInfo(path.path, ring.descriptor, _RING_BYTES))
        most_bytes = min(path.max_transfer_bytes, _RING_BYTES // slots)
        rounds = [self._round(path, ring, 1, min(most_bytes, probe.RUN_BYTES))]
        stop_s, size_bytes = time.monotonic() + measuring_s, probe.RUN_BYTES
        while len(rounds) < 2 or (len(rounds) < _MOST_ROUNDS and time.monotonic() < stop_s):
            rounds.append(self._round(path, ring, slots, min(most_bytes, size_bytes)))
            size_bytes *= 4  # A slow link would not carry a full ring in time.
        return sum(size for size, _ in rounds), max(size / time_s for size, time_s in rounds)

    def _round(self, path: Caps, ring: Registration, slots: int, size_bytes: int) -> tuple[int, float]:
        numbers, started_s = range(self._number + 1, self._number + 1 + slots), time.perf_counter()
        self._number += slots
        segment = messages.Segment(messages.PROBE_CLAIM, size_bytes, ())
        for slot, number in enumerate(numbers):
            self._send(messages.TransferRequest(number, path.path, slot * size_bytes, (segment,)))
        for _ in numbers:
            answer = self._await(messages.TransferDone | messages.TransferFailed, self._deadline_s)
            if not isinstance(answer, messages.TransferDone):
                why = (
                    answer.why if isinstance(answer, messages.TransferFailed) else "it did not answer in time"
                )
                raise _Trouble(f"cannot send: {why}", _CURE)
        time_s = time.perf_counter() - started_s
        for slot, number in enumerate(numbers):
            expected = probe.expected(size_bytes, number)
            landed = tensor_at(ring.address + slot * size_bytes, len(expected), self._device)
            if landed.cpu().numpy().tobytes() != expected:
                raise _Trouble("its bytes arrived changed", "check the link and its cards, and do not serve")
        return slots * len(expected), time_s

    def _send(self, message: Message) -> None:
        envelope = Envelope(self._link, self._nonce, False, self._sent, (message,))
        self._channel.send(self._link, self._peer, [codec.encode(envelope, self._secret)])
        self._sent += 1

    def _await(self, kind: type | types.UnionType, deadline_s: float) -> Message | None:
        poller = select.poll()
        poller.register(self._channel.inbox.descriptor, select.POLLIN)
        while True:
            while self._unread:
                if isinstance(message := self._unread.pop(0), kind):
                    return message
                if isinstance(message, messages.Ping):
                    self._send(messages.Pong())
            if time.monotonic() >= deadline_s:
                return None
            poller.poll(10)
            for parts in self._channel.receive():
                with contextlib.suppress(codec.Malformed):
                    if (envelope := codec.decode(parts, self._secret)) and envelope.link == self._link:
                        self._nonce = envelope.nonce
                        self._unread += envelope.messages


def _stand_in_cache() -> tuple[torch.device, Block]:
    """On the GPU, as decode's is, unless decode has left no room there."""
    if torch.cuda.is_available() and not torch.version.hip:
        with contextlib.suppress(CudaError):
            return (device := torch.device("cuda", 0)), Block.private(_CACHE_BYTES, device, on_device=True)
    return (device := torch.device("cpu")), Block.private(_CACHE_BYTES, device)
