"""Builds one rank: its transports and sockets, its place in the group, its manager, and its listing."""

from __future__ import annotations

import contextlib
import functools
import secrets
import time
from collections.abc import Callable, Collection, Sequence

import attrs
import torch

from pdfsm._config import Config, check_exposure, secret_key
from pdfsm._lifecycles import load_lifecycles
from pdfsm.access.descriptors import DescriptorBudget
from pdfsm.access.policy import Access
from pdfsm.kernels import cuda_driver
from pdfsm.layout import probe
from pdfsm.layout.buffers import Layout
from pdfsm.layout.pairing import shape_only
from pdfsm.net.bootstrap_client import BootstrapClient
from pdfsm.net.bootstrap_server import BootstrapServer
from pdfsm.net.channel import Channel, own_address, resolve
from pdfsm.net.group import Group
from pdfsm.net.reachability import Reachability
from pdfsm.net.registrar import Registrar
from pdfsm.observe.monitor import Monitor
from pdfsm.protocol.link.manager import Manager
from pdfsm.protocol.link.peer import Peer
from pdfsm.runtime.executor import CommandExecutor
from pdfsm.runtime.group_sync import GroupSync, report_failed_start
from pdfsm.runtime.helpers import HelperPool, Threads
from pdfsm.runtime.network import Bridge, SocketNetwork
from pdfsm.runtime.progress import ProgressThread
from pdfsm.runtime.sleeper import Sleeper
from pdfsm.runtime.turn import Turn
from pdfsm.transports.base import Copier
from pdfsm.transports.copier import GpuCopier, HostCopier
from pdfsm.transports.memory import Block
from pdfsm.transports.registry import TransportRegistry
from pdfsm.transports.setup import Region, Setup
from pdfsm.wire.messages import WIRE_VERSION, Address, PeerInfo, printable
from pdfsm.wire.routes import ROUTES_VERSION, Listing, Payload, Registration

_JOIN_TIMEOUT_S = 3.0
# While one waits for the GIL, the other copies.
_COPY_THREADS = 2


@attrs.frozen
class LocalBuffers:
    """What an endpoint moves from or into. Embeddings have a device, and no pool."""

    device: torch.device
    layout: Layout | None = None
    tensors: Sequence[torch.Tensor] = ()
    options: object = None
    """Whatever else the ranks of a group must have in common."""
    bridge: Callable[..., Bridge] | None = None
    """Takes the manager, and a function that sends frames."""


@attrs.frozen
class Rank:
    local: LocalBuffers
    sync: GroupSync
    monitor: Monitor
    progress: ProgressThread
    sleeper: Sleeper
    publish: Callable[[], None]
    """Tells the log and the bootstrap server of a new model id."""


