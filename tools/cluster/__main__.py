"""Replays a trace over two prefill and two decode machines, behind firewalls and NAT, while things break.

Every fault hits prefill-0, decode-0 or the link between them. Pairs that it spares must keep their speed.
The exit status is 1 if a byte was wrong, a request hung or failed without cause, or a spared pair slowed.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from pdfsm.bench import trace_file
from tools.cluster import machines
from tools.cluster.machines import BOOTSTRAP_PORT, PORT_RANGE, Machine

TIMEOUTS = {"peer": 2, "transfer": 4, "drain": 1, "bootstrap": 3, "claim": 4}
REQUESTS_PER_S, TOKENS_PER_PAGE, MAX_PAGES, PATIENCE_S, MAX_SLOWDOWN = 40, 256, 96, 40, 0.2
NOT_PERMITTED = 77


class Rank:
    def __init__(self, machine, logs, path):
        self._transport = {"transport": "tcp", "transport_options": {"path": path}} if path else {}
        self.machine, self.endings, self.asked, self._logs = machine, {}, set(), logs
        self.start()

    def start(self):
        settings = {f"{name}_timeout_s": seconds for name, seconds in TIMEOUTS.items()} | {
            "host": "0.0.0.0",
            "advertise_host": self.machine.public_ip,
            "port": BOOTSTRAP_PORT,
            "port_range": PORT_RANGE,
            "secret": "cluster",
            "staging_bytes": 32 << 20,
            **self._transport,
        }
        role, self.is_up = self.machine.name.partition("-")[0], False
        with (self._logs / self.machine.name).open("a") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
            self._process, self._pid = self.machine.start(
                "tools.cluster.rank", role, json.dumps(settings), **pipes
            )
        threading.Thread(target=self._listen, args=(self._process.stdout,), daemon=True).start()

    def ask(self, **order):
        if self.is_up:
            self.asked.add(order["room"])
            print(json.dumps(order), file=self._process.stdin, flush=True)

    def signal(self, number):
        os.kill(self._pid, number)
        if number == signal.SIGCONT:  # nsenter stops itself when its child stops.
            self._process.send_signal(number)

    def kill(self):
        self.is_up = False
        self.signal(signal.SIGKILL)
        self._process.wait()
        self.asked &= self.endings.keys()

    def _listen(self, lines):
        for ending in map(json.loads, lines):
            self.endings[ending["room"]] = ending
            self.is_up |= ending["room"] is None


class Replay:
    def __init__(self, ranks, lengths):
        self.ranks, self._rooms, self._lengths = ranks, itertools.count(1), lengths
        self._pairs = list(itertools.product(ranks[:2], ranks[2:]))

    def run(self, seconds):
        """Each call replays the same requests, and gives each to all pairs in turn."""
        requests, started_s = [], time.time()
        for number in range(int(seconds * REQUESTS_PER_S)):
            time.sleep(max(0.0, started_s + number / REQUESTS_PER_S - time.time()))
            pair, room = self._pairs[number % 4], next(self._rooms)
            pages = min(MAX_PAGES, 1 + self._lengths[number // 4 % len(self._lengths)] // TOKENS_PER_PAGE)
            requests.append((pair, room, time.time()))
            for rank in pair:
                rank.ask(room=room, pages=pages, prefill=(pair[0].machine.public_ip, BOOTSTRAP_PORT))
        return requests

    def settle(self):
        """Returns how many requests hang."""
        deadline = time.time() + PATIENCE_S
        while (
            left := sum(len(each.asked - each.endings.copy().keys()) for each in self.ranks)
        ) and time.time() < deadline:
            time.sleep(0.05)
        return left


def latency_s(pair, room, asked_s):
    """None for a request that failed."""
    ending = pair[1].endings.get(room)
    return None if ending is None or ending["failure"] else ending["ended_s"] - asked_s


def faults(prefill, decode):
    """Each one's name, how to begin and end it, and the ranks that it hits, or else their link."""
    first, second = prefill.machine, decode.machine
    return {
        "prefill cannot reach decode": (lambda: first.drop_to(second), machines.heal, ()),
        "decode is killed": (decode.kill, decode.start, (decode,)),
        "decode cannot reach prefill": (lambda: second.drop_to(first), machines.heal, ()),
        "5% of packets are lost": (
            lambda: (first.drop_to(second, 5), second.drop_to(first, 5)),
            machines.heal,
            (),
        ),
        "decode gets 20 Mbit/s": (
            lambda: second.slow_down("20mbit"),
            lambda: second.slow_down(None),
            (decode,),
        ),
        "prefill is frozen": (
            lambda: prefill.signal(signal.SIGSTOP),
            lambda: prefill.signal(signal.SIGCONT),
            (prefill,),
        ),
        "decode is frozen": (
            lambda: decode.signal(signal.SIGSTOP),
            lambda: decode.signal(signal.SIGCONT),
            (decode,),
        ),
        "prefill is killed": (prefill.kill, prefill.start, (prefill,)),
    }


