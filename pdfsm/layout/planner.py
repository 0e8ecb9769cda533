"""Turns slices into a copy plan, between two caches or between a cache and packed bytes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from pdfsm.layout.pairing import Placement, ShardMapping
from pdfsm.layout.plan import Indices, Rect, Side, are_below
from pdfsm.layout.slices import Slice, Units, as_indices

UNOWNED = -1
"""In a page table: this rank does not hold that page."""
# Packed pieces that share a rectangle list each run, which pays only while they have few.
_FEW_RUNS = 256
_ORIGIN = np.zeros(1, np.int64)
_Geometry: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], int]
"""A rectangle's shape, the strides of both sides, and its run."""


@attrs.define(eq=False)
class Memory:
    """One request in one rank's cache: an address per buffer, and a page table per group."""

    bases: Indices
    tables: tuple[Indices, ...]
    owner: object = None
    """Keeps the addresses valid."""


Part: TypeAlias = tuple[Sequence[ShardMapping], Sequence[Slice], Memory | int, Memory | int]
"""The slices of one request, their source and their destination."""


class _Batch:
    """Equally shaped pieces of any requests. They become one rectangle, in a few numpy calls for all."""

    __slots__ = ("block", "buffers", "count", "ends", "mapping", "pages", "stop", "within")

    def __init__(
        self, mapping: ShardMapping, buffers: slice, block: int, ends: Sequence[Memory | int]
    ) -> None:
        self.mapping, self.buffers, self.block, self.ends, self.count, self.stop = (
            mapping,
            buffers,
            block,
            ends,
            0,
            0,
        )
        self.pages: tuple[list[Indices], ...] = [], []
        self.within: tuple[list[Indices], ...] = [], []
        """By side, for each piece: the page of each row, and where in it the row starts unless at 0."""

    def rect(self) -> Rect:
        mapping, (src, dst) = self.mapping, self.ends
        sizes, *strides, run_bytes = _geometry(mapping, self.block, type(src) is Memory, type(dst) is Memory)
        is_flat = self.count > 1 and type(src) is not type(dst)  # Packed bytes go piece by piece.
        sides: list[Side | None] = [None, None]
        for index, (end, at) in enumerate(((src, mapping.src), (dst, mapping.dst))):
            if isinstance(end, Memory):
                rows = _offsets(at, _joined(self.pages[index]))
                if self.within[index]:
                    rows += _joined(self.within[index])
                bases = end.bases[at.buffers[self.buffers]] + at.first_head_bytes
                if is_flat:
                    bases, rows = _ORIGIN, (bases[:, None] + rows.reshape(self.count, 1, -1)).ravel()
                sides[index] = known = Side(bases, rows, strides[index])
        for index, end in enumerate(self.ends):
            if not isinstance(end, Memory):
                row_bytes = self.block * mapping.unit_bytes
                buffer_bytes = len(known.rows) * row_bytes
                bases = np.arange(end, end + len(known.bases) * buffer_bytes, buffer_bytes)
                sides[index] = Side(bases, np.arange(0, buffer_bytes, row_bytes), strides[index], packed=True)
        assert sides[0] is not None and sides[1] is not None
        return Rect(sides[0], sides[1], sizes, run_bytes)


def plan(
    mappings: Sequence[ShardMapping], slices: Sequence[Slice], src: Memory | int, dst: Memory | int
) -> list[Rect]:
    """An integer is the address of packed bytes, which both sides order alike.

    Raises `ValueError` if a unit lies outside a page table, or a page outside its pool.
    """
    return plan_all([(mappings, slices, src, dst)])


def plan_all(parts: Iterable[Part]) -> list[Rect]:
    """Moves the same bytes as each part's own plan would."""
    batches: list[_Batch] = []
    by_shape: dict[tuple[object, ...], _Batch] = {}
    for mappings, slices, src, dst in parts:
        address = src if isinstance(src, int) else dst if isinstance(dst, int) else None
        caches = (
            id(src.bases) if isinstance(src, Memory) else 0,
            id(dst.bases) if isinstance(dst, Memory) else 0,
        )
        for wanted in slices:
            mapping, buffers = mappings[wanted.mapping], wanted.last - wanted.first
            for units, block in _blocks(wanted.units, mapping.block):
                shape = mapping, wanted.first, buffers, block, caches, address is not None and len(units)
                batch = by_shape.get(shape)
                if batch is None or (
                    address is not None and (batch.stop != address or buffers * len(units) > _FEW_RUNS)
                ):
                    ends = [end if isinstance(end, Memory) else address or 0 for end in (src, dst)]
                    batch = by_shape[shape] = _Batch(mapping, slice(wanted.first, wanted.last), block, ends)
                    batches.append(batch)
                batch.count += 1
                if isinstance(src, Memory):
                    _add_rows(batch, 0, mapping.src, src, units)
                if isinstance(dst, Memory):
                    _add_rows(batch, 1, mapping.dst, dst, units)
                if address is not None:
                    batch.stop = address = address + buffers * len(units) * block * mapping.unit_bytes
    return [each.rect() for each in batches]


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


def _joined(arrays: list[Indices]) -> Indices:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _add_rows(batch: _Batch, side: int, placement: Placement, memory: Memory, units: Units) -> None:
    table, group, block = memory.tables[placement.group], placement.layout, batch.block
    per_page = 1 if batch.mapping.whole_pages else group.page_size
    if isinstance(units, range) and units.step == block == per_page and group.dcp_size == 1:
        pages = table[units.start // block : -(-units.stop // block)]
        if len(pages) == len(units):
            batch.pages[side].append(pages)
            return
    units = as_indices(units)
    if group.slots and len(table) == 1:
        units = np.zeros_like(units)  # One state serves as both the working copy and the checkpoint.
    if group.dcp_size > 1:
        units, dealt_to = np.divmod(units, group.dcp_size)
        if (dealt_to != group.dcp_rank).any():
            raise ValueError(f"a token of group {group.name!r} belongs to another rank")
    entries = units // per_page if per_page > 1 else units
    try:
        batch.pages[side].append(table[entries])
    except IndexError:
        raise ValueError(f"a token lies past the page table of group {group.name!r}") from None
    if block < per_page:
        batch.within[side].append((units - entries * per_page) * placement.token_stride_bytes)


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
