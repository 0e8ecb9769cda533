"""The tensors that a receiver hands to its host."""

from __future__ import annotations

import weakref
from collections import deque

import numpy as np
import numpy.typing as npt
import torch

_ALIGNMENT_BYTES = 64
_MIN_KEPT_BYTES = 1 << 20


class Allocator:
    """On the host it reuses memory that all its tensors have let go of, as torch does on a GPU.

    The first touch of new memory would cost as much as the copy into it.
    """

    def __init__(self, device: torch.device, max_kept_bytes: int) -> None:
        self._device, self._max_kept_bytes = device, max_kept_bytes
        self._kept: deque[npt.NDArray[np.uint8]] = deque()

    def empty(self, rows: int, width: int, dtype: torch.dtype) -> torch.Tensor:
        with torch.inference_mode(False):
            size_bytes = rows * width * dtype.itemsize
            if self._device.type == "cuda" or size_bytes < _MIN_KEPT_BYTES:
                return torch.empty(rows, width, dtype=dtype, device=self._device)
            memory = self._take(size_bytes + _ALIGNMENT_BYTES)
            start = -memory.ctypes.data % _ALIGNMENT_BYTES
            lent = memory[start : start + size_bytes]
            weakref.finalize(lent, self._keep, memory).atexit = False
            return torch.from_numpy(lent).view(dtype).view(rows, width)

    def _take(self, size_bytes: int) -> npt.NDArray[np.uint8]:
        for _ in range(len(self._kept)):
            try:
                memory = self._kept.popleft()
            except IndexError:  # A tensor may be dropped on any thread.
                break
            if size_bytes <= len(memory) <= 2 * size_bytes:
                return memory
            self._kept.append(memory)
        return np.empty(size_bytes, np.uint8)  # Unlike torch, numpy asks for huge pages.

    def _keep(self, memory: npt.NDArray[np.uint8]) -> None:
        self._kept.append(memory)
        while sum(map(len, self._kept.copy())) > self._max_kept_bytes:
            try:
                self._kept.popleft()
            except IndexError:
                return
