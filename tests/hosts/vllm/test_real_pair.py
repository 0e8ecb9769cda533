"""A real vLLM prefill and decode pair on SmolLM2: `tools/run vllm`. The last test kills prefill."""

import concurrent.futures
import contextlib
import os
import time
import uuid
from pathlib import Path

import pytest

from tests.conftest import skip_or_fail
from tests.hosts.vllm.servers import BLOCK_SIZE, PATIENCE_S, Server

pytestmark = [pytest.mark.opt_in, pytest.mark.hub, pytest.mark.timeout(1800)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Far above the tests' patience, so that blocks come back because decode said so, not because time ran out.
SETTINGS = {"claim_timeout_s": 3600, "bootstrap_timeout_s": 20, "verify": True}
FEW_BLOCKS = "--num-gpu-blocks-override 13"
# Prefill's options, the transport, and what decode does about a failed load.
PAIRS = {
    "plain": ("", "local", "fail"),
    "tp3": ("--tensor-parallel-size 3", "mooncake", "fail"),
    "dp2": ("--data-parallel-size 2", "mooncake", "recompute"),
}


@pytest.fixture(scope="module")
def model():
    if "PDFSM_VLLM_PYTHON" not in os.environ:
        skip_or_fail("vllm", "this needs vLLM: run tools/run vllm")
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.fixture(scope="module")
def prompt(model):
    """Token ids of a text that differs by `seed` from its first block on, and whose sequel depends on it."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(Path(model, "tokenizer.json")))

    def make(seed, length):
        cycle = " ".join(str(seed * each * 7919 % 1009) for each in range(1, 6))
        return tokenizer.encode(f"List {seed}: " + f"{cycle}, " * length).ids[:length]

    return make


@pytest.fixture(scope="module", params=PAIRS)
def pair(request, model, tmp_path_factory):
    prefill_options, transport, policy = PAIRS[request.param]
    logs, python = tmp_path_factory.mktemp("vllm"), os.environ["PDFSM_VLLM_PYTHON"]
    with contextlib.ExitStack() as stack:
        servers = []
        for role, options in ("kv_producer", prefill_options), ("kv_consumer", FEW_BLOCKS):
            log = logs / f"{role}.log"
            servers.append(Server(python, model, role, options, log, policy, transport=transport, **SETTINGS))
            stack.callback(servers[-1].kill)
        for server in servers:
            server.await_start()
        print(f"vLLM {servers[0].get('version')}, with logs in {logs}")
        yield servers


def alone(server, prompt, **fields):
    """One engine's answer. The salt keeps it from reading or feeding the prefix cache."""
    return server.generate(prompt, cache_salt=uuid.uuid4().hex, **fields)


def await_free_blocks(*servers):
    deadline = time.monotonic() + PATIENCE_S
    while any(server.holds_blocks() for server in servers):
        assert time.monotonic() < deadline, "blocks are still held"
        time.sleep(0.2)


def check_failed_load(decode, prompt, params):
    expected = alone(decode, prompt)
    status, body = decode.post(prompt, kv_transfer_params=params)
    if decode.policy == "fail":
        assert status == 500, body
    else:
        assert body["choices"][0]["token_ids"] == expected


def check(pair, prompts, loaded_tokens, **fields):
    """Serves the prompts at once, and returns how often decode preempted one."""
    prefill, decode = pair
    before, preempted = decode.loaded_tokens(), decode.metric("num_preemptions_total")
    with concurrent.futures.ThreadPoolExecutor(len(prompts)) as pool:
        handed = list(pool.map(prefill.prefill, prompts))
        answers = [
            pool.submit(decode.generate, prompt, kv_transfer_params=params, **fields)
            for prompt, params in zip(prompts, handed, strict=True)
        ]
        got = [answer.result() for answer in answers]
        preemptions = decode.metric("num_preemptions_total") - preempted
        expected = list(pool.map(lambda prompt: alone(decode, prompt, **fields), prompts))
    assert got == expected
    assert len({tuple(tokens) for tokens in got}) == len(prompts), "the answers do not depend on the prompts"
    assert decode.loaded_tokens() - before == loaded_tokens
    await_free_blocks(prefill, decode)
    return preemptions


def test_greedy_tokens_match_one_engine_after_a_chunked_prefill(pair, prompt):
    check(pair, [prompt(1, 200)], 200)


def test_prefix_hits_load_only_what_decode_lacks(pair, prompt):
    check(pair, [prompt(2, 2 * BLOCK_SIZE + 5)], 2 * BLOCK_SIZE + 5)
    check(pair, [prompt(2, 2 * BLOCK_SIZE) + prompt(3, 40)], 40)
    check(pair, [prompt(2, 2 * BLOCK_SIZE + 1)], 0)


def test_concurrent_requests(pair, prompt):
    lengths = [7, BLOCK_SIZE, BLOCK_SIZE + 1, 50, 2 * BLOCK_SIZE, 150]
    check(pair, [prompt(10 + seed, length) for seed, length in enumerate(lengths)], sum(lengths))


def test_preempted_requests_still_match(pair, prompt):
    assert check(pair, [prompt(40 + seed, 50) for seed in range(6)], 300, max_tokens=24) > 0


def test_several_samples_share_one_prefill(pair, prompt):
    prefill, decode = pair
    tokens = prompt(20, 40)
    status, body = decode.post(
        tokens, n=2, temperature=1, top_k=1, kv_transfer_params=prefill.prefill(tokens)
    )
    assert status == 200, body
    assert [choice["token_ids"] for choice in body["choices"]] == [alone(decode, tokens)] * 2
    await_free_blocks(prefill, decode)


def test_a_request_that_decode_rejects_frees_the_blocks_of_prefill(pair, prompt):
    prefill, decode = pair
    params = prefill.prefill(prompt(21, 40))
    assert prefill.holds_blocks()
    assert decode.post(prompt(21, 40), max_tokens=5000, kv_transfer_params=params)[0] == 400
    await_free_blocks(prefill, decode)


def test_another_prompt_or_bad_parameters_fail_alone(pair, prompt):
    prefill, decode = pair
    check_failed_load(decode, prompt(23, 40), prefill.prefill(prompt(22, 40)))
    check_failed_load(decode, prompt(24, 40), {"do_remote_prefill": True})
    log = decode.log.read_text()
    assert "request_mismatch" in log and "bad kv_transfer_params" in log
    check(pair, [prompt(25, 40)], 40)


def test_killing_prefill_fails_the_load_and_decode_lives_on(pair, prompt):
    prefill, decode = pair
    params = prefill.prefill(prompt(30, 70))
    prefill.kill()
    check_failed_load(decode, prompt(30, 70), params)
    await_free_blocks(decode)
    assert decode.generate(prompt(31, 20)) == alone(decode, prompt(31, 20))
