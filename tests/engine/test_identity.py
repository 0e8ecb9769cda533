"""What makes two engines' model ids equal, and what makes them differ."""

import os
from types import SimpleNamespace

import pytest
import torch

from pdfsm.engine.checkpoint import Checkpoint
from pdfsm.engine.identity import ModelIdentity
from pdfsm.engine.kv_format import KVFormat, LayerScales
from pdfsm.engine.model_settings import settings_parts
from tests.engine.checkpoints import Model, save, weights
from tools.identity_cost import write_sparse_model


def identity(path, kv=None, **source):
    return ModelIdentity(Checkpoint(str(path), **source), {}, lambda: kv or KVFormat("bfloat16"))


def serving(path, seed=0):
    found, model, news = identity(path), Model(seed), []
    found.watch(model)
    found.listeners.append(news.append)
    return found, model, news


def test_the_same_weights_pair_however_they_are_stored(tmp_path):
    (tmp_path / "torch").mkdir()
    torch.save(weights(0), tmp_path / "torch/pytorch_model.bin")
    torch.save({"lr": 1}, tmp_path / "torch/training_args.bin")
    save(tmp_path / "saved again", weights(1), shards=3)  # Its shards stay, and the index leaves them out.
    (repository := tmp_path / "models--org--name").mkdir()
    for name in ("refs", "snapshots"):
        (repository / name).mkdir()
    (repository / "refs/main").write_text("a" * 40)
    save(repository / "snapshots" / ("a" * 40), weights(0))
    found = {
        identity(save(tmp_path / "one", weights(0))).kv_id,
        identity(save(tmp_path / "saved again", weights(0), shards=2)).kv_id,
        identity(tmp_path / "one/model-0-of-1.safetensors").kv_id,
        identity(tmp_path / "torch").kv_id,
        identity("org/name", cache_dir=str(tmp_path)).kv_id,
    }
    assert len(found) == 1 and "org" not in found.pop()


def test_other_weights_at_the_same_path_do_not(tmp_path):
    name, base = "layers.0.k_proj.weight", weights(0)
    step = base[name].clone()
    step.view(torch.int16).view(-1)[5::100] += (
        1  # As one step of RL: the last bit of one weight in a hundred.
    )
    variants = [
        base,
        weights(1),
        base | {name: step},
        base | {name: base[name].view(64, 256)},
        {f"other.{key}": value for key, value in base.items()},
        base | {"layers.0.self_attn.k_scale": torch.tensor(0.25)},
    ]
    assert len({identity(save(tmp_path, each)).kv_id for each in variants}) == len(variants)


def test_a_format_without_names_is_sampled_as_a_whole(tmp_path):
    found = []
    for name, byte in (("a", 1), ("b", 1), ("b", 2)):
        (tmp_path / f"{name}.gguf").write_bytes(bytes([byte]) * 5000)
        found.append(identity(tmp_path / f"{name}.gguf").kv_id)
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize("content", [None, b"", b"\xff" * 20, b"\x02" + bytes(7) + b"{["])
def test_without_weights_to_read_it_rests_on_the_name_and_says_so(tmp_path, caplog, content):
    if content is not None:
        (tmp_path / "model.safetensors").write_bytes(content)
    assert identity(tmp_path).kv_id != identity(tmp_path, revision="v2").kv_id
    assert "weights=s3://bucket/a%2Cb%20c@v2," in identity("s3://bucket/a,b c", revision="v2").kv_id
    assert caplog.text.count("the model id rests on the name") == 3


def test_a_terabyte_costs_a_bounded_number_of_reads(tmp_path, monkeypatch):
    assert write_sparse_model(tmp_path) > 10**12
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *place: sizes.append(place[1]) or pread(*place))
    assert len(Checkpoint(str(tmp_path)).samples()) > 4000
    assert len(sizes) < 20_000 and sum(sizes) < 64 << 20


def parts(dtype=torch.bfloat16, quantization=None, **config):
    return settings_parts({"rope_theta": 10000, "rms_norm_eps": 1e-5} | config, dtype, quantization)


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"rope_theta": 1e6}, "rope"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope"),
        ({"text_config": {"partial_rotary_factor": 0.5}}, "rope"),
        ({"rms_norm_eps": 1e-6}, "settings"),
        ({"sliding_window": 4096}, "settings"),
        ({"num_experts_per_tok": 4}, "settings"),
        ({"attn_logit_softcapping": 50.0}, "settings"),
        ({"dtype": torch.float16}, "dtype"),
        ({"quantization": "fp8"}, "dtype"),
    ],
)
def test_settings_that_change_kv(change, part):
    assert [name for name, value in parts(**change).items() if value != parts()[name]] == [part]


def test_settings_that_do_not():
    harmless = {
        "_name_or_path": "/a",
        "num_attention_heads": 12,
        "max_position_embeddings": 9,
        "use_cache": True,
    }
    newer = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}
    assert parts(**harmless) == parts(**newer) == parts(use_sliding_window=False) == parts()
    assert parts(rope_scaling={"type": "yarn"}) == parts(rope_scaling={"rope_type": "yarn"})
    stored = {"quantization_config": {"quant_method": "awq"}}
    assert parts(quantization="awq", **stored) == parts(quantization="awq_marlin", **stored)
    dynamic = {"rope_scaling": {"rope_type": "dynamic"}}
    assert parts(**dynamic, max_position_embeddings=9) != parts(**dynamic, max_position_embeddings=8)


