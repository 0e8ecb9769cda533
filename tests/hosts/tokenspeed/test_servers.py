"""The plugin inside whole TokenSpeed servers on a CPU: `tools/run tokenspeed`.

Logprobs, and every value that lands in decode's cache, must equal those of transformers.
"""

import os
import re
import signal
import subprocess
import sys
import urllib.request

import pytest
import torch
from safetensors.torch import load_file, save_file

from pdfsm.hosts.tokenspeed.plugin import PROVEN_MODEL_TYPES
from tests.hosts.tokenspeed.pairs import (
    SETTINGS,
    Pair,
    ask,
    eventually,
    failure,
    new_room,
    parallel,
    prompt,
    started,
)
from tools.engines.process import free_port
from tools.tokenspeed import models

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(900)]
slow = pytest.mark.skipif(
    os.environ.get("TEST_TOKENSPEED_SERVERS") != "all", reason="run tools/run tokenspeed all"
)

LAYER_BYTES = 2 * 2 * 32 * 2
"""Of one token."""
NAN_TOKEN = 245
LATENT_PAGES = {"prefix_granularity": 64, "chunked_prefill_size": 64}
STATE_PAGES = {"prefix_granularity": 128, "chunked_prefill_size": 128, "max_total_tokens": 2048}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = models.save(tmp_path_factory.mktemp("llama"), "llama")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][NAN_TOKEN] = torch.nan
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def stop(server):
    """As the supervisor of a headless TokenSpeed does, but to one rank only."""
    schedulers = server.call("schedulers")
    os.kill(schedulers[-1], signal.SIGTERM)
    return lambda: eventually(
        lambda: server.log().count("Scheduler exiting") == len(schedulers), "every rank has stopped"
    )


def await_request(server):
    eventually(lambda: not server.is_idle() and server.load(), "the request has arrived")


