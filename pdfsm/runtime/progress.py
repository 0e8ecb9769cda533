"""Who takes the turns. The host's calls take them inline, and one thread does while the host is silent."""

from __future__ import annotations

import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from pdfsm._events import FailureReason
from pdfsm.protocol.link.commands import Post
from pdfsm.runtime.network import SocketNetwork
from pdfsm.runtime.sleeper import Sleeper
from pdfsm.runtime.turn import Turn
from pdfsm.transports.copier import GpuCopier
from pdfsm.wire.messages import Address, Envelope, Nudge

_log = logging.getLogger("pdfsm")
_STAND_BACK_S, _LED_SLEEP_S, _LONGEST_SLEEP_S = 0.0005, 0.005, 1.0
# A scheduler that waits keeps the GIL from nobody. So for a while after any news it only naps: that way it
# sees a forward pass end, and beside a GPU its core stays warm, which halves the time of the next turn.
_NAP_S, _NAPPING_S = 0.00002, 0.1
_PAUSE_AFTER_ERROR_S = 0.01


class ProgressThread:
    """Only whoever holds `lock` touches the manager and the sockets."""

    def __init__(
        self, turn: Turn, network: SocketNetwork, sleeper: Sleeper, copies: Collection[object]
    ) -> None:
        """`copies` are those that other threads are making, or are about to."""
        self.turn, self.executor, self.manager, self.inbox = turn, turn.executor, turn.manager, turn.inbox
        self.lock = threading.Lock()
        self.on_error: Callable[[], None] = lambda: None
        self.on_waking: Callable[[], None] = lambda: None
        """Called by the thread, outside the lock, at least once a second."""
        self._network, self._sleeper, self._copies, self._error = network, sleeper, copies, ""
        self._transports = list(self.executor.transports.values())
        self._due_s = self._sleeps_until = 0.0
        self._scheduler, self._on_gpu = 0, isinstance(self.executor.copier, GpuCopier)
        self._stopping = self._is_inline = False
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

    def catch_up(self) -> None:
        """Under the lock: takes in the host's calls and the time, without a whole turn."""
        if not self._stopping:
            self.turn.feed(len(self.inbox))

    def wake(self) -> None:
        self.turn.busy = True
        self._sleeper.wake()

    def nudge(self, siblings: list[Address], polls: int) -> None:
        envelope = Envelope(self.manager.ctx.info.epoch, 0, self.manager.IS_SENDER, 0, (Nudge(polls),))
        for index, address in enumerate(siblings):
            self.submit(self.manager.ctx.command, Post(-1 - index, address, envelope))

    def turn_inline(self, then: Callable[[], None] | None = None) -> None:
        """A turn on the host's thread. It waits only for the end of another thread's turn."""
        self._is_inline, self._scheduler = True, threading.get_ident()
        try:
            self._give_way()
            self._take(then)
            self._give_way()
        finally:
            self._is_inline = False
        if self._due_s < self._sleeps_until or self._sleeper.is_led:
            self._sleeper.wake()

    def lead(self, deadline_s: float, is_over: Callable[[], bool]) -> None:
        """The host takes the turns while it waits, so that no second thread has to wake up."""
        sleeper, executor, is_scheduler = (
            self._sleeper,
            self.executor,
            self._scheduler == threading.get_ident(),
        )
        try:
            sleeper.set_led(True)
            self._take(None)
            while not is_over() and (now := time.monotonic()) < deadline_s:
                naps = (
                    is_scheduler
                    and now - self.turn.active_s < _NAPPING_S
                    and (self._on_gpu or executor.watches)
                )
                longest_s = min(_NAP_S if naps else _LONGEST_SLEEP_S, deadline_s - now)
                is_woken = sleeper.host.sleep(min(max(0.0, self._due_s - now), longest_s))
                if (
                    is_woken
                    or time.monotonic() >= self._due_s
                    or any(each.has_moved() for each in executor.watches[:1])
                ):
                    self._take(None)
        finally:
            sleeper.set_led(False)
            if self._due_s < self._sleeps_until:
                sleeper.wake()

    def run(self) -> None:
        sleeper = self._sleeper
        while not self._stopping:
            if self._is_inline:  # A second turn would only lengthen the host's step.
                self._sleeps_until = 0.0
                sleeper.thread.sleep(_STAND_BACK_S, watch_socket=False)
                continue
            self._sleeps_until = math.inf  # Until it has decided, whoever leaves work behind must wake it.
            if sleeper.is_led:
                self._sleeps_until = max(self._due_s, time.monotonic() + _LED_SLEEP_S)
            else:
                self._take(None)
                self._sleeps_until = self._due_s
            self.on_waking()
            sleeper.thread.sleep(min(max(0.0, self._sleeps_until - time.monotonic()), _LONGEST_SLEEP_S))

    def begin_closing(self) -> None:
        self._network.closing.set()

    def stop(self) -> None:
        self._take(None)
        with self.lock:
            self._stopping = True
            self._network.close()
        self._sleeper.thread.wake()
        self.turn.on_news = self.on_error = self.on_waking = lambda: None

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

    def _take(self, then: Callable[[], None] | None) -> None:
        with self.lock:
            if self._stopping:
                self.inbox.clear()
                return
            try:
                self._under_way = threading.get_ident(), time.monotonic()
                self._due_s = self.turn.take(then)
            except BaseException as error:
                self.note_death("progress", error)
                if not isinstance(error, Exception):
                    raise
                self._due_s = time.monotonic() + _PAUSE_AFTER_ERROR_S
            finally:
                self._under_way = None
