"""What all four endpoints share: polling, waiting and closing."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import math
import operator
import os
import time
from collections.abc import Callable
from typing import Any, ClassVar, Generic, NoReturn, Self, TypeVar, cast

import attrs
from prometheus_client import CollectorRegistry

from pdfsm._config import Config, check_model_id
from pdfsm._events import FINAL_EVENTS, Event, FailureReason, seconds
from pdfsm.fsm.agreement import Vote
from pdfsm.net.group import Group, GroupError
from pdfsm.observe.story import Story
from pdfsm.protocol.link.manager import Manager
from pdfsm.protocol.link.peer import Peer
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.receive.request import RecvRequest
from pdfsm.protocol.send.request import SendRequest
from pdfsm.runtime.interrupts import DeferredSignals
from pdfsm.runtime.sleeper import SOCKET
from pdfsm.runtime.startup import LocalBuffers, start
from pdfsm.runtime.waiter import Waiter
from pdfsm.wire.messages import format_addr, printable
from pdfsm.wire.routes import Payload

MAX_REQUEST_ID = 1024
_MAX_FINGERPRINT = 128
_CLOSE_TIMEOUT_S = 10.0
# Calls that follow each other this closely are a burst, and the next turn takes them together.
_BURST_GAP_S = 0.0003
# A long burst takes a turn after so many, so that the peers work on those while the host passes the rest.
_BURST_CALLS_PER_PEER = 16
_ManagerT = TypeVar("_ManagerT", bound=Manager[Peer], covariant=True)
_RequestT = TypeVar("_RequestT", bound=Request)
_open: set[Endpoint[Any, Any]] = set()


class _Inherited:
    """In a forked child, in place of the threads that it lacks."""

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError("this endpoint belongs to the parent process. Make a new one after the fork")


def _disown_endpoints() -> None:
    while _open:
        endpoint = _open.pop()
        endpoint._group.close()
        endpoint._inherited = endpoint._progress  # Freeing it would wait for the parent's threads.
        endpoint._progress = endpoint._turn = endpoint._monitor = cast(Any, _Inherited())
        endpoint._is_grouped = False


os.register_at_fork(after_in_child=_disown_endpoints)


@attrs.frozen
class TransportChoice:
    name: str
    path: str
    why: str
    carrier: str = ""


@attrs.frozen
class Stats:
    in_flight: int
    bytes_moved: int
    peers: int
    dropped_messages: int
    healthy: bool


class Endpoint(Generic[_ManagerT, _RequestT]):
    """Call it from one thread at a time. `wait`, `stats`, `transports` and stories may overlap others."""

    _MANAGER: ClassVar[type[Manager[Peer]]]
    _PAYLOAD: ClassVar[Payload]
    _inherited: object

    def __init__(self, config: Config | None, group: Any) -> None:
        if not isinstance(config, Config | None):
            raise ValueError(f"config must be a pdfsm.Config, not {type(config).__name__}")
        self.config = config = config or Config()
        self._live: dict[str, _RequestT] = {}
        self._handed: dict[str, _RequestT] = {}
        """The live requests for which the host has passed all that it will."""
        self._events: list[Event] = []
        self._closed, self._process, self._handed_s = False, os.getpid(), 0.0
        self._resources = resources = contextlib.ExitStack()
        try:
            with DeferredSignals():
                self._group = Group(
                    group, config.group_timeout_s, config.host, config.advertise_host, config.port_range
                )
                resources.callback(self._group.close)
                rank = start(self._MANAGER, self._PAYLOAD, config, self._group, self._describe, resources)
                self._local, self._sync, self._monitor = rank.local, rank.sync, rank.monitor
                self._publish = rank.publish
                self._progress, self._turn, self._flags = (
                    rank.progress,
                    rank.progress.turn,
                    rank.sleeper.thread.flags,
                )
                self._is_grouped = self._sync.doorbell is not None
                self._manager, self._driver = (
                    cast(_ManagerT, rank.progress.manager),
                    rank.progress.manager.driver,
                )
                self._waiter = Waiter(group, self._has_news, rank.sleeper.host.wake)
                self._turn.on_news = self._waiter.wake_group
                resources.callback(self._waiter.close)
                resources.callback(atexit.unregister, self.close)
                atexit.register(self.close)
                resources.callback(_open.discard, self)
                _open.add(self)
        except BaseException:
            resources.close()
            raise

    def abort(self, request_id: str, detail: str = "") -> None:
        """Asks for the request to fail. Success may still win, so wait for the final event."""
        if (request := self._live.get(request_id)) is not None:
            self._progress.submit(self._driver.signal, request, "abort", printable(str(detail)))

    def set_model_id(self, model_id: str | None) -> None:
        """For the requests that are registered from now on. Live ones keep the id that they have."""
        check_model_id(model_id)
        if model_id != self._manager.ctx.model_id:
            self._manager.ctx.model_id = model_id
            self._publish()

    def poll(self) -> list[Event]:
        """The events since the last poll. Every rank of a group must call it equally often."""
        if self._is_grouped:
            self._poll_group()
        elif self._turn.busy or self._flags[SOCKET]:
            with DeferredSignals():
                self._poll_alone()
        if not self._events:
            return []
        events, self._events = self._events, []
        return events

    def status(self, request_id: str) -> str | None:
        """The state of a live or recent request as of the last poll. It joins no collective."""
        if (request := self._live.get(request_id)) is None:
            return self._monitor.journal.last_state(request_id)
        return request.state or self._driver.machines[request.SPEC].spec.initial

    def wait(self, timeout_s: float | None = None) -> bool:
        """Sleeps until a poll is worth making, or for at most `timeout_s`. Returns whether it is."""
        return self._waiter.wait(seconds("timeout_s", timeout_s), self._progress)

    def drain(self, timeout_s: float | None = None) -> list[Event]:
        """Refuses new requests, polls until the rest have ended, and closes. Aborts them at the timeout."""
        timeout_s = seconds("timeout_s", timeout_s)
        self.refuse_new()
        events: list[Event] = []
        deadline = time.monotonic() + timeout_s
        try:
            while self._live and not self._closed:
                if time.monotonic() >= deadline:
                    deadline = math.inf
                    for request_id in self._live:
                        self.abort(request_id, f"it did not end within {timeout_s:g} s of drain")
                self.wait(deadline - time.monotonic())
                events += self.poll()
        finally:
            self._events[:0] = events  # An interrupted drain leaves them to the next call.
        return self.close()

    def refuse_new(self) -> None:
        """From now on, `register` leads to `Failed` on both sides. Live requests go on."""
        problem = "the endpoint is draining. Use another one."
        self._progress.submit(self._manager.refuse, FailureReason.CLOSED, problem)

    def close(self) -> list[Event]:
        """Tells the peers, stops all writing, and returns the remaining final events."""
        if os.getpid() != self._process:  # A forked child has none of the threads.
            return []
        if not self._closed:
            with DeferredSignals(), self._resources:
                self._closed = True
                self._end_requests()
        events, self._events = self._events, []
        return events

    def story(self, request_id: str) -> Story | None:
        """What happened to a live or recent request, and what it waits for."""
        with DeferredSignals():
            return self._monitor.story(request_id)

    def stories(self) -> list[Story]:
        """Of the live requests, oldest first, and then of the recent ones, newest first."""
        with DeferredSignals():
            return self._monitor.stories()

    def register_metrics(self, registry: CollectorRegistry | None = None, name: str | None = None) -> None:
        """Adds this rank's metrics to a Prometheus registry, by default the global one, until `close`."""
        self._monitor.register_metrics(registry, name)

    @property
    def metrics_port(self) -> int | None:
        """Where this rank serves `/metrics`, `/health` and `/requests`, if `Config.metrics_port` is set."""
        return self._monitor.metrics_port

    def metrics_text(self) -> bytes:
        """This rank's metrics in Prometheus' text format. Empty once it is closed."""
        status, text = self._monitor.scrape()
        return text if status == 200 else b""

    @property
    def error(self) -> str:
        """What has broken this rank for good, or nothing."""
        return self._progress.error

    def stats(self) -> Stats:
        ctx, peers = self._manager.ctx, self._manager.peers
        with self._progress.lock:
            healthy = not (self._closed or self._progress.error or self._monitor.listing_problem())
            return Stats(len(self._live), ctx.moved_bytes, len(peers), ctx.dropped.total(), healthy)

    def transports(self) -> dict[str, TransportChoice]:
        """For each peer rank now linked, by address: what was chosen, and why."""
        with self._progress.lock:
            return {
                format_addr(peer.address): TransportChoice(
                    caps.transport, caps.path, peer.terms.why, caps.carrier
                )
                for peer in self._manager.peers.values()
                for caps in peer.terms.paths[:1]
            }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # For the four endpoints.

    def _describe(self, rank: int, ranks: int) -> LocalBuffers:
        raise NotImplementedError

    def _after_agreement(self) -> None:
        """Collectives that the agreed transitions ask for. May raise `GroupError`."""

    def _after_events(self) -> None:
        """The transitions of one poll have fired."""

    def _forget(self, request_id: str) -> None:
        self._live.pop(request_id, None)
        self._handed.pop(request_id, None)

    def _check_new(self, request_id: str) -> None:
        if not isinstance(request_id, str) or len(request_id) > MAX_REQUEST_ID:
            raise ValueError(
                f"a request id is a string of at most {MAX_REQUEST_ID} characters, not {request_id!r:.80}"
            )
        if request_id in self._live:
            raise ValueError(f"request {request_id!r} is live: register it again only after its final event")
        if self._closed:
            raise ValueError(f"request {request_id!r} cannot be registered: the endpoint is closed")

    def _admit(self, request: _RequestT) -> None:
        self._submit(self._live, request, self._manager.register, request)

    def _hand_over(self, request: _RequestT, signal: str, fact: object, last: bool = False) -> None:
        """Bytes wait for this, so it does not wait for another thread to get the GIL."""
        noted = self._handed if last else {}
        is_due = len(self._progress.inbox) >= _BURST_CALLS_PER_PEER * (len(self._manager.peers) or 1)
        if time.monotonic() - self._handed_s < _BURST_GAP_S and not is_due:
            self._submit(noted, request, self._driver.signal, request, signal, fact)
        else:
            with DeferredSignals():
                noted[request.id] = request
                self._progress.inbox.append((self._driver.signal, (request, signal, fact)))
                self._progress.turn_inline()
        self._handed_s = time.monotonic()

    def _submit(
        self, noted: dict[str, _RequestT], request: _RequestT, call: Callable[..., None], *arguments: object
    ) -> None:
        """Python looks for signals only at calls, so an interrupt leaves it noted and queued, or neither."""
        try:
            noted[request.id] = request
            self._progress.inbox.append((call, arguments))
            self._progress.wake()
        except BaseException:
            self._progress.wake()
            raise

    # For hosts that know more than the protocol does, and so can give up sooner.

    def is_unclaimed(self, request_id: str) -> bool:
        with self._progress.lock:
            return isinstance(request := self._live.get(request_id), SendRequest) and request.is_unclaimed()

    def is_sender_absent(self, request_id: str) -> bool:
        with self._progress.lock:
            return (
                isinstance(request := self._live.get(request_id), RecvRequest) and request.is_sender_absent()
            )

    def _bootstrap_port(self) -> int:
        assert self._sync.bootstrap is not None
        return self._sync.bootstrap[1]

    # Polling.

    def _has_news(self) -> bool:
        is_awaited = self._is_grouped and self._sync.polls < self._turn.polls_wanted
        return self._driver.urgent or is_awaited or bool(self._events)

    def _poll_alone(self) -> None:
        self._progress.turn_inline(self._turn.count_own_votes)
        self._take_events()

    def _poll_group(self) -> None:
        progress, driver, sync = self._progress, self._driver, self._sync
        try:
            has_news = sync.has_news()
            if not (has_news or self._turn.busy or driver.urgent or self._flags[SOCKET]):
                sync.ring(False)
                return
            with DeferredSignals():
                if has_news:
                    self._agree()
                else:
                    progress.turn_inline()
                news = driver.urgent
                sync.ring(news)
                if news:
                    self._turn.polls_wanted = max(self._turn.polls_wanted, sync.polls + 1)
        except GroupError as error:
            with DeferredSignals():
                self._leave_group()
                progress.note_error(f"its group failed: {error}")
                progress.submit(
                    self._manager.leave_group, f"{progress.error}. Restart all ranks of the group."
                )
                self._poll_all()

    def _leave_group(self) -> None:
        self._is_grouped = False
        self._sync.leave()

    def _agree(self) -> None:
        ours: list[Vote] = []
        self._progress.turn_inline(lambda: ours.extend(self._driver.take_votes()))
        votes = self._sync.exchange(ours)
        self._progress.turn_inline(lambda: self._driver.count(votes))
        self._take_events()
        self._after_agreement()

    def _poll_all(self) -> None:
        """Once the rank is alone. Its votes must not be counted before the calls that came first."""
        while self._progress.inbox:
            self._progress.turn_inline()
        self._poll_alone()

    def _take_events(self) -> None:
        if self._driver.events:
            events, self._driver.events = self._driver.events, []
            self._events += events
            for event in events:
                if type(event) in FINAL_EVENTS:
                    self._forget(event.request_id)
            self._after_events()

    def _end_requests(self) -> None:
        progress = self._progress
        if not self._is_grouped:
            self._poll_all()
        self._leave_group()
        progress.begin_closing()
        progress.submit(self._turn.close)
        deadline = time.monotonic() + _CLOSE_TIMEOUT_S
        self._poll_all()
        while self._turn.is_closing() and time.monotonic() < deadline:
            time.sleep(0.001)
            self._poll_alone()
        progress.submit(self._manager.give_up)
        self._poll_all()


def format_fingerprint(value: str | bytes | int | None) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | bytes) and not hasattr(value, "__index__"):
        raise ValueError(f"a fingerprint is a string, bytes or an integer, not {type(value).__name__}")
    if isinstance(value, str | bytes):
        text = value.hex() if isinstance(value, bytes) else value
    else:
        text = str(operator.index(value))  # A tensor's own text names its type and device.
    if len(text) <= _MAX_FINGERPRINT and text.isascii():
        return text
    return "sha256:" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