class TestOneRankEach:
    """The last two tests stop the servers."""

    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, launcher, llama):
        watched = SETTINGS | {"PDFSM_METRICS_PORT": str(port := free_port())}
        with started(launcher, llama, {"enable_nan_detection": True}, {"env": watched}) as pair:
            pair.metrics_url = f"http://127.0.0.1:{port}/metrics"
            for side in pair.sides:
                side.call("metrics")
            yield pair

    def test_plain_and_chunked_prompts(self, pair):
        pair.check(prompt(1), prompt(16), prompt(33), prompt(70))
        assert pair.loaded_bytes() == 120 * 2 * LAYER_BYTES
        assert pair.prefill.counted("transfers_total", direction="send", outcome="done") == 4

    def test_only_what_decode_lacks_is_moved_and_prefill_caches_its_prompt(self, pair):
        pair.check(first := prompt(32))
        before, answers = pair.loaded_bytes(), pair.ask(longer := first + prompt(9))
        assert pair.assert_served(answers, longer)["cached_tokens"] == 32
        assert answers[0].result()["meta_info"]["cached_tokens"] == 32
        assert pair.loaded_bytes() - before == 9 * 2 * LAYER_BYTES

    def test_a_layer_leaves_while_the_next_is_computed(self, pair):
        def moved():
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(pair.metrics_url) as reply:
                return float(re.search(r"^pdfsm_moved_bytes_total\S* (.*)$", reply.read().decode(), re.M)[1])

        before = moved()
        with pair.held(1):
            answers = pair.ask(tokens := prompt(20))
            eventually(lambda: moved() > before, "the first layer has landed")
            assert moved() - before == 20 * LAYER_BYTES
        pair.assert_served(answers, tokens)

    def test_the_scheduler_swaps_no_page_before_decode_has_it(self, pair):
        """A cached prompt's last page is computed again, and then swapped for the cached one."""
        pair.check(tokens := prompt(16))
        [scheduler], room = pair.decode.call("schedulers"), new_room()
        swapped = pair.prefill.folder / f"swapped.{room}"
        with pair.held(0) as reached:
            answers = pair.ask(tokens, room)
            reached()
            os.kill(scheduler, signal.SIGSTOP)
        try:
            eventually((pair.prefill.folder / f"committed.{room}").exists, "the pass is over")
            assert not any(pair.prefill.call("is_paused") for _ in range(3))
            assert not swapped.exists()
        finally:
            os.kill(scheduler, signal.SIGCONT)
        pair.assert_served(answers, tokens)
        assert swapped.exists()

    @pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
    def test_a_cancel_before_the_other_side_comes(self, pair, side):
        room, tokens, first, second = new_room(), prompt(20), pair.sides[side], pair.sides[1 - side]
        before = first.counted("transfers_total", outcome="cancelled")
        pair.ask(tokens, room, [first])
        await_request(first)
        first.call("abort", rid=str(room))
        eventually(lambda: first.counted("transfers_total", outcome="cancelled") > before, "it has ended")
        assert "cancelled" in failure(*pair.ask(tokens, room, [second]))
        pair.await_idle()

    def test_a_cancel_on_decode_during_the_pass(self, pair):
        with pair.held(1) as reached:
            answers = pair.ask(prompt(20), room := new_room())
            reached()
            pair.decode.call("abort", rid=str(room))
            eventually(pair.decode.is_idle, "decode's blocks are back")
        assert "cancelled" in failure(answers[0])
        pair.await_idle()

    def test_a_cancel_on_prefill_between_chunks(self, pair):
        with pair.held(1) as reached:
            answers = pair.ask(prompt(100), room := new_room())
            reached()
            pair.prefill.call("abort", rid=str(room))
        assert "cancelled" in failure(answers[1])
        pair.await_idle()

    def test_a_client_of_one_token_hears_of_a_failure(self, pair):
        with pair.held(1) as reached:
            answers = pair.ask(prompt(20), room := new_room(), new_tokens=1)
            reached()
            pair.decode.call("abort", rid=str(room))
            eventually(pair.decode.is_idle, "decode's blocks are back")
        assert "PEER_ABORTED" in failure(answers[0])

    def test_another_prompt_in_the_room_is_refused(self, pair):
        room = new_room()
        answers = [pair.ask(prompt(20), room, [side])[0] for side in pair.sides]
        assert all("REQUEST_MISMATCH" in failure(each) for each in answers)
        pair.await_idle()

    @pytest.mark.parametrize("room", [None, -1])
    def test_a_bad_room_fails_its_request_alone(self, pair, room):
        for side in pair.sides:
            assert "bootstrap_room" in failure(ask(side, prompt(5), pair.prefill.bootstrap_port, room))
        pair.await_idle()

    def test_kv_with_nan_is_not_decoded(self, pair):
        assert all("NaN" in failure(each) for each in pair.ask([*prompt(5), NAN_TOKEN]))
        pair.await_idle()

    def test_the_id_follows_an_update(self, pair, tmp_path):
        def update(side, model, version, **options):
            side.call("update_weights", path=str(model), version=version, **options)

        newer, tokens = models.save(tmp_path, "llama", seed=1), prompt(20)
        [answer] = pair.ask(tokens, sides=[pair.prefill])
        await_request(pair.prefill)
        update(pair.prefill, newer, "2", flush_cache=False)
        assert "updated while it was in flight" in failure(answer)
        assert all("the models differ in weights" in failure(each) for each in pair.ask(tokens))
        pair.await_idle()

        pair.decode.call("pause", mode="wait")
        answers = pair.ask(tokens)
        await_request(pair.decode)
        update(pair.decode, newer, "2")
        pair.decode.call("resume")
        pair.assert_served(answers, tokens, model=newer)
        pair.await_idle()
        for side in pair.sides:
            update(side, pair.decode.model, "default")

    def test_a_stopping_server_finishes_its_transfers_and_refuses_new_ones(self, pair):
        with pair.held(1) as reached:
            answers = pair.ask(prompt(20), new_tokens=1)
            reached()
            stopped = stop(pair.decode)
            eventually(lambda: "pdfsm drains 1 transfers" in pair.decode.log(), "it drains")
            assert "draining" in failure(*pair.ask(prompt(5), sides=[pair.decode]))
        assert all(each.result()["meta_info"]["finish_reason"]["type"] == "length" for each in answers)
        stopped()

    def test_a_prefill_that_dies_fails_decode_s_request(self, pair, launcher, llama):
        with launcher.start(llama, "decode", SETTINGS) as decode:
            with pair.held(1) as reached:
                _, answer = Pair(pair.prefill, decode).ask(prompt(20))
                reached()
                pair.prefill.kill()
            assert "PEER_LOST" in failure(answer)
            eventually(decode.is_idle, "every block is back")


