"""Between processes of one machine: the sender gathers straight into the receiver's ring in shared memory."""

from __future__ import annotations

import numpy as np
import torch

from pdfsm.layout.plan import Plan
from pdfsm.transports.base import Connection, Copier, Handle, Registration, Transport
from pdfsm.transports.memory import Block, SharedFile, map_shared
from pdfsm.transports.setup import Setup, unavailable
from pdfsm.transports.sharing import REACH, reach
from pdfsm.wire.messages import Caps, Descriptor


def shared_memory_paths(setup: Setup) -> list[Transport | Caps]:
    transport, off = SharedMemoryTransport(setup), why_not_local(setup)
    return [unavailable(transport.caps, off) if off else transport]


def why_not_local(setup: Setup) -> str:
    chosen = setup.config.transport
    return "" if chosen in ("auto", "local") else f"transport is {chosen!r}"


def patience_s(setup: Setup) -> float:
    """For a peer to hand over its files. A frozen one loses its link first, and not just this path."""
    return 2 * setup.config.peer_timeout_s


def local_caps(path: str, mode: str, max_transfer_bytes: int, max_in_flight: int) -> Caps:
    carrier = "shared memory" if path == "shared_memory" else "CUDA IPC"
    return Caps("local", path, mode, max_transfer_bytes, max_in_flight, reach(), REACH, carrier=carrier)


class SharedMemoryTransport(Transport):
    descriptors_per_peer = 1

    def __init__(self, setup: Setup) -> None:
        self.caps, self._setup = local_caps("shared_memory", "staged", 16 << 20, 7), setup

    def register(self) -> Registration:
        return _SharedRing(self._setup.config.staging_bytes, self._setup.device)

    def connect(self, descriptor: Descriptor) -> Connection:
        memory = map_shared(descriptor.name, int.from_bytes(descriptor.data), patience_s(self._setup))
        return RingConnection(self._setup.copier, Block(memory, self._setup.device))


class _SharedRing(Registration):
    def __init__(self, size_bytes: int, device: torch.device) -> None:
        self._file = SharedFile(size_bytes)
        self._ring = Block(self._file.map(), device)
        self.address = self._ring.copy_address
        self.descriptor = Descriptor(self._file.name, data=size_bytes.to_bytes(8))

    def fence(self) -> None:
        """A frozen sender may go on writing its own mapping, so the next ring is new memory."""
        self._file.close()


class RingConnection(Connection):
    """To a ring that this process can reach itself."""

    def __init__(self, copier: Copier, ring: Block) -> None:
        self._copier = copier
        self._ring: Block | None = ring
        self.addresses, self.sizes = np.array([ring.copy_address]), np.array([ring.size_bytes])

    def submit(self, plan: Plan) -> Handle:
        return self._copier.start(plan)

    def close(self) -> None:
        self._ring = None
