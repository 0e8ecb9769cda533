"""How a host describes its KV cache."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs
import msgspec
import numpy as np
import torch

from pdfsm._events import integer
from pdfsm.layout.buffers import MAX_BUFFERS, MAX_RANKS, Axis, BufferLayout, GroupLayout, Layout, held_heads
from pdfsm.layout.plan import Indices

DEFAULT_GROUP = "kv"
_MAX_INNER_AXES = 4
_MAX_COUNT = 1 << 31
_ALIASES = {"slot": "page", "channel": "head"}


@attrs.frozen(eq=False)
class Buffer:
    """One tensor of the cache. The two sides' buffers are matched by `name`.

    `axes` names its dimensions: `page` (or `slot`), `token`, `head` (or `channel`, the axis that ranks
    shard), `kv` (K and V fused), and any other names for the rest. `segments` gives the total sizes of
    several separately sharded stretches of the head axis. One given as `(size, parts)` is dealt to the
    ranks in that many whole parts, so that with one part every rank holds all of it.
    With `opaque`, pages move whole. `packing` names a way of storing values that the shape does not show.
    Both sides must give the same. An `optional` buffer is left as it is if the other side has none like it.
    """

    name: str
    tensor: torch.Tensor = attrs.field(repr=False)
    axes: str = "page token head dim"
    layer: int = attrs.field(default=0, kw_only=True)
    group: str = attrs.field(default=DEFAULT_GROUP, kw_only=True)
    total_heads: int | None = attrs.field(default=None, kw_only=True)
    segments: Sequence[int | tuple[int, int]] = attrs.field(default=(), kw_only=True)
    opaque: bool = attrs.field(default=False, kw_only=True)
    packing: str = attrs.field(default="", kw_only=True)
    optional: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not 0 < len(self.name) <= 200:
            raise ValueError(f"a buffer's name must be a string of 1 to 200 characters, not {self.name!r}")
        if not isinstance(self.packing, str) or len(self.packing) > 200:
            raise ValueError(f"packing must be a string of at most 200 characters, not {self.packing!r}")
        if not isinstance(self.tensor, torch.Tensor) or self.tensor.device.type not in ("cpu", "cuda"):
            found = (
                self.tensor.device if isinstance(self.tensor, torch.Tensor) else type(self.tensor).__name__
            )
            raise ValueError(f"buffer {self.name!r} must be a CPU or CUDA tensor, not {found}")
        names, problem = _axis_names(self), None
        if len(names) != self.tensor.dim() or len(set(names)) != len(names):
            problem = f"needs one distinct name for each of its {self.tensor.dim()} dimensions"
        elif "page" not in names:
            problem = "has no page or slot axis"
        elif len(set(names) - {"page", "head", "kv", "" if self.opaque else "token"}) > _MAX_INNER_AXES:
            problem = f"has more than {_MAX_INNER_AXES} inner axes"
        elif "kv" in names and self.tensor.shape[names.index("kv")] != 2:
            problem = "needs a kv axis of size 2"
        elif self.segments and "head" not in names:
            problem = "has segments, but no head or channel axis"
        elif not self.tensor.numel():
            problem = "is empty"
        elif any(
            size > 1 and not step for size, step in zip(self.tensor.shape, self.tensor.stride(), strict=True)
        ):
            problem = "is expanded, so its values share memory"
        if problem:
            raise ValueError(
                f"buffer {self.name!r}, of shape {tuple(self.tensor.shape)} and axes {self.axes!r}, {problem}"
            )
        integer("layer", self.layer, 0, _MAX_COUNT)
        integer("total_heads", 1 if self.total_heads is None else self.total_heads, 1, _MAX_COUNT)
        _segments(self)


@attrs.frozen(kw_only=True)
class BufferGroup:
    """Buffers that share a page table.

    `slots`: the table lists state slots, not pages. `window`: only the last so many tokens move.
    `partial`: a sender rank may hold only some pages. `dcp_size`: a rank holds the tokens with
    `position % dcp_size == dcp_rank`. `page_size` is needed only where no buffer has a token axis.
    """

    page_size: int | None = None
    slots: bool = False
    window: int | None = None
    partial: bool = False
    dcp_size: int = 1
    dcp_rank: int | None = None

    def __attrs_post_init__(self) -> None:
        for name in ("page_size", "window"):
            if getattr(self, name) is not None:
                integer(name, getattr(self, name), 1, _MAX_COUNT)
        integer("dcp_size", self.dcp_size, 1, MAX_RANKS)
        integer("dcp_rank", self.dcp_rank or 0, 0, self.dcp_size - 1)
        if self.slots and (self.page_size or self.window or self.partial or self.dcp_size > 1):
            raise ValueError("a group of slots takes no page_size, window, partial or dcp_size")


class KVCache:
    """The buffers of one rank. They stay the host's, and must not be reallocated while in use."""

    def __init__(self, buffers: Iterable[Buffer], groups: Mapping[str, BufferGroup] | None = None) -> None:
        self._buffers = [half for buffer in buffers for half in _unfuse(buffer)]
        if not 0 < sum(len(each.segments) or 1 for each in self._buffers) <= MAX_BUFFERS:
            raise ValueError(f"a cache needs 1 to {MAX_BUFFERS} buffers, not {len(self._buffers)}")
        names = sorted(buffer.name for buffer in self._buffers)
        if twice := [name for name, following in itertools.pairwise(names) if name == following]:
            raise ValueError(f"two buffers are named {twice[0]!r}")
        if len(devices := {str(buffer.tensor.device) for buffer in self._buffers}) > 1:
            raise ValueError(f"all buffers must be on one device, not on {' and '.join(sorted(devices))}")
        self._layers = tuple(sorted({int(buffer.layer) for buffer in self._buffers}))
        self._groups = {each.group: (groups or {}).get(each.group, BufferGroup()) for each in self._buffers}
        if unused := (groups or {}).keys() - self._groups.keys():
            raise ValueError(f"no buffer belongs to group {min(unused)!r}")
        for name in self._groups:
            self._group_layout(name, 0)

    @classmethod
    def from_layers(
        cls,
        keys: Iterable[torch.Tensor],
        values: Iterable[torch.Tensor] | None = None,
        axes: str = "page token head dim",
        total_heads: int | None = None,
        *,
        opaque: bool = False,
        group: BufferGroup | None = None,
        first_layer: int = 0,
    ) -> KVCache:
        """One tensor per layer. `values` is `None` for MLA, and where `axes` has a `kv` axis.

        `first_layer` is the model's number for the first of them, in a pipeline stage.
        """
        keys, first_layer = list(keys), integer("first_layer", first_layer, 0, _MAX_COUNT)
        kinds = {"" if "kv" in str(axes).split() else ".k": keys}
        if values is not None:
            kinds[".v"] = list(values)
            if len(kinds[".v"]) != len(keys):
                raise ValueError(f"there are {len(keys)} layers of keys and {len(kinds['.v'])} of values")
        buffers = [
            Buffer(f"layer{layer}{kind}", tensor, axes, layer=layer, total_heads=total_heads, opaque=opaque)
            for kind, tensors in kinds.items()
            for layer, tensor in enumerate(tensors, first_layer)
        ]
        return cls(buffers, {DEFAULT_GROUP: group or BufferGroup()})

    @property
    def device(self) -> torch.device:
        return self._buffers[0].tensor.device

    def _describe(self, rank: int, ranks: int) -> tuple[Layout, Indices, list[torch.Tensor]]:
        """The layout of this cache as one rank of a group, with each buffer's address and tensor."""
        leaves = [leaf for buffer in self._buffers for leaf in _split_segments(buffer, ranks)]
        places = {layer: place for place, layer in enumerate(self._layers)}
        groups = list(self._groups)
        buffers = [
            _buffer_layout(leaf, groups.index(leaf.group), places[leaf.layer], ranks) for leaf in leaves
        ]
        tensors = [leaf.tensor for leaf in leaves]
        _note_twins(buffers, tensors)
        layout = Layout(tuple(self._group_layout(name, rank) for name in groups), tuple(buffers))
        return layout, np.array([tensor.data_ptr() for tensor in tensors], np.int64), tensors

    def _group_layout(self, name: str, rank: int) -> GroupLayout:
        group = self._groups[name]
        members = [buffer for buffer in self._buffers if buffer.group == name]
        shapes = [dict(zip(_axis_names(each), each.tensor.shape, strict=True)) for each in members]
        sizes = {shape["token"] for shape in shapes if "token" in shape} | {*filter(None, [group.page_size])}
        whole = [
            each.name
            for each, shape in zip(members, shapes, strict=True)
            if each.opaque or "token" not in shape
        ]
        if group.slots and sizes:
            raise ValueError(f"group {name!r} holds slots, so its buffers can have no token axis")
        if not group.slots and not sizes:
            raise ValueError(
                f"group {name!r} has no token axis: give its BufferGroup a page_size, or slots=True"
            )
        if len(sizes) > 1:
            raise ValueError(f"group {name!r} has the page sizes {sorted(sizes)}: give each its own group")
        if whole and group.dcp_size > 1:
            raise ValueError(
                f"buffer {whole[0]!r} moves in whole pages, so its tokens cannot be dealt by dcp_size"
            )
        return GroupLayout(
            name=name,
            page_size=int(min(sizes, default=1)),
            pages=min(shape["page"] for shape in shapes),
            slots=bool(group.slots),
            window=group.window and int(group.window),
            partial=bool(group.partial),
            dcp_size=int(group.dcp_size),
            dcp_rank=int(rank % group.dcp_size if group.dcp_rank is None else group.dcp_rank),
        )


