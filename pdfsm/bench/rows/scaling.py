"""Ten times the work should cost no more for each unit of it. Flat means within 1.5x."""

from __future__ import annotations

from collections.abc import Iterator

from pdfsm.bench.link import Link, Load
from pdfsm.bench.results import Contender, Result, Sample, Target, compare
from pdfsm.bench.session import TINY, Session

_FLAT = Target("cost", 1.5)
_REQUESTS_A_PEER = 32


def scale_tokens(bench: Session) -> Iterator[Result]:
    """One request of a quarter of the standard one, and one of ten times that."""
    least = -(-bench.pages // 4)
    loads = {pages * bench.shape.page_tokens: Load([pages]) for pages in (least, 10 * least)}
    yield from _flat(bench, "token", {count: (bench.pdfsm(load), load) for count, load in loads.items()})


def scale_requests(bench: Session) -> Iterator[Result]:
    """200 and 2,000 tiny requests, all in flight at once."""
    loads = {count: Load([1] * count, window=count) for count in bench.sized((200, 2000), (2, 20))}
    links = {count: (bench.pdfsm(load, (1, 1), shape=TINY), load) for count, load in loads.items()}
    yield from _flat(bench, "request", links)


def scale_peers(bench: Session) -> Iterator[Result]:
    """One prefill rank that serves 2 and 20 decode processes, with 32 tiny requests each."""
    links = {}
    for peers in bench.sized((2, 20), (1, 3)):
        requests = peers * bench.sized(_REQUESTS_A_PEER, 2)
        load = Load([1] * requests, window=requests)
        links[peers] = bench.pdfsm(load, (1, 1), shape=TINY, peers=peers), load
    yield from _flat(bench, "peer", links)


def _flat(bench: Session, unit: str, links: dict[int, tuple[Link, Load]]) -> Iterator[Result]:
    def per_unit(count: int) -> Contender:
        def measure() -> Sample:
            link, load = links[count]
            return {key: value / count for key, value in link.move(load).items()}

        return Contender(f"pdfsm at {count:,}", measure)

    few, many = map(per_unit, links)
    bench.interleave(few, many, rounds=5)
    span = " to ".join(f"{count:,}" for count in links)
    yield compare(f"time per {unit}, from {span}", many, few, _FLAT)
    yield compare(f"memory per {unit} beyond the pool, from {span}", many, few, _FLAT, key="grown_bytes")
