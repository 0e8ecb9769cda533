"""A process that holds one bare transport, and calls it as an endpoint would."""

from __future__ import annotations

import functools
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from pdfsm.conformance import resources
from pdfsm.conformance.processes import Violation, eventually, require
from pdfsm.conformance.subject import BUFFERS, Subject
from pdfsm.layout.plan import Indices, Rect, Side, contiguous
from pdfsm.net.channel import resolve
from pdfsm.transports import registry
from pdfsm.transports.base import Connection, Handle, Registration, Status, Transport
from pdfsm.transports.copier import GpuCopier, HostCopier
from pdfsm.transports.setup import Region, Setup
from pdfsm.wire.messages import Caps, Descriptor

Bytes = npt.NDArray[np.uint8]


class Copy(NamedTuple):
    """Runs of one length, from offsets in one of the sender's buffers to offsets in the receiver's."""

    buffer: int
    sources: Indices
    destinations: Indices
    run_bytes: int


def noise(subject: Subject, seed: int) -> Bytes:
    """A row for each buffer."""
    words = np.random.default_rng(seed).bit_generator.random_raw(subject.size_bytes // 8)
    return words.view(np.uint8).reshape(BUFFERS, -1)


class TransportRank:
    """The initiator connects and submits. The target registers: the receiver, or in `read` the sender."""

    def __init__(self, subject: Subject, is_sender: bool) -> None:
        torch.set_num_threads(1)
        self._subject, self._woken = subject, threading.Event()
        # One allocation, with gaps that nobody registers.
        whole = torch.zeros(BUFFERS, subject.buffer_bytes + 4096, dtype=torch.uint8, device=subject.device)
        self._cache = whole[:, : subject.buffer_bytes]
        device, regions = self._cache.device, [Region.of(buffer) for buffer in self._cache]
        copier = GpuCopier(device) if device.type == "cuda" else HostCopier(self._woken.set)
        if isinstance(copier, HostCopier):
            threading.Thread(target=copier.run, daemon=True).start()
        ip = resolve(subject.host)
        self._setup = Setup(subject.config(), is_sender, ip, device, regions, copier, self._woken.set)
        self._registration: Registration | None = None
        self._connections: dict[str, Connection | Exception] = {}
        self._pending: dict[Handle, Copy] = {}
        self._aside: list[Handle] = []
        self._ended: list[tuple[Copy, Status, str]] = []
        self._again: Callable[[Copy], None] | None = None
        self.open()

    def open(self) -> None:
        self._paths = [
            each for make in registry.factories(self._subject.transport) for each in make(self._setup)
        ]

    def close(self) -> None:
        while self._paths:
            if isinstance(path := self._paths.pop(), Transport):
                path.close()

    def offered(self) -> list[Caps]:
        return [each if isinstance(each, Caps) else each.caps for each in self._paths]

    def caps(self) -> Caps:
        return self._transport().caps

    def held(self) -> dict[str, int]:
        return resources.held()

    # Memory: a staged path's ring on the target, and else the cache.

    def addresses(self) -> list[int]:
        if self._subject.mode == "staged" and self._registration is not None:
            return [self._registration.address + each * self._subject.buffer_bytes for each in range(BUFFERS)]
        return [region.address for region in self._setup.cache]

    def fill(self, seed: int) -> None:
        values = torch.from_numpy(noise(self._subject, seed)).to(self._cache.device)
        self._copy([row.data_ptr() for row in values], self.addresses())

    def read(self) -> Bytes:
        values = torch.empty_like(self._cache, memory_format=torch.contiguous_format)
        self._copy(self.addresses(), [row.data_ptr() for row in values])
        return values.cpu().numpy()

    def changed_bytes(self, seed: int) -> int:
        return int(np.count_nonzero(self.read() != noise(self._subject, seed)))

    # The target.

    def register(self) -> Descriptor:
        self._registration = self._transport().register()
        return self._registration.descriptor

    def fence(self) -> None:
        assert self._registration is not None
        registration, self._registration = self._registration, None
        registration.fence()

    # The initiator.

    def begin_connect(self, peer: str, descriptor: Descriptor) -> None:
        def connect() -> None:
            try:
                self._connections[peer] = transport.connect(descriptor)
            except Exception as error:
                self._connections[peer] = error

        transport = self._transport()
        threading.Thread(target=connect, daemon=True).start()

    def is_connected(self, peer: str, timeout_s: float) -> bool:
        eventually(self._subject, lambda: peer in self._connections, timeout_s)
        return isinstance(self._connections.get(peer), Connection)

    def connect(self, peer: str, descriptor: Descriptor) -> None:
        self.begin_connect(peer, descriptor)
        if not self.is_connected(peer, self._subject.patience_s):
            raise Violation(f"connect gave {self._connections.get(peer, 'no answer')!r}")

    def disconnect(self, peer: str) -> None:
        if isinstance(connection := self._connections.pop(peer, None), Connection):
            connection.close()

    def submit(self, peer: str, copies: Sequence[Copy], repeat: bool = False) -> None:
        """With `repeat`, each copy is submitted again when it is done, until one is not."""
        self._again = functools.partial(self._submit, peer) if repeat else None
        for copy in copies:
            self._submit(peer, copy)

    def move(self, peer: str, copies: Sequence[Copy]) -> None:
        """Polls only when an endpoint would, and keeps to `max_in_flight`."""
        limit, patience_s = self.caps().max_in_flight, self._subject.patience_s
        for start in range(0, len(copies), limit):
            self.submit(peer, copies[start : start + limit])
            deadline = time.monotonic() + patience_s
            while self._pending:
                self._woken.clear()
                self.tick()
                intervals = [each.poll_interval_s for each in self._pending if each.poll_interval_s]
                if intervals:
                    require(time.monotonic() < deadline, "a transfer to a healthy peer did not end")
                    self._woken.wait(min(intervals))
                elif self._pending:
                    problem = "a handle without a poll_interval_s did not end, or did not call Setup.wake"
                    require(self._woken.wait(max(0.0, deadline - time.monotonic())), problem)
        for _, status, error in self.ended():
            require(status == "done", f"a transfer to a healthy peer ended as {status!r}: {error}")

    def is_idle(self, timeout_s: float) -> bool:
        def has_ended() -> bool:
            self.tick()
            return not self._pending

        return eventually(self._subject, has_ended, timeout_s)

    def cancel(self) -> None:
        self._again = None
        for handle in self._pending:
            handle.cancel()
        require(self.is_idle(self._subject.patience_s), "a handle stayed pending after cancel")

    def freeze_midway(self) -> None:
        """Stops this process just after it has submitted more of what it repeats."""
        earlier = set(self._pending)

        def has_submitted() -> bool:
            self.tick()
            return not self._pending.keys() <= earlier

        require(eventually(self._subject, has_submitted), "a transfer to a healthy peer did not end well")
        self.tick()  # Some transports start only when polled.
        signal.raise_signal(signal.SIGSTOP)

    def set_aside(self) -> None:
        """What is under way is still polled, but nothing waits for it."""
        self._aside += self._pending
        self._pending, self._ended = {}, []

    def ended(self) -> list[tuple[Copy, Status, str]]:
        ended, self._ended = self._ended, []
        return ended

    def tick(self) -> None:
        self._aside = [handle for handle in self._aside if _poll(handle) == "pending"]
        for handle in list(self._pending):
            if (status := _poll(handle)) != "pending":
                self._end(self._pending.pop(handle), status, handle.error)

    def _end(self, copy: Copy, status: Status, error: str) -> None:
        if status == "done" and self._again is not None:
            self._again(copy)
        else:
            self._again = None
            self._ended.append((copy, status, error))

    def _submit(self, peer: str, copy: Copy) -> None:
        connection, mode = self._connections[peer], self._subject.mode
        assert isinstance(connection, Connection)
        near = self._setup.cache[copy.buffer].address
        if mode == "staged":
            far = int(connection.addresses[0]) + copy.buffer * self._subject.buffer_bytes
        else:
            far = int(connection.addresses[copy.buffer])
        source, destination = (far, near) if mode == "read" else (near, far)
        first = copy.destinations[:1]
        sides = (
            Side(np.array([source]), copy.sources, ()),
            Side(destination + first, copy.destinations - first, ()),
        )
        try:
            self._pending[connection.submit([Rect(*sides, (), copy.run_bytes)])] = copy
        except Exception as error:
            self._end(copy, "failed", repr(error))

    def _transport(self) -> Transport:
        for each in self._paths:
            if isinstance(each, Transport) and each.caps.path == self._subject.path:
                return each
        raise Violation(f"the path {self._subject.path} is no longer offered")

    def _copy(self, sources: list[int], destinations: list[int]) -> None:
        if self._cache.is_cuda:
            torch.cuda.current_stream(self._cache.device).synchronize()
        for pair in zip(sources, destinations, strict=True):
            handle = self._setup.copier.start([contiguous(*pair, self._subject.buffer_bytes)])
            while (status := handle.poll()) == "pending":
                time.sleep(0)
            require(status == "done", f"a copy within the process failed: {handle.error}")


def _poll(handle: Handle) -> Status:
    try:
        status = handle.poll()
    except Exception as error:
        status, handle.error = "in_doubt", repr(error)
    require(status in ("pending", "done", "failed", "in_doubt"), f"poll returned {status!r}")
    return status
