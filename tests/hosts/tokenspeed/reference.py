"""What a decode rank's cache should hold for a prompt, by transformers, in TokenSpeed's order of axes."""

import torch
import transformers
from safetensors.torch import load_file
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from tools.tokenspeed import models


def cache_of(model, output, rank, ranks):
    """By field. A sliding window has only its last tokens."""
    config, fields = transformers.AutoConfig.from_pretrained(model).get_text_config(), {}
    for number, layer in enumerate(output.past_key_values.layers):
        if getattr(layer, "recurrent_states", None):
            found = _state(config, layer.conv_states[0][0, :, 1:], layer.recurrent_states[0][0], rank, ranks)
        elif config.model_type == "deepseek_v3":
            # transformers has moved each rotary pair's second value into the second half.
            rotated = layer.values[0].unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)
            found = {"latent_kv": torch.cat([layer.keys[0], rotated], -1).transpose(0, 1)}
        else:
            found = _attention(layer.keys, layer.values, rank, ranks)
        fields |= {f"layer.{number}.{plane}": values for plane, values in found.items()}
    return fields


def draft_cache_of(model, draft, tokens, first_token, rank, ranks):
    """An EAGLE-3 head sees three of the target's hidden states, beside the next token's embedding."""
    weights = {name: each.float() for name, each in load_file(draft / "model.safetensors").items()}
    states = models.forward(model, [*tokens, first_token], output_hidden_states=True).hidden_states
    hidden = torch.cat(states[1:4], -1)[:, :-1] @ weights["fc.weight"].T
    both = torch.cat([torch.rms_norm(each, [each.shape[-1]]) for each in (states[0][:, 1:], hidden)], -1)
    config = transformers.AutoConfig.from_pretrained(model)
    keys, values = (
        (both @ weights[f"midlayer.self_attn.{name}_proj.weight"].T)
        .unflatten(-1, (-1, config.head_dim))
        .transpose(1, 2)
        for name in "kv"
    )
    angles = LlamaRotaryEmbedding(config)(keys, torch.arange(len(tokens))[None])
    found = _attention(apply_rotary_pos_emb(keys, keys, *angles)[1], values, rank, ranks)
    return {f"layer.{config.num_hidden_layers}.{plane}": each for plane, each in found.items()}


def assert_close(landed, expected):
    """Row by row, so that one wrong token shows. Another token's row is off by about 1.4."""
    assert landed.keys() - {"candidates"} == expected.keys()
    for name, wanted in expected.items():
        wanted = wanted.flatten(1)
        error = (landed[name][-len(wanted) :].flatten(1).float() - wanted).norm(dim=1)
        assert (error / wanted.norm(dim=1).mean()).max() < 0.15, name


def _attention(keys, values, rank, ranks):
    return {name: _share(each[0], rank, ranks).transpose(0, 1) for name, each in (("k", keys), ("v", values))}


def _state(config, conv, recurrent, rank, ranks):
    if config.model_type == "nemotron_h":
        widths = [
            config.mamba_num_heads * config.mamba_head_dim,
            *[config.n_groups * config.ssm_state_size] * 2,
        ]
        parts = conv.split(widths)[::-1]
    else:
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        parts, recurrent = conv.split([keys, keys, len(conv) - 2 * keys]), recurrent.transpose(1, 2)
    return {
        "conv": torch.cat([_share(each, rank, ranks) for each in parts]),
        "ssm": _share(recurrent, rank, ranks),
    }


def _share(heads, rank, ranks):
    shares = min(ranks, len(heads))
    return heads.chunk(shares)[rank * shares // ranks]
