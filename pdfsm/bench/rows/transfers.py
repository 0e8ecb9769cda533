"""How fast the bytes move. Unless a row says otherwise, from `send` to the receiver's final event."""

from __future__ import annotations

import os
from collections.abc import Iterator

from pdfsm.bench.link import Load
from pdfsm.bench.results import Contender, Result, Target, compare
from pdfsm.bench.session import EMBEDDING, Session, fastest, under

_COMPUTE_OVER_TRANSFER = 2
_MANY_CORES = 16
_RUN_PAGES = (1, 2, 4, 16, 64)


def standard(bench: Session) -> Iterator[Result]:
    """One request, with its pages shuffled on both sides."""
    load = Load([bench.pages])
    ours, peer = bench.pdfsm(load).under(load), under(bench.tokenspeed(load), load)
    write, limit = bench.contiguous(load), bench.contiguous(load, "sleeping")
    sockets = bench.sockets(load)
    bench.interleave(ours, write, limit, peer, *sockets, rounds=31)
    name, size_bytes = f"standard request, {bench.via}", bench.pages * bench.shape.page_bytes
    yield compare(name, ours, write, Target("speed", 1), limit=limit, peer=peer, size_bytes=size_bytes)
    yield compare("CPU time per GiB, both sides", ours, write, key="cpu_per_gib_s", limit=limit, peer=peer)
    yield from _against_sockets(bench, name, ours, sockets, 0.8)


def unequal_tp(bench: Session) -> Iterator[Result]:
    """The standard request from two ranks to one, and from one to two."""
    if bench.shape.heads > 1 and bench.shape.heads % 2:
        bench.note(f"unequal-tp was left out: two ranks cannot share {bench.shape.heads} heads")
        return
    load, size_bytes = Load([bench.pages]), bench.pages * bench.shape.page_bytes
    ours = {tp: bench.pdfsm(load, tp).under(load) for tp in ((2, 1), (1, 2))}
    write, limit = bench.contiguous(load), bench.contiguous(load, "sleeping")
    sockets = bench.sockets(load)
    bench.interleave(*ours.values(), write, limit, *sockets)
    for (prefill, decode), each in ours.items():
        name = f"TP {prefill} to {decode}, {bench.via}"
        yield compare(name, each, write, Target("speed", 0.9), limit=limit, size_bytes=size_bytes)
        yield from _against_sockets(bench, name, each, sockets, 0.6)


def compression(bench: Session) -> Iterator[Result]:
    """What it costs `tcp` to be ready to compress, on a link that is not the limit."""
    load = Load([bench.pages])
    ours, off = (
        bench.pdfsm(load, transport="tcp", transport_options={"compression": each}).under(
            load, f"pdfsm, compression {each}"
        )
        for each in ("auto", "off")
    )
    bench.interleave(ours, off, rounds=61)
    name, size_bytes = "compression auto against off, tcp", bench.pages * bench.shape.page_bytes
    yield compare(name, ours, off, Target("cost", 1.03), size_bytes=size_bytes)


def local(bench: Session) -> Iterator[Result]:
    """The standard request between two processes of one host."""
    if not bench.is_one_host("local"):
        return
    load, size_bytes = Load([bench.pages]), bench.pages * bench.shape.page_bytes
    ours, memcpy = bench.pdfsm(load, transport="local").under(load), bench.copy("memcpy", load)
    bench.interleave(ours, memcpy, rounds=21)
    target = Target("speed", 1 if len(os.sched_getaffinity(0)) >= _MANY_CORES else 0.7)
    yield compare("standard request, local", ours, memcpy, target, size_bytes=size_bytes)


def one_page(bench: Session) -> Iterator[Result]:
    """Requests of one page, 64 in flight, each from `register` to its final event."""
    load = Load([1] * bench.sized(256, 16), window=bench.sized(64, 4))
    ours, stated = bench.pdfsm(load).under(load), under(bench.descriptors(load), load)
    limit, peer = bench.contiguous(load, "sleeping"), under(bench.tokenspeed(load), load)
    if limit is not None:
        limit.label = "one contiguous write a request, submitted and slept on"
    bench.interleave(ours, stated, limit, peer, rounds=5)
    name = f"one-page requests, {load.window} in flight, {bench.via}"
    yield compare(name, ours, stated, Target("speed", 3), limit=limit, peer=peer, requests=len(load.pages))


