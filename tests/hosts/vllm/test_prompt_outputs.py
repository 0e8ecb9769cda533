"""Prompt logprobs and routed experts. The stand-in model marks each value with its engine."""

import base64

import numpy as np
import pytest

pytest.importorskip("vllm.v1", reason="this needs vLLM: tools/run vllm newest")

from pdfsm.hosts.vllm import _versions
from pdfsm.hosts.vllm._prompt_outputs import OUTPUTS
from tests.hosts.vllm.engine_core import PDFSM, until
from tests.hosts.vllm.model_stand_in import histories
from tests.hosts.vllm.pairs import MODELS, ending, offer, save_model

pytest_plugins = ["tests.hosts.vllm.pairs"]
PROMPT = range(100, 165)
RECOMPUTE = PDFSM | {"kv_load_failure_policy": "recompute"}


def origins(decode, name, top=2):
    """For each of the prompt's rows, who computed it. All else in them must be right."""
    [(ids, logprobs, ranks, *_)] = decode.prompt_logprobs[name]
    assert ids.tolist() == [[token, *range(top)] for token in PROMPT[1:]]
    assert logprobs.tolist() == [
        [-each % 997 - at for at in range(top + 1)] for each in histories(PROMPT)[:-1]
    ]
    return {"prefill" if each else "decode" for each in ranks.tolist()}


@pytest.mark.parametrize(("model", "top"), [("dense", 2), ("window", 0)])
def test_prompt_logprobs_come_from_prefill_and_the_kv_is_loaded(start, model, top):
    prefill, decode = start(MODELS[model])
    decode.add("r", PROMPT, offer(prefill, "r", PROMPT, prompt_logprobs=top), 3, prompt_logprobs=top)
    assert ending("r", decode, prefill) == "length" and decode.computed["r"] == 3
    assert origins(decode, "r", top) == {"prefill"}


@pytest.mark.parametrize(
    "trouble", ["absent", "fewer", "prompt", "short", "token", "type", "weights", "cached"]
)
def test_decode_computes_prompt_logprobs_that_it_cannot_take(start, trouble):
    prefill, decode = start(transfer=RECOMPUTE)
    if trouble == "weights":
        prefill.core.collective_rpc("load_weights", args=(1,))
    decode.add("earlier", PROMPT if trouble == "cached" else PROMPT[:40])
    ending("earlier", decode)
    params = offer(prefill, "r", PROMPT, prompt_logprobs={"absent": None, "fewer": 1}.get(trouble, 2))
    if trouble == "prompt":
        params[OUTPUTS] = offer(prefill, "other", range(65), prompt_logprobs=2)[OUTPUTS]
    beyond = base64.b64encode(np.full((64, 3), 1000, np.int32)).decode()
    params.get(OUTPUTS, {}).update(
        {"short": {"ids": "AAAA"}, "token": {"ids": beyond}, "type": {"ranks": 5}}.get(trouble, {})
    )
    decode.add("r", PROMPT, params, prompt_logprobs=2)
    assert ending("r", decode, prefill) == "length" and origins(decode, "r") == {"decode"}
    until(lambda: "r" not in prefill.core.scheduler.requests, prefill, decode)


@pytest.fixture
def experts(tmp_path, monkeypatch):
    # Until 0.33 it wants a GPU's model runner.
    monkeypatch.setattr("vllm.config.VllmConfig._verify_aux_output_compatibility", lambda _: None)
    moe = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_local_experts": 4}
    return {"folder": save_model(tmp_path / "moe", **moe), "enable_return_routed_experts": True}


@pytest.mark.skipif(_versions.release() < (0, 33), reason="it refuses them")
@pytest.mark.parametrize(("model", "first"), [("dense", 0), ("dense", 20), ("window", 0), ("mamba2", 0)])
def test_routed_experts_come_from_prefill_and_the_kv_is_loaded(start, experts, model, first):
    prefill, decode = start(MODELS[model], **experts)
    for name, prompt in ("r", PROMPT), ("longer", range(100, 190)):
        options = {"routed_experts_prompt_start": first}
        decode.add(name, prompt, offer(prefill, name, prompt, **options), 3, **options)
        assert ending(name, decode, prefill) == "length"
        rows, wanted = np.concatenate(decode.experts[name]), histories([*prompt, *decode.tokens[name][:-1]])
        assert rows[:, 0, 0].tolist() == [each % 251 for each in wanted[first:]]
        if _versions.loads_up_to_experts():
            own = 2 + (model == "mamba2")
            assert (
                decode.computed[name] == 3 and rows[:, 0, 1].tolist() == [1] * (len(rows) - own) + [0] * own
            )


@pytest.mark.skipif(_versions.release() < (0, 33), reason="it refuses them")
def test_routed_experts_of_other_weights_are_not_returned(start, experts):
    prefill, decode = start(transfer=RECOMPUTE, **experts)
    prefill.core.collective_rpc("load_weights", args=(1,))
    decode.add("r", PROMPT, offer(prefill, "r", PROMPT))
    assert ending("r", decode, prefill) == "length"
    assert np.concatenate(decode.experts["r"])[:, 0].tolist() == [
        [each % 251, 0] for each in histories(PROMPT)
    ]


@pytest.mark.skipif(_versions.release() >= (0, 33), reason="it computes what it has no routed experts for")
def test_routed_experts_are_refused_where_vllm_would_load_kv_without_them(engine, experts):
    with pytest.raises(ValueError, match=r"needs vLLM 0\.33"):
        engine("kv_consumer", **experts)
