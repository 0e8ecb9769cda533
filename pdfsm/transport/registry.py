"""One rank's transports, best first. All their memory is allocated here, before the host takes the rest."""

from __future__ import annotations

import ipaddress
import time
from collections.abc import Sequence

import msgspec
import torch

from pdfsm._config import Config
from pdfsm.transport import mooncake_engine
from pdfsm.transport.base import Copier, Registration, Transport, TransportError
from pdfsm.transport.cuda_ipc import CudaIpcTransport, DeviceRingTransport
from pdfsm.transport.ipc_handles import IpcUnavailable
from pdfsm.transport.memory import Block
from pdfsm.transport.mooncake import MooncakeTransport
from pdfsm.transport.shm import SharedMemoryTransport
from pdfsm.transport.staging import StagedTransport, staged_caps
from pdfsm.wire.messages import Caps, printable

# From this length on, a run costs less over TCP as a descriptor of its own than as part of a gather.
_MIN_UNSTAGED_RUN_BYTES = 512 << 10
_NO_POOL = "embeddings have no pool to share"


class TransportRegistry:
    def __init__(
        self,
        config: Config,
        ip: str,
        copier: Copier,
        device: torch.device,
        cache: Sequence[torch.Tensor],
        is_sender: bool,
    ) -> None:
        """`cache` is empty where each request brings its own tensors."""
        self.paths: list[Caps] = []
        self.transports: dict[str, Transport] = {}
        self.registrations: dict[str, Registration] = {}
        self._config, self._copier, self._device, self._is_sender = config, copier, device, is_sender
        try:
            self._add_local(cache)
            self._add_mooncake(ip, cache)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """For a start that fails. Otherwise the executor takes the registrations over."""
        while self.registrations:
            self.registrations.popitem()[1].fence()

    def _add(self, transport: Transport, unavailable_reason: str, registers: bool) -> None:
        path = transport.caps.path
        try:
            if registers and not unavailable_reason:
                self.registrations[path] = transport.register()
        except IpcUnavailable as error:
            unavailable_reason = str(error)
        if not unavailable_reason:
            self.transports[path] = transport
        self._list(transport.caps, unavailable_reason)

    def _list(self, caps: Caps, unavailable_reason: str) -> None:
        self.paths.append(msgspec.structs.replace(caps, unavailable_reason=printable(unavailable_reason)))

    def _add_local(self, cache: Sequence[torch.Tensor]) -> None:
        copier, device, staging_bytes = self._copier, self._device, self._config.staging_bytes
        off = "transport is 'mooncake'" if self._config.transport == "mooncake" else ""
        on_host = off or ("" if device.type == "cuda" else "the data is in host memory")
        self._add(
            CudaIpcTransport(copier, device, cache), on_host or ("" if cache else _NO_POOL), self._is_sender
        )
        self._add(DeviceRingTransport(copier, device, staging_bytes), on_host, not self._is_sender)
        self._add(SharedMemoryTransport(copier, device, staging_bytes), off, not self._is_sender)

    def _add_mooncake(self, ip: str, cache: Sequence[torch.Tensor]) -> None:
        config, host, on_gpu = self._config, self._config.advertise_host or ip, self._device.type == "cuda"
        off = no_direct = _mooncake_unavailable_reason(config, host)
        if not off and not cache:
            no_direct = _NO_POOL
        elif not off and not self._is_sender and config.mooncake_path != "direct":
            no_direct = "mooncake_path is 'staged'"
        elif not off and on_gpu and not getattr(mooncake_engine.load(), "SUPPORT_CUDA", False):
            no_direct = "the Mooncake wheel has no CUDA support"
        # An engine listens on all interfaces, so one that is likely to stay unused starts only on demand.
        is_needed = config.transport == "mooncake" or not ipaddress.ip_address(ip).is_loopback
        registers = is_needed and not self._is_sender
        direct = MooncakeTransport(host, config.rdma_device, [_extent(tensor) for tensor in cache])
        self._add(direct, no_direct, registers)
        if off:
            self._list(staged_caps(direct.caps, config.staging_bytes), off)
            return
        # A network card reads device memory; TCP needs it in pinned host memory.
        ring = Block.private(config.staging_bytes, self._device, on_device=config.rdma_device is not None)
        inner = MooncakeTransport(host, config.rdma_device, [(ring.address, ring.size_bytes)])
        run_bytes = None if on_gpu or config.rdma_device is not None else _MIN_UNSTAGED_RUN_BYTES
        staged = StagedTransport(inner, ring, self._copier, time.monotonic, run_bytes)
        self._add(staged, "", registers and bool(no_direct))


def _mooncake_unavailable_reason(config: Config, host: str) -> str:
    if config.transport == "local":
        return "transport is 'local'"
    if config.rdma_device is not None:
        present = mooncake_engine.rdma_devices()
        # Mooncake would take TCP without a word.
        if missing := set(config.rdma_device.split(",")) - set(present):
            raise ValueError(
                f"rdma_device {min(missing)!r} does not exist; this machine has {present or 'none'}"
            )
        if mooncake_engine.forces_tcp():
            raise ValueError("rdma_device is set, but MC_FORCE_TCP would make Mooncake take TCP: unset one")
    try:
        mooncake_engine.load(ipv6=":" in host)
    except TransportError as error:
        if config.transport == "mooncake":
            raise ImportError(f"transport='mooncake' was asked for, but {error}") from None
        return str(error)
    return ""


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size()
