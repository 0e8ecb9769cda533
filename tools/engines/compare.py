"""pdfsm beside an engine's own transfer layer: the same model, prompts and router, and the same faults.

Both deployments stay up, and take turns. The one that waits is stopped, so that it uses no core.
"""

import argparse
import concurrent.futures
import contextlib
import itertools
import random
import signal
import tempfile
import time
from pathlib import Path

import numpy as np

from tools.engines import models, sglang_servers, vllm_servers
from tools.engines.models import prompt
from tools.engines.process import until

PROMPT_TOKENS, CACHED_TOKENS, NEW_TOKENS, REQUESTS_PER_ROUND = 128, 1024, 6, 4
FAULT_PATIENCE_S = 45
_seeds = itertools.count(1000)


class SGLang:
    NAMES = ("pdfsm", "mooncake_tcp")

    @staticmethod
    def deploy(name, logs):
        settings = {"PDFSM_TRANSPORT": "mooncake", "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": "30"}
        return sglang_servers.Deployment(
            models.download(), logs, backend=name, options="--enable-metrics", **settings
        )

    @staticmethod
    def hand_over_s(pair, tokens):
        """From the end of prefill's last pass to decode's first, by the servers' own clocks."""
        room = {
            "bootstrap_host": "127.0.0.1",
            "bootstrap_port": pair.prefill.bootstrap_port,
            "bootstrap_room": random.getrandbits(62) + 1,
        }
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            sides = pool.map(lambda side: side.generate(tokens, 1, **room), (pair.prefill, pair.decode))
            first, second = (each["meta_info"] for each in sides)
        return second["forward_entry_time"] - first["forward_entry_time"] - first["prefill_latency"]

    @staticmethod
    def own_faults(pair):
        def impatient(number):
            tokens = pair.router.tokens(
                prompt(next(_seeds), 400), 200, random.Random(number).uniform(0.02, 3)
            )
            with contextlib.suppress(OSError, RuntimeError), contextlib.closing(tokens):
                next(tokens)

        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            list(pool.map(impatient, range(18)))
        yield "clients hang up under load", f"pools full again {_when(lambda: _is_idle(pair))}"


class Vllm:
    NAMES = ("pdfsm", "NixlConnector")

    @staticmethod
    def deploy(name, logs):
        def side(role, options=""):
            theirs = {"kv_connector": name, "kv_role": role, "kv_buffer_device": "cpu"}
            theirs["kv_connector_extra_config"] = {"num_threads": 0}  # Each of its threads spins.
            transfer = vllm_servers.connector(role) if name == "pdfsm" else theirs
            return {"transfer": transfer, "options": f"--max-model-len 2048 {options}"}

        decode = side("kv_consumer", "--no-enable-prefix-caching")
        return vllm_servers.Deployment(models.download(), logs, side("kv_producer"), decode)

    @staticmethod
    def hand_over_s(pair, tokens):
        """From the request's arrival in decode's scheduler to its first pass, by decode's own clock."""
        before = pair.decode.metric("vllm:request_queue_time_seconds_sum")
        pair.router.generate(tokens, 1)
        return until(
            lambda: pair.decode.metric("vllm:request_queue_time_seconds_sum") - before, "it is counted"
        )

    @staticmethod
    def own_faults(pair):
        def judge(server, prompts, **fields):
            expected = [pair.decode.alone(each, 6) for each in prompts for _ in range(fields.get("n", 1))]
            started = time.monotonic()
            try:
                status, body = server.ask(prompts, 6, FAULT_PATIENCE_S, **fields)
            except OSError:
                return f"no answer in {FAULT_PATIENCE_S} s"
            is_right = status == 200 and [each["token_ids"] for each in body["choices"]] == expected
            verdict = (
                "right text"
                if is_right
                else "WRONG TEXT with status 200"
                if status == 200
                else f"status {status}"
            )
            return f"{verdict} in {time.monotonic() - started:.1f} s; idle {_when(lambda: _is_idle(pair))}"

        yield "n: 2", judge(pair.router, [prompt(next(_seeds), 40)], n=2, temperature=1, top_k=1)
        yield "a list of prompts", judge(pair.router, [prompt(next(_seeds), 40) for _ in range(2)])
        tokens = prompt(next(_seeds), 40)
        params = pair.prefill.prefill(tokens)
        pair.decode.generate(tokens, 1, kv_transfer_params=params)
        for _ in range(3):  # More tokens than its cache holds.
            pair.prefill.generate(prompt(next(_seeds), 1000), 1)
        yield "the decode call is repeated later", judge(pair.decode, [tokens], kv_transfer_params=params)
        params = pair.prefill.prefill(tokens := prompt(next(_seeds), 40))
        pair.prefill.kill()
        pair.prefill.is_idle = lambda: True
        yield "prefill dies between the calls", judge(pair.decode, [tokens], kv_transfer_params=params)
        del pair.prefill.is_idle
        pair.prefill.start()
        pair.prefill.await_start()
        yield "prefill is restarted", judge(pair.router, [prompt(next(_seeds), 40)])


