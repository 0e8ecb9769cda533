"""A trace in Mooncake's format, shrunk to one GPU: as fast as each pair can, and then near that rate."""

import concurrent.futures
import functools
import random
import statistics
import time

import msgspec
import numpy as np

from pdfsm.bench import trace_file
from tools.engines.gpu.cases import VOCABULARY

_PROMPT_SHRINK, _ANSWER_SHRINK, _MOST_NEW_TOKENS = 8, 16, 32
_AT_ONCE, _SHARE_OF_SATURATION = 16, 0.8


class Replay:
    def __init__(self, path, requests, longest):
        self._arrivals, self._longest = trace_file.read(path)[:requests], longest
        self._runs = 0

    def compare(self, pairs, rounds):
        """Each pair beside the engine's own layer on the same carrier, where there is one."""
        over_tcp = [each for each in pairs if "tcp" in each.name]
        others = [each for each in pairs if each not in over_tcp]
        has_peers = all(any(each.name in each.PEERS for each in own) for own in (over_tcp, others))
        for rivals in (others, over_tcp) if has_peers else (pairs,):
            self._compare(rivals, rounds)

    def _compare(self, pairs, rounds):
        """The open loop's rate is a share of the highest that the engine's own layer has reached."""
        rates = self._take_turns(pairs, rounds, self._saturate)
        own = [statistics.median(rates[each.name]) for each in pairs if each.name in each.PEERS]
        rate = _SHARE_OF_SATURATION * max(own or [statistics.median(each) for each in rates.values()])
        waits = self._take_turns(pairs, rounds, functools.partial(self._follow, rate))
        print(f"{len(self._arrivals)} requests of the trace, {rounds} times. In ms, at {rate:.1f} a second")
        for pair in pairs:
            first, first_p99, between_p99 = (_range(each) for each in zip(*waits[pair.name], strict=True))
            print(
                f"  {pair.name}: {_range(rates[pair.name])} a second at most; first token p50 {first}, "
                f"p99 {first_p99}; between tokens p99 {between_p99}"
            )

    def _take_turns(self, pairs, rounds, run):
        results = {each.name: [] for each in pairs}
        for number in range(rounds):
            requests = self._requests()
            for pair in pairs[:: -1 if number % 2 else 1]:
                with pair.turn():
                    results[pair.name].append(run(pair, requests))
        return results

    def _requests(self):
        """With other tokens each time, so that only the trace's own prefixes hit."""
        self._runs += 1
        size = trace_file.BLOCK_TOKENS // _PROMPT_SHRINK

        def request(time_s, input_length, output_length, blocks):
            dice = (random.Random(f"{self._runs} {each}") for each in blocks)
            tokens = [token for each in dice for token in each.choices(range(3, VOCABULARY), k=size)]
            length = min(max(2, input_length // _PROMPT_SHRINK), self._longest)
            return time_s, tokens[:length], min(max(2, output_length // _ANSWER_SHRINK), _MOST_NEW_TOKENS)

        return [request(*msgspec.structs.astuple(each)) for each in self._arrivals]

    @staticmethod
    def _saturate(pair, requests):
        started = time.perf_counter()
        with concurrent.futures.ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(lambda each: pair.times(*each[1:]), requests))
        return len(requests) / (time.perf_counter() - started)

    @staticmethod
    def _follow(rate, pair, requests):
        stretch, started, calls = len(requests) / rate / (requests[-1][0] or 1), time.perf_counter(), []
        with concurrent.futures.ThreadPoolExecutor(len(requests)) as pool:
            for time_s, tokens, count in requests:
                time.sleep(max(0, started + time_s * stretch - time.perf_counter()))
                calls.append(pool.submit(pair.times, tokens, count))
        times = [1e3 * np.array(each.result()) for each in calls]
        between = np.concatenate([np.diff(each) for each in times])
        return *np.percentile([each[0] for each in times], [50, 99]), np.percentile(between, 99)


def _range(values):
    return f"{min(values):.1f} to {max(values):.1f}"
