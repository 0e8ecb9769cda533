"""Real vLLM servers behind the real vllm-router: `tools/run vllm`."""

import base64
import concurrent.futures
import io
import json
import os
import re
import uuid

import pytest
import torch

from tools.engines import models
from tools.engines.models import prompt
from tools.engines.process import free_port, until
from tools.engines.vllm_servers import BLOCK_SIZE, Deployment, Router, Server, connector

pytestmark = [pytest.mark.opt_in, pytest.mark.hub, pytest.mark.timeout(1800)]

# Far above the tests' patience, so that whatever ends does so because it was told, not because time ran out.
SETTINGS = {"claim_timeout_s": 3600, "bootstrap_timeout_s": 3600, "verify": True}
SECRET = {"PDFSM_SECRET": "shared"}
HYBRID = {
    "kind": "qwen3_next",
    "head_dim": 64,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
CHUNKED = {
    "kind": "llama4_text",
    "head_dim": 32,
    "attention_chunk_size": 64,
    "no_rope_layer_interval": 2,
    "interleave_moe_layer_step": 8,
    "intermediate_size_mlp": 512,
    "pad_token_id": 0,
}
# The CPU build makes the tensors that pass between stages only in a warm-up.
WARM_UP = '--no-enforce-eager --compilation-config {"mode":2,"backend":"eager"}'
NGRAM = '--speculative-config {"method":"ngram","num_speculative_tokens":3,"prompt_lookup_max":3}'
# The model's settings, both sides' options, prefill's own, and how many tokens decode does not load.
SHAPES = {
    "tp2": ({}, "", "--tensor-parallel-size 2", 0),
    "dp2": ({}, "", "--data-parallel-size 2", 0),
    "window-pp2": (models.WINDOWED, "", f"--pipeline-parallel-size 2 {WARM_UP}", 1),
}


@pytest.fixture(scope="module", autouse=True)
def installed():
    if "TEST_VLLM_SERVERS" not in os.environ:
        pytest.skip("this needs vLLM: run tools/run vllm")


def side(role, options="", policy="fail", **settings):
    return {"transfer": connector(role, policy, **(SETTINGS | settings)), "options": options}


def await_free_blocks(pair):
    until(lambda: pair.prefill.is_idle() and pair.decode.is_idle(), "every block is back")


def check(pair, prompts, loaded_tokens, router=None, **fields):
    """Serves the prompts at once, and returns how often decode preempted one."""
    router, decode = router or pair.router, pair.decode
    before, preempted = decode.loaded_tokens(), decode.metric("vllm:num_preemptions_total")
    with concurrent.futures.ThreadPoolExecutor(len(prompts)) as pool:
        got = list(pool.map(lambda each: router.generate(each, **fields), prompts))
        preemptions = decode.metric("vllm:num_preemptions_total") - preempted
        assert decode.loaded_tokens() - before == loaded_tokens
        assert got == list(pool.map(lambda each: decode.alone(each, **fields), prompts))
    assert len({tuple(tokens) for tokens in got}) == len(prompts), "the answers do not depend on the prompts"
    await_free_blocks(pair)
    return preemptions


class TestSmolLM2:
    """The last test kills prefill."""

    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, tmp_path_factory):
        logs, port = tmp_path_factory.mktemp("vllm"), free_port()
        prefill = side("kv_producer", port=port)
        decode = side("kv_consumer", "--num-gpu-blocks-override 13", trust_transfer_id=True)
        with (
            Deployment(models.download(), logs, prefill, decode, **SECRET) as pair,
            Router(pair.prefill, pair.decode, logs / "pairing.log", "mooncake", port) as pair.pairing_router,
        ):
            pair.pairing_router.await_start()
            pair.bootstrap_url = f"http://127.0.0.1:{port}"
            yield pair

    def test_greedy_tokens_equal_one_engine_after_a_chunked_prefill(self, pair):
        check(pair, [prompt(1, 200)], 200)

    def test_prefix_hits_load_only_what_decode_lacks(self, pair):
        check(pair, [prompt(2, 2 * BLOCK_SIZE + 5)], 2 * BLOCK_SIZE + 5)
        check(pair, [prompt(2, 2 * BLOCK_SIZE) + prompt(3, 40)], 40)
        shared = prompt(2, 2 * BLOCK_SIZE + 1)
        pair.decode.generate(shared, 1)
        check(pair, [shared], 0)

    def test_concurrent_and_streamed_requests(self, pair):
        lengths = [7, BLOCK_SIZE, BLOCK_SIZE + 1, 50, 2 * BLOCK_SIZE, 150]
        check(pair, [prompt(10 + seed, length) for seed, length in enumerate(lengths)], sum(lengths))
        assert list(pair.router.tokens(prompt(9, 40))) == pair.decode.alone(prompt(9, 40))

    def test_preempted_requests_still_match(self, pair):
        assert check(pair, [prompt(40 + seed, 50) for seed in range(6)], 300, new_tokens=24) > 0

    @pytest.mark.parametrize("router", ["router", "pairing_router"])
    def test_every_sample_of_every_prompt_is_loaded(self, pair, router):
        prompts, before = (
            [prompt(20 + len(router) + at, 20 + at) for at in range(2)],
            pair.decode.loaded_tokens(),
        )
        got = getattr(pair, router).choices(prompts, n=2, temperature=1, top_k=1)
        assert pair.decode.loaded_tokens() - before == 2 * (20 + 21)
        assert got == [pair.decode.alone(each) for each in prompts for _ in range(2)]
        await_free_blocks(pair)

    def test_both_engines_called_at_once(self, pair):
        tokens, pairing, before = (
            prompt(60, 200),
            {"transfer_id": uuid.uuid4().hex},
            pair.decode.loaded_tokens(),
        )
        source = {"do_remote_prefill": True, "remote_bootstrap_addr": pair.bootstrap_url, **pairing}
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            answer = pool.submit(pair.decode.generate, tokens, kv_transfer_params=source)
            pair.prefill.prefill(tokens, kv_transfer_params={"do_remote_decode": True, **pairing})
            assert answer.result() == pair.decode.alone(tokens)
        assert pair.decode.loaded_tokens() - before == 200

    def test_figures_appear_in_the_log_and_the_metrics(self, pair):
        check(pair, [prompt(61, 40)], 40)
        for server, direction in (pair.prefill, "send"), (pair.decode, "load"):
            assert server.metric("vllm:pdfsm_transfers_total", direction=direction, outcome="done")
            assert not server.metric("vllm:pdfsm_transfers_total", outcome="failed")
            assert server.metric("vllm:pdfsm_bytes_total", direction=direction) >= 40 * 30 * 2 * 3 * 64 * 4
            until(lambda log=server.log: "KV Transfer metrics: pdfsm" in log.read_text(), "vLLM logs them")
            assert re.search(r"INFO \d\d-\d\d [\d:]+ .*linked to .* by local", server.log.read_text())

    def test_a_request_that_decode_rejects_frees_the_blocks_of_prefill(self, pair):
        params = pair.prefill.prefill(prompt(21, 40))
        assert not pair.prefill.is_idle()
        assert pair.decode.ask(prompt(21, 40), 5000, kv_transfer_params=params)[0] == 400
        await_free_blocks(pair)

    def test_another_prompt_forged_parameters_and_a_repeated_call_fail_alone(self, pair):
        def status(seed, params):
            return pair.decode.ask(prompt(seed, 40), kv_transfer_params=params, cache_salt=uuid.uuid4().hex)[
                0
            ]

        assert status(23, pair.prefill.prefill(prompt(22, 40))) == 500
        params = pair.prefill.prefill(prompt(24, 40))
        assert [status(24, each) for each in (params | {"remote_port": 9}, params, params)] == [500, 200, 500]
        log = pair.decode.log.read_text()
        assert "request_mismatch" in log and "has signed them" in log and "has freed its blocks" in log
        check(pair, [prompt(25, 40)], 40)

    def test_killing_prefill_fails_the_load_and_decode_lives_on(self, pair):
        params = pair.prefill.prefill(prompt(30, 70))
        pair.prefill.kill()
        assert pair.decode.ask(prompt(30, 70), kv_transfer_params=params)[0] == 500
        until(pair.decode.is_idle, "every block is back")
        assert pair.decode.generate(prompt(31, 20)) == pair.decode.alone(prompt(31, 20))


