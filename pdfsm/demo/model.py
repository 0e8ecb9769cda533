"""What the demo needs from a model."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import attrs
import torch

from pdfsm.demo.errors import BadRequest

if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image


class Attend(Protocol):
    """One layer's causal attention. Takes (head, token, dim) and returns (token, head, dim)."""

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
    ) -> torch.Tensor: ...


@attrs.frozen(kw_only=True)
class Shape:
    layers: int
    query_heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    max_tokens: int

    def splits_over(self, ranks: int) -> bool:
        return self.query_heads % ranks == 0 and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0)


@attrs.frozen
class Prompt:
    """Token ids, of which `image_rows` stand for the image that `pixels` gives to the vision tower."""

    ids: list[int]
    image_rows: int = 0
    pixels: dict[str, np.ndarray[Any, Any]] = attrs.field(factory=dict)


@attrs.frozen
class Reference:
    """Ordinary greedy generation: its tokens, and the logprobs over the vocabulary for the first."""

    tokens: list[int]
    first_logprobs: torch.Tensor


class Model(abc.ABC):
    """A model's description, without weights. Each process calls `load` for its own."""

    name: str
    shape: Shape
    stop_ids: frozenset[int] = frozenset()

    @abc.abstractmethod
    def tokenize(self, text: str, image: Image | None) -> Prompt: ...

    @abc.abstractmethod
    def detokenize(self, ids: Sequence[int]) -> str: ...

    @abc.abstractmethod
    def load(self, device: str, attend: Attend | None = None) -> Any:
        """The float32 network, with its own attention unless `attend` replaces it."""

    @abc.abstractmethod
    def next_logits(
        self, network: Any, ids: torch.Tensor, positions: torch.Tensor, image: torch.Tensor | None
    ) -> torch.Tensor:
        """One forward pass. `image` holds the embeddings of the image tokens among `ids`."""

    @abc.abstractmethod
    def generate(self, network: Any, prompt: Prompt, max_new_tokens: int) -> Reference: ...

    def embed_image(self, network: Any, prompt: Prompt) -> torch.Tensor:
        """Runs the vision tower, giving (rows, hidden)."""
        raise BadRequest(f"{self.name} has no vision tower")
