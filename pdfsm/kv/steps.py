"""How far the forward pass has come, readable from any thread without a synchronisation."""

from __future__ import annotations

import bisect
import collections
import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import ClassVar

import attrs
import torch

from pdfsm.kernels import ready_event
from pdfsm.kernels.cuda_driver import check_vendor
from pdfsm.kernels.raw_memory import tensor_at

# The cache count is the sum of two words: records that Python queued, and records that a graph replayed.
_CACHE, _AUX, _REPLAYED, _FIRST_SNAPSHOT = range(4)
_SNAPSHOTS = 1024
_NOT_TAKEN = -1
# Before its last layer the host may still be launching the pass, and each look takes the GIL from it.
_LAYERS_INTERVAL_S = 0.001

# Never freed: a queued kernel or a graph may outlive its counter, and would write into reused memory.
_pinned_counts: list[torch.Tensor] = []


class StepCounter:
    """A cache count and an aux count, each reserved by the host and then reached in stream order.

    On CUDA the reached counts live in pinned host memory that the GPU increments in place. Recording is one
    launch that a graph can capture, and a query is a plain load. Record each count from one stream at a time.
    """

    COUNT_NUM_MAX: ClassVar[int] = 2**62

    def __init__(self, device: torch.device | str, gpu_id: int = 0) -> None:
        device = torch.device(device)
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"a StepCounter runs on cpu or cuda, not on {device}")
        check_vendor(device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", gpu_id)
        self.device = device
        self._reserved = (0, 0)
        self._lock = threading.Lock()
        self._on_gpu: tuple[torch.Tensor, ...] = ()
        self._queued = self._skipped = self._snapshots_taken = 0
        self._captured = False
        self._alarms: dict[Callable[[], None], int] = {}
        """Whom to wake once the host has recorded past which step."""
        # Per reservation that awaits its snapshot: its first step, `_queued` then, and the snapshot's word.
        self._unsettled: collections.deque[tuple[int, int, int]] = collections.deque()
        with torch.inference_mode(False):
            self._one = torch.ones((), dtype=torch.int64, device="cpu")  # Quicker to add than an int.
            counts = self._map_counts() if device.type == "cuda" else _zeros(pinned=False)
        self._reached = counts.numpy().data

    def _map_counts(self) -> torch.Tensor:
        with torch.cuda.device(self.device):
            counts = _zeros(pinned=True)
        _pinned_counts.append(counts)
        self._on_gpu = tensor_at(counts.data_ptr(), counts.nbytes, self.device).view(torch.int64).unbind()
        return counts

    @classmethod
    def is_step_ready(cls, current_step: int, target_step: int) -> bool:
        """Whether `current_step` is strictly past `target_step`, with wrap-around."""
        return 0 < (current_step - target_step) % cls.COUNT_NUM_MAX < cls.COUNT_NUM_MAX // 2

    def current_step(self) -> tuple[int, int]:
        """The reserved cache and aux counts."""
        return self._reserved

    def advance_step(self, delta_cache_step: int, delta_aux_step: int) -> None:
        """Reserve more steps."""
        with self._lock:
            cache, aux = self._reserved
            limit = self.COUNT_NUM_MAX
            self._reserved = ((cache + delta_cache_step) % limit, (aux + delta_aux_step) % limit)

    def record_cache(self) -> None:
        """Add one to the cache count once the work queued on the current stream is done."""
        self._record_cache(1)

    def record_aux(self) -> None:
        """Add one to the aux count once the work queued on the current stream is done."""
        self._record(_AUX, 1)

    def query_ready_cache_step(self) -> int:
        return (self._reached[_CACHE] + self._reached[_REPLAYED] - self._skipped) % self.COUNT_NUM_MAX

    def query_ready_aux_step(self) -> int:
        return self._reached[_AUX] % self.COUNT_NUM_MAX

    def _record_cache(self, count: int) -> None:
        if self._on_gpu and torch._C._cuda_isCurrentStreamCapturing():
            self._captured = True
            self._record(_REPLAYED, count)
        else:
            self._record(_CACHE, count)
            self._queued += count
        for wake, step in self._alarms.copy().items() if self._alarms else ():
            if self._may_pass(step):
                self._alarms.pop(wake, None)
                wake()

    def _set_alarm(self, step: int, wake: Callable[[], None]) -> bool:
        """Returns whether the count stays at or below `step` until `wake` is called."""
        if self._may_pass(step):
            return False
        earlier = self._alarms.get(wake, step)
        self._alarms[wake] = earlier if self.is_step_ready(step, earlier) else step
        return not self._may_pass(step)  # Asked again, since the host may just have recorded.

    def _may_pass(self, step: int) -> bool:
        """A graph records without the host."""
        return self._captured or self.is_step_ready(self._recorded_by_host, step)

    @property
    def _recorded_by_host(self) -> int:
        return self._queued if self._on_gpu else self._reached[_CACHE]

    def _reserve(self, layers: int, needed: tuple[int, ...]) -> ForwardStep:
        """Reserves a pass's steps, beyond any that were recorded without a reservation, as in a warm-up.

        Records from Python are counted as they are queued, on whichever stream. Only the GPU knows how often
        a graph was replayed, so a busy stream takes a snapshot of that count. A host that replays must
        therefore call this on the stream of its replays, or on one that is ordered with it.
        """
        busy = self._captured and ready_event.record(self.device) is not None
        with self._lock:
            self._settle()
            first, aux = self._reserved
            queued = self._recorded_by_host
            if busy or self._unsettled:
                self._unsettled.append((first, queued, self._take_snapshot()))
            else:
                first = (first + self._excess(queued + self._reached[_REPLAYED], first)) % self.COUNT_NUM_MAX
            self._reserved = ((first + layers) % self.COUNT_NUM_MAX, aux)
        return ForwardStep(self, first, layers, needed)

    def _take_snapshot(self) -> int:
        if len(self._unsettled) == _SNAPSHOTS:
            raise RuntimeError(f"{_SNAPSHOTS} forward passes are reserved ahead of the GPU: let it catch up")
        word = _FIRST_SNAPSHOT + self._snapshots_taken % _SNAPSHOTS
        self._snapshots_taken += 1
        self._reached[word] = _NOT_TAKEN
        # The kernel of a record, so that none is loaded here: loading would wait for the GPU.
        torch.add(self._on_gpu[_REPLAYED], self._one, alpha=0, out=self._on_gpu[word])
        return word

    def _settle(self) -> None:
        while self._unsettled:
            first, queued, word = self._unsettled[0]
            if (replayed := self._reached[word]) == _NOT_TAKEN:
                return
            self._skipped += self._excess(queued + replayed, first)
            self._unsettled.popleft()

    def _excess(self, recorded: int, reserved: int) -> int:
        recorded -= self._skipped
        return (recorded - reserved) % self.COUNT_NUM_MAX if self.is_step_ready(recorded, reserved) else 0

    def _steps_since(self, first: int) -> int:
        if self._unsettled:
            # Never waits for a thread that is reserving.
            if self._lock.acquire(blocking=False):
                try:
                    self._settle()
                finally:
                    self._lock.release()
            with contextlib.suppress(IndexError):
                if not self.is_step_ready(self._unsettled[0][0], first):
                    return 0
        reached = self.query_ready_cache_step()
        return (reached - first) % self.COUNT_NUM_MAX if self.is_step_ready(reached, first) else 0

    def _record(self, which: int, count: int) -> None:
        if self._on_gpu:
            # The word wraps at 2^64, a multiple of the modulus, so the queries can do the reducing.
            self._on_gpu[which].add_(self._one, alpha=count)
            return
        with self._lock:
            self._reached[which] = (self._reached[which] + count) % self.COUNT_NUM_MAX


@attrs.frozen
class ForwardStep:
    """One forward pass's reservation of `layers` records on the step counter."""

    is_layerwise: ClassVar[bool] = True

    counter: StepCounter = attrs.field(repr=False)
    first: int
    layers: int
    needed: tuple[int, ...] = attrs.field(repr=False)
    """For each layer of the cache, the records after which it is computed."""

    def layers_done(self) -> int:
        """How many layers of the cache have been computed, or `sys.maxsize` once the pass is over."""
        done = self.counter._steps_since(self.first)
        return sys.maxsize if done >= self.layers else bisect.bisect_right(self.needed, done)

    def poll_interval_s(self, layers: int, wake: Callable[[], None]) -> float | None:
        records = min(self.needed[min(layers, len(self.needed)) - 1], self.layers)
        if self.counter._set_alarm(self.first + records - 1, wake):
            return None
        return _LAYERS_INTERVAL_S if layers < len(self.needed) else ready_event.POLL_INTERVAL_S


@functools.lru_cache(maxsize=16)
def records_needed(numbers: tuple[int, ...], records: int | None, is_first_stage: bool) -> tuple[int, ...]:
    """`numbers` are the model's for the cache's layers, and `records` is what `begin_forward` was given."""
    count, last = len(numbers), numbers[-1]
    least = last + 1 - (0 if is_first_stage else numbers[0])
    if records is not None and records >= least:
        # A later stage's pass may begin with layers that have no KV, so it is counted back from its end.
        return tuple(min(number + 1, records - (last - number)) for number in numbers)
    if least == count or (records is not None and records <= count):
        return tuple(range(1, count + 1))
    shown = ", ".join(map(str, numbers[:8])) + ", ..." * (count > 8)
    raise ValueError(
        f"the cache has only the layers {shown}, so begin_forward must be told how often the pass records: "
        f"layers={count} if after each of those, or else its number of layers, which is at least {least}"
    )


def _zeros(*, pinned: bool) -> torch.Tensor:
    return torch.zeros(_FIRST_SNAPSHOT + _SNAPSHOTS, dtype=torch.int64, device="cpu", pin_memory=pinned)
