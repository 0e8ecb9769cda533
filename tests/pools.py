"""Caches whose bytes differ by request, buffer, token, head and element, and their naive reference."""

import dataclasses
import zlib

import numpy as np
import torch

import pdfsm


@dataclasses.dataclass(frozen=True)
class Buf:
    """`heads` is the total; without a head axis the buffer is replicated."""

    name: str
    heads: int = 4
    dim: int = 8
    dtype: torch.dtype = torch.float16
    layer: int = 0
    group: str = "kv"
    axes: str = "page token head dim"
    segments: tuple = ()
    opaque: bool = False


@dataclasses.dataclass(frozen=True)
class Shape:
    """`page_size` is a number, or one per group."""

    buffers: tuple
    page_size: int | dict = 4
    pages: int = 64
    groups: dict = dataclasses.field(default_factory=dict)
    device: str = "cpu"


def attention(layers=2, page_size=4, pages=64, device="cpu", group=None, **fields):
    """`layers` is a count, or a pipeline stage's range."""
    layers = range(layers) if isinstance(layers, int) else layers
    buffers = [Buf(f"layer{layer}.{kind}", layer=layer, **fields) for kind in "kv" for layer in layers]
    return Shape(tuple(buffers), page_size, pages, {"kv": group} if group else {}, device)


def heads_of(total, rank, ranks):
    if ranks > total:
        return [rank // (ranks // total)]
    return list(range(rank * (total // ranks), (rank + 1) * (total // ranks)))


def _segments(buf):
    return [each if isinstance(each, tuple) else (each, each) for each in buf.segments or (buf.heads,)]


def shuffled(count, seed, pages=64):
    return np.random.default_rng(seed).permutation(pages)[:count].tolist()


class Pool:
    """One rank's cache, and `shadow`, which is what it should hold. Both start as the same noise."""

    def __init__(self, shape, rank=0, ranks=1):
        self.shape, self.rank, self.ranks = shape, rank, ranks
        self.bytes, self.shadow, buffers, fused = {}, {}, [], {}
        noise = np.random.default_rng([rank, ranks, len(shape.buffers)])
        for buf in shape.buffers:
            axes = buf.axes.replace("slot", "page").replace("channel", "head").split()
            sizes = {
                "page": shape.pages,
                "token": self._page_size(buf),
                "head": len(self._heads(buf)),
                "dim": buf.dim,
                "kv": 2,
            }
            name, _, half = buf.name.rpartition(".") if "kv" in axes else (buf.name, "", "")
            if name not in fused:
                raw = noise.integers(0, 256, [*(sizes[axis] for axis in axes), buf.dtype.itemsize], np.uint8)
                fused[name] = torch.from_numpy(raw).to(shape.device)
                sharded = {"segments": buf.segments} if buf.segments else {"total_heads": buf.heads}
                tensor = fused[name].view(buf.dtype).squeeze(-1)
                buffers.append(
                    pdfsm.Buffer(
                        name, tensor, buf.axes, layer=buf.layer, group=buf.group, opaque=buf.opaque, **sharded
                    )
                )
            view = fused[name]
            if half:
                view = view.select(axes.index("kv"), "kv".index(half))
                axes.remove("kv")
            for missing in [axis for axis in ("token", "head", "dim") if axis not in axes]:
                view, axes = view.unsqueeze(0), [missing, *axes]
            view = view.permute(*(axes.index(axis) for axis in ("page", "token", "head", "dim")), 4)
            self.bytes[buf.name], self.shadow[buf.name] = view, view.cpu().numpy().copy()
        self.cache = pdfsm.KVCache(buffers, shape.groups)

    def fill(self, pages, num_tokens, seed, start=0, layer=None):
        """As prefill would: stores the tokens from `start` on, in one layer or in all."""
        for buf in self.shape.buffers:
            if layer in (None, buf.layer) and (
                places := self._store(buf, pages, num_tokens, seed, start, True)
            ):
                page, token = (list(each) for each in zip(*places, strict=True))
                view = self.bytes[buf.name]
                view[page, token] = torch.from_numpy(self.shadow[buf.name][page, token]).to(view.device)

    def expect(self, pages, num_tokens, seed, prefix_tokens=0, sent_slots=None):
        """Notes what a transfer must bring. `sent_slots` is how many slots the sender has, if fewer."""
        for buf in self.shape.buffers:
            prefix = prefix_tokens.get(buf.group, 0) if isinstance(prefix_tokens, dict) else prefix_tokens
            self._store(buf, pages, num_tokens, seed, prefix, False, sent_slots)

    def wrong_bytes(self):
        """Over the whole pool, so a page that should be untouched counts too."""
        return sum(int((view.cpu().numpy() != self.shadow[name]).sum()) for name, view in self.bytes.items())

    def snapshot(self):
        """Whatever the pool holds now is right, as after a failed transfer. It must not change any more."""
        self.shadow = {name: view.cpu().numpy().copy() for name, view in self.bytes.items()}

    def _page_size(self, buf):
        sizes = self.shape.page_size
        return sizes.get(buf.group, 1) if isinstance(sizes, dict) else sizes

    def _heads(self, buf):
        if "head" not in buf.axes and "channel" not in buf.axes:
            return [0]
        segments = _segments(buf)
        return [
            sum(size for size, _ in segments[:n]) + part * (total // parts) + channel
            for n, (total, parts) in enumerate(segments)
            for part in heads_of(parts, self.rank, self.ranks)
            for channel in range(total // parts)
        ]

    def _store(self, buf, pages, num_tokens, seed, start, is_source, sent_slots=None):
        group = self.shape.groups.get(buf.group) or pdfsm.BufferGroup()
        table, size = pages[buf.group] if isinstance(pages, dict) else pages, self._page_size(buf)
        if isinstance(table, pdfsm.OwnedPages):
            listed = iter(table.pages)
            table = [next(listed) if owned else None for owned in table.mask]
        if group.window and not is_source:
            start = max(start, num_tokens - group.window)
        if group.slots:
            start, num_tokens, size = 0, len(table), 1
        elif buf.opaque and start < num_tokens:
            start, num_tokens = start // size * size, -(-num_tokens // size) * size
        truth = np.random.default_rng([seed, zlib.crc32(buf.name.encode())]).integers(
            0,
            256,
            (num_tokens, sum(size for size, _ in _segments(buf)), *self.shadow[buf.name].shape[3:]),
            np.uint8,
        )[:, self._heads(buf)]
        dcp_rank = self.rank % group.dcp_size if group.dcp_rank is None else group.dcp_rank
        places = []
        for position in range(start, num_tokens):
            row = position // group.dcp_size
            if (
                position % group.dcp_size == dcp_rank
                and (page := table[row // size]) is not None
                and page >= 0
            ):
                self.shadow[buf.name][page, row % size] = truth[
                    0 if group.slots and sent_slots == 1 else position
                ]
                places.append((page, row % size))
        return places
