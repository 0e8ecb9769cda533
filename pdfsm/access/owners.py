"""Which user has the other end of a TCP connection. The kernel knows, if that end is on this machine."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import struct
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

_End: TypeAlias = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST, _LISTEN = 4, 20, 1, 10
_UNMAPPED = 65534
# A netlink header, followed by `inet_diag_req_v2` or by `inet_diag_msg`.
_QUESTION = struct.Struct("=IHH8x BBxxi 2s2s16s16sIq")
_ANSWER = struct.Struct("=4xH10x xBxx 48x 12x II")


class _Entry(NamedTuple):
    state: int
    user: int
    inode: int
    """0 unless a process has it open. Then `user` means nothing."""


def client_user(connection: socket.socket) -> int | None:
    """Who made a connection that was accepted here."""
    entry = _find(_end(connection.getpeername()), _end(connection.getsockname()))
    return _known(entry.user) if entry and entry.inode else None


def server_user(connection: socket.socket) -> int | None:
    """Who takes a connection that was made here. Until it is accepted, that is whoever listens."""
    theirs = _end(connection.getpeername())
    entry = _find(theirs, _end(connection.getsockname()))
    if not entry.inode if entry else theirs[0].is_loopback:
        entry = _find(theirs, None)
    return _known(entry.user) if entry else None


def _known(user: int) -> int | None:
    """In a user namespace, one id stands for all the users that it does not map."""
    if user == _UNMAPPED and Path("/proc/self/uid_map").read_text().split() != ["0", "0", "4294967295"]:
        return None
    return user


def _end(address: Any) -> _End:
    ip = ipaddress.ip_address(address[0])
    return getattr(ip, "ipv4_mapped", None) or ip, address[1]


def _find(local: _End, remote: _End | None) -> _Entry | None:
    """Without `remote`, the listener."""
    with contextlib.suppress(OSError):
        if entry := _ask_kernel(local, remote or (local[0], 0)):
            # For a connection that it does not know, the kernel answers with the port's listener.
            return entry if (entry.state == _LISTEN) == (remote is None) else None
    return _search_tables(local, remote)


def _ask_kernel(local: _End, remote: _End) -> _Entry | None:
    family = socket.AF_INET if local[0].version == 4 else socket.AF_INET6
    question = _QUESTION.pack(
        _QUESTION.size, _SOCK_DIAG_BY_FAMILY, _REQUEST, family, socket.IPPROTO_TCP, -1,
        local[1].to_bytes(2), remote[1].to_bytes(2), local[0].packed, remote[0].packed, 0, -1,
    )  # fmt: skip
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(question)
        answer = kernel.recv(4096, socket.MSG_DONTWAIT)
    kind, *entry = _ANSWER.unpack_from(answer.ljust(_ANSWER.size, b"\0"))
    return _Entry(*entry) if kind == _SOCK_DIAG_BY_FAMILY else None


def _search_tables(local: _End, remote: _End | None) -> _Entry | None:
    """Slower, and there also on a kernel without `sock_diag`."""
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for line in table.read_text().splitlines()[1:]:
            if f":{local[1]:04X} " not in line:
                continue
            row = line.split()
            ours, entry = _parse(row[1]), _Entry(int(row[3], 16), int(row[7]), int(row[9]))
            if remote is not None:
                if (ours, _parse(row[2])) == (local, remote):
                    return entry
            elif entry.state == _LISTEN and (ours == local or ours[0].is_unspecified):
                return entry
    return None


def _parse(text: str) -> _End:
    """The address is printed in words of the machine's byte order."""
    digits, _, port = text.partition(":")
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return _end((struct.pack(f"={len(words)}I", *words), int(port, 16)))
