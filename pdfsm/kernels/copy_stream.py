"""A stream of copies that are launched and queried without waiting.

After each launch the stream writes that launch's number to a pinned word, so a query is a plain load. A copy
table reaches the GPU through a ring of pinned slots, in several parts if it is large. What finds no free slot
waits on the host, which also keeps the driver's queue from filling up and blocking.
"""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from ctypes import addressof, byref, c_int32, c_size_t, c_uint64, c_void_p
from typing import NamedTuple

import torch

from pdfsm.kernels import copy_table
from pdfsm.kernels.cuda_driver import (
    EVENT_BLOCKING_SYNC,
    EVENT_DISABLE_TIMING,
    CudaError,
    DeviceMemory,
    InContext,
    call,
    call_with_gil,
    new_stream,
    on_gpu,
    query,
)
from pdfsm.kernels.host_copy import host_bytes
from pdfsm.layout.plan import contiguous

SLOTS = 64
SLOT_BYTES = 2**17
_FIRST_TABLE_BYTES = 2**20
_WORD_AND_SPARE_BYTES = 128
_ALLOC_PORTABLE_AND_MAPPED = 0x1 | 0x2
_ERROR_QUERY_INTERVAL_S = 0.01
_NOT_LAUNCHED = sys.maxsize


class Move(NamedTuple):
    """Contiguous bytes for a copy engine, which leaves the GPU's cores to the model."""

    src: int
    dst: int
    size_bytes: int
    is_before_kernel: bool


class PendingCopy:
    """A copy that has been started. Any thread may ask it."""

    __slots__ = ("_stream", "error", "move", "number")

    def __init__(self, stream: CopyStream | None, move: Move | None = None) -> None:
        self._stream, self.move = stream, move
        self.number = _NOT_LAUNCHED
        self.error = ""

    def done(self) -> bool:
        """Never waits. Raises `CudaError` if the copy failed, and by then it touches no more memory."""
        if (stream := self._stream) is None:
            return True
        if stream.finished.value < self.number:
            stream.progress()
            return False
        if self.error:
            raise CudaError(self.error)
        return True

    def wait(self) -> None:
        """Sleeps until it is done."""
        while not self.done():
            assert self._stream is not None
            self._stream.sleep()


