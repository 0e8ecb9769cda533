"""Where a rank's KV lies, and the values that belong there. This reference uses no planner."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pdfsm.layout.buffers import Axis, BufferLayout, GroupLayout, Layout
from pdfsm.layout.planner import Memory
from tools.simulator.scenario import Instance, Scenario

ITEM_BYTES = 4
_FIRST_ADDRESS = 1 << 20


def value(content: int, position: int) -> int:
    """It differs from every other value in the run."""
    return content << 16 | position


class Pool:
    """A buffer each for the keys and the values of a layer, as [page, token, head] or [page, head, token]."""

    def __init__(self, scenario: Scenario, instance: Instance, rank: int) -> None:
        self._scenario, self.page_size = scenario, instance.page_size
        held, head_bytes = max(1, scenario.heads // instance.ranks), scenario.width * scenario.cell_bytes
        self._page_bytes = held * self.page_size * head_bytes
        self._token_bytes = head_bytes * (1 if instance.heads_first else held)
        head_stride_bytes = head_bytes * (self.page_size if instance.heads_first else 1)
        first_head = rank * scenario.heads // instance.ranks
        self._in_token = [
            (
                head * head_stride_bytes + cell * scenario.cell_bytes,
                (first_head + head) * scenario.width + cell,
            )
            for head in range(held)
            for cell in range(scenario.width)
        ]
        self.layers = instance.layers or range(scenario.layers)
        self._first = 2 * self.layers.start
        self.bases = [
            _FIRST_ADDRESS + index * instance.pages * self._page_bytes
            for index in range(2 * len(self.layers))
        ]
        inner = (Axis("dim", head_bytes // ITEM_BYTES, ITEM_BYTES),)
        strides = self._page_bytes, self._token_bytes, head_stride_bytes
        self.layout = Layout(
            (GroupLayout("kv", self.page_size, instance.pages),),
            tuple(
                BufferLayout(
                    f"b{self._first + index}",
                    0,
                    index // 2,
                    "int32",
                    ITEM_BYTES,
                    scenario.heads,
                    *strides,
                    inner,
                )
                for index in range(len(self.bases))
            ),
        )

    def memory(self, pages: Sequence[int], tokens: int) -> Memory:
        table = np.array(pages[: -(-tokens // self.page_size)], np.int64)
        return Memory(np.array(self.bases, np.int64), (table,))

    def cells(self, pages: Sequence[int], tokens: range, layers: range) -> dict[int, int]:
        """By address: the position in the whole request, which is the same on every rank of both sides.

        `layers` counts within this stage.
        """
        cells, per_token = {}, self._scenario.heads * self._scenario.width
        for token in tokens:
            entry, row = divmod(token, self.page_size)
            row_start = pages[entry] * self._page_bytes + row * self._token_bytes
            for buffer in range(2 * layers.start, 2 * layers.stop):
                start = self.bases[buffer] + row_start
                first = (token * 2 * self._scenario.layers + self._first + buffer) * per_token
                for offset, position in self._in_token:
                    cells[start + offset] = first + position
        return cells
