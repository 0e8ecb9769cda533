"""Describes vLLM's cache tensors to pdfsm. Each is a view of shape [block, head, token, content]."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from pdfsm.kv.cache import Buffer, KVCache

# These keep a token's K and then its V in `content`, so tokens can move between any two of them.
_TOKEN_ORDERED_BACKENDS = frozenset({"FLASH_ATTN", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN"})
# By exact name: their subclasses drop, pool or compress tokens.
_SHARDED_SPEC, _REPLICATED_SPEC = "FullAttentionSpec", "MLAAttentionSpec"
_UNSUPPORTED_PARALLELISM = (
    "pipeline_parallel_size",
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
)


def check_supported(vllm_config: Any, kv_cache_config: Any) -> None:
    for name in _UNSUPPORTED_PARALLELISM:
        if (size := getattr(vllm_config.parallel_config, name)) > 1:
            raise ValueError(f"pdfsm's vLLM connector needs {name}=1, not {size}")
    if (groups := len(kv_cache_config.kv_cache_groups)) != 1:
        raise ValueError(f"pdfsm's vLLM connector needs a model with one KV cache group, not {groups}")


def describe(
    tensors: Mapping[str, torch.Tensor], vllm_config: Any, kv_cache_config: Any
) -> tuple[KVCache, int]:
    """The cache, and the number of its pages in one of the scheduler's blocks, which a kernel may split."""
    group_spec = kv_cache_config.kv_cache_groups[0].kv_cache_spec
    specs = getattr(group_spec, "kv_cache_specs", {})
    is_uniform = not specs and vllm_config.speculative_config is None
    buffers: dict[int, Buffer] = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.Tensor) and tensor.data_ptr() in buffers:
            continue  # This layer shares an earlier one's cache.
        spec = specs.get(name, group_spec)
        if problem := _obstacle(tensor, spec, kv_cache_config.num_blocks):
            raise ValueError(f"pdfsm cannot map the KV cache of {name!r}: {problem}")
        buffers[tensor.data_ptr()] = _buffer(name, tensor, len(buffers), spec, vllm_config, is_uniform)
    cache = KVCache(buffers.values())
    return cache, next(iter(buffers.values())).tensor.shape[0] // kv_cache_config.num_blocks


def _obstacle(tensor: object, spec: Any, num_blocks: int) -> str | None:
    if (kind := type(spec).__name__) not in (_SHARDED_SPEC, _REPLICATED_SPEC):
        return f"it is a {kind}, and only {_SHARDED_SPEC} and {_REPLICATED_SPEC} are supported"
    if spec.tokens_per_state != 1:
        return f"it keeps one state for {spec.tokens_per_state} tokens"
    if spec.num_head_slots is not None:
        return "its attention backend packs the heads in a way of its own. Choose another backend or dtype."
    if not isinstance(tensor, torch.Tensor):
        return f"it is a {type(tensor).__name__}, not a tensor"
    if (
        tensor.dim() != 4
        or tensor.shape[1] != spec.num_kv_heads
        or tensor.shape[0] * tensor.shape[2] != num_blocks * spec.block_size
        or spec.block_size % tensor.shape[2]
    ):
        expected = f"({num_blocks} blocks, {spec.num_kv_heads} heads, {spec.block_size} tokens, content)"
        return f"its shape is {tuple(tensor.shape)}, not {expected}"
    return None


def _buffer(
    name: str, tensor: torch.Tensor, index: int, spec: Any, vllm_config: Any, is_uniform: bool
) -> Buffer:
    layer = vllm_config.compilation_config.static_forward_context[name]
    backend = layer.get_attn_backend().get_name()
    opaque = backend not in _TOKEN_ORDERED_BACKENDS or spec.state_content_bytes is not None
    if opaque and not tensor[0, 0].is_contiguous():
        raise ValueError(
            f"pdfsm cannot map the KV cache of {name!r}: {backend} packs its pages, and their heads are "
            "interleaved. Set VLLM_KV_CACHE_LAYOUT=LBHNC."
        )
    # The two sides compare axis names, so a name that spells the packing makes them refuse a different one.
    content = ["dim"]
    if opaque:
        content += [backend, getattr(layer, "isa", "")]
    if tensor.element_size() == 1:
        content.append(vllm_config.cache_config.cache_dtype)
    is_replicated = type(spec).__name__ == _REPLICATED_SPEC
    return Buffer(
        name,
        tensor,
        f"page {'latent' if is_replicated else 'head'} token {'.'.join(filter(None, content))}",
        layer=index,
        total_heads=None if is_replicated else _total_heads(spec.num_kv_heads, vllm_config, is_uniform),
        opaque=opaque,
    )


def _total_heads(held: int, vllm_config: Any, is_uniform: bool) -> int:
    """A lone head may be a replica. Where layers differ vLLM does not say, and it counts as distinct."""
    ranks: int = vllm_config.parallel_config.tensor_parallel_size
    if held == 1 and is_uniform:
        return min(ranks, int(vllm_config.model_config.get_total_num_kv_heads()))
    return held * ranks
