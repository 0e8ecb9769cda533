"""Tell when the host's device has finished with some memory, without making anyone wait."""

from __future__ import annotations

import sys

import torch


class StreamGate:
    """Opens once all that is now queued on the current stream has run."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event()  # type: ignore[no-untyped-call]
        self._event.record(torch.cuda.current_stream(device))

    def stages_passed(self) -> int:
        return sys.maxsize if self._event.query() else 0


def stream_gate(device: torch.device) -> StreamGate | None:
    if device.type != "cuda":
        return None
    gate = StreamGate(device)
    return None if gate.stages_passed() else gate
