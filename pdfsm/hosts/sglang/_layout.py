"""Describes SGLang's pools to pdfsm, and turns its page lists into tables."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
import numpy.typing as npt
import torch

from pdfsm import Buffer, BufferGroup, KVCache
from pdfsm.engine import buffers as canonical

Indices: TypeAlias = npt.NDArray[np.int64]
_FULL, _WINDOW, _STATE, _INDEX = "kv", "swa", "mamba", "dsa"
_INNER_AXES = ("a", "b", "c", "d")


class PoolLayout:
    """What SGLang's own backends would send must all be known here. Anything else is refused."""

    def __init__(self, queue: Any, kv_args: Any, ranks: int, sends_draft: bool, window: int | None) -> None:
        self.page_size: int = kv_args.page_size
        self._kinds: list[str] = [kind.value for kind in kv_args.state_types]
        for kind in self._kinds:
            if kind not in (_WINDOW, _STATE, _INDEX) or self._kinds.count(kind) > 1:
                raise ValueError(f"pdfsm cannot move this model's {kind!r} state. Use another backend")
        model, draft = queue.scheduler.model_config, queue.draft_token_to_kv_pool
        runner = queue.scheduler.tp_worker.model_runner
        rotated = canonical.beside_interleaved_rotary(runner.model)
        interleaved = {each.layer_id for each in rotated if hasattr(each, "layer_id")}
        pools = _Pools(self.page_size, ranks, interleaved, _padding(runner.model_config.hf_text_config))
        known = list(pools.buffers(queue.token_to_kv_pool, model))
        for each in pools.buffers(draft, None) if draft is not None else ():
            layer = model.num_hidden_layers + each.layer
            name, packing = f"draft.{each.name}", "SGLang's draft KV"
            known.append(attrs.evolve(each, name=name, layer=layer, packing=packing, optional=True))
        by_address = {each.tensor.data_ptr(): each for each in reversed(known)}
        entries = [(_FULL, kv_args.kv_data_ptrs, kv_args.kv_data_lens, kv_args.kv_item_lens)]
        entries += zip(
            self._kinds,
            kv_args.state_data_ptrs,
            kv_args.state_data_lens,
            kv_args.state_item_lens,
            strict=True,
        )
        buffers = {
            address: _as_registered(by_address.get(address), kind, size_bytes, page_bytes)
            for kind, *lists in entries
            for address, size_bytes, page_bytes in zip(*lists, strict=True)
            if size_bytes and page_bytes
        }
        kept = [each for each in buffers.values() if sends_draft or not each.name.startswith("draft.")]
        groups = {
            _FULL: BufferGroup(page_size=self.page_size),
            _WINDOW: BufferGroup(page_size=self.page_size, window=window),
            _STATE: BufferGroup(slots=True),
        }
        self._groups = {each.group: groups[each.group] for each in kept}
        self.cache = KVCache(kept, self._groups)
        self.num_layers = 1 + max(each.layer for each in kept)
        self.has_chunks, self.has_only_pages = _FULL in self._groups, not self._kinds

    def chunk(self, pages: Indices) -> dict[str, Indices]:
        """The tables of a chunk that is not the last."""
        return {_FULL: pages} if self.has_chunks else {}

    def whole(
        self, pages: Indices, states: Sequence[Any] | None, num_tokens: int, prefix_pages: int = 0
    ) -> tuple[dict[str, Indices], dict[str, int]]:
        """A whole request's tables, and each one's prefix in tokens. SGLang lists only what follows it."""
        total, lists = prefix_pages + len(pages), {_FULL: pages}
        if total != -(-num_tokens // self.page_size):
            raise ValueError(f"SGLang lists {total} pages of {self.page_size} for its {num_tokens} tokens")
        for kind, state in zip(self._kinds, states or (), strict=True):
            lists[kind] = np.asarray(state).reshape(-1)
        if _INDEX in lists and not np.array_equal(lists[_INDEX], pages):
            raise ValueError("the sparse index lies in other pages than its KV")
        tables, prefixes = {}, {}
        for name in self._groups:
            skipped = 0 if name == _STATE else total - len(lists[name])
            tables[name] = np.concatenate([np.zeros(skipped, np.int64), lists[name]])
            prefixes[name] = min(skipped * self.page_size, num_tokens)
        return tables, prefixes


def _as_registered(buffer: Buffer | None, kind: str, size_bytes: int, page_bytes: int) -> Buffer:
    if buffer is None or buffer.tensor[0].nbytes != page_bytes:
        name = "one" if buffer is None else repr(buffer.name)
        raise ValueError(
            f"pdfsm does not know the layout of {name} of the {kind!r} buffers. Use another backend"
        )
    group = _FULL if kind == _INDEX else kind
    # A pool may reserve more addresses than it has memory for.
    return attrs.evolve(buffer, tensor=buffer.tensor[: size_bytes // page_bytes], group=group)


def _padding(config: Any) -> str:
    """On a CPU, SGLang adds empty heads until its ranks can share them. Only the runner's config says so."""
    real = getattr(config, "original_total_num_kv_heads", None)
    total = getattr(config, "num_key_value_heads", real)
    return "" if real in (None, total) else f"SGLang's {real} KV heads padded to {total} for its TP"


@attrs.frozen
class _Pools:
    page_size: int
    ranks: int
    interleaved_layers: set[int]
    padding: str

    def buffers(self, pool: Any, model: Any) -> Iterator[Buffer]:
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
                yield from self._state(pool.mamba_pool)
            case _:
                layers = [*range(pool.start_layer, pool.start_layer + pool.layer_num)]
                yield from self._attention(pool, layers, heads)

    def _attention(self, pool: Any, layers: list[int], model_heads: int | None) -> Iterator[Buffer]:
        kind = type(pool).__name__
        if kind == "MHATokenToKVPool" and pool.kv_cache_layout == "nhd":
            # Unless the model says that a lone head is a replica, it counts as a head of its own.
            is_replica = pool.head_num == 1 and model_heads and self.ranks % model_heads == 0
            total = (
                model_heads if model_heads and is_replica and not self.padding else pool.head_num * self.ranks
            )
            for layer, *halves in zip(layers, pool.k_buffer, pool.v_buffer, strict=True):
                keys, values = (self._paged(each.view(pool.dtype)) for each in halves)
                is_interleaved = layer in self.interleaved_layers
                yield from canonical.attention(
                    layer, keys, values, total, is_interleaved=is_interleaved, packing=self.padding
                )
        elif kind in ("MLATokenToKVPool", "DSATokenToKVPool"):
            for layer, tensor in zip(layers, pool.kv_buffer, strict=True):
                if len(tensor) >= self.page_size:
                    rows = self._paged(tensor.view(pool.dtype)).flatten(2)
                    yield canonical.latent(layer, rows, is_interleaved=layer in self.interleaved_layers)
            indexes = pool.index_key_cache.buffer if kind == "DSATokenToKVPool" else ()
            for layer, tensor in zip(layers, indexes, strict=False):
                if tensor.numel():
                    yield Buffer(
                        f"layer{layer}.index",
                        tensor,
                        "page dim",
                        layer=layer,
                        packing="SGLang's sparse index",
                    )
        else:
            layout = getattr(pool, "kv_cache_layout", "nhd")
            raise ValueError(f"pdfsm cannot move a {kind} in the layout {layout!r}. Use another backend")

    def _paged(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(rows[: len(rows) - len(rows) % self.page_size], 0, (-1, self.page_size))

    def _state(self, pool: Any) -> Iterator[Buffer]:
        counts = collections.Counter[str]()
        for field, tensor, shard_axis, layer in pool._iter_transfer_state_entries():
            name, axes, segments = f"layer{layer}.{field}", [*_INNER_AXES[: tensor.dim() - 1]], ()
            counts[name] += 1
            if shard_axis is not None and field == "conv":
                segments = tuple(pool.conv_shard_groups or ())
                if sum(segments) != tensor.shape[1 + shard_axis] * self.ranks:
                    # SGLang does not say how its channels are dealt out, so it moves only between equal TP.
                    tensor, axes, shard_axis, segments = tensor[:, None], ["", *axes], 0, ()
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
