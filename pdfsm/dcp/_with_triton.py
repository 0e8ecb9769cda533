# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The planner as two launches per plan, over a grid of (request, part of that request).

Programs run in any order, so the first launch writes nothing that it also reads, and the second starts when
all of it is done. Every access is bounded by its tensor's size, whatever the lengths say.
"""

import torch
import triton
import triton.language as tl

from pdfsm.dcp._batch import ExtendBatch, share_bound
from pdfsm.kernels.launch import unspecialised

_BLOCK_ENTRIES = 1024
_MAX_PARTS = 64
_BLOCK = tl.constexpr(_BLOCK_ENTRIES)


@triton.jit
def _sum_of_shares(lens, count, rank, size):
    """How many tokens `rank` owns of the first `count` lengths. With one rank, that is their sum."""
    total = tl.zeros((_BLOCK,), tl.int32)
    done = count * 0
    while done < count:
        at = done + tl.arange(0, _BLOCK)
        length = tl.maximum(tl.load(lens + at, mask=at < count, other=0), 0).to(tl.int32)
        total += (length + (size - 1 - rank)) // size
        done += _BLOCK
    return tl.sum(total).to(tl.int64)


@triton.jit
def _my_part(length):
    step = tl.cdiv(tl.maximum(length, 0), tl.num_programs(1)).to(tl.int64)
    first = tl.program_id(1) * step
    return first, tl.minimum(first + step, length)


@unspecialised()
def _gather_shares(
    lens, indptr, indices, scratch, num_entries: tl.int64, bound: tl.int64, rank: tl.int32, size: tl.int32
):
    """Fills `scratch` with `bound` entries for the shares, then each share's start and end."""
    request = tl.program_id(0)
    start = _sum_of_shares(lens, request, rank, size)
    share = (tl.maximum(tl.load(lens + request), 0).to(tl.int32) + (size - 1 - rank)) // size
    source = tl.load(indptr + request).to(tl.int64) + rank
    first, last = _my_part(share)
    while first < last:
        at = first + tl.arange(0, _BLOCK)
        live = (at < last) & (start + at < bound)
        entry = source + at * size
        slots = tl.load(indices + entry, mask=live & (entry >= 0) & (entry < num_entries), other=0)
        tl.store(scratch + start + at, slots // size, mask=live)
        first += _BLOCK
    if tl.program_id(1) == 0:
        tl.store(scratch + bound + 2 * request, start)
        tl.store(scratch + bound + 2 * request + 1, start + share)


@unspecialised()
def _put_shares_back(lens, indptr, indices, scratch, bound: tl.int64):
    request = tl.program_id(0)
    start = tl.load(scratch + bound + 2 * request).to(tl.int64)
    end = tl.load(scratch + bound + 2 * request + 1).to(tl.int64)
    first, last = _my_part(end - start)
    while first < last:
        at = first + tl.arange(0, _BLOCK)
        live = (at < last) & (start + at >= 0) & (start + at < bound)
        tl.store(indices + start + at, tl.load(scratch + start + at, mask=live), mask=live)
        first += _BLOCK
    if tl.program_id(1) == 0:
        tl.store(lens + request, end - start)
        tl.store(indptr + request + 1, end)
        tl.store(indptr, 0, mask=request == 0)


def plan_decode(
    lens: torch.Tensor, indptr: torch.Tensor, indices: torch.Tensor, rank: int, size: int
) -> None:
    num_requests, num_entries = lens.numel(), indices.numel()
    bound = share_bound(num_entries, num_requests, size)
    tensors = (lens, indptr, indices, indices.new_empty(bound + 2 * num_requests))
    grid = _grid(num_requests, bound)
    _gather_shares(grid, tensors, num_entries, bound, rank, size)
    _put_shares_back(grid, tensors, bound)


@triton.jit
def _prefix_slots(prefix_lens, pool_rows, req_to_token, num_rows, row_tokens, row_stride):
    """This request's row, and how much of its prefix is really there."""
    row = tl.load(pool_rows + tl.program_id(0)).to(tl.int64)
    prefix = tl.minimum(tl.load(prefix_lens + tl.program_id(0)).to(tl.int64), row_tokens)
    return req_to_token + row * row_stride, tl.where((row >= 0) & (row < num_rows), prefix, -1)


@unspecialised()
def _index_and_count(
    seq_lens, prefix_lens, new_lens, pool_rows, req_to_token, indptr, rows, counts,
    num_tokens: tl.int64, num_prefix_tokens: tl.int64,
    num_rows: tl.int64, row_tokens: tl.int64, row_stride: tl.int64, rank: tl.int32, size: tl.int32,
):  # fmt: skip
    """Writes `indptr` and `rows`, and per program its count of owned slots and whether it saw a flaw."""
    request = tl.program_id(0)
    start = _sum_of_shares(seq_lens, request, 0, 1)
    prefix_start = _sum_of_shares(prefix_lens, request, 0, 1)
    length = tl.load(seq_lens + request).to(tl.int64)
    slots, prefix = _prefix_slots(prefix_lens, pool_rows, req_to_token, num_rows, row_tokens, row_stride)
    first, last = _my_part(tl.minimum(length, num_tokens))
    new_start = num_prefix_tokens + start - prefix_start - prefix
    while first < last:
        at = first + tl.arange(0, _BLOCK)
        row = at + tl.where(at < prefix, prefix_start, new_start)
        tl.store(rows + start + at, row, mask=(at < last) & (start + at >= 0) & (start + at < num_tokens))
        first += _BLOCK
    owned = tl.zeros((_BLOCK,), tl.int32)
    first, last = _my_part(prefix)
    while first < last:
        at = first + tl.arange(0, _BLOCK)
        owned += ((at < last) & (tl.load(slots + at, mask=at < last, other=0) % size == rank)).to(tl.int32)
        first += _BLOCK

    new = tl.load(new_lens + request)
    flaw = (prefix < 0) | (prefix != tl.load(prefix_lens + request)) | (new < 0) | (prefix + new != length)
    totals_differ = (start + length != num_tokens) | (prefix_start + prefix != num_prefix_tokens)
    flaw |= (request == tl.num_programs(0) - 1) & totals_differ
    program = request * tl.num_programs(1) + tl.program_id(1)
    tl.store(counts + program, tl.sum(owned))
    tl.store(counts + tl.num_programs(0) * tl.num_programs(1) + program, flaw.to(tl.int32))
    if tl.program_id(1) == 0:
        tl.store(indptr + request + 1, start + length)
        tl.store(indptr, 0, mask=request == 0)


@unspecialised()
def _pack_owned(
    prefix_lens, pool_rows, req_to_token, counts, packed, total,
    num_prefix_tokens: tl.int64,
    num_rows: tl.int64, row_tokens: tl.int64, row_stride: tl.int64, rank: tl.int32, size: tl.int32,
):  # fmt: skip
    """Writes the owned slots to `packed`, and to `total` their number, or -1 if the batch has a flaw."""
    program = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    num_programs = tl.num_programs(0) * tl.num_programs(1)
    filled = _sum_of_shares(counts, program, 0, 1)
    slots, prefix = _prefix_slots(prefix_lens, pool_rows, req_to_token, num_rows, row_tokens, row_stride)
    first, last = _my_part(prefix)
    while first < last:
        at = first + tl.arange(0, _BLOCK)
        slot = tl.load(slots + at, mask=at < last, other=0)
        owned = (at < last) & (slot % size == rank)
        place = filled + tl.cumsum(owned.to(tl.int32), 0) - 1
        tl.store(packed + place, slot // size, mask=owned & (place < num_prefix_tokens))
        filled += tl.sum(owned.to(tl.int32))
        first += _BLOCK
    if program == num_programs - 1:
        flaws = _sum_of_shares(counts + num_programs, num_programs, 0, 1)
        tl.store(total, tl.where(flaws > 0, -1, filled))


def plan_extend(batch: ExtendBatch, rank: int, size: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    table = batch.req_to_token if batch.req_to_token.stride(1) == 1 else batch.req_to_token.contiguous()
    grid = _grid(batch.seq_lens.numel(), batch.num_tokens)
    rows = table.new_empty(batch.num_tokens, dtype=torch.int32)
    indptr, counts = rows.new_empty(grid[0] + 1), rows.new_empty(2 * grid[0] * grid[1])
    integers = (batch.num_prefix_tokens, *table.shape, table.stride(0), rank, size)
    _index_and_count(grid, (*batch[:4], table, indptr, rows, counts), batch.num_tokens, *integers)
    packed, total = rows.new_empty(batch.num_prefix_tokens), rows.new_empty(1)
    _pack_owned(grid, (batch.prefix_lens, batch.pool_rows, table, counts, packed, total), *integers)
    num_owned = int(total.item())
    if num_owned < 0:
        batch.check_values()
        raise ValueError("the batch's tensors changed while it was being planned")
    return indptr, rows, packed[:num_owned]


def _grid(num_requests: int, num_entries: int) -> tuple[int, int]:
    return num_requests, min(num_entries // (num_requests * _BLOCK_ENTRIES) + 1, _MAX_PARTS)
