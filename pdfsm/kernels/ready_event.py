"""Tells when the host's stream has run what is queued on it, without making anyone wait."""

from __future__ import annotations

import collections
import sys
from ctypes import byref, c_int, c_void_p

import torch

from pdfsm.kernels.cuda_driver import EVENT_DISABLE_TIMING, InContext, call_with_gil, query
from pdfsm.kernels.raw_memory import indexed

_idle_events: dict[int, list[c_void_p]] = collections.defaultdict(list)


class ReadyEvent:
    """Any thread may ask it, also during a graph capture."""

    def __init__(self, index: int, event: c_void_p) -> None:
        self._index, self._event, self._idle, self._done = index, event, _idle_events[index], False

    def __del__(self) -> None:
        self._idle.append(self._event)

    def layers_done(self) -> int:
        """0, or `sys.maxsize` once all that was queued before it has run."""
        if not self._done:
            with InContext(self._index):
                if not query("cuEventQuery", self._event):
                    return 0
            self._done = True
        return sys.maxsize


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
