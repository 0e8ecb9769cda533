"""The sending side of RDMA: one engine for all peers, so that memory is registered once."""

from __future__ import annotations

import threading
import time
from collections import deque

import numpy as np

from pdfsm.layout.plan import Plan, descriptors
from pdfsm.transport import mooncake_engine, mooncake_native
from pdfsm.transport.base import Connection, Handle, Status, TransportError
from pdfsm.transport.mooncake_engine import NO_BATCH, Engine
from pdfsm.transport.mooncake_relay import Relay, RelayServer
from pdfsm.wire.messages import Descriptor

# A poll submits one batch at most, since it often runs on the scheduler's thread.
_RUNS_PER_BATCH = 4096
_BATCHES_PER_WRITE = 4
_POLL_INTERVAL_S = 0.0002
_CLOSING_POLL_INTERVAL_S = 0.02
_CLOSE_TIMEOUT_S = 1.0


class RdmaWriter:
    def __init__(self, host: str, cards: str, ring: object) -> None:
        """`ring` is kept allocated for as long as the engine may read it."""
        self.engine, self._ring = Engine(host, cards), ring
        self._native, self._relays = mooncake_native.bind(mooncake_engine.load()), RelayServer()
        self._abandoned: set[int] = set()
        self._lock, self._is_closed = threading.Lock(), False
        """Helpers call the engine under it, as they may outlive the endpoint."""

    def connect(self, descriptor: Descriptor) -> Connection:
        relay = Relay(descriptor)
        try:
            with self._lock:
                if self._is_closed:
                    raise TransportError("the endpoint is closed")
                self._relays.add(relay)
                self.engine.connect(relay.alias)
        except BaseException:
            self._relays.remove(relay)
            raise
        return _Connection(self, relay, descriptor)

    def disconnect(self, relay: Relay, batches: set[int]) -> None:
        """A batch that outlasts the wait reads only memory that stays registered."""
        self._relays.remove(relay)
        deadline = time.monotonic() + _CLOSE_TIMEOUT_S
        with self._lock:
            self._abandoned |= batches
        while self._free_abandoned() & batches and time.monotonic() < deadline:
            time.sleep(_CLOSING_POLL_INTERVAL_S)
        with self._lock:
            if not self._is_closed:
                self._native.free_queue_pairs(self.engine.native, relay.cards.copy())

    def outcome(self, batch: int) -> Status:
        """Once it is not pending, the batch is freed."""
        if self._native.is_under_way(self.engine.native, batch):
            return "pending"
        return "in_doubt" if self.engine.native.get_batch_transfer_status([batch]) else "done"

    def close(self) -> None:
        """The engine first waits up to 10 s for its posted writes, so that is left to a thread."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed, self._abandoned = True, set()
        self._relays.close()
        thread = threading.Thread(target=self._destroy, name="pdfsm-release", daemon=False)
        try:
            thread.start()
        except RuntimeError:  # No thread starts while the interpreter exits.
            self._destroy()
        else:
            thread.join(2 * _CLOSE_TIMEOUT_S)

    def _destroy(self) -> None:
        self.engine.destroy()
        self._ring = None

    def _free_abandoned(self) -> set[int]:
        with self._lock:
            batches = () if self._is_closed else self._abandoned
            self._abandoned = {batch for batch in batches if self.outcome(batch) == "pending"}
            return set(self._abandoned)


class _Connection(Connection):
    def __init__(self, writer: RdmaWriter, relay: Relay, descriptor: Descriptor) -> None:
        self.writer, self.relay, self.name = writer, relay, descriptor.name
        self.addresses = np.array(descriptor.addresses, np.int64)
        self.batches: set[int] = set()

    def submit(self, plan: Plan) -> Handle:
        return _Write(self, plan)

    def close(self) -> None:
        batches, self.batches = self.batches, set()
        self.writer.disconnect(self.relay, batches)


class _Write(Handle):
    poll_interval_s = _POLL_INTERVAL_S

    def __init__(self, connection: _Connection, plan: Plan) -> None:
        self._connection, self._runs, self._next_run = connection, descriptors(plan), 0
        self._batches: deque[int] = deque()

    def poll(self) -> Status:
        try:
            return "in_doubt" if self.error else self._advance()
        except TransportError as error:
            self.error = self._connection.relay.error or str(error)
            return "in_doubt"

    def cancel(self) -> None:
        self.error = "the write was given up"

    def _advance(self) -> Status:
        connection, writer, batches = self._connection, self._connection.writer, self._batches
        while batches and (status := writer.outcome(batches[0])) != "pending":
            connection.batches.remove(batches.popleft())
            if status != "done":
                raise TransportError(f"Mooncake's RDMA write to {connection.name} failed")
        if self._next_run < len(self._runs[0]) and len(batches) < _BATCHES_PER_WRITE:
            start, self._next_run = self._next_run, self._next_run + _RUNS_PER_BATCH
            runs = (column[start : self._next_run].tolist() for column in self._runs)
            batch = writer.engine.native.batch_transfer_async_write(connection.relay.alias, *runs)
            if batch in NO_BATCH:
                raise TransportError(f"Mooncake refused an RDMA write to {connection.name}")
            batches.append(batch)
            connection.batches.add(batch)
        return "pending" if batches else "done"
