"""The pools whose axes pdfsm knows. These move between unequal TP, page sizes and pipeline stages."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs
import torch

from pdfsm import Buffer
from pdfsm.engine import buffers as canonical

_INNER_AXES = ("a", "b", "c", "d")
_Segments = tuple[int | tuple[int, int], ...]


class Stored(NamedTuple):
    values: Buffer
    scales: tuple[Buffer, ...] = ()
    """They share its pages. SGLang lists only some kinds, but no value can be read without them."""


@attrs.frozen
class Pools:
    page_size: int
    ranks: int
    interleaved_layers: set[int]
    padding: str
    mamba2_segments: tuple[tuple[int, int], ...]
    host_latents: Any
    """With HiSparse, each layer's rows in host memory. Its pool on the device only caches some."""

    @classmethod
    def of(cls, runner: Any, page_size: int, ranks: int, host_latents: Any) -> Pools:
        rotated = canonical.beside_interleaved_rotary(runner.model)
        interleaved = {each.layer_id for each in rotated if hasattr(each, "layer_id")}
        padding = _padding(runner.model_config.hf_text_config)
        return cls(
            page_size, ranks, interleaved, padding, _mamba2_segments(runner.model, ranks), host_latents
        )

    def buffers(self, pool: Any, model: Any) -> Iterator[Stored]:
        """`model` is None for a draft's pool. Classes go by exact name: subclasses change the layout."""
        heads = model and model.get_num_kv_heads(1)
        match type(pool).__name__:
            case "SWAKVPool":
                for is_window, part in enumerate((pool.full_kv_pool, pool.swa_kv_pool)):
                    layers = [layer for layer, (_, kind) in pool.layers_mapping.items() if kind == is_window]
                    total = model and model.get_swa_num_kv_heads(1) if is_window else heads
                    yield from self._attention(part, layers, total)
            case "HybridLinearKVPool":
                layers = [*pool.full_attention_layer_id_mapping]
                yield from self._attention(pool.full_kv_pool, layers, heads)
                yield from map(Stored, self._state(pool.mamba_pool))
            case name:
                layers = [*range(pool.start_layer, pool.start_layer + pool.layer_num)]
                yield from self._attention(
                    pool.main_pool if name == "MiniMaxSparseKVPool" else pool, layers, heads
                )

    def _attention(self, pool: Any, layers: list[int], model_heads: int | None) -> Iterator[Stored]:
        kind, layout = type(pool).__name__, getattr(pool, "kv_cache_layout", "nhd")
        if kind in ("MHATokenToKVPool", "MHATokenToKVPoolMXFP8") and layout == "nhd":
            # Unless the model says that a lone head is a replica, it counts as a head of its own.
            is_replica = pool.head_num == 1 and model_heads and self.ranks % model_heads == 0
            total = (
                model_heads if model_heads and is_replica and not self.padding else pool.head_num * self.ranks
            )
            for index, layer in enumerate(layers):
                yield from self._heads(pool, index, layer, total)
        elif kind in ("MLATokenToKVPool", "DSATokenToKVPool") or self.host_latents is not None:
            yield from map(Stored, self._latents(pool, layers))
        elif kind == "MLATokenToKVPoolFP4":
            for layer, *parts in zip(layers, pool.kv_buffer, pool.kv_scale_buffer, strict=True):
                rows, scales = (self._paged(each.flatten(1)) for each in parts)
                values = attrs.evolve(canonical.latent(layer, rows), packing="SGLang's FP4 latent")
                yield Stored(values, (attrs.evolve(values, name=f"{values.name}.scale", tensor=scales),))
        else:
            raise ValueError(f"pdfsm cannot move a {kind} in the layout {layout!r}. Use another backend")

    def _heads(self, pool: Any, index: int, layer: int, total: int) -> Iterator[Stored]:
        scales = [_scales(pool, half, index) for half in "kv"]
        dtype = torch.uint8 if scales[0] else pool.dtype
        keys, values = (self._paged(each[index].view(dtype)) for each in (pool.k_buffer, pool.v_buffer))
        packing = ", ".join(filter(None, [_scaling(pool, layer) if scales[0] else "", self.padding]))
        is_interleaved = layer in self.interleaved_layers
        halves = canonical.attention(
            layer, keys, values, total, is_interleaved=is_interleaved, packing=packing
        )
        for half, own in zip(halves, scales, strict=True):
            yield Stored(half, tuple(self._scale(half, *each) for each in own.items()))

    def _scale(self, values: Buffer, name: str, tensor: torch.Tensor) -> Buffer:
        if tensor.dim() > 3:  # A kernel's tiles, by page and head.
            axes = " ".join(["page", "head", *_INNER_AXES[: tensor.dim() - 2]])
        else:
            axes, tensor = values.axes, self._paged(tensor.view(len(tensor), values.tensor.shape[2], -1))
        return attrs.evolve(values, name=f"{values.name}.{name}", tensor=tensor, axes=axes)

    def _latents(self, pool: Any, layers: list[int]) -> Iterator[Buffer]:
        latents = pool.kv_buffer if self.host_latents is None else self.host_latents
        for layer, tensor in zip(layers, latents, strict=True):
            if len(tensor) >= self.page_size:
                rows = self._paged(tensor.view(pool.dtype)).flatten(2)
                yield canonical.latent(layer, rows, is_interleaved=layer in self.interleaved_layers)
        indexes = pool.index_key_cache.buffer if type(pool).__name__.endswith("DSATokenToKVPool") else ()
        for layer, tensor in zip(layers, indexes, strict=False):
            if tensor.numel():
                packing = "SGLang's sparse index"
                yield Buffer(f"layer{layer}.index", tensor, "page dim", layer=layer, packing=packing)

    def _paged(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(rows[: len(rows) - len(rows) % self.page_size], 0, (-1, self.page_size))

    def _state(self, pool: Any) -> Iterator[Buffer]:
        counts = collections.Counter[str]()
        for field, tensor, shard_axis, layer in pool._iter_transfer_state_entries():
            name, axes = f"layer{layer}.{field}", [*_INNER_AXES[: tensor.dim() - 1]]
            counts[name] += 1
            segments: _Segments = ()
            if shard_axis is not None and field == "conv":
                segments = self._conv_segments(pool, tensor.shape[1 + shard_axis])
                if not segments:
                    # Nothing says how its channels are dealt out, so it moves only between equal TP.
                    tensor, axes, shard_axis = tensor[:, None], ["", *axes], 0
            if shard_axis is not None:
                axes[shard_axis] = "channel"
            yield Buffer(
                f"{name}{counts[name] - 1}",
                tensor,
                " ".join(["slot", *axes]),
                layer=layer,
                segments=segments,
                packing="SGLang's Mamba state",
            )

    def _conv_segments(self, pool: Any, channels: int) -> _Segments:
        if sum(listed := tuple(pool.conv_shard_groups or ())) == channels * self.ranks:
            return listed
        held = sum(size // min(parts, self.ranks) for size, parts in self.mamba2_segments)
        return self.mamba2_segments if held == channels else ()


def _scales(pool: Any, half: str, index: int) -> dict[str, torch.Tensor]:
    kinds = {"scale": f"{half}_scale_buffer", "tiled_scale": f"native_{half}_scale_buffer"}
    found = {name: getattr(pool, attribute, None) for name, attribute in kinds.items()}
    return {name: each[index].view(torch.uint8) for name, each in found.items() if each is not None}


def _scaling(pool: Any, layer: int) -> str:
    if type(pool).__name__ == "MHATokenToKVPoolMXFP8":
        return "SGLang's mxfp8 KV"
    method = pool.quant_method
    if not method.needs_global_scale():
        return f"SGLang's {method.name} KV"
    # From one checkpoint, SGLang derives other scales on each kind of GPU.
    keys, values = float(method.k_scales_gpu[layer]), float(method.v_scales_gpu[layer])
    return f"SGLang's {method.name} KV with the global scales {keys:.7g} and {values:.7g}"


def _padding(config: Any) -> str:
    """On a CPU, SGLang adds empty heads until its ranks can share them. Only the runner's config says so."""
    real = getattr(config, "original_total_num_kv_heads", None)
    total = getattr(config, "num_key_value_heads", real)
    return "" if real in (None, total) else f"SGLang's {real} KV heads padded to {total} for its TP"


def _mamba2_segments(model: Any, ranks: int) -> tuple[tuple[int, int], ...]:
    """Mamba2 convolves x, B and C. Ranks share x by channel, and the others by group, or all hold the one."""
    found = {
        (each.tp_size, each.intermediate_size, each.norm.n_groups, each.ssm_state_size)
        for each in model.modules()
        if type(each).__name__ == "MambaMixer2"
    }
    if len(found) != 1:
        return ()
    tp_size, channels, groups, state_size = found.pop()
    return ((channels, channels), *[(groups * state_size, groups)] * 2) if tp_size == ranks else ()
