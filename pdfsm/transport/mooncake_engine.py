"""Loads, starts and destroys Mooncake engines. `docs/transports.md` explains each precaution."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.metadata
import os
import re
import socket
import struct
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from pdfsm.transport.memory import TransportError
from pdfsm.wire.messages import format_addr

WHEELS = {
    "mooncake-transfer-engine-non-cuda": "cpu",
    "mooncake-transfer-engine": "cuda12",
    "mooncake-transfer-engine-cuda13": "cuda13",
}
OLDEST_SAFE = (0, 3, 12)
DEBIAN_PACKAGES = {
    "libibverbs": "libibverbs1",
    "libnuma": "libnuma1",
    "libcurl": "libcurl4",
    "libmlx5": "ibverbs-providers",
}
_DEFAULTS = {
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    "MC_TCP_ADMISSION_TIMEOUT_MS": "600000",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_LOG_LEVEL": "ERROR",
}
_HARMFUL = {"MC_TCP_PROTO": "turns off the acknowledgement of writes", "MC_LOG_DIR": "aborts the process"}
_START_ATTEMPTS = 8

# The engine reads the environment while it starts, and we find its sockets by what is new.
_starting = threading.Lock()
_fenced_ports: deque[int] = deque(maxlen=256)


def installed_wheels() -> dict[str, str]:
    wheels = {}
    for name in WHEELS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            wheels[name] = importlib.metadata.version(name)
    return wheels


def load(ipv6: bool = False) -> ModuleType:
    """Raises `TransportError`, naming what is missing and how to get it."""
    for name, harm in _HARMFUL.items():
        if name in os.environ:
            raise TransportError(f"{name} is set, which {harm}: unset it")
    if ipv6 and "MC_USE_IPV6" not in os.environ:
        if "mooncake.engine" in sys.modules:
            raise TransportError("Mooncake was loaded for IPv4: start the process with MC_USE_IPV6=1")
        os.environ["MC_USE_IPV6"] = "1"
    return _import()


@functools.cache
def _import() -> ModuleType:
    for name, version in installed_wheels().items():
        if tuple(map(int, re.findall(r"\d+", version)[:3])) < OLDEST_SAFE:
            raise TransportError(
                f"{name} {version} reports writes that have not landed: upgrade it to 0.3.13.post1"
            )
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    try:
        return importlib.import_module("mooncake.engine")
    except ModuleNotFoundError:
        extras = ", ".join(f"{name} (extra {extra})" for name, extra in WHEELS.items())
        raise TransportError(f"the Mooncake wheel is not installed: pip install one of {extras}") from None
    except ImportError as error:
        package = next((package for name, package in DEBIAN_PACKAGES.items() if name in str(error)), None)
        cure = f"install Debian's {package}" if package else "install the wheel that fits this machine's CUDA"
        raise TransportError(f"Mooncake cannot load ({error}): {cure}") from None


def forces_tcp() -> bool:
    """Whether the user has set it. We do too, but only while an engine starts."""
    with _starting:
        return "MC_FORCE_TCP" in os.environ


def rdma_devices() -> list[str]:
    return sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))


class Engine:
    def __init__(self, host: str, rdma_device: str | None, receives: bool = False) -> None:
        """An engine that `receives` takes no port of a fenced one, where old writes would reconnect."""
        for _ in range(_START_ATTEMPTS):
            self._start(host, rdma_device)
            if not receives or set(_fenced_ports).isdisjoint(self._listeners):
                self._receives = receives
                return
            self._stop()
        raise TransportError(
            "Mooncake keeps choosing the ports of fenced engines: widen MC_MIN_RPC_PORT to MC_MAX_RPC_PORT"
        )

    def register(self, ranges: Sequence[tuple[int, int]]) -> None:
        for address, size_bytes in ranges:
            if code := self.native.register_memory(address, size_bytes):
                raise TransportError(f"Mooncake refused to register {size_bytes} bytes, with code {code}")

    def destroy(self) -> None:
        if self._receives:
            _fenced_ports.extend(self._listeners)
        self._stop()

    def _start(self, host: str, rdma_device: str | None) -> None:
        self.native: Any = load().TransferEngine()
        with _starting, _environment({} if rdma_device else {"MC_FORCE_TCP": "1"}):
            before = _listeners()
            code = self.native.initialize(
                host, "P2PHANDSHAKE", "rdma" if rdma_device else "tcp", rdma_device or ""
            )
            self._listeners = {port: number for port, number in _listeners().items() if port not in before}
        if code:
            raise TransportError(
                f"Mooncake did not start on {host}, with code {code}: set MC_LOG_LEVEL=INFO to see why"
            )
        self.name = format_addr((host, self.native.get_rpc_port()))

    def _stop(self) -> None:
        # The destructor holds the GIL until the engine's accept() times out, which would stall the
        # scheduler for up to a second. So shorten that timeout, and end the current wait with a probe.
        descriptor = self._listeners.get(self.native.get_rpc_port())
        if descriptor is not None:
            with socket.socket(fileno=os.dup(descriptor)) as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 1000))
                host = "::1" if listener.family == socket.AF_INET6 else "127.0.0.1"
            self.native.send_probe(format_addr((host, self.native.get_rpc_port())))
        self.native = None


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    added = settings.keys() - os.environ.keys()
    os.environ.update({name: settings[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _listeners() -> dict[int, int]:
    """This process's listening TCP sockets: the descriptor for each port."""
    ports = {}
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/self/net/{table}") as rows:
            next(rows)
            for row in map(str.split, rows):
                if row[3] != "0A":
                    break  # The kernel lists the listening sockets first.
                ports[f"socket:[{row[9]}]"] = int(row[1].rpartition(":")[2], 16)
    found = {}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError, KeyError):
            found[ports[os.readlink(f"/proc/self/fd/{number}")]] = int(number)
    return found
