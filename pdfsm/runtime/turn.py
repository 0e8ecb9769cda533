"""One turn of the protocol. The runtime, the checker and the simulator all take this one."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from pdfsm.runtime.executor import CommandExecutor
from pdfsm.wire.messages import Envelope, Nudge

_MAX_CALLS = 512
# For this long after a message, polls ask the socket themselves: a busy CPU can delay the thread's waking.
_ATTENTIVE_S = 0.02
# A turn waits briefly for copies on the GPU that are about to end: the next may be a whole step away.
_LINGER_BELOW_INTERVAL_S, _LEAST_LINGER_S, _LONGEST_LINGER_S, _GPU_BYTES_PER_S = 0.00005, 0.0002, 0.001, 1e12
# What wakes nobody is polled again after this share of the time since anything last happened.
_BACKOFF_SHARE, _LONGEST_POLL_INTERVAL_S, _LONGEST_WATCH_INTERVAL_S = 1 / 16, 0.005, 0.001


def _nothing() -> None:
    pass


class Turn:
    """The host's calls wait in `inbox`. It has no thread, no lock and no clock of its own."""

    def __init__(self, executor: CommandExecutor, clock: Callable[[], float]) -> None:
        self.executor, self.manager, self.driver = executor, executor.manager, executor.manager.driver
        self.inbox: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self.busy = False
        """Whether a poll should take a turn even though nothing has arrived."""
        self.polls_wanted = 0
        self.on_news: Callable[[], None] = _nothing
        """A poll is worth making."""
        self.heard, self.active_s = 0, 0.0
        self._clock = clock

    def take(self, then: Callable[[], None] | None = None) -> float:
        """Returns when the next one is due, unless something arrives before."""
        executor, driver, self.busy = self.executor, self.driver, True
        self.feed(_MAX_CALLS)
        is_behind = executor.network.receive(self._deliver)
        worked = executor.step(self._advance_clock)
        if driver.next_deadline() <= driver.now and not is_behind:  # What is unread may be a sign of life.
            driver.expire()
            executor.step()
        if worked and executor.running and (executor.poll_interval_s() or 1) < _LINGER_BELOW_INTERVAL_S:
            is_behind = self._linger(is_behind)
        if then is not None:
            then()
            executor.step()
        if driver.urgent:
            self.on_news()
        return self._next(worked, is_behind)

    def feed(self, limit: int) -> None:
        self._advance_clock()
        for _ in range(min(limit, len(self.inbox))):
            function, arguments = self.inbox.popleft()
            function(*arguments)

    def count_own_votes(self) -> None:
        """The poll of a rank that decides alone."""
        while self.driver.votes:
            self.driver.count([self.driver.take_votes()])

    def close(self) -> None:
        """Poll while `is_closing`, and then have the manager `give_up`."""
        self.manager.close()
        self.executor.close()

    def is_closing(self) -> bool:
        return bool(self.driver.voters) or self.executor.is_closing()

    def _next(self, worked: bool, is_behind: bool) -> float:
        executor, driver = self.executor, self.driver
        if self.manager.heard != self.heard or (worked and (executor.running or executor.watches)):
            self.heard, self.active_s = self.manager.heard, driver.now
        due, quiet_s = driver.next_deadline(), driver.now - self.active_s
        has_work = executor.running or executor.tasks or executor.watches
        if has_work and (interval_s := executor.poll_interval_s()) is not None:
            longest_s = _LONGEST_WATCH_INTERVAL_S if executor.watches else _LONGEST_POLL_INTERVAL_S
            due = min(due, self._clock() + max(interval_s, min(quiet_s * _BACKOFF_SHARE, longest_s)))
        self.busy = bool(has_work or (driver.votes and driver.tally.size == 1)) or quiet_s < _ATTENTIVE_S
        if self.inbox or is_behind:
            self.busy, due = True, 0.0
        return due

    def _linger(self, is_behind: bool) -> bool:
        """Messages that come meanwhile are work for that time."""
        executor = self.executor
        size_bytes = sum([each.size_bytes for job in executor.running for each in job.ranges])
        until = self._clock() + min(_LEAST_LINGER_S + size_bytes / _GPU_BYTES_PER_S, _LONGEST_LINGER_S)
        while executor.running and self._clock() < until:
            is_behind = is_behind or executor.network.receive(self._deliver)
            executor.step()
        return is_behind

    def _advance_clock(self) -> None:
        """A turn long overdue means that this process did not run. That is no peer's silence or slowness."""
        driver, now = self.driver, self._clock()
        if now - driver.now > (limit_s := driver.timeouts["ping_interval_s"]):
            late_s = now - max(driver.next_deadline(), driver.now)
            if late_s > limit_s:
                driver.postpone(late_s, but="ping_interval_s")
        driver.now = now

    def _deliver(self, envelope: Envelope) -> None:
        if isinstance(first := envelope.messages[0], Nudge) and envelope.link == self.manager.ctx.info.epoch:
            self.polls_wanted = max(self.polls_wanted, first.polls)
            self.on_news()
        else:
            self.manager.deliver(envelope)
