"""Keeps an endpoint to the path under test, and plants a fault in the middle of a request."""

from __future__ import annotations

import signal
from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec

from pdfsm.layout.plan import Plan
from pdfsm.transports import registry
from pdfsm.transports.base import Connection, Handle, Status, Transport
from pdfsm.transports.setup import Factory, Setup, unavailable
from pdfsm.wire.messages import Caps

Fault = Literal["freeze", "fail"]
_HEALTHY_TRANSFERS = 2


class Faults:
    """It replaces the registry's factories, so it is only for a process of the suite's own."""

    def __init__(self, path: str, max_transfer_bytes: int | None) -> None:
        self._path, self._limit_bytes = path, max_transfer_bytes
        self._fault: Fault | None = None
        self._submitted = 0
        self._factories: Callable[[str], Sequence[Factory]] = registry.factories
        self._unused: list[Transport] = []
        registry.factories = lambda name: [self._paths]

    def plant(self, fault: Fault) -> None:
        self._fault, self._submitted = fault, 0

    def close(self) -> None:
        while self._unused:
            self._unused.pop().close()

    def _paths(self, setup: Setup) -> list[Transport | Caps]:
        paths = [each for factory in self._factories(setup.config.transport) for each in factory(setup)]
        return [each if isinstance(each, Caps) else self._adapt(each) for each in paths]

    def _adapt(self, transport: Transport) -> Transport | Caps:
        caps, connect = transport.caps, transport.connect
        if caps.path != self._path:
            self._unused.append(transport)
            return unavailable(caps, "it is not under test")
        limit_bytes = min(caps.max_transfer_bytes, self._limit_bytes or caps.max_transfer_bytes)
        transport.caps = msgspec.structs.replace(caps, max_transfer_bytes=limit_bytes)
        vars(transport)["connect"] = lambda descriptor: _Connection(connect(descriptor), self._strike)
        return transport

    def _strike(self, handle: Handle) -> Handle:
        self._submitted += 1
        if self._fault is None or self._submitted <= _HEALTHY_TRANSFERS:
            return handle
        fault, self._fault = self._fault, None
        return _Faulty(handle, fault)


class _Connection:
    def __init__(self, inner: Connection, strike: Callable[[Handle], Handle]) -> None:
        self._inner, self._strike = inner, strike

    def submit(self, plan: Plan) -> Handle:
        return self._strike(self._inner.submit(plan))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class _Faulty(Handle):
    """The real transfer is under way when the process stops, or when it is reported in doubt."""

    def __init__(self, inner: Handle, fault: Fault) -> None:
        self._inner, self._fault, self._is_new = inner, fault, True

    def poll(self) -> Status:
        status = self._inner.poll()
        is_new, self._is_new = self._is_new, False
        if is_new and self._fault == "freeze":
            signal.raise_signal(signal.SIGSTOP)
        elif is_new and status == "pending":
            self._inner.cancel()
            status = self._inner.poll()
        self.error, self.poll_interval_s = self._inner.error, self._inner.poll_interval_s
        if status != "pending" and self._fault == "fail":
            self.error, status = "the conformance suite planted this failure", "in_doubt"
        return status

    def cancel(self) -> None:
        self._inner.cancel()
