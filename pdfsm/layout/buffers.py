"""The shape of one rank's cache, as peers compare it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta

MAX_BUFFERS = 4096
MAX_RANKS = 1024
MAX_TOKENS = 1 << 24

Name = Annotated[str, Meta(max_length=256)]
Count = Annotated[int, Meta(ge=1, le=1 << 31)]
Stride = Annotated[int, Meta(ge=0, le=1 << 48)]


class _Record(msgspec.Struct, frozen=True, array_like=True):
    pass


class Axis(_Record, frozen=True):
    name: Name
    size: Count
    stride_bytes: Stride


class GroupLayout(_Record, frozen=True):
    """Buffers that share a page table."""

    name: Name
    page_size: Count
    pages: Count
    slots: bool = False
    window: Count | None = None
    partial: bool = False
    dcp_size: Annotated[int, Meta(ge=1, le=MAX_RANKS)] = 1
    dcp_rank: Annotated[int, Meta(ge=0, lt=MAX_RANKS)] = 0

    @property
    def spread(self) -> bool:
        """Whether ranks that hold the same head may hold different tokens of it."""
        return self.partial or self.dcp_size > 1

    @property
    def moves_last(self) -> bool:
        """State and windows are final only with the last chunk."""
        return self.slots or self.window is not None

    def rows_below(self, position: int) -> int:
        """How many of the tokens before `position` fall to this rank."""
        return (position - self.dcp_rank + self.dcp_size - 1) // self.dcp_size

    def full_pages(self, num_tokens: int) -> int:
        return self.rows_below(num_tokens) // self.page_size

    def page_range(self, start: int, stop: int) -> range:
        """The entries of the page table that hold this rank's share of tokens `start` to `stop`."""
        low, high = self.rows_below(start), self.rows_below(stop)
        end = -(-high // self.page_size)
        return range(low // self.page_size if low < high else end, end)

    def first_token(self, num_tokens: int, prefix_tokens: int) -> int:
        return max(prefix_tokens, num_tokens - (self.window or num_tokens))


class BufferLayout(_Record, frozen=True):
    """A replicated buffer has one head in total. Without `token_stride_bytes`, pages move whole."""

    name: Name
    group: Annotated[int, Meta(ge=0)]
    layer: Annotated[int, Meta(ge=0, lt=MAX_BUFFERS)]
    """The place of its layer in the forward pass."""
    dtype: Name
    item_bytes: Annotated[int, Meta(ge=1, le=16)]
    total_heads: Count
    page_stride_bytes: Stride
    token_stride_bytes: Stride | None
    head_stride_bytes: Stride
    inner: Annotated[tuple[Axis, ...], Meta(max_length=4)]
    packing: Name = ""
    twin_offset_bytes: Stride = 0
    """`head_bytes` if the next buffer has this geometry and begins so much further on, as V beside K."""
    optional: bool = False

    @property
    def head_bytes(self) -> int:
        return self.item_bytes * math.prod(axis.size for axis in self.inner)


class Layout(_Record, frozen=True):
    groups: Annotated[tuple[GroupLayout, ...], Meta(min_length=1, max_length=MAX_BUFFERS)]
    buffers: Annotated[tuple[BufferLayout, ...], Meta(min_length=1, max_length=MAX_BUFFERS)]

    def __post_init__(self) -> None:
        if any(buffer.group >= len(self.groups) for buffer in self.buffers):
            raise ValueError("a buffer names a group that does not exist")

    @property
    def num_layers(self) -> int:
        return 1 + max(buffer.layer for buffer in self.buffers)

    def size_bytes(self, ranks: int, num_tokens: int, prefixes: Sequence[int] = ()) -> int:
        """A rank's share of a request. State counts as one slot."""
        total = 0
        for buffer in self.buffers:
            group = self.groups[buffer.group]
            first = group.first_token(num_tokens, prefixes[buffer.group] if prefixes else 0)
            units = group.rows_below(num_tokens) - group.rows_below(first)
            if buffer.token_stride_bytes is None:
                units = 1 if group.slots else len(group.page_range(first, num_tokens))
            total += units * buffer.head_bytes * len(held_heads(buffer.total_heads, 0, ranks))
        return total


def held_heads(total_heads: int, rank: int, ranks: int) -> range:
    """Equal consecutive blocks; with more ranks than heads, neighbouring ranks hold the same head."""
    first = rank * total_heads // ranks
    return range(first, first + max(1, total_heads // ranks))


def holders(head: int, total_heads: int, ranks: int) -> range:
    return held_heads(ranks, head, total_heads)
