"""Speculative decoding. A draft's layers are checked like the model's, and show in `wrong_drafts`."""

import pytest

pytest.importorskip("vllm.v1", reason="this needs vLLM: tools/run vllm newest")

from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers

from tests.hosts.vllm.model_stand_in import Layer
from tests.hosts.vllm.pairs import DENSE, MODELS, check_serving, ranks, save_model, serve

pytest_plugins = ["tests.hosts.vllm.pairs"]
DRAFT = Layer(is_draft=True)


@pytest.fixture
def drafting(tmp_path):
    def drafting(method="eagle", layers=DENSE, draft=DRAFT):
        model = str(save_model(tmp_path / "draft", num_hidden_layers=1))
        config = {"method": method, "model": model, "num_speculative_tokens": 2}
        return {"layers": [*layers, draft], "speculative_config": config, "async_scheduling": False}

    return drafting


def check_drafts(prefill, decode, computed=1):
    """With a draft, vLLM drops the last block of a prefix hit, so only a load spares decode the work."""
    prompts = [range(5), range(100, 140), range(200, 264), range(300, 401), range(300, 430), range(200, 265)]
    assert [serve(prefill, decode, str(at), each) for at, each in enumerate(prompts)] == [computed] * 6
    assert not decode.wrong_drafts


@pytest.mark.parametrize(
    ("method", "model", "senders"),
    [("eagle", "dense", 2), ("draft_model", "dense", 1), ("eagle", "window", 1)],
)
def test_the_draft_s_kv_arrives_with_the_model_s(start, drafting, method, model, senders):
    check_drafts(*start(prefill=ranks(senders), **drafting(method, MODELS[model])))


def test_decode_computes_the_tokens_whose_draft_kv_prefill_could_only_guess(start, drafting, monkeypatch):
    """As with several MTP modules."""
    monkeypatch.setattr(VllmConfig, "num_prefill_lookahead_tokens", 3)
    check_drafts(*start(**drafting()), computed=2)


@pytest.mark.skipif(not hasattr(managers, "DFlashSlidingWindowManager"), reason="it has no such manager")
def test_a_draft_that_keeps_only_the_prompt_s_tail(start, drafting):
    check_drafts(*start(**drafting(draft=Layer("dflash", is_draft=True))))


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_one_side_alone_has_a_draft(start, drafting, side):
    prefill, decode = start(**{side: drafting()})
    check_serving(prefill, decode)
    assert bool(decode.wrong_drafts) == (side == "decode")
