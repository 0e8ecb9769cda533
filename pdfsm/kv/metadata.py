"""The first token's data, held per slot, and the allocator of those slots."""

from __future__ import annotations

import collections
import itertools
import struct
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from pdfsm._events import FirstToken, integer

_Indices: TypeAlias = npt.NDArray[np.int64]
_Words: TypeAlias = npt.NDArray[np.int32]

_ROW_WORDS = 16  # RDMA wants 64 bytes.
_MAX_SIZE = 2**24
_TOKEN, _LOGPROB, _LOGPROB_TOKEN, _CACHED = range(4)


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
    """The new contents of some slots, zero at first, in one buffer so that one copy takes it to a card."""

    def __init__(self, slots: _Indices, width: int, *, pinned: bool) -> None:
        count = len(slots)
        self.slots = slots
        self.words = torch.empty(count * (6 + 2 * width), dtype=torch.int32, device="cpu", pin_memory=pinned)
        words = self.words.numpy()
        words.fill(0)
        words[: 2 * count].view(np.int64)[:] = slots
        self.singles: _Words = words[2 * count : 6 * count].reshape(4, count)
        self.tops: _Words = words[6 * count :].reshape(2, count, width)
        self.has_logprob = np.zeros(count, np.bool_)
        self.top_counts = np.zeros(count, np.int64)

    def set_logprob(self, row: int, logprob: float, token: int) -> None:
        self.singles[_LOGPROB].view(np.float32)[row] = logprob
        self.singles[_LOGPROB_TOKEN, row] = token
        self.has_logprob[row] = True

    def set_tops(self, rows: _Indices, logprobs: list[Any], tokens: list[Any]) -> None:
        """Row `rows[i]` gets the lists `logprobs[i]` and `tokens[i]`, cut to the buffers' width."""
        counts, width = list(map(len, logprobs)), self.tops.shape[2]
        if counts != list(map(len, tokens)):
            raise ValueError(f"top logprobs of lengths {counts} have token ids of other lengths")
        longest = max(counts)
        if longest > width:
            message = f"only the first {width} top logprobs are kept: raise max_top_logprobs_num"
            warnings.warn(message, stacklevel=3)
            self.set_tops(rows, [row[:width] for row in logprobs], [row[:width] for row in tokens])
            return
        self.top_counts[rows] = counts
        block = np.zeros((2, len(rows), longest), np.int32)
        filled = np.arange(longest) < self.top_counts[rows, None]
        block[0][filled] = _packed("f", logprobs, sum(counts))
        block[1][filled] = _packed("i", tokens, sum(counts))
        self.tops[:, rows, :longest] = block


