"""The planner in torch: for CPU, for GPUs without Triton, and as the kernels' reference."""

from __future__ import annotations

import torch

from pdfsm.dcp._batch import ExtendBatch, share_bound


def plan_extend(batch: ExtendBatch, rank: int, size: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    batch.check_values()
    indptr, prefix_starts = _starts(batch.seq_lens), _starts(batch.prefix_lens)
    request = torch.repeat_interleave(batch.seq_lens, output_size=batch.num_tokens)
    entry = torch.arange(batch.num_tokens, device=request.device)
    position = entry - indptr[request]
    in_prefix = position < batch.prefix_lens[request]
    # The entries before a new token that are not prefix tokens are the new tokens before it.
    new_rows = batch.num_prefix_tokens + entry - prefix_starts[1:][request]
    rows = torch.where(in_prefix, prefix_starts[request] + position, new_rows)
    slots = batch.req_to_token[batch.pool_rows[request[in_prefix]], position[in_prefix]]
    return indptr.int(), rows.int(), _local(slots[slots.fmod(size) == rank], size).int()


def plan_decode(
    lens: torch.Tensor, indptr: torch.Tensor, indices: torch.Tensor, rank: int, size: int
) -> None:
    num_requests, num_entries = len(lens), len(indices)
    shares = (lens.clamp(min=0) + (size - 1 - rank)) // size
    starts = _starts(shares)
    if lens.is_cpu:
        _check_ranges(lens, indptr[:num_requests], num_entries)
    # On a GPU, reading the total would wait for the stream, so a bound stands in for it.
    count = min(int(starts[-1]), num_entries) if lens.is_cpu else share_bound(num_entries, num_requests, size)
    entry = torch.arange(count, device=lens.device)
    request = torch.searchsorted(starts[1:-1], entry, right=True)
    source = (indptr[request] + (entry - starts[request]) * size + rank).clamp(0, num_entries - 1)
    indices[:count] = torch.where(entry < starts[-1], _local(indices[source], size), indices[:count])
    lens.copy_(shares)
    indptr[: num_requests + 1] = starts


def _check_ranges(lens: torch.Tensor, firsts: torch.Tensor, num_entries: int) -> None:
    outside = ((lens > 0) & ((firsts < 0) | (firsts + lens > num_entries))).nonzero()
    if len(outside):
        n = int(outside[0])
        raise ValueError(
            f"request {n} has {int(lens[n])} entries from {int(firsts[n])} on, "
            f"but kv_indices has only {num_entries}"
        )


def _starts(lens: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lens.cumsum(0), (1, 0))


def _local(slots: torch.Tensor, size: int) -> torch.Tensor:
    return slots.div(size, rounding_mode="trunc")
