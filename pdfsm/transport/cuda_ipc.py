"""Between GPUs of one machine, through CUDA IPC: read the sender's cache, or stage in the receiver's GPU."""

from __future__ import annotations

import secrets
import time
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from pdfsm.layout.plan import Plan
from pdfsm.transport.base import Connection, Copier, Handle, Registration, Transport, TransportError
from pdfsm.transport.ipc_handles import ImportedMemory, export_memory
from pdfsm.transport.memory import Block, SharedFile, map_shared
from pdfsm.transport.shm import RingConnection, local_caps
from pdfsm.wire.messages import Descriptor

_MAX_TRANSFER_BYTES = 512 << 20
_WORD_BYTES = 8
_UNMAP_TIMEOUT_S = 5.0
# The driver counts other processes' mappings of a ring, but a sender in this one has none.
_own_rings: weakref.WeakValueDictionary[str, Block] = weakref.WeakValueDictionary()


class CudaIpcTransport(Transport):
    """The receiver reads the sender's cache with one kernel."""

    def __init__(self, copier: Copier, device: torch.device, cache: Sequence[torch.Tensor]) -> None:
        self.caps = local_caps("cuda_ipc", "read", _MAX_TRANSFER_BYTES, 4)
        self._copier, self._device, self._cache = copier, device, cache

    def register(self) -> Registration:
        return _ExportedCache(export_memory(self._device, [tensor.data_ptr() for tensor in self._cache]))

    def connect(self, descriptor: Descriptor) -> Connection:
        return _ImportedCache(self._copier, self._device, descriptor)


class _ExportedCache(Registration):
    """Beside the cache, a shared file counts the stopped requests. Whoever maps the cache maps that too."""

    def __init__(self, handles: bytes) -> None:
        self._file = SharedFile(_WORD_BYTES)
        self._stops = memoryview(map_shared(self._file.name, _WORD_BYTES)).cast("Q")
        self.descriptor = Descriptor(self._file.name, data=handles)

    def publish_stops(self, count: int) -> None:
        self._stops[0] = count

    def fence(self) -> None:
        """Waits until the receivers have unmapped the cache, so that the host may free it."""
        self._stops[0] = 1 << 62
        deadline = time.monotonic() + _UNMAP_TIMEOUT_S
        while not self._file.shut_out_users():
            if time.monotonic() > deadline:
                raise TransportError("a frozen receiver maps the cache, which stays allocated until it ends")
            time.sleep(0.001)
        self._file.close()


class _Imported(Connection):
    def __init__(self, copier: Copier, device: torch.device, descriptor: Descriptor) -> None:
        self._copier, self._memory = copier, ImportedMemory(descriptor.data, device)
        self.addresses = np.array(self._memory.addresses, np.int64)
        self.sizes = np.array(self._memory.room_bytes, np.int64)

    def submit(self, plan: Plan) -> Handle:
        return self._copier.start(plan)

    def close(self) -> None:
        self._memory.close()


class _ImportedCache(_Imported):
    def __init__(self, copier: Copier, device: torch.device, descriptor: Descriptor) -> None:
        self._stops = memoryview(map_shared(descriptor.name, _WORD_BYTES, is_user=True)).cast("Q")
        super().__init__(copier, device, descriptor)

    def stops(self) -> int:
        return self._stops[0]

    def close(self) -> None:
        super().close()
        self._stops.release()


class DeviceRingTransport(Transport):
    """For a cache without an IPC handle, and for embeddings. The ring has one, whatever torch's allocator."""

    def __init__(self, copier: Copier, device: torch.device, staging_bytes: int) -> None:
        self.caps = local_caps("device_ring", "staged", _MAX_TRANSFER_BYTES, 2)
        self._copier, self._device, self._staging_bytes = copier, device, staging_bytes

    def register(self) -> Registration:
        return _DeviceRing(Block.private(self._staging_bytes, self._device, on_device=True), self._device)

    def connect(self, descriptor: Descriptor) -> Connection:
        if (ring := _own_rings.get(descriptor.name)) is not None:
            return RingConnection(self._copier, ring)
        return _Imported(self._copier, self._device, descriptor)


class _DeviceRing(Registration):
    def __init__(self, ring: Block, device: torch.device) -> None:
        self.address, self._ring = ring.address, ring
        self.descriptor = Descriptor(secrets.token_hex(16), data=export_memory(device, [ring.address]))
        _own_rings[self.descriptor.name] = ring

    def fence(self) -> None:
        """A frozen sender keeps the old ring mapped, so the next one is new memory."""
