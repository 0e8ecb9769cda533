"""Every engine's prefill with every engine's decode, behind sglang-router: the answers, and the hand-over.

It runs whichever engines are installed, all servers at once. The hand-over is the client's time for two
tokens of a prompt that prefill has cached and decode has not, so that little else is computed.
"""

import argparse
import concurrent.futures
import itertools
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tools.engines import models, sglang_servers, vllm_servers
from tools.engines.fleet import MIDDLEWARE, Fleet, complete, counted
from tools.engines.process import until

TARGET = 1.2
MAX_GAP = 0.05
PATIENCE_S = 90
_random = random.Random(1)


def words(count):
    return " ".join(_random.choices(models.WORDS, k=count))


def gap(ours, theirs):
    """The largest difference in logprob, up to and with the first token that differs."""
    same = next(
        (at for at, pair in enumerate(zip(ours.tokens, theirs.tokens, strict=True)) if pair[0] != pair[1]),
        None,
    )
    stop = None if same is None else same + 1
    return max(abs(a - b) for a, b in zip(ours.logprobs[:stop], theirs.logprobs[:stop], strict=True))


def answers(server, prompts):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda each: complete(server, each, 12, PATIENCE_S)[0], prompts))


def check_answers(name, router, decode, prompts, expected):
    def loads():
        return counted(decode, "transfers_total", direction="load", outcome="done")

    before, got = loads(), answers(router, prompts)
    gaps = [gap(*each) for each in zip(got, expected, strict=True)]
    same = sum(ours.tokens == theirs.tokens for ours, theirs in zip(got, expected, strict=True))
    until(lambda: loads() - before == len(prompts), "decode has counted a load for each", 10)
    print(
        f"{name:18}{sum(each < MAX_GAP for each in gaps)} of {len(gaps)} within {MAX_GAP} of one "
        f"{decode.engine} server's logprobs, worst {max(gaps):.4f}; {same} with all tokens equal"
    )
    return max(gaps) < MAX_GAP


def sending(prefill):
    """How many sends have ended, and their time from the pages' being ready."""
    return [counted(prefill, f"transfer_seconds_{part}", direction="send") for part in ("count", "sum")]


def time_once(router, prefill, prompt):
    before, started = sending(prefill), time.perf_counter()
    complete(router, prompt, 2, PATIENCE_S, logprobs=None, return_token_ids=False)
    elapsed_s = time.perf_counter() - started
    after = until(lambda: (now := sending(prefill))[0] > before[0] and now, "prefill has counted it", 10)
    return 1e3 * elapsed_s, 1e3 * (after[1] - before[1])


def report_times(title, pairs, next_prompt, rounds):
    """The pairs take turns. The first two rounds fill caches and compile kernels."""
    times = {name: [] for name in pairs}
    for _ in range(2 + rounds):
        for name, (router, prefill, _) in pairs.items():
            times[name].append(time_once(router, prefill, next_prompt()))
    totals = {name: [total for total, _ in each[2:]] for name, each in times.items()}
    own = [statistics.median(totals[name]) for name, (_, a, b) in pairs.items() if a.engine == b.engine]
    print(f"{title}: median (least to most) of {rounds}, in ms")
    for name, (_, prefill, decode) in pairs.items():
        median, send = statistics.median(totals[name]), statistics.median(each[1] for each in times[name][2:])
        spread = f"{min(totals[name]):.1f} to {max(totals[name]):.1f}"
        line = f"  {name:18}{median:7.1f} ({spread}); the send {send:.1f}"
        if prefill.engine != decode.engine and len(own) == 2:
            verdict = "within" if median <= TARGET * max(own) else "BEYOND"
            line += f"; {median / max(own):.2f}x the slower own pair, {verdict} {TARGET}x"
        print(line)


def is_installed(python, package):
    program = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    return subprocess.run([python, "-c", program], check=False).returncode == 0


