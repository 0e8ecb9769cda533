"""Loads, starts and destroys Mooncake engines. `docs/transport_internals.md` explains each precaution."""

from __future__ import annotations

import contextlib
import ctypes
import functools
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
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from pdfsm import _ports
from pdfsm._config import is_loopback
from pdfsm.access.policy import Access
from pdfsm.transports import rdma_cards
from pdfsm.transports.base import TransportError
from pdfsm.transports.memory import merged_regions
from pdfsm.transports.mooncake import handshake as mooncake_handshake
from pdfsm.transports.mooncake import native as mooncake_native
from pdfsm.transports.mooncake import ports as mooncake_ports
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
_SPARE_DESCRIPTORS = 20
_ANSWER_TIMEOUT_S = 10.0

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


def rdma_calls() -> mooncake_native.Calls:
    return mooncake_native.bind(load(), tuple(WHEELS))


class Site(NamedTuple):
    """Where an engine stands."""

    ip: str = "127.0.0.1"
    """To listen on."""
    host: str = "127.0.0.1"
    """For peers to dial."""
    access: Access = Access()


class _FalseStart(TransportError):
    """Another engine may do better."""


class Engine:
    def __init__(self, site: Site, rdma_device: str | None, receives: bool = False) -> None:
        """An engine that `receives` takes no port of a fenced one, where old writes would reconnect."""
        self._site, self._rdma_device, self._receives = site, rdma_device, receives
        for attempts_left in reversed(range(_START_ATTEMPTS)):
            opened = self._start()
            try:
                self._confine(opened)
                return
            except BaseException as error:
                self._stop()
                if not (attempts_left and isinstance(error, _FalseStart)):
                    raise

    def register(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Only the batch call releases the GIL, and a card takes its time over each page."""
        addresses, sizes = zip(*merged_regions(ranges), strict=True)
        if code := self.native.batch_register_memory(addresses, sizes):
            problem = f"Mooncake refused to register {sum(sizes)} bytes, with code {code}"
            if self._rdma_device and (limit_bytes := rdma_cards.lockable_bytes()) is not None:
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
                _fenced_ports.extend(self._ports)
            self._stop()

    def _start(self) -> dict[int, int]:
        """Returns the descriptors that were opened meanwhile, with their ports. Some may be the host's."""
        host, cards = self._site.host, self._rdma_device
        self.native: Any = load().TransferEngine()
        with _starting:
            before = mooncake_ports.descriptors()
            try:
                _check_descriptors()
                if code := self.native.initialize(
                    host, "P2PHANDSHAKE", "rdma" if cards else "tcp", cards or _NO_CARD
                ):
                    raise RuntimeError(f"code {code}. Set MC_LOG_LEVEL=INFO to see why")
            except RuntimeError as error:
                self.native = None
                raise TransportError(f"Mooncake did not start on {host}: {error}") from None
            opened = dict(mooncake_ports.descriptors().items() - before.items())
        port = self.native.get_rpc_port()
        self.name, self._before, self._ports = format_addr((host, port)), before, {port}
        self._listener = mooncake_ports.listeners(opened).get(port)
        self._gate: mooncake_handshake.Gate | None = None
        self._seal: mooncake_ports.Seal | None = None
        own = "::1" if _is_ipv6() else "127.0.0.1", port
        self._dial: Callable[[float], socket.socket] = functools.partial(socket.create_connection, own)
        self.data_port = b""
        """On TCP, for `check_reach`."""
        return opened

    def _confine(self, opened: dict[int, int]) -> None:
        """Before anything is registered, the engine stops listening beyond its site."""
        if self._listener is None:
            raise _FalseStart("Mooncake's handshake port was not found: install a version that is tested")
        try:
            mooncake_ports.share_port(self._listener)
            # While it waits for this connection to end, its thread uses no listener.
            with self._dial(_ANSWER_TIMEOUT_S) as engine:
                about = mooncake_handshake.metadata(engine)
                if self._rdma_device:
                    self._confine_rdma(self._listener, about, self._rdma_device)
                else:
                    self._confine_tcp(self._listener, about, opened)
        except (OSError, ValueError) as error:
            raise _FalseStart(f"Mooncake's ports could not be kept to {self._site.ip}: {error}") from None
        _ports.listening.update(self._ports)
        avoided = [*reversed(_fenced_ports)][: (_port_range[1] - _port_range[0]) // 8]
        if self._receives and not self._ports.isdisjoint(avoided):
            raise _FalseStart("Mooncake keeps choosing the ports of fenced engines: widen port_range")

    def _confine_tcp(self, listener: int, about: dict[str, Any], opened: dict[int, int]) -> None:
        ip, data_port = self._site.ip, about.get("tcp_data_port", 0)
        # Now and then it starts without its listener for data.
        if about.get("protocol") != "tcp" or not (data := mooncake_ports.listeners(opened).get(data_port)):
            raise _FalseStart(
                "Mooncake did not take TCP, because of an MC_ variable or a wheel built for multi-node "
                "NVLink: start the process with MC_FORCE_TCP=1, or set rdma_device. Or port_range is full"
            )
        # Its thread does this once, maybe just now. If we copied or restored the old mode, it would hang.
        os.set_blocking(data, False)
        if mooncake_ports.can_exchange():
            mooncake_ports.exchange(listener, mooncake_ports.listen_beside(listener, ip))
            self._dial = functools.partial(socket.create_connection, (ip, self.native.get_rpc_port()))
            pollers = [each for each, port in opened.items() if port == mooncake_ports.NO_SOCKET]
            mooncake_ports.exchange(data, mooncake_ports.listen_beside(data, ip), pollers)
        elif is_loopback(ip):
            mooncake_ports.tie_to_loopback(listener)
            mooncake_ports.tie_to_loopback(data)
        else:
            text = f"Mooncake listens on every interface, as this kernel cannot keep it to {ip}"
            warnings.warn(text, stacklevel=1)
        self.data_port = data_port.to_bytes(2)
        self._ports.add(data_port)
        since = mooncake_ports.descriptors().items() - self._before.items()
        if any(port == data_port and each != data for each, port in since):
            raise _FalseStart("something keeps connecting to Mooncake's ports while it starts")

    def _confine_rdma(self, listener: int, about: dict[str, Any], cards: str) -> None:
        # It skips a card that it cannot open, and with none left it takes TCP.
        if about.get("protocol") != "rdma" or len(about.get("devices", ())) <= cards.count(","):
            raise TransportError(
                f"Mooncake cannot use all of rdma_device {cards!r}: install the card's driver for "
                "libibverbs (Debian's ibverbs-providers), or set MC_LOG_LEVEL=INFO to see why"
            )
        access = self._site.access
        with contextlib.ExitStack() as on_failure:
            outer = on_failure.enter_context(mooncake_ports.listen_beside(listener, self._site.ip))
            seal = self._seal = mooncake_ports.Seal(is_optional=access.insecure)
            mooncake_ports.exchange(listener, seal.listener)
            self._dial = seal.connect
            _ports.listening.add(seal.port)
            rdma_calls().disconnect_all(self.native)  # Until now, anyone could join a queue pair.
            self._gate = mooncake_handshake.Gate(outer, self.name, access, seal)
            on_failure.pop_all()

    def _stop(self) -> None:
        if self._gate is not None:
            self._gate.close()
        # The destructor holds the GIL until the engine's accept() times out, which would stall the
        # scheduler for up to a second. So shorten that timeout, and end the current wait with a request.
        if self._listener is not None:
            timeout = struct.pack("ll", 0, 1000)
            _libc.setsockopt(self._listener, socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout, len(timeout))
            with contextlib.suppress(OSError, ValueError), self._dial(1.0) as engine:
                mooncake_handshake.metadata(engine)
        _ports.listening.difference_update(self._ports, [self._seal.port] if self._seal else ())
        native, self.native, self._gate = self.native, None, None
        if self._rdma_device:
            rdma_calls().free(native)


def _is_ipv6() -> bool:
    return _loaded is not None and _loaded[1]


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
