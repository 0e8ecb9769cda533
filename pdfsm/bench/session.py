"""What a row is given: the settings, processes for its contenders, and interleaved rounds."""

from __future__ import annotations

import contextlib
import os
import secrets
import statistics
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import attrs
import msgspec

from pdfsm.bench import display, workers
from pdfsm.bench.link import Dealer, Link, Load
from pdfsm.bench.results import Contender
from pdfsm.bench.work import Address, BenchError, Kind, Place, Setup, Shape, TransportName
from pdfsm.bench.workers import Worker

_T = TypeVar("_T")
_WARM_UP_ROUNDS = 2
TINY = Shape(buffers=2, heads=2, head_dim=8, page_tokens=4)
"""For the rows in which no byte moves."""
EMBEDDING = Shape(buffers=1, heads=1, head_dim=4096, page_tokens=16)


@attrs.frozen(kw_only=True)
class Settings:
    shape: Shape
    tokens: int
    prefill_tp: int
    decode_tp: int
    transport: TransportName
    path: Literal["staged", "direct"]
    rounds: int | None
    quick: bool
    decode_half: Address | None

    @property
    def pages(self) -> int:
        """Of the standard request."""
        return -(-self.tokens // self.shape.page_tokens)


class Session:
    """Lasts for one row, and then ends its processes."""

    def __init__(
        self, title: str, settings: Settings, place: Place, has_mooncake: bool, notes: list[str]
    ) -> None:
        self.title, self.settings, self.place, self.has_mooncake = title, settings, place, has_mooncake
        self.shape, self.pages, self._notes = settings.shape, settings.pages, notes
        self.via = self.mooncake if settings.transport == "mooncake" else settings.transport
        self._workers: list[Worker] = []

    @property
    def mooncake(self) -> str:
        return "Mooncake RDMA" if self.place.rdma_device else "Mooncake TCP"

    @property
    def burst(self) -> Load:
        """Requests of one page, sent at once."""
        return Load([1] * self.sized(64, 4))

    def sized(self, full: _T, quick: _T) -> _T:
        return quick if self.settings.quick else full

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def is_one_host(self, work: str) -> bool:
        """If not, the report says that `work` was left out."""
        if self.settings.decode_half is not None:
            self.note(f"{work} was left out: it needs both sides on one host")
        return self.settings.decode_half is None

    def interleave(self, *contenders: Contender | None, rounds: int = 9) -> None:
        """Each round starts with another contender, so that none always follows the same one."""
        present = [each for each in contenders if each is not None]
        rounds = self.settings.rounds or self.sized(rounds, 1)
        for number in range(-self.sized(_WARM_UP_ROUNDS, 1), rounds):
            stage = "warming up" if number < 0 else f"round {number + 1} of {rounds}"
            display.progress(f"{self.title}: {stage}", is_detail=True)
            first = number % len(present)
            for contender in present[first:] + present[:first]:
                sample = contender.measure()
                if number >= 0:
                    contender.record(sample)

    def pdfsm(self, load: Load, tp: tuple[int, int] | None = None, **options: Any) -> Link:
        settings = self.settings
        options = {"kind": "kv", "transport": settings.transport, "path": settings.path, **options}
        return self.link("pdfsm", load, tp=tp or (settings.prefill_tp, settings.decode_tp), **options)

    def mooncake_link(self, label: str, load: Load, kind: Kind = "blocking", **options: Any) -> Link | None:
        return self.link(label, load, kind=kind, **options) if self.has_mooncake else None

    def contiguous(self, load: Load, kind: Kind = "blocking", **options: Any) -> Contender | None:
        """The same bytes as one Mooncake descriptor for each request."""
        label = "one blocking contiguous write" if kind == "blocking" else "the same, submitted and slept on"
        options["shape"] = options.get("shape", self.shape).folded()
        return under(self.mooncake_link(label, load, kind, **options), load)

    def sockets(self, load: Load, **options: Any) -> list[Contender]:
        """The same bytes as one buffer, over several numbers of plain sockets. None beside other carriers."""
        if self.settings.transport == "local" or self.place.rdma_device:
            return []
        options["shape"] = options.get("shape", self.shape).folded()
        counts = self.sized([1, 2, 4, 8] if len(os.sched_getaffinity(0)) > 4 else [1, 2, 4], [2])
        return [
            self.link(
                f"{count} plain socket{'s' * (count > 1)}", load, kind="sockets", sockets=count, **options
            ).under(load)
            for count in counts
        ]

    def descriptors(self, load: Load, **options: Any) -> Link | None:
        return self.mooncake_link("one Mooncake descriptor per page and buffer (stated)", load, **options)

    def tokenspeed(self, load: Load, **options: Any) -> Link | None:
        return (
            self.peer("TokenSpeed 0.1.1", load, kind="tokenspeed", **options) if self.has_mooncake else None
        )

    def peer(self, label: str, load: Load, **options: Any) -> Link | None:
        return self.attempt(label, lambda: self.link(label, load, **options)) if self.place.peers else None

    def attempt(self, label: str, start: Callable[[], _T]) -> _T | None:
        """What cannot start is left out, and the report says why."""
        earlier = len(self._workers)
        try:
            return start()
        except BenchError as error:
            self.note(f"{label} could not be run: {error}")
            self.close(keep=earlier)
            return None

    def copy(self, label: str, load: Load, device: str = "cpu", by_index: bool = False) -> Contender:
        setup = Setup("kv", self.shape if by_index else self.shape.folded(), _pool_pages(load), device)
        worker, dealer = self.alone("copying", setup=setup), Dealer(setup)
        return timed(label, lambda: worker.call("time_copy", job=dealer.jobs(load)[0], by_index=by_index))

    def link(
        self,
        label: str,
        load: Load,
        *,
        tp: tuple[int, int] = (1, 1),
        peers: int = 1,
        actor: str = "host",
        **options: Any,
    ) -> Link:
        """Its pools hold `load` and a quarter more."""
        setup = msgspec.convert({"shape": self.shape, "pool_pages": _pool_pages(load), **options}, Setup)
        senders = self.group(actor, tp[0], setup=setup, is_sender=True)
        receivers = [
            self.group(actor, tp[1], decode=True, setup=setup, is_sender=False) for _ in range(peers)
        ]
        workers.gather(senders + [rank for peer in receivers for rank in peer])
        return Link(label, setup, senders, receivers)

    def group(self, actor: str, ranks: int, decode: bool = False, **arguments: object) -> list[Worker]:
        """Starts the ranks. Gather them before the first call."""
        arguments |= {"group": secrets.token_hex(8), "ranks": ranks}
        return [self._start(decode).submit(actor, rank=rank, **arguments) for rank in range(ranks)]

    def alone(self, actor: str, decode: bool = False, **arguments: object) -> Worker:
        worker = self._start(decode)
        worker.call(actor, **arguments)
        return worker

    def close(self, keep: int = 0) -> None:
        while len(self._workers) > keep:
            with contextlib.suppress(OSError):
                self._workers.pop().close()

    def _start(self, decode: bool) -> Worker:
        if decode and self.settings.decode_half is not None:
            self._workers.append(workers.start_there(self.settings.decode_half, str(self.place.secret)))
        else:
            self._workers.append(workers.start_here(self.place))
        return self._workers[-1]


def under(link: Link | None, load: Load) -> Contender | None:
    return link.under(load) if link else None


def fastest(contenders: list[Contender]) -> Contender | None:
    """Once they have run."""
    return min(contenders, key=lambda each: statistics.median(each.samples["time_s"]), default=None)


def timed(label: str, measure_s: Callable[[], float]) -> Contender:
    return Contender(label, lambda: {"time_s": measure_s()})


def _pool_pages(load: Load) -> int:
    return 1 + sum(load.pages) * 5 // 4
