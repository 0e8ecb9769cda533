"""The built-in model: a small transformer with seeded random weights, which needs only torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from pdfsm.demo.model import Attend, Model, Prompt, Reference, Shape

if TYPE_CHECKING:
    from PIL.Image import Image

# Twelve KV heads split over 1, 2, 3, 4 or 6 ranks.
SHAPE = Shape(layers=4, query_heads=24, kv_heads=12, head_dim=16, hidden=96, max_tokens=8192)
BYTES = 256


def to_bytes(text: str) -> list[int]:
    return list(text.encode(errors="replace"))


def to_syllables(ids: Sequence[int]) -> str:
    """Random weights say nothing, so each token is shown as a syllable that the eye can compare."""
    return " ".join(
        "bdfghjklmnprstvz"[token // 16 % 16] + "aeio"[token // 4 % 4] + ("", "n", "l", "s")[token % 4]
        for token in ids
    )


def _plain_attention(
    layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
) -> torch.Tensor:
    mixed = nn.functional.scaled_dot_product_attention(
        query[None], key[None], value[None], is_causal=True, scale=scale, enable_gqa=True
    )
    return mixed[0].transpose(0, 1)


class _Layer(nn.Module):
    def __init__(self, index: int, attend: Attend) -> None:
        super().__init__()
        self.index, self.attend = index, attend
        hidden, dim = SHAPE.hidden, SHAPE.head_dim
        self.norm = nn.RMSNorm(hidden)
        self.q_proj = nn.Linear(hidden, SHAPE.query_heads * dim)
        self.k_proj = nn.Linear(hidden, SHAPE.kv_heads * dim)
        self.v_proj = nn.Linear(hidden, SHAPE.kv_heads * dim)
        self.o_proj = nn.Linear(SHAPE.query_heads * dim, hidden)
        self.mlp = nn.Sequential(nn.Linear(hidden, hidden), nn.SiLU(), nn.Linear(hidden, hidden))

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        normed = self.norm(states)
        query, key, value = (
            project(normed).unflatten(1, (-1, SHAPE.head_dim)).transpose(0, 1)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        states = states + self.o_proj(self.attend(self.index, query, key, value, None).flatten(1))
        return torch.add(states, self.mlp(self.norm(states)))


class _Network(nn.Module):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.tokens = nn.Embedding(BYTES, SHAPE.hidden)
        self.positions = nn.Embedding(SHAPE.max_tokens, SHAPE.hidden)
        self.layers = nn.Sequential(*(_Layer(index, attend) for index in range(SHAPE.layers)))
        self.head = nn.Sequential(nn.RMSNorm(SHAPE.hidden), nn.Linear(SHAPE.hidden, BYTES))
        # Weights this large make attention sharp, so that the tokens depend on what the cache holds.
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.15)

    def forward(self, ids: torch.Tensor, positions: torch.Tensor) -> Any:
        return self.head(self.layers(self.tokens(ids) + self.positions(positions))[-1])


class TinyModel(Model):
    name = "tiny"
    shape = SHAPE

    def tokenize(self, text: str, image: Image | None) -> Prompt:
        return Prompt(to_bytes(text))

    def detokenize(self, ids: Sequence[int]) -> str:
        return to_syllables(ids)

    def load(self, device: str, attend: Attend | None = None) -> Any:
        torch.manual_seed(0)
        return _Network(attend or _plain_attention).to(device)

    def next_logits(
        self, network: Any, ids: torch.Tensor, positions: torch.Tensor, image: torch.Tensor | None
    ) -> torch.Tensor:
        logits: torch.Tensor = network(ids, positions)
        return logits

    def generate(self, network: Any, prompt: Prompt, max_new_tokens: int) -> Reference:
        """Runs the whole sequence again for every token, so no cache is involved."""
        device = network.tokens.weight.device
        ids, logits = list(prompt.ids), []
        for _ in range(max_new_tokens):
            logits.append(network(torch.tensor(ids, device=device), torch.arange(len(ids), device=device)))
            ids.append(int(logits[-1].argmax()))
        return Reference(ids[len(prompt.ids) :], logits[0].log_softmax(-1).cpu())
