"""An embedding request's host, on the encode side and on the prefill side."""

from __future__ import annotations

import functools
import sys
from typing import Any

from pdfsm.protocol.link.rows import Shape
from pdfsm.protocol.receive.embedding import EmbeddingRecvRequest, Wanted
from pdfsm.protocol.send.embedding import EmbeddingSendRequest, Tensors
from tools.simulator.pool import ITEM_BYTES
from tools.simulator.requests import LAYER_S, GroupRequest, RankRequest, StreamEvent
from tools.simulator.scenario import Item, Scenario

_TENSOR_STRIDE_BYTES = 1 << 20


class _Rows:
    """An item's embedding and deepstack on one rank. No other item ever has these addresses."""

    def __init__(self, scenario: Scenario, rank: RankRequest, item: Item, rows: int) -> None:
        self._values, self._cell_bytes = rank.memory.values, scenario.cell_bytes
        self._widths = (scenario.width, 1)[: 1 + item.deepstack]
        self._bases = [
            (2 * item.content + index) * _TENSOR_STRIDE_BYTES for index in range(len(self._widths))
        ]
        items_per_cell = scenario.cell_bytes // ITEM_BYTES
        hidden, deepstack_width = scenario.width * items_per_cell, item.deepstack * items_per_cell
        self.shape = Shape(rows, hidden, "int32", ITEM_BYTES, deepstack_width)
        self.cells = self._cells(range(rows))
        rank.addresses += self.cells

    def __repr__(self) -> str:
        return f"{self.shape.rows} rows"

    def memory(self) -> Any:
        return self.shape.memory(self._bases, self)

    def copy_to(self, other: _Rows, rows: range) -> None:
        other._values.update({address: self._values.get(address) for address in self._cells(rows)})

    def _cells(self, rows: range) -> dict[int, int]:
        return {
            base + cell * self._cell_bytes: 2 * cell + index
            for index, (base, width) in enumerate(zip(self._bases, self._widths, strict=True))
            for cell in range(rows.start * width, rows.stop * width)
        }


class _EmbeddingRequest(GroupRequest):
    def allocate(self, rank: RankRequest, item: Item) -> _Rows:
        return _Rows(self.scenario, rank, item, item.size + (self.flaw == "mismatch"))


class EmbeddingSend(_EmbeddingRequest):
    def create(self, rank: RankRequest) -> EmbeddingSendRequest:
        return EmbeddingSendRequest(rank.process.manager, self.id, self.item.room, self.routed.fingerprint)

    def hand_over(self) -> None:
        self.clock.after(self.clock.jitter(LAYER_S), self.call, self._send, self.clock.chance(0.4))

    def _send(self, rank: RankRequest, is_busy: bool) -> None:
        rows, event = self.allocate(rank, self.item), StreamEvent()

        def encode() -> None:
            rank.compute(rows.cells, self.item.content)
            event.done = sys.maxsize

        if self.flaw != "stuck" and is_busy:
            rank.on_stream(encode)
        elif self.flaw != "stuck":
            encode()
        ready = None if event.done else event
        rank.signal("send", Tensors(rows.shape.rows, True, rows.memory(), ready, shape=rows.shape))
        rank.handed_over_s = self.clock.now


class EmbeddingReceive(_EmbeddingRequest):
    def create(self, rank: RankRequest) -> EmbeddingRecvRequest:
        wanted = []
        for item in self.routed.items:
            rows: Any = self.allocate(rank, item)  # It stands in for the tensors.
            wanted.append(Wanted(self.info(item), rows.shape, rows.memory(), rows, None))
        ready = rank.lend(self.flaw == "stuck" or self.clock.chance(0.2))
        gathers = rank.scheduler.gathers if self.host.instance.shard_rows and len(self.ranks) > 1 else None
        rank.handed_over_s = self.clock.now
        return EmbeddingRecvRequest(
            rank.process.manager, self.id, wanted, ready, gathers, self.routed.fingerprint
        )

    def check(self, rank: RankRequest, event: Any) -> None:
        for item, rows in zip(self.routed.items, event.embeddings, strict=True):
            self.match(rank, item, functools.partial(rank.holds, rows.cells))
