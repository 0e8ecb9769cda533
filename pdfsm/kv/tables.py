"""Checks and copies the page tables that a host passes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from pdfsm._events import integer
from pdfsm.layout.buffers import GroupLayout, Layout
from pdfsm.layout.plan import Indices, are_below, extended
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


class SourceTables:
    """One sending request's tables. A chunk costs in proportion to the pages that it adds."""

    def __init__(self, layout: Layout) -> None:
        self.num_tokens, self._layout = 0, layout
        self._tables = [np.empty(0, np.int64)] * len(layout.groups)
        self._owned = [0] * len(layout.groups)
        """How many of each table's full pages this rank owns."""

    def extend(self, pages: Pages, num_tokens: int, last: bool) -> tuple[Indices, ...]:
        """Pages that an earlier chunk filled are read where it said, whatever a later table says."""
        added = []
        for index, (group, given) in enumerate(
            zip(self._layout.groups, _by_group(self._layout, pages), strict=True)
        ):
            if isinstance(given, OwnedPages) and not group.partial:
                raise ValueError(f"group {group.name!r} needs BufferGroup(partial=True) to send OwnedPages")
            if last or not group.moves_last:
                start = 0 if group.moves_last else group.full_pages(self.num_tokens)
                added.append(
                    (index, group, start, _table(group, given, num_tokens, start, self._owned[index], last))
                )
        for index, group, start, entries in added:
            self._tables[index] = extended(self._tables[index], start, entries) if start else entries
            if not last:
                self._owned[index] += int((entries[: group.full_pages(num_tokens) - start] != UNOWNED).sum())
        self.num_tokens = num_tokens
        return tuple(self._tables)


def prefixes_by_group(layout: Layout, given: int | Mapping[str, int], num_tokens: int) -> tuple[int, ...]:
    """A group that a mapping leaves out has no prefix."""
    if not isinstance(given, Mapping):
        return (integer("prefix_tokens", given, 0, num_tokens),) * len(layout.groups)
    names = [group.name for group in layout.groups]
    if unknown := given.keys() - set(names):
        raise ValueError(f"prefix_tokens names the group {unknown.pop()!r}, but the cache has {names}")
    return tuple(integer(f"prefix_tokens[{name!r}]", given.get(name, 0), 0, num_tokens) for name in names)


def destination_tables(
    layout: Layout, pages: Pages, num_tokens: int, prefixes: Sequence[int], at_most: bool = False
) -> tuple[tuple[Indices, ...], list[Indices]]:
    """Each group's table, and those of its pages that will be written."""
    tables, written = [], []
    for index, (group, given) in enumerate(zip(layout.groups, _by_group(layout, pages), strict=True)):
        prefix = prefixes[index]
        if prefix % group.page_size and prefix < num_tokens and _moves_whole_pages(layout, index):
            raise ValueError(
                f"prefix_tokens={prefix} ends inside a page of {group.page_size} tokens, "
                f"and the pages of group {group.name!r} move whole"
            )
        # Where a window will lie is not known until the length is.
        table = _table(group, given, num_tokens, first_token=prefix if at_most and group.window else None)
        first = 0 if group.slots else group.page_range(prefix, num_tokens).start
        own = np.sort(table[first:])
        own = own[own.searchsorted(0) :]
        repeated = own[1:][own[1:] == own[:-1]]
        if first and len(own) and not len(repeated):
            kept = table[:first]
            repeated = kept[own.take(own.searchsorted(kept), mode="clip") == kept]
        if len(repeated):
            raise ValueError(f"page {repeated[0]} stands twice in the destination of group {group.name!r}")
        tables.append(table)
        written.append(own)
    return tuple(tables), written


def _moves_whole_pages(layout: Layout, group: int) -> bool:
    return any(each.group == group and each.token_stride_bytes is None for each in layout.buffers)


def masked_groups(layout: Layout, pages: Pages) -> frozenset[int]:
    return frozenset(
        index for index, given in enumerate(_by_group(layout, pages)) if isinstance(given, OwnedPages)
    )


def _by_group(layout: Layout, pages: Pages) -> list[Any]:
    if len(layout.groups) == 1 and (isinstance(pages, list) or not isinstance(pages, Mapping)):
        return [pages]
    names = [group.name for group in layout.groups]
    if not isinstance(pages, Mapping):
        raise ValueError(f"pages must map each of the groups {names} to its table")
    if unknown := pages.keys() - set(names):
        raise ValueError(f"pages names the group {unknown.pop()!r}, but the cache has {names}")
    return [pages.get(name) for name in names]


def _table(
    group: GroupLayout,
    given: Any,
    num_tokens: int,
    start: int = 0,
    owned_before: int = 0,
    last: bool = True,
    first_token: int | None = None,
) -> Indices:
    """The entries from `start` on that hold tokens. Those before a window are never read."""
    if given is None:
        raise ValueError(f"pages has no table for group {group.name!r}")
    first_token = group.first_token(num_tokens, 0) if first_token is None else first_token
    used = None if group.slots else group.page_range(first_token, num_tokens)
    if used and used.stop > MAX_PAGES:
        raise ValueError(
            f"{used.stop} pages of group {group.name!r} exceed the limit of {MAX_PAGES} for a request"
        )
    owned, stop = None, None if used is None else used.stop
    if isinstance(given, OwnedPages) and used is not None:
        owned = _array(given.mask, "b", "an ownership mask", start, stop).astype(bool)
        listed = _array(given.pages, "iu", "a page table", owned_before, owned_before + owned.sum())
        # The whole mask is counted only with the last chunk, or if it must be wrong.
        if last or len(listed) < owned.sum():
            count = _array(given.mask, "b", "an ownership mask").sum()
            if count != len(given.pages) or len(listed) < owned.sum():
                raise ValueError(
                    f"the mask of group {group.name!r} owns {count} pages, but lists {len(given.pages)}"
                )
        table = np.full(len(owned), UNOWNED, np.int64)
        table[owned] = listed
    else:
        table = _array(given, "iu", "a page table", start, stop)
    if used is None and len(table) > MAX_SLOTS:
        raise ValueError(f"{len(table)} slots of group {group.name!r} exceed the limit of {MAX_SLOTS}")
    length = len(given.mask if isinstance(given, OwnedPages) else given)
    if used is not None and length < used.stop:
        raise ValueError(f"{num_tokens} tokens need {used.stop} pages of group {group.name!r}, not {length}")
    copy: Indices = table.astype(np.int64)
    first = 0 if used is None else max(0, used.start - start)
    if first:
        copy[:first] = UNOWNED
    if not are_below(copy[first:] if owned is None else copy[first:][owned[first:]], group.pages):
        given = table[first:] if owned is None else table[first:][owned[first:]]
        page = given[(given < 0) | (given >= group.pages)][0]
        raise ValueError(
            f"page {page} is out of range: group {group.name!r} has pages 0 to {group.pages - 1}"
        )
    return copy


def _array(
    values: Any, kinds: str, what: str, start: int = 0, stop: int | None = None
) -> np.ndarray[Any, Any]:
    wanted = "booleans" if kinds == "b" else "integers"
    try:
        if isinstance(values, (list, tuple, range)) or getattr(values, "ndim", 0) == 1:
            values, start, stop = values[start:stop], 0, None  # Converting the rest would cost the most.
        array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{what} must be a flat list of {wanted}: {error}") from None
    if array.ndim != 1 or (len(array) and array.dtype.kind not in kinds):
        raise ValueError(f"{what} must be a flat list of {wanted}, not {array.dtype} of shape {array.shape}")
    return array[start:stop]