def _packed(code: str, rows: list[Any], count: int) -> _Words:
    """The rows, joined, as 32-bit words. `struct` reads Python numbers several times faster than numpy."""
    try:
        return np.frombuffer(struct.pack(f"{count}{code}", *itertools.chain.from_iterable(rows)), np.int32)
    except struct.error as error:
        raise ValueError(f"top logprobs must be floats with 32-bit token ids: {error}") from None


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
            # Tensors of one shape are planes of one allocation, so that one operation fills them all.
            singles = torch.zeros((3, size, _ROW_WORDS), dtype=torch.int32, device=device)
            self._tops = singles.new_zeros((2, size, max_top_logprobs_num))
            self.output_ids = singles[_TOKEN]
            self.output_token_logprobs_val = singles[_LOGPROB].view(torch.float32)
            self.output_token_logprobs_idx = singles[_LOGPROB_TOKEN]
            self.output_top_logprobs_val = self._tops[0].view(torch.float32)
            self.output_top_logprobs_idx = self._tops[1]
            self.cached_tokens = singles.new_zeros((size, 1))
            self._singles, self._cached = singles[:, :, 0], self.cached_tokens[:, 0]
            self._tokens = self.output_ids[:, 0]
        # Zero is a valid logprob and a valid token, so what is present has to be noted apart.
        self._has_logprob = np.zeros(size, np.bool_)
        self._top_counts = np.zeros(size, np.int64)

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
        update.singles[_TOKEN, 0] = req.output_ids[0]
        if req.return_logprob:
            if req.output_token_logprobs_val:
                update.set_logprob(0, req.output_token_logprobs_val[0], 0)
            if req.output_token_logprobs_idx:
                update.singles[_LOGPROB_TOKEN, 0] = req.output_token_logprobs_idx[0]
            logprobs = req.output_top_logprobs_val[0] if req.output_top_logprobs_val else None
            tokens = req.output_top_logprobs_idx[0] if req.output_top_logprobs_idx else None
            if logprobs or tokens:
                logprobs, tokens = logprobs or [0.0] * len(tokens or ()), tokens or [0] * len(logprobs or ())
                update.set_tops(np.zeros(1, np.int64), [logprobs], [tokens])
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
        if output_top_logprobs_indices:
            values, ids = logits_output.next_token_top_logprobs_val, logits_output.next_token_top_logprobs_idx
            rows, places = _locate(output_top_logprobs_indices, update, len(values))
            update.set_tops(places, _firsts(values, rows), _firsts(ids, rows))
        if output_token_logprobs_indices:
            logprobs = self._here(torch.as_tensor(logits_output.next_token_logprobs), torch.float32)
            rows, places = _locate(output_token_logprobs_indices, update, len(logprobs))
            update.has_logprob[places] = True
            picks = self._upload(np.stack((rows, places, update.slots[places]))).unbind()
        slots = self._apply(update)
        self._tokens.index_copy_(0, slots, tokens)
        if cached is not None:
            self._cached.index_copy_(0, slots, cached)
        if output_token_logprobs_indices:
            pair = logprobs.reshape(-1).view(torch.int32)[picks[0]], tokens[picks[1]]
            self._singles[_LOGPROB:].index_copy_(1, picks[2], torch.stack(pair))

    def write(self, slots: Sequence[int], tokens: Sequence[FirstToken]) -> None:
        """Store each token in its slot, less its speculative candidates."""
        update = self._update(slots)
        if len(tokens) != len(slots):
            raise ValueError(f"{len(tokens)} tokens do not fit {len(slots)} slots")
        longest = max((len(token.top_logprobs) for token in tokens), default=0)
        if longest > self.max_top_logprobs_num:
            raise ValueError(f"{longest} top logprobs exceed the limit of {self.max_top_logprobs_num}")
        update.singles[_TOKEN] = [token.id for token in tokens]
        update.singles[_CACHED] = [token.cached_tokens for token in tokens]
        for row, token in enumerate(tokens):
            if token.logprob is not None:
                update.set_logprob(row, token.logprob, token.id)
        if longest:
            logprobs = [[logprob for _, logprob in token.top_logprobs] for token in tokens]
            ids = [[token_id for token_id, _ in token.top_logprobs] for token in tokens]
            update.set_tops(np.arange(len(tokens)), logprobs, ids)
        self._apply(update)

    def read(self, slots: Sequence[int]) -> list[FirstToken]:
        """What the slots hold. On CUDA this is one copy, which waits for the current stream."""
        chosen = self._checked(slots)
        counts = self._top_counts[chosen].tolist()
        width, index = max(counts, default=0), self._upload(chosen)
        tops = self._tops[:, :, :width].index_select(1, index)
        singles = self._singles.index_select(1, index).T
        words = torch.cat((singles, self.cached_tokens.index_select(0, index), *tops), 1).cpu().numpy()
        rows = zip(
            words.tolist(), words.view(np.float32).tolist(), self._has_logprob[chosen], counts, strict=True
        )
        return [
            FirstToken(
                ints[_TOKEN],
                logprob=floats[_LOGPROB] if has_logprob else None,
                top_logprobs=zip(ints[4 + width : 4 + width + count], floats[4 : 4 + count], strict=True),
                cached_tokens=ints[_CACHED],
            )
            for ints, floats, has_logprob, count in rows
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

    def _checked(self, slots: Sequence[int]) -> _Indices:
        """Checked on the host, because a bad index on a card ends the whole process."""
        chosen = np.asarray(slots.tolist() if isinstance(slots, torch.Tensor) else slots)
        if chosen.ndim != 1 or (
            len(chosen) and (chosen.dtype.kind not in "iu" or chosen.min() < 0 or chosen.max() >= self.size)
        ):
            raise ValueError(f"slots must be integers from 0 to {self.size - 1}, not {chosen.tolist()}")
        return chosen.astype(np.int64, copy=False)

    def _update(self, slots: Sequence[int]) -> _Update:
        chosen = self._checked(slots)
        if len(set(chosen.tolist())) != len(chosen):
            raise ValueError(f"a slot is named twice in {chosen.tolist()}")
        return _Update(chosen, self.max_top_logprobs_num, pinned=self._tops.is_cuda)

    def _apply(self, update: _Update) -> torch.Tensor:
        """Replace the slots, and return their numbers on the device."""
        count, width = update.tops.shape[1:]
        words = update.words.to(self._tops.device, non_blocking=True)
        slots, singles, cached, tops = words.split_with_sizes(
            (2 * count, 3 * count, count, 2 * count * width)
        )
        slots = slots.view(torch.int64) if count else slots.long()
        self._singles.index_copy_(1, slots, singles.view(3, count))
        self._cached.index_copy_(0, slots, cached)
        self._tops.index_copy_(1, slots, tops.view(2, count, width))
        self._has_logprob[update.slots] = update.has_logprob
        self._top_counts[update.slots] = update.top_counts
        return slots

    def _per_slot(self, name: str, values: torch.Tensor, update: _Update) -> torch.Tensor:
        values = torch.as_tensor(values)
        if values.shape != update.slots.shape:
            raise ValueError(f"{name} has shape {tuple(values.shape)}, for {len(update.slots)} slots")
        return self._here(values, torch.int32)

    def _here(self, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        # Towards the host a copy has to block, or it would be read before it lands.
        return values.to(self._tops.device, dtype, non_blocking=self._tops.is_cuda)

    def _upload(self, indices: _Indices) -> torch.Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(indices))
        return self._here(tensor.pin_memory(), torch.int64) if self._tops.is_cuda else tensor


def _locate(pairs: Sequence[tuple[int, int]], update: _Update, num_rows: int) -> tuple[_Indices, _Indices]:
    """For (batch row, slot) pairs: the rows, and where in `update` each slot is."""
    place_of = dict(zip(update.slots.tolist(), itertools.count()))
    rows, slots = zip(*pairs, strict=True)
    if min(rows) < 0 or max(rows) >= num_rows:
        raise ValueError(f"the batch has {num_rows} rows of logprobs, and rows {list(rows)} were asked for")
    try:
        return np.array(rows, np.int64), np.array([place_of[slot] for slot in slots], np.int64)
    except KeyError as error:
        raise ValueError(f"slot {error} gets logprobs but is not in output_buffer_indices") from None


def _firsts(batch: Sequence[Any], rows: _Indices) -> list[Any]:
    firsts = [batch[row][0] for row in rows.tolist()]
    return [first.tolist() for first in firsts] if isinstance(firsts[0], torch.Tensor) else firsts
