"""The outcome of a demo, and its comparison with single-process generation."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from pdfsm.demo.messages import Decoded
from pdfsm.demo.model import Reference

# Splitting attention over ranks changes the order of float32 sums.
LOGPROB_TOLERANCE = 1e-3


@attrs.frozen(kw_only=True)
class Answer:
    prompt: str
    prompt_tokens: int
    text: str
    tokens: list[int]
    reference_text: str
    reference_tokens: list[int]
    first_logprob: float | None
    logprob_error: float
    prefill_ms: float
    handover_ms: float
    match: bool


@attrs.frozen(kw_only=True)
class Report:
    """What `--json` prints. docs/demo.md describes the fields."""

    version: int = 1
    match: bool
    model: str
    device: str
    transport: str
    path: str
    why: str
    layerwise: bool
    bytes_moved: int
    embedding_bytes_moved: int
    prefill_heads: list[list[int]]
    decode_heads: list[list[int]]
    prefill_layers: list[list[int]]
    decode_layers: list[list[int]]
    decode_tokens_run: int
    requests: list[Answer]


def logprob_error(ranks: Sequence[Decoded], reference: Reference) -> float:
    """The largest distance from the reference among the logprobs that reached any decode rank."""
    errors = []
    for first in (rank.first_token for rank in ranks):
        if first.logprob is None or not first.top_logprobs:
            return math.inf
        for token, logprob in ((first.id, first.logprob), *first.top_logprobs):
            errors.append(abs(logprob - float(reference.first_logprobs[token])))
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def matches(ranks: Sequence[Decoded], reference: Reference) -> bool:
    same_tokens = all(list(rank.tokens) == reference.tokens for rank in ranks)
    return same_tokens and logprob_error(ranks, reference) <= LOGPROB_TOLERANCE
