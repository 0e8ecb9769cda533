"""Reads the rows of a forward op, of the old scheduler (`FlatForwardOp`) or the new (`Batch`)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from pdfsm.hosts.tokenspeed._records import KVArgs


@attrs.frozen
class Row:
    request_id: str
    pool_slot: int
    prompt_tokens: int
    pages: Sequence[int] | None
    state_slots: Sequence[int]
    pages_may_change: bool
    """Whether the scheduler may yet swap the pages of this pass for equal ones in its prefix cache."""


def require_forward_op(op: Any) -> None:
    if not all(hasattr(op, name) for name in ("num_extends", "request_ids", "prefill_lengths")):
        raise TypeError(f"expected one of the scheduler's forward ops, not {type(op).__name__}")


def rows(op: Any, kv_args: KVArgs, count: int | None = None) -> list[Row]:
    """The first `count` rows. Each field is read once, because the binding copies it on every access."""
    ids = op.request_ids[:count]
    is_flat = hasattr(op, "occupied_pages")
    pages, states = (op.occupied_pages, _mamba_slots(op)) if is_flat else _block_tables(op, kv_args)
    pool_slots, prompts = op.request_pool_indices, op.prefill_lengths
    found = []
    for row, request_id in enumerate(ids):
        slots = states[row] if row < len(states) else []
        table = pages[row] if row < len(pages) else None
        found.append(Row(request_id, pool_slots[row], prompts[row], table, slots, not is_flat or bool(slots)))
    return found


def _mamba_slots(op: Any) -> list[list[int]]:
    working, checkpoints = (
        [] if (slots := getattr(op, name, None)) is None else list(slots)
        for name in ("mamba_pool_indices", "mamba_checkpoint_dst_indices")
    )
    checkpoints += [-1] * (len(working) - len(checkpoints))
    return [
        [] if slot < 0 else [slot] if checkpoint < 0 or checkpoint == slot else [slot, checkpoint]
        for slot, checkpoint in zip(working, checkpoints, strict=False)
    ]


def _block_tables(op: Any, kv_args: KVArgs) -> tuple[Sequence[Any], list[list[int]]]:
    tables = dict(op.block_tables)
    if len(tables) == 1 and not kv_args.state_data_ptrs:
        return next(iter(tables.values())), []
    wanted = {kv_args.kv_group, kv_args.state_group} if kv_args.state_data_ptrs else {kv_args.kv_group}
    if tables and tables.keys() != wanted:
        raise ValueError(
            f"the scheduler has the cache groups {sorted(tables)}, and KVArgs describes {sorted(wanted)}: "
            "name them with get_kv_args(kv_group=, state_group=)"
        )
    # A state table ends with the block that receives the newest state. Block 0 is never allocated.
    states = [[block for block in table if block > 0][-1:] for table in tables.get(kv_args.state_group, ())]
    return tables.get(kv_args.kv_group, ()), states
