"""An embedding as the planner sees it: a cache in which every row is a page."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import attrs
import numpy as np

from pdfsm.layout import pairing
from pdfsm.layout.buffers import MAX_TOKENS, Axis, BufferLayout, GroupLayout, Layout
from pdfsm.layout.pairing import Ranked, ShardMapping
from pdfsm.layout.planner import Memory
from pdfsm.wire.messages import Shard

ANY_WIDTH = -1


@attrs.frozen
class Shape:
    rows: int
    hidden: int
    dtype: str
    item_bytes: int
    deepstack_width: int = 0

    @property
    def mappings(self) -> tuple[ShardMapping, ...]:
        """The embedding, and then the deepstack if there is one."""
        return _mappings(self.hidden, self.dtype, self.item_bytes, self.deepstack_width)

    @property
    def size_bytes(self) -> int:
        return self.rows * (self.hidden + self.deepstack_width) * self.item_bytes

    def memory(self, addresses: Sequence[int], owner: object) -> Memory:
        rows = np.arange(self.rows)
        return Memory(np.array(addresses, np.int64), (rows,) * len(addresses), owner)

    def shard(self, rank: int, ranks: int) -> Shard:
        """Contiguous rows in rank order; the first ranks take the remainder."""
        rows, extra = divmod(self.rows, ranks)
        start = rank * rows + min(rank, extra)
        return Shard(start, rows + (rank < extra), self.rows, self.hidden, self.dtype, self.deepstack_width)

    def misfit(self, shard: Shard) -> str | None:
        width = self.deepstack_width
        facts = {
            "rows": (shard.span, self.rows),
            "hidden size": (shard.hidden, self.hidden),
            "dtype": (shard.dtype, self.dtype),
            "deepstack": ("present" if shard.deepstack_width else "absent", "present" if width else "absent"),
            "deepstack width": (
                width if shard.deepstack_width == ANY_WIDTH else shard.deepstack_width,
                width,
            ),
        }
        for what, (theirs, ours) in facts.items():
            if theirs != ours:
                return f"expects {what} {theirs}, and the item has {ours}"
        if (stop := shard.row_start + shard.rows) > self.rows:
            return f"expects rows {shard.row_start} to {stop}, and the item has {self.rows}"
        return None


def tiling_problem(shards: Sequence[Shard], holds_first: bool, holds_last: bool) -> str | None:
    """Either all ask for the whole item or they adjoin. An encoder rank sees only its own ranks' shards."""
    if all((shard.row_start, shard.rows) == (0, shard.span) for shard in shards):
        return None
    spans = sorted((shard.row_start, shard.row_start + shard.rows) for shard in shards)
    spans = [(0, 0)] * holds_first + spans + [(shards[0].span, shards[0].span)] * holds_last
    for (_, stop), (start, _) in itertools.pairwise(spans):
        if start != stop:
            what = "leave a gap" if start > stop else "overlap"
            return f"the receivers' shards {what}: one ends at row {stop}, and the next begins at {start}"
    return None


@functools.lru_cache(maxsize=256)
def _mappings(hidden: int, dtype: str, item_bytes: int, deepstack_width: int) -> tuple[ShardMapping, ...]:
    widths = {"embedding": hidden} | ({"deepstack": deepstack_width} if deepstack_width else {})
    layout = Layout(
        tuple(GroupLayout(name, page_size=1, pages=MAX_TOKENS) for name in widths),
        tuple(
            BufferLayout(
                name,
                group,
                0,
                dtype,
                item_bytes,
                1,
                width * item_bytes,
                0,
                0,
                (Axis("dim", width, item_bytes),),
            )
            for group, (name, width) in enumerate(widths.items())
        ),
    )
    return pairing.mappings(Ranked(layout, 0, 1), Ranked(layout, 0, 1))
