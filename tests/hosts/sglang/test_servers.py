"""Real prefill and decode servers behind the real router: `tools/run sglang`."""

import concurrent.futures
import contextlib
import os
import random
import re
import signal
import time

import pytest

from tools.engines import models
from tools.engines.fleet import counted
from tools.engines.models import prompt
from tools.engines.process import until
from tools.engines.sglang_servers import PAGE_SIZE, Deployment, Router, Server

pytestmark = [pytest.mark.opt_in, pytest.mark.hub, pytest.mark.timeout(1800)]

SETTINGS = {
    "PDFSM_SECRET": "shared",
    "PDFSM_VERIFY": "1",
    "PDFSM_TRANSPORT": "tcp",
    # How long one side waits for a request that the other died before it got.
    "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": "30",
}
CACHING = "--disaggregation-decode-enable-radix-cache"
TIMES = "--enable-request-time-stats-logging"
COMPLETE = "--disaggregation-decode-allocation-policy prefill_complete"
LOGPROBS = {"return_logprob": True, "top_logprobs_num": 3}


def parallel(option, ranks=2, more=""):
    return {"options": f"--{option}-size {ranks} {more}", "ranks": ranks}


# The model's settings, prefill's and decode's.
SHAPES = {
    "tp2-tp1": ({}, parallel("tp"), {"options": CACHING}),
    "pp2-tp2": ({}, parallel("pp"), parallel("tp")),
    "dp2-pp2": ({}, parallel("dp", more="--load-balance-method round_robin"), parallel("pp")),
    "window": (models.WINDOWED, {}, {}),
    "dp-attention": ({"kind": "qwen3", "head_dim": 32}, parallel("tp", more="--attn-dp-size 2"), {}),
    "attention-cp": ({"kind": "qwen3", "head_dim": 32}, parallel("tp", more="--attn-cp-size 2"), {}),
    "complete-tp2": ({}, {"options": COMPLETE}, parallel("tp", more=COMPLETE)),
    "complete-pp2": ({}, parallel("pp", more=COMPLETE), {"options": COMPLETE}),
}


@pytest.fixture(scope="module", autouse=True)
def installed():
    if "TEST_SGLANG_SERVERS" not in os.environ:
        pytest.skip("this needs SGLang: run tools/run sglang")


def check_against_transformers(folder, tokens, answer):
    expected = models.next_logprobs(folder, tokens, answer["output_ids"])
    assert answer["output_ids"] == expected.argmax(-1).tolist()
    assert logprobs(answer)[0] == pytest.approx(expected.max(-1).values.tolist(), abs=2e-3)


def logprobs(answer):
    meta = answer["meta_info"]
    top = [each for step in meta["output_top_logprobs"] for each in step]
    return [each[0] for each in meta["output_token_logprobs"]], [each[0] for each in top]


def check_equal(answer, expected):
    assert answer["output_ids"] == expected["output_ids"]
    for got, wanted in zip(logprobs(answer), logprobs(expected), strict=True):
        assert got == pytest.approx(wanted, abs=2e-3)


def await_full_pools(*servers):
    for server in servers:
        until(server.is_idle, "every request has ended, and every page is back")
        assert server.process.poll() is None


def cancel_under_load(router, seed):
    """Clients hang up while queued, in mid-prefill, in transfer and in decode."""

    def impatient(number):
        patience_s = random.Random(seed + number).uniform(0.02, 3.0)
        tokens = router.tokens(prompt(seed + number, 400), 200, patience_s)
        with contextlib.suppress(OSError), contextlib.closing(tokens):
            next(tokens)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(impatient, range(24)))


