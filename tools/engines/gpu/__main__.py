"""pdfsm inside real servers on one GPU, beside the engine's own transfer layer: answers, faults and times.

It uses the engine that its Python has, with that engine's scheduling and graphs, and with Triton attention.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import itertools
import secrets
import sys
import tempfile
import time
from pathlib import Path

from tools.engines.gpu import cases, timings
from tools.engines.gpu.checks import Checks
from tools.engines.gpu.pairs import SGLangPair, VllmPair
from tools.engines.gpu.replay import Replay

_KINDS = {each.ENGINE: each for each in (SGLangPair, VllmPair)}
_OURS = ("auto", "tcp")
_PARTS = ("answers", "times", "faults")
_CACHE_TOKENS = 32768
_CACHE = {
    "vllm": f"--kv-cache-memory-bytes {_CACHE_TOKENS << 17}",
    "sglang": f"--max-total-tokens {_CACHE_TOKENS}",
}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="tools/run ENGINE gpu", description=__doc__)
    parser.add_argument("engine", choices=_KINDS)
    parser.add_argument("--python", default=sys.executable, help="starts the servers")
    parser.add_argument("--options", default="", help="more for every server")
    parser.add_argument("--host", help="an address of this machine, for pdfsm to use in place of loopback")
    parser.add_argument(
        "--layers", nargs="*", help="auto, tcp, virtual, and the engine's own; by default all"
    )
    parser.add_argument("--cases", nargs="*", choices=cases.CASES, default=list(cases.CASES))
    parser.add_argument("--parts", nargs="*", choices=_PARTS, default=_PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trace", type=Path, help="a file in Mooncake's JSONL format, to replay")
    parser.add_argument("--requests", type=int, default=200, help="how many of the trace's")
    parser.add_argument("--profile", action="store_true", help="show where the time goes, which costs some")
    parser.add_argument("--logs", type=Path)
    parser.add_argument("--cpu", action="store_true", help="small and without a GPU, to try this tool")
    return parser.parse_args()


class Run(contextlib.ExitStack):
    def __init__(self, arguments):
        super().__init__()
        self.arguments, self.kind, self.failures = arguments, _KINDS[arguments.engine], []
        self.logs = arguments.logs or Path(tempfile.mkdtemp(prefix="pdfsm-"))
        self.logs.mkdir(exist_ok=True)
        self.lengths = (16, 64, 200) if arguments.cpu else (128, 2048, 6000)
        self._began, self._models = time.monotonic(), Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._settings = {"python": arguments.python, "gpu": not arguments.cpu}
        if arguments.host:
            self._settings |= {"PDFSM_HOST": arguments.host, "PDFSM_SECRET": secrets.token_hex()}
        device = "cpu" if arguments.cpu else "cuda"
        self.reference = functools.cache(lambda name: cases.build(name, self._models / name, device))

    def attempt(self, name, work, *arguments):
        """One failure must not cost the other results."""
        try:
            outcome = work(*arguments)
        except Exception as error:
            self.failures.append(name)
            self._say(f"{name} FAILED: {type(error).__name__}: {error!s:.3000}")
            return None
        if isinstance(outcome, str):
            self._say(f"{name}: {outcome}")
        return outcome

    def _say(self, text):
        print(f"[{time.monotonic() - self._began:4.0f} s] {text}\n", end="")

    def start(self, name, layer, model, prefill="", decode="", **variables):
        self.reference(model)
        options = [f"{self.arguments.options} {each}" for each in (prefill, decode)]
        settings = self._settings | variables | {"model": self._models / model}
        pair = self.kind.start(name, layer, options, self.logs, **settings)
        self.callback(pair.kill)
        return pair

    def start_timed(self, layer):
        """`virtual` leaves the size of the cache to vLLM, which then keeps it in virtual memory."""
        transport, options = layer, "" if self.arguments.cpu else _CACHE[self.kind.ENGINE]
        if layer == "virtual":
            transport, options = "auto", "--gpu-memory-utilization 0.1"
        if not self.arguments.profile or layer in self.kind.PEERS:
            return self.start(layer, transport, "timed", options, options)
        traces = Path(tempfile.mkdtemp(prefix=f"{layer}-traces-", dir=self.logs))
        pair = self.start(layer, transport, "timed", options, options, PDFSM_TRACE_DIR=str(traces))
        pair.traces = traces
        return pair

    def start_case(self, name):
        case = cases.CASES[name]
        options = getattr(case, self.kind.ENGINE)
        for word, draft in ("EAGLE_DRAFT", "eagle"), ("DRAFT", "draft"):
            self.reference(draft)
            options = options.replace(word, str(self._models / draft))
        small = "" if self.arguments.cpu else self.kind.SMALL
        sides = f"{small} {options * case.prefill_too}", f"{small} {options}"
        return self.start(name, "tcp", case.model, *sides, **dict(case.variables))

    def checks(self, pair):
        case = cases.CASES.get(pair.name, cases.Case("timed"))
        return Checks(pair, self.reference(case.model), case.tolerance, self.lengths[-1])

    def is_up(self, pair):
        return self.attempt(f"{pair.name} starts", lambda: pair.await_start() or "it is up")

    def bring_up(self, pair):
        """Returns whether it has started. It then takes no CPU until its turn."""
        if is_up := bool(self.is_up(pair)):
            if "answers" in self.arguments.parts:
                self.check_answers(pair)
            pair.kill() if pair.name in cases.CASES else pair.stop()
        return is_up

    def check_answers(self, pair):
        checks = self.checks(pair)
        self.attempt(f"{pair.name} alone", checks.alone)
        is_right = self.attempt(f"{pair.name} under load", checks.load)
        if is_right and pair.name in _OURS:
            self.attempt(f"{pair.name} with cancels", checks.cancels)
        if is_right and pair.name == "tcp" and not self.arguments.cpu:
            self.attempt(f"{pair.name} with preemption", checks.preemption, _CACHE_TOKENS)

    def check_deaths(self, first, second):
        """The two survivors then serve together."""
        deaths = {"decode": (first, first.decode, first.prefill), "prefill": (second, *second.servers)}
        with first.turn(), second.turn():
            with concurrent.futures.ThreadPoolExecutor(2) as pool:
                for name, (pair, *sides) in deaths.items():
                    pool.submit(self.attempt, f"{name} is killed", self.checks(pair).death, *sides)
            survivors = self.kind("survivors", first.prefill, second.decode)
            self.attempt("the survivors serve", self.checks(survivors).load, 12)

    def time(self, pairs):
        arguments, measure = self.arguments, getattr(timings, f"of_{self.kind.ENGINE}")
        self.attempt("the times", measure, pairs, self.lengths, arguments.rounds)
        if arguments.trace is not None:
            replay = Replay(arguments.trace, arguments.requests, self.lengths[-1])
            replayed = [each for each in pairs if each.name != "virtual"]
            self.attempt("the trace", replay.compare, replayed, min(2, arguments.rounds))


def main():
    arguments = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    with concurrent.futures.ThreadPoolExecutor(32) as pool, Run(arguments) as run:
        print(f"The servers log to {run.logs}")
        usual = [*_OURS, *run.kind.PEERS, *["virtual"] * (run.kind is VllmPair)]
        layers = usual if arguments.layers is None else arguments.layers
        pairs = [run.start_timed(each) for each in layers if each != "virtual"]
        pairs += filter(None, (run.attempt(each, run.start_case, each) for each in arguments.cases))
        pairs = list(itertools.compress(pairs, list(pool.map(run.bring_up, pairs))))
        # It counts all that the GPU loses while it starts as its own, so the others must be at rest.
        virtual = "virtual" in layers and run.attempt("virtual", run.start_timed, "virtual")
        if virtual and run.bring_up(virtual):
            pairs.append(virtual)
        timed = {each.name: each for each in pairs if each.name not in cases.CASES}
        if "times" in arguments.parts and timed:
            run.time(list(timed.values()))
        if "faults" in arguments.parts and timed.keys() >= set(_OURS):
            run.attempt("the deaths", run.check_deaths, *(timed[each] for each in _OURS))
    print(f"Failed: {', '.join(run.failures)}" if run.failures else "All passed")
    return int(bool(run.failures))


if __name__ == "__main__":
    sys.exit(main())