class CopyStream:
    """Keep it for the life of the process: the GPU may use its memory at any time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, new_stream(device)
        self._handle, pinned = c_void_p(self._stream.cuda_stream), c_void_p()
        with on_gpu(device):
            size_bytes = c_size_t(SLOTS * SLOT_BYTES + _WORD_AND_SPARE_BYTES)
            call("cuMemHostAlloc", byref(pinned), size_bytes, _ALLOC_PORTABLE_AND_MAPPED)
        assert pinned.value is not None
        starts = [pinned.value + slot * SLOT_BYTES for slot in range(SLOTS + 1)]
        self._slots = [(c_void_p(at), host_bytes(at, SLOT_BYTES).data) for at in starts[:-1]]
        self.finished, self._finished_at = c_uint64.from_address(starts[-1]), c_uint64(starts[-1])
        self.finished.value = self._launched = 0
        self.spare_address = starts[-1] + 64
        """Of 64 bytes that a warm-up may copy within."""
        # One table on the GPU serves all copies, because an upload runs after the kernel before it.
        self._tables = [DeviceMemory(_FIRST_TABLE_BYTES, device)]
        # Each waits for a slot, with the offset in bytes of the part that is to go through it.
        self._backlog: collections.deque[tuple[PendingCopy, copy_table.CopyTable, int]] = collections.deque()
        self._lock, self._next_query_s = threading.Lock(), 0.0
        self._table_argument, self._rects_argument, self._null = c_uint64(), c_int32(), c_uint64()
        # Triton adds pointers to scratch memory, which this kernel does not use.
        arguments = (self._table_argument, self._rects_argument, *[self._null] * 4)
        self._arguments = (c_void_p * len(arguments))(*map(addressof, arguments))

    def load_kernel(self) -> None:
        """Compiles if need be, and waits for this stream."""
        from pdfsm.kernels.copy_kernel import launch

        table = copy_table.encode([contiguous(self.spare_address, self.spare_address + 32, 16)])
        with self._as_current():
            entries = torch.from_numpy(table.entries).to(self._device)
            launch((table.num_tiles, 1), (entries,), table.num_rects)
            self._stream.synchronize()
        function, self._threads, self._shared_bytes = launch.loaded(entries)
        self._function = c_void_p(function)

    def start_kernel(self, table: copy_table.CopyTable, move: Move | None = None) -> PendingCopy:
        if not table.num_tiles:
            return PendingCopy(None)
        pending, size_bytes = PendingCopy(self, move), table.entries.nbytes
        with self._lock:
            if size_bytes > self._tables[-1].size_bytes:
                self._tables.append(DeviceMemory(2 * size_bytes, self._device))
            for offset in range(0, size_bytes, SLOT_BYTES):
                self._backlog.append((pending, table, offset))
            self._launch_backlog()
        return pending

    def start_torch(self, queue_work: Callable[[], None]) -> PendingCopy:
        pending = PendingCopy(self)
        with self._as_current():
            try:
                queue_work()
            except RuntimeError as error:  # Reported once the part that was queued has run.
                pending.error = f"the copy failed in torch: {error}"
            with self._lock:
                pending.number = self._mark()
        return pending

    def progress(self) -> None:
        """Launches what waited for a slot. Now and then it asks for errors, which the word cannot show."""
        if self._backlog and self._lock.acquire(blocking=False):
            try:
                self._launch_backlog()
            finally:
                self._lock.release()
        if (now_s := time.monotonic()) >= self._next_query_s:
            with InContext(self._device.index):
                query("cuStreamQuery", self._handle)
            self._next_query_s = now_s + _ERROR_QUERY_INTERVAL_S

    def sleep(self) -> None:
        """Until all that has been launched has run."""
        event = c_void_p()
        with InContext(self._device.index):
            call_with_gil("cuEventCreate", byref(event), EVENT_BLOCKING_SYNC | EVENT_DISABLE_TIMING)
            try:
                call_with_gil("cuEventRecord", event, self._handle)
                call("cuEventSynchronize", event)
            finally:
                call_with_gil("cuEventDestroy_v2", event)

    def _launch_backlog(self) -> None:
        if self._launched - self.finished.value >= SLOTS:
            return
        with InContext(self._device.index):
            while self._backlog and self._launched - self.finished.value < SLOTS:
                pending, table, offset = self._backlog.popleft()
                try:
                    if not pending.error:
                        self._launch_part(pending, table, offset)
                except CudaError as error:
                    pending.error, pending.number = str(error), self._launched

    def _launch_part(self, pending: PendingCopy, table: copy_table.CopyTable, offset: int) -> None:
        slot_at, slot = self._slots[self._launched % SLOTS]
        part = table.entries.data.cast("B")[offset : offset + SLOT_BYTES]
        slot[: len(part)] = part
        if not offset:
            self._table_argument.value = self._tables[-1].address
        target = c_uint64(self._table_argument.value + offset)
        call_with_gil("cuMemcpyHtoDAsync_v2", target, slot_at, c_size_t(len(part)), self._handle)
        if offset + SLOT_BYTES < table.entries.nbytes:
            self._mark()
            return
        self._rects_argument.value = table.num_rects
        shape = (table.num_tiles, 1, 1, self._threads, 1, 1, self._shared_bytes)
        if (move := pending.move) and move.is_before_kernel:
            self._move(move)
        call_with_gil("cuLaunchKernel", self._function, *shape, self._handle, self._arguments, None)
        if move and not move.is_before_kernel:
            self._move(move)
        pending.number = self._mark()

    def _move(self, move: Move) -> None:
        ends = c_uint64(move.dst), c_uint64(move.src)
        call_with_gil("cuMemcpyAsync", *ends, c_size_t(move.size_bytes), self._handle)

    def _mark(self) -> int:
        number = self._launched + 1
        call_with_gil("cuStreamWriteValue64_v2", self._handle, self._finished_at, c_uint64(number), 0)
        self._launched = number
        return number

    @contextlib.contextmanager
    def _as_current(self) -> Iterator[None]:
        # The GPU first: in a new thread, the stream's context alone would also start CUDA on GPU 0.
        with InContext(self._device.index), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield
