"""One start of a tensor-parallel group: its polls, its pages, and its deaths."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from pdfsm._events import Bootstrapped, Event, Failed, FailureReason
from pdfsm.check.fake.host import HostRequest
from pdfsm.check.properties import Property, Violation
from pdfsm.fsm.agreement import Vote
from pdfsm.protocol.receive.embedding import EmbeddingRecvRequest
from tools.simulator.clock import Clock
from tools.simulator.process import Process

_POLL_S = 0.005
_BLOCKED_S = 0.25
_CLOSE_TIMEOUT_S = 10.0


class LiveRequest(Protocol):
    live: HostRequest

    @property
    def lacks_a_rank(self) -> bool: ...

    @property
    def may_lack_a_rank(self) -> bool: ...

    def on_event(self, event: Event) -> None: ...


class Scheduler:
    """The host's thread on one rank."""

    def __init__(self, process: Process) -> None:
        self.process, self.name = process, process.name
        self.live: dict[str, LiveRequest] = {}
        self.backlog: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        """The calls that wait for a poll or a freeze to end."""
        self.gathers: list[EmbeddingRecvRequest] = []
        self.is_alone, self.is_closing, self.version = process.instance.ranks == 1, False, 0
        self.model_id: str | None = None

    def update(self, version: int) -> None:
        if version > self.version:
            self.process.clock.say(self.name, f"set_model_id({version})")
            self.version, self.model_id = version, f"version={version}"
            self.process.manager.ctx.model_id = self.model_id

    def poll_alone(self) -> None:
        self.process.turn(self.process.rank.turn.count_own_votes)
        self.hand_out()

    def hand_out(self) -> None:
        driver, clock = self.process.driver, self.process.clock
        events, driver.events = driver.events, []
        for event in events:
            if clock.transcript:
                clock.say(self.name, f"EVENT {event}")
            if event.request_id not in self.live:
                raise Violation(
                    Property.ONE_ENDING, f"{self.name} got {event} for a request that is not live"
                )
            is_final = not isinstance(event, Bootstrapped)
            (self.live.pop(event.request_id) if is_final else self.live[event.request_id]).on_event(event)

    def close(self) -> None:
        process = self.process
        process.clock.say(self.name, "close()")
        if self.is_alone:
            self.poll_alone()
        self.is_closing = self.is_alone = True
        process.submit(process.rank.turn.close)
        self._go_on_closing(process.clock.now + _CLOSE_TIMEOUT_S, 0.02)

    def _go_on_closing(self, deadline_s: float, pause_s: float) -> None:
        process = self.process
        self.poll_alone()
        if process.rank.turn.is_closing() and process.clock.now < deadline_s:
            process.later(pause_s, self._go_on_closing, deadline_s, min(2 * pause_s, 1))
            return
        process.submit(process.manager.give_up)
        self.poll_alone()
        process.is_listening = False
        if self.live:
            raise Violation(Property.ONE_ENDING, f"close() on {self.name} did not end {list(self.live)}")


