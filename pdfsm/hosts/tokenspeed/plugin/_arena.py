"""Describes TokenSpeed's cache arena to pdfsm, and turns its scheduler's block tables into pdfsm's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
import numpy.typing as npt
import torch
from tokenspeed.runtime.layers.attention.kv_cache.recipes.plan import cache_field_layer_id, cache_field_plane
from tokenspeed.runtime.layers.attention.kv_cache.recipes.transfer import (
    CacheFieldPartition,
    build_cache_transfer_schema,
)
from tokenspeed.runtime.layers.paged_attention import PagedAttention

from pdfsm import Buffer, BufferGroup, KVCache, OwnedPages
from pdfsm.engine import buffers as canonical

Blocks: TypeAlias = Mapping[str, npt.NDArray[np.integer[Any]]]
"""One request's row of each group's block table."""
# By exact name: their subclasses store rows in other ways.
_PLAIN_POOLS = ("MHATokenToKVPool", "MLATokenToKVPool")


class Arena:
    """This rank's fields. Plain keys, values and latents get the names that every engine knows."""

    def __init__(self, executor: Any, fields_by_step: Sequence[Sequence[str]], rank: int, ranks: int) -> None:
        pool, runner, draft = executor.token_to_kv_pool, executor.model_runner, executor._draft_model_runner
        self._arena, self._model, self._rank, self._ranks = pool.arena, runner.model_config, rank, ranks
        self._schema = build_cache_transfer_schema(
            pool.arena.plan, model_config=self._model, draft_model_config=draft and draft.model_config
        )
        self._is_plain = type(pool).__name__ in _PLAIN_POOLS
        self._interleaved = {
            each.layer_id
            for each in runner.model.modules()
            if isinstance(each, PagedAttention) and not getattr(each.rotary_emb, "is_neox_style", True)
        }
        held = {field.group_id for field in pool.arena.plan.fields}  # A stage may hold nothing of a group.
        self._specs = {spec.group_id: spec for spec in pool.arena.cache_group_specs if spec.group_id in held}
        self._groups = {name: _group(spec) for name, spec in self._specs.items()}
        self.steps = len(fields_by_step)
        """How often a forward pass records on the step counter."""
        self.page_tokens = math.lcm(*(each.page_size or 1 for each in self._groups.values()))
        buffers = [
            attrs.evolve(buffer, layer=step, group=field.group_id)
            for step, names in enumerate(fields_by_step)
            for field in map(pool.arena.plan.field, names)
            for buffer in self._buffers(field)
        ]
        self.cache = KVCache(buffers, self._groups)

    def history(self, blocks: Blocks, num_tokens: int) -> Blocks:
        """The blocks that a chunk hands over if it is not the last."""
        return {
            name: blocks[name][: num_tokens // group.page_size].copy()
            for name, group in self._groups.items()
            if group.page_size and not group.window
        }

    def prefixes(self, prefix_tokens: int) -> dict[str, int]:
        sizes = {name: group.page_size for name, group in self._groups.items()}
        return {name: prefix_tokens - prefix_tokens % size for name, size in sizes.items() if size}

    def tables(self, blocks: Blocks, num_tokens: int, prefix_tokens: int = 0) -> dict[str, Any]:
        """Raises `ValueError` if the scheduler has no block where one is needed."""
        tables: dict[str, Any] = {}
        for name in self._groups.keys() & blocks.keys():
            spec, group = self._specs[name], self._groups[name]
            stop = -(-num_tokens // spec.block_granularity)
            first_token = max(prefix_tokens, num_tokens - (group.window or num_tokens))
            start = stop - 1 if group.slots else first_token // spec.block_granularity
            # Block 0 stands for none, and -1 fills a short row.
            if len(row := blocks[name][:stop]) < stop or (row[start:] <= 0).any():
                raise ValueError(f"the scheduler's table {name!r} lacks blocks for {num_tokens} tokens")
            row = row[start:] if group.slots else row.clip(0)
            if (owners := spec.shard_count) > 1:
                is_ours = (row > 0) & ((row - 1) % owners == self._rank % owners)
                tables[name] = OwnedPages(is_ours, (row[is_ours] - 1) // owners + 1)
            else:
                tables[name] = row
        return tables

    def _buffers(self, field: Any) -> Iterator[Buffer]:
        layer, plane = cache_field_layer_id(field.field_id), cache_field_plane(field.field_id)
        pages, partition = self._pages(field), self._partition(field, plane)
        if (draft_layer := layer - self._model.num_attention_layers) >= 0:
            yield self._own(f"draft.layer{draft_layer}.{plane}", pages, partition, "TokenSpeed's draft KV")
        elif self._groups[field.group_id].window:
            # Its scheduler keeps one token less than the others, which a decode on vLLM would need.
            yield self._own(f"layer{layer}.{plane}", pages, partition, "TokenSpeed's sliding window")
        elif not (self._is_plain and pages.dtype.is_floating_point and pages.dtype.itemsize == 2):
            yield self._own(f"layer{layer}.{plane}", pages, partition, f"TokenSpeed's {plane}")
        elif plane == "latent_kv":
            yield canonical.latent(layer, pages.flatten(2), is_interleaved=layer in self._interleaved)
        elif plane == "k":
            values = self._pages(self._arena.plan.field(f"layer.{layer}.v"))
            yield from canonical.attention(
                layer, pages, values, partition.global_extent, is_interleaved=layer in self._interleaved
            )
        elif plane != "v":
            yield self._own(f"layer{layer}.{plane}", pages, partition, f"TokenSpeed's {plane}")

    def _pages(self, field: Any) -> torch.Tensor:
        count = self._arena.plan.group(field.group_id).page_count
        pages: torch.Tensor = self._arena.field(field.field_id).view(count, *field.shape)
        return pages

    def _partition(self, field: Any, plane: str) -> Any:
        """None if every rank holds the same values."""
        partition, config = self._schema.partition_for(field.field_id), self._model.hf_text_config
        if partition is not None or plane not in ("conv", "ssm"):
            return partition
        # TokenSpeed's schema leaves out Mamba2, whose ranks each hold a share of C, of B and of x.
        if not hasattr(config, "mamba_num_heads"):
            raise ValueError(f"pdfsm cannot tell how ranks share the cache field {field.field_id!r}")
        if plane == "ssm":
            return CacheFieldPartition(0, config.mamba_num_heads)
        parts = (
            *[config.n_groups * config.ssm_state_size] * 2,
            config.mamba_num_heads * config.mamba_head_dim,
        )
        return CacheFieldPartition(0, sum(parts), parts)

    def _own(self, name: str, pages: torch.Tensor, partition: Any, packing: str) -> Buffer:
        """Its pages move whole, since a kernel may order a page's bytes as it likes."""
        if partition is None:
            return Buffer(name, pages.view(len(pages), -1), "page values", packing=packing)
        before, channels = math.prod(pages.shape[1 : partition.axis + 1]), pages.shape[partition.axis + 1]
        shards, parts = partition.global_extent // channels, partition.global_parts
        if shards < self._ranks and channels > 1:  # Several ranks hold the same run of channels.
            parts = [(each, shards) for each in parts or [partition.global_extent]]
        return Buffer(
            name,
            pages.view(len(pages), before, channels, -1),
            "page rows channel values",
            total_heads=partition.global_extent,
            segments=parts,
            packing=packing,
        )


def blocks_of(op: Any) -> list[Blocks]:
    tables = op.block_tables_arrays()
    return [{name: table[row] for name, table in tables.items()} for row in range(len(op.request_ids))]


def _group(spec: Any) -> BufferGroup:
    if spec.transfer_policy == "latest_snapshot":
        return BufferGroup(slots=True)
    if spec.transfer_policy != "full_suffix":
        raise ValueError(
            f"pdfsm does not know the transfer policy {spec.transfer_policy!r} of {spec.group_id!r}"
        )
    window = max(1, spec.sliding_window_tokens - 1) if spec.retention == "sliding_window" else None
    return BufferGroup(page_size=spec.block_granularity, window=window, partial=spec.shard_count > 1)
