"""The first token's data, held per slot, and the allocator of those slots."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import struct
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from pdfsm._events import FirstToken, integer
from pdfsm.kernels import slot_fill
from pdfsm.kernels.device_copy import triton_error
from pdfsm.kernels.slot_fill import CACHED, LOGPROB, LOGPROB_TOKEN, TOKEN, BatchOutput, Slots

_MAX_SIZE = 2**24
# The driver queues a small copy's bytes at once. A large one may wait for the stream unless it is pinned.
_INLINE_COPY_BYTES = 2**14


class SlotAllocator:
    """Hands out the slots 0 to `size - 1`, the longest free first."""

    def __init__(self, size: int) -> None:
        self.size = integer("size", size, 0, _MAX_SIZE)
        self._free = collections.deque(range(self.size))
        self._taken: set[int] = set()

    def available_size(self) -> int:
        return len(self._free)

    def alloc(self) -> int | None:
        """A free slot, or `None` when all are taken."""
        if not self._free:
            return None
        slot = self._free.popleft()
        self._taken.add(slot)
        return slot

    def free(self, free_index: int) -> None:
        slot = integer("a slot", free_index, 0, self.size - 1)
        if slot not in self._taken:
            raise ValueError(f"slot {slot} is already free")
        self._taken.remove(slot)
        self._free.append(slot)


class _Update:
    """The new contents of some slots, in plain lists: at these sizes they are faster than numpy."""

    def __init__(self, slots: list[int]) -> None:
        count = len(slots)
        self.slots = slots
        self.tokens, self.logprob_tokens, self.cached = [0] * count, [0] * count, [0] * count
        self.logprobs, self.logprob_rows, self.has_logprob = [0.0] * count, [-1] * count, [False] * count
        self.top_counts = [0] * count
        self.top_logprobs: list[float] = []
        self.top_tokens: list[int] = []

    def set_tops(self, logprobs: list[Any], tokens: list[Any], width: int) -> None:
        """Takes one list of each kind per slot, and cuts them to `width`."""
        self.top_counts = list(map(len, logprobs))
        if self.top_counts != list(map(len, tokens)):
            raise ValueError(f"top logprobs of lengths {self.top_counts} have token ids of other lengths")
        if max(self.top_counts, default=0) > width:
            warnings.warn(f"only {width} top logprobs are kept: raise max_top_logprobs_num", stacklevel=3)
            self.set_tops([row[:width] for row in logprobs], [row[:width] for row in tokens], width)
            return
        self.top_logprobs = functools.reduce(operator.iadd, logprobs, [])
        self.top_tokens = functools.reduce(operator.iadd, tokens, [])

    def message(self) -> torch.Tensor:
        """The update in the format of `slot_fill`, on the host."""
        top_starts = [0, *itertools.accumulate(self.top_counts[:-1])]
        integers = (
            self.logprob_tokens + self.cached + self.slots + self.logprob_rows + top_starts + self.top_counts
        )
        parts: list[tuple[str, Sequence[float]]] = [("i", self.tokens), ("f", self.logprobs), ("i", integers)]
        parts += [("f", self.top_logprobs), ("i", self.top_tokens)]
        try:
            packed = [struct.Struct(f"{len(values)}{code}").pack(*values) for code, values in parts]
        except struct.error as error:
            raise ValueError(f"token ids must be 32-bit integers, and logprobs floats: {error}") from None
        return torch.frombuffer(bytearray().join(packed), dtype=torch.int32)


class MetadataBuffers:
    """Six tensors with one row per slot. Setting a slot replaces all of it, and logprobs are kept as float32.

    On CUDA the setters queue on the current stream and never wait for it.
    """

    def __init__(
        self, size: int, max_top_logprobs_num: int = 128, device: torch.device | str = "cpu"
    ) -> None:
        self.size = integer("size", size, 0, _MAX_SIZE)
        self.max_top_logprobs_num = integer("max_top_logprobs_num", max_top_logprobs_num, 0, _MAX_SIZE)
        self.device = device
        with torch.inference_mode(False):
            singles = torch.zeros((3, size, slot_fill.ROW_WORDS), dtype=torch.int32, device=device)
            tops = singles.new_zeros((2, size, max_top_logprobs_num))
            self.output_ids = singles[TOKEN]
            self.output_token_logprobs_val = singles[LOGPROB].view(torch.float32)
            self.output_token_logprobs_idx = singles[LOGPROB_TOKEN]
            self.output_top_logprobs_val = tops[0].view(torch.float32)
            self.output_top_logprobs_idx = tops[1]
            self.cached_tokens = singles.new_zeros((size, 1))
        self._slots = Slots(singles, tops, self.cached_tokens)
        self._device, self._on_gpu = singles.device, singles.is_cuda
        self._fill = _filler(self._device)
        # Zero is a valid logprob and a valid token, so what is present has to be noted apart.
        self._has_logprob: dict[int, bool] = {}
        self._top_counts: dict[int, int] = {}
        if self._on_gpu and size:
            self.clear([0])  # Compiles now, not under the first batch.

    def get_buf_infos(self) -> tuple[list[int], list[int], list[int]]:
        """The six tensors' addresses, lengths in bytes, and bytes per slot."""
        tensors = self._tensors()
        return (
            [tensor.data_ptr() for tensor in tensors],
            [tensor.nbytes for tensor in tensors],
            [tensor.shape[1] * tensor.itemsize for tensor in tensors],
        )

    def get_buf(self, idx: int) -> tuple[torch.Tensor, ...]:
        """The six rows of one slot."""
        slot = integer("a slot", idx, 0, self.size - 1)
        return tuple(tensor[slot] for tensor in self._tensors())

    def set_buf(self, req: Any) -> None:
        """Fill slot `req.metadata_buffer_index` from the request's first output."""
        update = self._update([req.metadata_buffer_index])
        if not len(req.output_ids):
            raise ValueError("the request has no output token yet")
        update.tokens[0] = req.output_ids[0]
        if req.return_logprob:
            if req.output_token_logprobs_val:
                update.logprobs[0], update.has_logprob[0] = req.output_token_logprobs_val[0], True
            if req.output_token_logprobs_idx:
                update.logprob_tokens[0] = req.output_token_logprobs_idx[0]
            logprobs = req.output_top_logprobs_val[0] if req.output_top_logprobs_val else []
            tokens = req.output_top_logprobs_idx[0] if req.output_top_logprobs_idx else []
            lists = [logprobs or [0.0] * len(tokens)], [tokens or [0] * len(logprobs)]
            update.set_tops(*lists, self.max_top_logprobs_num)
        self._apply(update)

    def set_buf_by_batch(
        self,
        output_ids: torch.Tensor,
        output_buffer_indices: Sequence[int],
        logits_output: Any,
        output_token_logprobs_indices: Sequence[tuple[int, int]] | None = None,
        output_top_logprobs_indices: Sequence[tuple[int, int]] | None = None,
        cached_tokens: torch.Tensor | None = None,
    ) -> None:
        """Fill one slot per output id. The two index lists hold (row of `logits_output`, slot) pairs."""
        update = self._update(output_buffer_indices)
        tokens = self._per_slot("output_ids", output_ids, update)
        cached = None if cached_tokens is None else self._per_slot("cached_tokens", cached_tokens, update)
        logprobs = None
        if output_top_logprobs_indices:
            values, ids = logits_output.next_token_top_logprobs_val, logits_output.next_token_top_logprobs_idx
            rows = _row_of_each_slot(output_top_logprobs_indices, update.slots, len(values))
            update.set_tops(_firsts(values, rows), _firsts(ids, rows), self.max_top_logprobs_num)
        if output_token_logprobs_indices:
            logprobs = self._here(logits_output.next_token_logprobs, torch.float32).view(torch.int32).view(-1)
            update.logprob_rows = _row_of_each_slot(
                output_token_logprobs_indices, update.slots, len(logprobs)
            )
            update.has_logprob = [row >= 0 for row in update.logprob_rows]
        self._apply(update, BatchOutput(tokens, cached, logprobs))

    def write(self, slots: Sequence[int], tokens: Sequence[FirstToken]) -> None:
        """Store each token in its slot, less its speculative candidates."""
        update = self._update(slots)
        if len(tokens) != len(slots):
            raise ValueError(f"{len(tokens)} tokens do not fit {len(slots)} slots")
        longest = max((len(token.top_logprobs) for token in tokens), default=0)
        if longest > self.max_top_logprobs_num:
            raise ValueError(f"{longest} top logprobs exceed the limit of {self.max_top_logprobs_num}")
        for n, token in enumerate(tokens):
            update.tokens[n], update.cached[n] = token.id, token.cached_tokens
            if token.logprob is not None:
                update.logprobs[n], update.logprob_tokens[n], update.has_logprob[n] = (
                    token.logprob,
                    token.id,
                    True,
                )
        logprobs = [[logprob for _, logprob in token.top_logprobs] for token in tokens]
        update.set_tops(logprobs, [[id_ for id_, _ in token.top_logprobs] for token in tokens], longest)
        self._apply(update)

    def read(self, slots: Sequence[int]) -> list[FirstToken]:
        """What the slots hold. On CUDA this is one copy to the host, which waits for the current stream."""
        chosen = self._checked(slots)
        counts = [self._top_counts.get(slot, 0) for slot in chosen]
        width, index = max(counts, default=0), torch.tensor(chosen, dtype=torch.int64, device=self._device)
        singles = self._slots.singles.select(2, 0).index_select(1, index).T
        tops = self._slots.tops[:, :, :width].index_select(1, index)
        words = torch.cat((singles, self.cached_tokens.index_select(0, index), *tops), 1).cpu().numpy()
        rows = zip(chosen, counts, words.tolist(), words.view(np.float32).tolist(), strict=True)
        return [
            FirstToken(
                ints[TOKEN],
                logprob=floats[LOGPROB] if self._has_logprob.get(slot) else None,
                top_logprobs=zip(ints[CACHED + 1 + width :], floats[CACHED + 1 :][:count], strict=False),
                cached_tokens=ints[CACHED],
            )
            for slot, count, ints, floats in rows
        ]

    def clear(self, slots: Sequence[int]) -> None:
        self._apply(self._update(slots))

    def _tensors(self) -> tuple[torch.Tensor, ...]:
        return (
            self.output_ids,
            self.output_token_logprobs_val,
            self.output_token_logprobs_idx,
            self.output_top_logprobs_val,
            self.output_top_logprobs_idx,
            self.cached_tokens,
        )

    def _checked(self, slots: Sequence[int]) -> list[int]:
        """Checked on the host, because a bad index on a GPU ends the whole process."""
        try:
            chosen = list(map(operator.index, slots.tolist() if isinstance(slots, torch.Tensor) else slots))
        except TypeError:
            chosen = [-1]
        if chosen and (min(chosen) < 0 or max(chosen) >= self.size):
            raise ValueError(f"slots must be integers from 0 to {self.size - 1}, not {slots}")
        return chosen

    def _update(self, slots: Sequence[int]) -> _Update:
        chosen = self._checked(slots)
        if len(set(chosen)) != len(chosen):
            raise ValueError(f"a slot is named twice in {chosen}")
        return _Update(chosen)

    def _apply(self, update: _Update, batch: BatchOutput | None = None) -> None:
        if not update.slots:
            return
        message = update.message()
        if self._on_gpu:
            message = message if message.nbytes <= _INLINE_COPY_BYTES else message.pin_memory()
            message = message.to(self._device, non_blocking=True)
        self._fill(self._slots, message, len(update.slots), batch or BatchOutput())
        self._has_logprob.update(zip(update.slots, update.has_logprob, strict=True))
        self._top_counts.update(zip(update.slots, update.top_counts, strict=True))

    def _per_slot(self, name: str, values: torch.Tensor, update: _Update) -> torch.Tensor:
        values = self._here(values, torch.int32)
        if values.shape != (len(update.slots),):
            raise ValueError(f"{name} has shape {tuple(values.shape)}, for {len(update.slots)} slots")
        return values

    def _here(self, values: torch.Tensor | Sequence[float], dtype: torch.dtype) -> torch.Tensor:
        tensor = values if isinstance(values, torch.Tensor) else torch.tensor(values, dtype=dtype)
        if tensor.dtype != dtype or tensor.device != self._device:
            # Towards the host a copy has to block, or it would be read before it lands.
            tensor = tensor.to(self._device, dtype, non_blocking=self._on_gpu)
        return tensor.contiguous()


