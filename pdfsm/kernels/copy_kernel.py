# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The Triton kernel that carries out a copy plan. `copy_table` describes its input."""

import triton
import triton.language as tl

from pdfsm.kernels import copy_table
from pdfsm.kernels.launch import unspecialised

_TILE_WORDS = tl.constexpr(copy_table.TILE_WORDS)
_HEADER_FIELDS = tl.constexpr(copy_table.HEADER_FIELDS)


@triton.jit
def _find_header(table, num_rects, tile):
    low = tile * 0
    high = low + num_rects
    while high - low > 1:
        middle = (low + high) // 2
        started = tl.load(table + middle * _HEADER_FIELDS) <= tile
        low = tl.where(started, middle, low)
        high = tl.where(started, high, middle)
    return table + low * _HEADER_FIELDS


@triton.jit
def _move(src, dst, live, element: tl.constexpr):
    values = tl.load(src.to(tl.pointer_type(element)), mask=live)
    tl.store(dst.to(tl.pointer_type(element)), values, mask=live)


@triton.jit
def _move_wide(src, dst, live):
    # Triton has no 16-byte type, but fuses an aligned pair into one access.
    pair = tl.arange(0, 2)[None, :]
    src_pairs = tl.multiple_of(src.to(tl.pointer_type(tl.int64))[:, None] + pair, (16, 16))
    dst_pairs = tl.multiple_of(dst.to(tl.pointer_type(tl.int64))[:, None] + pair, (16, 16))
    values = tl.load(src_pairs, mask=live[:, None], cache_modifier=".cg")
    tl.store(dst_pairs, values, mask=live[:, None])


@unspecialised(num_warps=8)
def launch(table, num_rects: tl.int32):
    header = _find_header(table, num_rects, tl.program_id(0))
    tile = (tl.program_id(0) - tl.load(header)).to(tl.uint32)
    word_bytes = tl.load(header + 1)
    run_words = tl.load(header + 2).to(tl.uint32)
    base_words = tl.load(header + 3).to(tl.uint32)
    dims_left = tl.load(header + 4)
    num_bases = tl.load(header + 5)
    num_rows = tl.load(header + 6)
    body = table + tl.load(header + 7)

    base_tiles = (base_words + (_TILE_WORDS - 1)) // _TILE_WORDS
    word = tile % base_tiles * _TILE_WORDS + tl.arange(0, _TILE_WORDS).to(tl.uint32)
    live = word < base_words
    index = word // run_words
    src = (word - index * run_words).to(tl.int64) * word_bytes
    dst = src
    while dims_left > 0:
        size = tl.load(body).to(tl.uint32)
        outer = index // size
        step = (index - outer * size).to(tl.int64)
        src += step * tl.load(body + 1)
        dst += step * tl.load(body + 2)
        index = outer
        body += 3
        dims_left -= 1
    base = body + (tile // base_tiles).to(tl.int64)
    row = body + 2 * num_bases + index.to(tl.int64)
    src += tl.load(base) + tl.load(row, mask=live, other=0)
    dst += tl.load(base + num_bases) + tl.load(row + num_rows, mask=live, other=0)

    if word_bytes == 16:
        _move_wide(src, dst, live)
    elif word_bytes == 8:
        _move(src, dst, live, tl.int64)
    elif word_bytes == 4:
        _move(src, dst, live, tl.int32)
    elif word_bytes == 2:
        _move(src, dst, live, tl.int16)
    else:
        _move(src, dst, live, tl.int8)
