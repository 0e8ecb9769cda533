"""Actors that need no other side: limits, stated baselines, the planner and the GPU kernels."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
import torch.distributed as dist
import transitions

from pdfsm.bench.actors import timing
from pdfsm.bench.actors.pool import Pool
from pdfsm.bench.work import BenchError, Job, Place, Setup, Shape
from pdfsm.kv.cache import KVCache
from pdfsm.layout import pairing, planner
from pdfsm.layout.plan import Indices, Plan, descriptors
from pdfsm.layout.slices import Slice
from pdfsm.transports.base import TransportError
from pdfsm.transports.mooncake import engine as mooncake_engine


class Copying:
    """Between two pools of one process."""

    def __init__(self, place: Place, setup: Setup) -> None:
        self._source, self._destination = Pool(setup, True), Pool(setup, False)

    def time_copy(self, job: Job, by_index: bool) -> float:
        elapsed_s = timing.time_s(self._by_index if by_index else self._contiguous, job)
        self._destination.check_and_clear([job])
        return elapsed_s

    def _contiguous(self, job: Job) -> None:
        source = self._source.words[0, job.source[0] : job.source[-1] + 1]
        destination = self._destination.words[0, job.destination[0] : job.destination[-1] + 1]
        if source.is_cuda:
            destination.copy_(source)
            self._destination.synchronize()
        else:
            np.copyto(destination.numpy(), source.numpy())  # One memmove, which torch does not use.

    def _by_index(self, job: Job) -> None:
        taken, given = torch.tensor([job.source, job.destination], device=self._source.device)
        for source, destination in zip(self._source.words, self._destination.words, strict=True):
            destination[given] = source[taken]
        self._destination.synchronize()


class Polling:
    """Asks every request for its status, and all-reduces the answers over gloo."""

    def __init__(self, place: Place, in_flight: int, ask: bool, group: str, rank: int, ranks: int) -> None:
        self._group, self._ask = timing.join_group(place, group, rank, ranks), ask
        self._statuses, self._answers = dict.fromkeys(range(in_flight), 2), torch.zeros(in_flight).byte()

    def time_polls(self, calls: int, work_s: float) -> float:
        return timing.poll_time_s(self._poll_each if self._ask else self._reduce, calls, work_s)

    def _poll_each(self) -> object:
        self._answers = torch.tensor([self._status(room) for room in self._statuses], dtype=torch.uint8)
        self._reduce()
        return self._answers.tolist()

    def _reduce(self) -> None:
        dist.all_reduce(self._answers, dist.ReduceOp.MIN, self._group)

    def _status(self, room: int) -> int:
        return self._statuses[room]


class Triggers:
    def __init__(self, place: Place) -> None:
        states = [str(number) for number in range(6)]
        self._machine: Any = transitions.Machine(
            states=states, initial=states[0], auto_transitions=False, ordered_transitions=True
        )

    def time_six(self, calls: int) -> float:
        return statistics.median([timing.time_s(self._six) for _ in range(calls)])

    def mooncake_obstacle(self) -> str | None:
        try:
            mooncake_engine.load()
        except TransportError as error:
            return str(error)
        return None

    def _six(self) -> None:
        for _ in range(6):
            self._machine.next_state()


class Planning:
    """From two page tables to the address of every run. No value is touched, so a head has one."""

    def __init__(self, place: Place, shape: Shape, pages: int) -> None:
        self._pools = torch.empty((2, shape.buffers, pages, shape.page_tokens, shape.heads, 1))
        described = [KVCache.from_layers(pool[::2], pool[1::2])._describe(0, 1) for pool in self._pools]
        self._parts = pairing.mappings(*(pairing.Ranked(layout, 0, 1) for layout, _, _ in described))
        self._bases = [bases for _, bases, _ in described]
        self._tokens, self._page_bytes = pages * shape.page_tokens, self._pools[0, 0, 0].nbytes
        self._tables = [np.random.default_rng(seed).permutation(pages) for seed in range(2)]
        (rect,) = self._plan()
        planned = np.stack([rect.addresses(rect.src), rect.addresses(rect.dst)], axis=1)
        if set(map(tuple, planned.tolist())) != set(zip(*self._broadcast(), strict=True)):
            raise BenchError("the plan names wrong bytes")

    def time_plan(self, calls: int, broadcast: bool) -> float:
        work = self._broadcast if broadcast else lambda: descriptors(self._plan())
        return statistics.median([timing.time_s(work) for _ in range(calls)])

    def _plan(self) -> Plan:
        slices = [
            Slice.of(at, 0, len(each.layers), range(self._tokens)) for at, each in enumerate(self._parts)
        ]
        sides = (
            planner.Memory(bases, (table,)) for bases, table in zip(self._bases, self._tables, strict=True)
        )
        return planner.plan(self._parts, slices, *sides)

    def _broadcast(self) -> list[Indices]:
        pairs = zip(self._bases, self._tables, strict=True)
        return [(bases[:, None] + table * self._page_bytes).ravel() for bases, table in pairs]


class Kernels:
    def __init__(self, place: Place) -> None:
        if not torch.cuda.is_available():
            raise BenchError("torch finds no CUDA device")
        self._peers = None if place.peers is None else Path(place.peers)

    def card(self) -> str:
        return torch.cuda.get_device_name()

    def measure(self, rounds: int) -> list[dict[str, Any]]:
        from pdfsm.bench import gpu_kernels

        return [attrs.asdict(each) for each in gpu_kernels.measure_all("cuda", self._peers, rounds)]
