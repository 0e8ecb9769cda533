"""The collectives of a tensor-parallel group, each bounded in time."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

_FIRST_ROUND_BYTES = 2048
_LENGTH_BYTES = 8


class GroupError(RuntimeError):
    pass


class Group:
    def __init__(self, group: Any, timeout_s: float) -> None:
        self._group, self._timeout = group, datetime.timedelta(seconds=timeout_s)
        self.rank, self.size = 0, 1
        if group is None:
            return
        if not all(hasattr(group, name) for name in ("rank", "size", "allgather")):
            raise ValueError(
                f"group must be a torch.distributed group that this rank is in, or None, not {group!r}"
            )
        if isinstance(group, dist.ProcessGroup) and torch.device("cpu") not in group._device_types:
            raise ValueError(
                f"group must use gloo, not {group.name()}: make one with new_group(backend='gloo')"
            )
        self.rank, self.size = group.rank(), group.size()

    def gather(self, data: bytes) -> list[bytes]:
        """Every rank's bytes. That takes one collective, or two if some rank has much."""
        if self.size == 1:
            return [data]
        data = len(data).to_bytes(_LENGTH_BYTES) + data
        rows = self._gather_padded(data[:_FIRST_ROUND_BYTES], _FIRST_ROUND_BYTES)
        ends = [_LENGTH_BYTES + int.from_bytes(row[:_LENGTH_BYTES]) for row in rows]
        if max(ends) > _FIRST_ROUND_BYTES:
            rows = self._gather_padded(data, max(ends))
        return [row[_LENGTH_BYTES:end] for row, end in zip(rows, ends, strict=True)]

    def start_any(self, flag: bool) -> tuple[Any, torch.Tensor]:
        total = torch.from_numpy(np.array([flag], np.int64))
        with _failures():
            return self._group.allreduce([total], self._options(dist.AllreduceOptions())), total

    def finish_any(self, started: tuple[Any, torch.Tensor]) -> bool:
        with _failures():
            started[0].wait(self._timeout)
        return bool(started[1].item())

    def broadcast(self, tensors: Sequence[tuple[torch.Tensor, int]]) -> None:
        """Fills each tensor from the rank beside it."""
        with _failures():
            started = []
            for tensor, rank in tensors:
                options = self._options(dist.BroadcastOptions())
                options.rootRank = rank
                started.append(self._group.broadcast([tensor.view(torch.uint8)], options))
            for work in started:
                work.wait(self._timeout)

    def _gather_padded(self, data: bytes, size_bytes: int) -> list[bytes]:
        ours = torch.frombuffer(bytearray(data.ljust(size_bytes, b"\0")), dtype=torch.uint8)
        rows = np.empty((self.size, size_bytes), np.uint8)
        options = self._options(torch._C._distributed_c10d.AllgatherOptions())
        with _failures():
            self._group.allgather([list(torch.from_numpy(rows))], [ours], options).wait(self._timeout)
        return [row.tobytes() for row in rows]

    def _options(self, options: Any) -> Any:
        options.timeout = self._timeout
        return options


@contextlib.contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise GroupError(str(error).partition("\n")[0]) from None
