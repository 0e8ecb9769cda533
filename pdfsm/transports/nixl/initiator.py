"""The side that starts NIXL requests. Posting or polling one can copy for long, so a thread does both."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable

import attrs

from pdfsm.kernels import cuda_driver
from pdfsm.layout.plan import Indices, Plan, descriptors
from pdfsm.transports.base import Handle, Status, TransportError
from pdfsm.transports.nixl.agent import Agent, Operation, rows

# A request is polled again after this share of the time since anything last happened.
_BACKOFF_SHARE, _SHORTEST_SLEEP_S, _LONGEST_SLEEP_S = 1 / 8, 0.00005, 0.005
# Listing more runs than this would keep the host's thread for over a millisecond.
_MAX_INLINE_RUNS = 1 << 14
_GIVE_WAY_INTERVAL_S, _LONGEST_GIVE_WAY_S = 0.001, 0.0005


class _Gil:
    """The threads need it after each NIXL call, and a busy host would keep it for 5 ms each time."""

    calls, given_s = 0, 0.0

    def give_way(self) -> None:
        """For as long as that lets a thread begin another call."""
        if (began_s := time.monotonic()) - self.given_s < _GIVE_WAY_INTERVAL_S:
            return
        calls = -1
        while calls != self.calls and time.monotonic() - began_s < _LONGEST_GIVE_WAY_S:
            calls = self.calls
            time.sleep(0)
        self.given_s = time.monotonic()


_gil = _Gil()


@attrs.frozen(eq=False)
class Target:
    """A peer's agent, for one connection."""

    name: str
    metadata: bytes
    gpu: int | None


class Request(Handle):
    def __init__(self, initiator: Initiator, target: Target, plan: Plan, is_probe: bool) -> None:
        self.initiator, self.target, self.is_probe, self._plan = initiator, target, is_probe, plan
        self.status: Status = "pending"
        self.is_cancelled = False
        self.ended = threading.Event()
        self._tables: tuple[Indices, Indices] | None = None

    def tables(self) -> tuple[Indices, Indices]:
        """This rank's descriptors, and the peer's."""
        if self._tables is None:
            ours, theirs, lengths = descriptors(self._plan)
            if self.initiator.operation == "READ":
                ours, theirs = theirs, ours
            self._tables = rows(ours, lengths, self.initiator.gpu), rows(theirs, lengths, self.target.gpu)
        return self._tables

    def poll(self) -> Status:
        if self.status == "pending":
            if self.is_cancelled:
                self.error = "the transfer was given up"
                return "in_doubt"
            _gil.give_way()
        return self.status

    def cancel(self) -> None:
        self.is_cancelled = True

    def end(self, status: Status, error: str = "") -> None:
        self.error, self.status = error, status
        self.ended.set()


