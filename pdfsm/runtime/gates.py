"""Tell when the host's device has finished with some memory, without making anyone wait."""

from __future__ import annotations

import functools
import sys

import torch


class StreamGate:
    """Opens once all that is now queued on the stream has run."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._event = torch.cuda.Event()  # type: ignore[no-untyped-call]
        self._event.record(stream)

    def stages_passed(self) -> int:
        return sys.maxsize if self._event.query() else 0  # type: ignore[no-untyped-call]


def stream_gate(device: torch.device) -> StreamGate | None:
    """`None` if there is nothing to wait for."""
    if device.type != "cuda":
        return None
    stream = _current_stream(device, torch._C._cuda_getCurrentRawStream(device.index))
    return None if stream.query() else StreamGate(stream)


@functools.lru_cache(maxsize=256)
def _current_stream(device: torch.device, _handle: int) -> torch.cuda.Stream:
    """Building this object takes longer than asking it."""
    return torch.cuda.current_stream(device)
