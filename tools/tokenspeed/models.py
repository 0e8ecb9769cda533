"""Real architectures with random weights, small enough for Triton's interpreter."""

import functools
import json

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

VOCABULARY = 256
IMAGE_TOKEN, IMAGE_START, IMAGE_END = 250, 251, 252
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "initializer_range": 0.1,
}
_SETTINGS = {
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "head_dim": 64,
        "q_lora_rank": 64,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "first_k_dense_replace": 2,
        "moe_layer_freq": 1,
        "initializer_range": 0.06,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "nemotron_h": {
        "hybrid_override_pattern": "M*",
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "qwen3_5": {
        "layer_types": ["linear_attention", "full_attention"],
        "full_attention_interval": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1],
            "mrope_interleaved": True,
        },
    },
}
_TOWER = {
    "depth": 1,
    "deepstack_visual_indexes": [],
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 128,
    "patch_size": 4,
    "num_position_embeddings": 16,
    "initializer_range": 0.1,
}
PIXELS_PER_PATCH = 3 * 2 * 4 * 4


def save(folder, kind, seed=0, **settings):
    torch.manual_seed(seed)
    settings = _SHAPE | _SETTINGS.get(kind, {}) | settings
    if kind == "qwen3_5":
        tokens = {"image_token_id": IMAGE_TOKEN, "vision_start_token_id": IMAGE_START}
        settings = {
            "text_config": settings,
            "vision_config": _TOWER,
            "vision_end_token_id": IMAGE_END,
            **tokens,
        }
    config = transformers.AutoConfig.for_model(kind, **settings)
    _loader(config).from_config(config).bfloat16().save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text())
    saved["architectures"] = settings.get("architectures", saved["architectures"])
    if kind == "nemotron_h":  # TokenSpeed's release of transformers has the older names.
        saved["layers_block_type"] = ["mamba", "attention"]
    (folder / "config.json").write_text(json.dumps(saved))
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{at}": at for at in range(VOCABULARY)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(folder)
    return folder


def save_draft(folder):
    """An EAGLE-3 head for a `llama` of four layers."""
    torch.manual_seed(0)
    layer = {"self_attn.q_proj": (128, 256), "self_attn.k_proj": (64, 256), "self_attn.v_proj": (64, 256)}
    layer |= dict.fromkeys(["self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"], (128, 128))
    shapes = {f"midlayer.{name}": shape for name, shape in layer.items()}
    shapes |= {"fc": (128, 384), "lm_head": (VOCABULARY, 128)}
    norms = [
        "norm",
        *(f"midlayer.{name}" for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm")),
    ]
    weights = {name: torch.randn(shape) / 10 for name, shape in shapes.items()} | {
        name: torch.ones(128) for name in norms
    }
    folder.mkdir()
    save_file(
        {f"{name}.weight": each.bfloat16() for name, each in weights.items()}, folder / "model.safetensors"
    )
    config = _SHAPE | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "draft_vocab_size": VOCABULARY,
        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def config_of(folder):
    return transformers.AutoConfig.from_pretrained(folder).to_dict()


def forward(folder, tokens, **inputs):
    """By transformers, in float32. It shares no code with TokenSpeed."""
    with torch.inference_mode():
        return _load(folder)(torch.tensor([tokens]), use_cache=True, **inputs)


def _loader(config):
    has_tower = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM


@functools.cache
def _load(folder):
    loader = _loader(transformers.AutoConfig.from_pretrained(folder))
    return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
