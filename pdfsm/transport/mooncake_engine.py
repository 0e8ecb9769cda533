"""Loads, starts and destroys Mooncake engines. `docs/transports.md` explains each precaution."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import importlib
import importlib.metadata
import mmap
import os
import re
import secrets
import socket
import struct
import sys
import threading
from collections import deque
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from pdfsm import _ports
from pdfsm.transport import mooncake_native, rdma_cards
from pdfsm.transport.base import TransportError
from pdfsm.transport.memory import merged_regions
from pdfsm.wire.messages import format_addr

WHEELS = {
    "mooncake-transfer-engine-non-cuda": "cpu",
    "mooncake-transfer-engine": "cuda12",
    "mooncake-transfer-engine-cuda13": "cuda13",
}
OLDEST_SAFE = (0, 3, 12)
NO_BATCH = (0, (1 << 64) - 1)
DEBIAN_PACKAGES = {
    "libibverbs": "libibverbs1",
    "libnuma": "libnuma1",
    "libcurl": "libcurl4",
    "libmlx5": "ibverbs-providers",
}
# These stay in the environment. Every engine reads the limits when it starts, and from Mooncake 0.3.14 on
# it is the first engine, and not the import, that reads the log level and MC_USE_IPV6.
_DEFAULTS = {
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    "MC_TCP_ADMISSION_TIMEOUT_MS": "600000",
    "MC_LOG_LEVEL": "ERROR",
}
_POOLS_BY_DEFAULT = (0, 3, 13)
_HARMFUL = {"MC_TCP_PROTO": "turns off the acknowledgement of writes", "MC_LOG_DIR": "aborts the process"}
_RULE_OUT_RDMA = ("MC_FORCE_TCP", "MC_FORCE_MNNVL", "MC_INTRANODE_NVLINK", "MC_USE_TENT", "MC_USE_TEV1")
# Mooncake ignores the protocol argument, and takes TCP when its device filter leaves no card.
_NO_CARD = "pdfsm-no-card"
_START_ATTEMPTS = 8
# An engine takes six to start, and leaks one if it runs out halfway.
_SPARE_DESCRIPTORS = 16
_FREE_DESCRIPTORS_SCANNED = 256

# These calls keep the GIL. Regaining it from a busy host would take 5 ms for each.
_libc = ctypes.PyDLL(None, use_errno=True)
# We find an engine's sockets by what is new.
_starting = threading.Lock()
_loading = threading.Lock()
_loaded: tuple[ModuleType, bool] | None = None
"""The module, and whether it speaks IPv6."""
_fenced_ports: deque[int] = deque(maxlen=256)
_port_range = 15000, 17000
_LOWEST_EPHEMERAL_PORT, _HIGHEST_EPHEMERAL_PORT = 32768, 60999
_REACH_TIMEOUT_S = 8.0  # Three lost handshakes.


def installed_wheels() -> dict[str, str]:
    wheels = {}
    for name in WHEELS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            wheels[name] = importlib.metadata.version(name)
    return wheels


def load(ipv6: bool = False) -> ModuleType:
    """Raises `TransportError`, naming what is missing. After one success it leaves the environment alone."""
    global _loaded
    for name, harm in _HARMFUL.items():
        if name in os.environ:
            raise TransportError(f"{name} is set, which {harm}: unset it")
    with _loading:
        if _loaded is None:
            use_ipv6 = "MC_USE_IPV6" in os.environ or (ipv6 and "mooncake.engine" not in sys.modules)
            _loaded = _import(use_ipv6), use_ipv6
    if ipv6 and not _loaded[1]:
        raise TransportError("Mooncake was loaded for IPv4: start the process with MC_USE_IPV6=1")
    return _loaded[0]


def _import(ipv6: bool) -> ModuleType:
    defaults = _DEFAULTS | ({"MC_USE_IPV6": "1"} if ipv6 else {})
    for name, version in installed_wheels().items():
        numbers = tuple(map(int, re.findall(r"\d+", version)[:3]))
        if numbers < OLDEST_SAFE:
            raise TransportError(
                f"{name} {version} reports writes that have not landed: upgrade it to 0.3.13.post1"
            )
        if numbers < _POOLS_BY_DEFAULT:
            defaults["MC_TCP_ENABLE_CONNECTION_POOL"] = "1"
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        module = importlib.import_module("mooncake.engine")
        added.clear()
        return module
    except ModuleNotFoundError:
        extras = ", ".join(f"{name} (extra {extra})" for name, extra in WHEELS.items())
        raise TransportError(f"the Mooncake wheel is not installed: pip install one of {extras}") from None
    except ImportError as error:
        package = next((package for name, package in DEBIAN_PACKAGES.items() if name in str(error)), None)
        cure = f"install Debian's {package}" if package else "install the wheel that fits this machine's CUDA"
        raise TransportError(f"Mooncake cannot load ({error}): {cure}") from None
    finally:
        for name in added:  # Only after a failure.
            del os.environ[name]


def keep_within(port_range: _ports.PortRange) -> None:
    """Mooncake reads its range once in a process, so this comes before `load`."""
    global _port_range
    low, high = port_range
    if high >= _LOWEST_EPHEMERAL_PORT and low <= _HIGHEST_EPHEMERAL_PORT:
        raise ValueError(
            f"Mooncake takes no port_range that overlaps {_LOWEST_EPHEMERAL_PORT}-{_HIGHEST_EPHEMERAL_PORT}"
        )
    wanted = {"MC_MIN_RPC_PORT": str(low), "MC_MAX_RPC_PORT": str(high)}
    if not wanted.items() <= os.environ.items():
        if "mooncake.engine" in sys.modules:
            cure = " ".join(f"{name}={value}" for name, value in wanted.items())
            raise ValueError(
                f"Mooncake was loaded before it knew of port_range: start the process with {cure}"
            )
        os.environ.update(wanted)
    _port_range = port_range


def variable_against_rdma() -> str | None:
    """One that is set, and makes Mooncake take another transport without a word."""
    return next((name for name in _RULE_OUT_RDMA if name in os.environ), None)


def supports_cuda() -> bool:
    return bool(getattr(load(), "SUPPORT_CUDA", False))


class Engine:
    def __init__(self, host: str, rdma_device: str | None, receives: bool = False) -> None:
        """An engine that `receives` takes no port of a fenced one, where old writes would reconnect."""
        self._receives, self._is_rdma = receives, bool(rdma_device)
        for _ in range(_START_ATTEMPTS):
            self._start(host, rdma_device)
            avoided = [*reversed(_fenced_ports)][: (_port_range[1] - _port_range[0]) // 8]
            # TCP has a listener for handshakes and one for data. Now and then it starts with only one.
            if not rdma_device and len(self._listeners) < 2:
                problem = (
                    "Mooncake did not take TCP, because of an MC_ variable or a wheel built for multi-node "
                    "NVLink: start the process with MC_FORCE_TCP=1, or set rdma_device. Or port_range is full"
                )
            elif receives and not set(avoided).isdisjoint(self._listeners):
                problem = "Mooncake keeps choosing the ports of fenced engines: widen port_range"
            else:
                return
            self._stop()
        raise TransportError(problem)

    @property
    def data_port(self) -> bytes:
        """For `check_reach`. It is unknown if the host opened a port at the same time."""
        ports = sorted(self._listeners.keys() - {self.native.get_rpc_port()})
        return ports[0].to_bytes(2) if len(ports) == 1 else b""

    def register(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Only the batch call releases the GIL, and a card takes its time over each page."""
        addresses, sizes = zip(*merged_regions(ranges), strict=True)
        if code := self.native.batch_register_memory(addresses, sizes):
            problem = f"Mooncake refused to register {sum(sizes)} bytes, with code {code}"
            if self._is_rdma and (limit_bytes := rdma_cards.lockable_bytes()) is not None:
                problem += f". At most {limit_bytes} bytes may be locked: {rdma_cards.MEMLOCK_CURE}"
            raise TransportError(problem)

    def sign(self) -> bytes:
        """Returns a token that tells this engine from any later one on its port: the name of a buffer."""
        token = f"pdfsm-{secrets.token_hex(8)}"
        # A page of its own, because libibverbs may withhold a registered page from forked children.
        self._signature = ctypes.c_char.from_buffer(mmap.mmap(-1, 1, flags=mmap.MAP_PRIVATE))
        if code := self.native.batch_register_memory([ctypes.addressof(self._signature)], [1], token):
            raise TransportError(f"Mooncake refused to register a byte, with code {code}")
        return token.encode()

    def connect(self, target: str) -> None:
        """The first contact, after which no submit to `target` blocks.

        If `target` is frozen this takes 60 s, without the GIL, and so does every submit of this engine.
        """
        native = self.native
        if native is None or native.batch_transfer_sync_write(target, [], [], []):
            raise TransportError(f"Mooncake cannot reach {target}")

    def destroy(self) -> None:
        if self.native is not None:
            if self._receives:
                _fenced_ports.extend(self._listeners)
            self._stop()

    def _start(self, host: str, rdma_device: str | None) -> None:
        self.native: Any = load().TransferEngine()
        with _starting:
            before = _listeners()
            try:
                _check_descriptors()
                protocol = "rdma" if rdma_device else "tcp"
                if code := self.native.initialize(host, "P2PHANDSHAKE", protocol, rdma_device or _NO_CARD):
                    raise RuntimeError(f"code {code}. Set MC_LOG_LEVEL=INFO to see why")
            except RuntimeError as error:
                self.native = None
                raise TransportError(f"Mooncake did not start on {host}: {error}") from None
            self._listeners = {port: each for port, each in _listeners().items() if port not in before}
        _ports.listening.update(self._listeners)
        for descriptor, _ in self._listeners.values():
            os.set_inheritable(descriptor, False)
        self.name = format_addr((host, self.native.get_rpc_port()))
        if rdma_device and mooncake_native.bind(load()).count_cards(self.native) <= rdma_device.count(","):
            self._stop()  # It skips a card that it cannot open, and with none left it takes TCP.
            raise TransportError(
                f"Mooncake cannot use all of rdma_device {rdma_device!r}: install the card's driver for "
                "libibverbs (Debian's ibverbs-providers), or set MC_LOG_LEVEL=INFO to see why"
            )

    def _stop(self) -> None:
        # The destructor holds the GIL until the engine's accept() times out, which would stall the
        # scheduler for up to a second. So shorten that timeout, and end the current wait with a probe.
        # Other new listeners may be the host's, so touch only the one at the port that the engine names.
        port = self.native.get_rpc_port()
        if port in self._listeners:
            (descriptor, family), timeout = self._listeners[port], struct.pack("ll", 0, 1000)
            _libc.setsockopt(descriptor, socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout, len(timeout))
            self.native.send_probe(format_addr(("::1" if family == socket.AF_INET6 else "127.0.0.1", port)))
        _ports.listening.difference_update(self._listeners)
        native, self.native = self.native, None
        if self._is_rdma:
            mooncake_native.bind(load()).free(native)


