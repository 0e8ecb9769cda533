"""The names and axes under which every engine shows its KV, so that any two caches can be mapped.

Each function takes views, with any strides. What an engine stores in a way of its own is a plain `Buffer`
whose `packing` names the engine, and so pairs only with its like.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from pdfsm.kv.cache import Buffer

_INTERLEAVED = "keys whose rotary pairs are neighbours"


def attention(
    layer: int,
    keys: torch.Tensor,
    values: torch.Tensor,
    total_heads: int,
    *,
    is_interleaved: bool = False,
    packing: str = "",
) -> list[Buffer]:
    """Both are [page, token, head, dim]. `layer` is the checkpoint's number, and the keys are rotated."""
    key_packing = packing or _INTERLEAVED * is_interleaved
    return [
        Buffer(f"layer{layer}.k", keys, layer=layer, total_heads=total_heads, packing=key_packing),
        Buffer(f"layer{layer}.v", values, layer=layer, total_heads=total_heads, packing=packing),
    ]


def latent(layer: int, rows: torch.Tensor, *, is_interleaved: bool = False) -> Buffer:
    """MLA's [page, token, dim]: the normed latent, and then the rotated key."""
    packing = _INTERLEAVED * is_interleaved
    return Buffer(f"layer{layer}.latent", rows, "page token dim", layer=layer, packing=packing)


def beside_interleaved_rotary(model: Any) -> Iterator[Any]:
    """The modules whose sibling rotates neighbouring dimensions, and not the two halves of a head.

    Engines read that from different keys of a config, so only the model that they built can tell.
    """
    for parent in model.modules() if model is not None else ():
        children = list(parent.children())
        if not all(getattr(child, "is_neox_style", True) for child in children):
            yield from children
