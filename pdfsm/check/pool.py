"""A scenario's cache. A cell is one head of one token of one layer."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from pdfsm.check.scenario import Scenario
from pdfsm.layout.buffers import Axis, BufferLayout, GroupLayout, Layout, held_heads
from pdfsm.layout.planner import Memory
from pdfsm.protocol.link.rows import Shape

RING_BYTES = 4096
_BUFFER_BYTES = 1 << 20
_PAGES = 64


class Value(NamedTuple):
    request: str
    layer: int
    token: int
    head: int
    model_id: str | None


class Pool(NamedTuple):
    """One rank's buffers. Each request or item has a `place` in them."""

    scenario: Scenario
    rank: int
    ranks: int
    is_sender: bool
    layers: range

    @property
    def heads(self) -> range:
        return held_heads(self.scenario.heads, self.rank, self.ranks)

    @property
    def bases(self) -> tuple[int, ...]:
        return tuple(_BUFFER_BYTES * (1 + layer) for layer in self.layers)

    @property
    def shape(self) -> Shape:
        tokens, cell_bytes = self.scenario.tokens, self.scenario.cell_bytes
        return Shape(tokens, cell_bytes, "torch.uint8", 1, cell_bytes * (self.scenario.layers - 1))

    @property
    def layout(self) -> Layout | None:
        if self.scenario.payload == "embedding":
            return None
        cell_bytes, total_heads = self.scenario.cell_bytes, self.scenario.heads
        strides = len(self.heads) * cell_bytes, len(self.heads) * cell_bytes, cell_bytes
        buffers = [
            BufferLayout(
                f"k{layer}", 0, place, "uint8", 1, total_heads, *strides, (Axis("dim", cell_bytes, 1),)
            )
            for place, layer in enumerate(self.layers)
        ]
        return Layout((GroupLayout("kv", page_size=1, pages=_PAGES),), tuple(buffers))

    def pages(self, place: int) -> range:
        """A token each. The sides use different ones, so that one's table is of no use to the other."""
        first = place * self.scenario.tokens + (
            0 if self.is_sender or self.scenario.payload != "kv" else _PAGES // 2
        )
        return range(first, first + self.scenario.tokens)

    def memory(self, place: int, tokens: int | None = None) -> Memory:
        pages = np.array(self.pages(place)[:tokens], np.int64)
        groups = 1 if self.scenario.payload == "kv" else self.scenario.layers
        return Memory(np.array(self.bases, np.int64), (pages,) * groups)

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def cells(self, place: int, request: str, model_id: str | None) -> dict[int, Value]:
        """What belongs where, worked out without the planner."""
        cell_bytes = self.scenario.cell_bytes
        return {
            base + (page * len(self.heads) + index) * cell_bytes: Value(request, layer, token, head, model_id)
            for layer, base in zip(self.layers, self.bases, strict=True)
            for token, page in enumerate(self.pages(place))
            for index, head in enumerate(self.heads)
        }
