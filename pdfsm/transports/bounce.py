"""Copies between a GPU cache and a ring in host memory, by way of a buffer on the GPU.

A kernel that reads or writes host memory takes all of the GPU's cores for as long as the bus needs. Here the
kernel only packs or unpacks within the GPU, and a copy engine crosses the bus beside the model.
"""

from __future__ import annotations

import contextlib
import time

from pdfsm.kernels.copy_stream import Move, PendingCopy
from pdfsm.kernels.cuda_driver import CudaError
from pdfsm.layout.plan import Plan, shifted
from pdfsm.transports.base import Copier, Handle, Status
from pdfsm.transports.copier import DeviceCopy, GpuCopier
from pdfsm.transports.memory import Block

# PCIe 5 at its best.
_MOST_BYTES_PER_S = 56e9
_LOOKS = 6
# Up to here, a turn waits for the kernel alone.
_MOST_DIRECT_BYTES = 4 << 20


def with_bounce_buffer(copier: Copier, ring: Block, size_bytes: int) -> Copier:
    """The same copier on a CPU, without Triton, or if the GPU is full."""
    if isinstance(copier, GpuCopier) and copier.kernel.uses_triton:
        with contextlib.suppress(CudaError):
            return _BouncingCopier(copier, ring, Block.private(size_bytes, copier.kernel.device, True))
    return copier


class _BouncingCopier:
    """One buffer serves all copies, since they run in order."""

    def __init__(self, inner: GpuCopier, ring: Block, buffer: Block) -> None:
        self.prepare, self.checksum = inner.prepare, inner.checksum
        self._inner, self._ring, self._buffer, self._busy_until_s = inner, ring, buffer, 0.0

    def start(self, plan: Plan) -> Handle:
        """Each rectangle is one stretch of a slot. Gaps between them are copied too, and mean nothing."""
        is_gather = 0 <= int(plan[0].dst.bases[0]) - self._ring.copy_address < self._ring.size_bytes
        gather = plan if is_gather else [each.reversed() for each in plan]
        starts = [int(each.dst.bases[0]) for each in gather]
        slot, buffer = min(starts), self._buffer.address
        size_bytes = max([start + each.size_bytes for start, each in zip(starts, gather, strict=True)]) - slot
        if not _MOST_DIRECT_BYTES < size_bytes <= self._buffer.size_bytes:
            return self._inner.start(plan)
        gather = shifted(gather, buffer - slot)
        if is_gather:
            pending = self._inner.kernel.start_with(gather, Move(buffer, slot, size_bytes, False))
        else:
            scatter = [each.reversed() for each in gather]
            pending = self._inner.kernel.start_with(scatter, Move(slot, buffer, size_bytes, True))
        least_s = size_bytes / _MOST_BYTES_PER_S
        self._busy_until_s = max(self._busy_until_s, time.monotonic()) + least_s
        return _LongCopy(pending, self._busy_until_s, least_s / _LOOKS)


class _LongCopy(DeviceCopy):
    """Each look takes the GIL from the host, so there is none before it can have ended, and few after."""

    def __init__(self, pending: PendingCopy, earliest_end_s: float, interval_s: float) -> None:
        super().__init__(pending)
        self._earliest_end_s, self._interval_s = earliest_end_s, interval_s

    def poll(self) -> Status:
        self.poll_interval_s = max(self._earliest_end_s - time.monotonic(), self._interval_s)
        return super().poll()
