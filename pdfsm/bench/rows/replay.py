"""A production trace, with its arrival times, lengths and shared prefixes."""

from __future__ import annotations

import time
from collections.abc import Iterator

import msgspec
import numpy as np

from pdfsm.bench import display
from pdfsm.bench.link import GIB, Link, Load
from pdfsm.bench.results import Contender, Result, Sample, compare
from pdfsm.bench.session import Session
from pdfsm.bench.trace_file import BLOCK_TOKENS
from pdfsm.bench.work import Arrival, Run

_DECODE_TOKEN_S = 0.02
_STRETCH_REQUESTS = 1000
_LEAD_S = 0.1
_POOL_TOKENS, _POOL_BYTES = 1 << 22, GIB
_FIRST_ROOM = 1 << 32
_PERCENTS = (50, 90, 99)


def replay(bench: Session, arrivals: list[Arrival], speed: float) -> Iterator[Result]:
    """The contenders take turns, a stretch of the trace at a time. Their pools last throughout."""
    shape = bench.shape
    roomy = min(bench.sized(_POOL_TOKENS, 0), _POOL_BYTES * shape.page_tokens // shape.page_bytes)
    pool_tokens = max(roomy, 2 * max(each.tokens for each in arrivals) + BLOCK_TOKENS)
    options = {"actor": "replay", "pool_pages": 1 + pool_tokens // shape.page_tokens}
    warm_up = Load([1])
    started = (
        bench.pdfsm(warm_up, (1, 1), **options),
        bench.descriptors(warm_up, **options),
        bench.tokenspeed(warm_up, **options),
    )
    runs: dict[Link, list[tuple[Run, Run]]] = {link: [] for link in started if link}
    for link in runs:
        link.move(warm_up)
    for first in range(0, len(arrivals), _STRETCH_REQUESTS):
        for link, done in runs.items():
            display.progress(f"{bench.title}: request {first + 1:,} of {len(arrivals):,}, {link.label}")
            done.append(_stretch(link, arrivals[first : first + _STRETCH_REQUESTS], first, speed))
    ours, stated, peer = (_contender(link.label, runs[link]) if link else None for link in started)
    assert ours is not None
    received = [run for _, run in runs[started[0]]]
    moved_bytes, moved_runs = (
        sum(run.moved_bytes for run in received),
        sum(run.moved_runs for run in received),
    )
    moved_tokens = moved_bytes * shape.page_tokens // shape.page_bytes
    cached = 1 - moved_tokens / sum(each.tokens for each in arrivals)
    bench.note(
        f"pdfsm found {cached:.0%} of the tokens cached, and "
        f"moved the rest into runs of {moved_tokens / moved_runs:,.0f} tokens on average"
    )
    name = f"trace of {len(arrivals):,} requests at {speed:g}x, {bench.via}"
    yield compare(name, ours, stated, peer=peer, size_bytes=moved_bytes, requests=len(arrivals))
    for percent in _PERCENTS:
        yield compare(f"trace, arrival to done, p{percent}", ours, stated, key=f"p{percent}_s", peer=peer)
    yield compare("trace, CPU time per GiB", ours, stated, key="cpu_per_gib_s", peer=peer)


def _stretch(link: Link, arrivals: list[Arrival], first: int, speed: float) -> tuple[Run, Run]:
    scaled = [
        msgspec.structs.replace(each, time_s=(each.time_s - arrivals[0].time_s) / speed) for each in arrivals
    ]
    start_s = time.monotonic() + _LEAD_S
    for rank in link.senders + link.receivers:
        rank.submit(
            "serve",
            arrivals=scaled,
            first_room=_FIRST_ROOM + first,
            start_s=start_s + rank.ahead_s,
            token_s=_DECODE_TOKEN_S / speed,
        )
    (sent,), (received,) = link.runs()
    return sent, received


def _contender(label: str, stretches: list[tuple[Run, Run]]) -> Contender:
    received = [run for _, run in stretches]
    delays_s = [run.ended_s[room] - began_s for run in received for room, began_s in run.began_s.items()]
    cpu_s = sum(run.cpu_s for pair in stretches for run in pair)
    sample: Sample = {
        "time_s": sum(max(run.ended_s.values()) - min(run.began_s.values()) for run in received),
        "cpu_per_gib_s": cpu_s * GIB / sum(run.moved_bytes for run in received),
        **{f"p{percent}_s": float(np.percentile(delays_s, percent)) for percent in _PERCENTS},
    }
    contender = Contender(label)
    contender.record(sample)
    return contender
