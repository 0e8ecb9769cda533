"""Settings and caches that the connector cannot serve stop the engine at start-up."""

import pytest
import torch

from tests.hosts.vllm.engine import BLOCKS, LAYERS, Model, configs
from tests.hosts.vllm.stand_ins import PdfsmConnector


def start(vllm_config, kv_cache_config, tensors):
    connector = PdfsmConnector(vllm_config, "worker", kv_cache_config)
    connector.register_kv_caches(tensors)
    connector.shutdown()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prot": 1}, "no setting 'prot'"),
        ({"dp_size": 2}, "no setting 'dp_size'"),
        ({"port": -1}, "port must"),
    ],
)
def test_bad_settings(settings, message):
    vllm_config, kv_cache_config = configs(Model(), **settings)
    with pytest.raises(ValueError, match=message):
        PdfsmConnector(vllm_config, "scheduler", kv_cache_config)


@pytest.mark.parametrize("kind", ["pipeline", "decode_context", "prefill_context"])
def test_other_kinds_of_parallelism(kind):
    vllm_config, kv_cache_config = configs(Model())
    setattr(vllm_config.parallel_config, f"{kind}_parallel_size", 2)
    with pytest.raises(ValueError, match=f"{kind}_parallel_size=1, not 2"):
        PdfsmConnector(vllm_config, "scheduler", kv_cache_config)


def test_several_cache_groups():
    vllm_config, kv_cache_config = configs(Model())
    kv_cache_config.kv_cache_groups *= 2
    with pytest.raises(ValueError, match="one KV cache group, not 2"):
        PdfsmConnector(vllm_config, "scheduler", kv_cache_config)


@pytest.mark.parametrize(
    ("model", "spec", "tensor", "message"),
    [
        (Model(spec="MambaSpec"), {}, None, "it is a MambaSpec"),
        (Model(spec="SlidingWindowSpec"), {}, None, "it is a SlidingWindowSpec"),
        (Model(), {"tokens_per_state": 4}, None, "one state for 4 tokens"),
        (Model(), {"num_head_slots": 2}, None, "packs the heads"),
        (Model(), {"state_content_bytes": 24}, None, "VLLM_KV_CACHE_LAYOUT=LBHNC"),
        (Model(backend="UNKNOWN"), {}, None, "VLLM_KV_CACHE_LAYOUT=LBHNC"),
        (Model(), {}, [], "it is a list"),
        (Model(), {}, torch.zeros(2, BLOCKS, 4, 2, 3), "its shape is"),
        (Model(), {}, torch.zeros(BLOCKS, 4, 2, 6), "its shape is"),
    ],
)
def test_caches_that_cannot_be_mapped(model, spec, tensor, message):
    vllm_config, kv_cache_config = configs(model)
    vars(kv_cache_config.kv_cache_groups[0].kv_cache_spec).update(spec)
    with pytest.raises(ValueError, match=f"cannot map the KV cache of 'layers.0.attn': .*{message}"):
        start(vllm_config, kv_cache_config, {LAYERS[0]: model.tensor(2) if tensor is None else tensor})
