"""A contender's prefill and decode processes, and one round of work between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from pdfsm.bench.results import Contender, Sample
from pdfsm.bench.work import Address, Job, Run, Setup
from pdfsm.bench.workers import Worker, gather

GIB = 1 << 30
SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "p50": np.median,
    "p99": lambda times_s: np.percentile(times_s, 99),
    "mean": np.mean,
}


class Load(NamedTuple):
    """One round's requests, by their pages. Runs of `run_pages` neighbours are shuffled through the pool."""

    pages: Sequence[int]
    run_pages: int = 1
    window: int = 0
    """If set, so many are in flight at once, and the time includes `register` and `receive`."""
    gap_s: float = 0
    layer_s: float = 0
    busy: bool = False
    """The hosts run Python between polls."""
    holds_gil: bool = False
    """The hosts hold the GIL between polls, and leave the cores free. All requests are sent at once."""
    is_ahead: bool = False
    """The one request is handed over during a forward pass, and its time begins with that pass's end."""


class Dealer:
    """Makes each round's jobs, with new rooms and newly shuffled pages."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._rooms, self._rng = setup, itertools.count(1), np.random.default_rng(0)

    def jobs(self, load: Load) -> list[Job]:
        # A pool of one buffer stands for contiguous memory.
        run_pages = sum(load.pages) if self._setup.shape.buffers == 1 else load.run_pages
        sides = [np.split(self._shuffled(run_pages), np.cumsum(load.pages))[:-1] for _ in range(2)]
        return [
            Job(
                next(self._rooms),
                source.tolist(),
                given.tolist(),
                len(source) * self._setup.shape.page_tokens,
            )
            for source, given in zip(*sides, strict=True)
        ]

    def _shuffled(self, run_pages: int) -> np.typing.NDArray[np.int64]:
        runs, spare = divmod(self._setup.pool_pages - 1, run_pages)
        first = 1 + self._rng.integers(spare + 1)
        return (first + self._rng.permutation(runs)[:, None] * run_pages + np.arange(run_pages)).ravel()


class Link:
    """`peers` are groups of decode ranks, which take the jobs in turn."""

    def __init__(self, label: str, setup: Setup, senders: list[Worker], peers: list[list[Worker]]) -> None:
        self.label, self.setup, self.dealer = label, setup, Dealer(setup)
        self.senders, self._peers = senders, peers
        self.receivers = [rank for peer in peers for rank in peer]
        self.address = msgspec.convert(senders[0].call("address"), Address)
        gather([rank.submit("connect", sender=self.address) for rank in self.receivers])

    def under(self, load: Load, label: str = "") -> Contender:
        return Contender(label or self.label, lambda: self.move(load))

    def path(self) -> str:
        """As pdfsm's receivers report it. Ask after the rounds, since a link may fall back to another."""
        paths = gather([rank.submit("paths") for rank in self.receivers])
        return " and ".join(sorted({path for each in paths for path in each}))

    def hand_out(self, jobs: list[Job], bootstrap: bool = True) -> None:
        for number, peer in enumerate(self._peers):
            for rank in peer:
                rank.submit("take", jobs=jobs[number :: len(self._peers)], bootstrap=bootstrap)
        gather(
            self.receivers + [rank.submit("take", jobs=jobs, bootstrap=bootstrap) for rank in self.senders]
        )

    def move(self, load: Load) -> Sample:
        jobs = self.dealer.jobs(load)
        self.hand_out(jobs, bootstrap=not load.window)
        sent, received = self.run(load)
        gather([rank.submit("check") for rank in self.receivers])
        began_s = [
            time_s for run in sent + (received if load.window else []) for time_s in run.began_s.values()
        ]
        last = jobs[-1].room
        time_s = max(max(run.ended_s.values()) for run in received) - min(began_s)
        size_bytes = sum(load.pages) * self.setup.shape.page_bytes
        return {
            "time_s": time_s,
            "last_request_s": max(run.ended_s.get(last, -np.inf) for run in received)
            - min(run.began_s[last] for run in sent),
            "cpu_per_gib_s": sum(run.cpu_s for run in sent + received) * GIB / size_bytes,
            "cpu_per_request_s": max(run.cpu_s for run in sent + received) / len(jobs),
            "grown_bytes": max(run.grown_bytes for run in sent + received),
            **(felt(sent, received) if load.busy or load.holds_gil else {}),
        }

    def run(self, load: Load) -> tuple[list[Run], list[Run]]:
        if load.holds_gil:
            for rank in self.receivers:
                rank.submit("run_holding_gil")
            for rank in self.senders:
                rank.submit("run_holding_gil", layer_s=load.layer_s)
            return self.runs()
        both = {"busy": load.busy, **({"window": load.window} if load.window else {})}
        for rank in self.receivers:
            rank.submit("run", **both)
        for rank in self.senders:
            if load.is_ahead:
                rank.submit("run_ahead")
            else:
                rank.submit("run", gap_s=load.gap_s, layer_s=load.layer_s, **both)
        return self.runs()

    def runs(self) -> tuple[list[Run], list[Run]]:
        """What the senders and the receivers answer, on our clock."""
        ranks = self.senders + self.receivers
        runs = msgspec.convert(gather(ranks), list[Run])
        for rank, run in zip(ranks, runs, strict=True):
            for times_s in (run.began_s, run.ended_s):
                times_s.update({room: time_s - rank.ahead_s for room, time_s in times_s.items()})
        return runs[: len(self.senders)], runs[len(self.senders) :]


def felt(sent: list[Run], received: list[Run]) -> Sample:
    """Summaries of the hosts' steps and polls, for each side."""
    return {
        f"{side}_{call}_{name}_s": float(
            summary([each for run in runs for each in getattr(run, f"{call}s_s")])
        )
        for side, runs in (("prefill", sent), ("decode", received))
        for call in ("step", "poll")
        for name, summary in SUMMARIES.items()
    }
