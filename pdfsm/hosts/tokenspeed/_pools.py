"""Collects `KVArgs` from the host's pools."""

from __future__ import annotations

from typing import Any

from pdfsm.hosts.tokenspeed._records import KVArgs


def is_mla_backend(target_kv_pool: object) -> bool:
    return any(kind.__name__ == "MLATokenToKVPool" for kind in type(target_kv_pool).__mro__)


def get_kv_args(
    engine_rank: int,
    gpu_id: int,
    ib_device: str | None,
    token_to_kv_pool: Any,
    draft_token_to_kv_pool: Any,
    mamba_pool: Any = None,
    **known: Any,
) -> KVArgs:
    """The keywords are the optional fields of `KVArgs`, and win over what the pools say."""
    target, draft = token_to_kv_pool, draft_token_to_kv_pool
    fields = {"page_size": getattr(target, "page_size", None), **_buffers("kv", target), **_heads("", target)}
    offsets = [list(layer) for layer in target.get_layerwise_buf_info_offsets()]
    layer_ids = list(getattr(target, "layer_ids", range(target.layer_num)))
    if draft is not None:
        offsets += [
            list(layer) for layer in draft.get_layerwise_buf_info_offsets(len(fields["kv_data_ptrs"]))
        ]
        first_id = max(layer_ids, default=-1) + 1
        layer_ids += range(first_id, first_id + draft.layer_num)
        fields |= {name: fields[name] + more for name, more in _buffers("kv", draft).items()}
        fields |= _heads("draft_", draft)
    if mamba_pool is not None:
        fields |= _state(mamba_pool)
    return KVArgs(
        engine_rank=engine_rank,
        gpu_id=gpu_id,
        ib_device=ib_device,
        offsets=list(offsets),
        kv_layer_ids=layer_ids,
        target_layer_num=target.layer_num,
        draft_layer_num=0 if draft is None else draft.layer_num,
        mamba_offsets=[],
        aux_data_ptrs=[],
        aux_data_lens=[],
        aux_item_lens=[],
        **(fields | known),
    )


def _buffers(kind: str, pool: Any) -> dict[str, Any]:
    addresses, lengths, items = map(list, pool.get_contiguous_buf_infos())
    has_units = hasattr(pool, "get_contiguous_buf_unit_lens")
    units = list(pool.get_contiguous_buf_unit_lens()) if has_units else [1] * len(items)
    if len(units) != len(items):
        raise ValueError(f"{type(pool).__name__} has {len(items)} buffers, but {len(units)} unit lengths")
    return {
        f"{kind}_data_ptrs": addresses,
        f"{kind}_data_lens": lengths,
        f"{kind}_item_lens": items,
        f"{kind}_unit_lens": units,
    }


def _heads(prefix: str, pool: Any) -> dict[str, Any]:
    return {
        f"{prefix}dtype": getattr(pool, "dtype", None),
        f"{prefix}total_heads": getattr(pool, "total_heads", None),
        f"{prefix}replicated": getattr(pool, "replicated", is_mla_backend(pool)),
    }


def _state(pool: Any) -> dict[str, Any]:
    # The host's pool has one tensor per kind of state, with the layers along its first axis.
    dtypes = [cache.dtype for cache in getattr(pool, "mamba_cache", ()) for _ in range(len(cache))]
    return _buffers("state", pool) | {
        "state_type": "mamba",
        "state_layer_ids": list(pool.get_contiguous_buf_layer_ids()),
        "state_dtypes": getattr(pool, "state_dtypes", dtypes or None),
        "state_segments": getattr(pool, "state_segments", None),
    }