def burst(bench: Session) -> Iterator[Result]:
    """64 requests of one page, sent at once, against one write of the same bytes."""
    pages, link = len(bench.burst.pages), bench.pdfsm(bench.burst)
    ours, write = link.under(bench.burst), bench.contiguous(Load([pages]))
    bench.interleave(ours, write, rounds=31)
    name, size_bytes = f"burst, {bench.via} ({link.path()})", pages * bench.shape.page_bytes
    yield compare(name, ours, write, Target("speed", 0.8), size_bytes=size_bytes)


def layerwise(bench: Session) -> Iterator[Result]:
    """What is left to move after the last layer, when the layers take twice as long as the transfer."""
    requests = len(bench.burst.pages)
    loads = {
        "": Load([bench.pages]),
        f", {requests} requests, busy hosts": Load([-(-bench.pages // requests)] * requests, holds_gil=True),
    }
    link = bench.pdfsm(max(loads.values(), key=lambda load: sum(load.pages)))
    for work, load in loads.items():
        plain_s = sorted(link.move(load)["time_s"] for _ in range(3))[1]
        layer_s = _COMPUTE_OVER_TRANSFER * plain_s / (bench.shape.buffers // 2)
        ours, plain = (
            link.under(load._replace(layer_s=layer_s)),
            link.under(load, "pdfsm, sent after the last layer"),
        )
        bench.interleave(ours, plain)
        name = f"layerwise, left after the last layer{work}, {bench.via}"
        yield compare(name, ours, plain, Target("cost", 0.1))


def embedding(bench: Session) -> Iterator[Result]:
    """One embedding of 64 MiB. Only pdfsm allocates its destination."""
    load = Load([bench.sized(512, 2)])
    size_bytes = load.pages[0] * EMBEDDING.page_bytes
    ours = bench.pdfsm(load, (1, 1), kind="embedding", shape=EMBEDDING).under(load)
    write, limit = (bench.contiguous(load, kind, shape=EMBEDDING) for kind in ("blocking", "sleeping"))
    bench.interleave(ours, write, limit, rounds=21)
    name = f"embedding of {size_bytes / 2**20:g} MiB, {bench.via}"
    yield compare(name, ours, write, Target("speed", 0.9), limit=limit, size_bytes=size_bytes)


def paths(bench: Session) -> Iterator[Result]:
    """Mooncake's direct path against the staged one, as more and more pages are neighbours on both sides."""
    if not bench.has_mooncake:
        return
    whole, shape = Load([bench.pages]), bench.shape
    direct, staged = (
        bench.pdfsm(whole, (1, 1), transport="mooncake", path=each) for each in ("direct", "staged")
    )
    loads = [whole._replace(run_pages=pages) for pages in _RUN_PAGES if not bench.pages % pages]
    pairs = [(direct.under(load, "pdfsm, direct"), staged.under(load, "pdfsm, staged")) for load in loads]
    bench.interleave(*(each for pair in pairs for each in pair), rounds=3)
    for load, pair in zip(loads, pairs, strict=True):
        run_kib = load.run_pages * shape.page_bytes / shape.buffers / 1024
        name = f"direct against staged, runs of {run_kib:g} KiB"
        yield compare(name, *pair, size_bytes=bench.pages * shape.page_bytes)


def _against_sockets(
    bench: Session, name: str, ours: Contender, sockets: list[Contender], speed: float
) -> Iterator[Result]:
    if sockets:
        target = Target("speed", speed) if bench.settings.transport == "tcp" else None
        size_bytes = bench.pages * bench.shape.page_bytes
        yield compare(f"{name}, against plain sockets", ours, fastest(sockets), target, size_bytes=size_bytes)
