"""System calls on sockets. Only those that may wait or copy much give up the GIL.

Beside a busy host, a thread waits a whole step to get the GIL back, and Python's own calls always give it up.
"""

from __future__ import annotations

import ctypes
import errno
import os
import socket
import struct
from array import array

libc, libc_with_gil = ctypes.CDLL(None, use_errno=True), ctypes.PyDLL(None, use_errno=True)
_NOT_NOW = (errno.EAGAIN, errno.EINTR)
_NO_SIGNAL, _NO_WAIT, _WAIT_FOR_ALL = map(int, (socket.MSG_NOSIGNAL, socket.MSG_DONTWAIT, socket.MSG_WAITALL))
_INT = struct.Struct("i")
# So long a peer can keep a thread from the others, once in each frame.
_LONGEST_WAIT = struct.pack("ll", 0, 10_000)
# A peer whose machine is gone is noticed after a minute, and a NAT keeps an idle connection.
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 6}


class _Message(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_bytes", ctypes.c_uint32),
        ("runs", ctypes.c_void_p),
        ("count", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_bytes", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


class Runs:
    """Scattered memory, which calls use up from the front. Whoever makes it keeps that memory alive."""

    def __init__(self, table: array[int], size_bytes: int) -> None:
        """`table` has the address and the length of each run."""
        self._table, self._first, self.left_bytes = table, 0, size_bytes

    @classmethod
    def of(cls, data: bytearray) -> Runs:
        return cls(array("Q", (address_of(data), len(data))), len(data))

    def send(self, connection: socket.socket, wait: bool) -> None:
        flags = _NO_SIGNAL if wait else _NO_SIGNAL | _NO_WAIT
        self._advance(libc.sendmsg(connection.fileno(), self._message(), flags))

    def receive(self, connection: socket.socket, wait: bool, keep_gil: bool = False) -> None:
        call = (libc_with_gil if keep_gil else libc).recvmsg
        self._advance(call(connection.fileno(), self._message(), _WAIT_FOR_ALL if wait else _NO_WAIT))

    def _message(self) -> object:
        address, entries = self._table.buffer_info()
        return ctypes.byref(_Message(None, 0, address + 8 * self._first, (entries - self._first) // 2))

    def _advance(self, result: int) -> None:
        moved_bytes, table = _moved_bytes(result), self._table
        self.left_bytes -= moved_bytes
        if self.left_bytes:
            while moved_bytes >= table[self._first + 1]:
                moved_bytes -= table[self._first + 1]
                self._first += 2
            table[self._first] += moved_bytes
            table[self._first + 1] -= moved_bytes


def address_of(data: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(data))


def send_now(connection: socket.socket, data: bytes) -> None:
    """A few bytes, for which a peer that keeps to the protocol has left room."""
    if _moved_bytes(libc_with_gil.send(connection.fileno(), data, len(data), _NO_SIGNAL | _NO_WAIT)) < len(
        data
    ):
        raise ConnectionError("the peer does not read")


def receive_now(connection: socket.socket, most_bytes: int) -> bytes:
    """What has arrived, if anything."""
    data = ctypes.create_string_buffer(most_bytes)
    size_bytes = _moved_bytes(libc_with_gil.recv(connection.fileno(), data, most_bytes, _NO_WAIT))
    return data.raw[:size_bytes]


def set_least_readable(connection: socket.socket, size_bytes: int) -> None:
    _set(connection, socket.SOL_SOCKET, socket.SO_RCVLOWAT, size_bytes)


def set_most_unsent(connection: socket.socket, size_bytes: int) -> None:
    """0 is the system's own limit."""
    _set(connection, socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, size_bytes)


def shut_down(connection: socket.socket) -> None:
    libc_with_gil.shutdown(connection.fileno(), int(socket.SHUT_RDWR))


def make_stream(connection: socket.socket) -> None:
    """Readies a connection for frames, once both ends have proved the key."""
    connection.setblocking(True)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, _LONGEST_WAIT)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {socket.TCP_NODELAY: 1, **_KEEP_ALIVE}.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def checked(result: int) -> int:
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def _set(connection: socket.socket, level: int, option: int, value: int) -> None:
    libc_with_gil.setsockopt(connection.fileno(), level, option, _INT.pack(value), _INT.size)


def _moved_bytes(result: int) -> int:
    if not result:
        raise ConnectionError("the peer closed the connection")
    return 0 if result < 0 and ctypes.get_errno() in _NOT_NOW else checked(result)
