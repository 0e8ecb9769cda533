"""Between machines: one-sided writes through the Mooncake engine. `staging` wraps it for the staged path."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import numpy as np

from pdfsm.layout.plan import Plan, descriptors
from pdfsm.transport.base import Connection, Handle, Registration, Status, Transport, TransportError
from pdfsm.transport.mooncake_engine import Engine
from pdfsm.wire.messages import Caps, Descriptor

Regions = Sequence[tuple[int, int]]
_MAX_OUTSTANDING = 256
_POLL_INTERVAL_S = 0.0002
_NO_BATCH = (0, (1 << 64) - 1)


def mooncake_caps(rdma: bool) -> Caps:
    """A transfer is a few milliseconds of the link."""
    return Caps("mooncake", "direct", "write", (128 if rdma else 16) << 20, 4)


class MooncakeTransport(Transport):
    def __init__(self, host: str, rdma_device: str | None, regions: Regions) -> None:
        """`regions` is this rank's memory, as an address and a size for each buffer."""
        self.caps = mooncake_caps(rdma_device is not None)
        self._host, self._rdma_device, self._regions = host, rdma_device, regions

    def register(self) -> Registration:
        engine = Engine(self._host, self._rdma_device, receives=True)
        try:
            engine.register(_merged(self._regions))
        except BaseException:
            engine.destroy()
            raise
        return _Registration(engine, Descriptor(engine.name, tuple(address for address, _ in self._regions)))

    def connect(self, descriptor: Descriptor) -> Connection:
        """Each has an engine of its own, because first contact with a frozen peer blocks a whole engine."""
        engine = Engine(self._host, self._rdma_device)
        try:
            if self._rdma_device is not None:  # TCP sources need none, and so stay out of a stranger's reach.
                engine.register(_merged(self._regions))
            engine.connect(descriptor.name)
        except BaseException:
            engine.destroy()
            raise
        return _Connection(engine, descriptor)


class _Registration(Registration):
    def __init__(self, engine: Engine, descriptor: Descriptor) -> None:
        self._engine, self.descriptor = engine, descriptor

    def fence(self) -> None:
        self._engine.destroy()


class _Connection(Connection):
    def __init__(self, engine: Engine, descriptor: Descriptor) -> None:
        self._engine, self._target = engine, descriptor.name
        self.addresses = np.array(descriptor.addresses, np.int64)

    def submit(self, plan: Plan) -> Handle:
        return _Write(self._engine, self._target, plan)

    def close(self) -> None:
        self._engine.destroy()


class _Write(Handle):
    """Mooncake's waiting calls spin a core, and it misreports a batch, so each run is submitted alone."""

    poll_interval_s = _POLL_INTERVAL_S

    def __init__(self, engine: Engine, target: str, plan: Plan) -> None:
        self._engine, self._target = engine, target
        self._waiting = deque(zip(*(column.tolist() for column in descriptors(plan)), strict=True))
        self._submitted: deque[int] = deque()

    def poll(self) -> Status:
        try:
            return "in_doubt" if self.error else self._advance()
        except TransportError as error:
            self.error = str(error)
            return "in_doubt"

    def cancel(self) -> None:
        self.error = "the write was given up"

    def _advance(self) -> Status:
        native, submitted = self._engine.native, self._submitted
        while submitted and (status := native.transfer_check_status(submitted[0])):
            submitted.popleft()
            if status < 0:
                raise TransportError(f"Mooncake's write to {self._target} failed")
        while self._waiting and len(submitted) < _MAX_OUTSTANDING:
            if (batch := native.transfer_submit_write(self._target, *self._waiting.popleft())) in _NO_BATCH:
                raise TransportError(f"Mooncake cannot reach {self._target}")
            submitted.append(batch)
        return "pending" if submitted else "done"


def _merged(regions: Regions) -> list[tuple[int, int]]:
    """Mooncake refuses regions that overlap."""
    merged: list[list[int]] = []
    for start, size_bytes in sorted(regions):
        if merged and start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], start + size_bytes)
        else:
            merged.append([start, start + size_bytes])
    return [(start, stop - start) for start, stop in merged]
