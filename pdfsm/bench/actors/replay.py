"""A host that serves a trace's requests as they arrive."""

from __future__ import annotations

import functools
import heapq
import time
from collections import deque

import numpy as np

from pdfsm.bench.actors.host import Host
from pdfsm.bench.actors.prefix_cache import Lease, PrefixCache
from pdfsm.bench.trace_file import BLOCK_TOKENS
from pdfsm.bench.work import Arrival, Job, Run

_SCATTER = np.uint64(0x9E3779B97F4A7C15)


class Replay(Host):
    @functools.cached_property
    def _cache(self) -> PrefixCache:
        return PrefixCache(self._setup.pool_pages, self._setup.shape.page_tokens)

    def serve(self, arrivals: list[Arrival], first_room: int, start_s: float, token_s: float) -> Run:
        """A receiver checks each request whole, prefix included, then holds it `token_s` per output token."""
        run, waiting, cpu_s = Run(), deque(enumerate(arrivals, first_room)), time.process_time()
        live: dict[int, tuple[Job, Lease | None]] = {}
        decoding: list[tuple[float, int, Lease]] = []
        while waiting or live:
            now_s, is_full = time.monotonic(), False
            while decoding and decoding[0][0] <= now_s:
                self._cache.release(heapq.heappop(decoding)[2])
            while waiting and start_s + waiting[0][1].time_s <= now_s and not is_full:
                room, arrival = waiting[0]
                lease = None if self._is_sender else self._cache.lease(arrival)
                if not (is_full := lease is None and not self._is_sender):
                    live[room] = self._admit(*waiting.popleft(), lease, run), lease
                    run.began_s[room] = start_s + arrival.time_s
            next_s = start_s + waiting[0][1].time_s if waiting and not is_full else now_s + 1
            freed_s = decoding[0][0] if decoding and is_full else now_s + 1
            self._end.wait(max(0, min(next_s, freed_s) - time.monotonic()))
            if not live:
                self._news_s = time.monotonic()
            for job, lease in [live.pop(room) for room, has_ended in self._poll(run) if has_ended]:
                if lease is not None:
                    cpu_s += self._checking_cpu_s(job)
                    heapq.heappush(decoding, (now_s + lease.arrival.output_tokens * token_s, job.room, lease))
        for _, _, lease in decoding:
            self._cache.release(lease)
        run.cpu_s = time.process_time() - cpu_s
        return run

    def _admit(self, room: int, arrival: Arrival, lease: Lease | None, run: Run) -> Job:
        pages, hit_tokens = (lease.pages, lease.hits * BLOCK_TOKENS) if lease else ([], 0)
        job = Job(room, self._source(arrival), pages, arrival.tokens, hit_tokens)
        self._end.register(job, self._sender)
        self._end.hand_over(job)
        if lease is not None:
            shape = self._setup.shape
            run.moved_bytes += (arrival.tokens - hit_tokens) * shape.page_bytes // shape.page_tokens
            run.moved_runs += 1 + int((np.diff(pages[hit_tokens // shape.page_tokens :]) != 1).sum())
        return job

    def _source(self, arrival: Arrival) -> list[int]:
        """A block lies where its id scatters it, so requests that share a prefix share its values."""
        page_tokens = self._setup.shape.page_tokens
        block_pages = BLOCK_TOKENS // page_tokens
        places = np.uint64((self._setup.pool_pages - 1) // block_pages)
        slots = ((np.array(arrival.blocks, np.uint64) * _SCATTER >> np.uint64(32)) % places).astype(np.int64)
        pages = (1 + slots[:, None] * block_pages + np.arange(block_pages)).ravel()
        return list(pages[: -(-arrival.tokens // page_tokens)].tolist())

    def _checking_cpu_s(self, job: Job) -> float:
        cpu_s = time.thread_time()
        self._pool.check(job)
        return time.thread_time() - cpu_s
