"""One engine's prefill for the other's decode, in real servers behind real routers: `tools/run mixed`.

Tokens and logprobs must equal those of transformers, which shares no code with either engine.
"""

import concurrent.futures
import contextlib
import itertools
import os
import random
import uuid

import pytest

from pdfsm.engine.proven import MODEL_TYPES
from tools.engines import models
from tools.engines.fleet import MIDDLEWARE, TOP_LOGPROBS, Fleet, body, complete, counted
from tools.engines.models import text
from tools.engines.process import until

pytestmark = [pytest.mark.opt_in, pytest.mark.hub, pytest.mark.timeout(1800)]
slow = pytest.mark.skipif(os.environ.get("TEST_MIXED_SERVERS") != "all", reason="run tools/run mixed all")

# The timeouts are far above the tests' patience, so that whatever ends does so because it was told.
SETTINGS = {"PDFSM_SECRET": "shared", "PDFSM_CLAIM_TIMEOUT_S": "3600", "PDFSM_VERIFY": "1"}
PATIENCE_S = 60
CACHING = "--disaggregation-decode-enable-radix-cache"
MIXED = ["vllm-sglang", "sglang-vllm"]
_seeds = itertools.count(1)


@pytest.fixture(scope="module", autouse=True)
def installed():
    if "TEST_MIXED_SERVERS" not in os.environ:
        pytest.skip("this needs both engines: run tools/run mixed")


class Pair:
    def __init__(self, fleet, prefill, decode):
        self.fleet, self.prefill, self.decode = fleet, prefill, decode

    def router(self, kind="sglang"):
        return self.fleet.router(self.prefill, self.decode, kind)

    def loads(self):
        return counted(self.decode, "transfers_total", direction="load", outcome="done")

    def loaded_bytes(self):
        return counted(self.decode, "bytes_total", direction="load")

    def check(self, prompt, kind="sglang", tolerance=2e-3, **fields):
        """Returns the answers. A decode that had computed the prompt itself would count no load."""
        before = self.loads()
        answers = complete(self.router(kind), prompt, patience_s=PATIENCE_S, **fields)
        for answer in answers:
            expected = models.next_logprobs(self.fleet.model, answer.prompt, answer.tokens)
            wanted = [expected[at, token].item() for at, token in enumerate(answer.tokens)]
            assert answer.logprobs == pytest.approx(wanted, abs=tolerance)
            for got, best in zip(answer.best, expected.topk(TOP_LOGPROBS).values.tolist(), strict=True):
                assert got == pytest.approx(best, abs=tolerance)
            if not fields.get("temperature"):
                assert wanted == pytest.approx(expected.max(-1).values.tolist(), abs=tolerance)
        until(lambda: self.loads() >= before + len(answers), "each has been loaded", PATIENCE_S)
        return answers

    def check_lengths(self, *lengths, **options):
        answers = self.check([text(next(_seeds), each) for each in lengths], **options)
        assert [len(each.prompt) for each in answers] == list(lengths)
        assert self.loaded_bytes() > 0
        self.await_idle()

    def await_idle(self):
        until(lambda: self.prefill.is_idle() and self.decode.is_idle(), "every page is back", PATIENCE_S)

    def refusal(self, kind="sglang", path="v1/completions", **fields):
        status, answer = self.router(kind).post(path, body(text(next(_seeds), 40)) | fields, PATIENCE_S)
        assert status != 200, answer
        self.await_idle()
        return str(answer)

    def kill_under_load(self, victim, survivor):
        def ask(seed):
            return self.router().post("v1/completions", body(text(seed, 220), 30), PATIENCE_S)[0]

        self.check(text(next(_seeds), 20))
        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            before = self.loads()
            statuses = [pool.submit(ask, next(_seeds)) for _ in range(6)]
            until(lambda: self.loads() > before, "the first has been handed over")
            victim.kill()
            assert {each.result() for each in statuses} - {200}
        until(survivor.is_idle, "every page is back", PATIENCE_S)
        assert survivor.process.poll() is None


@contextlib.contextmanager
def small_fleet(folder, model, vllm="", prefill=None, decode=None, **settings):
    """One vLLM server has both roles. `prefill` and `decode` are the settings of SGLang's."""
    with Fleet(models.with_random_weights(folder / "model", **model), folder, **SETTINGS | settings) as fleet:
        both, pairs = fleet.vllm("kv_both", f"{MIDDLEWARE} {vllm}"), {}
        if decode is not None:
            pairs["vllm-sglang"] = Pair(fleet, both, fleet.sglang("decode", **decode))
        if prefill is not None:
            pairs["sglang-vllm"] = Pair(fleet, fleet.sglang("prefill", **prefill), both)
        fleet.await_start()
        yield pairs


