"""Turns of the protocol. The host's calls take them inline, and one thread does while the host is silent."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from pdfsm._events import FailureReason
from pdfsm.net.channel import MAX_RECEIVED_AT_ONCE
from pdfsm.protocol.link.commands import Post
from pdfsm.runtime.executor import CommandExecutor
from pdfsm.runtime.network import SocketNetwork
from pdfsm.runtime.sleeper import Sleeper
from pdfsm.wire import codec
from pdfsm.wire.messages import Address, Envelope, Hello, Nudge

_log = logging.getLogger("pdfsm")
_MAX_CALLS_PER_TURN = 512
# For this long after a message, polls ask the socket themselves: a busy CPU can delay the thread's waking.
_ATTENTIVE_S = 0.02
# A turn waits briefly for copies on the GPU that are about to end: the next may be a whole step away.
_LINGER_BELOW_INTERVAL_S, _LEAST_LINGER_S, _LONGEST_LINGER_S, _GPU_BYTES_PER_S = 0.00005, 0.0002, 0.001, 1e12
# What wakes nobody is polled again after this share of the time since anything last happened.
_BACKOFF_SHARE, _LONGEST_POLL_INTERVAL_S, _LONGEST_WATCH_INTERVAL_S = 1 / 16, 0.005, 0.001
_STAND_BACK_S, _LONGEST_SLEEP_S = 0.0005, 60.0
_PAUSE_AFTER_ERROR_S = 0.01


class ProgressThread:
    """The host's calls wait in `inbox`. Only whoever holds `lock` touches the manager and the sockets."""

    def __init__(
        self, executor: CommandExecutor, network: SocketNetwork, sleeper: Sleeper, copies: Collection[object]
    ) -> None:
        """`copies` are those that other threads are making, or are about to."""
        self.executor, self.manager, self.lock = executor, executor.manager, threading.Lock()
        self.inbox: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self.busy = False
        """Whether a poll should take a turn even though the socket has not woken the thread."""
        self.polls_wanted = 0
        self.on_news: Callable[[], None] = lambda: None
        self.on_error: Callable[[], None] = lambda: None
        self._network, self._sleeper, self._copies, self._error = network, sleeper, copies, ""
        self._transports = list(executor.transports.values())
        self._heard, self._active_s, self._sleeps_until = 0, 0.0, 0.0
        self._stopping = self._is_inline = self._stands_back = False
        self._under_way: tuple[int, float] | None = None
        """The thread that is taking a turn, and since when."""

    @property
    def error(self) -> str:
        """What has broken this rank for good, or nothing."""
        return self._error or self.manager.error

    def health_problem(self) -> str:
        """Also a turn that hangs, as in a user's guard. It takes no lock."""
        turn, limit_s = self._under_way, self.manager.ctx.config.peer_timeout_s
        if self.error or turn is None or time.monotonic() - turn[1] < limit_s:
            return self.error
        frame = sys._current_frames().get(turn[0])
        place = frame and f", and is in {frame.f_code.co_name} at {frame.f_code.co_filename}:{frame.f_lineno}"
        return f"a turn has run for more than peer_timeout_s={limit_s:g}{place or ''}"

    def submit(self, function: Callable[..., None], *arguments: Any) -> None:
        self.inbox.append((function, arguments))
        self.wake()

    def wake(self) -> None:
        self.busy = True
        self._sleeper.wake()

    def nudge(self, siblings: list[Address], polls: int) -> None:
        envelope = Envelope(self.manager.ctx.info.epoch, 0, self.manager.IS_SENDER, 0, (Nudge(polls),))
        for index, address in enumerate(siblings):
            self.submit(self.manager.ctx.command, Post(-1 - index, address, envelope))

    def turn_inline(self, then: Callable[[], None] | None = None) -> None:
        """A turn on the host's thread. It waits only for the end of another thread's turn."""
        self._is_inline = True
        try:
            self._give_way()
            with self.lock:
                due = self._turn(then)
            self._give_way()
        finally:
            self._is_inline = False
        if due < self._sleeps_until:
            self._sleeper.wake()

    def take_over(self) -> None:
        """The host is about to sleep."""
        if self._stands_back:
            self._sleeper.wake()

    def feed(self, limit: int) -> None:
        """Call under `lock`."""
        self._advance_clock()
        for _ in range(min(limit, len(self.inbox))):
            function, arguments = self.inbox.popleft()
            function(*arguments)

    def run(self) -> None:
        while not self._stopping:
            self._stands_back = self._is_inline
            if self._stands_back:  # A second turn would only lengthen the host's step.
                self._sleeps_until = 0.0
                self._sleeper.sleep(_STAND_BACK_S, watch_socket=False)
                continue
            with self.lock:
                self._sleeps_until = self._turn(None)
            self._sleeper.sleep(min(max(0.0, self._sleeps_until - time.monotonic()), _LONGEST_SLEEP_S))

    def begin_closing(self) -> None:
        self._network.closing.set()

    def stop(self) -> None:
        with self.lock:
            self._turn(None)
            self._stopping = True
            self._network.close()
        self._sleeper.wake()
        self.on_news = self.on_error = lambda: None

    def note_error(self, error: str) -> None:
        self._error = error
        self.on_error()

    def note_death(self, thread: str, error: BaseException) -> None:
        if not self._error:
            _log.error("the %s thread failed, so every request now fails", thread, exc_info=error)
            self.note_error(f"its {thread} thread failed with {error!r}")
            problem = f"{self._error}. Restart this endpoint, and report the logged traceback."
            self.submit(self.manager.fail_all, FailureReason.INTERNAL_ERROR, problem)

    def _give_way(self) -> None:
        """A thread needs the GIL to begin or end a copy, and a busy host would keep it for up to 5 ms."""
        if self._copies or True in [each.is_working() for each in self._transports]:
            time.sleep(0)

    def _turn(self, then: Callable[[], None] | None) -> float:
        """Returns when the next one is due."""
        if self._stopping:
            self.inbox.clear()
            return self._sleeps_until
        self.busy, self._under_way = True, (threading.get_ident(), time.monotonic())
        try:
            return self._work(then)
        except BaseException as error:
            self.note_death("progress", error)
            if not isinstance(error, Exception):
                raise
            return time.monotonic() + _PAUSE_AFTER_ERROR_S
        finally:
            self._under_way = None

    def _work(self, then: Callable[[], None] | None) -> float:
        executor, driver = self.executor, self.manager.driver
        self.feed(_MAX_CALLS_PER_TURN)
        is_behind = self._read_socket()
        worked = executor.step(self._advance_clock)
        if driver.next_deadline() <= driver.now and not is_behind:  # What is unread may be a sign of life.
            driver.expire()
            executor.step()
        interval_s = executor.poll_interval_s()
        if worked and interval_s is not None and interval_s < _LINGER_BELOW_INTERVAL_S:
            is_behind = self._linger(is_behind)
        if then is not None:
            then()
            executor.step()
        if driver.urgent:
            self.on_news()
        if self.manager.heard != self._heard or (worked and (executor.running or executor.watches)):
            self._heard, self._active_s = self.manager.heard, driver.now
        due, quiet_s = driver.next_deadline(), driver.now - self._active_s
        if (interval_s := executor.poll_interval_s()) is not None:
            longest_s = _LONGEST_WATCH_INTERVAL_S if executor.watches else _LONGEST_POLL_INTERVAL_S
            due = min(due, time.monotonic() + max(interval_s, min(quiet_s * _BACKOFF_SHARE, longest_s)))
        has_work = executor.running or executor.tasks or executor.watches
        self.busy = bool(has_work or (driver.votes and driver.tally.size == 1)) or quiet_s < _ATTENTIVE_S
        if self.inbox or is_behind:
            self.busy, due = True, 0.0
        return due

    def _read_socket(self) -> bool:
        """Returns whether messages may be left."""
        messages = self._network.channel.receive()
        for parts in messages:
            self._deliver(parts)
        return len(messages) == MAX_RECEIVED_AT_ONCE

    def _linger(self, is_behind: bool) -> bool:
        """Messages that come meanwhile are work for that time."""
        size_bytes = sum([each.size_bytes for job in self.executor.running for each in job.ranges])
        until = time.monotonic() + min(_LEAST_LINGER_S + size_bytes / _GPU_BYTES_PER_S, _LONGEST_LINGER_S)
        while self.executor.running and time.monotonic() < until:
            is_behind = is_behind or self._read_socket()
            self.executor.step()
        return is_behind

    def _advance_clock(self) -> None:
        """A turn long overdue means that this process did not run. That is no peer's silence or slowness."""
        driver, now = self.manager.driver, time.monotonic()
        late_s, driver.now = now - max(driver.next_deadline(), driver.now), now
        if late_s > driver.timeouts["ping_interval_s"]:
            driver.postpone(late_s, but="ping_interval_s")

    def _deliver(self, parts: list[bytes]) -> None:
        try:
            envelope = codec.decode(parts, self._network.secret)
        except codec.Malformed as error:
            self.manager.ctx.dropped[error.kind] += 1
            return
        if envelope is None:
            self.manager.deliver_frame(parts)
        elif envelope.link == self.manager.ctx.info.epoch and isinstance(envelope.messages[0], Nudge):
            self.polls_wanted = max(self.polls_wanted, envelope.messages[0].polls)
            self.on_news()
        else:
            reachability = self._network.reachability
            if envelope.link in reachability.unanswered and not isinstance(envelope.messages[0], Hello):
                reachability.note_answer(envelope.link)
            self.manager.deliver(envelope)
