"""The calls that a scheduler makes on every step or for every request."""

from __future__ import annotations

from collections.abc import Iterator

from pdfsm.bench.link import Link, Load
from pdfsm.bench.results import Contender, Result, Target, compare
from pdfsm.bench.session import TINY, Session, timed
from pdfsm.bench.workers import Worker, gather

_OTHER_WORK_S = 0.001
_REGISTERS = 8
_PLANNED_TOKENS = 32768


def poll(bench: Session) -> Iterator[Result]:
    """An idle poll on decode, with 1, 1,024 and 10,000 requests in flight."""
    counts, calls = bench.sized((1, 1024, 10_000), (1, 8, 32)), bench.sized(20, 2)
    ours, theirs = [], []
    for count in counts:
        load = Load([1] * count)
        ours.append(_idle(bench.pdfsm(load, (1, 1), shape=TINY), load, 1000 * calls))
        if peer := bench.tokenspeed(load, shape=TINY):
            peer.label += ", poll_and_all_reduce"
            theirs.append(_idle(peer, load, calls))
        else:
            theirs.append(_polling(bench, "poll each and all-reduce (stated)", count, calls))
    bench.interleave(*ours, *theirs, rounds=21)
    for count, mine, other, target in zip(
        counts, ours, theirs, (None, Target("speed", 50), None), strict=True
    ):
        yield compare(f"idle poll, {count:,} in flight", mine, other, target)
    ours[0].label = "pdfsm with 1 in flight"
    yield compare(f"idle poll, {counts[2]:,} in flight against 1", ours[2], ours[0], Target("cost", 1.5))


def poll_ranks(bench: Session) -> Iterator[Result]:
    """An idle poll on two decode ranks, with 1 ms of other work between polls."""
    load, calls = Load([1] * 64), bench.sized(100, 3)
    ours = _idle(bench.pdfsm(load, (1, 2), shape=TINY), load, calls, _OTHER_WORK_S)
    gloo = _polling(bench, "a blocking gloo all-reduce", 64, calls, ranks=2)
    link = bench.tokenspeed(load, shape=TINY, tp=(1, 2))
    peer = _idle(link, load, calls, _OTHER_WORK_S) if link else None
    bench.interleave(ours, gloo, peer)
    yield compare("idle poll, 2 ranks, 64 in flight", ours, gloo, Target("speed", 5), peer=peer)


def register(bench: Session) -> Iterator[Result]:
    """The time that `register` holds the decode host, for a known sender and for a new one."""
    load = Load([1] * bench.sized(_REGISTERS, 2))

    def registering(link: Link, new: bool = False) -> Contender:
        def measure_s() -> float:
            jobs, known = link.dealer.jobs(load), [link.address] * len(load.pages)
            senders = link.senders[0].call("new_senders", count=len(jobs)) if new else known
            return float(link.receivers[0].call("time_registers", jobs=jobs, senders=senders))

        return timed(link.label, measure_s)

    known, new = (registering(bench.pdfsm(load, (1, 1), shape=TINY), new) for new in (False, True))
    worker = bench.alone("triggers", decode=True)
    six = timed("six bare transitions triggers", lambda: worker.call("time_six", calls=len(load.pages)))
    link = bench.tokenspeed(load, shape=TINY)
    peer = registering(link) if link else None
    bench.interleave(known, new, six, peer, rounds=15)
    yield compare("register, known peer", known, six, Target("cost", 1), peer=peer)
    yield compare("register, new peer", new, six, Target("cost", 1))


def request_cpu(bench: Session) -> Iterator[Result]:
    """The costlier side's CPU time from `send` to done, for each of 64 requests of a few bytes."""
    if not bench.is_one_host("request-cpu"):
        return
    load, worker = Load([1] * bench.sized(64, 2)), bench.alone("triggers")
    ours = bench.pdfsm(load, (1, 1), shape=TINY, transport="local").under(load)
    trigger = Contender(
        "one bare transitions trigger", lambda: {"cpu_per_request_s": worker.call("time_six", calls=64) / 6}
    )
    bench.interleave(ours, trigger, rounds=31)
    yield compare("CPU time per request", ours, trigger, Target("cost", 10), key="cpu_per_request_s")


def plan(bench: Session) -> Iterator[Result]:
    """From the page tables of 32k scattered tokens to a descriptor for every page and buffer."""
    tokens = bench.sized(_PLANNED_TOKENS, 256)
    worker = bench.alone("planning", shape=bench.shape, pages=-(-tokens // bench.shape.page_tokens))
    ours = timed("pdfsm", lambda: worker.call("time_plan", calls=5, broadcast=False))
    numpy = timed("a numpy broadcast", lambda: worker.call("time_plan", calls=5, broadcast=True))
    bench.interleave(ours, numpy, rounds=21)
    yield compare(f"planning {tokens:,} scattered tokens", ours, numpy, Target("cost", 4))


def _idle(link: Link, load: Load, calls: int, work_s: float = 0) -> Contender:
    """Every request has its destination, and waits for prefill."""
    link.hand_out(link.dealer.jobs(load))
    return _polls(link.label, link.receivers, calls, work_s)


def _polling(bench: Session, label: str, in_flight: int, calls: int, ranks: int = 1) -> Contender:
    group = bench.group("polling", ranks, decode=True, in_flight=in_flight, ask=ranks == 1)
    gather(group)
    return _polls(label, group, calls, 0 if ranks == 1 else _OTHER_WORK_S)


def _polls(label: str, ranks: list[Worker], calls: int, work_s: float) -> Contender:
    def measure_s() -> float:
        times_s = gather([rank.submit("time_polls", calls=calls, work_s=work_s) for rank in ranks])
        return float(sum(times_s) / len(times_s))

    return timed(label, measure_s)
