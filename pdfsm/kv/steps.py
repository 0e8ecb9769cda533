"""How far the forward pass has come, readable from any thread without a synchronisation."""

from __future__ import annotations

import threading
from typing import ClassVar

import torch

from pdfsm.kernels.raw_memory import tensor_at

_CACHE, _AUX = 0, 1

# Never freed: a queued kernel or a graph may outlive its counter, and would write into reused memory.
_pinned_counts: list[torch.Tensor] = []


class StepCounter:
    """A cache count and an aux count, each reserved by the host and then reached in stream order.

    On CUDA the reached counts live in pinned host memory that the card increments in place. Recording is one
    launch that a graph can capture, and a query is a plain load. Record each count from one stream at a time.
    """

    COUNT_NUM_MAX: ClassVar[int] = 2**62

    def __init__(self, device: torch.device | str, gpu_id: int = 0) -> None:
        device = torch.device(device)
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"a StepCounter runs on cpu or cuda, not on {device}")
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", gpu_id)
        self.device = device
        self._reserved = (0, 0)
        self._lock = threading.Lock()
        self._on_card: tuple[torch.Tensor, ...] = ()
        with torch.inference_mode(False):
            counts = self._map_counts() if device.type == "cuda" else _zeros(pinned=False)
        self._reached = counts.numpy().data

    def _map_counts(self) -> torch.Tensor:
        with torch.cuda.device(self.device):
            counts = _zeros(pinned=True)
        _pinned_counts.append(counts)
        self._on_card = tensor_at(counts.data_ptr(), counts.nbytes, self.device).view(torch.int64).unbind()
        return counts

    @classmethod
    def is_step_ready(cls, current_step: int, target_step: int) -> bool:
        """Whether `current_step` is strictly past `target_step`, with wrap-around."""
        return 0 < (current_step - target_step) % cls.COUNT_NUM_MAX < cls.COUNT_NUM_MAX // 2

    def current_step(self) -> tuple[int, int]:
        """The reserved cache and aux counts."""
        return self._reserved

    def advance_step(self, delta_cache_step: int, delta_aux_step: int) -> None:
        """Reserve more steps."""
        with self._lock:
            cache, aux = self._reserved
            limit = self.COUNT_NUM_MAX
            self._reserved = ((cache + delta_cache_step) % limit, (aux + delta_aux_step) % limit)

    def record_cache(self) -> None:
        """Add one to the cache count once the work queued on the current stream is done."""
        self._record(_CACHE)

    def record_aux(self) -> None:
        """Add one to the aux count once the work queued on the current stream is done."""
        self._record(_AUX)

    def query_ready_cache_step(self) -> int:
        return self._reached[_CACHE] % self.COUNT_NUM_MAX

    def query_ready_aux_step(self) -> int:
        return self._reached[_AUX] % self.COUNT_NUM_MAX

    def _record(self, which: int) -> None:
        if self._on_card:
            # The word wraps at 2^64, a multiple of the modulus, so the queries can do the reducing.
            self._on_card[which].add_(1)
            return
        with self._lock:
            self._reached[which] = (self._reached[which] + 1) % self.COUNT_NUM_MAX


def _zeros(*, pinned: bool) -> torch.Tensor:
    return torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=pinned)
