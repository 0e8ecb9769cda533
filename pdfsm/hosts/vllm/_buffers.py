"""Describes one layer's cache to pdfsm. vLLM gives a view of shape [block, head, token, content]."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import attrs
import torch

from pdfsm.hosts.vllm._identity import cache_format
from pdfsm.kv.cache import Buffer

# These keep a token's values together in `content`, so tokens can move between any two of a kind.
_TOKEN_ORDERED_BACKENDS = frozenset({
    "FLASH_ATTN", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN",
    "CPU_MLA", "CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA",
})  # fmt: skip
_INNER_AXES = ("a", "b", "c", "d")


@attrs.frozen
class Layer:
    name: str
    tensor: torch.Tensor
    spec: Any
    module: Any
    vllm_config: Any

    @property
    def ranks(self) -> int:
        return int(self.vllm_config.parallel_config.tensor_parallel_size)

    def attention(self, has_one_shape: bool) -> Buffer:
        """`has_one_shape` says that the model's config speaks for all its layers."""
        spec, tensor, backend = self.spec, self.tensor, self.module.get_attn_backend().get_name()
        if not hasattr(spec, "num_kv_heads"):
            return Buffer(self.name, tensor[:, None], f"page head slots rows {backend}", opaque=True)
        is_packed = spec.state_content_bytes is not None or spec.num_head_slots is not None
        opaque = is_packed or backend not in _TOKEN_ORDERED_BACKENDS or spec.tokens_per_state != 1
        # The two sides compare axis names, so a name that spells the packing makes them refuse another.
        content = ["dim", *([backend, getattr(self.module, "isa", "")] if opaque else [])]
        if tensor.element_size() == 1:
            content.append(cache_format(self.vllm_config.cache_config.cache_dtype))
        if opaque and not tensor[0, 0].is_contiguous():
            content.append("interleaved")
        axes = f"{'token' if spec.tokens_per_state == 1 else 'row'} {'.'.join(filter(None, content))}"
        if "MLA" in type(spec).__name__:
            return Buffer(self.name, tensor, f"page latent {axes}", opaque=opaque)
        if tensor.shape[1] != spec.num_kv_heads or "interleaved" in content:
            # Its heads cannot be told apart, so each rank's share counts as one, and TP must be equal.
            return Buffer(self.name, tensor[:, None], f"page head slots {axes}", opaque=True)
        total = self._total_heads(has_one_shape)
        return Buffer(self.name, tensor, f"page head {axes}", total_heads=total, opaque=opaque)

    def states(self) -> Iterator[Buffer]:
        """A block of a Mamba layer holds its states one after the other."""
        raw, start = self.tensor[:, 0, 0], 0
        for index, (shape, dtype) in enumerate(zip(self.spec.shapes, self.spec.dtypes, strict=True)):
            size_bytes = math.prod(shape) * dtype.itemsize
            state = torch.unflatten(raw[:, start : start + size_bytes].view(dtype), 1, shape)
            start += size_bytes
            yield self._state(f"{self.name}.state{index}", state, is_conv=index == 0)

    def _state(self, name: str, state: torch.Tensor, is_conv: bool) -> Buffer:
        from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

        axes = _INNER_AXES[: state.dim() - 1]
        if self.spec.tp_replicated:
            return Buffer(name, state, " ".join(["slot", *axes]))
        if self.spec.mamba_type.name not in ("MAMBA1", "MAMBA2", "GDN_ATTN", "SHORT_CONV"):
            return Buffer(name, state[:, None], " ".join(["slot", "channel", *axes]))
        if not is_conv:
            return Buffer(name, state, " ".join(["slot", "channel", *axes[1:]]))
        state = state if is_conv_state_dim_first() else state.transpose(1, 2)
        return Buffer(name, state, "slot channel width", segments=self._conv_segments(state.shape[1]))

    def _conv_segments(self, channels: int) -> tuple[int | tuple[int, int], ...]:
        """Ranks split each projection that feeds the convolution on its own."""
        kind = self.spec.mamba_type.name
        if kind not in ("MAMBA2", "GDN_ATTN"):
            return ()
        values = math.prod(self.spec.shapes[1][:2])
        other = (channels - values) // 2
        if kind == "GDN_ATTN":
            return other * self.ranks, other * self.ranks, values * self.ranks
        model = self.vllm_config.model_config.hf_text_config
        is_replicated = getattr(model, "n_groups", getattr(model, "mamba_n_groups", None)) == 1
        shared = (other, 1) if is_replicated else other * self.ranks
        return values * self.ranks, shared, shared

    def _total_heads(self, has_one_shape: bool) -> int:
        """A lone head may be a replica. Where vLLM does not say, it counts as distinct."""
        held, shards = self.spec.num_kv_heads, self.spec.max_tp_shards
        if shards is None and held == 1 and has_one_shape:
            shards = self.vllm_config.model_config.get_total_num_kv_heads()
        return int(held * min(self.ranks, shards or self.ranks))