def start(
    kind: type[Manager[Peer]],
    payload: Payload,
    config: Config,
    group: Group,
    describe: Callable[[int, int], LocalBuffers],
    resources: contextlib.ExitStack,
) -> Rank:
    """Closing `resources` stops all that was started, also if this raises."""
    spec, access = f"{payload}_{'send' if kind.IS_SENDER else 'receive'}", Access.of(config)
    try:
        local, ip = describe(group.rank, group.size), resolve(config.host)
        check_exposure(config, ip)
        cuda_driver.check_vendor(local.device)
        host = config.advertise_host or ip
        lifecycles = load_lifecycles(config.spec_dir)
        monitor = Monitor(config, ip, spec, group.rank, group.size)
        resources.callback(monitor.close)
        bootstrap = config.bootstrap if kind.IS_SENDER else None
        if kind.IS_SENDER and bootstrap is None and group.rank == 0:
            bootstrap = host, resources.enter_context(BootstrapServer(config, _metrics=monitor.scrape)).port
        threads = Threads(cuda_driver.ignore_captures if local.device.type == "cuda" else lambda: None)
        after_threads = resources.enter_context(contextlib.ExitStack())
        resources.callback(threads.join, _JOIN_TIMEOUT_S)
        channel = Channel(ip, config.max_peers + group.size, config.port_range, access)
        network = SocketNetwork(
            channel, Reachability((host, channel.port), access, threads.start), payload, access
        )
        resources.callback(network.close)
        sleeper = Sleeper(channel.inbox.descriptor)
        channel.inbox.wake = sleeper.wake
        after_threads.callback(sleeper.close)
        helpers = HelperPool(threads, sleeper.wake)
        resources.callback(helpers.stop)
        copier, copies = _start_copier(local.device, threads, sleeper, resources)
        cache = [Region.of(tensor) for tensor in local.tensors]
        registry = TransportRegistry(
            Setup(config, kind.IS_SENDER, ip, local.device, cache, copier, sleeper.wake)
        )
        resources.callback(registry.close)
        pattern = Block.holding(probe.pattern(), local.device) if kind.IS_SENDER else None
    except BaseException as error:
        report_failed_start(group, error)
        raise
    shape, address = local.layout and shape_only(local.layout), (host, network.channel.port)
    stage = (config.pp_rank, config.pp_size) if payload == "kv" else (0, 1)
    common = spec, shape, local.options, config.dp_rank, config.dp_size, stage, access.secret, access.insecure
    sync = GroupSync(group, address, bootstrap, common, lifecycles.digest, config.group_timeout_s)
    readable = {path: each.descriptor for path, each in registry.registrations.items() if kind.IS_SENDER}
    info = PeerInfo(
        sync.epoch, group.rank, group.size, address, tuple(registry.paths), config.staging_bytes,
        bool(config.verify), local.layout, readable, pp_rank=stage[0], pp_size=stage[1],
    )  # fmt: skip
    manager = kind(info, config, lifecycles.machines, secrets.randbits(62), monitor)
    manager.ctx.unreachable, network.dropped = network.reachability.notes, manager.ctx.dropped
    if local.bridge is not None:
        network.make_bridge = functools.partial(local.bridge, manager, channel.send)
    costs = {path: each.descriptors_per_peer for path, each in registry.transports.items()}
    manager.shortage = DescriptorBudget(costs).shortage
    channel.inbox.open(manager.is_current, manager.ctx.dropped)
    executor = CommandExecutor(manager, network, helpers, copier, registry.transports, registry.registrations)
    executor.pattern, executor.wake = pattern, sleeper.wake
    progress = ProgressThread(Turn(executor, time.monotonic), network, sleeper, copies)
    threads.on_death, sync.nudge = progress.note_death, progress.nudge
    monitor.watch(manager, progress.lock, progress.catch_up, progress.health_problem, lifecycles.digest)
    progress.on_waking = monitor.stragglers.check
    resources.callback(progress.stop)
    threads.start("progress", progress.run)
    registrar = None
    if sync.bootstrap is not None:
        # The advertised name is for peers. It may not lead here, or not before this rank is listed.
        own_server = group.hosts.get(0) or own_address(ip), sync.bootstrap[1]
        registrar = _stay_listed(progress, threads, payload, config.bootstrap or own_server, resources)
        monitor.listing_problem = lambda: registrar.problem

    def publish() -> None:
        monitor.log_model_id(manager.ctx)
        if registrar is not None:
            registrar.refresh()

    if config.model_id is not None:
        monitor.log_model_id(manager.ctx)
    return Rank(local, sync, monitor, progress, sleeper, publish)


def _start_copier(
    device: torch.device, threads: Threads, sleeper: Sleeper, resources: contextlib.ExitStack
) -> tuple[Copier, Collection[object]]:
    if device.type == "cuda":
        return GpuCopier(device), ()
    copier = HostCopier(sleeper.wake)
    resources.callback(copier.stop)
    for _ in range(_COPY_THREADS):
        threads.start("copier", copier.run)
    return copier, copier.unfinished


def _stay_listed(
    progress: ProgressThread,
    threads: Threads,
    payload: Payload,
    server: Address,
    resources: contextlib.ExitStack,
) -> Registrar:
    ctx = progress.manager.ctx
    info, config = ctx.info, ctx.config
    layout = None if info.rank else info.layout
    listing = Listing(
        ROUTES_VERSION,
        payload,
        info.epoch,
        layout=layout,
        wire=WIRE_VERSION,
        pp_rank=info.pp_rank,
        pp_size=info.pp_size,
    )
    world_size, engine_rank = info.ranks * config.dp_size, config.dp_rank * info.ranks + info.rank
    registration = Registration(world_size, config.dp_size, *info.address, engine_rank, pdfsm=listing)
    client = BootstrapClient(server, secret_key(config), config.insecure)
    registrar = Registrar(
        client,
        registration,
        lambda: {"error": printable(progress.health_problem()), "model_id": ctx.model_id},
        ctx.unreachable,
    )
    progress.on_error = registrar.refresh
    resources.callback(registrar.stop)
    threads.start("registrar", registrar.run)
    if config.bootstrap is None:
        registrar.tried.wait(_JOIN_TIMEOUT_S)
    return registrar
