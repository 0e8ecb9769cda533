"""Where the progress thread sleeps, such that the host can see what woke it before it has the GIL again."""

from __future__ import annotations

import ctypes
import os
import select
import struct

_libc, _libc_with_gil = ctypes.CDLL(None), ctypes.PyDLL(None)
_POLLFD = struct.Struct("ihh")
_ALARM = _POLLFD.pack(0, 0, select.POLLIN).index(select.POLLIN)
SOCKET = _POLLFD.size + _ALARM
_ONE = (1).to_bytes(8, "little")


class Sleeper:
    def __init__(self, socket: int) -> None:
        self._alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        watched = b"".join(_POLLFD.pack(each, select.POLLIN, 0) for each in (self._alarm, socket))
        self.flags = bytearray(watched)
        """The kernel sets those at `SOCKET` and `_ALARM`, so asking costs a load and no system call."""
        self._watched = (ctypes.c_char * len(watched)).from_buffer(self.flags)
        self._timeout, self._drained = (ctypes.c_long * 2)(), ctypes.create_string_buffer(8)
        self._woken = False

    def wake(self) -> None:
        """Keeps the GIL, which the caller could take 5 ms to get back."""
        if not self._woken:
            self._woken = True  # First, or the thread could clear it before it is set.
            _libc_with_gil.write(self._alarm, _ONE, 8)

    def close(self) -> None:
        """A thread that outlives the endpoint must not write to whatever gets the number next."""
        alarm, self._alarm = self._alarm, -1
        os.close(alarm)

    def sleep(self, timeout_s: float, watch_socket: bool = True) -> None:
        self.flags[SOCKET] = 0
        self._timeout[0], self._timeout[1] = divmod(int(timeout_s * 1e9), 10**9)
        _libc.ppoll(self._watched, 1 + watch_socket, self._timeout, None)
        if self.flags[_ALARM]:
            _libc_with_gil.read(self._alarm, self._drained, 8)
            self._woken = False