class TestSmolLM2:
    """vLLM has blocks of 32, SGLang's prefill pages of 16, and its decode pages of 8. The last test kills."""

    TOKEN_BYTES = 30 * 2 * 3 * 64 * 4

    @pytest.fixture(scope="class")
    @classmethod
    def pairs(cls, tmp_path_factory):
        settings = SETTINGS | {"PDFSM_TRUST_TRANSFER_ID": "1", "SGLANG_RETURN_ORIGINAL_LOGPROB": "1"}
        with Fleet(models.download(), tmp_path_factory.mktemp("mixed"), **settings) as fleet:
            prefills = {"vllm": fleet.vllm("kv_producer"), "sglang": fleet.sglang("prefill")}
            decodes = {
                "vllm": fleet.vllm("kv_consumer"),
                "sglang": fleet.sglang("decode", f"--page-size 8 {CACHING} --admin-api-key test"),
            }
            fleet.await_start()
            yield {f"{a}-{b}": Pair(fleet, prefills[a], decodes[b]) for a in prefills for b in decodes}

    @pytest.fixture(params=MIXED)
    def pair(self, pairs, request):
        return pairs[request.param]

    @pytest.mark.parametrize("name", [*MIXED, "sglang-sglang", "vllm-vllm"])
    def test_plain_and_chunked_prompts(self, pairs, name):
        pairs[name].check_lengths(1, 5, 32, 33, 150)

    def test_the_answer_is_that_of_one_server(self, pairs, pair):
        prompt = text(next(_seeds), 45)
        [alone] = complete(pairs["vllm-vllm"].decode, prompt, 8, cache_salt=uuid.uuid4().hex)
        [answer] = pair.check(prompt, new_tokens=8)
        assert answer.tokens == alone.tokens and answer.logprobs == pytest.approx(alone.logprobs, abs=2e-3)

    def test_only_what_decode_has_not_cached_moves(self, pair):
        shared, moved = text(next(_seeds), 64), []
        for ending in " and so on" * 4, " but then no" * 3:
            before = pair.loaded_bytes()
            [answer] = pair.check(shared + ending)
            moved.append(((pair.loaded_bytes() - before) / self.TOKEN_BYTES, len(answer.prompt)))
        assert moved[0][0] == moved[0][1] and moved[1][0] == moved[1][1] - 64

    def test_a_decode_that_needs_nothing_lets_prefill_finish(self, pairs):
        pair, prompt = pairs["sglang-vllm"], text(next(_seeds), 129)
        complete(pair.decode, prompt, 1)
        before = pair.loaded_bytes()
        pair.check(prompt, new_tokens=1)
        assert pair.loaded_bytes() == before
        pair.await_idle()

    def test_a_streamed_chat(self, pairs, pair):
        def content(server, **fields):
            chat = {"messages": [{"role": "user", "content": question}], "max_tokens": 6, "temperature": 0}
            events = server.stream("v1/chat/completions", {"model": "model"} | chat | fields)
            return [each["choices"][0]["delta"].get("content") or "" for each in events]

        question, before = f"Count on from {next(_seeds)}.", pair.loads()
        parts, alone = content(pair.router()), content(pairs["vllm-vllm"].decode, cache_salt="alone")
        assert "".join(parts) == "".join(alone) and len([*filter(None, parts)]) > 1
        until(lambda: pair.loads() == before + 1, "it has been loaded", PATIENCE_S)

    @pytest.mark.parametrize(
        ("name", "kind"),
        [
            *itertools.product(MIXED, ["sglang", "nixl", "mooncake"]),
            ("sglang-sglang", "sglang"),
            ("sglang-sglang", "nixl"),
        ],
    )
    def test_every_sample_of_every_prompt_behind_each_router(self, pairs, name, kind):
        prompts = [text(next(_seeds), length) for length in (9, 20)]
        answers = pairs[name].check(prompts, kind, new_tokens=2, n=2, temperature=1)
        assert [len(each.prompt) for each in answers] == [9, 9, 20, 20]
        pairs[name].check(text(next(_seeds), 12), kind, new_tokens=2)
        pairs[name].await_idle()

    def test_the_samples_of_a_chat_are_drawn_apart(self, pair):
        chat = {"model": "model", "messages": [{"role": "user", "content": "Say any word."}], "n": 4}
        sampling = {"max_tokens": 1, "temperature": 2, "top_p": 1, "top_k": 1000}
        status, answer = pair.router().post("v1/chat/completions", chat | sampling)
        assert status == 200 and len(answer["choices"]) == 4, answer
        assert len({each["message"]["content"] for each in answer["choices"]}) > 1

    def test_behind_vllm_router_an_answer_may_end_with_its_first_token(self, pairs):
        pair, prompt = pairs["vllm-sglang"], text(next(_seeds), 20)
        [first] = pair.check(prompt, "nixl", new_tokens=1)
        fields = {"stop_token_ids": first.tokens, "ignore_eos": False}
        assert complete(pair.router("nixl"), prompt, **fields)[0].tokens == first.tokens
        assert "before min_tokens" in pair.refusal("nixl", prompt=prompt, min_tokens=2, **fields)

    def test_clients_that_hang_up_leave_nothing_behind(self, pair):
        def impatient(seed):
            patience_s = random.Random(seed).uniform(0.02, 1.5)
            events = pair.router().stream("v1/completions", body(text(seed, 140), 100), patience_s)
            with contextlib.suppress(OSError), contextlib.closing(events):
                next(events)

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(impatient, [next(_seeds) for _ in range(8)]))
        pair.await_idle()
        assert counted(pair.prefill, "transfers_total", outcome="cancelled")
        pair.check_lengths(20)

    @pytest.mark.parametrize("lengths", [(40, 40), (37, 40)])
    def test_a_room_never_gives_another_prompt_s_kv(self, pair, lengths):
        def ask(server, length):
            return server.post("v1/completions", body(text(next(_seeds), length), **room), PATIENCE_S)

        place = "127.0.0.1", pair.prefill.bootstrap_port, random.getrandbits(62) + 1
        room = dict(zip(("bootstrap_host", "bootstrap_port", "bootstrap_room"), place, strict=True))
        before = pair.loaded_bytes()
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            answers = list(pool.map(ask, (pair.prefill, pair.decode), lengths))
        assert answers[1][0] == 500 and "REQUEST_MISMATCH" in str(answers)
        pair.await_idle()
        assert pair.loaded_bytes() == before

    def test_what_vllm_cannot_serve_fails_at_once_with_the_cure(self, pair):
        assert "serves only /v1/completions" in pair.refusal(path="generate", text="Hello")
        assert "beam search" in pair.refusal(use_beam_search=True)
        assert "256 tokens" in pair.refusal(prompt=[text(1, 300), text(2, 300)])

    def test_behind_vllm_router_a_repeated_or_forged_call_fails(self, pairs):
        pair, prompt = pairs["vllm-sglang"], models.prompt(next(_seeds), 20)
        params = pair.prefill.prefill(prompt, logprobs=TOP_LOGPROBS)
        answers = [
            pair.decode.post("v1/completions", body(prompt, kv_transfer_params=each), PATIENCE_S)
            for each in (params | {"remote_port": 9}, params, params)
        ]
        assert [status for status, _ in answers] == [400, 200, 500]
        assert "has signed them" in str(answers[0]) and "has freed its blocks" in str(answers[2])

    def test_behind_vllm_router_the_refusal_of_sglang_s_prefill_reaches_the_client(self, pairs):
        assert "2100 tokens" in pairs["sglang-vllm"].refusal("nixl", prompt=text(1, 2100))

    def test_the_weight_version_is_compared_across_engines(self, pairs):
        def set_version(version):
            assert pair.decode.post("update_weight_version", {"new_version": version})[0] == 200

        pair = pairs["vllm-sglang"]
        pair.decode.headers = {"Authorization": "Bearer test"}
        set_version("step-2")
        assert "the models differ in version" in pair.refusal()
        set_version("default")
        pair.check_lengths(20)

    def test_decode_outlives_its_prefill(self, pair):
        pair.kill_under_load(pair.prefill, pair.decode)


