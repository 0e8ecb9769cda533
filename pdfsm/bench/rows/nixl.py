"""pdfsm over NIXL against bare NIXL, from `send` to the receiver's final event. UCX stays on loopback."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from pdfsm.bench import workers
from pdfsm.bench.link import Link, Load
from pdfsm.bench.results import Result, Target, compare
from pdfsm.bench.rows.busy import NEAR_IDLE
from pdfsm.bench.session import Session
from pdfsm.bench.work import Kind, NixlSetup, Setup

# Without a pool of threads, and with vLLM's. The faster is the baseline.
_THREADS = (0, 4)


class _Case(NamedTuple):
    name: str
    speed: float
    tp: tuple[int, int] = (1, 1)
    page_tokens: int = 0
    head_major: bool = False


_STANDARD = _Case("standard request", 1)
_CASES = (
    _STANDARD,
    _Case("one-token pages", 2, page_tokens=1),
    # Only in head-major pages, which vLLM asks for, is a rank's part of a page one run.
    _Case("TP 1 to 2, token-major pages", 2, (1, 2)),
    _Case("TP 2 to 1, token-major pages", 2, (2, 1)),
    _Case("TP 1 to 2, head-major pages", 2, (1, 2), head_major=True),
)


def nixl(bench: Session, device: str = "cpu", tcp: bool = False) -> Iterator[Result]:
    """Over NIXL on one machine, against bare NIXL: the standard request, one-token pages and unequal TP."""
    for case in _CASES[: bench.sized(len(_CASES), 3)]:
        if bench.shape.heads % max(case.tp):
            bench.note(f"NIXL with unequal TP was left out: two ranks cannot share {bench.shape.heads} heads")
            continue
        load, ours = _start(bench, case, "kv", device, tcp)
        if ours is None:
            return
        peers = [
            _start(bench, case, "nixl", device, tcp, threads)[1] for threads in bench.sized(_THREADS, (0,))
        ]
        contender, *others = (link.under(load) for link in (ours, *peers) if link)
        bench.interleave(contender, *others, rounds=9 if case is _STANDARD or case.head_major else 3)
        others.sort(key=lambda each: statistics.median(each.samples["time_s"]))
        baseline, slower = [*others, None, None][:2]
        name = f"{case.name}{'' if device == 'cpu' else ' on the GPU'}, {_via(ours, tcp)}"
        size_bytes = load.pages[0] * ours.setup.shape.page_bytes
        yield compare(
            name, contender, baseline, Target("speed", case.speed), peer=slower, size_bytes=size_bytes
        )
        bench.close()


def nixl_tcp(bench: Session) -> Iterator[Result]:
    """As nixl, over TCP."""
    yield from nixl(bench, tcp=True)


def nixl_busy_host(bench: Session, device: str = "cpu") -> Iterator[Result]:
    """The standard request over NIXL, on one machine and over TCP, between busy hosts against idle ones."""
    for tcp in (False, True):
        load, link = _start(bench, _STANDARD, "kv", device, tcp)
        if link is None:
            return
        busy = link.under(load._replace(holds_gil=True), "pdfsm, busy hosts")
        idle = link.under(load, "pdfsm, idle hosts")
        bench.interleave(busy, idle)
        name = f"standard request{'' if device == 'cpu' else ' on the GPU'}, busy hosts, {_via(link, tcp)}"
        yield compare(name, busy, idle, NEAR_IDLE, size_bytes=bench.pages * bench.shape.page_bytes)
        bench.close()


def gpu_nixl(bench: Session) -> Iterator[Result]:
    """As nixl and nixl-busy-host, between device tensors."""
    yield from nixl(bench, "cuda:0")
    yield from nixl_busy_host(bench, "cuda:0")


def _via(link: Link, tcp: bool) -> str:
    return f"NIXL {'over TCP' if tcp else 'on one machine'} ({link.path()})"


def _start(
    bench: Session, case: _Case, kind: Kind, device: str, tcp: bool, threads: int = 0
) -> tuple[Load, Link | None]:
    shape = msgspec.structs.replace(bench.shape, page_tokens=case.page_tokens or bench.shape.page_tokens)
    load = Load([bench.pages * bench.shape.page_tokens // shape.page_tokens])
    setup = Setup(kind, shape, 1 + load.pages[0] * 5 // 4, device)
    unit = "token" if case.tp != (1, 1) and not case.head_major else "page"
    label = (
        f"bare NIXL, a descriptor per {unit} and buffer, num_threads={threads}" if kind == "nixl" else "pdfsm"
    )

    def start() -> Link:
        options = {"setup": setup, "nixl": NixlSetup(tcp, case.head_major, threads)}
        senders = bench.group("nixl", case.tp[0], decode=False, is_sender=True, **options)
        receivers = bench.group("nixl", case.tp[1], decode=False, is_sender=False, **options)
        workers.gather(senders + receivers)
        return Link(label, setup, senders, [receivers])

    return load, bench.attempt(f"{label} over NIXL", start) if bench.is_one_host("NIXL") else None
