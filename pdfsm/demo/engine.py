"""One rank of a minimal inference engine: its share of the attention heads, and a paged cache for them."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from pdfsm.demo.errors import BadRequest
from pdfsm.demo.model import Model, Shape
from pdfsm.demo.pipeline import Pipeline

PAGE_TOKENS = 16
AXES = "page token head dim"


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def heads_of(rank: int, ranks: int, total: int) -> range:
    """Equal consecutive blocks. With more ranks than heads, neighbours hold the same head."""
    first = rank * total // ranks
    return range(first, first + max(1, total // ranks))


class Engine:
    """Runs one sequence at a time. `after_layer` is called once each layer's KV is stored."""

    def __init__(
        self,
        model: Model,
        device: str,
        pages: int,
        *,
        seed: str,
        group: dist.ProcessGroup | None = None,
        pipeline: Pipeline | None = None,
    ) -> None:
        rank, ranks = (group.rank(), group.size()) if group else (0, 1)
        self.model, self.device = model, device
        self.heads = heads_of(rank, ranks, model.shape.kv_heads)
        self.pipeline = pipeline or Pipeline()
        self.layers, self.tokens_run = self.pipeline.layers(model.shape.layers), 0
        self.after_layer: Callable[[], object] = lambda: None
        self._network = model.load(device, self._attend)
        if group:
            _keep_own_heads(self._network, model.shape, group)
        self.pipeline.keep_own_layers(self._network, model.shape.layers)
        # NaN poisons the output if attention ever reads a value that nobody wrote.
        size = (pages, PAGE_TOKENS, len(self.heads), model.shape.head_dim)
        self.keys, self.values = (
            [torch.full(size, torch.nan, device=device) for _ in self.layers] for _ in "kv"
        )
        self._free = random.Random(seed).sample(range(pages), pages)
        self._slots = torch.empty(0)

    def allocate(self, tokens: int) -> list[int]:
        return [self._free.pop() for _ in range(pages_for(tokens))]

    def release(self, pages: list[int]) -> None:
        self._free += pages

    def zero(self, pages: list[int]) -> None:
        for pool in self.keys + self.values:
            pool[pages] = 0

    def forward(
        self, ids: Sequence[int], start: int, pages: list[int], image: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Appends `ids` to the `start` tokens cached in `pages`. The last stage gets the next logprobs."""
        positions = torch.arange(start + len(ids), device=self.device)
        table = torch.tensor(pages, device=self.device)
        self._slots = table[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        self.tokens_run += len(ids)
        tokens = torch.tensor(ids, device=self.device)
        return self.model.next_logits(self._network, tokens, positions[start:], image).log_softmax(-1)

    def _attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        new, total, layer = query.shape[1], len(self._slots), layer - self.layers.start
        keys, values = self.keys[layer].flatten(0, 1), self.values[layer].flatten(0, 1)
        keys[self._slots[-new:]] = key.transpose(0, 1)
        values[self._slots[-new:]] = value.transpose(0, 1)
        self.after_layer()
        mixed = nn.functional.scaled_dot_product_attention(
            query[None],
            keys[self._slots].transpose(0, 1)[None],
            values[self._slots].transpose(0, 1)[None],
            attn_mask=torch.ones(new, total, dtype=torch.bool, device=self.device).tril(total - new),
            scale=scale,
            enable_gqa=True,
        )
        return mixed[0].transpose(0, 1).contiguous()


def _keep_own_heads(network: nn.Module, shape: Shape, group: dist.ProcessGroup) -> None:
    """Tensor parallelism for attention: drops the other ranks' weights, and sums the partial outputs."""
    projections = ("q_proj", "k_proj", "v_proj", "o_proj")
    blocks: list[Any] = [block for block in network.modules() if all(hasattr(block, p) for p in projections)]
    if len(blocks) != shape.layers:
        raise BadRequest(f"only a model with {', '.join(projections)} in each layer can be split over ranks")

    def channels(total_heads: int) -> slice:
        heads = heads_of(group.rank(), group.size(), total_heads)
        return slice(heads.start * shape.head_dim, heads.stop * shape.head_dim)

    def sum_over_ranks(module: nn.Module, inputs: object, output: torch.Tensor) -> None:
        dist.all_reduce(output, group=group)

    for block in blocks:
        _keep_outputs(block.q_proj, channels(shape.query_heads))
        _keep_outputs(block.k_proj, channels(shape.kv_heads))
        _keep_outputs(block.v_proj, channels(shape.kv_heads))
        block.o_proj.weight = nn.Parameter(block.o_proj.weight[:, channels(shape.query_heads)].clone())
        if group.rank() > 0:
            block.o_proj.bias = None
        block.o_proj.register_forward_hook(sum_over_ranks)


def _keep_outputs(linear: nn.Linear, channels: slice) -> None:
    linear.weight = nn.Parameter(linear.weight[channels].clone())
    if linear.bias is not None:
        linear.bias = nn.Parameter(linear.bias[channels].clone())