def _filler(device: torch.device) -> Callable[[Slots, torch.Tensor, int, BatchOutput], None]:
    if device.type == "cuda" and not triton_error(device):
        from pdfsm.kernels.slot_kernel import fill_with_triton

        return fill_with_triton
    return slot_fill.fill_with_torch


def _row_of_each_slot(pairs: Iterable[tuple[int, int]], slots: list[int], num_rows: int) -> list[int]:
    """From (batch row, slot) pairs. A slot that is in no pair gets -1."""
    row_of = {slot: row for row, slot in pairs}
    if min(row_of.values()) < 0 or max(row_of.values()) >= num_rows:
        raise ValueError(f"the batch has {num_rows} rows of logprobs, not rows {list(row_of.values())}")
    rows = [row_of.pop(slot, -1) for slot in slots]
    if row_of:
        raise ValueError(f"slot {min(row_of)} gets logprobs but is not in output_buffer_indices")
    return rows


def _firsts(batch: Sequence[Any], rows: list[int]) -> list[Any]:
    firsts = [batch[row][0] if row >= 0 else () for row in rows]
    if isinstance(batch[max(rows)][0], list):
        return firsts
    return [
        first.tolist() if len(first) and not isinstance(first, list | tuple) else list(first)
        for first in firsts
    ]