def _is_idle(pair):
    return pair.prefill.is_idle() and pair.decode.is_idle()


def _when(condition):
    started = time.monotonic()
    try:
        until(condition, "", FAULT_PATIENCE_S)
    except OSError:
        return f"not within {FAULT_PATIENCE_S} s"
    return f"after {time.monotonic() - started:.1f} s"


def _status(server, tokens):
    try:
        return server.ask(tokens, 4, FAULT_PATIENCE_S)[0]
    except OSError:
        return "no answer"


def kill_under_load(pair, victim, survivor):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(_status, pair.router, prompt(next(_seeds), 250)) for _ in range(4)]
        time.sleep(1.5)
        victim.kill()
        killed = time.monotonic()
        statuses = [each.result() for each in answers]
    outcome = f"clients got {statuses} within {time.monotonic() - killed:.1f} s"
    outcome += f"; the survivor was idle {_when(survivor.is_idle)}"
    victim.start()
    victim.await_start()
    return f"{outcome}; after a restart: {[_status(pair.router, prompt(next(_seeds), 40)) for _ in range(2)]}"


def measure(engine, pair, figures):
    def stream(tokens, name):
        times = [time.perf_counter(), *(time.perf_counter() for _ in pair.router.tokens(tokens, NEW_TOKENS))]
        figures.setdefault(f"first token, {name}", []).append(times[1] - times[0])
        figures.setdefault("between tokens", []).extend(np.diff(times[2:]))

    for _ in range(REQUESTS_PER_ROUND):
        stream(prompt(next(_seeds), PROMPT_TOKENS), f"{PROMPT_TOKENS} new tokens")
        stream(prompt(0, CACHED_TOKENS) + prompt(next(_seeds), 8), f"{CACHED_TOKENS} cached on prefill")
        tokens = prompt(0, CACHED_TOKENS) + prompt(next(_seeds), 8)
        figures.setdefault("end of prefill to start of decode", []).append(engine.hand_over_s(pair, tokens))


@contextlib.contextmanager
def turn(pair):
    for side in pair.prefill, pair.decode:
        side.signal(signal.SIGCONT)
    time.sleep(1)
    yield
    for side in pair.prefill, pair.decode:
        side.signal(signal.SIGSTOP)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["sglang", "vllm"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-faults", action="store_true")
    arguments = parser.parse_args()
    engine, logs = {"sglang": SGLang, "vllm": Vllm}[arguments.engine], Path(tempfile.mkdtemp(prefix="pdfsm-"))
    print(f"The servers log to {logs}", flush=True)
    with contextlib.ExitStack() as stack:
        pairs, figures = {}, {name: {} for name in engine.NAMES}
        for name in engine.NAMES:
            (logs / name).mkdir()
            pairs[name] = stack.enter_context(engine.deploy(name, logs / name))
            with turn(pairs[name]):
                pairs[name].router.generate(prompt(0, CACHED_TOKENS) + prompt(1, 8), 2)
        for number in range(arguments.rounds):
            for name in engine.NAMES[:: -1 if number % 2 else 1]:
                with turn(pairs[name]):
                    measure(engine, pairs[name], figures[name])
        for figure, name in itertools.product(figures["pdfsm"], engine.NAMES):
            times = 1e3 * np.array(figures[name][figure])
            spread = "p50 {:.0f}, p99 {:.0f}, least {:.0f}".format(*np.percentile(times, [50, 99, 0]))
            print(f"{figure:38}{name:15}{spread} ms, of {len(times)}", flush=True)
        for name, pair in () if arguments.no_faults else pairs.items():
            with turn(pair):
                for fault, outcome in engine.own_faults(pair):
                    print(f"{fault:38}{name:15}{outcome}", flush=True)
                sides = {"decode": (pair.decode, pair.prefill), "prefill": (pair.prefill, pair.decode)}
                for victim in list(sides)[: 2 if engine is SGLang else 1]:
                    outcome = kill_under_load(pair, *sides[victim])
                    print(f"{f'{victim} dies under load':38}{name:15}{outcome}", flush=True)


if __name__ == "__main__":
    main()
