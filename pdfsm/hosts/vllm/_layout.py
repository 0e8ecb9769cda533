"""Describes vLLM's cache groups to pdfsm, and turns their block tables into page tables."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch

from pdfsm import Buffer, BufferGroup, KVCache, OwnedPages
from pdfsm.engine.buffers import beside_interleaved_rotary
from pdfsm.hosts.vllm._buffers import Layer, is_draft, layer_numbers
from pdfsm.hosts.vllm._versions import CacheGroup

Blocks = Sequence[Sequence[int]]
"""A table for each of vLLM's groups."""
_NULL_BLOCK = 0


@attrs.frozen
class _Group:
    of: CacheGroup
    pages: BufferGroup
    pages_per_block: int
    """A kernel may split the scheduler's blocks."""
    owners: int
    """Under DCP by blocks: among how many ranks the blocks are dealt."""
    tensors: Sequence[torch.Tensor] = ()


class CacheLayout:
    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        groups: Sequence[CacheGroup],
        vllm_config: Any,
        num_blocks: int,
        rank: int,
        model: torch.nn.Module | None,
    ) -> None:
        modules = vllm_config.compilation_config.static_forward_context
        num_layers = vllm_config.model_config.get_total_num_hidden_layers()
        names = [name for group in groups for name in group.specs] if vllm_config.speculative_config else []
        drafts = {name for name in names if is_draft(name, num_layers)}
        shapes = {
            spec for each in groups if each.kind in ("full", "window") for spec in _shapes(each, drafts)
        }
        self._rank, self._groups = rank, dict[str, _Group]()
        held = {
            group.index: [
                Layer(layer, _checked(layer, tensors[layer], num_blocks), spec, modules[layer], vllm_config)
                for layer, spec in group.specs.items()
                if layer in tensors
            ]
            for group in groups
        }
        paged = [each for group in groups if group.kind in ("full", "window") for each in held[group.index]]
        numbers = layer_numbers(paged, num_layers)
        interleaved = set(map(id, beside_interleaved_rotary(model)))
        found: dict[str, list[Buffer]] = {}
        for group in groups:
            name, layers = f"kv{group.index or ''}", held[group.index]
            # A layer may share an earlier one's cache. Layers of different groups share memory by design.
            for layer in {each.tensor.data_ptr(): each for each in reversed(layers)}.values():
                has_one_shape = len(shapes) == 1 and layer.name not in drafts
                about = numbers.get(layer.name), has_one_shape, id(layer.module) in interleaved
                buffers = [*layer.states()] if group.kind == "state" else layer.attention(*about)
                found[layer.name] = [_in_group(each, name, group, layer.name in drafts) for each in buffers]
            if layers:
                split = len(layers[0].tensor) // num_blocks
                described = _describe(group, split, vllm_config.parallel_config)
                self._groups[name] = attrs.evolve(described, tensors=[each.tensor for each in layers])
        self.hooked_layers = [
            name
            for name, module in modules.items()
            if name in found and hasattr(module, "impl") and not self._moves_last(found[name][0].group)
        ]
        """Those that vLLM reports as it computes them. All others count as one layer after them."""
        places = {name: place for place, name in enumerate(self.hooked_layers)}
        self.cache = KVCache(
            [
                attrs.evolve(each, layer=places.get(name, len(places)))
                for name in sorted(found, key=lambda name: (places.get(name, len(places)), name))
                for each in found[name]
            ],
            {name: group.pages for name, group in self._groups.items()},
        )

    def source(self, blocks: Blocks, num_tokens: int, last: bool) -> dict[str, Any]:
        tables = {
            name: self._table(group, blocks[group.of.index])
            for name, group in self._groups.items()
            if last or not self._moves_last(name)
        }
        for name, table in tables.items():
            if (group := self._groups[name]).of.is_chunked and (size := group.pages.page_size):
                # The window reaches back into the chunk before, which is freed, and which no decode reads.
                table[: group.of.first_read(num_tokens - 1) // size] = _NULL_BLOCK
        return tables

    def destination(self, blocks: Blocks, kept_tokens: int, num_tokens: int) -> dict[str, Any]:
        """vLLM allocates only what the tokens after `kept_tokens` will read. Other pages are passed over."""
        tables = {name: self._table(group, blocks[group.of.index]) for name, group in self._groups.items()}
        for name, group in self._groups.items():
            if (size := group.pages.page_size) is None:
                continue
            span, window = size * group.pages.dcp_size, group.of.window or num_tokens
            wanted = range(group.of.first_read(kept_tokens) // span, -(-kept_tokens // span))
            offered = range(max(0, num_tokens - window - 1) // span, -(-num_tokens // span))
            if wanted.start > offered.start or wanted.stop < offered.stop:
                tables[name] = _only(tables[name], wanted, offered.stop)
        return tables

    def no_tables(self, num_tokens: int) -> dict[str, Any]:
        """For a request that needs none of its tokens."""
        return {
            name: np.zeros(0 if group.pages.slots else num_tokens, np.int64)
            for name, group in self._groups.items()
        }

    def prefixes(self, cached_tokens: int) -> dict[str, int]:
        return {name: cached_tokens * group.of.is_prefix_cached for name, group in self._groups.items()}

    def zero_unfilled(self, blocks: Blocks, cached_tokens: int, num_tokens: int) -> None:
        """The blocks that a load fills only in part: its last, and those where a window starts.

        vLLM leaves that to the connector, and some kernels multiply the rest of a block by zero.
        """
        for group in self._groups.values():
            if group.pages.slots:
                continue
            span, split = group.of.block_size * group.pages.dcp_size * group.owners, group.pages_per_block
            cached = cached_tokens * group.of.is_prefix_cached
            first, table = max(cached, group.of.first_read(num_tokens)), blocks[group.of.index]
            new, filled = -(-cached // span), -(-first // span)
            unfilled = {*table[new:filled], *table[max(new, num_tokens // span) : -(-num_tokens // span)]}
            for block, tensor in itertools.product(unfilled - {_NULL_BLOCK}, group.tensors):
                tensor[block * split : (block + 1) * split].zero_()

    def _moves_last(self, name: str) -> bool:
        return self._groups[name].of.kind != "full"

    def _table(self, group: _Group, blocks: Sequence[int]) -> Any:
        if group.of.kind == "state":  # Earlier blocks are checkpoints, and later ones scratch for drafts.
            blocks = blocks[: max(1, len(blocks) - group.of.speculative_blocks)][-1:]
        table, split = np.array(blocks, np.int64), group.pages_per_block
        pages = (table[:, None] * split + np.arange(split)).reshape(-1)
        pages[np.repeat(table == _NULL_BLOCK, split)] = -1  # Refused if it should have to move.
        if group.owners == 1:
            return pages
        owner = np.arange(len(pages) * group.owners) // split % group.owners
        return OwnedPages(owner == self._rank % group.owners, pages)


def _only(table: Any, wanted: range, length: int) -> OwnedPages:
    is_held = np.asarray(table.mask) if isinstance(table, OwnedPages) else np.ones(len(table), bool)
    entries, pages = np.flatnonzero(is_held), np.asarray(getattr(table, "pages", table))
    is_wanted, mask = (wanted.start <= entries) & (entries < wanted.stop), np.zeros(length, bool)
    mask[entries[is_wanted]] = True
    return OwnedPages(mask, pages[is_wanted])


def _shapes(group: CacheGroup, drafts: set[str]) -> list[tuple[int, int]]:
    specs = [spec for name, spec in group.specs.items() if name not in drafts]
    return [(getattr(spec, "num_kv_heads", 0), getattr(spec, "head_size", 0)) for spec in specs]


def _checked(name: str, tensor: object, num_blocks: int) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"pdfsm cannot map the KV cache of {name!r}: it is a {type(tensor).__name__}")
    if tensor.dim() != 4 or len(tensor) % num_blocks:
        problem = f"its shape is {tuple(tensor.shape)}, not ({num_blocks} blocks, heads, tokens, content)"
        raise ValueError(f"pdfsm cannot map the KV cache of {name!r}: {problem}")
    return tensor


def _in_group(buffer: Buffer, name: str, group: CacheGroup, is_draft: bool) -> Buffer:
    """Without its KV a draft guesses worse, and the model corrects it."""
    axes = buffer.axes.replace(" token ", " row ") if group.kind == "ring" else buffer.axes
    return attrs.evolve(buffer, group=name, axes=axes, optional=is_draft)


def _describe(group: CacheGroup, split: int, parallel: Any) -> _Group:
    if group.kind in ("state", "ring"):
        return _Group(group, BufferGroup(slots=True), split, 1)
    # One more than a request keeps: a decode that computes the last token again reads that much further back.
    pages = BufferGroup(
        page_size=group.block_size // split, window=group.window + 1 if group.window else None
    )
    ranks = parallel.decode_context_parallel_size if group.is_dcp_sharded else 1
    if ranks == 1 or parallel.cp_kv_cache_interleave_size == 1:
        return _Group(group, attrs.evolve(pages, dcp_size=ranks), split, 1)
    if parallel.cp_kv_cache_interleave_size != group.block_size:
        raise ValueError(f"pdfsm needs --cp-kv-cache-interleave-size 1 or {group.block_size}, the block size")
    return _Group(group, attrs.evolve(pages, partial=True), split, ranks)
