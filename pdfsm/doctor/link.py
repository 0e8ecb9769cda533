"""Links to a running sender as a receiver would, and has each rank connect to this machine's data plane."""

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
from pdfsm.net.channel import Channel, resolve
from pdfsm.protocol.link import handshake
from pdfsm.transports.base import TransportError
from pdfsm.transports.copier import HostCopier
from pdfsm.transports.registry import TransportRegistry
from pdfsm.transports.setup import Setup
from pdfsm.wire import codec, messages
from pdfsm.wire.messages import Address, Envelope, Message, PeerInfo, format_addr
from pdfsm.wire.routes import SenderGroup

_ANSWER_TIMEOUT_S, _CONNECT_TIMEOUT_S = 3.0, 15.0
_RING_BYTES = 1 << 20
_CURE = "open that port to the sender, and set PDFSM_ADVERTISE_HOST and PDFSM_PORT_RANGE as decode does"


def own_address_towards(server: Address) -> str:
    with socket.create_connection(server, _ANSWER_TIMEOUT_S) as connection:
        return str(connection.getsockname()[0])


class Visitor(contextlib.ExitStack):
    """It registers no request, so nothing changes on the sender."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        config, ip = attrs.evolve(config, staging_bytes=_RING_BYTES), resolve(config.host)
        check_exposure(config, ip)
        self._link = self._nonce = self._sent = 0
        with contextlib.ExitStack() as stack:
            self._channel = Channel(ip, 1, config.port_range, Access.of(config))
            stack.callback(self._channel.close)
            self._channel.inbox.open(lambda envelope: envelope.link == self._link, Counter())
            setup = Setup(config, False, ip, torch.device("cpu"), (), HostCopier(lambda: None), lambda: None)
            self._registry = TransportRegistry(setup)
            stack.callback(self._registry.close)
            self.push(stack.pop_all())
        self._secret, self._address = secret_key(config), (setup.host, self._channel.port)

    def visit(self, name: str, group: SenderGroup, rank: int) -> Iterator[Finding]:
        self._link, self._nonce, self._sent, self._peer = secrets.randbits(62), 0, 0, group.addresses[rank]
        paths, ranks = tuple(self._registry.paths), len(group.addresses)
        ours = PeerInfo(self._link, rank, ranks, self._address, paths, _RING_BYTES, layout=group.layout)
        self._send(messages.Hello(ours, group.epoch))
        welcome = self._await(messages.Welcome, _ANSWER_TIMEOUT_S)
        if isinstance(welcome, messages.Welcome):
            yield ok("way back", f"{name} reaches {format_addr(self._address)}")
            yield self._try_data_plane(name, handshake.conclude(welcome.info, ours))
        else:
            yield problem("way back", f"{name} cannot reach {format_addr(self._address)}", _CURE)
        self._send(messages.Bye(messages.Failure("closed", "pdfsm doctor is done", False)))
        self._channel.hang_up(self._link)

    def _try_data_plane(self, name: str, terms: handshake.Terms) -> Finding:
        if terms.refusal is not None:
            return warning(
                "data plane", terms.refusal.detail, "set PDFSM_TRANSPORT and PDFSM_RDMA_DEVICE as decode does"
            )
        path, registrations = terms.paths[0], self._registry.registrations
        try:
            if path.path not in registrations:
                registrations[path.path] = self._registry.transports[path.path].register()
        except TransportError as error:
            return problem("data plane", str(error), "see the findings about this machine")
        self._send(messages.BufferInfo(path.path, registrations[path.path].descriptor, _RING_BYTES))
        self._send(
            messages.TransferRequest(1, path.path, 0, (messages.Segment(messages.PROBE_CLAIM, 0, ()),))
        )
        answer = self._await(messages.TransferDone | messages.TransferFailed, _CONNECT_TIMEOUT_S)
        if isinstance(answer, messages.TransferDone):
            return ok("data plane", f"{name} connects by {path.transport} ({path.path})")
        why = answer.why if isinstance(answer, messages.TransferFailed) else "it did not answer in time"
        return problem("data plane", f"{name} cannot connect by {path.transport} ({path.path}): {why}", _CURE)

    def _send(self, message: Message) -> None:
        envelope = Envelope(self._link, self._nonce, False, self._sent, (message,))
        self._channel.send(self._link, self._peer, [codec.encode(envelope, self._secret)])
        self._sent += 1

    def _await(self, kind: type | types.UnionType, timeout_s: float) -> Message | None:
        deadline = time.monotonic() + timeout_s
        poller = select.poll()
        poller.register(self._channel.inbox.descriptor, select.POLLIN)
        while time.monotonic() < deadline:
            poller.poll(10)
            for parts in self._channel.receive():
                with contextlib.suppress(codec.Malformed):
                    if (envelope := codec.decode(parts, self._secret)) and envelope.link == self._link:
                        self._nonce = envelope.nonce
                        for message in envelope.messages:
                            if isinstance(message, kind):
                                return message
                            if isinstance(message, messages.Ping):
                                self._send(messages.Pong())
        return None
