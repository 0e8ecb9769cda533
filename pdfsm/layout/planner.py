"""Turns slices into a copy plan, between two caches or between a cache and packed bytes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from pdfsm.layout.pairing import Placement, ShardMapping
from pdfsm.layout.plan import Indices, Rect, Side
from pdfsm.layout.slices import Slice, Units, as_indices

UNOWNED = -1
"""In a page table: this rank does not hold that page."""


@attrs.frozen(eq=False)
class Memory:
    """One request in one rank's cache: an address per buffer, and a page table per group."""

    bases: Indices
    tables: tuple[Indices, ...]
    owner: object = None
    """Keeps the addresses valid."""


def plan(
    mappings: Sequence[ShardMapping], slices: Sequence[Slice], src: Memory | int, dst: Memory | int
) -> list[Rect]:
    """An integer is the address of packed bytes, which both sides order alike.

    Raises `ValueError` if a unit lies outside a page table, or a page outside its pool.
    """
    rects, packed_bytes = [], 0
    for wanted in slices:
        mapping = mappings[wanted.mapping]
        for units, block in _blocks(wanted.units, mapping.block):
            shape = (*mapping.shape[: mapping.token_axis], block, *mapping.shape[mapping.token_axis + 1 :])
            row_bytes = block * mapping.unit_bytes
            buffer_bytes = len(units) * row_bytes
            ends = (src, mapping.src), (dst, mapping.dst)
            strides = [
                at.strides if isinstance(end, Memory) else _packed(shape, mapping.item_bytes)
                for end, at in ends
            ]
            sizes, *merged, run_bytes = _merge(shape, strides[0], strides[1], mapping.item_bytes)
            sides = []
            for (end, at), steps in zip(ends, merged, strict=True):
                if isinstance(end, Memory):
                    bases = end.bases[at.buffers[wanted.first : wanted.last]] + at.first_head_bytes
                    sides.append(Side(bases, _rows(mapping, at, end, units, block), steps))
                else:
                    start = end + packed_bytes
                    bases = start + np.arange(0, (wanted.last - wanted.first) * buffer_bytes, buffer_bytes)
                    sides.append(Side(bases, np.arange(0, buffer_bytes, row_bytes), steps, packed=True))
            rects.append(Rect(sides[0], sides[1], sizes, run_bytes))
            packed_bytes += (wanted.last - wanted.first) * buffer_bytes
    return rects


def mean_run_bytes(mappings: Sequence[ShardMapping]) -> int:
    """Of a copy from cache to cache, if no two pages are neighbours."""
    size_bytes = runs = 0
    for each in mappings:
        sizes, *_ = _merge(each.shape, each.src.strides, each.dst.strides, each.item_bytes)
        size_bytes += len(each.layers) * each.block * each.unit_bytes
        runs += len(each.layers) * math.prod(sizes)
    return size_bytes // runs


def _blocks(units: Units, block: int) -> list[tuple[Indices, int]]:
    """The first units of whole blocks, which lie inside one page on both sides, and the loose units."""
    if block == 1 or len(units) < block:
        return [(as_indices(units), 1)]
    if isinstance(units, range) and units.step == 1:
        low, high = -(-units.start // block) * block, units.stop // block * block
        if (low, high) == (units.start, units.stop):
            return [(np.arange(low, high, block), block)]
        starts = np.arange(low, high, block)
        loose = np.concatenate([np.arange(units.start, low), np.arange(high, units.stop)])
    else:
        units = as_indices(units)
        heads = units[: len(units) - block + 1]
        starts = heads[(heads % block == 0) & (units[block - 1 :] == heads + block - 1)]
        loose = units[~np.isin(units - units % block, starts)]
    return [(each, size) for each, size in ((starts, block), (loose, 1)) if len(each)]


def _rows(mapping: ShardMapping, placement: Placement, memory: Memory, units: Indices, block: int) -> Indices:
    table, group = memory.tables[placement.group], placement.layout
    if group.slots and len(table) == 1:
        units = np.zeros_like(units)  # One state serves as both the working copy and the checkpoint.
    if group.dcp_size > 1:
        units, dealt_to = np.divmod(units, group.dcp_size)
        if (dealt_to != group.dcp_rank).any():
            raise ValueError(f"a token of group {group.name!r} belongs to another rank")
    per_page = 1 if mapping.whole_pages else group.page_size
    entries = units // per_page if per_page > 1 else units
    try:
        pages = table[entries]
    except IndexError:
        raise ValueError(f"a token lies past the page table of group {group.name!r}") from None
    if pages.view(np.uint64).max() >= group.pages:  # Negative pages wrap around.
        raise ValueError(f"a page lies outside the {group.pages} pages of group {group.name!r}")
    rows: Indices = pages * placement.page_stride_bytes
    if block < per_page:
        rows += (units - entries * per_page) * placement.token_stride_bytes
    return rows


@functools.lru_cache(maxsize=1024)
def _packed(shape: tuple[int, ...], item_bytes: int) -> tuple[int, ...]:
    return tuple(item_bytes * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.lru_cache(maxsize=1024)
def _merge(
    shape: tuple[int, ...], src: tuple[int, ...], dst: tuple[int, ...], item_bytes: int
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], int]:
    """Folds together the axes that follow each other on both sides. The innermost becomes the run."""
    merged = [(item_bytes, 1, 1)]
    for size, src_stride, dst_stride in reversed(list(zip(shape, src, dst, strict=True))):
        inner_size, inner_src, inner_dst = merged[-1]
        if size == 1:
            continue
        if (src_stride, dst_stride) == (inner_size * inner_src, inner_size * inner_dst):
            merged[-1] = (size * inner_size, inner_src, inner_dst)
        else:
            merged.append((size, src_stride, dst_stride))
    outer = merged[:0:-1]
    sizes, src_strides, dst_strides = (tuple(axis[field] for axis in outer) for field in range(3))
    return sizes, src_strides, dst_strides, merged[0][0]
