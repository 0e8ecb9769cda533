"""Settings and caches that the connector cannot serve stop the engine at start-up."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm.v1", reason="this needs vLLM: tools/run vllm newest")

from pdfsm.hosts.vllm import _buffers, _versions
from pdfsm.hosts.vllm._settings import read_settings
from tests.hosts.vllm.model_stand_in import Layer
from tests.hosts.vllm.pairs import DENSE, ranks

pytest_plugins = ["tests.hosts.vllm.pairs"]


def test_ray_s_workers_get_the_variables_and_their_own_node_s_address(monkeypatch):
    ray = SimpleNamespace(
        is_initialized=lambda: True, util=SimpleNamespace(get_node_ip_address=lambda: "::1")
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.delenv("VLLM_HOST_IP")
    assert read_settings({})[0].host == "127.0.0.1"
    monkeypatch.setenv("PDFSM_SECRET", "shared")
    assert read_settings({})[0].host == "::1"
    monkeypatch.setenv("PDFSM_HOST", "127.0.0.2")
    copied = importlib.import_module("vllm.ray.ray_env").get_env_vars_to_copy()
    assert "PDFSM_SECRET" in copied and "PDFSM_HOST" not in copied


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prot": 1}, "no setting 'prot'"),
        ({"dp_size": 2}, "no setting 'dp_size'"),
        ({"port": -1}, "port must"),
        ({"bidirectional_kv_xfer": "yes"}, "bidirectional_kv_xfer"),
        ({"host_memory_bytes": -1}, "host_memory_bytes"),
        ({"host_memory_bytes": 100}, "a budget of 100 bytes holds no page"),
    ],
)
def test_bad_settings(engine, settings, message):
    with pytest.raises(ValueError, match=message):
        engine("kv_consumer", settings=settings)


def test_prefill_context_parallelism_on_decode(engine):
    with pytest.raises(ValueError, match="only on a kv_producer"):
        engine("kv_consumer", **ranks(pcp=2))


def test_a_kind_of_cache_that_pdfsm_does_not_know(engine):
    with pytest.raises(ValueError, match=r"group \d, which has a CrossAttention"):
        engine("kv_producer", [Layer("cross"), Layer()])


@pytest.mark.parametrize(
    ("tensor", "message"), [([], "it is a list"), (torch.zeros(2, 8, 4, 2, 3), "its shape is")]
)
def test_caches_that_cannot_be_mapped(engine, tensor, message):
    [worker] = (prefill := engine("kv_producer", DENSE[:1])).workers
    with pytest.raises(ValueError, match=f"'model.layers.0.attn': {message}"):
        prefill.on_workers(lambda _: worker.connector.register_kv_caches({"model.layers.0.attn": tensor}))


def test_versions(monkeypatch, log):
    def load(version, module="json"):
        monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
        with _versions.checked_imports():
            importlib.import_module(module)

    load("0.36.0")
    assert not log.text
    load("0.40.1")
    assert "tested with vLLM 0.32 to 0.36, and this is vLLM 0.40.1" in log.text
    with pytest.raises(ImportError, match=r"this is vLLM 0\.31\.0"):
        load("0.31.0")
    with pytest.raises(ImportError, match=r"cannot work with vLLM 0\.40\.1: .*'gone'"):
        load("0.40.1", "gone")


def test_only_a_layer_s_one_cache_gets_its_canonical_name():
    ours = {"model.layers.0.self_attn.attn": 0, "transformer.h.1.attn.attn": 1}
    drafts = ["draft_model.model.layers.0.self_attn.attn", "model.layers.4.self_attn.attn"]
    several = ["model.layers.2.attn", "model.layers.2.other_attn", "model.layers.3.self_attn.0.attn"]
    layers = [SimpleNamespace(name=name, has_rows=True) for name in (*ours, *drafts, *several)]
    assert _buffers.layer_numbers(layers, 4) == ours
