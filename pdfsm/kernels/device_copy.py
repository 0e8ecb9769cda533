"""Carries out copy plans on a GPU: one kernel launch each, or torch indexing where Triton cannot run."""

from __future__ import annotations

import collections
import functools
import logging
import math
import weakref

import torch

from pdfsm.kernels import copy_table
from pdfsm.kernels.copy_stream import CopyStream, Move, PendingCopy
from pdfsm.kernels.launch import triton_installed
from pdfsm.kernels.raw_memory import indexed, tensor_at
from pdfsm.layout.plan import Indices, Plan, Rect, contiguous

__all__ = ["DeviceCopier", "PendingCopy", "copy_with_torch", "triton_error"]

_log = logging.getLogger("pdfsm")
_TEMPORARY_BYTES = 2**24
_WORD_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Streams are reused and never destroyed: copies may outlive their copier, and torch's allocator keeps
# blocks filed under them.
_idle_streams: dict[torch.device, collections.deque[CopyStream]] = {}


class _Encoded(list[Rect]):
    """A plan that has its copy table already."""

    table: copy_table.CopyTable


class DeviceCopier:
    """Copies between any addresses that the GPU can reach: its own, a peer's, or pinned host memory.

    It compiles when built and never again. Threads may share one, also during a graph capture. Copies wait
    for no other stream, so whatever wrote the source, or still reads the destination, must be done.
    """

    def __init__(self, device: torch.device | str, *, use_triton: bool | None = None) -> None:
        self.device = indexed(device)
        on_gpu = self.device.type == "cuda"
        self.uses_triton = (on_gpu and not triton_error(self.device)) if use_triton is None else use_triton
        self._stream = self._borrow_stream() if on_gpu else None
        if self._stream is None:
            return
        if self.uses_triton:
            self._stream.load_kernel()
        else:
            # Loading a kernel on its first use would wait for the whole GPU.
            spare = self._stream.spare_address
            self.copy([contiguous(spare, spare + 32, n * size) for size in _WORD_TYPES for n in (1, 2, 3)])

    def prepare(self, plan: Plan) -> Plan:
        """The same plan, with the part of `start` done that needs no data."""
        if not self.uses_triton:
            return plan
        encoded = _Encoded(plan)
        encoded.table = copy_table.encode(plan)
        return encoded

    def start(self, plan: Plan) -> PendingCopy:
        """Queues the copy and returns without waiting. Keep asking `done()`: that also feeds the GPU."""
        if self._stream is None:
            self._copy_on_host(plan)
            return PendingCopy(None)
        if self.uses_triton:
            return self._stream.start_kernel(
                plan.table if isinstance(plan, _Encoded) else copy_table.encode(plan)
            )
        for rect in plan:
            copy_table.check(rect)
        return self._stream.start_torch(functools.partial(copy_with_torch, plan, self.device))

    def start_with(self, plan: Plan, move: Move) -> PendingCopy:
        """Needs Triton. Both run, in order, after every earlier copy and before every later one."""
        assert self._stream is not None
        return self._stream.start_kernel(copy_table.encode(plan), move)

    def copy(self, plan: Plan) -> None:
        """Sleeps until the bytes are in place, and blocks no other thread."""
        self.start(plan).wait()

    def _copy_on_host(self, plan: Plan) -> None:
        if not self.uses_triton:
            copy_with_torch(plan, self.device)
        elif (table := copy_table.encode(plan)).num_tiles:  # Under Triton's interpreter.
            from pdfsm.kernels.copy_kernel import launch

            launch((table.num_tiles, 1), (torch.from_numpy(table.entries),), table.num_rects)

    def _borrow_stream(self) -> CopyStream:
        idle = _idle_streams.setdefault(self.device, collections.deque())
        try:
            stream = idle.pop()
        except IndexError:
            stream = CopyStream(self.device)
        weakref.finalize(self, idle.append, stream)
        return stream


@functools.cache
def triton_error(device: torch.device) -> str:
    """Why the copy kernel cannot run on that GPU, or nothing. Finds out once, by running it."""
    if not triton_installed():
        return "triton is not installed"
    stream = CopyStream(device)
    _idle_streams.setdefault(device, collections.deque()).append(stream)
    try:
        stream.load_kernel()
    except Exception as error:  # Triton passes on whatever its compilers raise.
        cause = f"{type(error).__name__}: {error}"
        _log.warning("Triton cannot compile for %s, so copies use torch and are slower (%s)", device, cause)
        return cause
    return ""


def copy_with_torch(plan: Plan, device: torch.device) -> None:
    """The kernel's reference: gathers and scatters through a small temporary, on the current stream."""
    for rect in plan:
        copy_table.check(rect)
    for rect in plan:
        if rect.size_bytes:
            _copy_rect(rect, device)


def _copy_rect(rect: Rect, device: torch.device) -> None:
    word_bytes = math.gcd(8, copy_table.alignment_bytes(rect), rect.run_bytes)

    def window(starts: Indices) -> tuple[torch.Tensor, torch.Tensor]:
        """A view with one run starting at every word, and which of those runs are meant."""
        low, high = int(starts.min()), int(starts.max()) + rect.run_bytes
        words = tensor_at(low, high - low, device).view(_WORD_TYPES[word_bytes])
        index = torch.from_numpy((starts - low) // word_bytes)
        if device.type == "cuda":  # From pageable memory the upload would wait for the stream.
            index = index.pin_memory().to(device, non_blocking=True)
        return words.unfold(0, rect.run_bytes // word_bytes, 1), index

    (source, taken), (destination, given) = window(rect.addresses(rect.src)), window(rect.addresses(rect.dst))
    step = max(_TEMPORARY_BYTES // rect.run_bytes, 1)
    for at in range(0, len(taken), step):
        destination[given[at : at + step]] = source[taken[at : at + step]]
