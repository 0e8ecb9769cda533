"""What `transport_options` and UCX's variables say, and the backend settings that make each mode safe."""

from __future__ import annotations

import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path
from typing import Literal

import msgspec

from pdfsm._config import is_loopback
from pdfsm.access.policy import INSECURE_CURE
from pdfsm.transports import rdma_cards
from pdfsm.transports.nixl.agent import Backend
from pdfsm.transports.setup import Setup
from pdfsm.transports.sharing import machine

_GET_INTERFACE_ADDRESS = 0x8915
_CARDS = Path("/sys/class/infiniband")
_UCX = {
    # A peer that does not answer must not hold up the others.
    "TCP_CONN_NB": "y",
    # NIXL's thread and ours share the worker, and whichever waits must not spin.
    "USE_MT_MUTEX": "y",
}
_NO = ("n", "no", "0", "off")


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Each is described in `docs/nixl.md`."""

    mode: Literal["auto", "read", "write", "staged"] = "auto"
    devices: str | None = None
    shared_memory: bool = True
    ring: Literal["auto", "host", "device"] = "auto"
    backend: str = "UCX"
    backend_params: dict[str, str] = {}


class Settings:
    """Raises `ValueError` for options that are wrong, or that the environment would overrule."""

    def __init__(self, setup: Setup) -> None:
        try:
            self.options = options = msgspec.convert(dict(setup.config.transport_options), Options)
        except msgspec.ValidationError as error:
            known = ", ".join(Options.__struct_fields__)
            raise ValueError(f"transport_options is wrong: {error}. NIXL takes {known}") from None
        self._setup, self.is_ucx = setup, options.backend == "UCX"
        if not self.is_ucx and (options.devices or not options.shared_memory):
            raise ValueError(f"devices and shared_memory are UCX's: give {options.backend} backend_params")
        if self.is_ucx and (taken := {"engine_config", "device_list"} & options.backend_params.keys()):
            raise ValueError(f"pdfsm sets {min(taken)} itself: use devices, or UCX's variables")
        if not options.shared_memory and "UCX_SHM_DEVICES" in os.environ:
            raise ValueError("shared_memory is False, but UCX_SHM_DEVICES would overrule that: unset it")
        if not is_loopback(setup.ip):
            _require_insecure(setup, f"host {setup.ip}")
        self.devices = _devices(setup, options) if self.is_ucx else []
        if self.devices != ["lo"]:
            _require_insecure(setup, ", ".join(self.devices) or f"its backend {options.backend}")
        is_rdma = any(":" in device for device in self.devices)
        self.network = options.backend if not self.is_ucx else "RDMA" if is_rdma else "TCP"
        self.is_on_gpu = setup.device.type == "cuda"
        self.is_loopback = self.is_ucx and self.devices == ["lo"]
        is_allowed = _allows("cuda_ipc", "cuda") if self.is_on_gpu else _has_cma()
        shares = self.is_ucx and options.shared_memory and is_allowed
        self.local = ("CUDA IPC" if self.is_on_gpu else "CMA") if shares else ""
        """What carries the bytes within one machine, unless the network does."""

    @property
    def has_ring_on_device(self) -> bool:
        if self.options.ring != "auto":
            return self.is_on_gpu and self.options.ring == "device"
        return self.is_on_gpu and (self.network != "TCP" or (self.is_loopback and bool(self.local)))

    def carrier(self, mode: str) -> str:
        """Between any two ranks that can take the mode at all."""
        is_local_only = (mode, self.network) == ("read", "TCP") or (
            self._writes_device(mode) and self._stays_local(mode)
        )
        return self.local if is_local_only and self.local else self.network

    def near_carrier(self, mode: str) -> str:
        """Between two ranks with the same `neighbourhood`, if it is not the network."""
        if mode == "write" or not (self.is_ucx and self.options.shared_memory):
            return ""
        if mode == "staged" and not self.has_ring_on_device:
            return "CMA" if _has_cma() else ""
        return self.local

    def why_unsafe(self, mode: str) -> str:
        if mode == "write" and self.is_ucx and "UCX_SHM_DEVICES" in os.environ:
            return "UCX_SHM_DEVICES is set, and nothing stops a write through shared memory"
        if self._writes_device(mode) and self.network == "TCP" and not self._stays_local(mode):
            return "a sender that dies during a write into GPU memory over TCP crashes the receiver"
        if mode == "read" and self.is_ucx:
            crash = "a reader that dies during a read over TCP crashes the sender"
            if self.network == "TCP" and not self.local:
                return crash
            if os.environ.get("UCX_PROTO_EMULATION_ENABLE", "n").lower() not in _NO:
                return f"UCX_PROTO_EMULATION_ENABLE is set, and {crash}"
            if os.environ.get("UCX_PROTO_ENABLE", "y").lower() in _NO:
                return f"UCX_PROTO_ENABLE is off, and {crash}"
        return ""

    def backend(self, mode: str) -> Backend:
        params, config = dict(self.options.backend_params), dict(_UCX)
        if not self.is_ucx:
            return Backend(self.options.backend, params)
        if mode == "read" or self._writes_device(mode):
            # UCX would emulate these in the other process, which crashes if it answers one that is gone.
            config["PROTO_EMULATION_ENABLE"] = "n"
        if mode == "read" and self.is_on_gpu:  # By default UCX does so only where there is NVLink.
            config["CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"
        if mode == "write" or not self.options.shared_memory:
            # With CMA or CUDA IPC the writer stores into the pages itself, so no fence could stop it.
            config["SHM_DEVICES"] = ""
        if len(self.devices) == 1:
            config["NET_DEVICES"] = self.devices[0]
        elif "UCX_NET_DEVICES" not in os.environ:
            params["device_list"] = ", ".join(device.removesuffix(":1") for device in self.devices)
        if ":" in self._setup.ip:
            config["TCP_AF_PRIO"] = "inet6"
        if self._setup.config.port_range is not None:
            config["TCP_PORT_RANGE"] = "{}-{}".format(*self._setup.config.port_range)
        params["engine_config"] = ",".join(f"{key}={value}" for key, value in config.items())
        return Backend("UCX", params)

    def _writes_device(self, mode: str) -> bool:
        return {"write": self.is_on_gpu, "staged": self.has_ring_on_device}.get(mode, False)

    def _stays_local(self, mode: str) -> bool:
        return mode == "staged" and self.is_loopback and bool(self.local)


def neighbourhood() -> str:
    """UCX copies directly only between processes that see each other, and share their IPC namespace too."""
    return f"{machine()} {os.path.realpath('/proc/self/ns/ipc').rpartition('/')[2]}"


def _has_cma() -> bool:
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    return _allows("cma", "sm", "shm") and not (scope.exists() and scope.read_text().strip() == "3")


def _require_insecure(setup: Setup, place: str) -> None:
    if not setup.config.insecure:
        raise ValueError(
            f"NIXL cannot check a secret, and would listen beyond loopback, on {place}. Use "
            f"transport='auto' (PDFSM_TRANSPORT), or {INSECURE_CURE}"
        )


def _devices(setup: Setup, options: Options) -> list[str]:
    """Left to itself, UCX listens on every interface, and takes TCP in silence where RDMA fails."""
    rdma_device, cards = setup.config.rdma_device, None
    if rdma_device is not None:
        cards = ",".join(f"{card}:1" for card in rdma_cards.choose(rdma_device, setup.device))
    variable = os.environ.get("UCX_NET_DEVICES")
    given = {"devices": options.devices, "rdma_device": cards, "UCX_NET_DEVICES": variable}
    given = {name: value for name, value in given.items() if value}
    if len(set(given.values())) > 1:
        raise ValueError(f"{' and '.join(given)} name different devices: set only one")
    source, names = next(iter(given.items()), ("", None))
    if names is None:
        if not is_loopback(setup.ip):
            rdma_cards.warn_if_unused()
        return [_interface(setup.ip)]
    interfaces = [name for _, name in socket.if_nameindex()]
    ports = [f"{port.parts[-3]}:{port.name}" for port in sorted(_CARDS.glob("*/ports/*"))]
    devices = names.split(",")
    if missing := [device for device in devices if device not in interfaces + ports]:
        raise ValueError(f"{source} names {missing[0]!r}: use some of {', '.join(ports + interfaces)}")
    if len({device in ports for device in devices}) > 1:
        raise ValueError(f"{source} mixes RDMA ports and interfaces, so UCX could take TCP in silence")
    if len(devices) > 1 and not variable and not all(device.endswith(":1") for device in devices):
        raise ValueError(f"NIXL takes several devices only at port 1: put {names} in UCX_NET_DEVICES")
    return devices


def _interface(ip: str) -> str:
    address = ipaddress.ip_address(ip)
    if address.is_loopback:
        return "lo"
    if address.version == 6:
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            if line.startswith(address.packed.hex()):
                return line.split()[-1]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as unbound:
        for _, name in socket.if_nameindex():
            try:
                answer = fcntl.ioctl(unbound, _GET_INTERFACE_ADDRESS, struct.pack("40s", name.encode()))
            except OSError:  # It has no address.
                continue
            if answer[20:24] == address.packed:
                return name
    raise ValueError(f"no interface has the address {ip}, so name UCX's in transport_options['devices']")


def _allows(*names: str) -> bool:
    """Whether `UCX_TLS` lets UCX take the transport that has these names."""
    variable = os.environ.get("UCX_TLS", "all")
    is_listed = bool({"all", *names} & set(variable.removeprefix("^").split(",")))
    return is_listed != variable.startswith("^")
