"""Hands open files to other processes of this machine, also to those in another container of a pod.

They go through an abstract Unix socket, which has no name in any directory and dies with its process. Anyone
in the network namespace can reach it, so it serves only its own user, and each end proves that it knows
the files' secret name.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Generator
from pathlib import Path

from pdfsm.transports.base import TransportError

REACH = "machine (with one user and network namespace)"
_PREFIX = "\0pdfsm-"
_QUESTION = struct.Struct("=32sIB")
"""The asker's proof, the first file, and how many."""
_CREDENTIALS = struct.Struct("iII")
"""The asker's process, user and group, from the kernel."""
_FILES_AT_ONCE = 32
_PROBE_INTERVAL_S = 0.1
_MAX_ANSWER_BYTES = 1024


def reach() -> str:
    """Equal for two processes that can share files."""
    return _namespaces("net")


def machine() -> str:
    """Equal for two processes that see each other."""
    return _namespaces("pid")


def _namespaces(kind: str) -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        spaces = (os.readlink(f"/proc/thread-self/ns/{each}") for each in (kind, "user"))
        return " ".join([boot, *spaces, str(os.geteuid())])
    except OSError:
        return secrets.token_hex(16)


class Share:
    """Serves whoever has `name`, from a thread of its own, until it is closed."""

    def __init__(self, open_file: Callable[[int], int]) -> None:
        """`open_file` makes a new descriptor for the file of that number."""
        address, self._password, self._proof = (secrets.token_hex(16) for _ in range(3))
        self.name, self._address = f"{address}/{self._password}/{self._proof}", _PREFIX + address
        self._open_file, self._is_closed, self._serving = open_file, False, threading.RLock()
        try:
            with contextlib.ExitStack() as on_failure:
                self._socket = on_failure.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
                self._socket.bind(self._address)
                self._thread = threading.Thread(target=self._serve, name="pdfsm-share", daemon=True)
                self._thread.start()
                on_failure.pop_all()
        except (OSError, RuntimeError) as error:
            raise TransportError(f"memory cannot be shared: {error}") from None

    def close(self) -> None:
        """Afterwards no file is opened."""
        with self._serving:
            self._is_closed = True
        with contextlib.suppress(OSError):  # If its queue is full, it is about to wake anyway.
            self._socket.sendto(b"", socket.MSG_DONTWAIT, self._address)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_PROBE_INTERVAL_S * 10)

    def _serve(self) -> None:
        with self._socket:
            while not self._is_closed:
                # There is room for nothing but the credentials, so the kernel drops any files.
                room = socket.CMSG_LEN(_CREDENTIALS.size)
                question, attached, _, asker = self._socket.recvmsg(_QUESTION.size, room)
                users = [_CREDENTIALS.unpack(data)[1] for _, _, data in attached]
                if len(question) == _QUESTION.size and asker and users == [os.geteuid()]:
                    password, first, count = _QUESTION.unpack(question)
                    if hmac.compare_digest(password, self._password.encode()):
                        self._answer(asker, range(first, first + min(count, _FILES_AT_ONCE)))

    def _answer(self, asker: bytes, numbers: range) -> None:
        files, problem = [], ""
        with self._serving, contextlib.ExitStack() as opened:
            try:
                for number in () if self._is_closed else numbers:
                    files.append(self._open_file(number))
                    opened.callback(os.close, files[-1])
            except (OSError, RuntimeError, IndexError) as error:
                files, problem = [], str(error)
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(files)}i", *files))]
            with contextlib.suppress(OSError):
                self._socket.sendmsg([(self._proof + problem).encode()], rights, socket.MSG_DONTWAIT, asker)


def fetch(name: str, count: int, timeout_s: float) -> Generator[int, None, None]:
    """The first `count` files of a `Share`. Each is closed after its turn. Raises `TransportError`."""
    try:
        address, password, proof = name.split("/")
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as asker:
            asker.bind(_PREFIX + secrets.token_hex(16))
            asker.connect(_PREFIX + address)
            for first in range(0, count, _FILES_AT_ONCE):
                wanted = min(count - first, _FILES_AT_ONCE)
                answer, files = _ask(asker, _QUESTION.pack(password.encode(), first, wanted), timeout_s)
                try:
                    if not proof or not hmac.compare_digest(answer[: len(proof)], proof.encode()):
                        raise ValueError("another process has answered in its place")
                    if len(files) != wanted:
                        problem = answer[len(proof) :].decode(errors="replace")
                        raise ValueError(problem or "it has been closed, or `ulimit -n` is reached here")
                    yield from files
                finally:
                    for each in files:
                        os.close(each)
    except ConnectionError:
        raise TransportError("it has been closed") from None
    except (OSError, ValueError) as error:
        raise TransportError(str(error)) from None


def _ask(asker: socket.socket, question: bytes, timeout_s: float) -> tuple[bytes, list[int]]:
    asker.settimeout(timeout_s)
    asker.send(question)
    asker.settimeout(_PROBE_INTERVAL_S)
    for _ in range(max(1, round(timeout_s / _PROBE_INTERVAL_S))):
        try:
            return socket.recv_fds(asker, _MAX_ANSWER_BYTES, _FILES_AT_ONCE)[:2]
        except TimeoutError:
            with contextlib.suppress(TimeoutError):
                asker.send(b"")  # Only sending shows that the other end is gone.
    raise TimeoutError(f"its process has not answered for {timeout_s:g} s")
