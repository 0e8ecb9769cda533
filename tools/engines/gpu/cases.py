"""What is served on the GPU. The models have random weights, so nothing is downloaded."""

import json
from typing import NamedTuple

import torch
import transformers

from tools.engines import models

VOCABULARY = 4096
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    # Large enough that a wrong page shows, and small enough that 16 bits do not.
    "initializer_range": 0.06,
}
_LATENT = {name: value for name, value in models.LATENT.items() if name != "kind"}
_LONG_ROPE = _LATENT["rope_parameters"] | {"original_max_position_embeddings": 2048}
# 64 KiB a token, so that a chunk has enough KV to leave layer by layer.
_WIDE = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128, "num_hidden_layers": 16,
         "initializer_range": 0.04}  # fmt: skip
_SHAPES = {
    # Llama-3-8B's KV, with a narrow body.
    "timed": ("llama", {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 32,
                        "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128,
                        "initializer_range": 0.03}),
    "dense": ("llama", {}),
    "wide": ("llama", _WIDE),
    "draft": ("llama", {"num_hidden_layers": 1}),
    "eagle": ("llama", _WIDE | {"num_hidden_layers": 1}),
    "hybrid": ("qwen3_5_text", {"head_dim": 128, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
                                "layer_types": ["linear_attention", "full_attention"] * 2}),
    "windows": ("gemma2", {"sliding_window": 200, "attn_logit_softcapping": 99.0, "tie_word_embeddings": True,
                           "hidden_act": "gelu_pytorch_tanh", "initializer_range": 0.03}),
    "latent": ("deepseek_v3", _LATENT | {"num_attention_heads": 8, "rope_parameters": _LONG_ROPE}),
}  # fmt: skip


class Case(NamedTuple):
    model: str
    vllm: str = ""
    """The options of both servers. DRAFT and EAGLE_DRAFT stand for folders."""
    sglang: str = ""
    prefill_too: bool = True
    """Whether prefill gets the options, and not only decode."""
    tolerance: float = 0.03
    variables: tuple[tuple[str, str], ...] = ()


_DRAFTS = (
    '--speculative-config {"method":"draft_model","model":"DRAFT","num_speculative_tokens":2}',
    # SGLang hands no standalone draft over to decode, with any backend.
    "--speculative-algorithm EAGLE --speculative-draft-model-path EAGLE_DRAFT --speculative-num-steps 2 "
    "--speculative-draft-load-format dummy --speculative-eagle-topk 1 --speculative-num-draft-tokens 3",
)
_VERIFY = (("PDFSM_VERIFY", "1"),)
CASES = {
    # SGLang would keep the convolution's state in bfloat16, whatever the model's dtype.
    "hybrid": Case(
        "hybrid",
        "--gdn-prefill-backend triton",
        "--max-mamba-cache-size 256",
        variables=(*_VERIFY, ("SGLANG_MAMBA_CONV_DTYPE", "float16")),
    ),
    # vLLM refuses float16 for this model.
    "windows": Case("windows", "--dtype float32"),
    "mla": Case("latent", "--attention-backend TRITON_MLA"),
    # Rounding the reference's own KV to fp8 moves its logprobs by 0.23, so checksums guard the bits.
    "fp8": Case(
        "dense", "--kv-cache-dtype fp8", "--kv-cache-dtype fp8_e4m3", tolerance=0.5, variables=_VERIFY
    ),
    "draft": Case("wide", *_DRAFTS),
    "decode-draft": Case("wide", *_DRAFTS, prefill_too=False),
    "graphs": Case(
        "wide", '--compilation-config {"cudagraph_mode":"FULL"}', "--cuda-graph-backend-prefill breakable"
    ),
}


# What SGLang reads from a config, and transformers does not write.
_FOR_SGLANG = {
    "hybrid": {"full_attention_interval": 2},
    "eagle": {"architectures": ["LlamaForCausalLMEagle"]},
}


def build(name, folder, device):
    """Saves the model in 16 bits, and returns the same weights in 32."""
    kind, settings = _SHAPES[name if device == "cuda" or name != "timed" else "dense"]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(_SMALL | settings))
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config).half().save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | _FOR_SGLANG.get(name, {})))
    models.save_words(folder, VOCABULARY)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
