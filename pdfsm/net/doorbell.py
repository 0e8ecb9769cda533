"""The one small reduction that every poll joins: does any rank have news?

A poll rings, and the next one listens, so ranks that poll in step never wait for each other.
"""

from __future__ import annotations

import mmap
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from pdfsm.net.group import Group, GroupError

# A rank's cache line: its last few rings, and whether it has left. Ranks are never more than one ring apart.
_WORDS_PER_RANK, _RINGS_KEPT, _LEFT = 8, 4, 4
BYTES_PER_RANK = 8 * _WORDS_PER_RANK
_SPINS = 200
_LONGEST_PAUSE_S = 0.001
_LIVENESS_INTERVAL_S = 0.05


class Doorbell(Protocol):
    def ring(self, news: bool) -> None: ...

    def listen(self, on_wait: Callable[[], None]) -> bool:
        """Whether any rank had news at the last ring. Calls `on_wait` before waiting for a rank."""

    def close(self) -> None: ...


class GlooDoorbell:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._started: Any = None

    def ring(self, news: bool) -> None:
        self._started = self._group.start_any(news)

    def listen(self, on_wait: Callable[[], None]) -> bool:
        if self._started is None:
            return False
        if not self._started[0].is_completed():
            on_wait()
        return self._group.finish_any(self._started)

    def close(self) -> None:
        self._started = None


class SharedDoorbell:
    """For ranks on one machine. One aligned word holds both the ring's number and its flag."""

    def __init__(self, memory: mmap.mmap, rank: int, processes: Sequence[int], timeout_s: float) -> None:
        self._words = memoryview(memory).cast("Q")
        self._ours, self._processes, self._timeout_s = rank * _WORDS_PER_RANK, processes, timeout_s
        self._lines = range(0, len(processes) * _WORDS_PER_RANK, _WORDS_PER_RANK)
        self._rings = 0

    def ring(self, news: bool) -> None:
        self._rings += 1
        self._words[self._ours + self._rings % _RINGS_KEPT] = 2 * self._rings + news

    def listen(self, on_wait: Callable[[], None]) -> bool:
        words, slot, expected, news = self._words, self._rings % _RINGS_KEPT, 2 * self._rings, 0
        for line in self._lines:
            if words[line + slot] < expected:
                self._await(line, on_wait)
            news |= words[line + slot]
        return bool(news & 1)

    def close(self) -> None:
        self._words[self._ours + _LEFT] = 1

    def _await(self, line: int, on_wait: Callable[[], None]) -> None:
        word, expected, rank = line + self._rings % _RINGS_KEPT, 2 * self._rings, line // _WORDS_PER_RANK
        for _ in range(_SPINS):
            if self._words[word] >= expected:
                return
        on_wait()
        started, checked = time.monotonic(), 0.0
        while self._words[word] < expected:
            waited = time.monotonic() - started
            if waited - checked > _LIVENESS_INTERVAL_S:
                checked, gone = waited, self._words[line + _LEFT] or not _is_alive(self._processes[rank])
                if gone and self._words[word] < expected:
                    raise GroupError(f"rank {rank} has closed or died")
            if waited > self._timeout_s:
                raise GroupError(f"rank {rank} did not poll within group_timeout_s={self._timeout_s:g}")
            time.sleep(min(waited / 8, _LONGEST_PAUSE_S))


def _is_alive(process: int) -> bool:
    try:
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b") ")[2][:1] not in b"ZX"
    except OSError:
        return False