class Initiator:
    """One agent for all peers, and the only thread that calls it."""

    def __init__(self, agent: Agent, operation: Operation, gpu: int | None, wake: Callable[[], None]) -> None:
        self.operation, self.gpu, self.is_retired = operation, gpu, False
        self._agent, self._wake = agent, wake
        # A `SimpleQueue` sleeps for ever if its timeout runs out as it begins to wait.
        self._calls: queue.Queue[Callable[[], None]] = queue.Queue()
        self._posted: dict[Request, int] = {}
        self._targets: dict[str, set[Target]] = {}
        self._lock, self._is_abandoned, self._is_destroyed = threading.Lock(), False, False
        self._thread = threading.Thread(target=self._run, name="pdfsm-nixl", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            agent.destroy()
            raise

    def submit(self, target: Target, plan: Plan, is_probe: bool = False) -> Request | None:
        """`None` once it is retired. Nobody waits for a probe before the agent is destroyed."""
        request = Request(self, target, plan, is_probe)
        # On the thread, numpy would have to win the GIL back many times.
        if sum(rect.size_bytes // rect.run_bytes for rect in plan) <= _MAX_INLINE_RUNS:
            request.tables()
        with self._lock:
            if self.is_retired:
                return None
            self._calls.put(functools.partial(self._post, request))
        _gil.given_s = 0.0
        return request

    def forget(self, target: Target) -> None:
        self._calls.put(functools.partial(self._forget, target))

    def retire(self, abandon: bool = False) -> None:
        """Destroys the agent once only cancelled requests are left, or at once with `abandon`."""
        with self._lock:
            self.is_retired = True
            self._is_abandoned |= abandon
        self._calls.put(lambda: None)

    def join(self) -> None:
        self._thread.join()
        if not self._is_destroyed:
            raise TransportError("the NIXL agent could not be destroyed")

    def _run(self) -> None:
        try:
            with contextlib.nullcontext() if self.gpu is None else cuda_driver.InContext(self.gpu):
                self._serve()
        finally:
            self.retire()
            while not self._calls.empty():  # Only if `_serve` raised.
                self._calls.get()()
            for request in list(self._posted):
                self._end(request, "in_doubt", "its NIXL agent was destroyed")
            self._agent.destroy()
            if self.gpu is not None and self.operation == "READ":
                # UCX may have left copies queued. Unlike a synchronisation, freeing breaks no graph capture.
                cuda_driver.DeviceMemory(1, f"cuda:{self.gpu}").free()
            self._is_destroyed = True

    def _serve(self) -> None:
        active_s = time.monotonic()
        while not self._is_drained():
            quiet_s = time.monotonic() - active_s
            sleep_s = min(max(quiet_s * _BACKOFF_SHARE, _SHORTEST_SLEEP_S), _LONGEST_SLEEP_S)
            with contextlib.suppress(queue.Empty):
                self._calls.get(timeout=sleep_s if self._posted else None)()
                active_s = time.monotonic()
            if self._calls.empty() and self._collect():
                active_s = time.monotonic()

    def _is_drained(self) -> bool:
        unwanted = (request.is_cancelled or request.is_probe for request in self._posted)
        return self.is_retired and self._calls.empty() and (self._is_abandoned or all(unwanted))

    def _post(self, request: Request) -> None:
        target = request.target
        try:
            if request.is_cancelled:
                raise TransportError("the transfer was given up")
            if target not in self._targets.get(target.name, ()):
                self._agent.add_peer(target.name, target.metadata)
                self._targets.setdefault(target.name, set()).add(target)
            _gil.calls += 1
            self._posted[request] = self._agent.prepare(
                self.operation, target.name, target.gpu, *request.tables()
            )
        except Exception as error:
            text = str(error) if isinstance(error, TransportError) else f"NIXL refused the transfer ({error})"
            self._end(request, "failed", text)
        else:
            self._advance(request, self._agent.post)

    def _collect(self) -> bool:
        """A peer's requests end in order, so only its oldest is asked after."""
        count, waiting = len(self._posted), set[Target]()
        for request in list(self._posted):
            if request.target not in waiting and not self._advance(request, self._agent.is_done):
                waiting.add(request.target)
        return len(self._posted) < count

    def _advance(self, request: Request, call: Callable[[int], bool]) -> bool:
        _gil.calls += 1
        try:
            if not call(self._posted[request]):
                return False
        except Exception as error:
            self._end(request, "in_doubt", f"NIXL's {self.operation} failed ({error})")
        else:
            self._end(request, "done")
        return True

    def _end(self, request: Request, status: Status, error: str = "") -> None:
        if request in self._posted:
            with contextlib.suppress(Exception):  # Then it goes with the agent.
                self._agent.release(self._posted.pop(request))
        request.end(status, error)
        self._wake()

    def _forget(self, target: Target) -> None:
        for request in [each for each in self._posted if each.target is target]:
            self._end(request, "in_doubt", "its connection was closed")
        users = self._targets.get(target.name, set())
        if users == {target}:
            del self._targets[target.name]
            self._agent.remove_peer(target.name)
        users.discard(target)
