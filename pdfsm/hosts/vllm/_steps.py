"""In each worker: where vLLM's steps end on the GPU, so that no transfer waits for a later one."""

from __future__ import annotations

import collections
from typing import Any

import torch


class StepEnds:
    def __init__(self, device: torch.device) -> None:
        self._device, self._running = device, collections.deque[tuple[int, Any]]()
        self._unrecorded: int | None = None
        self.past = self._record()
        """An event that has fired. On a CPU, this and all others are None."""
        if self.past is not None:
            self.past.synchronize()

    def begin(self, step: int, has_pass: bool) -> None:
        """Only now is all of the step before queued, its draft's pass too."""
        if self._unrecorded is not None and (event := self._record()) is not None:
            self._running.append((self._unrecorded, event))
        while self._running and self._running[0][1].query():
            self._running.popleft()
        self._unrecorded = step if has_pass else None

    def of(self, step: int) -> torch.cuda.Event | None:
        """For a step before this one."""
        return next((event for number, event in reversed(self._running) if number <= step), self.past)

    def _record(self) -> torch.cuda.Event | None:
        is_on_gpu = self._device.type == "cuda"
        return torch.cuda.current_stream(self._device).record_event() if is_on_gpu else None
