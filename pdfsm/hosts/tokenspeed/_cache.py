"""Turns the raw addresses of `KVArgs` into a `KVCache`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch

from pdfsm import Buffer, BufferGroup, KVCache
from pdfsm.engine.raw_memory import bytes_at
from pdfsm.hosts.tokenspeed._records import KVArgs, KVManagerArgs

# Addresses do not say which buffer holds the keys, or in what order.
_PACKING = "TokenSpeed's pool, which no other engine has been shown to read"


@attrs.frozen
class Pool:
    cache: KVCache
    states: Sequence[torch.Tensor]
    layers: Sequence[int]
    """The place in a forward pass of each layer that has buffers, in order."""

    def tables(self, pages: Any, slots: Any) -> dict[str, Any]:
        return {"kv": pages, "state": () if slots is None else slots} if self.states else {"kv": pages}


def describe(args: KVManagerArgs, kv_args: KVArgs, page_size: int | None, ranks: int) -> Pool:
    attention = list(_attention_buffers(args, kv_args, page_size, ranks))
    states = list(_state_buffers(kv_args, ranks))
    groups = {"kv": BufferGroup(page_size=page_size or 1, partial=bool(args.enable_mla_l1_5_cache))}
    if states:
        groups["state"] = BufferGroup(slots=True)
    layers = sorted({buffer.layer for buffer in attention + states})
    cache = KVCache([attrs.evolve(buffer, packing=_PACKING) for buffer in attention + states], groups)
    return Pool(cache, [buffer.tensor for buffer in states], layers)


def _attention_buffers(
    args: KVManagerArgs, kv_args: KVArgs, page_size: int | None, ranks: int
) -> Iterator[Buffer]:
    count = len(kv_args.kv_data_ptrs)
    listed = sorted(index for layer in kv_args.offsets for index in layer)
    if listed != list(range(count)):
        raise ValueError(f"offsets must name each of the {count} KV buffers once, not {listed}")
    _require_one_each(kv_args, count, "kv_data_lens", "kv_item_lens")
    target_ids = list(kv_args.kv_layer_ids or range(len(kv_args.offsets)))[: kv_args.target_layer_num]
    # The draft model runs after the whole target, whose last layer may be a recurrent one.
    first_draft = max([*target_ids, *kv_args.state_layer_ids], default=-1) + 1
    for place, indices in enumerate(kv_args.offsets):
        if place < len(target_ids):
            kind, layer, dtype, heads = "target", target_ids[place], kv_args.dtype, kv_args.total_heads
            replicated = kv_args.replicated or args.is_mla_backend
        else:
            kind, layer = "draft", first_draft + place - len(target_ids)
            dtype, heads = kv_args.draft_dtype, kv_args.draft_total_heads
            replicated = kv_args.draft_replicated or args.draft_is_mla_backend
        for number, index in enumerate(indices):
            name = f"{kind} layer {layer} buffer {number}"
            pages = _items(
                name, kv_args.kv_data_ptrs[index], kv_args.kv_data_lens[index], kv_args.kv_item_lens[index]
            )
            if replicated:  # Whole pages, since some MLA pools pack scales behind a page's tokens.
                yield Buffer(name, _typed(pages, dtype), "page values", layer=layer, opaque=True)
            elif heads is None or page_size is None:
                yield _shard(name, _typed(pages, dtype), "total_heads", layer, "kv", ranks)
            else:
                unit = kv_args.kv_unit_lens[index] if kv_args.kv_unit_lens else 1
                tensor = _split(name, pages, (page_size, max(1, heads // ranks)), unit)
                yield Buffer(name, _typed(tensor, dtype), layer=layer, total_heads=heads)


def _state_buffers(kv_args: KVArgs, ranks: int) -> Iterator[Buffer]:
    count = len(kv_args.state_data_ptrs)
    optional = [
        name for name in ("state_unit_lens", "state_dtypes", "state_segments") if getattr(kv_args, name)
    ]
    _require_one_each(kv_args, count, "state_data_lens", "state_item_lens", "state_layer_ids", *optional)
    for index, layer in enumerate(kv_args.state_layer_ids):
        name = f"state buffer {index}"
        slots = _items(
            name,
            kv_args.state_data_ptrs[index],
            kv_args.state_data_lens[index],
            kv_args.state_item_lens[index],
        )
        dtype = kv_args.state_dtypes[index] if kv_args.state_dtypes else None
        if not kv_args.state_segments:
            yield _shard(name, _typed(slots, dtype), "state_segments", layer, "state", ranks)
            continue
        segments = tuple(kv_args.state_segments[index])
        channels = sum(max(1, total // ranks) for total in segments)
        unit = kv_args.state_unit_lens[index] if kv_args.state_unit_lens else 1
        tensor = _typed(_split(name, slots, (channels,), unit), dtype)
        yield Buffer(name, tensor, "slot channel dim", layer=layer, group="state", segments=segments)


def _shard(name: str, items: torch.Tensor, unknown: str, layer: int, group: str, ranks: int) -> Buffer:
    """Each rank's item counts as one head, so only equal TP with equal lengths can match.

    A mismatch quotes the buffer's name, which therefore carries the cure.
    """
    name = f"{name}, one head per rank until get_kv_args is given {unknown}"
    return Buffer(
        name, items[:, None], "page head values", layer=layer, group=group, total_heads=ranks, opaque=True
    )


def _require_one_each(kv_args: KVArgs, count: int, *fields: str) -> None:
    for name in fields:
        if len(getattr(kv_args, name)) != count:
            raise ValueError(f"{name} has {len(getattr(kv_args, name))} entries for {count} buffers")


def _items(name: str, address: int, size_bytes: int, item_bytes: int) -> torch.Tensor:
    if not 0 < item_bytes <= size_bytes:
        raise ValueError(f"{name} has {size_bytes} bytes, which hold no item of {item_bytes}")
    whole_bytes = size_bytes - size_bytes % item_bytes
    return bytes_at(address, whole_bytes).view(-1, item_bytes)


def _split(name: str, items: torch.Tensor, shape: tuple[int, ...], unit_bytes: int) -> torch.Tensor:
    """A unit of 1 is what a pool reports when it does not know."""
    units, item_bytes = torch.Size(shape).numel(), items.shape[1]
    if not units or item_bytes % units or unit_bytes not in (1, item_bytes // units):
        raise ValueError(
            f"{name} has items of {item_bytes} bytes in units of {unit_bytes}, which is not the shape "
            f"{shape} that follows from total_heads or state_segments"
        )
    return items.view(len(items), *shape, -1)


def _typed(raw: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """A quantised pool's side buffers need not be a whole number of its values."""
    return raw.view(dtype) if dtype is not None and raw.shape[-1] % dtype.itemsize == 0 else raw