@pytest.mark.parametrize("shape", SHAPES)
def test_other_shapes_equal_one_engine(shape, tmp_path):
    settings, options, own, withheld = SHAPES[shape]
    folder = models.with_random_weights(tmp_path / "model", **settings)
    prefill = side("kv_producer", f"{options} {own}", transport="tcp")
    prefill |= {"VLLM_CPU_CI_ENV": "0"} if WARM_UP in own else {}
    with Deployment(folder, tmp_path, prefill, side("kv_consumer", options, transport="tcp")) as pair:
        for seed, length in enumerate((7, 33, 71, 72, 200)):
            check(pair, [prompt(seed, length)], length - withheld, new_tokens=6)


def test_chunked_local_attention_and_prompt_logprobs_equal_one_engine(tmp_path):
    def scores(server, **fields):
        _, body = server.ask(prompt(9, 150), 2, prompt_logprobs=2, **fields)
        rows = body["choices"][0]["prompt_logprobs"][1:]
        return {(at, token): each["logprob"] for at, row in enumerate(rows) for token, each in row.items()}

    folder = models.with_random_weights(tmp_path / "model", **CHUNKED)
    with Deployment(folder, tmp_path, side("kv_producer"), side("kv_consumer")) as pair:
        for seed, length in enumerate((7, 64, 65, 129, 200)):
            check(pair, [prompt(seed, length)], length - 1, new_tokens=6)
        params, before = pair.prefill.prefill(prompt(9, 150), prompt_logprobs=2), pair.decode.loaded_tokens()
        got = scores(pair.decode, kv_transfer_params=params)
        assert pair.decode.loaded_tokens() - before == 149
        assert len(got) >= 2 * 149 and got == pytest.approx(scores(pair.decode), abs=1e-3)
        await_free_blocks(pair)


