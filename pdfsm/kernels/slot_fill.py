"""Replacing the contents of metadata slots from one packed message.

The message is int32 words: `NUM_FIELDS` rows with one column per slot, then every slot's top logprobs, then
their token ids. Floats travel as their bits.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

ROW_WORDS = 16  # RDMA wants 64 bytes.
NUM_FIELDS = 8
TOKEN, LOGPROB, LOGPROB_TOKEN, CACHED, SLOT, LOGPROB_ROW, TOP_START, TOP_COUNT = range(NUM_FIELDS)


class Slots(NamedTuple):
    singles: torch.Tensor
    """[token, logprob, logprob's token] x slot x `ROW_WORDS`."""
    tops: torch.Tensor
    """[logprob, token] x slot x width."""
    cached: torch.Tensor


class BatchOutput(NamedTuple):
    """Contiguous int32 words that are already on the device, and take the place of the message's."""

    tokens: torch.Tensor | None = None
    cached: torch.Tensor | None = None
    logprobs: torch.Tensor | None = None
    """Indexed by `LOGPROB_ROW`, where that is not negative."""


def fill_with_torch(slots: Slots, message: torch.Tensor, count: int, batch: BatchOutput) -> None:
    """The kernel's reference. It overwrites `message`."""
    fields, tops = message[: NUM_FIELDS * count].view(NUM_FIELDS, count), message[NUM_FIELDS * count :]
    if batch.tokens is not None:
        fields[TOKEN] = batch.tokens
    if batch.cached is not None:
        fields[CACHED] = batch.cached
    if batch.logprobs is not None:
        wanted = fields[LOGPROB_ROW] >= 0
        fields[LOGPROB] = batch.logprobs[fields[LOGPROB_ROW]] * wanted
        fields[LOGPROB_TOKEN] = fields[TOKEN] * wanted
    chosen = fields[SLOT].long()
    slots.singles.select(2, 0).index_copy_(1, chosen, fields[:CACHED])
    slots.cached.select(1, 0).index_copy_(0, chosen, fields[CACHED])
    if not len(tops):
        slots.tops.index_fill_(1, chosen, 0)
        return
    rank = torch.arange(slots.tops.shape[2], device=message.device)
    filled = rank < fields[TOP_COUNT, :, None]
    slots.tops.index_copy_(
        1, chosen, tops.view(2, -1)[:, (fields[TOP_START, :, None] + rank) * filled] * filled
    )
