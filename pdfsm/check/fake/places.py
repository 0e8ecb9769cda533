"""Where a request's values lie on one rank, worked out without the planner. A cell holds one value."""

from __future__ import annotations

import functools
from typing import NamedTuple, TypeAlias

import numpy as np

from pdfsm.layout.buffers import Axis, BufferLayout, GroupLayout, Layout
from pdfsm.layout.planner import Memory
from pdfsm.protocol.link.rows import Shape

_ITEM_BYTES = 4
_BUFFER_BYTES = 1 << 20


class Position(NamedTuple):
    """In the whole request, so it is the same on every rank of both sides."""

    buffer: int
    token: int
    column: int


class Pool(NamedTuple):
    """One rank's cache. Each buffer is [page, token, head], or [page, head, token]."""

    layers: range
    buffers_per_layer: int
    heads: int
    width: int
    """Cells per head."""
    cell_bytes: int
    rank: int
    ranks: int
    pages: int
    page_size: int = 1
    heads_first: bool = False

    @property
    def held_heads(self) -> range:
        first = self.rank * self.heads // self.ranks
        return range(first, first + max(1, self.heads // self.ranks))

    @property
    def buffers(self) -> range:
        return range(self.layers.start * self.buffers_per_layer, self.layers.stop * self.buffers_per_layer)

    @property
    def bases(self) -> list[int]:
        return [_BUFFER_BYTES * (1 + each) for each in self.buffers]

    @property
    def strides_bytes(self) -> tuple[int, int, int]:
        """Of a page, a token and a head."""
        held, head = len(self.held_heads), self.width * self.cell_bytes
        inner = (head, head * self.page_size) if self.heads_first else (head * held, head)
        return held * self.page_size * head, *inner

    @property
    def layout(self) -> Layout:
        inner = (Axis("dim", self.width * self.cell_bytes // _ITEM_BYTES, _ITEM_BYTES),)
        about = "int32", _ITEM_BYTES, self.heads, *self.strides_bytes, inner
        buffers = [
            BufferLayout(f"b{each}", 0, index // self.buffers_per_layer, *about)
            for index, each in enumerate(self.buffers)
        ]
        return Layout((GroupLayout("kv", self.page_size, self.pages),), tuple(buffers))


class Pages(NamedTuple):
    pool: Pool
    pages: tuple[int, ...]
    size: int
    """In tokens."""

    def memory(self, tokens: int) -> Memory:
        table = np.array(self.pages[: -(-tokens // self.pool.page_size)], np.int64)
        return Memory(np.array(self.pool.bases, np.int64), (table,))

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def cells(self, tokens: range, layers: int | None = None) -> dict[int, Position]:
        """By address, for this stage's first `layers`."""
        pool, (page_bytes, token_bytes, head_bytes) = self.pool, self.pool.strides_bytes
        in_token = [
            (index * head_bytes + cell * pool.cell_bytes, head * pool.width + cell)
            for index, head in enumerate(pool.held_heads)
            for cell in range(pool.width)
        ]
        rows = [
            (self.pages[t // pool.page_size] * page_bytes + t % pool.page_size * token_bytes, t)
            for t in tokens
        ]
        count = None if layers is None else layers * pool.buffers_per_layer
        return {
            base + row + offset: Position(buffer, token, column)
            for buffer, base in zip(pool.buffers[:count], pool.bases, strict=False)
            for row, token in rows
            for offset, column in in_token
        }


class Rows(NamedTuple):
    """An embedding, and its deepstack if it has one. No other item has the addresses of its `number`."""

    number: int
    size: int
    cell_bytes: int
    widths: tuple[int, ...]
    """In cells."""

    @property
    def shape(self) -> Shape:
        hidden, deepstack = (each * self.cell_bytes // _ITEM_BYTES for each in (*self.widths, 0)[:2])
        return Shape(self.size, hidden, "int32", _ITEM_BYTES, deepstack)

    def memory(self, tokens: int) -> Memory:
        return self.shape.memory([self._base(index) for index in range(len(self.widths))], None)

    def cells(self, tokens: range, layers: int | None = None) -> dict[int, Position]:
        return {
            self._base(index) + (row * width + column) * self.cell_bytes: Position(index, row, column)
            for index, width in enumerate(self.widths)
            for row in tokens
            for column in range(width)
        }

    def _base(self, index: int) -> int:
        return (1 + 2 * self.number + index) * _BUFFER_BYTES


Place: TypeAlias = Pages | Rows
