"""What a request's KV depends on, besides the model: its token ids, its adapter and its media."""

from __future__ import annotations

import array
import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pdfsm.engine import checkpoint
from pdfsm.engine.checkpoint import Checkpoint

_ADAPTER_SETTINGS = ("r", "lora_alpha", "use_rslora", "use_dora", "alpha_pattern", "alora_invocation_tokens")


def fingerprint(tokens: Sequence[int] | np.ndarray[Any, Any], adapter: str = "", media: object = ()) -> bytes:
    """`media` is anything that `digest` takes."""
    ids = array.array("q", tokens) if isinstance(tokens, list | tuple) else tokens
    return digest([np.asarray(ids, np.int64), adapter, media])


def digest(value: object) -> bytes:
    """Of tensors, arrays, images, text and numbers, in any nesting of lists, mappings and dataclasses."""
    total = hashlib.sha256()
    _add(total, value)
    return total.digest()


def adapter_on_disk(name: str, path: str) -> str:
    """Its contents, or else its name."""
    try:
        source = Checkpoint(path)
        settings = json.loads((source.path() / "adapter_config.json").read_bytes())
        return _adapter(source.samples(), settings)
    except (OSError, ValueError):
        return name


def adapter_in_memory(tensors: Iterable[tuple[str, torch.Tensor]], settings: Mapping[str, Any]) -> str:
    return _adapter(checkpoint.sample_all(tensors), settings)


def _adapter(samples: Mapping[str, bytes], settings: Mapping[str, Any]) -> str:
    return digest([samples, {name: settings.get(name) or None for name in _ADAPTER_SETTINGS}]).hex()


def _add(total: hashlib._Hash, value: Any) -> None:
    """Each part says its kind and size first, so that no two values give one stream."""
    if isinstance(value, torch.Tensor):
        total.update(b"%a" % ((value.dtype, tuple(value.shape)),))
        total.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    elif isinstance(value, str | bytes):
        data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        total.update(b"text %d " % len(data))
        total.update(data)
    elif hasattr(value, "__array_interface__"):
        values = np.ascontiguousarray(value)
        total.update(b"%a" % ((values.dtype.str, values.shape),))
        total.update(values.data)
    elif isinstance(value, Mapping):
        _add(total, sorted(value.items(), key=lambda item: item[0]))
    elif dataclasses.is_dataclass(value):
        _add(total, [getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, list | tuple):
        total.update(b"list %d " % len(value))
        for each in value:
            _add(total, each)
    else:  # The text of other objects may hold their address.
        total.update(b"%a " % (value if isinstance(value, int | float | None) else type(value).__name__))
