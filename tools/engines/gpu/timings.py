"""The pairs' times, side by side. Each figure is a median, with the range of the rounds' medians."""

import concurrent.futures
import contextlib
import itertools
import statistics
import threading
import time

from tools.engines.gpu import timeline
from tools.engines.gpu.checks import draw

_SAMPLES = 5
_TRACE_DELAY_S = 0.3


def compare(title, pairs, works, rounds):
    """`works` maps a row's name to a function of a pair, which returns when its call began and ended."""
    calls = {(row, pair.name): [] for row in works for pair in pairs}
    for number in range(1 + rounds):  # The first compiles kernels.
        for pair in pairs[:: -1 if number % 2 else 1]:
            with pair.turn():
                for row, work in works.items():
                    calls[row, pair.name].append([work(pair) for _ in range(_SAMPLES if number else 1)])
                if pair.traces:  # A stopped server writes none.
                    time.sleep(_TRACE_DELAY_S)
    print(f"{title}, in ms")
    for row in works:
        print(f"  {row}: " + "; ".join(f"{pair.name} {_spread(calls[row, pair.name][1:])}" for pair in pairs))
    for pair in pairs:
        events = pair.traces and timeline.read(pair.traces)
        for row in works if events else ():
            lines = timeline.describe(events, list(itertools.chain(*calls[row, pair.name][1:])))
            print(f"{title} {row}, with {pair.name}, in ms from the client's call", *lines, sep="\n")


def _spread(rounds):
    rounds = [[1e3 * (end_s - start_s) for start_s, end_s in each] for each in rounds]
    medians = [statistics.median(each) for each in rounds]
    return f"{statistics.median(itertools.chain(*rounds)):.1f} ({min(medians):.1f} to {max(medians):.1f})"


def _after(lengths, work):
    return {f"after {each}": lambda pair, length=each: work(pair, draw(length)) for each in lengths}


def of_sglang(pairs, lengths, rounds):
    compare("Two tokens", pairs, _after(lengths, lambda pair, tokens: pair.time_tokens(tokens, 2)), rounds)


def of_vllm(pairs, lengths, rounds):
    def beside_other_prompts(pair):
        with _busy(pair.prefill, lengths[-1]):
            return pair.time_decode(draw(lengths[1]))

    works = _after(lengths, lambda pair, tokens: pair.time_decode(tokens))
    works[f"after {lengths[1]}, while prefill computes others"] = beside_other_prompts
    compare("Decode's call", pairs, works, rounds)
    title = "The first token, with both called at once where the connector can"
    compare(title, pairs, _after(lengths, lambda pair, tokens: pair.time_tokens(tokens, 1)), rounds)


@contextlib.contextmanager
def _busy(server, length):
    def compute(prompts):
        while not over.is_set():
            prompts = draw(1) + prompts[:-1]
            server.generate(prompts, 1)

    over = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(compute, draw(length)) for _ in range(3)]
        try:
            yield
        finally:
            over.set()
    for each in calls:
        each.result()