class Host:
    """Polls as `runtime/endpoint.py` does, and only when `wait` would return, so lost news means a hang."""

    def __init__(self, clock: Clock, name: str, processes: Sequence[Process]) -> None:
        self.clock, self.name, self.processes, self.instance = clock, name, processes, processes[0].instance
        self.schedulers = [Scheduler(each) for each in processes]
        self.free_pages = clock.random.sample(range(self.instance.pages), self.instance.pages)
        self.waiting: list[Callable[[], bool]] = []
        """Each takes its pages, if enough are free."""
        self.on_down: Callable[[Host], None] = lambda _: None
        self.paused_until_s = 0.0
        self.is_doomed = self.is_blocked = False
        self._is_due = self._has_news = self._is_polling = False
        for each in processes:
            each.rank.turn.on_news = self.wake

    def call(self, scheduler: Scheduler, function: Callable[..., None], *arguments: Any) -> None:
        scheduler.backlog.append((function, arguments))
        self._resume(scheduler)

    def deal_pages(self) -> None:
        self.waiting = [take for take in self.waiting if not take()]

    def wake(self) -> None:
        if not self._is_due:
            self._is_due = True
            self.clock.at(max(self.paused_until_s, self.clock.now) + self.clock.jitter(_POLL_S), self._poll)

    def _resume(self, each: Scheduler) -> None:
        while each.backlog and not each.process.is_frozen and (each.is_alone or not self._is_polling):
            function, arguments = each.backlog.popleft()
            if each.process.is_alive:
                function(*arguments)

    # Polling.

    def _poll(self) -> None:
        self._is_due = False
        if self.clock.now < self.paused_until_s:
            self.wake()
            return
        for each in self.schedulers:
            if each.is_alone and each.process.is_listening and not each.process.is_frozen:
                each.poll_alone()
        if not self._is_polling and any(
            each.process.is_alive and not each.is_alone for each in self.schedulers
        ):
            self._is_polling = True
            self._meet(self.clock.now + self.instance.config.group_timeout_s)

    def _meet(self, deadline_s: float) -> None:
        self.is_blocked = any(each.is_frozen for each in self.processes)
        if self._lacks_a_rank() or self.clock.now >= deadline_s:
            self._break_group()
        elif self.is_blocked:
            self.clock.after(_BLOCKED_S, self._meet, deadline_s)
        elif self._has_news:
            for each in self.processes:
                each.turn()
            votes = [each.driver.take_votes() for each in self.processes]
            self.clock.after(self.clock.jitter(_POLL_S / 2), self._count, votes)
        else:
            self._end_poll()

    def _lacks_a_rank(self) -> bool:
        return any(each.is_alone or not each.process.is_alive for each in self.schedulers)

    def _count(self, votes: list[list[Vote]]) -> None:
        """If a rank dies during the exchange, it may still end well for some of the others."""
        is_whole = not self._lacks_a_rank()
        for each in self.schedulers:
            if is_whole or (each.process.is_alive and not each.is_alone and self.clock.chance(0.5)):
                each.process.turn(functools.partial(each.process.driver.count, votes))
        if not is_whole:
            self._break_group()
            return
        self._check_agreement()
        for each in self.schedulers:
            each.hand_out()
        self._gather_rows()
        self._end_poll()

    def _check_agreement(self) -> None:
        """A rank that registers too late, or never, is left out of the group's ending."""

        def is_common(scheduler: Scheduler, event: Event) -> bool:
            request = scheduler.live.get(event.request_id)
            if request is None or not isinstance(event, Failed):
                return True
            if event.reason is FailureReason.FENCE_FAILED:  # It takes the place of any other reason.
                return not request.lacks_a_rank
            return not (event.reason is FailureReason.GROUP_FAILED and request.may_lack_a_rank)

        seen = [[e for e in each.process.driver.events if is_common(each, e)] for each in self.schedulers]
        if any(events != seen[0] for events in seen):
            raise Violation(Property.RANKS_AGREE, f"one poll gave the ranks of {self.name} {seen}")

    def _gather_rows(self) -> None:
        if len({tuple(request.id for request in each.gathers) for each in self.schedulers}) > 1:
            raise Violation(Property.RANKS_AGREE, f"the ranks of {self.name} would gather different requests")
        for requests in zip(*(each.gathers for each in self.schedulers), strict=True):
            cells = tuple(cell for each in self.schedulers for cell in each.live[requests[0].id].live.shard())
            for process, request in zip(self.processes, requests, strict=True):
                process.memory.store(cells, "the gather")
                process.submit(process.driver.signal, request, "gathered")
        for each in self.schedulers:
            each.gathers.clear()

    def _end_poll(self) -> None:
        self._is_polling = False
        self._has_news = any(each.driver.urgent for each in self.processes)
        for each in self.schedulers:
            self._resume(each)
        if self._has_news or self._lacks_a_rank():
            self.wake()

    def _break_group(self) -> None:
        for each in self.schedulers:
            each.process.later(0, self._leave_group, each)
        self.doom()

    def _leave_group(self, each: Scheduler) -> None:
        if not each.is_alone:
            each.is_alone = True
            each.gathers.clear()
            each.process.submit(each.process.manager.leave_group, "its group failed")
            each.poll_alone()
            self._resume(each)

    # Faults.

    def freeze(self, scheduler: Scheduler, duration_s: float) -> None:
        scheduler.process.thaws_s = max(scheduler.process.thaws_s, self.clock.now + duration_s)
        scheduler.process.later(0, self._thaw, scheduler)
        self.wake()

    def close(self, scheduler: Scheduler) -> None:
        self.call(scheduler, self._close, scheduler)

    def doom(self) -> None:
        """A supervisor closes what is left of the group, and starts it again."""
        if not self.is_doomed:
            self.is_doomed, clock = True, self.clock
            delay_s = clock.jitter(clock.random.choice((0.02, 0.5)))
            for each in self.schedulers:
                clock.after(delay_s, self.close, each)
            clock.after(delay_s + (6.0 if clock.chance(0.05) else clock.jitter(0.2)), self.on_down, self)

    def _thaw(self, scheduler: Scheduler) -> None:
        self._resume(scheduler)
        self.wake()

    def _close(self, scheduler: Scheduler) -> None:
        if not scheduler.is_closing:
            self.paused_until_s = 0.0
            scheduler.close()
            self.wake()
