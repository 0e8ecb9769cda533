"""Memory as cells, each one head of one token of one layer. The production planner says which cells move."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from pdfsm.check.scenarios import Scenario
from pdfsm.embedding.rows import Shape
from pdfsm.layout import planner
from pdfsm.layout.buffers import Axis, BufferLayout, GroupLayout, Layout, held_heads
from pdfsm.layout.plan import descriptors
from pdfsm.layout.planner import Memory
from pdfsm.protocol.commands import Copy, Write

RINGS_BASE = 1 << 30
RING_BYTES = 4096
_BUFFER_BYTES = 1 << 20
_PAGES = 64


class Value(NamedTuple):
    request: str
    layer: int
    token: int
    head: int


Cells: TypeAlias = tuple[tuple[int, Value | None], ...]
"""By address. `None` is anything else: not computed, scribbled over, or torn."""


class Pool(NamedTuple):
    """One rank's buffers. Each request or item has a `place` in them."""

    scenario: Scenario
    rank: int
    ranks: int

    @property
    def heads(self) -> range:
        return held_heads(self.scenario.heads, self.rank, self.ranks)

    @property
    def bases(self) -> tuple[int, ...]:
        return tuple(_BUFFER_BYTES * (1 + layer) for layer in range(self.scenario.layers))

    @property
    def shape(self) -> Shape:
        tokens, cell_bytes = self.scenario.tokens, self.scenario.cell_bytes
        return Shape(tokens, cell_bytes, "torch.uint8", 1, cell_bytes * (self.scenario.layers - 1))

    @property
    def layout(self) -> Layout | None:
        if self.scenario.cargo == "embedding":
            return None
        cell_bytes, total_heads = self.scenario.cell_bytes, self.scenario.heads
        strides = len(self.heads) * cell_bytes, len(self.heads) * cell_bytes, cell_bytes
        buffers = [
            BufferLayout(
                f"k{layer}", 0, layer, "uint8", 1, total_heads, *strides, (Axis("dim", cell_bytes, 1),)
            )
            for layer in range(self.scenario.layers)
        ]
        return Layout((GroupLayout("kv", page_size=1, pages=_PAGES),), tuple(buffers))

    def memory(self, place: int, owner: object) -> Memory:
        pages = place * self.scenario.tokens + np.arange(self.scenario.tokens)
        groups = 1 if self.scenario.cargo == "kv" else self.scenario.layers
        return Memory(np.array(self.bases, np.int64), (pages,) * groups, owner)

    def cells(self, place: int, request: str) -> dict[int, Value]:
        """What belongs where, worked out without the planner."""
        tokens, cell_bytes = self.scenario.tokens, self.scenario.cell_bytes
        return {
            base + ((place * tokens + token) * len(self.heads) + index) * cell_bytes: Value(
                request, layer, token, head
            )
            for layer, base in enumerate(self.bases)
            for token in range(tokens)
            for index, head in enumerate(self.heads)
        }


def moves(
    job: Write | Copy, source: Memory | int, destination: Memory | int, cell_bytes: int
) -> list[tuple[int, int]]:
    """The source and destination address of each cell, in the order of the destination."""
    runs = zip(
        *(each.tolist() for each in descriptors(planner.plan(job.parts, job.cuts, source, destination))),
        strict=True,
    )
    pairs = [(src + step, dst + step) for src, dst, size in runs for step in range(0, size, cell_bytes)]
    return sorted(pairs, key=lambda pair: pair[1])


def write_moves(write: Write, cell_bytes: int, direct: bool) -> list[tuple[int, int]]:
    if direct:
        assert write.destination is not None
        return moves(write, write.source, write.destination, cell_bytes)
    targets = [address + step for address, size in write.spans for step in range(0, size, cell_bytes)]
    return [
        (src, dst) for (src, _), dst in zip(moves(write, write.source, 0, cell_bytes), targets, strict=True)
    ]


def checksum(values: Iterable[Value | None]) -> int:
    return zlib.crc32(repr(sorted(map(repr, values))).encode())


def junk(cells: Sequence[tuple[int, object]]) -> Cells:
    return tuple((address, None) for address, _ in cells)