class TestSlidingWindow:
    """The window has 40 tokens. With pages of one token, SGLang's prefill keeps no more than it must."""

    @pytest.fixture(scope="class")
    @classmethod
    def pairs(cls, tmp_path_factory):
        folder, prefill = tmp_path_factory.mktemp("window"), {"options": "--page-size 1"}
        with small_fleet(folder, models.WINDOWED, "", prefill, {}, PDFSM_TRANSPORT="tcp") as pairs:
            yield pairs

    @pytest.mark.parametrize("name", MIXED)
    def test_wherever_the_window_and_the_last_token_fall(self, pairs, name):
        pairs[name].check_lengths(1, 2, 33, 39, 40, 41, 55, 64, 65, 71, 72, 73, 129, 167, 200)

    @pytest.mark.parametrize("name", MIXED)
    def test_prefix_hits(self, pairs, name):
        seed = next(_seeds)
        for length in 96, 96, 97, 103, 170, 135:
            pairs[name].check(text(seed, length))

    @pytest.mark.parametrize("name", MIXED)
    def test_prefill_outlives_its_decode(self, pairs, name):
        pairs[name].kill_under_load(pairs[name].decode, pairs[name].prefill)


def parallel(option, more=""):
    return {"options": f"--{option}-size 2 {more}", "ranks": 2}


