"""A copy plan as the table of int64 that the copy kernel reads.

Each rectangle moves in words, the widest of 1 to 16 bytes that its alignment allows. One program of the
kernel moves one tile: `TILE_WORDS` consecutive words of one base. The table starts with one header per
rectangle, and each header says where that rectangle's body is:

    header  first tile, word bytes, words per run, words per base, dimensions, bases, rows, body
    body    (size, source stride, destination stride) per dimension, innermost first;
            source bases, destination bases, source rows, destination rows
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import attrs
import numpy as np

from pdfsm.layout.plan import Indices, Plan, Rect, Side

TILE_WORDS = 1024
HEADER_FIELDS = 8
WIDEST_WORD_BYTES = 16
# The kernel counts the words of one base in 32 bits, where division is cheap. Addresses are 64 bits wide.
MAX_BASE_WORDS = 2**30
_LONG_RUN_BYTES = 256


@attrs.frozen(eq=False)
class CopyTable:
    entries: Indices
    num_rects: int
    num_tiles: int


def check(rect: Rect) -> None:
    src, dst = rect.src, rect.dst
    if len(src.bases) != len(dst.bases) or len(src.rows) != len(dst.rows):
        raise ValueError(
            f"a rectangle copies {len(src.bases)} bases of {len(src.rows)} rows "
            f"to {len(dst.bases)} bases of {len(dst.rows)} rows"
        )
    if not len(rect.shape) == len(src.strides) == len(dst.strides) or min((rect.run_bytes, *rect.shape)) < 0:
        raise ValueError(
            f"a rectangle has shape {rect.shape}, strides {src.strides} and {dst.strides}, "
            f"and runs of {rect.run_bytes} bytes"
        )


def alignment_bytes(rect: Rect) -> int:
    """The widest word at whose boundary every run starts, on both sides."""
    arrays = (rect.src.bases, rect.dst.bases, rect.src.rows, rect.dst.rows)
    bits = int(np.bitwise_or.reduce(np.concatenate(arrays)))
    strides = [
        s for side in (rect.src, rect.dst) for n, s in zip(rect.shape, side.strides, strict=True) if n > 1
    ]
    return math.gcd(WIDEST_WORD_BYTES, bits, *strides)


def encode(plan: Plan) -> CopyTable:
    pieces = [piece for rect in plan for piece in _pieces(rect)]
    headers: list[int] = []
    bodies: list[Indices] = []
    num_tiles, body_at = 0, HEADER_FIELDS * len(pieces)
    for rect, word_bytes in pieces:
        src, dst = rect.src, rect.dst
        dims = [dim for dim in zip(rect.shape, src.strides, dst.strides, strict=True) if dim[0] > 1]
        base_words = _base_bytes(rect) // word_bytes
        headers += (num_tiles, word_bytes, rect.run_bytes // word_bytes, base_words)
        headers += (len(dims), len(src.bases), len(src.rows), body_at)
        bodies += (np.array(dims[::-1], np.int64).ravel(), src.bases, dst.bases, src.rows, dst.rows)
        num_tiles += len(src.bases) * -(-base_words // TILE_WORDS)
        body_at += 3 * len(dims) + 2 * len(src.bases) + 2 * len(src.rows)
    return CopyTable(np.concatenate((np.array(headers, np.int64), *bodies)), len(pieces), num_tiles)


def _base_bytes(rect: Rect) -> int:
    return len(rect.src.rows) * math.prod(rect.shape) * rect.run_bytes


def _pieces(rect: Rect) -> Iterator[tuple[Rect, int]]:
    """The rectangle in pieces that the kernel can take, each with its word size."""
    check(rect)
    if not rect.size_bytes:
        return
    alignment = alignment_bytes(rect)
    word_bytes = math.gcd(alignment, rect.run_bytes)
    if word_bytes < alignment and rect.run_bytes > _LONG_RUN_BYTES:
        # A few odd bytes at the end must not slow the whole run down.
        parts = _cut_runs(rect, rect.run_bytes - rect.run_bytes % alignment)
    elif _base_bytes(rect) > MAX_BASE_WORDS * word_bytes:
        parts = _halves(rect)
    else:
        yield rect, word_bytes
        return
    for part in parts:
        yield from _pieces(part)


def _halves(rect: Rect) -> tuple[Rect, Rect]:
    src, dst = rect.src, rect.dst
    if len(src.rows) > 1:
        half = len(src.rows) // 2
        first, second = (
            attrs.evolve(
                rect, src=attrs.evolve(src, rows=src.rows[at]), dst=attrs.evolve(dst, rows=dst.rows[at])
            )
            for at in (slice(half), slice(half, None))
        )
        return first, second
    for dim, size in enumerate(rect.shape):
        if size > 1:
            half, before, after = size // 2, rect.shape[:dim], rect.shape[dim + 1 :]
            moved = _shifted(src, half * src.strides[dim]), _shifted(dst, half * dst.strides[dim])
            second = Rect(*moved, (*before, size - half, *after), rect.run_bytes)
            return attrs.evolve(rect, shape=(*before, half, *after)), second
    return _cut_runs(rect, rect.run_bytes // (2 * WIDEST_WORD_BYTES) * WIDEST_WORD_BYTES)


def _cut_runs(rect: Rect, at_bytes: int) -> tuple[Rect, Rect]:
    tail = Rect(
        _shifted(rect.src, at_bytes), _shifted(rect.dst, at_bytes), rect.shape, rect.run_bytes - at_bytes
    )
    return attrs.evolve(rect, run_bytes=at_bytes), tail


def _shifted(side: Side, by_bytes: int) -> Side:
    return attrs.evolve(side, bases=side.bases + by_bytes)
