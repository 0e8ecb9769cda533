"""Runs many requests between two processes, with random aborts, on a small pool that is reused at once.

Every success is checked value by value. The exit status is 1 after a wrong byte, a hang, a failure that
nobody asked for, or growth in memory, threads or descriptors.
"""

import argparse
import dataclasses
import gc
import heapq
import multiprocessing
import multiprocessing.connection
import os
import random
import sys
import time
from collections import Counter, deque

import numpy as np

import pdfsm

LAYERS, PAGES, PAGE_SIZE, HEADS, DIM = 2, 96, 4, 2, 8
MAX_PAGES_PER_REQUEST = 6
IN_FLIGHT = 24
ROOMS = 4096
STAGING_BYTES = 128 << 10
SAMPLES = 10
HANG_S = 60
# The bounded histories fill up first. After them, memory may grow by a fixed slack and this much per request.
WARM_UP_REQUESTS = 2000
SLACK_BYTES = 1 << 20
SLACK_BYTES_PER_REQUEST = 16
ABORTS = (pdfsm.FailureReason.ABORTED, pdfsm.FailureReason.PEER_ABORTED)
POISON = -1


@dataclasses.dataclass
class Request:
    """Both sides derive the same request from its number."""

    number: int
    tokens: int
    prefix: int
    first_chunk: int
    abort_steps: dict
    """By side: after how many turns of its loop it aborts."""
    pages: list = dataclasses.field(default_factory=list)

    @classmethod
    def draw(cls, number, options):
        dice = random.Random(options.seed << 40 | number)
        tokens = dice.randint(1, MAX_PAGES_PER_REQUEST * PAGE_SIZE)
        prefix, first_chunk = (dice.randint(0, tokens) * (dice.random() < 0.25) for _ in range(2))
        aborts = {
            side: dice.randrange(12) for side in ("prefill", "decode") if dice.random() < options.aborts
        }
        return cls(number, tokens, prefix, first_chunk, aborts)


@dataclasses.dataclass
class Sample:
    finished: int
    rss_bytes: int
    threads: int
    descriptors: int

    @classmethod
    def take(cls, finished):
        with open("/proc/self/statm") as statm:
            rss_bytes = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        readings = []
        for _ in range(5):
            time.sleep(0.01)
            readings.append([len(os.listdir(f"/proc/self/{folder}")) for folder in ("task", "fd")])
        return cls(finished, rss_bytes, *map(min, zip(*readings, strict=True)))


