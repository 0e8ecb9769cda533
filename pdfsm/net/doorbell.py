"""The one small reduction that every poll joins: does any rank have news?

A poll rings, and the next one listens, so ranks that poll in step never wait for each other.
Rings are numbered from 1. Both calls may be interrupted anywhere and then repeated with the same number.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import select
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from pdfsm.net.group import Group, GroupError, WaitClock, wait_for

# A rank's cache line: its last few rings, and whether it has left. Ranks are never more than two rings apart.
_WORDS_PER_RANK, _RINGS_KEPT, _LEFT = 8, 4, 4
BYTES_PER_RANK = 8 * _WORDS_PER_RANK
_SPINS = 200
_LONGEST_PAUSE_S = 0.001
_LIVENESS_INTERVAL_S = 0.05
# These calls keep the GIL. A socket's own methods would hand it to a busy thread twice for each rank.
_libc = ctypes.PyDLL(None)
_ONE_BYTE, _FLAGS = ctypes.c_size_t(1), int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


class Doorbell(Protocol):
    def ring(self, number: int, news: bool) -> None:
        """If that number was rung before, its first `news` stands."""

    def listen(self, number: int, on_wait: Callable[[], None]) -> bool:
        """Whether any rank had news at that ring. Calls `on_wait` before waiting for a rank."""

    def close(self) -> None: ...


class SocketDoorbell:
    """One byte to each rank holds the low bits of the ring's number, and its flag. A duplicate is skipped."""

    def __init__(self, group: Group) -> None:
        self._group, self._ours = group, [0] * _RINGS_KEPT
        # The kernel stores a rank's byte where it is kept, so no interrupt can lose one.
        self._peers = [(rank, link, (ctypes.c_ubyte * 1)()) for rank, link in group.doorbell_links.items()]

    def ring(self, number: int, news: bool) -> None:
        slot = number % _RINGS_KEPT
        if self._ours[slot] < 2 * number:
            self._ours[slot] = 2 * number + news
        byte = (self._ours[slot] % 256).to_bytes()
        for _, link, _ in self._peers:
            _libc.send(link.fileno(), byte, _ONE_BYTE, _FLAGS)  # `listen` reports a broken connection.

    def listen(self, number: int, on_wait: Callable[[], None]) -> bool:
        expected, news = number % 128, self._ours[number % _RINGS_KEPT]
        for rank, link, last in self._peers:
            while last[0] >> 1 != expected:
                if _libc.recv(link.fileno(), last, _ONE_BYTE, _FLAGS) != 1:
                    on_wait()
                    self._await(rank, last)
            news |= last[0]
        return bool(news & 1)

    def close(self) -> None:
        self._peers = []

    def _await(self, rank: int, last: Any) -> None:
        link, clock = self._group.doorbell_links[rank], WaitClock(self._group.timeout_s)
        with contextlib.suppress(OSError, ValueError):
            while True:
                wait_for([(link, select.POLLIN)])
                with contextlib.suppress(BlockingIOError):
                    if link.recv_into(last):
                        return
                    break
                clock.check(rank)
        raise GroupError(f"rank {rank} has closed or died")


class SharedDoorbell:
    """For ranks on one machine. One aligned word holds both the ring's number and its flag."""

    def __init__(self, memory: mmap.mmap, rank: int, processes: Sequence[int], timeout_s: float) -> None:
        self._words = memoryview(memory).cast("Q")
        self._ours, self._processes, self._timeout_s = rank * _WORDS_PER_RANK, processes, timeout_s
        self._lines = range(0, len(processes) * _WORDS_PER_RANK, _WORDS_PER_RANK)

    def ring(self, number: int, news: bool) -> None:
        word = self._ours + number % _RINGS_KEPT
        if self._words[word] < 2 * number:
            self._words[word] = 2 * number + news

    def listen(self, number: int, on_wait: Callable[[], None]) -> bool:
        words, slot, expected, news = self._words, number % _RINGS_KEPT, 2 * number, 0
        for line in self._lines:
            if words[line + slot] < expected:
                self._await(line, number, on_wait)
            news |= words[line + slot]
        return bool(news & 1)

    def close(self) -> None:
        self._words[self._ours + _LEFT] = 1

    def _await(self, line: int, number: int, on_wait: Callable[[], None]) -> None:
        word, expected, rank = line + number % _RINGS_KEPT, 2 * number, line // _WORDS_PER_RANK
        for _ in range(_SPINS):
            if self._words[word] >= expected:
                return
        on_wait()
        clock, checked_s = WaitClock(self._timeout_s), 0.0
        while self._words[word] < expected:
            clock.check(rank)
            if clock.waited_s - checked_s > _LIVENESS_INTERVAL_S:
                checked_s, gone = clock.waited_s, self._words[line + _LEFT] or _is_dead(self._processes[rank])
                if gone and self._words[word] < expected:
                    raise GroupError(f"rank {rank} has closed or died")
            time.sleep(min(clock.waited_s / 8, _LONGEST_PAUSE_S))


def _is_dead(process: int) -> bool:
    try:
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b") ")[2][:1] in b"ZX"
    except OSError as error:  # A lack of descriptors says nothing about that process.
        return isinstance(error, FileNotFoundError | ProcessLookupError)
