"""One rank's memory, as cells of equal size. The production plans say which cells move."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TypeAlias

from pdfsm.check.properties import Property, Violation
from pdfsm.layout.plan import Plan, Rect, Side

RINGS_BASE = 1 << 40
"""Pages lie below it. Each ring begins at a multiple of it."""

Cells: TypeAlias = tuple[tuple[int, Hashable], ...]
"""Addresses and values. `None` is junk: not computed, overwritten, or torn."""


class CellMemory:
    def __init__(self, cell_bytes: int) -> None:
        if 64 % cell_bytes and cell_bytes % 64:
            raise ValueError("cells must line up with the 64 bytes to which slots are aligned")
        self.cell_bytes = cell_bytes
        self.values: dict[int, Hashable] = {}
        """The host reads and writes its own pages here."""
        self.lent: set[int] = set()
        """The cells of the pages that pdfsm may write. The host keeps it up to date."""

    def moves(self, plan: Plan) -> tuple[tuple[int, int], ...]:
        """The source and destination address of each cell."""
        moves: list[tuple[int, int]] = []
        for rect in plan:
            moves += zip(self._cells(rect, rect.src), self._cells(rect, rect.dst), strict=True)
        return tuple(moves)

    def store(self, cells: Cells, writer: str) -> None:
        for address, value in cells:
            if address < RINGS_BASE and address not in self.lent:
                raise Violation(Property.HANDS_OFF, f"{writer} changes a page that belongs to the host")
            if value is None:
                self.values.pop(address, None)
            else:
                self.values[address] = value

    def _cells(self, rect: Rect, side: Side) -> list[int]:
        """Plans here are too small to gain from numpy."""
        cells = [base + row for base in side.bases.tolist() for row in side.rows.tolist()]
        for size, stride in zip(rect.shape, side.strides, strict=True):
            cells = [start + index * stride for start in cells for index in range(size)]
        return [start + step for start in cells for step in range(0, rect.run_bytes, self.cell_bytes)]


def junk(cells: Iterable[tuple[int, Hashable]]) -> Cells:
    return tuple((address, None) for address, _ in cells)
