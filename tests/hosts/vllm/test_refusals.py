"""Settings and caches that the connector cannot serve stop the engine at start-up."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.hosts.vllm.engine import BLOCKS, LAYERS, Model, configs
from tests.hosts.vllm.stand_ins import PdfsmConnector, Role


def start(vllm_config, kv_cache_config, tensors):
    connector = PdfsmConnector(vllm_config, Role.WORKER, kv_cache_config)
    connector.register_kv_caches(tensors)
    connector.shutdown()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prot": 1}, "no setting 'prot'"),
        ({"dp_size": 2}, "no setting 'dp_size'"),
        ({"port": -1}, "port must"),
        ({"bidirectional_kv_xfer": "yes"}, "bidirectional_kv_xfer"),
    ],
)
def test_bad_settings(settings, message):
    vllm_config, kv_cache_config = configs(Model(), **settings)
    with pytest.raises(ValueError, match=message):
        PdfsmConnector(vllm_config, Role.SCHEDULER, kv_cache_config)


def test_prefill_context_parallelism_on_decode():
    vllm_config, kv_cache_config = configs(Model(), "kv_consumer")
    vllm_config.parallel_config.prefill_context_parallel_size = 2
    with pytest.raises(ValueError, match="only on a kv_producer"):
        PdfsmConnector(vllm_config, Role.SCHEDULER, kv_cache_config)


@pytest.mark.parametrize(
    ("model", "tensor", "message"),
    [
        (Model(spec="CrossAttentionSpec"), None, "group 0, which has a CrossAttentionSpec"),
        (Model(), [], "'layers.0.attn': it is a list"),
        (Model(), torch.zeros(2, BLOCKS, 4, 2, 3), "'layers.0.attn': its shape is"),
    ],
)
def test_caches_that_cannot_be_mapped(model, tensor, message):
    with pytest.raises(ValueError, match=message):
        start(*configs(model), {LAYERS[0]: model.tensors(2)[LAYERS[0]] if tensor is None else tensor})


def test_versions(monkeypatch, caplog):
    def load(version, module="json"):
        monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
        with sys.modules["pdfsm.hosts.vllm._versions"].checked_imports():
            importlib.import_module(module)

    load("0.36.0")
    assert not caplog.text
    load("0.40.1")
    assert "tested with vLLM 0.32 to 0.36, and this is vLLM 0.40.1" in caplog.text
    with pytest.raises(ImportError, match=r"this is vLLM 0\.31\.0"):
        load("0.31.0")
    with pytest.raises(ImportError, match=r"cannot work with vLLM 0\.40\.1: .*'gone'"):
        load("0.40.1", "gone")


def test_only_a_layer_s_one_cache_gets_its_canonical_name():
    ours = {"model.layers.0.self_attn.attn": 0, "transformer.h.1.attn.attn": 1}
    drafts = ["draft_model.model.layers.0.self_attn.attn", "model.layers.4.self_attn.attn"]
    several = ["model.layers.2.attn", "model.layers.2.other_attn", "model.layers.3.self_attn.0.attn"]
    layers = [SimpleNamespace(name=name, has_rows=True) for name in (*ours, *drafts, *several)]
    assert sys.modules["pdfsm.hosts.vllm._buffers"].layer_numbers(layers, 4) == ours
