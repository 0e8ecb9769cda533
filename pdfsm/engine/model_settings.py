"""The parts of a model id that come from settings. None depends on a path or on the parallel shape."""

from __future__ import annotations

import hashlib
import json
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

_MAX_SHOWN = 40
# Models invent their own keys, so these go by the words in them. Sizes are left out: the tensors' shapes
# have them, and engines pad some to suit their parallel shape.
_ROPE = re.compile(r"rope|rotary")
_OTHERS = re.compile(
    r"window|layer_types|chunk|alibi|causal|bidirection|position_embedding_type|norm|eps|_act|softcap|scal"
    r"|multiplier|clip|limit|sink|temperature_tuning|experts_per|_topk|topk_|moe_top|scoring|shared_layers"
    r"|feature_layer|feature_select|deepstack|merge_size"
)
_IGNORED = re.compile(r"^_|quantization_config|loss|dropout|init|feed_forward|rescale|eos_")
_DEPENDS_ON_LENGTH = ("dynamic", "longrope", "su")


def shown(text: str) -> str:
    """Users' text as the value of a part."""
    quoted = urllib.parse.quote(text, safe="/@:+", errors="backslashreplace")
    return quoted if len(quoted) <= _MAX_SHOWN else f"{quoted[: _MAX_SHOWN - 10]}..{short_digest(text)}"


def settings_parts(config: Mapping[str, Any], dtype: object, quantization: str | None) -> dict[str, str]:
    """`config` is the model's, after the operator's overrides."""
    found = dict(_flattened(config))
    rope = {_rope_name(name): _rope_value(value) for name, value in found.items() if _ROPE.search(name)}
    if any(value in _DEPENDS_ON_LENGTH for value in rope.values()):
        rope |= {name: value for name, value in found.items() if name.endswith("max_position_embeddings")}
    elif all(value == "default" for name, value in rope.items() if name.endswith("rope_type")):
        rope.pop("original_max_position_embeddings", None)  # SGLang copies it in, though nothing is scaled.
    others = {name: value for name, value in found.items() if _OTHERS.search(name) and not _ROPE.search(name)}
    # A checkpoint that is stored quantized differs in its weights, and its method's name differs by GPU.
    online = None if config.get("quantization_config") else quantization
    return {
        "rope": short_digest({name: value for name, value in rope.items() if value != "default"}),
        "settings": short_digest(others),
        "dtype": shown("+".join(filter(None, [str(dtype).removeprefix("torch."), online]))),
    }


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """A setting that is off counts as absent, and 10000 as 10000.0."""
    for key, value in config.items():
        if _IGNORED.search(str(key)) or value is None or value is False:
            continue
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", float(value) if isinstance(value, int) else value


def _rope_name(name: str) -> str:
    """Versions of transformers keep the same numbers under different keys."""
    return re.sub(r"\btype$", "rope_type", re.sub(r"rope_(scaling|parameters)\.", "", name))


def _rope_value(value: object) -> object:
    """An engine may write the name of its own class for DeepSeek's YaRN into the config."""
    return "yarn" if value in ("deepseek_yarn", "deepseek_llama_scaling") else value


def short_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:8]