def test_a_hybrid_model_gives_the_logprobs_of_one_engine(tmp_path):
    """Here a decode step rounds otherwise than a prefill, so one engine also takes a step."""

    def best(server, tokens, steps, **fields):
        _, body = server.ask(tokens, steps, logprobs=3, return_tokens_as_token_ids=True, **fields)
        return dict(
            sorted(body["choices"][0]["logprobs"]["top_logprobs"][-1].items(), key=lambda each: -each[1])[:3]
        )

    folder = models.with_random_weights(tmp_path / "model", **HYBRID)
    options = "--dtype bfloat16 --no-enable-prefix-caching"
    with Deployment(folder, tmp_path, side("kv_producer", options), side("kv_consumer", options)) as pair:
        for seed, length in enumerate(lengths := (7, 33, 71, 129, 200)):
            *tokens, last = prompt(seed, length)
            expected = best(pair.decode, tokens, 2, allowed_token_ids=[last])
            assert best(pair.router, [*tokens, last], 1) == pytest.approx(expected, abs=0.01)
        assert pair.decode.loaded_tokens() == sum(lengths) - len(lengths)
        await_free_blocks(pair)


def test_speculation_lora_embeddings_and_a_second_turn_inside_a_multi_connector(tmp_path):
    def multi(role):
        children = [connector(role, **SETTINGS, bidirectional_kv_xfer=True, kv_recompute_threshold=8)]
        transfer = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": children}}
        return {"transfer": transfer | {"kv_role": role}}

    def turn(tokens, earlier=None, **fields):
        earlier = {"kv_transfer_params": earlier} if earlier else {}
        params, before = pair.prefill.prefill(tokens, **earlier, **fields), pair.decode.loaded_tokens()
        _, body = pair.decode.ask(tokens, 24, kv_transfer_params=params, **fields)
        assert pair.decode.loaded_tokens() > before
        assert body["choices"][0]["token_ids"] == pair.decode.alone(tokens, 24, **fields)
        return body["choices"][0]["token_ids"], body["kv_transfer_params"]

    folder, adapter = models.with_random_weights(tmp_path / "model"), models.random_lora(tmp_path / "lora")
    options = f"{NGRAM} --enable-lora --lora-modules tuned={adapter} --enable-prompt-embeds"
    with Deployment(folder, tmp_path, multi("kv_producer"), multi("kv_consumer"), options=options) as pair:
        answer, held = turn(prompt(1, 50))
        turn(prompt(1, 50) + answer + prompt(2, 30), held)
        assert pair.prefill.loaded_tokens() >= 50 + 23 - BLOCK_SIZE
        assert turn(prompt(1, 50), model="tuned")[0] != answer
        torch.save(torch.randn(40, 256), saved := io.BytesIO())
        turn(None, prompt_embeds=base64.b64encode(saved.getvalue()).decode())
        assert pair.decode.metric("vllm:pdfsm_transfers_total", direction="load", outcome="done") == 4


