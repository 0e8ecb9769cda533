"""In place of a model: caches described in each release's terms, and values that tell where they belong."""

import dataclasses
import itertools
import math

import torch
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator, is_conv_state_dim_first
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core import single_type_kv_cache_manager as managers

BLOCK_SIZE, WINDOW, MAX_TOKENS, PAGE_BYTES = 16, 24, 512, 16 * 4 * 32 * 4
HAS_MANAGERS = hasattr(specs, "ManagerConfig")


@dataclasses.dataclass(frozen=True)
class Layer:
    kind: str = "full"
    backend: str = "FLASH_ATTN"
    heads: int = 4
    dtype: torch.dtype = torch.float32
    tokens_per_state: int = 1
    scale: float = 1.0
    is_draft: bool = False
    isa: str = ""
    chunk: int = 32

    @property
    def is_state(self):
        return self.kind in ("mamba2", "gdn")

    def describe(self, ranks, cache_config):
        """What the layer would tell the engine."""
        manager, policy = "FullAttentionManager", {}
        shape = {"block_size": cache_config.block_size, "head_size": 16, "dtype": self.dtype}
        heads = {"num_kv_heads": max(1, self.heads // ranks)}
        if self.is_state:
            return self._describe_state(ranks, cache_config)
        if self.kind == "mla":
            spec = specs.MLAAttentionSpec(**shape, num_kv_heads=1, tokens_per_state=self.tokens_per_state)
        elif self.kind in ("window", "chunked", "dflash", "cross"):
            name, policy = {
                "window": ("SlidingWindow", {"sliding_window": WINDOW}),
                "chunked": ("ChunkedLocalAttention", {"attention_chunk_size": self.chunk}),
                "dflash": ("DFlashSlidingWindow", {"sliding_window": WINDOW, "num_speculative_tokens": 2}),
                "cross": ("CrossAttention", {}),
            }[self.kind]
            manager, kind = (
                f"{name}Manager",
                getattr(specs, "AttentionSpec" if HAS_MANAGERS else f"{name}Spec"),
            )
            spec = kind(**shape, **heads, **({} if HAS_MANAGERS else policy))
        else:
            spec = (specs.AttentionSpec if HAS_MANAGERS else specs.FullAttentionSpec)(**shape, **heads)
        return getattr(managers, manager).layer_config(spec, **policy) if HAS_MANAGERS else spec

    def _describe_state(self, ranks, cache_config):
        if self.kind == "gdn":
            shapes = MambaStateShapeCalculator.gated_delta_net_state_shape(ranks, 2, 4, 8, 8, 4)
        else:
            shapes = MambaStateShapeCalculator.mamba2_state_shape(ranks, 32, 1, 4, 8, 8, 4)
        is_cached = cache_config.enable_prefix_caching
        spec = specs.MambaSpec(
            block_size=BLOCK_SIZE if is_cached else MAX_TOKENS,
            shapes=shapes,
            dtypes=(torch.float32, torch.float32),
            page_size_padded=PAGE_BYTES // ranks,
            mamba_type=MambaAttentionBackendEnum["GDN_ATTN" if self.kind == "gdn" else "MAMBA2"],
            **({} if HAS_MANAGERS else {"mamba_cache_mode": "align" if is_cached else "none"}),
        )
        return (
            managers.MambaManager.layer_config(spec, enable_prefix_caching=is_cached)
            if HAS_MANAGERS
            else spec
        )

    def state_ids(self, rank, ranks):
        """The model's own numbers for this rank's values of the convolution and of the recurrent state."""

        def share(start, size, is_replicated=False):
            return torch.arange(start, start + size).chunk(1 if is_replicated else ranks)[
                0 if is_replicated else rank
            ]

        if self.kind == "gdn":
            channels = [share(0, 16), share(16, 16), share(32, 32)]
        else:
            channels = [share(0, 32), share(32, 8, True), share(40, 8, True)]
        conv = torch.cat(channels)[:, None] * 3 + torch.arange(3)
        return conv if is_conv_state_dim_first() else conv.T, share(0, 256).view(-1, 8, 8)


class Architecture(torch.nn.Module):
    """To learn what one of its own can do, vLLM would import all of its kernels in a new process."""

    def __init__(self, *, vllm_config, prefix=""): ...

    def embed_input_ids(self, input_ids): ...

    def forward(self, input_ids, positions): ...

    def compute_logits(self, hidden_states): ...


def histories(tokens):
    """For each position, a number that depends on all tokens up to it."""
    return list(itertools.accumulate(tokens, lambda so_far, token: (so_far * 31 + token) % 1000003))


def values(history, layer, ids):
    return (history * 7 + layer * 13 + ids * (1 + history % 5)) % 113 + 1


class Shard:
    """One layer on one rank. It checks all that a forward pass would read, and writes what it would write."""

    def __init__(self, index, layer, tensor, rank, parallel, block_size):
        self.index, self.layer, self.tensor, self.block_size = index, layer, tensor, block_size
        self.rank, self.ranks = rank, parallel.tensor_parallel_size
        self.dcp, self.interleave = (
            parallel.decode_context_parallel_size,
            parallel.cp_kv_cache_interleave_size,
        )

    def forward(self, history, table, start, stop):
        """Returns whether what it read was right."""
        if self.layer.is_state:
            is_right = not start or all(torch.equal(*each) for each in self._states(history, table, start))
            for state, wanted in self._states(history, table, stop):
                state.copy_(wanted)
            return is_right
        first = max(0, start - WINDOW + 1) if self.layer.kind in ("window", "dflash") else 0
        first = start - start % self.layer.chunk if self.layer.kind == "chunked" else first
        is_right = all(torch.equal(*each) for each in self._cells(history, table, range(first, start)))
        for cell, wanted in self._cells(history, table, range(start, stop)):
            cell.copy_(wanted)
        return is_right

    def _cells(self, history, table, positions):
        _, held, rows, content = self.tensor.shape
        first_head = 0 if self.layer.kind == "mla" else self.rank * self.layer.heads // self.ranks
        ids = torch.arange(first_head * content, (first_head + held) * content).view(held, content)
        for position in positions:
            run, within = divmod(position, self.interleave)
            if run % self.dcp == self.rank % self.dcp and (position + 1) % self.layer.tokens_per_state == 0:
                block, offset = divmod(run // self.dcp * self.interleave + within, self.block_size)
                slot = (table[block] * self.block_size + offset) // self.layer.tokens_per_state
                wanted = values(history[position], self.index, ids).to(self.tensor.dtype)
                yield self.tensor[slot // rows, :, slot % rows], wanted

    def _states(self, history, table, tokens):
        raw = self.tensor[table[(tokens - 1) // self.block_size], 0, 0].view(torch.float32)
        for ids in self.layer.state_ids(self.rank, self.ranks):
            state, raw = raw[: math.prod(ids.shape)].view(ids.shape), raw[math.prod(ids.shape) :]
            yield state, values(history[tokens - 1], self.index, ids).float()
