"""The sending side of RDMA: one engine for all peers, so that memory is registered once."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque

import numpy as np

from pdfsm.layout.plan import Plan, descriptors
from pdfsm.transports.base import Connection, Handle, Status, TransportError
from pdfsm.transports.mooncake import engine as mooncake_engine
from pdfsm.transports.mooncake.engine import NO_BATCH, Engine, Site
from pdfsm.transports.mooncake.relay import Relay, RelayServer
from pdfsm.wire.messages import Descriptor

_log = logging.getLogger("pdfsm")
_POLL_INTERVAL_S = 0.0002
_CLOSING_POLL_INTERVAL_S = 0.02
_CLOSE_TIMEOUT_S = 1.0


class RdmaWriter:
    def __init__(self, site: Site, cards: str, ring: object) -> None:
        """`ring` is kept allocated for as long as the engine may read it."""
        self.engine, self._ring = Engine(site, cards), ring
        self.calls, self._relays, self._access = mooncake_engine.rdma_calls(), RelayServer(), site.access
        self._abandoned: set[int] = set()
        self._lock, self._is_closed = threading.Lock(), False
        """Helpers call the engine under it, as they may outlive the endpoint."""

    def connect(self, descriptor: Descriptor) -> Connection:
        try:
            relay = Relay(descriptor, self._access)
        except TransportError as error:  # The pair may now fall back to TCP, which must not go unnoticed.
            _log.warning("RDMA cannot be used with a receiver: %a", str(error))
            raise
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
                self.calls.free_queue_pairs(self.engine.native, relay.cards.copy())

    def outcome(self, batch: int) -> Status:
        return self.calls.outcome(self.engine.native, batch)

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
        calls, count = writer.calls, len(self._runs[0])
        for _ in range(min(calls.batches_per_poll, calls.batches_per_write - len(batches))):
            if self._next_run >= count:
                break
            start, self._next_run = self._next_run, self._next_run + calls.runs_per_batch
            runs = [column[start : self._next_run].tolist() for column in self._runs]
            if (batch := calls.submit(writer.engine.native, connection.relay.alias, runs)) in NO_BATCH:
                raise TransportError(f"Mooncake refused an RDMA write to {connection.name}")
            batches.append(batch)
            connection.batches.add(batch)
        return "pending" if batches else "done"
