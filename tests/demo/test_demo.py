"""The demo as a user runs it: real processes, real transports, and the tokens of an ordinary generation."""

import json
import os
import subprocess
import sys

import pytest
from PIL import Image

DEMO = [sys.executable, "-m", "pdfsm", "demo"]
FLOAT32_BYTES = 4
TINY_TOKEN_BYTES = 2 * 4 * 12 * 16 * FLOAT32_BYTES  # K and V, layers, heads, dim
SMOLLM2_TOKEN_BYTES = 2 * 30 * 3 * 64 * FLOAT32_BYTES


def demo(*arguments, **environment):
    return subprocess.run([*DEMO, *arguments], capture_output=True, text=True, env=os.environ | environment)


def matching_report(result):
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["match"] is True
    for answer in report["requests"]:
        assert answer["tokens"] == answer["reference_tokens"]
        assert len(set(answer["tokens"])) > 3
        assert answer["logprob_error"] < 1e-3
    # The first token comes from prefill, and each later one costs decode one position: never the prompt.
    assert report["decode_tokens_run"] == sum(len(answer["tokens"]) - 1 for answer in report["requests"])
    return report


def prompt_tokens(report):
    return sum(answer["prompt_tokens"] for answer in report["requests"])


@pytest.mark.parametrize("transport", ["local", pytest.param("mooncake", marks=pytest.mark.mooncake)])
def test_tokens_match(transport):
    prompts = ["x", "exactly 16 bytes", "Grüße, 世界! " * 9]
    flags = [f"--prompt={prompt}" for prompt in prompts]
    report = matching_report(demo("--model=tiny", f"--transport={transport}", "--json", *flags))
    assert report["transport"] == transport
    assert [answer["prompt"] for answer in report["requests"]] == prompts
    assert report["bytes_moved"] == len("".join(prompts).encode()) * TINY_TOKEN_BYTES


def test_zeroed_cache_changes_the_tokens_and_fails_the_demo():
    result = demo("--model=tiny", "--zero-kv", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["match"]) == (1, False)
    for answer in report["requests"]:
        assert answer["tokens"][0] == answer["reference_tokens"][0]
        assert answer["tokens"][1:] != answer["reference_tokens"][1:]


def test_unequal_ranks_layerwise_show_their_heads_and_states():
    result = demo(
        "--model=tiny",
        "--prefill-tp=2",
        "--decode-tp=3",
        "--layerwise",
        "--prompt=a\x1b[2Jü",
        PYTHONIOENCODING="ascii",
    )
    assert result.returncode == 0, result.stderr
    assert "KV heads 0-5 | 6-11" in result.stdout
    assert "KV heads 0-3 | 4-7 | 8-11" in result.stdout
    for state in ("Bootstrapping", "Bootstrapped", "Transferring", "Success"):
        assert result.stdout.count(state) == 2
    assert "\nMATCH" in result.stdout
    assert r"a\x1b[2J\xfc" in result.stdout


@pytest.mark.hub
def test_smollm2_from_three_ranks_to_one():
    report = matching_report(
        demo("--prefill-tp=3", "--layerwise", "--prompt=What is the capital of France?", "--json")
    )
    assert report["model"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert (report["prefill_heads"], report["decode_heads"]) == ([[0], [1], [2]], [[0, 1, 2]])
    assert report["bytes_moved"] == prompt_tokens(report) * SMOLLM2_TOKEN_BYTES
    assert "Paris" in report["requests"][0]["text"]


@pytest.mark.hub
def test_smollm2_from_four_stages_to_two():
    report = matching_report(demo("--prefill-pp=4", "--decode-pp=2", "--max-new-tokens=12", "--json"))
    assert [len(each) for each in report["prefill_layers"] + report["decode_layers"]] == [7, 8, 7, 8, 15, 15]
    assert report["bytes_moved"] == prompt_tokens(report) * SMOLLM2_TOKEN_BYTES


def test_stages_with_ranks_of_their_own_send_layer_by_layer():
    flags = "--prefill-pp=3", "--prefill-tp=2", "--decode-pp=2", "--decode-tp=3", "--layerwise"
    report = matching_report(demo("--model=tiny", "--max-new-tokens=12", "--json", *flags))
    assert (report["prefill_layers"], report["decode_layers"]) == ([[0], [1], [2, 3]], [[0, 1], [2, 3]])
    assert report["bytes_moved"] == prompt_tokens(report) * TINY_TOKEN_BYTES


def test_without_a_hub_an_image_goes_through_three_stages_of_the_tiny_model(tmp_path):
    Image.radial_gradient("L").save(tmp_path / "picture.png")
    result = demo(
        f"--image={tmp_path / 'picture.png'}",
        "--prompt=What is this?",
        "--prompt=And now?",
        "--json",
        HF_HUB_OFFLINE="1",
        HF_HUB_CACHE=str(tmp_path / "empty"),
    )
    report = matching_report(result)
    assert "no model hub" in result.stderr
    assert report["model"] == "tiny"
    assert report["embedding_bytes_moved"] == 2 * 16 * 96 * FLOAT32_BYTES  # requests, rows, hidden
