"""One rank in time: it takes turns as `runtime/progress.py` does, and may freeze or die."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from pdfsm._config import secret_key
from pdfsm.check.fake.rank import Rank
from pdfsm.fsm.machine import Machine
from pdfsm.wire import codec
from pdfsm.wire.messages import Address, Envelope, PeerInfo
from tools.simulator.clock import Clock
from tools.simulator.coverage import StateLog
from tools.simulator.pool import Pool
from tools.simulator.scenario import Instance, Scenario

_WAKE_S = 0.001
_POLL_INTERVAL_S = 0.03
_NUMBERS_PER_RANK = 1_000_000


class Process:
    def __init__(
        self,
        clock: Clock,
        scenario: Scenario,
        machines: Mapping[str, Machine],
        instance: Instance,
        name: str,
        epoch: int,
        address: Address,
    ) -> None:
        """The port of `address` is the rank plus 1. Its numbers count up from the epoch, which reads well."""
        self.clock, self.instance, self.name, self.address = clock, instance, name, address
        config, index = instance.config, address[1] - 1
        self.pool = pool = Pool(scenario, instance, index) if scenario.payload == "kv" else None
        layout, bases = (pool.layout, pool.bases) if pool else (None, [])
        info = PeerInfo(
            epoch,
            index,
            instance.ranks,
            address,
            (),
            config.staging_bytes,
            config.verify,
            layout,
            pp_rank=config.pp_rank,
            pp_size=config.pp_size,
        )
        self.log, seed = StateLog(clock, name), (epoch + index) * _NUMBERS_PER_RANK
        self.rank = rank = Rank(
            name, instance.is_sender, info, config, machines, seed, scenario.paths, bases,
            scenario.cell_bytes, self.log,
        )  # fmt: skip
        self.manager, self.driver, self.memory = rank.manager, rank.driver, rank.memory
        for path in scenario.paths:  # Some transports register at the start, and others on demand.
            if not instance.is_sender and path.kind != "read" and clock.chance(0.3):
                rank.executor.registrations[path.name] = rank.executor.transports[path.name].register()
        self.after_turn: Callable[[Process], None] = lambda _: None
        self.on_news: Callable[[], None] = lambda: None
        self.is_alive = self.is_listening = True
        self.vanished = False
        """Its machine lost power, and so resets no connection."""
        self.cannot_fence = False
        """A fault has hit a fence or a disconnect of this rank."""
        self.thaws_s = self.refuses_until_s = 0.0
        """Until the second, its transports and its copier raise instead of starting anything."""
        self._inbox: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._packets: list[Envelope | bytes] = []
        self._is_woken, self._alarm_s = False, math.inf

    @property
    def is_frozen(self) -> bool:
        return self.clock.now < self.thaws_s

    def later(self, delay_s: float, function: Callable[..., None], *arguments: Any) -> None:
        """Work of this process: a freeze holds it up, and a crash ends it."""
        self.clock.after(delay_s, self._do, function, arguments)

    def submit(self, function: Callable[..., None], *arguments: Any) -> None:
        self._inbox.append((function, arguments))
        self.wake()

    def receive(self, packet: Envelope | bytes) -> None:
        self._packets.append(packet)
        self.wake()

    def wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self.clock.after(self.clock.jitter(_WAKE_S), self._do, self._turn_if_woken, ())

    def turn(self, then: Callable[[], None] | None = None) -> None:
        rank, driver, now = self.rank, self.driver, self.clock.now
        rank.io.failing = now < self.refuses_until_s
        if self._is_woken or self._alarm_s <= now:
            self._catch_up()
        if then is not None:
            rank.set_time(now)
            then()
            rank.step()
        self.after_turn(self)
        if driver.urgent:
            self.on_news()
        due_s = driver.next_deadline()
        if rank.executor.running and any(each.poll_interval_s for each, _ in rank.executor.running.values()):
            due_s = min(due_s, now + _POLL_INTERVAL_S)
        if due_s < self._alarm_s:
            self._alarm_s = due_s
            self.clock.at(due_s, self._do, self._ring, (due_s,))

    def _catch_up(self) -> None:
        rank, driver, now = self.rank, self.driver, self.clock.now
        is_due, self._is_woken = self._alarm_s <= now, False
        if is_due:
            self._alarm_s = math.inf
            late_s = now - max(driver.next_deadline(), driver.now)
            if late_s > driver.timeouts["ping_interval_s"]:
                driver.postpone(late_s, but="ping_interval_s")
        rank.set_time(now)
        has_news = bool(self._inbox or self._packets or rank.executor.running or rank.executor.tasks)
        while self._inbox:
            function, arguments = self._inbox.popleft()
            function(*arguments)
        packets, self._packets = self._packets, []
        for packet in packets:
            self._deliver(packet)
        if has_news or rank.executor.watches:
            rank.step()
        if is_due and driver.next_deadline() <= now:
            driver.expire()
            rank.step()

    def _deliver(self, packet: Envelope | bytes) -> None:
        if isinstance(packet, Envelope):
            self.manager.deliver(packet)
            return
        try:
            envelope = codec.decode([packet], secret_key(self.instance.config))
        except codec.Malformed:
            return
        if envelope is None:
            self.manager.deliver_frame([packet])
        else:
            self.manager.deliver(envelope)

    def _do(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        if self.clock.now < self.thaws_s:
            self.clock.at(self.thaws_s + self.clock.jitter(_WAKE_S), self._do, function, arguments)
        elif self.is_alive:
            function(*arguments)

    def _turn_if_woken(self) -> None:
        if self._is_woken:
            self.turn()

    def _ring(self, due_s: float) -> None:
        if due_s == self._alarm_s:
            self.turn()
