"""Builds one rank: its transports and sockets, its place in the group, its node, and its listing."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Sequence

import attrs
import torch

from pdfsm._config import Config, secret_key
from pdfsm._lifecycles import shipped_machines
from pdfsm.layout.buffers import Layout
from pdfsm.layout.pairing import shape_only
from pdfsm.net.bootstrap_client import BootstrapClient
from pdfsm.net.bootstrap_server import BootstrapServer, warn_if_exposed
from pdfsm.net.channel import Channel, resolve
from pdfsm.net.group import Group
from pdfsm.net.registrar import Registrar
from pdfsm.protocol.node import Node
from pdfsm.runtime.assembly import Assembly, report_failed_start
from pdfsm.runtime.loop import Loop
from pdfsm.observe.monitor import Monitor
from pdfsm.transport.in_place import Export
from pdfsm.transport.memory import machine
from pdfsm.transport.mover import Mover
from pdfsm.wire.codec import PROTOCOL_VERSION
from pdfsm.wire.messages import Address, Card, Path, printable
from pdfsm.wire.routes import Cargo, Listing, Registration

_JOIN_TIMEOUT_S = 3.0


@attrs.frozen
class Holdings:
    """What an endpoint moves from or into. Embeddings have a device, and no pool."""

    device: torch.device
    layout: Layout | None = None
    tensors: Sequence[torch.Tensor] = ()
    options: object = None
    """Whatever else the ranks of a group must have in common."""


@attrs.frozen
class Rank:
    holdings: Holdings
    assembly: Assembly
    monitor: Monitor
    loop: Loop
    export: Export | None


def start(
    kind: type[Node],
    cargo: Cargo,
    config: Config,
    group: Group,
    describe: Callable[[int, int], Holdings],
    resources: contextlib.ExitStack,
) -> Rank:
    """Closing `resources` stops all that was started, except the monitor, which must see the last events."""
    with contextlib.ExitStack() as until_looping:
        try:
            held, ip = describe(group.rank, group.size), resolve(config.host)
            host = config.advertise_host or ip
            mover = Mover(config, host, held.device, held.tensors, kind.IS_SENDER)
            spec = f"{cargo}_{'send' if kind.IS_SENDER else 'receive'}"
            monitor = Monitor(config, ip, spec, group.rank, group.size)
            until_looping.callback(monitor.close)
            bootstrap = config.bootstrap if kind.IS_SENDER else None
            if kind.IS_SENDER and bootstrap is None and group.rank == 0:
                server = resources.enter_context(BootstrapServer(config, _metrics=monitor.scrape))
                bootstrap = host, server.port
            else:
                warn_if_exposed(ip, config)
            channel = Channel(ip, config.max_peers + group.size)
            until_looping.callback(channel.close)
        except Exception as error:
            report_failed_start(group, error)
            raise
        shape, address = held.layout and shape_only(held.layout), (host, channel.port)
        likeness = spec, shape, held.options, config.dp_rank, config.dp_size, secret_key(config)
        assembly = Assembly(group, address, bootstrap, likeness, config.group_timeout_s)
        card = _card(kind, config, assembly, address, held, mover)
        loop = Loop(
            kind(card, config, shipped_machines(), secrets.randbits(62), monitor), cargo, channel, mover
        )
        until_looping.pop_all()
    resources.callback(loop.stop, _JOIN_TIMEOUT_S)
    monitor.watch(loop)
    assembly.nudge = loop.nudge
    if assembly.bootstrap is not None:
        resources.callback(_stay_listed(loop, cargo, assembly.bootstrap).stop)
    return Rank(held, assembly, monitor, loop, mover.export)


def _card(
    kind: type[Node], config: Config, assembly: Assembly, address: Address, held: Holdings, mover: Mover
) -> Card:
    is_exposed = not mover.paths[Path.CUDA_IPC if kind.IS_SENDER else Path.DIRECT]
    return Card(
        group=assembly.epoch,
        rank=assembly.group.rank,
        ranks=assembly.group.size,
        address=address,
        machine=machine(),
        paths={path: printable(obstacle) for path, obstacle in mover.paths.items()},
        staging_bytes=config.staging_bytes,
        verify=bool(config.verify),
        layout=held.layout,
        bases=tuple(tensor.data_ptr() for tensor in held.tensors) if is_exposed else (),
        ipc=mover.export.encoded if mover.export else b"",
    )


def _stay_listed(loop: Loop, cargo: Cargo, server: Address) -> Registrar:
    card, config = loop.node.card, loop.node.config
    listing = Listing(PROTOCOL_VERSION, cargo, card.group, layout=None if card.rank else card.layout)
    world_size, engine_rank = card.ranks * config.dp_size, config.dp_rank * card.ranks + card.rank
    registration = Registration(world_size, config.dp_size, *card.address, engine_rank, pdfsm=listing)
    client = BootstrapClient(server, secret_key(config))
    registrar = Registrar(client, registration, lambda: printable(loop.ailment))
    loop.on_ailment = registrar.refresh
    loop.threads.start("registrar", registrar.run)
    if config.bootstrap is None:
        registrar.tried.wait(_JOIN_TIMEOUT_S)
    return registrar
