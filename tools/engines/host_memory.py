"""What `host_memory_bytes` gains when decode's cache is the limit: `tools/run vllm host-memory`.

One prefill serves two decodes, of which one has a budget. Each in turn gets a burst that it can run only two
at a time. Just behind the burst, one more request goes through the same prefill to the other, idle decode.
"""

import argparse
import concurrent.futures
import contextlib
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

from tools.engines import models
from tools.engines.process import until
from tools.engines.vllm_servers import BLOCK_SIZE, Server, connector

BURST, PROMPT_TOKENS, NEW_TOKENS = 12, 384, 120
BUDGET_BYTES = 128 << 20
COLUMNS = (
    "Prefill holds a request's blocks, mean s",
    "Answers of the burst that end before prefill is empty",
    "The other request's first token, s",
    "Answers of the burst that end before that token",
    "The whole burst, s",
)


def start(stack, folder):
    """Prefill has blocks for four prompts, and a decode for two requests. vLLM keeps one block for itself."""

    def server(name, role, tokens, **settings):
        blocks = -(-tokens // BLOCK_SIZE) + 1
        options = f"--max-model-len 512 --no-enable-prefix-caching --num-gpu-blocks-override {blocks}"
        return stack.enter_context(
            Server(model, folder / f"{name}.log", connector(role, **settings), options)
        )

    model = models.of_words(folder / "model", is_large=False)
    prefill = server("prefill", "kv_producer", 4 * PROMPT_TOKENS)
    decodes = {
        name: server(name, "kv_consumer", 2 * 512, host_memory_bytes=budget_bytes)
        for name, budget_bytes in (("without", 0), ("with", BUDGET_BYTES))
    }
    for each in prefill, *decodes.values():
        each.await_start()
    return prefill, decodes


def prompt(seed):
    return random.Random(seed).choices(range(3, 4096), k=PROMPT_TOKENS)


def serve(prefill, decode, seed, new_tokens):
    return decode.generate(prompt(seed), new_tokens, kv_transfer_params=prefill.prefill(prompt(seed)))


def burst(prefill, busy, idle, first_seed):
    """The figures of `COLUMNS`, and the answers."""

    def sent(figure):
        return prefill.metric(f"vllm:pdfsm_transfer_seconds_{figure}", direction="send")

    def ended():
        return sum(each.done() for each in answers)

    held_s, sends, loaded, start_s = sent("sum"), sent("count"), busy.loaded_tokens(), time.monotonic()
    with concurrent.futures.ThreadPoolExecutor(BURST) as pool:
        answers = [pool.submit(serve, prefill, busy, first_seed + at, NEW_TOKENS) for at in range(BURST)]
        until(lambda: sent("count") > sends, "the burst has reached decode")
        asked_s = time.monotonic()
        serve(prefill, idle, first_seed + BURST, 1)
        other = time.monotonic() - asked_s, ended()
        until(lambda: sent("count") == sends + BURST + 1, "prefill is empty")
        before_empty, tokens = ended(), [each.result() for each in answers]
    whole_s = time.monotonic() - start_s
    if busy.loaded_tokens() - loaded != BURST * PROMPT_TOKENS:
        raise SystemExit("decode has not loaded every prompt")
    return ((sent("sum") - held_s) / (BURST + 1), before_empty, *other, whole_s), tokens


def measure(prefill, decodes, rounds):
    figures = {name: [] for name in decodes}
    for decode in decodes.values():
        serve(prefill, decode, -1, 2)
    for at in range(rounds):
        answers = []
        for name, idle in zip(decodes, reversed(decodes.values()), strict=True):
            row, tokens = burst(prefill, decodes[name], idle, at * (BURST + 1))
            figures[name].append(row)
            answers.append(tokens)
        if answers[0] != answers[1] or len(set(map(tuple, answers[0]))) < BURST:
            raise SystemExit("the decodes' answers differ, or do not depend on the prompts")
    print(
        f"Median (range) of {rounds} rounds, on {os.cpu_count()} cores at a load of {os.getloadavg()[0]:.1f}."
    )
    print("Both decodes gave the same tokens.\n\n| | Without a budget | With one |\n|---|---|---|")
    for at, title in enumerate(COLUMNS):
        columns = [[row[at] for row in rows] for rows in figures.values()]
        cells = [f"{statistics.median(each):.3g} ({min(each):.3g} to {max(each):.3g})" for each in columns]
        print(f"| {title} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with contextlib.ExitStack() as stack:
        measure(*start(stack, Path(stack.enter_context(tempfile.TemporaryDirectory()))), rounds)


if __name__ == "__main__":
    main()