def test_an_image_goes_from_the_encoder_to_prefill_to_decode(tmp_path):
    def encoder_cache(role):
        names = {"ec_connector": "PdfsmEncoderConnector", "ec_connector_module_path": "pdfsm.hosts.vllm"}
        config = json.dumps(names | {"ec_role": role, "ec_port": free_port()}, separators=(",", ":"))
        return f"{options} --ec-transfer-config {config}"

    def chat(server, colour, **fields):
        image = {"type": "image_url", "image_url": {"url": models.picture(colour)}}
        content = [image, {"type": "text", "text": "What colour is the circle?"}]
        body = {"model": "model", "messages": [{"role": "user", "content": content}], "temperature": 0}
        status, answer = server.post("v1/chat/completions", body | {"max_tokens": 8} | fields)
        assert status == 200, answer
        return answer

    def through_all(colour, items):
        first = {
            "kv_transfer_params": {"do_remote_decode": True},
            "ec_transfer_params": items,
            "max_tokens": 1,
        }
        params = chat(pair.prefill, colour, **first)["kv_transfer_params"]
        return chat(pair.decode, colour, kv_transfer_params=params)["choices"][0]["message"]["content"]

    model = models.download("HuggingFaceTB/SmolVLM-256M-Instruct")
    options = '--limit-mm-per-prompt {"image":1} --mm-processor-kwargs {"do_image_splitting":false}'
    prefill = side("kv_producer", encoder_cache("ec_consumer")) | {"VLLM_LOGGING_LEVEL": "DEBUG"}
    # vLLM hashes an image together with the model's path, so each engine gets another.
    for name in "encoder", "decode":
        (tmp_path / name).symlink_to(model)
    decode = side("kv_consumer", options) | {"model": tmp_path / "decode"}
    with (
        Server(
            tmp_path / "encoder", tmp_path / "encoder.log", None, encoder_cache("ec_producer"), **SECRET
        ) as encoder,
        Deployment(model, tmp_path, prefill, decode, **SECRET) as pair,
    ):
        encoder.await_start()
        red, blue = (chat(encoder, colour, max_tokens=1)["ec_transfer_params"] for colour in ("red", "blue"))
        answer = through_all("red", red)
        assert "came from its encoder" in pair.prefill.log.read_text() and pair.decode.loaded_tokens() > 64
        assert answer == chat(pair.decode, "red", cache_salt="alone")["choices"][0]["message"]["content"]
        assert "red" in answer.lower()
        encoder.kill()
        assert "blue" in through_all("blue", blue).lower()
        assert "is encoded here" in pair.prefill.log.read_text()
