"""Describes SGLang's pools to pdfsm, and turns its page lists into tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np
import numpy.typing as npt

from pdfsm import Buffer, BufferGroup, KVCache
from pdfsm.engine.raw_memory import bytes_at
from pdfsm.hosts.sglang._listed import KV, OPAQUE_POOLS, RINGS, Entry, as_bytes, entries, ring_of
from pdfsm.hosts.sglang._pools import Pools, Stored

Indices: TypeAlias = npt.NDArray[np.int64]
_WINDOW, _INDEX = "swa", "dsa"
_REPLICATED = "replicated"
"""Under DCP: the buffers of which every rank holds all tokens."""
_SLOTS = ("mamba", "c128_state", "request_row")
_GROUPS = {
    **dict.fromkeys([KV, _INDEX, "block_scale", "minimax_index_k", "minimax_dense_kv"], KV),
    **dict.fromkeys([_WINDOW, "block_scale_swa"], _WINDOW),
    **{kind: kind for kind in (*_SLOTS, *RINGS)},
}
"""For each kind of state that pdfsm moves, the group whose table it shares."""


class Ranks(NamedTuple):
    tp_size: int
    dcp_size: int = 1
    dcp_rank: int = 0


class PoolLayout:
    """What SGLang's own backends would send must all be known here. Anything else is refused."""

    def __init__(self, queue: Any, kv_args: Any, ranks: Ranks, sends_draft: bool, window: int | None) -> None:
        self._queue, self._ranks, self._rows_per_page = queue, ranks, kv_args.page_size
        self.page_size: int = kv_args.page_size * ranks.dcp_size
        """In tokens, as SGLang's page lists count them."""
        self.is_split: bool = queue.scheduler.enable_hisparse
        """Whether a request needs both caches: one for its sparse index, and host memory for its KV."""
        self._kinds: list[str] = [kind.value for kind in kv_args.state_types]
        if unknown := [kind for kind in self._kinds if kind not in _GROUPS]:
            raise ValueError(f"pdfsm cannot move this model's {unknown[0]!r} state. Use another backend")
        self.is_plain = {*self._kinds} <= {_WINDOW, _INDEX, "mamba"}
        """Whether all is known to be in its pages once its layer has run."""
        known, buffers, in_host_memory = dict(self._known()), dict[int, Buffer](), list[Buffer]()
        for entry in entries(kv_args):
            stored = known.get(entry.address) or Stored(as_bytes(entry, queue, ranks.tp_size))
            if stored.values.optional and not sends_draft:
                continue
            self.is_plain &= entry.address in known and not stored.scales
            for each in self._placed(stored, entry, entry.address in known):
                if buffers.setdefault(each.tensor.data_ptr(), each) is each and entry.in_host_memory:
                    in_host_memory.append(_twin(each, entry))
        self._groups = {each.group: self._group(each.group, window) for each in buffers.values()}
        on_the_device = [each for each in buffers.values() if not (self.is_split and each.group == KV)]
        if self.is_split:
            in_host_memory = [each for each in buffers.values() if each.group == KV]
        parts = [on_the_device, *filter(None, [in_host_memory])]
        self._groups_by_cache = [{each.group: self._groups[each.group] for each in part} for part in parts]
        self.caches = list(map(KVCache, parts, self._groups_by_cache))
        """The device's, and then the one in host memory if decode receives there."""
        self.cache = self.caches[0]
        self.num_layers = 1 + max(each.layer for each in buffers.values())
        self.has_chunks, self.has_only_pages = KV in self._groups, not self._kinds

    def chunk(self, pages: Indices) -> dict[str, Indices]:
        """The tables of a chunk that is not the last."""
        tables = {KV: pages} if self.has_chunks else {}
        if _REPLICATED in self._groups:
            size = self._ranks.dcp_size
            tables[_REPLICATED] = (pages[:, None].astype(np.int64) * size + np.arange(size)).ravel()
        return tables

    def whole(
        self, pages: Indices, states: Sequence[Any] | None, num_tokens: int, prefix_pages: int = 0
    ) -> tuple[dict[str, Indices], dict[str, int]]:
        """A whole request's tables, and each one's prefix in tokens. SGLang lists only what follows it."""
        total, prefix = prefix_pages + len(pages), min(prefix_pages * self.page_size, num_tokens)
        if total != -(-num_tokens // self.page_size):
            raise ValueError(f"SGLang lists {total} pages of {self.page_size} for its {num_tokens} tokens")
        tables = self.chunk(_after(prefix_pages, pages))
        prefixes = dict.fromkeys(tables, prefix)
        for kind, state in zip(self._kinds, states or (), strict=True):
            if (name := self._group_name(kind)) not in self._groups:
                continue
            listed = np.asarray(state, np.int64).reshape(-1)
            table, skipped = self._table(name, listed, num_tokens, prefix)
            if name not in tables:
                tables[name], prefixes[name] = table, skipped
            first = -(-prefixes[name] // self._rows_per_page)
            if not np.array_equal(table[first:], tables[name][first : len(table)]):
                raise ValueError(f"the {kind!r} state lies in other pages than what it belongs to")
        return tables, prefixes

    def share_of(self, cache: int, by_group: dict[str, Any]) -> dict[str, Any]:
        return {name: by_group[name] for name in self._groups_by_cache[cache]}

    def _table(self, name: str, listed: Indices, num_tokens: int, prefix: int) -> tuple[Indices, int]:
        """With the number of tokens before it that need not move."""
        group = self._groups[name]
        if name in RINGS and group.slots:
            ring = ring_of(self._queue, name)
            return (listed[:1] - ring.sink_rows) // ring.rows_per_req, 0
        if group.slots:
            return listed, 0
        size, first = group.page_size or 1, num_tokens - (group.window or num_tokens)
        skipped = -(-num_tokens // size) - len(listed)
        # A ring is not shared with other requests, so a cached prefix has left nothing in it.
        if not 0 <= skipped * size <= max(0 if name in RINGS else prefix, first, 0):
            raise ValueError(f"SGLang lists {len(listed)} pages of {name!r} for its {num_tokens} tokens")
        table = _after(skipped, listed)[group.dcp_rank or 0 :: group.dcp_size]
        return table, min(skipped * size, num_tokens)

    def _known(self) -> Iterator[tuple[int, Stored]]:
        """By address. A tensor that several layers share has the name of the target's first."""
        queue, model = self._queue, self._queue.scheduler.model_config
        host = queue.scheduler.hisparse_coordinator.mem_pool_host.data_refs if self.is_split else None
        pools = Pools.of(
            queue.scheduler.tp_worker.model_runner, self._rows_per_page, self._ranks.tp_size, host
        )
        for pool, config in (queue.draft_token_to_kv_pool, None), (queue.token_to_kv_pool, model):
            if pool is None or type(pool).__name__ in OPAQUE_POOLS:
                continue
            for values, scales in reversed([*pools.buffers(pool, config)]):
                if config is None:
                    values, *rest = (_as_draft(each, model.num_hidden_layers) for each in (values, *scales))
                    scales = tuple(rest)
                yield from ((each.tensor.data_ptr(), Stored(each)) for each in scales)
                yield values.tensor.data_ptr(), Stored(values, scales)

    def _placed(self, stored: Stored, entry: Entry, is_known: bool) -> Iterator[Buffer]:
        group, pages, span = self._group_name(entry.kind), entry.size_bytes // entry.item_bytes, 1
        if (
            entry.kind == KV
            and entry.is_draft
            and not self._queue.draft_token_to_kv_pool.rows_are_dcp_collapsed
        ):
            span = self._ranks.dcp_size
            group = _REPLICATED if span > 1 else group
        # SGLang counts a byte for each half byte of an FP4 latent.
        if is_known and not stored.scales and stored.values.tensor[:span].nbytes != entry.item_bytes:
            raise ValueError(f"pdfsm does not know the layout of {stored.values.name!r}. Use another backend")
        for each in stored.values, *stored.scales:
            # A pool may reserve more addresses than it has memory for.
            yield attrs.evolve(each, tensor=each.tensor[: pages * span], group=group)

    def _group_name(self, kind: str) -> str:
        if kind == _INDEX and self.is_split:
            return _INDEX
        return _REPLICATED if kind == _INDEX and self._ranks.dcp_size > 1 else _GROUPS[kind]

    def _group(self, name: str, window: int | None) -> BufferGroup:
        ring = ring_of(self._queue, name) if name in RINGS else None
        if name in _SLOTS or (ring and ring.paged):
            return BufferGroup(slots=True)
        if ring:
            return BufferGroup(
                page_size=1, window=ring.window_left + 1, dcp_size=ring.dcp_size, dcp_rank=ring.dcp_rank
            )
        if name == KV:
            _, size, rank = self._ranks
            return BufferGroup(page_size=self._rows_per_page, dcp_size=size, dcp_rank=rank)
        return BufferGroup(page_size=self._rows_per_page, window=window if name == _WINDOW else None)


def _after(skipped: int, pages: Indices) -> Indices:
    return np.concatenate([np.zeros(skipped, np.int64), pages])


def _as_draft(buffer: Buffer, first_layer: int) -> Buffer:
    name, layer = f"draft.{buffer.name}", first_layer + buffer.layer
    return attrs.evolve(buffer, name=name, layer=layer, packing="SGLang's draft KV", optional=True)


def _twin(buffer: Buffer, entry: Entry) -> Buffer:
    if entry.in_host_memory is None or buffer.tensor.data_ptr() != entry.address:
        raise ValueError(f"SGLang's host pool has no place for {buffer.name!r}. Receive on the device")
    (address, size_bytes), like = entry.in_host_memory, buffer.tensor
    pages = bytes_at(address, size_bytes // entry.item_bytes * entry.item_bytes).view(like.dtype)
    return attrs.evolve(buffer, tensor=pages.view(-1, *like.shape[1:]))
