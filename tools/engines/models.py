"""The models that the engines serve here, and prompts for them."""

import base64
import functools
import io
import json
import random
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWED = {
    "kind": "gemma2",
    "head_dim": 32,
    "sliding_window": 40,
    "hidden_act": "gelu_pytorch_tanh",
    "attn_logit_softcapping": None,
    "tie_word_embeddings": True,
}
LATENT = {
    "kind": "deepseek_v3",
    "num_key_value_heads": 8,
    "q_lora_rank": 64,
    # The one size that vLLM's kernel for a CPU has.
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 2,
    "moe_layer_freq": 1,
    "initializer_range": 0.06,
    # As DeepSeek's own. On a CPU, SGLang has no other, and vLLM's plain one does not agree with transformers.
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 4.0,
        "original_max_position_embeddings": 512,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
_EXPERTS = {"num_experts_per_tok": 2, "num_hidden_layers": 2}
SETTINGS = {
    "deepseek_v2": LATENT | {"kind": "deepseek_v2"},
    "gemma3_text": WINDOWED
    | {"kind": "gemma3_text", "layer_types": ["sliding_attention", "full_attention"] * 2},
    "mistral": {"sliding_window": None},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 64, "head_dim": 32},
    "glm4": {"head_dim": 32, "pad_token_id": 0},
    "phi3": {"pad_token_id": 0},
}
"""What a model type needs besides the shape in `with_random_weights`."""
WORDS = ("the", "of", "and", "to", "in", "is", "it", "on", "for", "as", "at", "by", "we", "or", "an", "be")
"""Each is one token to any tokenizer."""
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


@functools.cache
def download(name=SMOL):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"]))


def with_random_weights(folder, kind="llama", seed=0, **settings):
    """A real architecture whose heads and layers divide evenly, as SmolLM2's do not. It has its tokenizer."""
    import torch
    import transformers

    shape = {
        "vocab_size": 49152,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
        # Large enough that each token depends on the whole prompt.
        "initializer_range": 0.1,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **(shape | settings))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for name in _TOKENIZER_FILES:
        Path(folder, name).write_bytes((download() / name).read_bytes())
    return folder


def of_words(folder, is_large):
    """Its tokenizer has `WORDS`, and needs no download. A large one has Llama-3-8B's KV shape."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=1024,
        intermediate_size=1024,
        num_hidden_layers=32 if is_large else 2,
        num_attention_heads=8,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        initializer_range=0.03,
    )
    with torch.device("cuda" if is_large else "cpu"):
        transformers.LlamaForCausalLM(config).half().save_pretrained(folder)
    return save_words(folder, config.vocab_size)


def save_words(folder, count):
    import tokenizers
    import transformers

    words = ["w0", "w1", "w2", *WORDS, *(f"w{at}" for at in range(3 + len(WORDS), count))]
    vocabulary = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "w0")
    )
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="w2").save_pretrained(folder)
    return folder


def greedy(folder, tokens, count):
    """The tokens that transformers continues with."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        for _ in range(count):
            tokens = [*tokens, int(model(torch.tensor([tokens])).logits[0, -1].argmax())]
    return tokens[-count:]


def random_lora(folder, seed=0):
    """For the model that `with_random_weights` makes by default."""
    import torch
    from safetensors.torch import save_file

    folder.mkdir(exist_ok=True)
    torch.manual_seed(seed)
    shapes = {"A": (8, 256), "B": (256, 8)}
    name = "base_model.model.model.layers.{}.self_attn.q_proj.lora_{}.weight"
    weights = {
        name.format(at, part): torch.randn(shape) / 4 for at in range(4) for part, shape in shapes.items()
    }
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]})
    )
    return folder


def picture(colour):
    """A circle on white, as a data URL."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), colour)
    image.save(saved := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(saved.getvalue()).decode()}"


@functools.cache
def _tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(download() / "tokenizer.json"))


def prompt(seed, length):
    """Token ids of a text that differs by `seed` from its first page on, and whose sequel depends on it."""
    cycle = " ".join(map(str, random.Random(seed).sample(range(1000), 5)))
    return _tokenizer().encode(f"{seed}: " + f"{cycle}, " * length).ids[:length]


def text(seed, length):
    """The same as text, since `sglang-router` takes no token ids in OpenAI's API."""
    return as_text(prompt(seed, length))


def as_text(tokens):
    return _tokenizer().decode(tokens)


@functools.cache
def _in_transformers(folder):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def next_logprobs(folder, tokens, output):
    """By transformers: for each token of `output`, the logprobs of all tokens that could stand there."""
    import torch

    with torch.inference_mode():
        logits = _in_transformers(folder)(torch.tensor([tokens + output])).logits[0, len(tokens) - 1 : -1]
    return logits.log_softmax(-1)