def start(fleet, arguments):
    """By engine: its prefill, its decode, and a server that answers alone."""
    engines = {}
    if is_installed(arguments.vllm_python, "vllm"):
        settings, options = {"python": arguments.vllm_python, "gpu": arguments.gpu}, arguments.vllm_options
        options += f" --kv-cache-memory-bytes {6 << 30}" * arguments.gpu
        decode = fleet.vllm("kv_consumer", f"{MIDDLEWARE} --no-enable-prefix-caching {options}", **settings)
        engines["vLLM"] = fleet.vllm("kv_producer", f"{MIDDLEWARE} {options}", **settings), decode, decode
    if is_installed(arguments.sglang_python, "sglang"):
        settings = {"python": arguments.sglang_python, "gpu": arguments.gpu}
        roles = "prefill", "decode", None
        engines["SGLang"] = tuple(fleet.sglang(each, arguments.sglang_options, **settings) for each in roles)
    return engines


def parse_arguments():
    def python(path):
        return str(path) if path.exists() else sys.executable

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="in float16, with Triton attention")
    parser.add_argument("--model", type=Path, help="a folder; by default a Llama with random weights")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--prompts", type=int, default=32, help="how many answers to compare")
    parser.add_argument("--logs", type=Path)
    for name, servers in ("vllm", vllm_servers), ("sglang", sglang_servers):
        parser.add_argument(f"--{name}-python", default=python(servers.PYTHON))
        parser.add_argument(f"--{name}-options", default="", help="more for its servers")
    parser.add_argument("--router-python", default=python(sglang_servers.PYTHON))
    return parser.parse_args()


def attempt(name, work, *arguments):
    """One pair's failure must not cost the others' figures."""
    try:
        return work(*arguments)
    except (OSError, RuntimeError, LookupError) as error:
        print(f"{name} FAILED: {str(error)[:4000]}")
        return None


def main():
    arguments, began = parse_arguments(), time.monotonic()
    sys.stdout.reconfigure(line_buffering=True)
    logs = arguments.logs or Path(tempfile.mkdtemp(prefix="pdfsm-"))
    logs.mkdir(exist_ok=True)
    print(f"The servers log to {logs}")
    lengths = (128, 2048, 6000) if arguments.gpu else (32, 200)
    with tempfile.TemporaryDirectory() as folder, Fleet(None, logs, arguments.router_python) as fleet:
        fleet.model = arguments.model or models.of_words(Path(folder), arguments.gpu)
        engines = start(fleet, arguments)
        wanted = len(engines) ** 2
        prompts = [
            words(_random.choice([17, *lengths]) - _random.randrange(16)) for _ in range(arguments.prompts)
        ]

        def reference(servers):
            for each in servers:
                each.await_start()
            print(f"{servers[0].engine} is up after {time.monotonic() - began:.0f} s")
            return answers(servers[2], prompts)

        expected = {
            name: found for name, each in engines.items() if (found := attempt(name, reference, each))
        }
        for first in list(expected.values())[:1]:
            control = statistics.median(itertools.starmap(gap, itertools.pairwise(first)))
            print(f"Another prompt's logprobs differ by a median of {control:.3f}")
        if len(expected) == 2:
            print(f"The two engines alone differ by at most {max(map(gap, *expected.values())):.4f}")
        pairs, right = {}, 0
        for source, target in itertools.product(expected, repeat=2):
            name, prefill, decode = f"{source} to {target}", engines[source][0], engines[target][1]
            router = attempt(name, fleet.router, prefill, decode)
            verdict = router and attempt(name, check_answers, name, router, decode, prompts, expected[target])
            right += bool(verdict)
            pairs |= {} if verdict is None else {name: (router, prefill, decode)}
        for length in lengths:
            title, same = f"The hand-over of {length} words", itertools.repeat(words(length)).__next__
            attempt(title, report_times, title, pairs, same, arguments.rounds)
        for length in lengths:
            title = f"Two tokens after {length} new words"
            attempt(
                title,
                report_times,
                title,
                pairs,
                lambda length=length: words(length),
                arguments.rounds // 2 + 1,
            )
    print(f"{right} of {wanted} pairs gave one server's answers, in {time.monotonic() - began:.0f} s")
    return int(not wanted or right < wanted)


if __name__ == "__main__":
    sys.exit(main())