def await_start(ranks):
    deadline = time.time() + 4 * PATIENCE_S
    while not all(rank.is_up for rank in ranks):
        if time.time() > deadline:
            sys.exit("a rank did not start: see its log")
        time.sleep(0.05)


def try_fault(replay, name, seconds, checks_speed):
    prefill, decode = replay.ranks[0], replay.ranks[2]
    begin, end, hit = faults(prefill, decode)[name]

    def is_spared(pair):
        return not set(pair) & set(hit) if hit else pair != (prefill, decode)

    before = replay.run(seconds / 2)
    begin()
    during = replay.run(seconds)
    end()
    await_start(replay.ranks)
    healed_s, after = time.time(), replay.run(2)
    hung = replay.settle()
    while (
        not hung and time.time() < healed_s + PATIENCE_S and None in [latency_s(*each) for each in after[-8:]]
    ):
        after += replay.run(2)
        hung = replay.settle()
    calm = replay.run(seconds / 2)
    hung += replay.settle()
    last_failed = max([0, *(at + 1 for at, each in enumerate(after) if latency_s(*each) is None)])
    recovered = [each[2] + latency_s(*each) for each in after[last_failed:] if not is_spared(each[0])]
    failed = [each for each in (*before, *during, *after, *calm) if latency_s(*each) is None]
    usual, now = (
        statistics.median(latency_s(*each) or PATIENCE_S for each in requests if is_spared(each[0]))
        for requests in ([*before, *calm], during)
    )
    slowdown, innocent = now / usual - 1, sum(is_spared(each[0]) for each in failed)
    recovery = f"{min(recovered) - healed_s:.1f} s" if recovered else "never"
    print(
        f"{name:30}{len(failed):7}{innocent:11}{hung:6}{recovery:>11}{1e3 * usual:10.1f}{slowdown:+10.0%}",
        flush=True,
    )
    return bool(recovered) and not (hung or innocent) and (slowdown < MAX_SLOWDOWN or not checks_speed)


def main():
    parser = argparse.ArgumentParser(prog="tools/run cluster", description=__doc__)
    parser.add_argument("--trace", type=Path, help="prompt lengths, in the format of Mooncake's traces")
    parser.add_argument("--seconds", type=float, default=8, help="how long each fault lasts")
    parser.add_argument("--short", action="store_true", help="two faults, and no check of speed")
    parser.add_argument("--path", choices=["staged", "direct"], help="of tcp (default: what auto picks)")
    arguments = parser.parse_args()
    lengths = [int(random.Random(seed).lognormvariate(8.5, 1)) for seed in range(1000)]
    if arguments.trace:
        lengths = [each.tokens for each in trace_file.read(arguments.trace)]
    # As many as half a fault replays, so that calm and fault see the same mix.
    lengths, logs = (
        lengths[: int(arguments.seconds * REQUESTS_PER_S / 8)],
        Path(tempfile.mkdtemp(prefix="pdfsm-")),
    )
    with contextlib.ExitStack() as stack:
        try:
            machines.set_up_gateway()
            hosts = []
            for number, name in enumerate(["prefill-0", "prefill-1", "decode-0", "decode-1"], 1):
                hosts.append(Machine(name, number, is_behind_nat=name == "prefill-0"))
                stack.callback(hosts[-1].stop)
        except (OSError, RuntimeError) as error:
            print(f"This needs ip, nft, tc and the right to make namespaces: {error}", file=sys.stderr)
            return NOT_PERMITTED
        replay = Replay([Rank(each, logs, arguments.path) for each in hosts], lengths)
        await_start(replay.ranks)
        replay.run(1)
        print(f"The ranks log to {logs}")
        print(f"{'Fault':30} failed  of spared  hung   recovery   calm ms  slowdown")
        names = list(faults(*replay.ranks[::2]))[: 2 if arguments.short else None]
        is_well = [try_fault(replay, name, arguments.seconds, not arguments.short) for name in names]
        endings = [each for rank in replay.ranks[2:] for each in rank.endings.values() if each["room"]]
        wrong = sum(each["is_wrong"] for each in endings)
        print(f"{len(endings)} requests ended on decode, and {wrong} had a wrong byte")
        return int(wrong > 0 or not all(is_well))


sys.exit(main())
