"""Reads a trace in the JSON Lines format of Mooncake's FAST'25 release."""

from __future__ import annotations

import codecs
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from pdfsm.bench.work import Arrival, BenchError

BLOCK_TOKENS = 512
MAX_TOKENS = 1 << 24


class _Row(msgspec.Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1e15)]
    input_length: Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
    output_length: Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
    hash_ids: list[Annotated[int, Meta(ge=0)]]


def read(path: Path) -> list[Arrival]:
    """In order of arrival, with the first at time 0 and the blocks numbered as they first appear."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BenchError(f"{path} cannot be read: {error.strerror}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = data.decode("utf-16" if wide else "utf-8-sig", errors="replace").encode().splitlines()
    rows = [_parse(line, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]
    if not rows:
        raise BenchError(f"{path} has no requests")
    rows.sort(key=lambda row: row.timestamp)
    # A block is known by its id and by the block before it, so that only leading ids are shared.
    known: dict[tuple[int, int], int] = {}
    arrivals = []
    for row in rows:
        blocks = [-1]
        for hash_id in row.hash_ids:
            blocks.append(known.setdefault((blocks[-1], hash_id), len(known)))
        time_s = (row.timestamp - rows[0].timestamp) / 1000
        arrivals.append(Arrival(time_s, row.input_length, row.output_length, blocks[1:]))
    return arrivals


def _parse(line: bytes, where: str) -> _Row:
    try:
        row = msgspec.json.decode(line, type=_Row)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BenchError(f"{where}: {error}") from None
    needed = -(-row.input_length // BLOCK_TOKENS)
    if len(row.hash_ids) < needed:
        raise BenchError(
            f"{where}: {row.input_length} tokens need {needed} hash_ids, not {len(row.hash_ids)}"
        )
    return row
