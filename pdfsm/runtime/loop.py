"""The thread that keeps a node working between polls."""

from __future__ import annotations

import logging
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import zmq

from pdfsm._config import secret_key
from pdfsm._events import FailureReason
from pdfsm.net.channel import Channel
from pdfsm.protocol.commands import Post
from pdfsm.protocol.node import Node
from pdfsm.runtime.threads import Threads
from pdfsm.runtime.world import World
from pdfsm.transport.mover import Mover
from pdfsm.wire import codec
from pdfsm.wire.messages import Address, Envelope, Nudge
from pdfsm.wire.routes import Cargo

_log = logging.getLogger("pdfsm")
_WATCH_INTERVAL_MS = 1
_LONGEST_SLEEP_MS = 60_000
_PAUSE_AFTER_ERROR_S = 0.01


class Loop:
    """Other threads never touch the node. They `submit` facts, which whoever holds `lock` feeds to it."""

    def __init__(self, node: Node, cargo: Cargo, channel: Channel, mover: Mover) -> None:
        self.node, self.lock = node, threading.Lock()
        self.inbox: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self.news = threading.Event()
        """Set when a poll may have become worth making."""
        self.polls_wanted = 0
        self.ailment = ""
        self.on_ailment: Callable[[], None] = lambda: None
        self.threads = Threads(self._note_death)
        self._channel, self._secret = channel, secret_key(node.config)
        self._world = World(node, cargo, self._secret, channel, mover, self.threads, self.submit)
        self._alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        # Not closed with the loop: a thread that outlives it could write to whatever got the number next.
        weakref.finalize(self, os.close, self._alarm)
        self._woken = self._stopping = False
        self._timeout_ms, self._sleeps_until = 0, 0.0
        self._poller = zmq.Poller()
        self._poller.register(channel.listener, zmq.POLLIN)
        self._poller.register(self._alarm, zmq.POLLIN)
        self.threads.start("loop", self._run)

    def submit(self, function: Callable[..., None], *arguments: Any) -> None:
        self.inbox.append((function, arguments))
        self.wake()

    def wake(self) -> None:
        if not self._woken:
            self._woken = True
            os.eventfd_write(self._alarm, 1)

    def wake_if_owed(self) -> None:
        """Call under `lock`, after the node has worked on another thread."""
        if self.node.has_work() or self.node.driver.next_deadline() < self._sleeps_until:
            self.wake()

    def feed(self) -> None:
        """Call under `lock`."""
        self.node.driver.now = time.monotonic()
        while self.inbox:
            function, arguments = self.inbox.popleft()
            function(*arguments)

    def nudge(self, siblings: list[Address], polls: int) -> None:
        card = self.node.card
        envelope = Envelope(card.group, 0, self.node.IS_SENDER, 0, (Nudge(polls),))
        posts = [Post(-1 - index, address, envelope) for index, address in enumerate(siblings)]
        self.submit(lambda: self.node.commands.extend(posts))

    def stop(self, timeout_s: float) -> None:
        self._stopping = True
        os.eventfd_write(self._alarm, 1)
        self.threads.join(timeout_s)
        with self.lock:
            self.feed()
        self.on_ailment = lambda: None
        del self._world

    def _run(self) -> None:
        while not self._stopping:
            if not self.threads.guard("loop", self._step):
                self._timeout_ms = 0
                time.sleep(_PAUSE_AFTER_ERROR_S)
        self._timeout_ms = 0
        self.threads.guard("loop", self._step)
        self._world.stop()
        self._channel.close()

    def _step(self) -> None:
        ready = dict(self._poller.poll(self._timeout_ms))
        if self._alarm in ready:
            os.eventfd_read(self._alarm)
        messages = self._channel.receive() if self._channel.listener in ready else ()
        node, driver = self.node, self.node.driver
        with self.lock:
            self._woken = False
            self.feed()
            for parts in messages:
                self._deliver(parts)
            self._world.check_watches()
            driver.expire()
            commands = node.flush()
            self._sleeps_until = driver.next_deadline()
            sleep_s = self._sleeps_until - driver.now
            if driver.urgent:
                self.news.set()
        watched = len(self._world.watches)
        for command in commands:
            try:
                self._world.execute(command)
            except Exception as error:  # Requests wait for the commands behind it.
                self._note_death("loop", error)
        self._timeout_ms = max(0, math.ceil(min(sleep_s * 1000, _LONGEST_SLEEP_MS)))
        if self._world.watches:
            self._timeout_ms = min(
                self._timeout_ms, _WATCH_INTERVAL_MS if len(self._world.watches) == watched else 0
            )

    def _deliver(self, parts: list[bytes]) -> None:
        try:
            envelope, frame = codec.decode(parts, self._secret)
        except codec.Malformed as error:
            self.node.dropped[error.kind] += 1
            return
        if (
            envelope is not None
            and envelope.link == self.node.card.group
            and isinstance(envelope.messages[0], Nudge)
        ):
            self.polls_wanted = max(self.polls_wanted, envelope.messages[0].polls)
            self.news.set()
        else:
            self.node.deliver(envelope, frame)

    def _note_death(self, thread: str, error: BaseException) -> None:
        if not self.ailment:
            self.ailment = f"its {thread} thread failed with {error!r}"
            _log.error("the %s thread failed, so every request now fails", thread, exc_info=error)
            problem = f"{self.ailment}. Restart this endpoint, and report the logged traceback."
            self.submit(self.node.fail_all, FailureReason.INTERNAL_ERROR, problem)
            self.on_ailment()
