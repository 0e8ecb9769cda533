"""Page tables in messages."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pdfsm.layout.plan import Indices, extended
from pdfsm.wire.messages import TableUpdate

EMPTY: Indices = np.empty(0, np.int64)


def pack(table: Indices, start: int = 0) -> TableUpdate:
    return TableUpdate(start, table[start:].astype("<i4").tobytes())


def sizes(updates: Sequence[TableUpdate], tables: Sequence[Indices]) -> list[int]:
    """The lengths that `unpack` would give them."""
    had = [*map(len, tables), *[0] * len(updates)]
    return [
        min(size, each.start) + len(each.entries) // 4 for size, each in zip(had, updates, strict=False)
    ] or had


def unpack(updates: Sequence[TableUpdate], tables: Sequence[Indices] = ()) -> tuple[Indices, ...]:
    """`tables` with the updates applied. The earlier ones must not be used again."""
    return tuple(
        extended(
            tables[group] if group < len(tables) else EMPTY,
            update.start,
            np.frombuffer(update.entries, "<i4", len(update.entries) // 4),
        )
        for group, update in enumerate(updates)
    )
