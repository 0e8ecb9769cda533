"""Models that run under transformers, with their attention redirected to the demo's paged cache."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub.utils
import numpy as np
import torch
import transformers
import transformers.modeling_utils  # Takes seconds: do it once, before the ranks are forked.

from pdfsm.demo import tiny
from pdfsm.demo.errors import BadRequest, ModelUnavailable
from pdfsm.demo.model import Attend, Model, Prompt, Reference, Shape

if TYPE_CHECKING:
    from PIL.Image import Image

_MODEL_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]


def _fetch(name: str) -> str:
    """The folder that holds the model, downloaded unless `name` is one."""
    if Path(name).is_dir():
        return name
    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()
    try:
        return str(
            huggingface_hub.snapshot_download(name, allow_patterns=_MODEL_FILES, ignore_patterns="*/*")
        )
    except Exception as error:  # The hub client's errors share no base class with its HTTP library's.
        raise ModelUnavailable(
            f"{name} is not a folder, and no model hub gave it ({type(error).__name__})"
        ) from error


def _shape(config: Any) -> Shape:
    config = config.get_text_config()
    heads = config.num_attention_heads
    window = getattr(config, "sliding_window", None)
    return Shape(
        layers=config.num_hidden_layers,
        query_heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        hidden=config.hidden_size,
        # The demo's attention has no window, which makes no difference to a sequence that fits in one.
        max_tokens=min(config.max_position_embeddings, window or config.max_position_embeddings),
    )


def _stop_ids(folder: str, config: Any) -> frozenset[int]:
    if (Path(folder) / "generation_config.json").exists():
        stop = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    else:
        stop = config.get_text_config().eos_token_id
    return frozenset([stop] if isinstance(stop, int) else stop or ())


def _attention_name(attend: Attend | None) -> str | None:
    """Registers `attend` with transformers, and returns the name that selects it."""
    if attend is None:
        return None

    def attention(
        module: Any, query: Any, key: Any, value: Any, mask: Any, scaling: float | None = None, **_: Any
    ) -> tuple[torch.Tensor, None]:
        return attend(module.layer_idx, query[0], key[0], value[0], scaling)[None], None

    transformers.AttentionInterface.register("pdfsm_demo", attention)
    return "pdfsm_demo"


def _quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _pixels(prompt: Prompt, device: torch.device) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(array, device=device) for name, array in prompt.pixels.items()}


class TextModel(Model):
    """A decoder-only language model from the hub or a folder."""

    loader = transformers.AutoModelForCausalLM

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, _fetch(name)
        _quieten()
        try:
            self.config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            self.shape = _shape(self.config)
            self.stop_ids = _stop_ids(self.folder, self.config)
            self.tokenizer = self._open_tokenizer()
        except (OSError, ValueError, AttributeError) as error:
            cause = str(error).partition("\n")[0]
            raise BadRequest(f"{name} is not a decoder model that the demo can run: {cause}") from error

    def _open_tokenizer(self) -> Any:
        if self.config.is_encoder_decoder:
            raise ValueError("it has an encoder too")
        if hasattr(self.config, "vision_config"):
            raise BadRequest(f"{self.name} is a vision model: give it an --image")
        return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    def tokenize(self, text: str, image: Image | None) -> Prompt:
        if not self.tokenizer.chat_template:
            return Prompt(self.tokenizer.encode(text))
        chat = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
        return Prompt(self.tokenizer.encode(chat, add_special_tokens=False))

    def detokenize(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def load(self, device: str, attend: Attend | None = None) -> Any:
        _quieten()
        network = self.loader.from_pretrained(
            self.folder, dtype=torch.float32, attn_implementation=_attention_name(attend)
        )
        return network.to(device)

    def next_logits(
        self, network: Any, ids: torch.Tensor, positions: torch.Tensor, image: torch.Tensor | None
    ) -> torch.Tensor:
        embeddings = network.get_input_embeddings()(ids)
        if image is not None:
            embeddings[ids == self.config.image_token_id] = image
        output = network(
            inputs_embeds=embeddings[None], position_ids=positions[None], use_cache=False, logits_to_keep=1
        )
        logits: torch.Tensor = output.logits[0, -1]
        return logits

    def generate(self, network: Any, prompt: Prompt, max_new_tokens: int) -> Reference:
        ids = torch.tensor([prompt.ids], device=network.device)
        output = network.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            **_pixels(prompt, network.device),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            repetition_penalty=1.0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[0, len(prompt.ids) :].tolist()
        return Reference(tokens, output.logits[0][0].log_softmax(-1).cpu())


class VisionModel(TextModel):
    """SmolVLM, or another model of the Idefics3 architecture."""

    loader = transformers.AutoModelForImageTextToText

    def _open_tokenizer(self) -> Any:
        if self.config.model_type != "idefics3":
            raise BadRequest(f"--image needs an idefics3 model, and {self.name} is {self.config.model_type}")
        self.processor = transformers.AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)
        return self.processor.tokenizer

    def tokenize(self, text: str, image: Image | None) -> Prompt:
        if "<image>" in text:
            raise BadRequest(f"a prompt cannot contain <image>, which {self.name} reserves for the picture")
        content = [{"type": "image"}, {"type": "text", "text": text}]
        chat = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        # One tile instead of up to seventeen keeps the vision tower to seconds on a CPU.
        inputs = self.processor(text=chat, images=[image], do_image_splitting=False, return_tensors="np")
        ids = inputs["input_ids"][0].tolist()
        pixels = {name: inputs[name] for name in ("pixel_values", "pixel_attention_mask")}
        return Prompt(ids, ids.count(self.config.image_token_id), pixels)

    def embed_image(self, network: Any, prompt: Prompt) -> torch.Tensor:
        features = network.model.get_image_features(**_pixels(prompt, network.device), return_dict=True)
        return torch.cat(list(features.pooler_output))


class TinyVisionModel(VisionModel):
    """SmolVLM's architecture, small and with seeded random weights. It needs no hub."""

    _SIDE_PIXELS, _PATCH_PIXELS, _POOLING = 64, 8, 2

    def __init__(self) -> None:
        self.name = "tiny"
        common = {
            "hidden_size": 96,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "initializer_range": 0.15,
        }
        self.config = transformers.Idefics3Config(
            text_config={
                **common,
                "model_type": "llama",
                "vocab_size": tiny.BYTES + 1,
                "num_attention_heads": 12,
                "num_key_value_heads": 6,
                "eos_token_id": None,
            },
            vision_config={
                **common,
                "num_attention_heads": 2,
                "image_size": self._SIDE_PIXELS,
                "patch_size": self._PATCH_PIXELS,
            },
            scale_factor=self._POOLING,
            image_token_id=tiny.BYTES,
            pad_token_id=0,
        )
        self.shape = _shape(self.config)

    def tokenize(self, text: str, image: Image | None) -> Prompt:
        assert image is not None
        rows = (self._SIDE_PIXELS // self._PATCH_PIXELS // self._POOLING) ** 2
        square = np.asarray(image.resize((self._SIDE_PIXELS, self._SIDE_PIXELS)), dtype=np.float32)
        pixels = square.transpose(2, 0, 1)[None, None] / 127.5 - 1
        return Prompt([tiny.BYTES] * rows + tiny.to_bytes(text), rows, {"pixel_values": pixels.copy()})

    def detokenize(self, ids: Sequence[int]) -> str:
        return tiny.to_syllables(ids)

    def load(self, device: str, attend: Attend | None = None) -> Any:
        _quieten()
        torch.manual_seed(0)
        network = self.loader.from_config(self.config, attn_implementation=_attention_name(attend))
        return network.to(device).eval()