QWEN3 = {"kind": "qwen3", "head_dim": 32}
# The CPU build makes the tensors that pass between stages only in a warm-up.
STAGES = '--pipeline-parallel-size 2 --no-enforce-eager --compilation-config {"mode":2,"backend":"eager"}'
# The model, vLLM's options, and the settings of SGLang's prefill and decode.
SHAPES = [
    pytest.param(models.LATENT, "--block-size 16 --max-num-batched-tokens 256", {}, {}, id="mla"),
    pytest.param(QWEN3, "--tensor-parallel-size 2", parallel("pp"), {}, id="pp2-tp2-tp1"),
    pytest.param({}, "", parallel("tp"), parallel("pp"), id="tp2-tp1-pp2", marks=slow),
    pytest.param({}, STAGES, parallel("dp"), parallel("tp"), id="dp2-pp2-tp2", marks=slow),
]


@pytest.mark.parametrize(("model", "vllm", "prefill", "decode"), SHAPES)
def test_other_shapes(model, vllm, prefill, decode, tmp_path):
    warm_up = {"VLLM_CPU_CI_ENV": "0"} if vllm == STAGES else {}
    with small_fleet(tmp_path, model, vllm, prefill, decode, **warm_up) as pairs:
        for pair in pairs.values():
            pair.check_lengths(1, 16, 47, 130, 200)


@slow
@pytest.mark.parametrize("kind", sorted(MODEL_TYPES - {"llama", "qwen3", "gemma2", "deepseek_v3"}))
def test_each_further_model_type_that_counts_as_proven(kind, tmp_path):
    """If one engine can read what the other wrote, both store the same, so one direction will do."""
    with small_fleet(tmp_path, {"kind": kind} | models.SETTINGS.get(kind, {}), decode={}) as pairs:
        pairs["vllm-sglang"].check_lengths(5, 47, 130)


@slow
def test_engines_that_rotate_keys_differently_are_refused(tmp_path):
    """SGLang heeds this key of a Llama's config, and vLLM does not."""
    with small_fleet(tmp_path, {"rope_is_neox_style": False}, decode={}) as pairs:
        assert "only the receiver holds keys whose rotary pairs" in pairs["vllm-sglang"].refusal()
        assert not pairs["vllm-sglang"].loaded_bytes()


@slow
def test_padded_heads_are_refused(tmp_path):
    """Each rank has one head, as if it were a replica. The second rank's is empty."""
    with small_fleet(tmp_path, {"num_key_value_heads": 1}, prefill=parallel("tp")) as pairs:
        pair = pairs["sglang-vllm"]
        pair.refusal()
        assert "1 KV heads padded to 2" in pair.decode.log.read_text() and not pair.loaded_bytes()


def test_what_is_unproven_or_untranslated_is_refused_with_the_cure(tmp_path):
    model = models.with_random_weights(tmp_path / "model", "granite")
    with Fleet(model, tmp_path, **SETTINGS) as fleet:
        pair = Pair(fleet, fleet.vllm("kv_producer", ""), fleet.sglang("decode"))
        fleet.await_start()
        refusal = pair.refusal("nixl")
        assert "granite is unproven across engines" in refusal and "PDFSM_MODEL_ID" in refusal
        assert not pair.loaded_bytes()
        assert MIDDLEWARE in pair.refusal()
