"""What a scheduler feels of the transfers beside it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from pdfsm.bench.link import GIB, SUMMARIES, Link, Load, felt
from pdfsm.bench.results import Contender, Result, Sample, Target, compare
from pdfsm.bench.session import TINY, Session, under
from pdfsm.bench.workers import gather

_HEAD_START_S = 0.01


def host_step(bench: Session) -> Iterator[Result]:
    """Both hosts run about 1 ms of Python and then poll, again and again, while requests move flat out."""
    load = Load([-(-bench.pages // 4)] * 8, busy=True)
    link = bench.pdfsm(load)

    def rest() -> Sample:
        for rank in link.senders + link.receivers:
            rank.submit("rest", steps=bench.sized(300, 3))
        return felt(*link.runs())

    ours, limit = link.under(load), Contender("pdfsm with nothing to move", rest)
    stated, peer = under(bench.descriptors(load), load), under(bench.tokenspeed(load), load)
    bench.interleave(ours, stated, limit, peer, rounds=5)
    for call, side, summary in itertools.product(("step", "poll"), ("prefill", "decode"), SUMMARIES):
        if (call, summary) == ("poll", "mean"):
            continue
        name, key = f"{side} host's {call} under load, {summary}", f"{side}_{call}_{summary}_s"
        yield compare(
            name, ours, stated, Target("cost", 1) if call == "step" else None, key=key, limit=limit, peer=peer
        )
    size_bytes = sum(load.pages) * bench.shape.page_bytes
    yield compare(f"transfers beside busy hosts, {bench.via}", ours, stated, peer=peer, size_bytes=size_bytes)


def latency(bench: Session) -> Iterator[Result]:
    """From `send` to the receiver's final event, for one page on an idle link."""
    load = Load([1])
    ours, stated = bench.pdfsm(load).under(load), under(bench.descriptors(load), load)
    limit, peer = bench.contiguous(load), under(bench.tokenspeed(load), load)
    bench.interleave(ours, stated, limit, peer, rounds=101)
    yield compare(f"one page, send to done, {bench.via}", ours, limit, Target("cost", 1.5), peer=peer)
    yield compare(f"one page against a descriptor per buffer, {bench.via}", ours, stated)


def overtake(bench: Session) -> Iterator[Result]:
    """The delay of one page that is sent 10 ms after a request of 1 GiB, and the memory that both take."""
    pages = bench.sized(-(-GIB // bench.shape.page_bytes), bench.pages)
    load, size = Load([pages, 1], gap_s=_HEAD_START_S), f"{pages * bench.shape.page_bytes / GIB:.2g} GiB"
    link = bench.pdfsm(load)
    ours, limit, queued = link.under(load), link.under(Load([1]), "pdfsm, alone"), bench.contiguous(load)
    if queued is not None:
        queued.label = "contiguous writes in order of arrival (stated)"
    bench.interleave(ours, queued, limit, rounds=5)
    yield compare(f"one page behind {size}, {bench.via}", ours, queued, key="last_request_s", limit=limit)
    name = f"peak memory beyond the pool, worst rank, with {size} moving"
    yield compare(name, ours, None, Target("value", 256 << 20), key="grown_bytes")


def idle(bench: Session) -> Iterator[Result]:
    """The CPU that the busier of two linked endpoints uses while 64 requests wait and its host sleeps."""
    load, duration_s = Load([1] * 64), bench.sized(1.0, 0.02)

    def sleeping(link: Link) -> Contender:
        link.move(load)
        link.hand_out(link.dealer.jobs(load))
        ranks = link.senders + link.receivers
        return Contender(
            link.label,
            lambda: {
                "cpu_share": max(gather([rank.submit("idle_share", duration_s=duration_s) for rank in ranks]))
            },
        )

    ours, link = sleeping(bench.pdfsm(load, (1, 1), shape=TINY)), bench.tokenspeed(load, shape=TINY)
    peer = sleeping(link) if link else None
    bench.interleave(ours, peer, rounds=3)
    yield compare(
        "idle endpoint, share of a core", ours, None, Target("value", 0.01), key="cpu_share", peer=peer
    )
