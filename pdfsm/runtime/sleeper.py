"""Where whoever takes the turns sleeps: the progress thread, or a host in `wait`."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import struct

_libc, _libc_with_gil = ctypes.CDLL(None), ctypes.PyDLL(None)
_POLLFD = struct.Struct("ihh")
_ALARM = _POLLFD.pack(0, 0, select.POLLIN).index(select.POLLIN)
SOCKET = _POLLFD.size + _ALARM
_ONE = (1).to_bytes(8, "little")
_EPOLL_CTL_MOD = 3
_EPOLL_EVENTS = {is_on: struct.pack("I12x", select.EPOLLIN * is_on) for is_on in (False, True)}


class Bed:
    """Others can see what woke its thread before that has the GIL again."""

    def __init__(self, socket: int) -> None:
        self._alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        watched = b"".join(_POLLFD.pack(each, select.POLLIN, 0) for each in (self._alarm, socket))
        self.flags = bytearray(watched)
        """The kernel sets those at `SOCKET` and `_ALARM`, so asking costs a load and no system call."""
        self._watched = (ctypes.c_char * len(watched)).from_buffer(self.flags)
        self._timeout, self._drained = (ctypes.c_long * 2)(), ctypes.create_string_buffer(8)
        self.is_woken = False

    def wake(self) -> None:
        """Keeps the GIL, which the caller could take 5 ms to get back."""
        if not self.is_woken:
            self.is_woken = True  # First, or the thread could clear it before it is set.
            _libc_with_gil.write(self._alarm, _ONE, 8)

    def close(self) -> None:
        """A thread that outlives the endpoint must not write to whatever gets the number next."""
        alarm, self._alarm = self._alarm, -1
        os.close(alarm)

    def sleep(self, timeout_s: float, watch_socket: bool = True) -> bool:
        """Returns whether something woke it."""
        self.flags[SOCKET] = 0
        self._timeout[0], self._timeout[1] = divmod(int(timeout_s * 1e9), 10**9)
        woken: int = _libc.ppoll(self._watched, 1 + watch_socket, self._timeout, None)
        if self.flags[_ALARM]:
            _libc_with_gil.read(self._alarm, self._drained, 8)
            self.is_woken = False
        return bool(woken)


class Sleeper:
    def __init__(self, socket: int) -> None:
        # The thread watches the socket through a gate, which the host can shut without waking it.
        with contextlib.ExitStack() as stack:
            self._gate, self._socket = stack.enter_context(select.epoll()), socket
            self._gate.register(socket, select.EPOLLIN)
            self.thread = stack.enter_context(contextlib.closing(Bed(self._gate.fileno())))
            self.host = stack.enter_context(contextlib.closing(Bed(socket)))
            self.close = stack.pop_all().close
        self.is_led = False
        """Whether a waiting host takes the turns."""

    def wake(self) -> None:
        if self.is_led:
            self.host.wake()
        if not self.is_led:  # Asked again, since the host may just have left.
            self.thread.wake()

    def set_led(self, is_led: bool) -> None:
        self.is_led = is_led
        if not self._gate.closed:
            _libc_with_gil.epoll_ctl(
                self._gate.fileno(), _EPOLL_CTL_MOD, self._socket, _EPOLL_EVENTS[not is_led]
            )
        if self.host.is_woken and not is_led:
            self.thread.wake()
