"""Makes a `staged` transport of any that writes: gather into a ring, write once, and let the peer scatter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import msgspec

from pdfsm.layout.plan import Plan, contiguous, descriptors, shifted
from pdfsm.layout.ring import Ring, lone_share_bytes
from pdfsm.transports.base import Connection, Copier, Handle, Registration, Status, Transport, TransportError
from pdfsm.wire.messages import Caps, Descriptor

# A write counts as stuck after this long, or after twice as long as its peer's last one took.
MIN_PATIENCE_S = 0.1
_WAITING_POLL_INTERVAL_S = 0.005


class RingMemory(Protocol):
    address: int
    """As the inner transport knows it."""
    copy_address: int
    size_bytes: int


def staged_caps(inner: Caps, ring_bytes: int) -> Caps:
    limit_bytes = min(inner.max_transfer_bytes, lone_share_bytes(ring_bytes) // inner.max_in_flight)
    return msgspec.structs.replace(inner, path="staged", mode="staged", max_transfer_bytes=limit_bytes)


class StagedTransport(Transport):
    def __init__(
        self,
        inner: Transport,
        memory: RingMemory,
        copier: Copier,
        clock: Callable[[], float],
        min_unstaged_run_bytes: int | None = None,
    ) -> None:
        """`inner` moves `memory`. If it can write from elsewhere too, runs that long are not gathered."""
        self.caps = staged_caps(inner.caps, memory.size_bytes)
        self.inner, self.memory, self.copier, self.clock = inner, memory, copier, clock
        self.min_unstaged_run_bytes = min_unstaged_run_bytes
        self.ring = Ring(memory.size_bytes)
        self.writing: dict[_StagedWrite, None] = {}
        """Those whose slot the inner transport is reading, oldest first."""

    def register(self) -> Registration:
        registration = self.inner.register()
        registration.address, registration.copier = self.memory.copy_address, self.copier
        return registration

    def connect(self, descriptor: Descriptor) -> Connection:
        return _StagedConnection(self, self.inner.connect(descriptor))

    def is_working(self) -> bool:
        return self.inner.is_working()

    def close(self) -> None:
        self.inner.close()

    def take_slot(self, connection: _StagedConnection, size_bytes: int) -> int | None:
        """A peer's share shrinks as the ring fills. One that has nothing takes the slots of stuck writes."""
        held_bytes = connection.held_bytes
        if connection.evicted or (held_bytes and held_bytes + size_bytes > self.ring.share_bytes(held_bytes)):
            return None
        offset = self.ring.take(size_bytes)
        for write in list(self.writing) if offset is None and not held_bytes else ():
            if self.clock() - write.started_s >= write.connection.patience_s:
                write.evict()
                if (offset := self.ring.take(size_bytes)) is not None:
                    break
        return offset


class _StagedConnection(Connection):
    def __init__(self, transport: StagedTransport, inner: Connection) -> None:
        self.transport, self.inner = transport, inner
        self.addresses, self.sizes = inner.addresses, inner.sizes
        self.held_bytes, self.evicted, self.patience_s = 0, 0, MIN_PATIENCE_S

    def submit(self, plan: Plan) -> Handle:
        if self._has_long_runs(plan):
            return self.inner.submit(plan)
        return _StagedWrite(self, plan)

    def is_lost(self) -> bool:
        return self.inner.is_lost()

    def close(self) -> None:
        self.inner.close()

    def _has_long_runs(self, plan: Plan) -> bool:
        least_bytes = self.transport.min_unstaged_run_bytes
        if least_bytes is None or any(each.size_bytes < least_bytes * len(each.src.bases) for each in plan):
            return False
        return len(descriptors(plan)[0]) * least_bytes <= sum(each.size_bytes for each in plan)


class _StagedWrite(Handle):
    """It waits for a slot, gathers, and writes.

    The slot is free once the write ends, however it ends, and may be taken even earlier. That is safe,
    because what such a write goes on to read never counts: it is reported in doubt, or done all over again.
    """

    def __init__(self, connection: _StagedConnection, plan: Plan) -> None:
        self.connection, self._transport, self._plan = connection, connection.transport, plan
        self._spans: list[list[int]] = []
        for each in plan:
            start = int(each.dst.bases[0])
            if not self._spans or self._spans[-1][1] != start:
                self._spans.append([start, start])
            self._spans[-1][1] += each.size_bytes
        self._start, self._size_bytes = self._spans[0][0], self._spans[-1][1] - self._spans[0][0]
        if self._size_bytes > self._transport.ring.size_bytes:
            raise TransportError(f"{self._size_bytes} bytes do not fit staging_bytes: raise it on both sides")
        self._offset: int | None = None
        self._step: Handle | None = None
        self._is_writing = self._cancelled = False
        self.started_s = 0.0

    def poll(self) -> Status:
        try:
            status = self._advance()
        except Exception as error:
            self.error, status = str(error) or repr(error), "in_doubt" if self._is_writing else "failed"
        if status != "pending":
            self._reset()
        self.poll_interval_s = self._step.poll_interval_s if self._step else _WAITING_POLL_INTERVAL_S
        return status

    def cancel(self) -> None:
        self._cancelled = True
        if self._step is not None:
            self._step.cancel()

    def evict(self) -> None:
        self._free_slot()
        self.connection.evicted += 1

    def _advance(self) -> Status:
        transport = self._transport
        while True:
            if self._step is not None:
                if (status := self._step.poll()) != "done":
                    self.error = self._step.error
                    return status
                if self._is_writing:
                    self.connection.patience_s = max(MIN_PATIENCE_S, 2 * (transport.clock() - self.started_s))
                    if self._offset is not None:
                        return "done"
                    self._reset()
            if self._cancelled:
                raise TransportError("the write was given up")
            if self._offset is not None:
                shift = transport.memory.address + self._offset - self._start
                runs = [contiguous(start + shift, start, stop - start) for start, stop in self._spans]
                self._step = self.connection.inner.submit(runs)
                self._is_writing, self.started_s, transport.writing[self] = True, transport.clock(), None
            elif (offset := transport.take_slot(self.connection, self._size_bytes)) is not None:
                self._offset = offset
                self.connection.held_bytes += self._size_bytes
                shift = transport.memory.copy_address + offset - self._start
                self._step = transport.copier.start(shifted(self._plan, shift))
            else:
                return "pending"

    def _reset(self) -> None:
        self.connection.evicted -= self._is_writing and self._offset is None
        self._free_slot()
        self._step, self._is_writing = None, False

    def _free_slot(self) -> None:
        self._transport.writing.pop(self, None)
        if self._offset is not None:
            self._transport.ring.give_back(self._offset)
            self.connection.held_bytes -= self._size_bytes
            self._offset = None
