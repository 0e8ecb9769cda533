"""This process's listening ports: opening one within `Config.port_range`, and closing them in a fork."""

from __future__ import annotations

import contextlib
import errno
import os
import random
import socket
from collections.abc import Callable
from typing import TypeVar

PortRange = tuple[int, int]
_T = TypeVar("_T")
_BACKLOG = 1024
listening: set[int] = set()
_random = random.SystemRandom()  # Ranks that the host has seeded alike must not try the same ports.


def listen(ip: str, port: int, reuse_port: bool = False) -> socket.socket:
    """On `::` it takes IPv4 too."""
    listener = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, reuse_port)
        if ":" in ip:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.bind((ip, port))
        listener.listen(_BACKLOG)
    except BaseException:
        listener.close()
        raise
    return listener


def listen_within(ip: str, port_range: PortRange | None) -> socket.socket:
    try:
        return bind_within(port_range, lambda port: listen(ip, port))
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL:
            raise
        text = f"cannot listen on {ip}: {error.strerror}. Set host to an address of this machine"
        raise OSError(error.errno, text) from None


def bind_within(port_range: PortRange | None, bind: Callable[[int], _T]) -> _T:
    """`bind` takes a port, or 0 for any."""
    if port_range is None:
        return bind(0)
    low, high = port_range
    first = _random.randint(low, high)
    for port in (*range(first, high + 1), *range(low, first)):
        try:
            return bind(port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(errno.EADDRINUSE, f"every port of port_range {low}-{high} is taken. Widen it")


def _close_in_child() -> None:
    """Or a forked helper would keep the ports, and the connections to them, after its parent has died."""
    if not listening:
        return
    with open(os.devnull) as nothing:
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                found = socket.socket(fileno=descriptor)
                try:
                    is_ours = (
                        found.family in (socket.AF_INET, socket.AF_INET6)
                        and found.getsockname()[1] in listening
                    )
                finally:
                    found.detach()
                if is_ours:  # Its owner may still close the number, so the number stays taken.
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)
    listening.clear()


os.register_at_fork(after_in_child=_close_in_child)
