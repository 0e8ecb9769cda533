"""Fixtures that start vLLM's engine cores, and what a proxy does with a pair of them."""

import logging

import pytest
import torch

from pdfsm.engine import outcomes
from pdfsm.hosts.vllm import _claims, _versions
from tests.engine import checkpoints
from tests.hosts.vllm.engine_core import Engine, until
from tests.hosts.vllm.model_stand_in import Layer

PREFILL = {"do_remote_decode": True}
DENSE = [Layer()] * 4
MLA = Layer("mla", "FLASHMLA")
PACKED = Layer(backend="CPU_ATTN", isa="amx")
TOKEN_BYTES = 4 * 4 * 32 * 4
"""In `DENSE`."""
MODELS = {
    "dense": DENSE,
    "fp8": [Layer(dtype=torch.uint8)] * 2,
    "window": [Layer("window"), Layer()] * 2,
    "chunked": [Layer("chunked"), Layer()] * 2,
    "mla": [MLA] * 2,
    "sparse": [Layer("mla", "FLASHMLA_SPARSE"), Layer("mla", "DEEPSEEK_V32_INDEXER", dtype=torch.uint8)] * 2,
    "compressed": [MLA, Layer("mla", "FLASHMLA_SPARSE", tokens_per_state=4)],
    "mamba2": [Layer("mamba2"), Layer()] * 2,
    "gdn": [Layer("gdn"), Layer()] * 2,
}


def ranks(tp=1, pp=1, dcp=1, interleave=1, pcp=1):
    sizes = {"tensor": tp, "pipeline": pp, "decode_context": dcp, "prefill_context": pcp}
    names = {f"{name}_parallel_size": size for name, size in sizes.items()}
    return {"parallel": names | {"cp_kv_cache_interleave_size": interleave}}


def save_model(folder, seed=0, **settings):
    shape = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 4}
    model = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 1000, "n_groups": 1}
    checkpoints.save(folder, checkpoints.weights(seed), config=model | shape | settings)
    return folder


@pytest.fixture
def engine(tmp_path):
    engines, model = [], save_model(tmp_path / "model")

    def engine(role, layers=DENSE, folder=model, **arguments):
        engines.append(Engine(folder, layers, role, **arguments))
        return engines[-1]

    yield engine
    for each in engines:
        each.close()
    assert not any(each.wrong for each in engines)


@pytest.fixture
def start(engine):
    def start(layers=DENSE, prefill=None, decode=None, **both):
        sides = ("kv_producer", prefill), ("kv_consumer", decode)
        return [engine(role, **({"layers": layers} | both | (own or {}))) for role, own in sides]

    return start


def offer(prefill, request_id, prompt, **options):
    """A proxy's first call. Returns the parameters for its second."""
    prefill.add(request_id, prompt, PREFILL, **options)
    until(lambda: request_id in prefill.endings, prefill)
    return prefill.endings[request_id][1]


def ending(request_id, decode, *others):
    until(lambda: request_id in decode.endings, decode, *others)
    return decode.endings[request_id][0]


def await_claims(prefill, *others):
    def claimed():
        sending = prefill.half.sending
        return sum(not sending.sender.is_unclaimed(each) for each in sending._held)

    until(claimed, prefill, *others)


def serve(prefill, decode, request_id, prompt, params=PREFILL, max_tokens=3):
    """Returns how many of the prompt's tokens decode computed itself."""
    prefill.add(request_id, prompt, params)
    until(lambda: request_id in prefill.endings, prefill, decode)
    decode.add(request_id, prompt, prefill.endings[request_id][1], max_tokens)
    until(lambda: request_id in decode.endings and prefill.is_idle, prefill, decode)
    assert decode.endings[request_id][0] == "length" and not decode.wrong
    return decode.computed[request_id] - (max_tokens - 1)


def check_serving(prefill, decode):
    # The window's first token ends a block at 40 tokens. The last two find a prefix cached, and then all.
    prompts = [range(5), range(100, 140), range(200, 264), range(300, 401), range(300, 430), range(200, 265)]
    assert [serve(prefill, decode, str(at), prompt) for at, prompt in enumerate(prompts)] == [1] * 6
    until(lambda: decode.is_idle, decode)


def paired(prefill, transfer_id):
    host, port = prefill.half.address
    source = {"remote_bootstrap_addr": f"http://{host}:{port}", "remote_engine_id": "any"}
    return PREFILL | {"transfer_id": transfer_id}, {
        "do_remote_prefill": True,
        "transfer_id": transfer_id,
        **source,
    }


def refusal(prefill, decode, caplog, request_id="refused"):
    """Returns what decode logs."""
    caplog.clear()
    if request_id not in prefill.core.scheduler.requests:
        prefill.add(request_id, range(40), PREFILL)
    until(lambda: request_id in prefill.endings, prefill, decode)
    decode.add(request_id, range(40), prefill.endings[request_id][1])
    until(lambda: request_id in decode.endings and prefill.is_idle and decode.is_idle, prefill, decode)
    assert decode.endings[request_id][0] == "error"
    return caplog.text


@pytest.fixture
def log(caplog, monkeypatch):
    """vLLM keeps its log from pytest's handler, and replaces its own handlers as it starts."""
    for module, name in (outcomes, "_log"), (_claims, "log"), (_versions, "log"):
        monkeypatch.setattr(module, name, logging.getLogger("test"))
    return caplog
