"""A paged cache in which every word says where it came from."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np
import torch

from pdfsm.bench.work import BenchError, Job, Setup
from pdfsm.layout.buffers import held_heads

_WORD_STEP, _PAGE_STEP = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)
# What fits a core's cache, and enough that a GPU is seldom waited for.
_CHECKED_AT_ONCE_BYTES = {"cpu": 1 << 20, "cuda": 256 << 20}


class Pool:
    """`words` is [buffer, page, token, head, word]. A source is filled, and a destination starts at zero."""

    def __init__(self, setup: Setup, is_source: bool, rank: int = 0, ranks: int = 1) -> None:
        self.shape = shape = setup.shape
        self.device = torch.device(setup.device)
        expandable = setup.expandable and self.device.type == "cuda"
        if expandable:
            _use_expandable_segments()
            os.environ["TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC"] = str(int(setup.is_exportable))
        sizes = (shape.buffers, 1, shape.page_tokens, shape.heads, shape.head_dim // 2)
        places = np.arange(np.prod(sizes), dtype=np.uint32).reshape(sizes) * _WORD_STEP
        heads = held_heads(shape.heads, rank, ranks)
        self._page_zero = self._tensor(places[:, :, :, heads.start : heads.stop].copy())
        self._marks = self._tensor(np.arange(setup.pool_pages, dtype=np.uint32) * _PAGE_STEP).view(
            -1, 1, 1, 1
        )
        self.words = self._marks.new_empty((shape.buffers, setup.pool_pages, *self._page_zero.shape[2:]))
        if expandable and not _segments_are_expandable():
            raise BenchError("torch did not put the cache in expandable segments")
        self.run_bytes = self.words[0, 0].nbytes
        """One page of one buffer."""
        if is_source:
            torch.add(self._page_zero, self._marks, out=self.words)
        else:
            self.words.zero_()
        self.synchronize()

    def check(self, job: Job) -> None:
        """Every token of the request holds what its source page does."""
        whole, rest = divmod(job.tokens, self.shape.page_tokens)
        step = max(1, _CHECKED_AT_ONCE_BYTES[self.device.type] // (self.run_bytes * self.shape.buffers))
        pieces = [
            (first, min(first + step, whole), self.shape.page_tokens) for first in range(0, whole, step)
        ]
        for first, last, tokens in pieces + ([(whole, whole + 1, rest)] if rest else []):
            marks = self._marks[self._indices(job.source[first:last])]
            pages = self._indices(job.destination[first:last])
            errors = self.words[:, pages].sub_(self._page_zero).sub_(marks)[:, :, :tokens]
            if not _is_zero(errors):
                number = [_is_zero(buffer) for buffer in errors].index(False)
                raise BenchError(f"wrong bytes arrived in buffer {number} of request {job.room}")

    def check_and_clear(self, jobs: Sequence[Job]) -> None:
        """Also that nothing else was written. Clearing keeps old bytes from passing for new ones."""
        for job in jobs:
            self.check(job)
        self.words.index_fill_(1, self._indices([page for job in jobs for page in job.destination]), 0)
        if not _is_zero(self.words):
            raise BenchError("wrong bytes arrived in a page that no request named")

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _tensor(self, values: np.typing.NDArray[np.uint32]) -> torch.Tensor:
        return torch.from_numpy(values.view(np.int32)).to(self.device)

    def _indices(self, pages: Sequence[int]) -> torch.Tensor:
        return torch.tensor(pages, dtype=torch.int64, device=self.device)


def _use_expandable_segments() -> None:
    """torch reads this once, before its first allocation on a GPU."""
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def _segments_are_expandable() -> bool:
    segments = torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
    return all(each["is_expandable"] for each in segments)


def _is_zero(words: torch.Tensor) -> bool:
    return not (words.max() or words.min())  # Several times faster than `any`.
