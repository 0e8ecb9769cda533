# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""`slot_fill` as one launch, with one program per slot."""

import torch
import triton
import triton.language as tl

from pdfsm.kernels import slot_fill
from pdfsm.kernels.launch import unspecialised
from pdfsm.kernels.slot_fill import BatchOutput, Slots

_BLOCK = tl.constexpr(128)
_ROW_WORDS, _NUM_FIELDS = tl.constexpr(slot_fill.ROW_WORDS), tl.constexpr(slot_fill.NUM_FIELDS)
_TOKEN, _LOGPROB, _LOGPROB_TOKEN, _CACHED, _SLOT, _LOGPROB_ROW, _TOP_START, _TOP_COUNT = map(
    tl.constexpr, range(slot_fill.NUM_FIELDS)
)


@triton.jit
def _either(preferred, present, otherwise):
    return tl.where(present, tl.load(preferred, mask=present, other=0), tl.load(otherwise))


@unspecialised()
def _fill(
    singles, tops, cached, message, batch_tokens, batch_cached, batch_logprobs,
    size: tl.int64, width: tl.int64, num_tops: tl.int64, has_tokens: tl.int32, has_cached: tl.int32,
):  # fmt: skip
    column, count = tl.program_id(0), tl.num_programs(0)
    fields = message + column
    slot = tl.load(fields + _SLOT * count).to(tl.int64)
    row = tl.load(fields + _LOGPROB_ROW * count)
    token = _either(batch_tokens + column, has_tokens != 0, fields + _TOKEN * count)
    logprob = _either(batch_logprobs + row, row >= 0, fields + _LOGPROB * count)
    logprob_token = tl.where(row >= 0, token, tl.load(fields + _LOGPROB_TOKEN * count))
    tl.store(singles + (_TOKEN * size + slot) * _ROW_WORDS, token)
    tl.store(singles + (_LOGPROB * size + slot) * _ROW_WORDS, logprob)
    tl.store(singles + (_LOGPROB_TOKEN * size + slot) * _ROW_WORDS, logprob_token)
    tl.store(cached + slot, _either(batch_cached + column, has_cached != 0, fields + _CACHED * count))

    source = message + _NUM_FIELDS * count + tl.load(fields + _TOP_START * count)
    top_count = tl.load(fields + _TOP_COUNT * count)
    done = width * 0
    while done < width:
        rank = done + tl.arange(0, _BLOCK)
        for plane in tl.static_range(2):
            words = tl.load(source + plane * num_tops + rank, mask=rank < top_count, other=0)
            tl.store(tops + (plane * size + slot) * width + rank, words, mask=rank < width)
        done += _BLOCK


def fill_with_triton(slots: Slots, message: torch.Tensor, count: int, batch: BatchOutput) -> None:
    # The kernel never reads an absent tensor, so any address will do for it.
    tensors = (*slots, message, *[message if tensor is None else tensor for tensor in batch])
    _, size, width = slots.tops.shape
    num_tops = (message.numel() - slot_fill.NUM_FIELDS * count) // 2
    _fill(
        (count, 1),
        tensors,
        size,
        width,
        num_tops,
        int(batch.tokens is not None),
        int(batch.cached is not None),
    )
