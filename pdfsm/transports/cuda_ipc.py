"""Between GPUs of one machine, through CUDA IPC: read the sender's cache, or stage in the receiver's GPU."""

from __future__ import annotations

import time
import weakref

import msgspec
import numpy as np
import torch

from pdfsm.kernels.cuda_driver import CudaError
from pdfsm.layout.plan import Plan
from pdfsm.transports.base import Connection, Handle, Registration, Transport, TransportError
from pdfsm.transports.ipc_handles import ExportedMemory, ImportedMemory
from pdfsm.transports.memory import Block, SharedFile, map_shared
from pdfsm.transports.setup import NO_POOL, Setup, ring_bytes, unavailable
from pdfsm.transports.shm import RingConnection, local_caps, patience_s, why_not_local
from pdfsm.wire.messages import Caps, Descriptor

_MAX_TRANSFER_BYTES = 512 << 20
LOCAL_GBPS = 400
"""What the ring between two GPUs is sized for."""
_WORD_BYTES = 8
_UNMAP_TIMEOUT_S = 5.0
# The driver counts other processes' mappings of a ring, but a sender in this one has none.
_own_rings: weakref.WeakValueDictionary[str, Block] = weakref.WeakValueDictionary()


def cuda_ipc_paths(setup: Setup) -> list[Transport | Caps]:
    no_ring = why_not_local(setup) or ("" if setup.device.type == "cuda" else "the data is in host memory")
    no_read = no_ring or ("" if setup.cache else NO_POOL)
    paths = ((CudaIpcTransport(setup), no_read), (DeviceRingTransport(setup), no_ring))
    return [unavailable(transport.caps, why) if why else transport for transport, why in paths]


class CudaIpcTransport(Transport):
    """The receiver reads the sender's cache with one kernel."""

    is_optional, descriptors_per_peer = True, 1

    def __init__(self, setup: Setup) -> None:
        self.caps, self._setup = local_caps("cuda_ipc", "read", _MAX_TRANSFER_BYTES, 4), setup

    def register(self) -> Registration:
        return _ExportedCache(ExportedMemory(self._setup.device, self._setup.cache))

    def connect(self, descriptor: Descriptor) -> Connection:
        return _ImportedCache(self._setup, descriptor)


class _ExportedCache(Registration):
    """Beside the cache, a shared file counts the stopped requests. Whoever maps the cache maps that too."""

    def __init__(self, memory: ExportedMemory) -> None:
        self._memory, self._file = memory, SharedFile(_WORD_BYTES)
        self._stops = memoryview(self._file.map()).cast("Q")
        self.descriptor = Descriptor(self._file.name, data=memory.handles)

    def publish_stops(self, count: int) -> None:
        self._stops[0] = count

    def fence(self) -> None:
        """Waits until the receivers have unmapped the cache, so that the host may free it."""
        self._stops[0] = 1 << 62
        self._memory.close()
        deadline = time.monotonic() + _UNMAP_TIMEOUT_S
        while not self._file.shut_out_users():
            if time.monotonic() > deadline:
                raise TransportError("a frozen receiver maps the cache, which stays allocated until it ends")
            time.sleep(0.001)
        self._file.close()


class _Imported(Connection):
    def __init__(self, setup: Setup, descriptor: Descriptor) -> None:
        self._copier = setup.copier
        self._memory = ImportedMemory(descriptor.data, setup.device, patience_s(setup))
        self.addresses = np.array(self._memory.addresses, np.int64)
        self.sizes = np.array(self._memory.room_bytes, np.int64)

    def submit(self, plan: Plan) -> Handle:
        return self._copier.start(plan)

    def close(self) -> None:
        self._memory.close()


class _ImportedCache(_Imported):
    def __init__(self, setup: Setup, descriptor: Descriptor) -> None:
        word = map_shared(descriptor.name, _WORD_BYTES, patience_s(setup), is_user=True)
        self._stops = memoryview(word).cast("Q")
        super().__init__(setup, descriptor)

    def stops(self) -> int:
        return self._stops[0]

    def close(self) -> None:
        super().close()
        self._stops.release()


class DeviceRingTransport(Transport):
    """For a cache that cannot be exported, and for embeddings. The ring can, whatever torch's allocator."""

    is_optional, descriptors_per_peer = True, 1

    def __init__(self, setup: Setup) -> None:
        caps, self._setup = local_caps("device_ring", "staged", _MAX_TRANSFER_BYTES, 2), setup
        size_bytes = ring_bytes(setup.config, setup.device, LOCAL_GBPS)
        self.caps = msgspec.structs.replace(caps, ring_bytes=size_bytes)

    def register(self) -> Registration:
        size_bytes, device = self.caps.ring_bytes, self._setup.device
        try:
            return _DeviceRing(Block.private(size_bytes, device, on_device=True), device)
        except CudaError as error:
            raise TransportError(f"{device} has no room for staging_bytes={size_bytes} ({error})") from None

    def connect(self, descriptor: Descriptor) -> Connection:
        if (ring := _own_rings.get(descriptor.name)) is not None:
            return RingConnection(self._setup.copier, ring)
        return _ImportedRing(self._setup, descriptor)


class _ImportedRing(_Imported):
    """The handle of a freed ring can open its successor. A file that the fence closes tells them apart."""

    def __init__(self, setup: Setup, descriptor: Descriptor) -> None:
        map_shared(descriptor.name, _WORD_BYTES, patience_s(setup)).close()
        super().__init__(setup, descriptor)
        try:  # This process may have been frozen in between.
            map_shared(descriptor.name, _WORD_BYTES, patience_s(setup)).close()
        except TransportError:
            self.close()
            raise


class _DeviceRing(Registration):
    def __init__(self, ring: Block, device: torch.device) -> None:
        self.address, self._ring, self._file = ring.address, ring, SharedFile(_WORD_BYTES)
        handles = ExportedMemory(device, [(ring.address, ring.size_bytes)]).handles
        self.descriptor = Descriptor(self._file.name, data=handles)
        _own_rings[self.descriptor.name] = ring

    def fence(self) -> None:
        """A frozen sender keeps the old ring mapped, so the next one is new memory."""
        self._file.close()
