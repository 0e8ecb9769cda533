"""Describes one layer's cache to pdfsm. vLLM gives a view of shape [block, head, token, content]."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import torch

from pdfsm import Buffer
from pdfsm.engine import buffers
from pdfsm.hosts.vllm._identity import cache_format

# These keep a token's values together in `content`: K and then V, or MLA's latent and then its rotary part.
_TOKEN_ORDERED_BACKENDS = frozenset({
    "FLASH_ATTN", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN",
    "CPU_MLA", "CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA",
})  # fmt: skip
# These kernels of CPU_ATTN keep a head's K as dim by token, and then its V as token by dim.
_TRANSPOSING_KERNELS = ("vec", "vec16")
_LAYER_NAME = re.compile(r"(?!.*draft)\D*\.(\d+)\.\D*")
_DRAFT_PREFIXES = ("draft", "mtp.")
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

    @property
    def has_rows(self) -> bool:
        """Whether it is known where each token's values lie."""
        spec = self.spec
        if not hasattr(spec, "num_kv_heads") or spec.tokens_per_state != 1:
            return False
        is_packed = spec.state_content_bytes is not None or spec.num_head_slots is not None
        return not is_packed and (self._backend in _TOKEN_ORDERED_BACKENDS or self._is_transposed)

    def attention(self, number: int | None, has_one_shape: bool, is_interleaved: bool) -> list[Buffer]:
        """`number` is None unless it is that layer's one cache, and has rows.

        `has_one_shape` says that the model's config speaks for all its layers.
        """
        tensor, spec = self._typed(), self.spec
        if number is not None and tensor.dtype.is_floating_point:
            if self._is_latent:
                return [buffers.latent(number, tensor[:, 0], is_interleaved=is_interleaved)]
            if 0 < spec.head_size_v == tensor.shape[3] - spec.head_size:
                keys, values = self._keys_and_values(tensor)
                total = self._total_heads(has_one_shape)
                return buffers.attention(number, keys, values, total, is_interleaved=is_interleaved)
        return [self._in_its_own_way(tensor, has_one_shape)]

    @property
    def _backend(self) -> str:
        return str(self.module.get_attn_backend().get_name())

    @property
    def _is_latent(self) -> bool:
        return "MLA" in type(self.spec).__name__

    @property
    def _is_transposed(self) -> bool:
        is_plain = self._backend == "CPU_ATTN" and self.tensor[0, 0].is_contiguous()
        return is_plain and getattr(self.module, "isa", "") in _TRANSPOSING_KERNELS

    def _typed(self) -> torch.Tensor:
        """vLLM keeps fp8 as bytes."""
        is_fp8 = self.has_rows and (name := self._format()).startswith("float8")
        return self.tensor.view(getattr(torch, name)) if is_fp8 else self.tensor

    def _format(self) -> str:
        is_bytes = self.tensor.element_size() == 1
        return cache_format(self.vllm_config.cache_config.cache_dtype) if is_bytes else ""

    def _keys_and_values(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each as [page, token, head, dim]."""
        tokens, size = tensor.shape[2], self.spec.head_size
        if not self._is_transposed:
            return tensor.transpose(1, 2)[..., :size], tensor.transpose(1, 2)[..., size:]
        keys, values = tensor.flatten(2).tensor_split([size * tokens], 2)
        return (
            torch.unflatten(keys, 2, (size, tokens)).permute(0, 3, 1, 2),
            torch.unflatten(values, 2, (tokens, -1)).transpose(1, 2),
        )

    def _in_its_own_way(self, tensor: torch.Tensor, has_one_shape: bool) -> Buffer:
        spec, opaque = self.spec, not self.has_rows or self._is_transposed
        is_mixed = opaque and not tensor[0, 0].is_contiguous()
        traits = [self._backend, getattr(self.module, "isa", ""), "interleaved" * is_mixed] if opaque else []
        kind = " ".join(filter(None, [*traits, self._format()]))
        packing = f"vLLM's packed {kind} blocks" if opaque else f"vLLM's draft or extra KV {kind}".strip()
        axes = "token dim" if getattr(spec, "tokens_per_state", None) == 1 else "row dim"
        if hasattr(spec, "num_kv_heads") and self._is_latent:
            return Buffer(self.name, tensor, f"page latent {axes}", opaque=opaque, packing=packing)
        if tensor.shape[1] != getattr(spec, "num_kv_heads", 0) or is_mixed:
            # Its heads cannot be told apart, so each rank's share counts as one, and TP must be equal.
            return Buffer(self.name, tensor[:, None], f"page head slots {axes}", opaque=True, packing=packing)
        total = self._total_heads(has_one_shape)
        return Buffer(
            self.name, tensor, f"page head {axes}", total_heads=total, opaque=opaque, packing=packing
        )

    def states(self) -> Iterator[Buffer]:
        """A block of a Mamba layer holds its states one after the other."""
        raw, start = self.tensor[:, 0, 0], 0
        for index, (shape, dtype) in enumerate(zip(self.spec.shapes, self.spec.dtypes, strict=True)):
            size_bytes = math.prod(shape) * dtype.itemsize
            state = torch.unflatten(raw[:, start : start + size_bytes].view(dtype), 1, shape)
            start += size_bytes
            buffer = self._state(f"{self.name}.state{index}", state, is_conv=index == 0)
            yield attrs.evolve(buffer, packing="vLLM's Mamba state")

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


def is_draft(name: str, num_layers: int) -> bool:
    """A draft's layers have their own prefix, or numbers after the model's."""
    match = _LAYER_NAME.fullmatch(f".{name}")
    return name.startswith(_DRAFT_PREFIXES) or (match is not None and int(match[1]) >= num_layers)


def layer_numbers(layers: Iterable[Layer], num_layers: int) -> dict[str, int]:
    """By name, without the drafts'."""
    matches = {each.name: _LAYER_NAME.fullmatch(f".{each.name}") for each in layers if each.has_rows}
    numbers = {name: int(match[1]) for name, match in matches.items() if match}
    counts = collections.Counter(numbers.values())
    return {name: number for name, number in numbers.items() if number < num_layers and counts[number] == 1}
