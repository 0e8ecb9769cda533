"""A twin of a cache in host memory. Its groups share one budget, so any mix of requests can use all of it."""

from __future__ import annotations

import mmap
from collections import Counter
from collections.abc import Mapping

import attrs
import numpy as np
import torch

from pdfsm.kv.cache import Buffer, KVCache, _axis_names
from pdfsm.layout.plan import Indices
from pdfsm.transports.memory import Block

_ALIGNMENT_BYTES = 64


class HostPool:
    """It is dealt out in cells. A cell holds one of the largest pages, or several smaller ones."""

    def __init__(self, cache: KVCache, budget_bytes: int) -> None:
        page_bytes, offsets = Counter[str](), []
        for buffer in cache._buffers:
            offsets.append(page_bytes[buffer.group])
            page_bytes[buffer.group] += _rounded_up(_one_page(buffer).nbytes, _ALIGNMENT_BYTES)
        largest = max(page_bytes.values())
        self._pages_per_cell = {
            name: 1 << ((largest // size).bit_length() - 1) for name, size in page_bytes.items()
        }
        self.cell_bytes = _rounded_up(largest, _ALIGNMENT_BYTES * max(self._pages_per_cell.values()))
        if not (cells := budget_bytes // self.cell_bytes):
            raise ValueError(f"a budget of {budget_bytes} bytes holds no page: one takes {self.cell_bytes}")
        memory = mmap.mmap(-1, cells * self.cell_bytes, flags=mmap.MAP_PRIVATE)
        self.block, raw = Block(memory, cache.device), torch.frombuffer(memory, dtype=torch.uint8)
        self.free = list(range(cells))
        self.cache = KVCache(
            [
                _twin(buffer, raw.view(cells * self._pages_per_cell[buffer.group], -1)[:, offset:])
                for buffer, offset in zip(cache._buffers, offsets, strict=True)
            ],
            cache._groups,
        )

    def cells_for(self, pages: Mapping[str, int]) -> int:
        return sum(-(-count // self._pages_per_cell[name]) for name, count in pages.items())

    def take(self, pages: Mapping[str, int]) -> tuple[list[int], dict[str, Indices]]:
        """The cells, and so many pages of each group in them."""
        count, tables, start = self.cells_for(pages), {}, 0
        cells, self.free = self.free[:count], self.free[count:]
        for name, wanted in pages.items():
            stop, per_cell = start + self.cells_for({name: wanted}), self._pages_per_cell[name]
            firsts = np.array(cells[start:stop], np.int64) * per_cell
            tables[name], start = (firsts[:, None] + np.arange(per_cell)).ravel()[:wanted], stop
        return cells, tables


def _one_page(buffer: Buffer) -> torch.Tensor:
    return buffer.tensor.select(_axis_names(buffer).index("page"), 0)


def _twin(buffer: Buffer, rows: torch.Tensor) -> Buffer:
    """Each of the `rows` of bytes begins with a page. Its axes keep their order in memory, for long runs."""
    page = _one_page(buffer)
    order = sorted(range(page.dim()), key=lambda axis: -page.stride()[axis])
    pages = rows[:, : page.nbytes].view(page.dtype).view(len(rows), *(page.shape[axis] for axis in order))
    pages = pages.permute(0, *(1 + order.index(axis) for axis in range(page.dim())))
    return attrs.evolve(buffer, tensor=pages.movedim(0, _axis_names(buffer).index("page")))


def _rounded_up(size_bytes: int, unit_bytes: int) -> int:
    return -(-size_bytes // unit_bytes) * unit_bytes
