"""The transport for one machine: the sender gathers straight into the receiver's shared ring."""

from __future__ import annotations

import itertools

from pdfsm.layout import planner
from pdfsm.protocol.commands import Write
from pdfsm.transport.base import Progress
from pdfsm.transport.memory import Block, Copier, SharedFile, TransportError, map_shared
from pdfsm.wire.messages import Path, Register

# Pulls address the ring as if it began here, since the two processes map it at different places.
_BASE = 1 << 32


class LocalTransport:
    def __init__(self, copier: Copier, staging_bytes: int) -> None:
        self.copier, self.staging_bytes = copier, staging_bytes

    def open_landing(self, direct: bool) -> _Landing:
        return _Landing(self)

    def open_writer(self, landing: Register) -> _Writer:
        return _Writer(self.copier, landing)


class _Landing:
    def __init__(self, transport: LocalTransport) -> None:
        size_bytes = transport.staging_bytes
        self._file = SharedFile(size_bytes)
        self.register = Register(Path.SHARED_MEMORY, self._file.name, _BASE, size_bytes)
        self.ring: Block | None = Block(map_shared(self._file.name, size_bytes), transport.copier.device)

    def destroy(self) -> None:
        """A frozen sender may go on writing its own mapping, of which we read no slot again."""
        self._file.close()


class _Writer:
    def __init__(self, copier: Copier, landing: Register) -> None:
        self._copier, self._base = copier, landing.base
        self._ring: Block | None = Block(map_shared(landing.name, landing.size_bytes), copier.device)

    def start(self, write: Write) -> Progress:
        assert self._ring is not None
        if any(
            start + size != following for (start, size), (following, _) in itertools.pairwise(write.spans)
        ):
            raise TransportError("a piece in shared memory must be contiguous")
        target = self._ring.copy_address + write.spans[0][0] - self._base
        self._copier.copy(planner.plan(write.parts, write.cuts, write.source, target))
        return lambda: True

    def close(self) -> None:
        self._ring = None