class TestSmolLM2:
    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, tmp_path_factory):
        logs, decode = tmp_path_factory.mktemp("sglang"), {"options": f"{CACHING} {TIMES}"}
        with (
            Server(models.download(), logs / "alone.log") as alone,
            Deployment(models.download(), logs, decode=decode, options=TIMES, **SETTINGS) as pair,
        ):
            alone.await_start()
            yield pair, alone

    def check(self, servers, tokens):
        pair, alone = servers
        check_equal(pair.router.generate(tokens, **LOGPROBS), alone.generate(tokens, **LOGPROBS))

    @pytest.mark.parametrize("length", [1, 15, PAGE_SIZE, 17, 300], ids=lambda length: f"{length}-tokens")
    def test_plain_and_chunked_requests_equal_one_server(self, servers, length):
        self.check(servers, prompt(length, length))
        assert "linked to sender rank 0" in servers[0].decode.log.read_text()

    def test_a_cached_prefix_does_not_move_again(self, servers):
        shared = prompt(2, 6 * PAGE_SIZE)
        for tokens in (shared + prompt(3, PAGE_SIZE), shared + prompt(4, PAGE_SIZE), shared):
            self.check(servers, tokens)
        sizes = re.findall(r"transfer_total=([\d.]+) MB", servers[0].prefill.log.read_text())
        whole, rest, _ = map(float, sizes[-3:])
        assert rest == pytest.approx(whole / 7, abs=0.01)

    def test_streaming(self, servers):
        (pair, alone), tokens = servers, prompt(5, 70)
        assert list(pair.router.tokens(tokens)) == alone.generate(tokens)["output_ids"]

    def test_a_batch(self, servers):
        (pair, alone), batch = servers, [prompt(10 + each, 20 + 17 * each) for each in range(10)]
        answers = pair.router.generate(batch, **LOGPROBS)
        for answer, expected in zip(answers, alone.generate(batch, **LOGPROBS), strict=True):
            check_equal(answer, expected)
        assert len({tuple(each["output_ids"]) for each in answers}) == len(batch)
        await_full_pools(pair.prefill, pair.decode)

    def test_equal_prompts_in_one_pass_keep_their_pages_until_they_are_sent(self, servers):
        """The prefix cache keeps one copy, and frees the others while they leave layer by layer."""
        (pair, alone), batch = servers, [prompt(25, 40)] * 3 + [prompt(26 + each, 40) for each in range(5)]
        for answer, tokens in zip(pair.router.generate(batch, **LOGPROBS), batch, strict=True):
            check_equal(answer, alone.generate(tokens, **LOGPROBS))
        await_full_pools(pair.prefill, pair.decode)
        assert "sends each chunk after" not in pair.prefill.log.read_text()

    def test_cancelled_clients_leave_nothing_behind(self, servers):
        pair, _ = servers
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            cancelling = pool.submit(cancel_under_load, pair.router, 100)
            for seed in range(3):
                self.check(servers, prompt(30 + seed, 60))
            cancelling.result()
        await_full_pools(pair.prefill, pair.decode)

    @pytest.mark.parametrize("side", ["prefill", "decode"])
    def test_the_survivor_serves_again_without_a_restart(self, servers, side):
        pair, _ = servers
        victim, survivor = (pair.prefill, pair.decode)[:: 1 if side == "prefill" else -1]
        seed = 200 + len(side) * 10
        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            answers = [pool.submit(pair.router.ask, prompt(seed + each, 400)) for each in range(6)]
            until(lambda: pair.decode.loads()[0]["disaggregation"]["decode_transfer_queue_reqs"], "it sends")
            victim.kill()
            assert {each.result()[0] for each in answers} - {200}
        await_full_pools(survivor)
        victim.start()
        victim.await_start()
        self.check(servers, prompt(seed + 9, 150))

    def test_a_frozen_prefill_fails_its_requests_and_then_serves_again(self, servers):
        pair, _ = servers
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            answer = pool.submit(pair.router.ask, prompt(50, 900))
            until(lambda: pair.decode.loads()[0]["disaggregation"]["decode_transfer_queue_reqs"], "it sends")
            time.sleep(1.5)
            pair.prefill.signal(signal.SIGSTOP)
            try:
                await_full_pools(pair.decode)
            finally:
                pair.prefill.signal(signal.SIGCONT)
            assert answer.result()[0] != 200
        assert "PEER_LOST" in pair.decode.log.read_text()
        await_full_pools(pair.prefill)
        self.check(servers, prompt(51, 150))


