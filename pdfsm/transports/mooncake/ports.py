"""An engine listens on every interface, and no setting changes that. So we exchange its sockets for ours."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import re
import secrets
import select
import socket
import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from pdfsm import _ports

NO_SOCKET = -1
_FREE_DESCRIPTORS_SCANNED = 256
_EPOLL_CTL_ADD = 1
_EPOLL_EVENT = struct.Struct("=IQ" if os.uname().machine == "x86_64" else "IQ")
_INHERITED = ((socket.SOL_SOCKET, socket.SO_RCVTIMEO), (socket.IPPROTO_TCP, socket.TCP_NODELAY))
_TCP_MD5SIG_EXT, _BY_PREFIX = 32, 1
# These calls keep the GIL. Regaining it from a busy host would take 5 ms for each.
_libc = ctypes.PyDLL(None, use_errno=True)


def descriptors() -> dict[int, int]:
    """For each open one its local port, or 0, or `NO_SOCKET`. New ones take the lowest free numbers."""
    found, descriptor, free = {}, -1, 0
    address = ctypes.create_string_buffer(4)  # The family and the port.
    while free < _FREE_DESCRIPTORS_SCANNED:
        descriptor += 1
        if not _libc.getsockname(descriptor, address, ctypes.byref(ctypes.c_uint(len(address)))):
            is_ip = int.from_bytes(address.raw[:2], sys.byteorder) in (socket.AF_INET, socket.AF_INET6)
            found[descriptor] = int.from_bytes(address.raw[2:]) * is_ip
        elif ctypes.get_errno() == errno.EBADF:
            free += 1
        else:
            found[descriptor] = NO_SOCKET
    return found


def listeners(among: dict[int, int]) -> dict[int, int]:
    """The descriptor for each port that one of those listens on."""
    value, size = ctypes.c_int(), ctypes.c_uint(ctypes.sizeof(ctypes.c_int))
    query = socket.SOL_SOCKET, socket.SO_ACCEPTCONN, ctypes.byref(value), ctypes.byref(size)
    return {
        port: descriptor
        for descriptor, port in among.items()
        if port > 0 and not _libc.getsockopt(descriptor, *query) and value.value
    }


@contextlib.contextmanager
def borrowed(descriptor: int) -> Iterator[socket.socket]:
    """Without changing whether it blocks, which a default timeout of the host's would."""
    is_blocking, lent = os.get_blocking(descriptor), socket.socket(fileno=descriptor)
    try:
        os.set_blocking(descriptor, is_blocking)
        yield lent
    finally:
        lent.detach()


def listen_beside(descriptor: int, ip: str) -> socket.socket:
    """On the port of that listener, which is thus never free for another process to take."""
    ours = _ports.listen(ip, share_port(descriptor), reuse_port=True)
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)
    return ours


def share_port(descriptor: int) -> int:
    """A connection that the listener has accepted before this may stand in the way of `listen_beside`."""
    with borrowed(descriptor) as theirs:
        for option in socket.SO_REUSEADDR, socket.SO_REUSEPORT:
            theirs.setsockopt(socket.SOL_SOCKET, option, 1)
        return int(theirs.getsockname()[1])


def exchange(descriptor: int, ours: socket.socket, pollers: Iterable[int] | None = None) -> None:
    """The engine goes on with `ours` under that number. If it waits in epoll, that is one of `pollers`."""
    with ours, contextlib.ExitStack() as stack:
        watch = None if pollers is None else _find_watch(descriptor, pollers)
        stack.callback(os.close, old := os.dup(descriptor))
        theirs = stack.enter_context(borrowed(old))
        for option in _INHERITED:
            ours.setsockopt(*option, theirs.getsockopt(*option, 16))
        ours.setblocking(os.get_blocking(descriptor))
        os.dup2(ours.fileno(), descriptor, inheritable=False)
        theirs.shutdown(socket.SHUT_RDWR)  # A child that the host has forked meanwhile has it too.
        if watch is not None and _libc.epoll_ctl(watch[0], _EPOLL_CTL_ADD, descriptor, watch[1]):
            raise OSError(ctypes.get_errno(), "its epoll did not take the new listener")


@functools.cache
def can_exchange() -> bool:
    """A sandbox may imitate too little of Linux for that."""
    with socket.create_server(("127.0.0.1", 0)) as listener, select.epoll() as poller:
        poller.register(listener)
        try:
            _find_watch(listener.fileno(), [poller.fileno()])
            listen_beside(listener.fileno(), "127.0.0.1").close()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            return False
    return True


def tie_to_loopback(descriptor: int) -> None:
    with borrowed(descriptor) as theirs:
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def _find_watch(descriptor: int, pollers: Iterable[int]) -> tuple[int, bytes]:
    for poller in pollers:
        with contextlib.suppress(FileNotFoundError):
            text = Path(f"/proc/self/fdinfo/{poller}").read_text()
            if found := re.search(rf"tfd: +{descriptor} events: +(\w+) data: +(\w+)", text):
                return poller, _EPOLL_EVENT.pack(int(found[1], 16), int(found[2], 16))
    raise OSError(errno.ENOENT, "/proc/self/fdinfo does not show where it waits for connections")


class Seal:
    """A listener on loopback for which the kernel drops every packet that is not signed with our key."""

    def __init__(self, is_optional: bool) -> None:
        """If `is_optional`, then on a kernel that cannot sign, it is open to this machine's users."""
        key = secrets.token_bytes(32)
        # `tcp_md5sig`, for every address: anyone may send from any address of loopback.
        self._option = struct.pack("=H126xBBH4x80s", socket.AF_INET, _BY_PREFIX, 0, len(key), key)
        self._is_optional, self.listener = is_optional, socket.socket()
        try:
            self._sign(self.listener)
            self.listener.bind(("127.0.0.1", 0))
            self.listener.listen(socket.SOMAXCONN)
        except OSError:
            self.listener.close()
            raise
        self.port: int = self.listener.getsockname()[1]

    def connect(self, timeout_s: float) -> socket.socket:
        connection = socket.socket()
        try:
            self._sign(connection)
            connection.settimeout(timeout_s)
            connection.connect(("127.0.0.1", self.port))
        except OSError:
            connection.close()
            raise
        return connection

    def _sign(self, connection: socket.socket) -> None:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, _TCP_MD5SIG_EXT, self._option)
        except OSError as error:
            if not self._is_optional:
                text = (
                    f"this kernel offers no TCP_MD5SIG ({error.strerror}), so the machine's other users "
                    "could get the RDMA keys. If they are trusted, set Config.insecure (PDFSM_INSECURE=1)"
                )
                raise OSError(error.errno, text) from None
