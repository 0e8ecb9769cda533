"""Pools with TokenSpeed's interface. What a token should hold follows from the prompt up to it."""

import functools
import zlib

import numpy as np
import torch

from pdfsm.hosts import tokenspeed as ts
from tests.pools import heads_of

PAGE, DIM = 4, 8
SEGMENTS = (4, 8)


@functools.cache
def truth(tokens, buffer, shape):
    seed = zlib.crc32(repr((tokens, buffer)).encode())
    return torch.from_numpy(np.random.default_rng(seed).integers(-999, 999, shape).astype(np.float16))


def noise(device, *shape):
    return torch.randn(shape).to(device, torch.float16)


def buffer_infos(tensors):
    return (
        [each.data_ptr() for each in tensors],
        [each.nbytes for each in tensors],
        [each[0].nbytes for each in tensors],
    )


class AttentionPool:
    """All K, then all V, each `[page, token, head, dim]`."""

    page_size, dtype, kinds = PAGE, torch.float16, 2

    def __init__(self, layer_ids=(0, 1), heads=4, rank=0, ranks=1, pages=48, device="cpu", name="target"):
        self.layer_ids, self.layer_num, self.name = list(layer_ids), len(layer_ids), name
        self.all_heads, self.heads = heads, heads_of(heads, rank, ranks)
        self.tensors = [
            noise(device, pages, PAGE, len(self.heads), DIM) for _ in range(self.kinds * self.layer_num)
        ]
        self.infos = buffer_infos(self.tensors)

    def get_contiguous_buf_infos(self):
        return self.infos

    def get_contiguous_buf_unit_lens(self):
        return [each[0, 0, 0].nbytes for each in self.tensors]

    def get_layerwise_buf_info_offsets(self, start=0):
        count = self.layer_num
        return [[start + kind * count + layer for kind in range(self.kinds)] for layer in range(count)]

    def compute(self, tokens, table, start, stop, layer=None):
        for tensor, places, values in self._rows(tokens, table, start, stop, layer):
            tensor[places] = values

    def wrong_rows(self, tokens, table, layer=None):
        rows = self._rows(tokens, table, 0, len(tokens), layer)
        return sum(int((tensor[places] != values).flatten(1).any(1).sum()) for tensor, places, values in rows)

    def _rows(self, tokens, table, start, stop, layer):
        shape, positions = (len(self.tensors), self.all_heads, DIM), range(start, stop)
        values = torch.stack([truth(tuple(tokens[: each + 1]), self.name, shape) for each in positions])
        places = [table[each // PAGE] for each in positions], [each % PAGE for each in positions]
        for index, tensor in enumerate(self.tensors):
            if layer in (None, self.layer_ids[index % self.layer_num]):
                yield tensor, places, values[:, index, self.heads].to(tensor.device)


class MLATokenToKVPool(AttentionPool):
    kinds = 1

    def __init__(self, **options):
        super().__init__(**{**options, "heads": 1})


class MambaPool:
    """Two kinds of state, each `[layer, slot, channel, dim]`, in two separately sharded segments."""

    def __init__(self, layer_ids=(1,), rank=0, ranks=1, slots=48, device="cpu"):
        self.layer_ids = list(layer_ids)
        self.channels = [
            sum(SEGMENTS[:n]) + each
            for n, total in enumerate(SEGMENTS)
            for each in heads_of(total, rank, ranks)
        ]
        self.mamba_cache = [noise(device, len(layer_ids), slots, len(self.channels), DIM) for _ in range(2)]
        self.tensors = [layer for cache in self.mamba_cache for layer in cache]

    def get_contiguous_buf_infos(self):
        return buffer_infos(self.tensors)

    def get_contiguous_buf_unit_lens(self):
        return [each[0, 0].nbytes for each in self.tensors]

    def get_contiguous_buf_layer_ids(self):
        return self.layer_ids * 2

    def compute(self, tokens, slot):
        for tensor, value in self._states(tokens):
            tensor[slot] = value

    def wrong_rows(self, tokens, slot):
        return sum(not torch.equal(tensor[slot], value) for tensor, value in self._states(tokens))

    def _states(self, tokens):
        values = truth(tuple(tokens), "state", (len(self.tensors), sum(SEGMENTS), DIM))[:, self.channels]
        return zip(self.tensors, values.to(self.tensors[0].device), strict=True)


def manager_args(port, rank=0, ranks=1, **fields):
    place = {"world_size": ranks, "dp_size": 1, "attn_tp_rank": rank, "attn_dp_rank": 0}
    return ts.KVManagerArgs(port, "127.0.0.1:1", **(place | fields))
