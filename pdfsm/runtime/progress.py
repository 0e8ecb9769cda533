"""The thread that keeps a node working between polls."""

from __future__ import annotations

import logging
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import zmq

from pdfsm._config import secret_key
from pdfsm._events import FailureReason
from pdfsm.net.channel import Channel
from pdfsm.protocol.commands import Copy, Post, Write
from pdfsm.protocol.node import Node
from pdfsm.runtime.threads import Threads
from pdfsm.runtime.world import World
from pdfsm.transport.mover import Mover
from pdfsm.wire import codec
from pdfsm.wire.messages import Address, Envelope, Nudge
from pdfsm.wire.routes import Cargo

_log = logging.getLogger("pdfsm")
_WATCH_INTERVAL_S = 0.001
_MOVING_S, _SPINNING_S = 0.02, 0.00002
_LONGEST_SLEEP_S = 60.0
_PAUSE_AFTER_ERROR_S = 0.01


class Loop:
    """Facts wait in `inbox`, and whoever holds `lock` feeds them to the node. Nothing else touches it."""

    def __init__(self, node: Node, cargo: Cargo, channel: Channel, mover: Mover) -> None:
        self.node, self.lock = node, threading.Lock()
        self.inbox: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self.news = threading.Event()
        """Set when a poll may have become worth making."""
        self.polls_wanted = 0
        self.on_nudge: Callable[[], None] = self.news.set
        self.moving = False
        """Whether bytes were moved lately."""
        self._moved_s = self._polled_s = 0.0
        self.ailment = ""
        self.on_ailment: Callable[[], None] = lambda: None
        self.threads = Threads(self._note_death)
        self._channel, self._secret = channel, secret_key(node.config)
        self._world = World(node, cargo, self._secret, channel, mover, self.threads, self._report)
        self._alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        # Not closed with the loop: a thread that outlives it could write to whatever got the number next.
        weakref.finalize(self, os.close, self._alarm)
        self._woken = self._stopping = self._stopped = False
        self._sleeps_until = 0.0
        self._turns = threading.Lock()
        """Keeps commands in order, and the sending sockets with one thread at a time."""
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

    def give_way(self) -> None:
        """A host that spins on `poll()` never drops the GIL, so each of our hops would wait 5 ms for it."""
        now = time.monotonic()
        if now > self._moved_s + _MOVING_S:
            self.moving = False
        elif now - self._polled_s < _SPINNING_S:
            time.sleep(0)
            now = time.monotonic()
        self._polled_s = now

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
                self._sleeps_until = 0.0
                time.sleep(_PAUSE_AFTER_ERROR_S)
        self._sleeps_until = 0.0
        self.threads.guard("loop", self._step)
        with self._turns:
            self._stopped = True
            self._world.stop()
            self._channel.close()

    def _step(self) -> None:
        sleep_s = min(max(0.0, self._sleeps_until - time.monotonic()), _LONGEST_SLEEP_S)
        ready = dict(self._poller.poll(math.ceil(sleep_s * 1000)))
        if self._alarm in ready:
            os.eventfd_read(self._alarm)
        messages = self._channel.receive() if self._channel.listener in ready else ()
        with self._turns:
            self._woken = False
            self._sleeps_until = self._take_turn(messages, with_clocks=True)

    def _report(self, function: Callable[..., None], *arguments: Any) -> None:
        """A worker takes a turn itself if it can, which spares the next piece a hop between threads."""
        self.inbox.append((function, arguments))
        if not self._turns.acquire(blocking=False):
            self.wake()
            return
        try:
            if not self._stopped and self._take_turn((), with_clocks=False) < self._sleeps_until:
                self.wake()
        except Exception as error:
            self._note_death("loop", error)
        finally:
            self._turns.release()

    def _take_turn(self, messages: Sequence[list[bytes]], with_clocks: bool) -> float:
        """Feeds the node and carries out its commands. Returns when the next turn is due."""
        node, driver, world = self.node, self.node.driver, self._world
        with self.lock:
            self.feed()
            for parts in messages:
                self._deliver(parts)
            if with_clocks:  # Only after reading the messages, or a busy process would take peers for silent.
                world.check_watches()
                driver.expire()
            commands, due = node.flush(), driver.next_deadline()
            if with_clocks:  # Under the lock, where `wake_if_owed` compares with it.
                self._sleeps_until = due
        if driver.urgent:
            self.news.set()
        watched = len(world.watches)
        for command in commands:
            if isinstance(command, Write | Copy):
                self.moving, self._moved_s = True, driver.now
            try:
                world.execute(command)
            except Exception as error:  # Requests wait for the commands behind it.
                self._note_death("loop", error)
        if len(world.watches) > watched:
            return 0.0
        return min(due, driver.now + _WATCH_INTERVAL_S) if world.watches else due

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
            self.on_nudge()
        else:
            self.node.deliver(envelope, frame)

    def _note_death(self, thread: str, error: BaseException) -> None:
        if not self.ailment:
            self.ailment = f"its {thread} thread failed with {error!r}"
            _log.error("the %s thread failed, so every request now fails", thread, exc_info=error)
            problem = f"{self.ailment}. Restart this endpoint, and report the logged traceback."
            self.submit(self.node.fail_all, FailureReason.INTERNAL_ERROR, problem)
            self.on_ailment()