def check_reach(target: str, data_port: bytes) -> None:
    """Mooncake names neither port when a firewall drops its packets, and takes a minute to give up."""
    host, _, port = target.rpartition(":")
    for number in (int.from_bytes(data_port), port) if len(data_port) == 2 else ():
        try:
            socket.create_connection((host.strip("[]"), int(number)), _REACH_TIMEOUT_S).close()
        except (OSError, ValueError) as error:
            cure = "Check the firewall, advertise_host and port_range"
            raise TransportError(f"Mooncake cannot reach {host}:{number}: {error}. {cure}") from None


def _check_descriptors() -> None:
    spare = [_libc.eventfd(0, os.EFD_CLOEXEC) for _ in range(_SPARE_DESCRIPTORS)]
    for descriptor in set(spare) - {-1}:
        _libc.close(descriptor)
    if -1 in spare:
        raise RuntimeError("this process has too many open files. Raise `ulimit -n`")


def _listeners() -> dict[int, tuple[int, int]]:
    """The descriptor and family for each listening TCP port. New descriptors take the lowest free numbers."""
    found, descriptor, free = {}, -1, 0
    value, size = ctypes.c_int(), ctypes.c_uint(ctypes.sizeof(ctypes.c_int))
    query = socket.SOL_SOCKET, socket.SO_ACCEPTCONN, ctypes.byref(value), ctypes.byref(size)
    while free < _FREE_DESCRIPTORS_SCANNED:
        descriptor += 1
        if _libc.getsockopt(descriptor, *query):
            free += ctypes.get_errno() == errno.EBADF
        elif value.value:
            address = ctypes.create_string_buffer(4)  # The family and the port.
            _libc.getsockname(descriptor, address, ctypes.byref(ctypes.c_uint(len(address))))
            family = int.from_bytes(address.raw[:2], sys.byteorder)
            if family in (socket.AF_INET, socket.AF_INET6):
                found[int.from_bytes(address.raw[2:])] = descriptor, family
    return found
