"""Checks and copies the page tables that a host passes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np

from pdfsm.layout.buffers import GroupLayout, Layout
from pdfsm.layout.plan import Indices
from pdfsm.layout.planner import UNOWNED

MAX_SLOTS = 1024
MAX_PAGES = 1 << 22


@attrs.frozen(eq=False)
class OwnedPages:
    """A page table of which this rank holds only a part. `pages` lists the entries where `mask` is true."""

    mask: Any
    pages: Any


Pages: TypeAlias = Any
"""A list, array or tensor, `OwnedPages`, or a mapping from group name to one of those."""


def source_tables(layout: Layout, pages: Pages, num_tokens: int, last: bool) -> tuple[Indices, ...]:
    tables = []
    for group, given in zip(layout.groups, _by_group(layout, pages), strict=True):
        if isinstance(given, OwnedPages) and not group.partial:
            raise ValueError(f"group {group.name!r} needs BufferGroup(partial=True) to send OwnedPages")
        skipped = group.moves_last and not last
        tables.append(np.empty(0, np.int64) if skipped else _table(group, given, num_tokens))
    return tuple(tables)


def destination_tables(
    layout: Layout, pages: Pages, num_tokens: int, prefix_tokens: int
) -> tuple[Indices, ...]:
    tables = []
    whole_pages = {buffer.group for buffer in layout.buffers if buffer.token_stride_bytes is None}
    for index, (group, given) in enumerate(zip(layout.groups, _by_group(layout, pages), strict=True)):
        if index in whole_pages and prefix_tokens % group.page_size and prefix_tokens < num_tokens:
            raise ValueError(
                f"prefix_tokens={prefix_tokens} ends inside a page of {group.page_size} tokens, "
                f"and the pages of group {group.name!r} move whole"
            )
        table = _table(group, given, num_tokens)
        first = 0 if group.slots else group.page_range(prefix_tokens, num_tokens).start
        written = np.sort(table[first:])
        repeated = written[1:][(written[1:] == written[:-1]) & (written[1:] != UNOWNED)]
        if len(repeated):
            raise ValueError(f"page {repeated[0]} stands twice in the destination of group {group.name!r}")
        tables.append(table)
    return tuple(tables)


def keep_earlier(
    layout: Layout, tables: tuple[Indices, ...], earlier: tuple[Indices, ...], num_tokens: int
) -> None:
    """Pages that an earlier chunk filled are read where it said, whatever a later table says."""
    for group, table, old in zip(layout.groups, tables, earlier, strict=True):
        full_pages = min(len(old), group.rows_below(num_tokens) // group.page_size)
        table[:full_pages] = old[:full_pages]


def masked_groups(layout: Layout, pages: Pages) -> frozenset[int]:
    return frozenset(
        index for index, given in enumerate(_by_group(layout, pages)) if isinstance(given, OwnedPages)
    )


def _by_group(layout: Layout, pages: Pages) -> list[Any]:
    if not isinstance(pages, Mapping) and len(layout.groups) == 1:
        return [pages]
    names = [group.name for group in layout.groups]
    if not isinstance(pages, Mapping):
        raise ValueError(f"pages must map each of the groups {names} to its table")
    if unknown := pages.keys() - set(names):
        raise ValueError(f"pages names the group {unknown.pop()!r}, but the cache has {names}")
    return [pages.get(name) for name in names]


def _table(group: GroupLayout, given: Any, num_tokens: int) -> Indices:
    """The entries that hold tokens. Those before a window are never read, whatever they say."""
    if given is None:
        raise ValueError(f"pages has no table for group {group.name!r}")
    owned = None
    if isinstance(given, OwnedPages) and not group.slots:
        owned, listed = (
            _array(given.mask, "b", "an ownership mask"),
            _array(given.pages, "iu", "a page table"),
        )
        if len(listed) != owned.sum():
            raise ValueError(
                f"the mask of group {group.name!r} owns {owned.sum()} pages, but lists {len(listed)}"
            )
        table = np.full(len(owned), UNOWNED, np.int64)
        table[owned.astype(bool)] = listed
    else:
        table = _array(given, "iu", "a page table")
    used = (
        range(len(table)) if group.slots else group.page_range(group.first_token(num_tokens, 0), num_tokens)
    )
    if group.slots and len(table) > MAX_SLOTS:
        raise ValueError(f"{len(table)} slots of group {group.name!r} exceed the limit of {MAX_SLOTS}")
    if used.stop > MAX_PAGES:
        raise ValueError(
            f"{used.stop} pages of group {group.name!r} exceed the limit of {MAX_PAGES} for a request"
        )
    if len(table) < used.stop:
        raise ValueError(
            f"{num_tokens} tokens need {used.stop} pages of group {group.name!r}, not {len(table)}"
        )
    copy: Indices = table[: used.stop].astype(np.int64)
    copy[: used.start] = UNOWNED
    outside = copy[used.start :].view(np.uint64) >= group.pages  # Negative pages wrap around.
    if owned is not None:
        outside &= owned[used.start : used.stop].astype(bool)
    if outside.any():
        page = table[used.start + outside.argmax()]
        raise ValueError(
            f"page {page} is out of range: group {group.name!r} has pages 0 to {group.pages - 1}"
        )
    return copy


def _array(values: Any, kinds: str, what: str) -> np.ndarray[Any, Any]:
    wanted = "booleans" if kinds == "b" else "integers"
    try:
        array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{what} must be a flat list of {wanted}: {error}") from None
    if array.ndim != 1 or (len(array) and array.dtype.kind not in kinds):
        raise ValueError(f"{what} must be a flat list of {wanted}, not {array.dtype} of shape {array.shape}")
    return array