def _axis_names(buffer: Buffer) -> list[str]:
    return [_ALIASES.get(name, name) for name in str(buffer.axes).split()]


def _unfuse(buffer: Buffer) -> Iterator[Buffer]:
    if not isinstance(buffer, Buffer):
        raise ValueError(f"a cache is made of Buffer records, not of {type(buffer).__name__}")
    names = _axis_names(buffer)
    if "kv" not in names:
        yield buffer
        return
    axes = " ".join(name for name in names if name != "kv")
    for kind, half in zip("kv", buffer.tensor.unbind(names.index("kv")), strict=True):
        yield attrs.evolve(buffer, name=f"{buffer.name}.{kind}", tensor=half, axes=axes)


def _split_segments(buffer: Buffer, ranks: int) -> Iterator[Buffer]:
    if not buffer.segments:
        yield buffer
        return
    names, segments = _axis_names(buffer), _segments(buffer)
    axis = names.index("head")
    sizes = [len(held_heads(parts, 0, ranks)) * (total // parts) for total, parts in segments]
    if sum(sizes) != buffer.tensor.shape[axis]:
        raise ValueError(
            f"buffer {buffer.name!r} has {buffer.tensor.shape[axis]} channels, but one of {ranks} ranks "
            f"holds {sum(sizes)} of the segments {tuple(buffer.segments)}. Give a segment that ranks "
            "do not split channel by channel as (size, parts)"
        )
    for index, ((total, parts), piece) in enumerate(
        zip(segments, torch.split(buffer.tensor, sizes, axis), strict=True)
    ):
        axes = buffer.axes
        if parts < total:
            piece = torch.unflatten(piece, axis, (-1, total // parts))
            axes = " ".join([*names[: axis + 1], "channel_in_part", *names[axis + 1 :]])
        name = f"{buffer.name}[{index}]"
        yield attrs.evolve(buffer, name=name, tensor=piece, axes=axes, total_heads=parts, segments=())


def _segments(buffer: Buffer) -> list[tuple[int, int]]:
    segments = []
    for each in buffer.segments:
        total, parts = each if isinstance(each, tuple | list) and len(each) == 2 else (each, each)
        total = integer("a segment's size", total, 1, _MAX_COUNT)
        if total % integer("a segment's parts", parts, 1, total):
            raise ValueError(f"buffer {buffer.name!r}: {total} channels are not {parts} equal parts")
        segments.append((total, operator.index(parts)))
    return segments


def _buffer_layout(buffer: Buffer, group: int, layer: int, ranks: int) -> BufferLayout:
    tensor, item_bytes = buffer.tensor, buffer.tensor.element_size()
    axes = {
        name: Axis(name, size, stride * item_bytes)
        for name, size, stride in zip(_axis_names(buffer), tensor.shape, tensor.stride(), strict=True)
    }
    page, head = axes.pop("page"), axes.pop("head", None)
    token = None if buffer.opaque else axes.pop("token", None)
    total_heads = 1 if head is None else int(buffer.total_heads or head.size * ranks)
    if total_heads % ranks and ranks % total_heads:
        raise ValueError(
            f"buffer {buffer.name!r}: {total_heads} heads cannot be shared equally by {ranks} ranks"
        )
    if head is not None and head.size != len(held_heads(total_heads, 0, ranks)):
        raise ValueError(
            f"buffer {buffer.name!r} has {head.size} heads, but each of {ranks} ranks holds "
            f"{len(held_heads(total_heads, 0, ranks))} of total_heads={total_heads}"
        )
    return BufferLayout(
        name=buffer.name,
        group=group,
        layer=layer,
        dtype=str(tensor.dtype),
        item_bytes=item_bytes,
        total_heads=total_heads,
        page_stride_bytes=page.stride_bytes,
        token_stride_bytes=token.stride_bytes if token else None,
        head_stride_bytes=head.stride_bytes if head else 0,
        inner=tuple(axes[name] for name in sorted(axes)),
        packing=buffer.packing,
        optional=bool(buffer.optional),
    )


def _note_twins(buffers: list[BufferLayout], tensors: list[torch.Tensor]) -> None:
    """Finds K and V that alternate in a head's bytes. Moved apart, each row would be a run of its own.

    The first one's tensor grows to cover both, since a copy that starts at its address will.
    """
    for index, (first, second) in enumerate(itertools.pairwise(buffers)):
        tensor, other = tensors[index : index + 2]
        offset_bytes = other.data_ptr() - tensor.data_ptr()
        if (
            offset_bytes == first.head_bytes < first.page_stride_bytes
            and not (index and buffers[index - 1].twin_offset_bytes)
            and first == msgspec.structs.replace(second, name=first.name, packing=first.packing)
            and tensor.shape == other.shape
            and tensor.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
        ):
            buffers[index] = msgspec.structs.replace(first, twin_offset_bytes=offset_bytes)
            step = offset_bytes // first.item_bytes
            tensors[index] = tensor.as_strided((2, *tensor.shape), (step, *tensor.stride()))
