"""Decides which of a forward pass's layers leave together."""

from __future__ import annotations

import math

from pdfsm import ForwardStep, KVSender
from pdfsm.kernels import ready_event
from pdfsm.transports.tcp.paths import GPU_SLOT_BYTES

# Fewer are sent after the pass in about the time that sending them earlier would add to it.
_LEAST_BYTES = 48 << 20


def is_worth_hiding(sender: KVSender, num_tokens: int) -> bool:
    """Whether these tokens should leave early even if that slows the pass."""
    return num_tokens * sender._token_bytes >= _LEAST_BYTES and any(
        each.path != "cuda_ipc" for each in sender.transports().values()
    )


class ForwardPass:
    """Launching a pass on a GPU needs the GIL, and so does each transfer.

    While the GPU is behind, the host has time to spare, and every `layer_interval` layers leave. While the
    GPU waits for the host, they leave in as few transfers as still keep the last one short.
    """

    def __init__(self, sender: KVSender, layers: int, num_tokens: int) -> None:
        """`num_tokens` are those that it sends."""
        self.step: ForwardStep = sender.begin_forward(layers)
        self._counter, self._interval = sender.step_counter, sender.config.layer_interval
        self._layers, self._cache_layers, self._reached, self._recorded = layers, sender._layers, 0, 0
        self._is_on_gpu = self._counter.device.type == "cuda"
        self._least = self._most = math.inf
        """How many layers may leave together while the GPU waits."""
        if self._is_on_gpu and is_worth_hiding(sender, num_tokens):
            layer_bytes = num_tokens * sender._token_bytes / sender._layers
            self._least, self._most = _LEAST_BYTES / layer_bytes, GPU_SLOT_BYTES / layer_bytes
        self._earlier = ready_event.record(self._counter.device)

    def reach(self, layers: int) -> None:
        """So many are queued on the current stream."""
        layers = min(layers, self._layers - 1)
        layers -= layers % self._interval
        if layers > self._reached:
            self._reached = layers
            if not self._is_on_gpu or self._is_gpu_behind() or self._is_due():
                self._record(layers)

    def end(self) -> None:
        self._record(self._layers)

    def _is_gpu_behind(self) -> bool:
        """By a whole interval."""
        earlier, self._earlier = self._earlier, ready_event.record(self._counter.device)
        return earlier is not None and not earlier.layers_done()

    def _is_due(self) -> bool:
        held, left = self._reached - self._recorded, self._cache_layers - self._reached
        return held >= self._least and (held >= left or held + self._interval > self._most)

    def _record(self, layers: int) -> None:
        if layers > self._recorded:
            self._counter._record_cache(layers - self._recorded)
            self._reached = self._recorded = layers
