"""Carries out copy plans on a card: one kernel launch each, or torch indexing where Triton is absent."""

from __future__ import annotations

import collections
import contextlib
import math
import threading
import weakref
from ctypes import byref, c_size_t, c_uint64, c_void_p

import torch

from pdfsm.kernels import copy_table
from pdfsm.kernels.cuda_driver import call, new_stream, primary_context
from pdfsm.kernels.launch import triton_installed
from pdfsm.kernels.raw_memory import indexed, tensor_at
from pdfsm.layout.plan import Indices, Plan, Rect, contiguous

_FIRST_TABLE_ENTRIES = 2**17
_WORD_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Streams are reused and never destroyed, because torch's allocator keeps blocks filed under them.
_idle_streams: dict[torch.device, collections.deque[torch.cuda.Stream]] = {}


class DeviceCopier:
    """Copies between any addresses that the card can reach: its own, a peer's, or pinned host memory.

    It compiles when built and never again. Threads may share one, and then take turns.
    """

    def __init__(self, device: torch.device | str, *, use_triton: bool | None = None) -> None:
        self.device = indexed(device)
        on_card = self.device.type == "cuda"
        self.uses_triton = (on_card and triton_installed()) if use_triton is None else use_triton
        self.stream = self._borrow_stream() if on_card else None
        self._lock, self._is_warm = threading.Lock(), False
        if self.uses_triton:
            from pdfsm.kernels.copy_kernel import launch

            self._launch = launch
            with self._on_own_stream():
                self._allocate_table(_FIRST_TABLE_ENTRIES)
            spare = self._table[-2:].data_ptr()
            self.copy([contiguous(spare, spare + 8, 8)])
            self._is_warm = on_card

    def copy(self, plan: Plan) -> None:
        """Returns when the bytes are in place, having blocked no other thread and waited for no other stream.

        So whatever wrote the source, or still reads the destination, must be done, or awaited by `stream`.
        """
        table = copy_table.encode(plan) if self.uses_triton else None
        with self._lock:
            if table is not None and self._is_warm and len(table.entries) <= len(self._table):
                self._run_bare(table)
            else:
                self._run_through_torch(plan, table)

    def _run_bare(self, table: copy_table.CopyTable) -> None:
        """Through the driver alone: torch's contexts and copies would cost more than the kernel does."""
        assert self.stream is not None
        if not table.num_tiles:
            return
        self._staged_entries[: len(table.entries)] = table.entries
        stream = c_void_p(self.stream.cuda_stream)
        target, source = c_uint64(self._table.data_ptr()), c_void_p(self._staged_table.data_ptr())
        call("cuCtxPushCurrent_v2", primary_context(self.device.index))
        try:
            call("cuMemcpyHtoDAsync_v2", target, source, c_size_t(table.entries.nbytes), stream)
            self._launch.on_stream(
                self.stream.cuda_stream, (table.num_tiles, 1), self._table, table.num_rects
            )
        finally:
            call("cuStreamSynchronize", stream)
            call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _run_through_torch(self, plan: Plan, table: copy_table.CopyTable | None) -> None:
        with self._on_own_stream():
            try:
                if table is not None:
                    self._queue(table)
                else:
                    copy_with_torch(plan, self.device)
            finally:
                if self.stream is not None:
                    self.stream.synchronize()

    def _queue(self, table: copy_table.CopyTable) -> None:
        if not table.num_tiles:
            return
        count = len(table.entries)
        if count > len(self._table):
            self._allocate_table(2 * count)
        staged = self._staged_table[:count]
        staged.numpy()[:] = table.entries
        self._table[:count].copy_(staged, non_blocking=True)
        self._launch((table.num_tiles, 1), (self._table,), table.num_rects)

    def _allocate_table(self, entries: int) -> None:
        with torch.inference_mode(False):
            pinned = self.stream is not None
            self._staged_table = torch.empty(entries, dtype=torch.int64, device="cpu", pin_memory=pinned)
            self._table = torch.empty(entries, dtype=torch.int64, device=self.device)
        self._staged_entries = self._staged_table.numpy()

    def _borrow_stream(self) -> torch.cuda.Stream:
        idle = _idle_streams.setdefault(self.device, collections.deque())
        try:
            stream = idle.pop()
        except IndexError:
            stream = new_stream(self.device)
        weakref.finalize(self, idle.append, stream)
        return stream

    def _on_own_stream(self) -> contextlib.AbstractContextManager[object]:
        if self.stream is None:
            return contextlib.nullcontext()
        stack = contextlib.ExitStack()
        # The card first: in a new thread, the stream's context alone would also start CUDA on card 0.
        stack.enter_context(torch.cuda.device(self.device))
        stack.enter_context(torch.cuda.stream(self.stream))
        return stack


def copy_with_torch(plan: Plan, device: torch.device) -> None:
    """The kernel's reference: one gather and one scatter per base, on the current stream."""
    for rect in plan:
        copy_table.check(rect)
    for rect in plan:
        if rect.size_bytes:
            _copy_rect(rect, device)


def _copy_rect(rect: Rect, device: torch.device) -> None:
    word_bytes = math.gcd(8, copy_table.alignment_bytes(rect), rect.run_bytes)

    def windows(bases: Indices, offsets: Indices) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Per base, a view with one run starting at every word; and which of those runs are meant."""
        low, span = int(offsets.min()), int(offsets.max() - offsets.min()) + rect.run_bytes
        words = [tensor_at(base + low, span, device).view(_WORD_TYPES[word_bytes]) for base in bases.tolist()]
        runs = [tensor.unfold(0, rect.run_bytes // word_bytes, 1) for tensor in words]
        return runs, torch.from_numpy((offsets - low) // word_bytes).to(device)

    sources, taken = windows(rect.src.bases, rect.offsets(rect.src))
    destinations, given = windows(rect.dst.bases, rect.offsets(rect.dst))
    for source, destination in zip(sources, destinations, strict=True):
        destination[given] = source[taken]
