"""Which sender rank gives which heads of which buffers to which receiver rank."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import attrs
import numpy as np

from pdfsm.layout.buffers import BufferLayout, GroupLayout, Layout, held_heads, holders
from pdfsm.layout.plan import Indices

PACKING_CURE = "Use the same engine, attention backend and options on both sides"


@attrs.frozen
class Ranked:
    layout: Layout
    rank: int
    ranks: int


@attrs.frozen(eq=False)
class Placement:
    """Where a mapping lies on one side."""

    buffers: Indices
    group: int
    layout: GroupLayout
    first_head_bytes: int
    page_stride_bytes: int
    token_stride_bytes: int
    strides: tuple[int, ...]


@attrs.frozen(eq=False)
class ShardMapping:
    """Buffers of one geometry, of which the same heads go from one rank to another.

    A unit is a token, or a page or slot where those move whole. `shape` is one block of units in the
    sender's memory order, which is also the order on the way; `token_axis` is the block's axis in it.
    """

    src: Placement
    dst: Placement
    layers: tuple[int, ...]
    whole_pages: bool
    shape: tuple[int, ...]
    token_axis: int
    item_bytes: int
    region: tuple[int, ...]
    """Equal for the mappings of different senders that fill the same destination."""
    block: int = attrs.field(init=False)
    unit_bytes: int = attrs.field(init=False)

    @block.default
    def _block(self) -> int:
        return self.shape[self.token_axis]

    @unit_bytes.default
    def _unit_bytes(self) -> int:
        return self.item_bytes * math.prod(self.shape) // self.block

    def extent_bytes(self, side: Placement) -> int:
        """How far past a buffer's address the mapping can reach on that side."""
        pool = side.layout
        sizes = [pool.page_size if axis == self.token_axis else n for axis, n in enumerate(self.shape)]
        in_page = sum((size - 1) * stride for size, stride in zip(sizes, side.strides, strict=True))
        return side.first_head_bytes + (pool.pages - 1) * side.page_stride_bytes + in_page + self.item_bytes


def mismatch(src: Layout, dst: Layout, in_stages: bool = False) -> str | None:
    """Why the sender's cache cannot be mapped onto the receiver's, if it cannot."""
    sent = {buffer.name: buffer for buffer in src.buffers}
    wanted = {buffer.name: buffer for buffer in dst.buffers}
    for side, held, others in ("sender", src, wanted), ("receiver", dst, sent):
        compared = [each for each in held.buffers if each.name in others or not (in_stages or each.optional)]
        if problem := unreadable(side, compared, others.values()):
            return problem
    lone, both = sent.keys() ^ wanted.keys(), sent | wanted
    # Optional buffers alone would make a success of a transfer that moves nothing.
    lacking = [name for name in lone if not both[name].optional or len(lone) == len(both)]
    if lacking and not in_stages:
        name = min(lacking)
        return (
            f"the sender has {len(sent)} buffers in {src.num_layers} layers and the receiver {len(wanted)} "
            f"in {dst.num_layers}; only the {'sender' if name in sent else 'receiver'} has {name!r}"
        )
    for name, theirs in wanted.items():
        facts = zip(_facts(src, sent[name]), _facts(dst, theirs), strict=False) if name in sent else ()
        for (what, ours), (_, other) in facts:
            if ours != other:
                return f"buffer {name!r} has {what} {ours} on the sender and {other} on the receiver"
    return None


def unreadable(side: str, buffers: Iterable[BufferLayout], others: Iterable[BufferLayout]) -> str | None:
    """Names the first of a side's buffers whose packing the other side has nowhere."""
    known = {"", *(each.packing for each in others)}
    if (found := next((each for each in buffers if each.packing not in known), None)) is None:
        return None
    return f"only the {side} holds {found.packing}, in {found.name!r}. {PACKING_CURE}"


def common(src: Layout, dst: Layout) -> Layout | None:
    """The sender's buffers that the receiver holds too."""
    wanted = {buffer.name for buffer in dst.buffers}
    buffers = tuple(buffer for buffer in src.buffers if buffer.name in wanted)
    return Layout(src.groups, buffers) if buffers else None


def _facts(layout: Layout, buffer: BufferLayout) -> Iterator[tuple[str, object]]:
    group = layout.groups[buffer.group]
    opaque = buffer.token_stride_bytes is None
    yield "packing", repr(buffer.packing)
    yield "dtype", buffer.dtype
    yield "item size", buffer.item_bytes
    yield "total heads", buffer.total_heads
    yield "inner axes", "(" + ", ".join(f"{axis.name}={axis.size}" for axis in buffer.inner) + ")"
    yield "storage", "slots" if group.slots else "opaque pages" if opaque else "tokens"
    yield "window", group.window
    if opaque:
        yield "opaque pages of size", group.page_size


def shape_only(layout: Layout) -> list[object]:
    """What all ranks of one group must have in common."""
    groups = [(group.name, group.page_size, group.partial, group.dcp_size) for group in layout.groups]
    return [
        groups,
        *(
            [each.name, each.group, each.layer, each.twin_offset_bytes, each.optional, *_facts(layout, each)]
            for each in layout.buffers
        ),
    ]


def _suppliers(
    total_heads: int, head: int, senders: int, receiver: int, receivers: int, spread: bool
) -> range:
    """The replicas of `head` that serve this receiver. They are dealt out among all who want that head."""
    replicas, wanting = holders(head, total_heads, senders), holders(head, total_heads, receivers)
    if spread:
        return replicas
    place = receiver - wanting.start
    first = place * len(replicas) // len(wanting)
    return replicas[first : max(first + 1, (place + 1) * len(replicas) // len(wanting))]


def partners(src: Layout | None, senders: int, receiver: int, receivers: int) -> dict[int, int]:
    """The sender ranks that this receiver rank talks to, each with its number of receiver ranks.

    Every rank has a partner. Without a layout the pairs serve only to carry a request's ending.
    """
    kinds = (
        {(1, False)}
        if src is None
        else {(each.total_heads, src.groups[each.group].spread) for each in src.buffers}
    )

    def suppliers_of(rank: int) -> set[int]:
        found: set[int] = set()
        for total_heads, spread in kinds:
            held = held_heads(total_heads, rank, receivers)
            # One head of each sender's block stands for the block.
            for head in {*held[:: max(1, total_heads // senders)], held[-1]}:
                found.update(_suppliers(total_heads, head, senders, rank, receivers, spread))
        return found

    everyone = [suppliers_of(rank) for rank in range(receivers)]
    return {sender: sum(sender in each for each in everyone) for sender in sorted(everyone[receiver])}


def mappings(src: Ranked, dst: Ranked) -> tuple[ShardMapping, ...]:
    """What one sender rank owes one receiver rank. Both compute this, and get the same."""
    batches: dict[tuple[object, ...], list[tuple[int, int]]] = {}
    for turn, index, their_index, with_twin in sorted(
        _matches(src.layout, dst.layout), key=lambda each: src.layout.buffers[each[1]].layer
    ):
        ours, theirs = src.layout.buffers[index], dst.layout.buffers[their_index]
        if not (heads := _common_heads(ours.total_heads, src, dst)):
            continue
        spread = src.layout.groups[ours.group].spread
        suppliers = _suppliers(ours.total_heads, heads[0], src.ranks, dst.rank, dst.ranks, spread)
        if src.rank in suppliers and (spread or suppliers[turn % len(suppliers)] == src.rank):
            batches.setdefault((with_twin, _geometry(ours), _geometry(theirs)), []).append(
                (index, their_index)
            )
    return tuple(_mapping(src, dst, batch, bool(key[0])) for key, batch in batches.items())


def _matches(src: Layout, dst: Layout) -> Iterator[tuple[int, int, int, bool]]:
    """A turn among the replicas, each side's index, and whether the next buffer moves as part of this one."""
    wanted = {buffer.name: index for index, buffer in enumerate(dst.buffers)}
    places = [*(wanted.get(buffer.name) for buffer in src.buffers), None]
    twins, with_twin = 0, False
    for index, (buffer, place) in enumerate(zip(src.buffers, places, strict=False)):
        if with_twin:
            twins, with_twin = twins + 1, False
        elif place is not None:
            both_have_one = buffer.twin_offset_bytes and dst.buffers[place].twin_offset_bytes
            with_twin = bool(both_have_one) and places[index + 1] == place + 1
            yield index - twins, index, place, with_twin


def _geometry(buffer: BufferLayout) -> tuple[object, ...]:
    strides = buffer.page_stride_bytes, buffer.token_stride_bytes, buffer.head_stride_bytes
    return buffer.group, buffer.item_bytes, buffer.total_heads, strides, buffer.inner


def _common_heads(total_heads: int, src: Ranked, dst: Ranked) -> range:
    ours, theirs = held_heads(total_heads, src.rank, src.ranks), held_heads(total_heads, dst.rank, dst.ranks)
    return range(max(ours.start, theirs.start), min(ours.stop, theirs.stop))


def _mapping(src: Ranked, dst: Ranked, batch: list[tuple[int, int]], with_twin: bool) -> ShardMapping:
    sent, wanted = zip(*batch, strict=True)
    ours, theirs = src.layout.buffers[sent[0]], dst.layout.buffers[wanted[0]]
    groups = src.layout.groups[ours.group], dst.layout.groups[theirs.group]
    heads = _common_heads(ours.total_heads, src, dst)
    whole_pages = ours.token_stride_bytes is None
    dealt = any(group.dcp_size > 1 for group in groups)
    block = 1 if whole_pages or dealt else math.gcd(*(group.page_size for group in groups))
    sizes = [block, len(heads), *(axis.size for axis in ours.inner), *[2] * with_twin]
    order = sorted(range(len(sizes)), key=lambda axis: -_strides(ours)[axis])

    def place(side: Ranked, buffer: BufferLayout, indices: tuple[int, ...]) -> Placement:
        first_head = heads.start - held_heads(buffer.total_heads, side.rank, side.ranks).start
        return Placement(
            buffers=np.array(indices, np.int64),
            group=buffer.group,
            layout=side.layout.groups[buffer.group],
            first_head_bytes=first_head * buffer.head_stride_bytes,
            page_stride_bytes=buffer.page_stride_bytes,
            token_stride_bytes=buffer.token_stride_bytes or 0,
            strides=tuple(_strides(buffer)[axis] for axis in order),
        )

    return ShardMapping(
        src=place(src, ours, sent),
        dst=place(dst, theirs, wanted),
        layers=tuple(src.layout.buffers[index].layer for index in sent),
        whole_pages=whole_pages,
        shape=tuple(sizes[axis] for axis in order),
        token_axis=order.index(0),
        item_bytes=ours.item_bytes,
        region=(heads.start, *wanted),
    )


def _strides(buffer: BufferLayout) -> list[int]:
    inner = [axis.stride_bytes for axis in buffer.inner]
    return [buffer.token_stride_bytes or 0, buffer.head_stride_bytes, *inner, buffer.twin_offset_bytes]
