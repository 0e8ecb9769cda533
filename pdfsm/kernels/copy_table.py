"""A copy plan as the table of int64 that the copy kernel reads.

Each rectangle moves in words, the widest of 1 to 16 bytes that its alignment allows. One program of the
kernel moves one tile: `TILE_WORDS` consecutive words of one base. The table starts with one header per
rectangle, and each header says where that rectangle's body is:

    header  first tile, word bytes, words per run, words per base, dimensions, bases, rows, body
    body    (size, source stride, destination stride) per dimension, innermost first;
            source bases, destination bases, source rows, destination rows
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator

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
    # Nearly every plan moves in the widest words, and checking that afterwards takes one numpy call.
    table = _table((rect, WIDEST_WORD_BYTES) for rect in plan)
    table = table or _table(piece for rect in plan for piece in _pieces(rect))
    assert table is not None
    return table


def _table(pieces: Iterable[tuple[Rect, int]]) -> CopyTable | None:
    """`None` unless the kernel can take each rectangle whole, in words of the size given with it."""
    headers: list[int] = []
    bodies: list[Indices] = []
    bounds: list[int] = []
    num_tiles = body_at = 0
    for rect, word_bytes in pieces:
        src, dst = rect.src, rect.dst
        num_bases, num_rows = len(src.bases), len(src.rows)
        dims, num_dims, row_words = _geometry(
            rect.shape, src.strides, dst.strides, rect.run_bytes, word_bytes
        )
        base_words = num_rows * row_words
        if not (0 < base_words <= MAX_BASE_WORDS and 0 < num_bases == len(dst.bases)):
            return None
        if num_rows != len(dst.rows):
            return None
        run_words = rect.run_bytes // word_bytes
        headers += (num_tiles, word_bytes, run_words, base_words, num_dims, num_bases, num_rows, body_at)
        bodies += (dims, src.bases, dst.bases, src.rows, dst.rows)
        bounds += (body_at, body_at + 3 * num_dims)
        num_tiles += num_bases * -(-base_words // TILE_WORDS)
        body_at += 3 * num_dims + 2 * (num_bases + num_rows)
    entries, first_body = np.concatenate((np.array(headers, np.int64), *bodies)), len(headers)
    if bounds:
        address_bits = np.bitwise_or.reduceat(entries[first_body:], bounds)[1::2]
        if np.count_nonzero(address_bits % entries[1:first_body:HEADER_FIELDS]):
            return None
        entries[HEADER_FIELDS - 1 : first_body : HEADER_FIELDS] += first_body
    return CopyTable(entries, first_body // HEADER_FIELDS, num_tiles)


@functools.lru_cache(maxsize=1024)
def _geometry(
    shape: tuple[int, ...], src: tuple[int, ...], dst: tuple[int, ...], run_bytes: int, word_bytes: int
) -> tuple[Indices, int, int]:
    """The dimensions as in a body, their number, and the words per row, which is 0 if words do not fit."""
    dims = [dim for dim in zip(shape, src, dst, strict=False) if dim[0] > 1]
    fits = len(shape) == len(src) == len(dst) and min((run_bytes, *shape)) > 0
    fits = fits and math.gcd(run_bytes, *(stride for dim in dims for stride in dim[1:])) % word_bytes == 0
    row_words = math.prod(shape) * run_bytes // word_bytes if fits else 0
    return np.array(dims[::-1], np.int64).ravel(), len(dims), row_words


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