class Scheduler:
    """What both sides do: admit while there are pages, abort as drawn, and check each ending."""

    def __init__(self, options):
        import torch  # Only the two sides need it.

        torch.set_num_threads(1)
        self.options, self.counts, self.samples, self.problems = options, Counter(), [], []
        pool = torch.full((2 * LAYERS, PAGES, PAGE_SIZE, HEADS, DIM), POISON, dtype=torch.int32)
        self.cache = pdfsm.KVCache.from_layers(
            list(pool[:LAYERS]), list(pool[LAYERS:]), axes="page token head dim", total_heads=HEADS
        )
        self.pool = pool.numpy()
        self.free = list(range(PAGES))
        self.live, self.aborts, self.chunks = {}, [], deque()
        self.admitted = self.finished = self.turn = 0
        shape = (2 * LAYERS, MAX_PAGES_PER_REQUEST * PAGE_SIZE, HEADS, DIM)
        self._positions = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)

    def config(self):
        options = self.options
        tcp = {"path": options.path, "compression": options.compression}
        return pdfsm.Config(
            port=0,
            transport=options.transport,
            mooncake_path=options.path,
            transport_options=tcp if options.transport == "tcp" else {},
            staging_bytes=STAGING_BYTES,
            verify=options.verify,
        )

    def values(self, request, start):
        """A request's pages: from `start` on, values that differ by request and position, in poison."""
        values = self._positions[:, : len(request.pages) * PAGE_SIZE] + request.number % (1 << 19) * 4096
        values[:, :start] = values[:, request.tokens :] = POISON
        return values.reshape(2 * LAYERS, len(request.pages), PAGE_SIZE, HEADS, DIM)

    def run(self):
        progress = time.monotonic()
        while self.finished < self.options.requests and not (self.problems or self.counts["wrong bytes"]):
            self.turn += 1
            self._admit()
            self.endpoint.wait(0.001 if self.aborts or self.chunks else 1)
            while self.aborts and self.aborts[0][0] <= self.turn:
                self.endpoint.abort(heapq.heappop(self.aborts)[1], "at random")
            while self.chunks:
                self.endpoint.send(*self.chunks[0][:3], first_token=self.chunks.popleft()[3])
            for event in self.endpoint.poll():
                progress = time.monotonic()
                if not isinstance(event, pdfsm.Bootstrapped):
                    self._finish(event)
            if self.turn % 256 == 0 and not multiprocessing.parent_process().is_alive():
                sys.exit(1)
            oldest = next(iter(self.live), None)
            if oldest and time.monotonic() - progress > HANG_S:
                self.problems.append(f"request {oldest} hangs: {self.endpoint.story(oldest)}")

    def _admit(self):
        """Stops short of reusing a live request's room, so a single one that hangs stops the run."""
        limit = min(self.options.requests, int(next(iter(self.live), self.admitted)) + ROOMS // 2)
        while (
            len(self.live) < IN_FLIGHT and len(self.free) >= MAX_PAGES_PER_REQUEST and self.admitted < limit
        ):
            request, name = Request.draw(self.admitted, self.options), str(self.admitted)
            request.pages = [self.free.pop() for _ in range(-(-request.tokens // PAGE_SIZE))]
            self.live[name], self.admitted = request, self.admitted + 1
            self.start(name, request)
            if self.SIDE in request.abort_steps:
                heapq.heappush(self.aborts, (self.turn + request.abort_steps[self.SIDE], name))

    def _finish(self, event):
        request = self.live.pop(event.request_id)
        if not isinstance(event, pdfsm.Failed):
            self.counts["succeeded"] += 1
            self.counts["despite an abort"] += bool(request.abort_steps)
            self.check(event, request)
        elif event.reason in ABORTS and request.abort_steps:
            self.counts["aborted"] += 1
        else:
            self.problems.append(f"nobody aborted {event}")
        self.pool[:, request.pages] = POISON
        self.free += request.pages
        self.finished += 1
        if self.finished * SAMPLES // self.options.requests > len(self.samples):
            self.samples.append(Sample.take(self.finished))
            sample = self.samples[-1]
            print(
                f"{self.SIDE:8}{sample.finished:9,} requests {sample.rss_bytes / 2**20:8.2f} MiB"
                f"{sample.threads:4} threads{sample.descriptors:4} descriptors",
                flush=True,
            )


class Prefill(Scheduler):
    SIDE = "prefill"

    def connect(self, pipe):
        self.endpoint = pdfsm.KVSender(self.cache, self.config())
        pipe.send(self.endpoint.port)

    def start(self, name, request):
        self.pool[:, request.pages] = self.values(request, 0)
        self.endpoint.register(name, request.number % ROOMS)
        whole = name, request.pages, request.tokens, pdfsm.FirstToken(request.number % 2**31)
        if request.first_chunk:
            self.endpoint.send(name, request.pages, request.first_chunk, last=False)
            self.chunks.append(whole)
        else:
            self.endpoint.send(*whole[:3], first_token=whole[3])

    def check(self, event, request):
        self.counts["wrong bytes"] += wrong_bytes(self.pool[:, request.pages], self.values(request, 0))


class Decode(Scheduler):
    SIDE = "decode"

    def connect(self, pipe):
        self.endpoint, self.port = pdfsm.KVReceiver(self.cache, self.config()), pipe.recv()

    def start(self, name, request):
        """The pages were poisoned when their last request ended, so a late write shows here or later."""
        self.counts["wrong bytes"] += wrong_bytes(self.pool[:, request.pages], np.int32(POISON))
        self.endpoint.register(name, pdfsm.BootstrapInfo("127.0.0.1", self.port, request.number % ROOMS))
        self.endpoint.receive(name, request.pages, request.tokens, prefix_tokens=request.prefix)

    def check(self, event, request):
        self.counts["wrong bytes"] += wrong_bytes(
            self.pool[:, request.pages], self.values(request, request.prefix)
        )
        if event.first_token != pdfsm.FirstToken(request.number % 2**31):
            self.problems.append(f"another request's first token: {event}")


def wrong_bytes(found, expected):
    return int(np.count_nonzero(np.ascontiguousarray(found ^ expected).view(np.uint8)))


def growth(samples):
    """What has grown since the warm-up."""
    warm = [sample for sample in samples if sample.finished >= WARM_UP_REQUESTS]
    first, last, problems = warm[0], warm[-1], []
    slack_bytes = SLACK_BYTES + SLACK_BYTES_PER_REQUEST * (last.finished - first.finished)
    if last.rss_bytes > first.rss_bytes + slack_bytes:
        problems.append(f"rss grew from {first.rss_bytes:,} to {last.rss_bytes:,} bytes")
    # A bootstrap request takes a thread and two descriptors for a moment, so one sample proves nothing.
    for name in ("threads", "descriptors"):
        counts = [getattr(sample, name) for sample in warm]
        if min(counts[-2:]) > min(counts[:2]):
            problems.append(f"{name} grew: {counts}")
    return problems


def run_side(kind, options, peer, parent):
    gc.disable()  # As some hosts do. Garbage in cycles then shows as growth.
    scheduler = kind(options)
    scheduler.connect(peer)
    with scheduler.endpoint:
        scheduler.run()
        paths = sorted({choice.path for choice in scheduler.endpoint.transports().values()})
        ran_through = scheduler.finished == options.requests
        problems = scheduler.problems + (growth(scheduler.samples) if ran_through else [])
        parent.send((kind.SIDE, scheduler.counts, paths, problems))
        parent.recv()  # The other side may still need this one.


def soak(options, sides=(Prefill, Decode)):
    """Prints the outcome, and returns the problems."""
    context = multiprocessing.get_context("forkserver")
    processes, pipes, problems, started = [], [], [], time.monotonic()
    for kind, peer in zip(sides, context.Pipe(), strict=True):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=run_side, args=(kind, options, peer, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    try:
        pending = list(pipes)
        while pending and not problems:
            pipe = multiprocessing.connection.wait(pending)[0]
            pending.remove(pipe)
            problems += summarize(*pipe.recv())
    except EOFError:
        problems.append("a side has died")
    finally:
        for process in processes:
            process.kill()
            process.join()
    print(f"{'FAILED' if problems else 'ok'} after {time.monotonic() - started:.1f} s", *problems, sep="\n")
    return problems


def summarize(side, counts, paths, problems):
    print(
        f"{side}: {counts['succeeded']:,} succeeded and were checked ({counts['despite an abort']:,} ahead "
        f"of their abort), {counts['aborted']:,} aborted, {counts['wrong bytes']:,} wrong bytes; "
        f"path: {', '.join(paths)}"
    )
    wrong = [f"{counts['wrong bytes']:,} wrong bytes"] if counts["wrong bytes"] else []
    return [f"{side}: {problem}" for problem in wrong + problems]


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--transport", choices=["auto", "local", "tcp", "mooncake"], default="auto")
    parser.add_argument("--path", choices=["staged", "direct"], default="staged", help="of tcp or Mooncake")
    parser.add_argument("--compression", choices=["auto", "on", "off"], default="auto", help="of tcp")
    parser.add_argument(
        "--aborts", type=float, default=0.15, help="the share of requests that each side aborts"
    )
    parser.add_argument("--verify", action="store_true", help="turn on pdfsm's own checksums too")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if options.requests < 1.5 * WARM_UP_REQUESTS:
        parser.error(
            f"--requests must be at least {1.5 * WARM_UP_REQUESTS:.0f}, so that growth can be judged"
        )
    if not 0 <= options.aborts <= 0.9:
        parser.error("--aborts must be from 0 to 0.9")
    if options.path == "direct" and options.transport == "local":
        parser.error("--path direct needs --transport tcp or mooncake")
    if options.path == "direct" and options.transport == "auto":
        options.transport = "mooncake"
    return options


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["pdfsm.kv.endpoints"])
    sys.exit(1 if soak(parse()) else 0)
