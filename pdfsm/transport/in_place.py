"""Reading a sender's cache where it lies, through CUDA IPC, and knowing afterwards that it was still held."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import msgspec
import numpy as np
import torch

from pdfsm.layout import planner
from pdfsm.layout.planner import Memory
from pdfsm.protocol.commands import Copy
from pdfsm.transport.cuda_ipc import ImportedMemory, IpcUnavailable, export_memory
from pdfsm.transport.memory import Copier, SharedFile, TransportError, map_shared

_WORD_BYTES = 8


class Export:
    """A sender's cache, and one shared word that counts its halts. That spares a reader the round trip."""

    def __init__(self, device: torch.device, cache: Sequence[torch.Tensor]) -> None:
        handles = export_memory(device, [tensor.data_ptr() for tensor in cache])
        self._file = SharedFile(_WORD_BYTES)
        self._halts = memoryview(map_shared(self._file.name, _WORD_BYTES)).cast("Q")
        self.encoded = msgspec.msgpack.encode((handles, self._file.name))

    def publish(self, halts: int) -> None:
        self._halts[0] = halts


class Import:
    def __init__(self, encoded: bytes, copier: Copier) -> None:
        try:
            handles, name = msgspec.msgpack.decode(encoded, type=tuple[bytes, str])
        except msgspec.MsgspecError as error:
            raise IpcUnavailable(f"the sender's export is malformed: {error}") from None
        self._copier, self._memory = copier, ImportedMemory(handles, copier.device)
        self._bases, self._checked = np.array(self._memory.addresses, np.int64), False
        self._halts: memoryview | None = None
        with contextlib.suppress(TransportError):  # Then every read is confirmed by asking.
            self._halts = memoryview(map_shared(name, _WORD_BYTES)).cast("Q")

    def read(self, copy: Copy, source: Memory) -> None:
        if not self._checked:  # A link's parts never change.
            room_bytes = np.array(self._memory.room_bytes)
            if len(room_bytes) != len(source.bases) or any(
                part.source_extent_bytes > room_bytes[part.src.buffers].min() for part in copy.parts
            ):
                raise IpcUnavailable("the sender exported other buffers than it described")
            self._checked = True
        source = Memory(self._bases, source.tables)
        self._copier.copy(planner.plan(copy.parts, copy.cuts, source, copy.destination))
        copy.held = self._halts is not None and self._halts[0] <= copy.halts

    def close(self) -> None:
        self._memory.close()
