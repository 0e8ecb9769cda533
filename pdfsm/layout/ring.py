"""Hands out stretches of a staging ring."""

from __future__ import annotations

import bisect

_ALIGNMENT_BYTES = 64


def lone_share_bytes(ring_bytes: int) -> int:
    """What a peer gets while the others hold next to nothing."""
    return ring_bytes * 7 // 8


class Ring:
    """First fit, so a busy ring keeps reusing its lowest bytes, which are still in the CPU's cache."""

    def __init__(self, size_bytes: int, alignment_bytes: int = _ALIGNMENT_BYTES) -> None:
        self.size_bytes, self.used_bytes = size_bytes, 0
        self._alignment_bytes = alignment_bytes
        self._free = [(0, size_bytes)]
        self._ends: dict[int, int] = {}

    @property
    def largest_free_bytes(self) -> int:
        return max((stop - start for start, stop in self._free), default=0)

    def share_bytes(self, held_bytes: int) -> int:
        """For a peer that holds so much: half of what others leave, so frozen peers never hold it all."""
        left_bytes = self.size_bytes - self.used_bytes + held_bytes
        return lone_share_bytes(left_bytes) if left_bytes > self.size_bytes * 31 // 32 else left_bytes // 2

    def take(self, size_bytes: int) -> int | None:
        """An offset, or `None` until enough has been given back."""
        if not 0 < size_bytes <= self.size_bytes:
            raise ValueError(f"{size_bytes} bytes do not fit a ring of {self.size_bytes}")
        for index, (start, stop) in enumerate(self._free):
            if stop - start >= size_bytes:
                end = min(stop, start + size_bytes + -size_bytes % self._alignment_bytes)
                self._free[index : index + 1] = [(end, stop)] if end < stop else []
                self._ends[start] = end
                self.used_bytes += end - start
                return start
        return None

    def give_back(self, offset: int) -> None:
        start, stop = offset, self._ends.pop(offset)
        self.used_bytes -= stop - start
        low = high = bisect.bisect(self._free, (start, stop))
        if high < len(self._free) and self._free[high][0] == stop:
            stop, high = self._free[high][1], high + 1
        if low and self._free[low - 1][1] == start:
            start, low = self._free[low - 1][0], low - 1
        self._free[low:high] = [(start, stop)]
