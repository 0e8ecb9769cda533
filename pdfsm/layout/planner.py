"""Turns slices into a copy plan, between two caches or between a cache and packed bytes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import attrs
import numpy as np

from pdfsm.layout.pairing import Placement, ShardMapping
from pdfsm.layout.plan import Indices, Rect, Side, are_below
from pdfsm.layout.slices import Slice, Units, as_indices

UNOWNED = -1
"""In a page table: this rank does not hold that page."""
_Geometry: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], int]
"""A rectangle's shape, the strides of both sides, and its run."""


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
            sizes, *strides, run_bytes = _geometry(mapping, block, type(src) is Memory, type(dst) is Memory)
            row_bytes = block * mapping.unit_bytes
            buffer_bytes = len(units) * row_bytes
            size_bytes, sides = (wanted.last - wanted.first) * buffer_bytes, []
            for end, at, steps in (src, mapping.src, strides[0]), (dst, mapping.dst, strides[1]):
                if isinstance(end, Memory):
                    bases = end.bases[at.buffers[wanted.first : wanted.last]]
                    rows = _rows(mapping, at, end, units, block)
                    sides.append(
                        Side(bases + at.first_head_bytes if at.first_head_bytes else bases, rows, steps)
                    )
                else:
                    bases = np.arange(0, size_bytes, buffer_bytes) + (end + packed_bytes)
                    sides.append(Side(bases, np.arange(0, buffer_bytes, row_bytes), steps, packed=True))
            rects.append(Rect(sides[0], sides[1], sizes, run_bytes))
            packed_bytes += size_bytes
    return rects


def mean_run_bytes(mappings: Sequence[ShardMapping]) -> int:
    """Of a copy from cache to cache, if no two pages are neighbours."""
    size_bytes = runs = 0
    for each in mappings:
        sizes, *_ = _merge(each.shape, each.src.strides, each.dst.strides, each.item_bytes)
        size_bytes += len(each.layers) * each.block * each.unit_bytes
        runs += len(each.layers) * math.prod(sizes)
    return size_bytes // runs


def _blocks(units: Units, block: int) -> list[tuple[Units, int]]:
    """The first units of whole blocks, which lie inside one page on both sides, and the loose units."""
    if block == 1 or len(units) < block:
        return [(units, 1)]
    if isinstance(units, range) and units.step == 1:
        low, high = -(-units.start // block) * block, units.stop // block * block
        if (low, high) == (units.start, units.stop):
            return [(range(low, high, block), block)]
        starts = np.arange(low, high, block)
        loose = np.concatenate([np.arange(units.start, low), np.arange(high, units.stop)])
    else:
        units = as_indices(units)
        heads = units[: len(units) - block + 1]
        starts = heads[(heads % block == 0) & (units[block - 1 :] == heads + block - 1)]
        loose = units[~np.isin(units - units % block, starts)]
    return [(each, size) for each, size in ((starts, block), (loose, 1)) if len(each)]


def _rows(mapping: ShardMapping, placement: Placement, memory: Memory, units: Units, block: int) -> Indices:
    table, group = memory.tables[placement.group], placement.layout
    per_page = 1 if mapping.whole_pages else group.page_size
    if isinstance(units, range) and units.step == block == per_page and group.dcp_size == 1:
        pages = table[units.start // block : -(-units.stop // block)]
        if len(pages) == len(units):
            return _offsets(placement, pages)
    units = as_indices(units)
    if group.slots and len(table) == 1:
        units = np.zeros_like(units)  # One state serves as both the working copy and the checkpoint.
    if group.dcp_size > 1:
        units, dealt_to = np.divmod(units, group.dcp_size)
        if (dealt_to != group.dcp_rank).any():
            raise ValueError(f"a token of group {group.name!r} belongs to another rank")
    entries = units // per_page if per_page > 1 else units
    try:
        pages = table[entries]
    except IndexError:
        raise ValueError(f"a token lies past the page table of group {group.name!r}") from None
    rows = _offsets(placement, pages)
    if block < per_page:
        rows += (units - entries * per_page) * placement.token_stride_bytes
    return rows


def _offsets(placement: Placement, pages: Indices) -> Indices:
    group = placement.layout
    if not are_below(pages, group.pages):
        raise ValueError(f"a page lies outside the {group.pages} pages of group {group.name!r}")
    return pages * placement.page_stride_bytes


@functools.lru_cache(maxsize=1024)
def _geometry(mapping: ShardMapping, block: int, from_cache: bool, to_cache: bool) -> _Geometry:
    shape = (*mapping.shape[: mapping.token_axis], block, *mapping.shape[mapping.token_axis + 1 :])
    packed = _packed(shape, mapping.item_bytes)
    src, dst = mapping.src.strides if from_cache else packed, mapping.dst.strides if to_cache else packed
    return _merge(shape, src, dst, mapping.item_bytes)


def _packed(shape: tuple[int, ...], item_bytes: int) -> tuple[int, ...]:
    return tuple(item_bytes * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _merge(shape: tuple[int, ...], src: tuple[int, ...], dst: tuple[int, ...], item_bytes: int) -> _Geometry:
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
