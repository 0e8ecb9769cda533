"""One rank of a scheduler. The same loops drive pdfsm, the baselines and the peers."""

from __future__ import annotations

import math
import random
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from pdfsm.bench.actors import timing
from pdfsm.bench.actors.ends import EmbeddingEnd, End, KVEnd
from pdfsm.bench.actors.floor import FloorEnd
from pdfsm.bench.actors.pool import Pool
from pdfsm.bench.actors.pusher import PushReceiver, PushSender
from pdfsm.bench.actors.tokenspeed import TokenSpeedEnd
from pdfsm.bench.work import BUSY_STEP_S, Address, BenchError, Job, Place, Run, Setup

PATIENCE_S = 120.0
_LEAD_STEPS = 5
# About 5 to 10 ms. It varies, or the times would depend on how the end lines up with someone's polling.
_PASS_CYCLES = 10_000_000, 20_000_000


class Host:
    def __init__(
        self, place: Place, setup: Setup, is_sender: bool, group: str, rank: int, ranks: int
    ) -> None:
        self._place, self._setup, self._is_sender = place, setup, is_sender
        grouped = ranks > 1 or setup.kind == "tokenspeed"
        self._group = timing.join_group(place, group, rank, ranks) if grouped else None
        self._pool = Pool(setup, is_sender, rank, ranks)
        timing.forget_peak()
        self._bare_bytes = timing.peak_resident_bytes()
        self._end = self._open()
        self._sender = Address(place.host, self._end.port)
        self._jobs: list[Job] = []
        self._spares: list[Any] = []
        self._news_s = time.monotonic()

    def address(self) -> Address:
        return self._sender

    def connect(self, sender: Address) -> None:
        self._sender = sender

    def take(self, jobs: list[Job], bootstrap: bool) -> None:
        """With `bootstrap`, all that comes before `send` happens now, outside the timed part."""
        self._jobs, self._bootstrapped = jobs, bootstrap
        if bootstrap:
            for job in jobs:
                self._end.register(job, self._sender)
                if not self._is_sender:
                    self._end.hand_over(job)
            self._await(len(jobs))

    def run(self, window: int = sys.maxsize, gap_s: float = 0, layer_s: float = 0, busy: bool = False) -> Run:
        """Moves the jobs, at most `window` at once. A `busy` host works between polls instead of waiting."""
        run, waiting, cpu_s = Run(), deque(self._jobs), time.process_time()
        self._news_s = time.monotonic()
        while len(run.ended_s) < len(self._jobs):
            while waiting and len(run.began_s) - len(run.ended_s) < window:
                job = waiting.popleft()
                run.began_s[job.room] = (
                    self._compute([job], layer_s, time.sleep) if layer_s else self._begin(job)
                )
                if gap_s and waiting:
                    time.sleep(gap_s)
            if busy:
                run.steps_s.append(timing.time_s(timing.host_step))
                run.polls_s.append(timing.time_s(self._poll, run))
            else:
                self._end.wait(1.0)
                self._poll(run)
        run.cpu_s = time.process_time() - cpu_s
        run.grown_bytes = timing.peak_resident_bytes() - self._bare_bytes
        return run

    def run_ahead(self) -> Run:
        """Hands the one job over during a forward pass on the GPU. It begins when that pass ends."""
        assert isinstance(self._end, KVEnd | FloorEnd)
        (job,), run = self._jobs, Run()
        start, ready = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        start.synchronize()
        start_s = time.monotonic()
        torch.cuda._sleep(random.SystemRandom().randint(*_PASS_CYCLES))  # type: ignore[no-untyped-call]
        ready.record()
        self._end.hand_over(job, ready)
        while not run.ended_s:
            self._end.wait(1.0)
            self._poll(run)
        run.began_s[job.room] = start_s + start.elapsed_time(ready) / 1000
        return run

    def run_holding_gil(self, layer_s: float = 0) -> Run:
        """Moves the jobs all at once. The host holds the GIL between polls, and never waits."""
        run, cpu_s = Run(), time.process_time()
        # The sender's lead has the receiver busy before the clock starts.
        self.rest_holding_gil(_LEAD_STEPS if self._is_sender else 0)
        if layer_s:
            done_s = self._compute(self._jobs, layer_s, lambda time_s: self._step_for(run, time_s))
            run.began_s = {job.room: done_s for job in self._jobs}
        else:
            run.began_s = {job.room: self._begin(job) for job in self._jobs}
        # Each side starts anywhere in its step, or the times would depend on how the two line up.
        self._step(run, random.SystemRandom().uniform(0, BUSY_STEP_S))
        while len(run.ended_s) < len(self._jobs):
            self._step(run, BUSY_STEP_S)
        run.cpu_s = time.process_time() - cpu_s
        return run

    def rest_holding_gil(self, steps: int) -> Run:
        run = Run()
        self._news_s = time.monotonic()
        for _ in range(steps):
            self._step(run, BUSY_STEP_S)
        return run

    def paths(self) -> list[str]:
        assert isinstance(self._end, KVEnd)
        return [choice.path for choice in self._end.endpoint.transports().values()]

    def check(self) -> None:
        for job in self._jobs:
            self._end.collect(job)
        self._pool.check_and_clear(self._jobs)

    def rest(self, steps: int) -> Run:
        """A busy host with nothing to move."""
        run = Run()
        for _ in range(steps):
            run.steps_s.append(timing.time_s(timing.host_step))
            run.polls_s.append(timing.time_s(self._end.poll))
        return run

    def idle_share(self, duration_s: float) -> float:
        """How much of a core the process uses while the host sleeps."""
        cpu_s = time.process_time()
        elapsed_s = timing.time_s(time.sleep, duration_s)
        return (time.process_time() - cpu_s) / elapsed_s

    def time_polls(self, calls: int, work_s: float) -> float:
        elapsed_s = timing.poll_time_s(self._end.bare_poll, calls, work_s)
        if self._end.poll():
            raise BenchError("the requests were not idle")
        return elapsed_s

    def time_registers(self, jobs: list[Job], senders: list[Address]) -> float:
        """The median call. Each request must then reach its sender, so no call was a cheap refusal."""
        pairs = zip(jobs, senders, strict=True)
        elapsed_s = statistics.median([timing.time_s(self._end.register, *pair) for pair in pairs])
        self._await(len(jobs))
        if isinstance(self._end, KVEnd):
            endpoint = self._end.endpoint
            for job in jobs:
                endpoint.abort(str(job.room))
            while endpoint.stats().in_flight:
                endpoint.wait(1.0)
                endpoint.poll()
        return elapsed_s

    def new_senders(self, count: int) -> list[Address]:
        """They replace those of the last call."""
        closing, self._spares = self._spares, [self._open() for _ in range(count)]
        for end in closing:
            end.endpoint.close()
        return [Address(self._place.host, end.port) for end in self._spares]

    def _open(self) -> End:
        place, setup = self._place, self._setup
        if place.peers is not None and setup.kind == "nixl":
            sys.path.append(place.peers)
        whole = {"kv": KVEnd, "embedding": EmbeddingEnd, "floor": FloorEnd, "tokenspeed": TokenSpeedEnd}.get(
            setup.kind
        )
        if whole is None:
            return (PushSender if self._is_sender else PushReceiver)(place, setup, self._pool)
        end: End = whole(place, setup, self._pool, self._is_sender, self._group)
        return end

    def _begin(self, job: Job) -> float:
        began_s = time.monotonic()
        if not self._bootstrapped:
            self._end.register(job, self._sender)
        if self._is_sender or not self._bootstrapped:
            self._end.hand_over(job)
        return began_s

    def _compute(self, jobs: list[Job], layer_s: float, spend: Callable[[float], None]) -> float:
        """One forward pass, in which the host `spend`s each layer's time. Returns when the last was done."""
        assert isinstance(self._end, KVEnd)
        sender = self._end.endpoint
        ready = sender.begin_forward()
        for job in jobs:
            sender.send(str(job.room), job.source, job.tokens, ready=ready)
        for _ in range(self._setup.shape.buffers // 2):
            spend(layer_s)
            done_s = time.monotonic()
            sender.step_counter.record_cache()
        return done_s

    def _step_for(self, run: Run, time_s: float) -> None:
        for _ in range(math.ceil(time_s / BUSY_STEP_S)):
            self._step(run, BUSY_STEP_S)

    def _step(self, run: Run, hold_s: float) -> None:
        """The step's time includes its poll, where an endpoint may do work of its own."""
        start_s = time.perf_counter()
        timing.hold_gil(hold_s)
        run.polls_s.append(timing.time_s(self._poll, run))
        run.steps_s.append(time.perf_counter() - start_s)

    def _poll(self, run: Run) -> list[tuple[int, bool]]:
        events, now_s = self._end.poll(), time.monotonic()
        if events:
            self._news_s = now_s
            run.ended_s.update((room, now_s) for room, has_ended in events if has_ended)
        elif now_s - self._news_s > PATIENCE_S:
            raise BenchError(f"no request has moved for {PATIENCE_S:g} s")
        return events

    def _await(self, events: int) -> None:
        self._news_s = time.monotonic()
        while events > 0:
            self._end.wait(1.0)
            events -= len(self._poll(Run()))