@pytest.mark.parametrize("shape", SHAPES)
def test_other_shapes_equal_transformers(shape, tmp_path):
    settings, prefill, decode = SHAPES[shape]
    folder = models.with_random_weights(tmp_path / "model", **settings)
    # SGLang then retracts a running request every few steps.
    decode = decode | {"SGLANG_TEST_RETRACT": "1"} if shape == "tp2-tp1" else decode
    with Deployment(folder, tmp_path, prefill, decode, **SETTINGS) as pair:
        for seed in (0, 0):  # The second round finds its prompts cached.
            batch = [prompt(seed + each, length) for each, length in enumerate((1, 16, 47, 56, 130, 300))]
            answers = pair.router.generate(batch, **LOGPROBS)
            for tokens, answer in zip(batch, answers, strict=True):
                check_against_transformers(folder, tokens, answer)
            if "SGLANG_TEST_RETRACT" in decode:
                assert any(each["meta_info"]["num_retractions"] for each in answers)
            cancel_under_load(pair.router, 100)
            await_full_pools(pair.prefill, pair.decode)


def test_servers_swap_roles_and_drain_when_they_are_stopped(tmp_path):
    def check(router, seed):
        tokens = prompt(seed, 150)
        answer = router.generate(tokens, logprob_start_len=0, **LOGPROBS)
        check_against_transformers(folder, tokens, answer)
        # The router takes the prompt's logprobs from prefill's answer.
        expected = models.next_logprobs(folder, tokens[:1], tokens[1:])[range(149), tokens[1:]]
        got = [each[0] for each in answer["meta_info"]["input_token_logprobs"][1:]]
        assert got == pytest.approx(expected.tolist(), abs=2e-3)

    def switch(prefill, decode):
        await_full_pools(prefill, decode)
        for role, server in ("prefill", prefill), ("decode", decode):
            status, body = server.post("pd_role_switch", {"new_role": role, "decode_cuda_graph_memory_gb": 0})
            assert status == 200 and body["success"], body

    folder = models.with_random_weights(tmp_path / "model")
    options = (
        "--enable-pd-role-switch --admin-api-key test --disaggregation-decode-retraction-backup cpu_tensor "
        "--enable-metrics"
    )
    with Deployment(folder, tmp_path, options=options, **SETTINGS) as pair:
        pair.prefill.headers = pair.decode.headers = {"Authorization": "Bearer test"}
        check(pair.router, 1)
        switch(pair.decode, pair.prefill)
        with Router(pair.decode, pair.prefill, tmp_path / "swapped.log") as router:
            router.await_start()
            check(router, 2)
        for server, old, new in (pair.prefill, "send", "load"), (pair.decode, "load", "send"):
            for name in "peers", "model_info":
                assert [counted(server, name, direction=each) for each in (old, new)] == [0, 1]
        switch(pair.prefill, pair.decode)
        check(pair.router, 3)
        for server in pair.prefill, pair.decode:
            server.process.terminate()
        for server in pair.prefill, pair.decode:
            server.process.wait(60)
            assert server.log.read_text().count("pdfsm has drained its transfers") == 3


def test_padded_heads_are_refused_and_never_answered_wrongly(tmp_path):
    with Deployment(models.download(), tmp_path, parallel("tp"), **SETTINGS) as pair:
        status, body = pair.router.ask(prompt(1, 40))
        assert status != 200 and "LAYOUT_MISMATCH" in str(body), body
        assert re.search(r"cannot map their caches.*3 KV heads padded to 4", pair.decode.log.read_text())
        await_full_pools(pair.prefill, pair.decode)


def test_without_the_plugin_the_server_does_not_start(tmp_path):
    with Server(models.download(), tmp_path / "log", "prefill", SGLANG_PLUGINS="another") as server:
        assert server.process.wait() != 0
    assert "invalid choice: 'pdfsm'" in server.log.read_text()


def test_a_retracted_request_is_prefilled_again(tmp_path):
    tokens, decode = prompt(6, 40), {"options": "--admin-api-key test"}  # Only an administrator may pause.
    with Deployment(models.download(), tmp_path, decode=decode, **SETTINGS) as pair:
        pair.decode.headers = {"Authorization": "Bearer test"}
        expected = list(pair.router.tokens(tokens, 40))
        stream = pair.router.tokens(tokens, 40)
        first = [next(stream), next(stream)]
        assert pair.decode.post("pause_generation", {"mode": "retract"})[0] == 200
        before = pair.prefill.loads()[0]["total_received_reqs"]
        assert pair.decode.post("continue_generation", {})[0] == 200
        assert [*first, *stream] == expected
        until(lambda: pair.prefill.loads()[0]["total_received_reqs"] > before, "prefill is asked", 10)