def test_the_fp8_format_and_the_scales(tmp_path):
    def kv_part(dtype, scales, file=None):
        model = SimpleNamespace(modules=lambda: [SimpleNamespace(k_scale=k, v_scale=k) for k in scales])
        return identity(tmp_path, LayerScales(dtype, model, file)()).kv_id.partition(",kv=")[2]

    save(tmp_path, weights(0))
    assert kv_part(torch.float8_e4m3fnuz, [None]) == "float8_e4m3fnuz,kv_scales=1"
    assert kv_part(torch.float8_e4m3fn, [torch.tensor(0.25)] * 2) == "float8_e4m3fn,kv_scales=0.25"
    assert kv_part(torch.float8_e4m3fn, [0.25, 0.5]) != kv_part(torch.float8_e4m3fn, [0.5, 0.25])
    assert kv_part(torch.bfloat16, [0.25]) == "bfloat16"
    # Pipeline stages hold different layers, and so different scales of one checkpoint or one file.
    save(tmp_path, weights(0) | {"layers.0.self_attn.k_scale": torch.tensor(0.25)})
    stored = {kv_part(torch.float8_e5m2, stage) for stage in ([1.5, 2], [3, 4])}
    (file := tmp_path / "scales.json").write_text('{"kv_cache": {"scaling_factor": {"0": {"0": 2, "1": 3}}}}')
    overridden = {kv_part(torch.float8_e5m2, stage, str(file)) for stage in ([2], [3])}
    assert len(stored) == len(overridden) == 1 and stored != overridden


@pytest.mark.parametrize("given_as", [list, iter])
def test_weights_from_a_trainer_give_the_id_of_the_same_weights_from_disk(tmp_path, given_as):
    found, model, news = serving(save(tmp_path / "0", weights(0)))
    before, pushed = (
        found.kv_id,
        {name: each.T.contiguous().T for name, each in weights(1).items() if each.dim() > 1},
    )
    model.load_weights(given_as((weights(1) | pushed).items()))
    found.refresh()
    assert before != found.kv_id == identity(save(tmp_path / "1", weights(1))).kv_id and news == [True]
    assert torch.equal(model.held["embed.weight"], weights(1)["embed.weight"])
    model.load_weights(weights(1).items())
    found.set_version("step 1, é")
    assert "version=step%201%2C%20%C3%A9," in found.kv_id and news == [True, False]


def test_a_rank_pairs_with_nobody_during_an_update_and_after_a_failed_one(tmp_path):
    ranks = [serving(save(tmp_path, weights(0))) for _ in range(2)]
    for found, model, _ in ranks:
        with pytest.raises(RuntimeError):
            model.load_weights([*weights(1).items(), ("embed.weight", torch.ones(7))])
        found.refresh()
    assert ranks[0][0].kv_id != ranks[1][0].kv_id
    for found, model, _ in ranks:
        found.begin_update()
        model.load_weights(weights(3).items())
    assert ranks[0][0].kv_id != ranks[1][0].kv_id
    for found, _, _ in ranks:
        found.end_update()
    assert ranks[0][0].kv_id == ranks[1][0].kv_id == identity(save(tmp_path, weights(3))).kv_id


def test_an_update_that_is_not_seen_is_known_by_its_version_or_else_by_the_parameters(tmp_path):
    def written_directly(seed, version=None):
        found, model, _ = serving(save(tmp_path, weights(0)))
        found.begin_update()
        model.held = weights(seed)
        found.end_update()
        found.set_version(version or "default")
        return found

    assert written_directly(1).kv_id == written_directly(1).kv_id != written_directly(2).kv_id
    labelled, not_updated = written_directly(1, "v1"), identity(tmp_path)
    not_updated.set_version("v1")
    assert written_directly(2, "v1").kv_id == labelled.kv_id != not_updated.kv_id
    labelled.reloaded(Checkpoint(str(tmp_path)))
    assert labelled.kv_id == not_updated.kv_id


@pytest.mark.parametrize(
    ("model_type", "kv", "cause"),
    [
        ("llama", KVFormat("bfloat16"), None),
        ("llama", KVFormat("float8_e4m3fn", [[1.0, 1.0]]), "a quantized cache is unproven"),
        ("novel", KVFormat("bfloat16"), "novel is unproven"),
    ],
)
def test_two_engines_have_one_id_only_for_what_is_proven(model_type, kv, cause):
    first, again, other = (
        ModelIdentity(None, {}, lambda: kv, engine=each, model_type=model_type).kv_id for each in "aab"
    )
    assert first == again and (first == other if cause is None else first != other and cause in first)


def test_what_an_engine_writes_into_the_rotary_settings_does_not_count():
    def rope(kind, **more):
        return settings_parts({"rope_parameters": {"rope_type": kind, **more}}, "float32", None)["rope"]

    original = {"original_max_position_embeddings": 4096}
    assert rope("default", **original) == rope("default")
    assert rope("deepseek_yarn", **original) == rope("yarn", **original) != rope("yarn")
