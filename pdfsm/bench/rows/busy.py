"""Transfers beside hosts that hold the GIL for 2 ms between polls, as a scheduler's Python does."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from pdfsm.bench.link import Load, felt
from pdfsm.bench.results import Contender, Result, Sample, Target, compare
from pdfsm.bench.session import Session
from pdfsm.bench.work import BUSY_STEP_S

NEAR_IDLE = Target("cost", 1.5, slack=4 * BUSY_STEP_S)
_STEP_TARGET_CORES = 16


def busy_host(bench: Session) -> Iterator[Result]:
    """The standard request and the burst on every path, between busy hosts against idle ones."""
    if bench.is_one_host("busy-host's local transport"):
        yield from against_idle(bench, "local", transport="local")
    for path in ("direct", "staged"):
        yield from against_idle(bench, "tcp", transport="tcp", transport_options={"path": path})
    if bench.has_mooncake:
        for path in ("staged", "direct"):
            yield from against_idle(bench, bench.mooncake, transport="mooncake", path=path)


def busy_step(bench: Session, device: str = "cpu") -> Iterator[Result]:
    """A busy host's step, with its poll, while requests move flat out and while none do."""
    load = Load([-(-bench.pages // 4)] * 8, holds_gil=True)
    link = bench.pdfsm(load, device=device)

    def rest() -> Sample:
        for rank in link.senders + link.receivers:
            rank.submit("rest_holding_gil", steps=bench.sized(150, 3))
        return felt(*link.runs())

    ours, resting = link.under(load), Contender("pdfsm with nothing to move", rest)
    bench.interleave(ours, resting)
    via = bench.via if device == "cpu" else f"GPU, {bench.via}"
    target = Target("cost", 1.5) if len(os.sched_getaffinity(0)) >= _STEP_TARGET_CORES else None
    if target is None:
        bench.note(
            f"busy-step has a target from {_STEP_TARGET_CORES} cores: with fewer, hosts wait for a core"
        )
    for side in ("prefill", "decode"):
        name = f"busy {side} host's step, p99, {via} ({link.path()})"
        yield compare(name, ours, resting, target, key=f"{side}_step_p99_s")


def against_idle(bench: Session, via: str, **options: Any) -> Iterator[Result]:
    """One link takes both loads, with idle hosts and with busy ones. Then its processes end."""
    loads = {"standard request": Load([bench.pages]), "burst": bench.burst}
    link = bench.pdfsm(max(loads.values(), key=lambda load: sum(load.pages)), **options)
    pairs = [
        (
            link.under(load._replace(holds_gil=True), "pdfsm, busy hosts"),
            link.under(load, "pdfsm, idle hosts"),
        )
        for load in loads.values()
    ]
    bench.interleave(*(each for pair in pairs for each in pair))
    for (work, load), pair in zip(loads.items(), pairs, strict=True):
        name, size_bytes = (
            f"{work}, busy hosts, {via} ({link.path()})",
            sum(load.pages) * bench.shape.page_bytes,
        )
        yield compare(name, *pair, NEAR_IDLE, size_bytes=size_bytes)
    bench.close()
