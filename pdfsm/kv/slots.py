"""Lends the rows of a host's `MetadataBuffers` to requests."""

from __future__ import annotations

import attrs

from pdfsm._events import FirstToken
from pdfsm.kv.metadata import MetadataBuffers, SlotAllocator


@attrs.frozen
class Slot:
    slots: Slots
    index: int

    def fill(self, token: FirstToken | None) -> None:
        self.slots.filled[self.index] = token

    def free(self) -> None:
        self.slots.freed.append(self.index)


class Slots:
    """The specs' actions only take notes. `settle` applies those of one poll in a batch."""

    def __init__(self, buffers: MetadataBuffers) -> None:
        self.buffers = buffers
        self.allocator = SlotAllocator(buffers.size)
        self.filled: dict[int, FirstToken | None] = {}
        self.freed: list[int] = []

    def take(self) -> Slot:
        index = self.allocator.alloc()
        if index is None:
            raise ValueError(
                f"all {self.buffers.size} metadata slots are in use: make MetadataBuffers larger"
            )
        return Slot(self, index)

    def settle(self) -> None:
        tokens = {index: token for index, token in self.filled.items() if token is not None}
        if blank := [index for index in self.freed if index not in tokens]:
            self.buffers.clear(blank)
        if tokens:
            self.buffers.write(list(tokens), list(tokens.values()))
        for index in self.freed:
            self.allocator.free(index)
        self.filled, self.freed = {}, []