def test_stages_agree_on_successes_failures_and_stopping(launcher, llama):
    with started(launcher, llama, parallel(tp=2, stages=2), env={"PDFSM_TRANSPORT": "tcp"}) as pair:
        pair.check(prompt(70), prompt(5))
        [answer] = pair.ask(tokens := prompt(20), room := new_room(), [pair.prefill])
        pair.ask(tokens[::-1], room, [pair.decode])
        assert "REQUEST_MISMATCH" in failure(answer)
        pair.await_idle()
        [answer] = pair.ask(tokens, room := new_room(), [pair.prefill])
        await_request(pair.prefill)
        stopped = stop(pair.prefill)
        eventually(lambda: pair.prefill.log().count("pdfsm drains 1 ") == 4, "every rank drains")
        pair.assert_served([answer, *pair.ask(tokens, room, [pair.decode])], tokens)
        stopped()
        assert "hit an exception" not in pair.prefill.log()


def test_a_draft_s_kv_and_candidates(launcher, tmp_path):
    model, draft = models.save(tmp_path, "llama", num_hidden_layers=4), models.save_draft(tmp_path / "draft")
    options = {"speculative_algorithm": "EAGLE3", "speculative_num_steps": 2}
    with started(launcher, model, parallel(tp=2), speculative_draft_model_path=str(draft), **options) as pair:
        pair.check(prompt(40), draft=draft)


def test_sliding_windows_to_more_ranks_than_heads(launcher, tmp_path):
    windows = {
        "use_sliding_window": True,
        "sliding_window": 17,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    model = models.save(tmp_path, "qwen3", num_key_value_heads=1, **windows)
    with started(launcher, model, {"disaggregation_layerwise_interval": 0}, parallel(tp=2)) as pair:
        pair.check(prompt(48), prompt(55))


@pytest.mark.parametrize(
    ("kind", "prefill", "decode", "length"),
    [
        ("nemotron_h", 2, 1, 12),
        pytest.param("nemotron_h", 1, 2, 135, marks=slow),
        pytest.param("qwen3_5", 1, 2, 135, marks=slow),
    ],
)
def test_state_between_unequal_tp(launcher, tmp_path, kind, prefill, decode, length):
    with started(
        launcher, models.save(tmp_path, kind), parallel(prefill), parallel(decode), **STATE_PAGES
    ) as pair:
        pair.check(prompt(length))


@pytest.mark.parametrize(
    "kind",
    [pytest.param(each, marks=[slow] * (each != "deepseek_v3")) for each in sorted(PROVEN_MODEL_TYPES)],
)
def test_each_type_that_pairs_with_other_engines(launcher, tmp_path, kind):
    with started(launcher, models.save(tmp_path, kind), parallel(tp=2), **LATENT_PAGES) as pair:
        pair.check(prompt(20 if kind == "deepseek_v3" else 70))  # Its kernels take the interpreter long.


def test_blocks_that_dcp_deals_to_prefill_s_ranks(launcher, tmp_path):
    command = [sys.executable, "-m", "tests.hosts.tokenspeed.sharded_prefill", tmp_path / "store"]
    subprocess.run(command, env=launcher.environment, check=True)


@slow
def test_dp_groups(launcher, llama):
    groups = {"data_parallel_size": 2, "world_size": 2}
    with started(launcher, llama, {"load_balance_method": "round_robin"}, **groups) as pair:
        tokens = prompt(20)
        for room in 1 << 40, (1 << 40) + 1:
            pair.assert_served(pair.ask(tokens, room), tokens)
