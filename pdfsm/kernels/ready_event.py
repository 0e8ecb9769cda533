"""Tells when the host's stream has run what is queued on it, without making anyone wait."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable
from ctypes import byref, c_int, c_void_p

import torch

from pdfsm.kernels.cuda_driver import EVENT_DISABLE_TIMING, InContext, call_with_gil, query
from pdfsm.kernels.raw_memory import indexed

POLL_INTERVAL_S = 0.00025
_idle_events: dict[int, list[c_void_p]] = collections.defaultdict(list)


class ReadyEvent:
    """Any thread may ask it, also during a graph capture."""

    is_layerwise = False

    def __init__(self, index: int, event: c_void_p, owner: torch.cuda.Event | None = None) -> None:
        self._index, self._event, self._idle, self._done = index, event, _idle_events[index], False
        self._owner = owner

    def __del__(self) -> None:
        if self._owner is None:
            self._idle.append(self._event)

    def layers_done(self) -> int:
        """0, or `sys.maxsize` once all that was queued before it has run."""
        if not self._done:
            with InContext(self._index):
                if not query("cuEventQuery", self._event):
                    return 0
            self._done = True
        return sys.maxsize

    def poll_interval_s(self, layers: int, wake: Callable[[], None]) -> float:
        return POLL_INTERVAL_S


def of(ready: object, device: torch.device) -> ReadyEvent | None:
    """The host's own event, or without one what `record` gives."""
    if ready is None:
        return record(device)
    if not isinstance(ready, torch.cuda.Event):
        raise ValueError(
            f"ready must be a torch.cuda.Event, or in send what begin_forward returned, not {ready!r}"
        )
    if not ready.cuda_event:  # CUDA would call it complete.
        raise ValueError("ready has not been recorded: call its record() after the work on the pages")
    event = ReadyEvent(ready.device.index, c_void_p(ready.cuda_event), ready)
    return None if event.layers_done() else event


def record(device: torch.device) -> ReadyEvent | None:
    """An event after all that is queued on the current stream. `None` if there is nothing to wait for."""
    if device.type != "cuda":
        return None
    index = indexed(device).index
    stream, capturing = c_void_p(torch._C._cuda_getCurrentRawStream(index)), c_int()
    with InContext(index):
        # Captured work does not run, and `torch.cuda.graph` waits for all earlier work before it begins.
        call_with_gil("cuStreamIsCapturing", stream, byref(capturing))
        if capturing.value or query("cuStreamQuery", stream):
            return None
        try:
            event = _idle_events[index].pop()
        except IndexError:
            event = c_void_p()
            call_with_gil("cuEventCreate", byref(event), EVENT_DISABLE_TIMING)
        call_with_gil("cuEventRecord", event, stream)
    return ReadyEvent(index, event)
