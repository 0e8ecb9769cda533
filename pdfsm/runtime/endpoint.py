"""What all four endpoints share: polling, waiting and closing."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import math
import operator
import os
import threading
import time
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import attrs
from prometheus_client import CollectorRegistry

from pdfsm._config import Config
from pdfsm._events import Bootstrapped, Event, FailureReason
from pdfsm.net.group import Group, GroupError
from pdfsm.protocol.node import Node
from pdfsm.protocol.request import Request
from pdfsm.protocol.sender import SenderNode
from pdfsm.runtime.startup import Holdings, start
from pdfsm.observe.story import Story
from pdfsm.wire.messages import printable, format_addr
from pdfsm.wire.routes import Cargo

MAX_REQUEST_ID = 1024
_MAX_FINGERPRINT = 128
_CLOSE_TIMEOUT_S = 10.0
_NodeT = TypeVar("_NodeT", bound=Node)
_RequestT = TypeVar("_RequestT", bound=Request)
_sharing: dict[int, list[Endpoint[Any, Any]]] = {}
"""The open endpoints of each group. A host sleeps in one of them, and then polls them all."""


@attrs.frozen
class TransportChoice:
    name: str
    path: str
    why: str


@attrs.frozen
class Stats:
    in_flight: int
    bytes_moved: int
    peers: int
    dropped_messages: int
    healthy: bool


class Endpoint(Generic[_NodeT, _RequestT]):
    """Call it from one thread at a time. `wait`, `story`, `stats` and `transports` may overlap others."""

    _NODE: ClassVar[type[Node]]
    _CARGO: ClassVar[Cargo]

    def __init__(self, config: Config | None, group: Any) -> None:
        if not isinstance(config, Config | None):
            raise ValueError(f"config must be a pdfsm.Config, not {type(config).__name__}")
        self.config = config or Config()
        self._group = Group(group, self.config.group_timeout_s)
        self._live: dict[str, _RequestT] = {}
        self._handed: dict[str, Any] = {}
        """What the host last passed for a live request."""
        self._closed, self._process = False, os.getpid()
        with contextlib.ExitStack() as self._resources:
            rank = start(self._NODE, self._CARGO, self.config, self._group, self._describe, self._resources)
            self._resources = self._resources.pop_all()
        self._holdings, self._assembly, self._monitor = rank.holdings, rank.assembly, rank.monitor
        self._loop, self._export = rank.loop, rank.export
        self._node, self._driver = cast(_NodeT, rank.loop.node), rank.loop.node.driver
        self._group_id = id(group)
        self._mates = _sharing.setdefault(self._group_id, []) if self._group.size > 1 else []
        self._mates.append(self)
        self._loop.on_nudge = self._wake_mates
        atexit.register(self.close)

    def abort(self, request_id: str, detail: str = "") -> None:
        """Asks for the request to fail. Success may still win, so wait for the final event."""
        if (request := self._live.get(request_id)) is not None:
            self._signal(request, "abort", printable(str(detail)))

    def poll(self) -> list[Event]:
        """The events since the last poll. Every rank of a group must call it equally often."""
        if self._assembly.doorbell is not None:
            self._poll_group()
        elif self._loop.inbox or self._driver.votes:
            self._poll_alone()
        if self._loop.moving:
            self._loop.give_way()
        return self._take_events() if self._driver.events else []

    def wait(self, timeout_s: float | None = None) -> bool:
        """Sleeps until a poll is worth making, or for at most `timeout_s`. Returns whether it is."""
        loop, deadline = self._loop, math.inf if timeout_s is None else time.monotonic() + timeout_s
        while True:
            loop.news.clear()
            if self._driver.urgent or self._closed or any(each._is_awaited() for each in self._mates[:]):
                return True
            if not loop.news.wait(min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX)):
                return False

    def drain(self, timeout_s: float | None = None) -> list[Event]:
        """Refuses new requests, polls until the rest have ended, and closes. Aborts them at the timeout."""
        self.refuse_new()
        events, deadline = [], None if timeout_s is None else time.monotonic() + timeout_s
        while self._live and not self._closed:
            if deadline is not None and time.monotonic() >= deadline:
                deadline = None
                for request_id in self._live:
                    self.abort(request_id, f"it did not end within {timeout_s:g} s of drain")
            self.wait(None if deadline is None else deadline - time.monotonic())
            events += self.poll()
        return events + self.close()

    def refuse_new(self) -> None:
        """From now on, `register` leads to `Failed` on both sides. Live requests go on."""
        self._loop.submit(
            self._node.refuse, FailureReason.CLOSED, "the endpoint is draining. Use another one."
        )

    def close(self) -> list[Event]:
        """Tells the peers, stops all writing, and returns the remaining final events."""
        if self._closed or os.getpid() != self._process:  # A forked child has none of the threads.
            return []
        self._closed = True
        atexit.unregister(self.close)
        self._mates.remove(self)
        if not self._mates:
            _sharing.pop(self._group_id, None)
        if self._assembly.doorbell is None:
            self._poll_alone()
        self._assembly.leave()
        self._loop.submit(self._node.close)
        deadline = time.monotonic() + _CLOSE_TIMEOUT_S
        self._poll_alone()
        while self._driver.voters and time.monotonic() < deadline:
            self._loop.news.wait(0.01)
            self._loop.news.clear()
            self._poll_alone()
        self._resources.close()
        self._poll_alone()
        self._monitor.close()
        self._loop.news.set()
        return self._take_events()

    def story(self, request_id: str) -> Story | None:
        """What happened to a live or recent request, and what it waits for."""
        with self._loop.lock:
            self._loop.feed()
            return self._monitor.journal.story(request_id)

    def register_metrics(self, registry: CollectorRegistry | None = None, name: str | None = None) -> None:
        """Adds this rank's metrics to a Prometheus registry, by default the global one, until `close`."""
        self._monitor.register_metrics(registry, name)

    @property
    def metrics_port(self) -> int | None:
        """Where this rank serves `/metrics` and `/health`, if `Config.metrics_port` is set."""
        return self._monitor.metrics_port

    def stats(self) -> Stats:
        node, healthy = self._node, not (self._closed or self._loop.ailment)
        with self._loop.lock:
            return Stats(len(self._live), node.moved_bytes, len(node.peers), node.dropped.total(), healthy)

    def transports(self) -> dict[str, TransportChoice]:
        """For each peer rank now linked, by address: what was chosen, and why."""
        with self._loop.lock:
            return {
                format_addr(peer.address): TransportChoice(
                    peer.terms.paths[0].transport, peer.terms.paths[0].value, peer.terms.why
                )
                for peer in self._node.peers.values()
                if peer.terms.paths
            }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # For the four endpoints.

    def _describe(self, rank: int, ranks: int) -> Holdings:
        raise NotImplementedError

    def _after_agreement(self) -> None:
        """Collectives that the agreed transitions ask for. May raise `GroupError`."""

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
        self._live[request.id] = request
        self._loop.submit(self._node.register, request)

    def _signal(self, request: _RequestT, signal: str, fact: object = None) -> None:
        self._loop.submit(self._driver.signal, request, signal, fact)

    def _take_events(self) -> list[Event]:
        events, self._driver.events = self._driver.events, []
        if self._export is not None and isinstance(self._node, SenderNode):
            self._export.publish(self._node.halts)  # Before the host can reuse any page.
        for event in events:
            if type(event) is not Bootstrapped:
                del self._live[event.request_id]
                self._handed.pop(event.request_id, None)
        return events

    # Polling.

    def _is_awaited(self) -> bool:
        return self._assembly.doorbell is not None and self._assembly.polls < self._loop.polls_wanted

    def _wake_mates(self) -> None:
        for each in self._mates[:]:
            each._loop.news.set()

    def _poll_alone(self) -> None:
        with self._loop.lock:
            self._loop.feed()
            while self._driver.votes:
                self._driver.count([self._driver.take_ballot()])
            self._loop.wake_if_owed()

    def _poll_group(self) -> None:
        loop, driver, assembly = self._loop, self._driver, self._assembly
        try:
            if assembly.has_news():
                with loop.lock:
                    loop.feed()
                    ballot = driver.take_ballot()
                ballots = assembly.exchange(ballot)
                with loop.lock:
                    driver.now = time.monotonic()
                    driver.count(ballots)
                    loop.wake_if_owed()
                self._after_agreement()
            if loop.inbox:
                with loop.lock:
                    loop.feed()
            news = driver.urgent
            assembly.ring(news)
            if news:
                loop.polls_wanted = max(loop.polls_wanted, assembly.polls + 1)
        except GroupError as error:
            assembly.leave()
            loop.ailment = f"its group failed: {error}"
            loop.on_ailment()
            loop.submit(self._node.leave_group, f"{loop.ailment}. Restart all ranks of the group.")
            self._poll_alone()

    def _bootstrap_port(self) -> int:
        assert self._assembly.bootstrap is not None
        return self._assembly.bootstrap[1]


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
