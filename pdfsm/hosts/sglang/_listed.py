"""What SGLang lists for its own backends: for each kind of state, addresses and the bytes of an item.

Where pdfsm does not know what an item holds, it moves as bytes, and only to a pool of the same kind.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

import attrs
import torch

from pdfsm import Buffer
from pdfsm.engine.raw_memory import bytes_at

KV = "kv"
OPAQUE_POOLS = ("DeepSeekV4TokenToKVPool", "MiniMaxM3Nvfp4KVPool")
"""Their lists are known to be complete. Those of some other pools leave out scales."""
RINGS = ("draft_ring", "corrector_ring")
_OF_A_DRAFT = (*RINGS, "request_row")
_INDEX = "minimax_index_k"


@attrs.frozen
class Entry:
    kind: str
    address: int
    size_bytes: int
    item_bytes: int
    name: str
    layer: int | None
    is_draft: bool
    in_host_memory: tuple[int, int] | None
    """The address and size of its twin, where decode may receive into host memory."""


def entries(kv_args: Any) -> Iterator[Entry]:
    kinds = [KV, *(each.value for each in kv_args.state_types)]
    addresses, sizes, item_sizes, layers, host_addresses, host_sizes = (
        [getattr(kv_args, f"{memory}kv_{field}"), *(getattr(kv_args, f"{memory}state_{field}") or ())]
        for memory, fields in (
            ("", ("data_ptrs", "data_lens", "item_lens", "layer_ids")),
            ("host_", ("data_ptrs", "data_lens")),
        )
        for field in fields
    )
    for at, kind in enumerate(kinds):
        # A draft's pages follow the target's, in the list of KV or as a second list of their kind.
        first_draft = len(addresses[at]) - kv_args.num_draft_entries * (kind == KV)
        if kind in (*_OF_A_DRAFT, *kinds[:at]):
            first_draft = 0
        title = f"{kinds[at - 1]}.{kind}" if kind == "request_row" else kind
        counts = collections.Counter[object]()
        for index, listed in enumerate(zip(addresses[at], sizes[at], item_sizes[at], strict=True)):
            is_draft = index >= first_draft
            layer = layers[at][index] if layers[at] and not is_draft else None
            twin = (host_addresses[at][index], host_sizes[at][index]) if host_addresses[0] else None
            if all(listed):
                yield Entry(kind, *listed, f"{title}{counts[is_draft, layer]}", layer, is_draft, twin)
            counts[is_draft, layer] += 1


def ring_of(queue: Any, kind: str) -> Any:
    return queue.draft_kv_ring if kind == "draft_ring" else queue.corrector_context.ring


def as_bytes(entry: Entry, queue: Any, ranks: int) -> Buffer:
    pool = (entry.is_draft and queue.draft_token_to_kv_pool) or queue.token_to_kv_pool
    kind, owner = entry.kind, type(pool).__name__
    if owner not in OPAQUE_POOLS and kind not in (*_OF_A_DRAFT, _INDEX):
        raise ValueError(f"pdfsm does not know the layout of the {kind!r} buffers. Use another backend")
    items = bytes_at(entry.address, entry.size_bytes // entry.item_bytes * entry.item_bytes)
    items, axes = items.view(-1, entry.item_bytes), "page dim"
    is_replicated = kind != KV or owner == "DeepSeekV4TokenToKVPool"
    if kind in RINGS:
        pool = (ring := ring_of(queue, kind)).pool
        is_replicated = not ring.paged
        items, axes = (_blocks(items, ring), axes) if ring.paged else (items[:, None], "page token dim")
    dtype = (pool.index_k_pool if kind == _INDEX else pool).dtype
    about = [type(pool).__name__, str(dtype).removeprefix("torch.")]
    if owner == "DeepSeekV4TokenToKVPool":
        about.append(queue.token_to_kv_pool.pd_kv_layout())
    if not is_replicated:  # Its heads cannot be told apart, so each rank gives all to one rank.
        items, axes, about = items[:, None], "page head dim", [*about, f"TP {ranks}"]
    if entry.is_draft:
        name, layer = f"draft.{entry.name}", queue.scheduler.model_config.num_hidden_layers
    elif entry.layer is None:
        name = f"layers{pool.start_layer}to{pool.start_layer + pool.layer_num - 1}.{entry.name}"
        layer = pool.start_layer
    else:
        name, layer = f"layer{entry.layer}.{entry.name}", entry.layer
    packing = f"SGLang's {kind} ({', '.join(about)})"
    return Buffer(name, items, axes, layer=layer, packing=packing, optional=entry.is_draft)


def _blocks(rows: torch.Tensor, ring: Any) -> torch.Tensor:
    """A paged ring moves whole, so each request's rows are one slot."""
    requests = (len(rows) - ring.sink_rows) // ring.rows_per_req
    return rows[ring.sink_rows :][: requests * ring.rows_per_req].view(requests, -1)
