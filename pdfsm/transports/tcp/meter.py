"""Finds out whether the link to a peer is the limit, and whether compression then pays.

The kernel counts for how long a stream had bytes on their way, and for how long the receiver held them up.
The rest is the link's time. So a slow or frozen peer, or a sender short of CPU, is not taken for a slow link.
"""

from __future__ import annotations

import ctypes
import logging
import socket
import struct
import time
from collections.abc import Sequence

from pdfsm.transports.tcp.calls import libc_with_gil
from pdfsm.transports.tcp.options import cores

_log = logging.getLogger("pdfsm")
# Of `struct tcp_info`: bytes_acked, busy_time and rwnd_limited.
_INFO = struct.Struct("120xQ40xQQ")
# The kernel counts in ticks of up to 10 ms.
_LOOK_INTERVAL_S, _SAMPLE_S = 0.01, 0.03
# A thread fills a link of this rate with compressed bytes in half of its time.
_SLOW_BYTES_PER_S_AND_THREAD = 200e6
# Smaller frames take as long as their round trip, whatever the link's rate.
_LEAST_MEAN_FRAME_BYTES = 128 << 10
_TRIAL_BYTES, _LEAST_GAIN, _REST_S = 16 << 20, 1.05, 2.0


class Meter:
    """Call it one thread at a time."""

    def __init__(self, peer: str, streams: Sequence[socket.socket]) -> None:
        self.is_slow: bool | None = None
        """`None` until enough has been sent."""
        self.frames = 0
        """Count each one that is stored."""
        self._peer, self._streams, self._threads = peer, streams, min(len(streams), cores())
        self._counts, self._next_look_s = self._read(), 0.0
        self._bytes_per_s = self._rests_until_s = 0.0
        self._plain_bytes, self._coded_bytes, self._coding_s = 0, 0, 0.0
        self._is_in_doubt = False

    def should_compress(self) -> bool:
        return bool(self.is_slow) and time.monotonic() >= self._rests_until_s

    def stream_bytes(self, time_s: float) -> int:
        """What each stream carries in that time on a slow link."""
        return int(self._bytes_per_s * time_s / len(self._streams))

    def note_coded(self, plain_bytes: int, coded_bytes: int, time_s: float) -> None:
        """Compression rests if the bytes do not shrink, or if it cannot keep up with the link."""
        self._plain_bytes += plain_bytes
        self._coded_bytes += coded_bytes
        self._coding_s += time_s
        if self._plain_bytes >= _TRIAL_BYTES:
            link_bytes = self._bytes_per_s * self._coding_s / self._threads
            if self._plain_bytes < _LEAST_GAIN * max(self._coded_bytes, link_bytes):
                self._rests_until_s = time.monotonic() + _REST_S
            self._plain_bytes, self._coded_bytes, self._coding_s = 0, 0, 0.0

    def look(self) -> None:
        """It waits for each socket that a thread is filling, so a quick link is better not asked at work."""
        if (now_s := time.monotonic()) < self._next_look_s:
            return
        self._next_look_s, counts = now_s + _LOOK_INTERVAL_S, self._read()
        pairs = list(zip(counts, self._counts, strict=True))
        sent_bytes = sum([new[0] - old[0] for new, old in pairs])
        link_s = max([new[1] - old[1] for new, old in pairs])
        slow_bytes_per_s = _SLOW_BYTES_PER_S_AND_THREAD * self._threads * (2 if self.is_slow else 1)
        if link_s < _SAMPLE_S and sent_bytes < slow_bytes_per_s * _SAMPLE_S:
            return
        if sent_bytes >= _LEAST_MEAN_FRAME_BYTES * max(self.frames, 1):
            self._conclude(sent_bytes / max(link_s, _LOOK_INTERVAL_S), slow_bytes_per_s)
        self._counts, self.frames = counts, 0

    def _conclude(self, bytes_per_s: float, slow_bytes_per_s: float) -> None:
        """A slow link seems quick while its streams stall in turn, so one such sample is not believed."""
        is_slow = bytes_per_s < slow_bytes_per_s
        self._is_in_doubt = bool(self.is_slow) and not is_slow and not self._is_in_doubt
        if self._is_in_doubt:
            return
        self._bytes_per_s = bytes_per_s
        if is_slow != bool(self.is_slow):
            verdict = f"is the limit, at {self._bytes_per_s / 1e6:.0f} MB/s" if is_slow else "is no limit"
            _log.debug("the link to %s %s", self._peer, verdict)
        self.is_slow = is_slow

    def _read(self) -> list[tuple[int, float]]:
        """Each stream's bytes that have arrived, and the link's time. Zeros if the kernel lacks them."""
        counts = []
        for stream in self._streams:
            info, size = ctypes.create_string_buffer(_INFO.size), ctypes.byref(ctypes.c_uint32(_INFO.size))
            libc_with_gil.getsockopt(stream.fileno(), socket.IPPROTO_TCP, socket.TCP_INFO, info, size)
            sent_bytes, busy_us, held_up_us = _INFO.unpack(info.raw)
            counts.append((sent_bytes, (busy_us - held_up_us) / 1e6))
        return counts
