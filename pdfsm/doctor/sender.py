"""A sender, as a receiver on this machine would find it. Nothing is registered or changed there."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import attrs

from pdfsm._config import Config, secret_key, variables
from pdfsm.doctor.findings import Finding, ok, problem, warning
from pdfsm.doctor.link import Visitor, own_address_towards
from pdfsm.doctor.models import check_models
from pdfsm.layout import pairing, stages
from pdfsm.layout.buffers import Layout
from pdfsm.net.bootstrap_client import BootstrapClient, BootstrapError
from pdfsm.net.channel import own_address
from pdfsm.net.reachability import knock
from pdfsm.transports.base import TransportError
from pdfsm.wire.messages import WIRE_VERSION, Address, format_addr
from pdfsm.wire.routes import NO_WIRE, RouteTable, SenderGroup

_TIMEOUT_S = 2.0
_PROBES_AT_ONCE = 32
_ALL_RANKS_S, _MEASURING_S = 9.0, 2.0
_RELEASE_CURE = "install the same release of pdfsm on both sides"
_RANKS_CURE = "start or restart the ranks of that group. Their logs name the cause"


def check_sender(server: Address, config: Config, decode: Address | None = None) -> Iterator[Finding]:
    """`decode` is a receiver's metrics port. By default it is the one that `config` gives this machine."""
    deadline_s = time.monotonic() + _ALL_RANKS_S
    try:
        towards = own_address_towards(server)
        host = config.host if "host" in variables() else towards
    except (OSError, UnicodeError) as error:
        cure = (
            "start the sender with a Config.host that this machine reaches, and check the port and firewall"
        )
        yield problem("bootstrap", f"{format_addr(server)} cannot be reached: {error}", cure)
        return
    client = BootstrapClient(server, secret_key(config), config.insecure)
    try:
        table = client.table()
    except BootstrapError as error:
        yield problem("bootstrap", f"{format_addr(server)} gave no routes: {error}", _cure(str(error)))
        return
    yield ok("bootstrap", f"{format_addr(server)} serves {table.payload} with dp_size {table.dp_size}")
    for wire in sorted({group.wire for group in table.groups.values()}):
        if wire in (NO_WIRE, WIRE_VERSION):
            yield ok("version", f"wire version {wire}, as here" if wire else "a TokenSpeed encoder")
        else:
            text = f"the sender speaks wire version {wire}, and this side {WIRE_VERSION}"
            yield problem("version", text, _RELEASE_CURE)
    try:
        client.request("GET", "/health")
        yield ok("health", "every rank reports good health")
    except BootstrapError as error:
        yield problem("health", str(error), _RANKS_CURE)
    answering: list[tuple[str, SenderGroup, int]] = []
    yield from _check_ranks(table, answering)
    if answering:
        yield from _check_links(config, host, answering, deadline_s)
    yield from _check_layouts(table)
    own = (own_address(host), config.metrics_port) if config.metrics_port else None
    yield from check_models(table, config, decode or own)


def _cure(why: str) -> str:
    if "own user" in why:
        return "run this as the sender's user on its machine, or with its PDFSM_SECRET or PDFSM_INSECURE"
    if "secret" in why:
        return "set PDFSM_SECRET to the sender's Config.secret, or unset it if the sender has none"
    if "speaks protocol" in why:
        return _RELEASE_CURE
    if "has registered" in why:
        return "start the sender's ranks, with this address as their Config.bootstrap"
    return "name the sender's Config.port, and check that its process is not frozen"


def _check_ranks(table: RouteTable, answering: list[tuple[str, SenderGroup, int]]) -> Iterator[Finding]:
    if absent := [dp_rank for dp_rank in range(table.dp_size) if dp_rank not in table.groups]:
        text = f"DP groups {absent[:16]} have not registered all their ranks"
        yield problem("ranks", f"{text}: {table.missing}" if table.missing else text, _RANKS_CURE)
    groups = [(dp_rank, stage) for dp_rank, group in sorted(table.groups.items()) for stage in group.stages]
    addresses = [address for _, group in groups for address in group.addresses]
    with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
        obstacles = dict(zip(addresses, pool.map(knock, addresses), strict=True))
    for dp_rank, group in groups:
        stage = "" if group.pp_rank is None else f"stage {group.pp_rank} of "
        for rank, address in enumerate(group.addresses):
            name = f"rank {rank} of {stage}DP group {dp_rank} at {format_addr(address)}"
            if obstacles[address]:
                cure = "check that it runs, that this machine reaches its advertise_host, and the firewall"
                yield problem("ranks", f"{name} does not answer: {obstacles[address]}", cure)
            else:
                yield ok("ranks", f"{name} answers")
                answering += [(name, group, rank)] * (group.wire == WIRE_VERSION)


def _check_links(
    config: Config, host: str, ranks: list[tuple[str, SenderGroup, int]], deadline_s: float
) -> Iterator[Finding]:
    try:
        visitor = Visitor(attrs.evolve(config, host=host), deadline_s)
    except (OSError, ValueError, ImportError, TransportError) as error:
        cure = "check the PDFSM_ variables"
        yield problem("way back", f"this machine cannot act as a receiver: {error}", cure)
        return
    with visitor:
        for tried, each in enumerate(ranks):
            if time.monotonic() > deadline_s - 1:
                text = f"there was no time left for {len(ranks) - tried} of the {len(ranks)} ranks"
                yield warning("data plane", text, "mend any problem above, and run this again")
                return
            yield from visitor.visit(*each, _MEASURING_S / len(ranks))


def _check_layouts(table: RouteTable) -> Iterator[Finding]:
    for dp_rank, group in sorted(table.groups.items()):
        held = [stage.layout for stage in group.stages if stage.layout]
        if overlap := stages.overlap("sender", held):
            yield problem("layout", f"in DP group {dp_rank}, {overlap}", "check each stage's first_layer")
        for stage, layout in enumerate(held if group.later_stages else ()):
            lines = _describe(layout)
            yield from (ok("layout", f"stage {stage} of DP group {dp_rank}: {line}") for line in lines)
    whole = sorted((dp_rank, group) for dp_rank, group in table.groups.items() if not group.later_stages)
    layouts = [(dp_rank, group.layout) for dp_rank, group in whole if group.layout]
    for first, reference in layouts[:1]:
        yield from (ok("layout", line) for line in _describe(reference))
        for dp_rank, layout in layouts[1:]:
            if mismatch := pairing.mismatch(layout, reference):
                text = f"a receiver like DP group {first} cannot use DP group {dp_rank}: {mismatch}"
                yield problem("layout", text, "load the same model and cache type in every group")


def _describe(layout: Layout) -> Iterator[str]:
    for number, group in enumerate(layout.groups):
        buffers = [buffer for buffer in layout.buffers if buffer.group == number]
        kinds = Counter(
            f"{each.total_heads} heads x {math.prod(axis.size for axis in each.inner)} {each.dtype}"
            for each in buffers
        )
        pages = f"{group.pages} slots" if group.slots else f"{group.pages} pages of {group.page_size} tokens"
        shapes = ", ".join(f"{count} buffers of {kind}" for kind, count in kinds.items())
        yield f"{group.name!r}: {len({each.layer for each in buffers})} layers, {pages}, {shapes}"
