"""Carries out plans where the cache lives, without making the caller wait."""

from __future__ import annotations

import queue
import zlib
from collections.abc import Callable

import numpy as np
import torch

from pdfsm.kernels import host_copy
from pdfsm.kernels.device_copy import DeviceCopier, PendingCopy
from pdfsm.layout.plan import Plan, shifted
from pdfsm.transports.base import Handle, Status

# Up to here, handing a copy to a thread and back would take about as long as making it.
_MAX_INLINE_BYTES = 2 << 20
_DEVICE_POLL_INTERVAL_S = 0.00002


class _HostCopy(Handle):
    def __init__(self, plan: Plan) -> None:
        self._calls = host_copy.prepare(plan)
        self._status: Status = "pending"

    def run(self) -> None:
        try:
            for call in self._calls:
                call()
            self._status = "done"
        except Exception as error:
            self.error, self._status = repr(error), "failed"

    def poll(self) -> Status:
        return self._status


class HostCopier:
    """Long copies run on threads that call `run`. Between two copies, such a thread needs the GIL once."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._queue: queue.SimpleQueue[_HostCopy | None] = queue.SimpleQueue()
        self.unfinished: set[_HostCopy] = set()

    def start(self, plan: Plan) -> Handle:
        copy = _HostCopy(plan)
        if _size_bytes(plan) <= _MAX_INLINE_BYTES:
            copy.run()
        else:
            self.unfinished.add(copy)
            self._queue.put(copy)
        return copy

    def prepare(self, plan: Plan) -> Plan:
        return plan

    def checksum(self, plan: Plan) -> int:
        scratch = np.empty(_size_bytes(plan), np.uint8)
        host_copy.copy(shifted(plan, scratch.ctypes.data))
        return zlib.crc32(scratch.data)

    def run(self) -> None:
        while (copy := self._queue.get()) is not None:
            copy.run()
            self.unfinished.discard(copy)
            self._wake()
        self.stop()

    def stop(self) -> None:
        self._queue.put(None)


class DeviceCopy(Handle):
    poll_interval_s = _DEVICE_POLL_INTERVAL_S

    def __init__(self, pending: PendingCopy) -> None:
        self._pending = pending

    def poll(self) -> Status:
        try:
            return "done" if self._pending.done() else "pending"
        except RuntimeError as error:  # The context is lost, and runs nothing more.
            self.error = str(error)
            return "failed"


class GpuCopier:
    def __init__(self, device: torch.device) -> None:
        self.kernel = DeviceCopier(device)

    def start(self, plan: Plan) -> Handle:
        return DeviceCopy(self.kernel.start(plan))

    def prepare(self, plan: Plan) -> Plan:
        return self.kernel.prepare(plan)

    def checksum(self, plan: Plan) -> int:
        with torch.cuda.device(self.kernel.device):
            scratch = torch.empty(_size_bytes(plan), dtype=torch.uint8, device="cpu", pin_memory=True)
        self.kernel.copy(shifted(plan, scratch.data_ptr()))
        return zlib.crc32(scratch.numpy().data)


def _size_bytes(plan: Plan) -> int:
    return sum([rect.size_bytes for rect in plan])
