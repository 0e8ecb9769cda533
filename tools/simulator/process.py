"""One rank in time: it takes a turn when woken or due, and may freeze or die."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

from pdfsm._config import secret_key
from pdfsm.check.fake.places import Pool
from pdfsm.check.fake.rank import Rank
from pdfsm.fsm.machine import Machine
from pdfsm.wire import codec
from pdfsm.wire.messages import Address, Envelope, PeerInfo
from tools.simulator.clock import Clock
from tools.simulator.coverage import StateLog
from tools.simulator.scenario import Instance, Scenario

_WAKE_S = 0.001
_POLL_INTERVAL_S = 0.1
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
        shape = (
            instance.layers or range(scenario.layers),
            2,
            scenario.heads,
            scenario.width,
            scenario.cell_bytes,
        )
        self.pool = Pool(
            *shape, index, instance.ranks, instance.pages, instance.page_size, instance.heads_first
        )
        layout, bases = (self.pool.layout, self.pool.bases) if scenario.payload == "kv" else (None, [])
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
        self.is_alive = self.is_listening = True
        self.vanished = False
        """Its machine lost power, and so resets no connection."""
        self.cannot_fence = False
        """A fault has hit a fence or a disconnect of this rank."""
        self.thaws_s = self.refuses_until_s = 0.0
        """Until the second, its transports and its copier raise instead of starting anything."""
        self._is_woken, self._alarm_s = False, math.inf

    @property
    def is_frozen(self) -> bool:
        return self.clock.now < self.thaws_s

    def later(self, delay_s: float, function: Callable[..., None], *arguments: Any) -> None:
        """Work of this process: a freeze holds it up, and a crash ends it."""
        self.clock.after(delay_s, self._do, function, arguments)

    def submit(self, function: Callable[..., None], *arguments: Any) -> None:
        self.rank.submit(function, *arguments)
        self.wake()

    def receive(self, packet: Envelope | bytes) -> None:
        with contextlib.suppress(codec.Malformed):
            secret = secret_key(self.instance.config)
            if envelope := codec.decode([packet], secret) if isinstance(packet, bytes) else packet:
                self.rank.io.incoming.append(envelope)
        self.wake()

    def wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self.clock.after(self.clock.jitter(_WAKE_S), self._do, self._turn_if_woken, ())

    def turn(self, then: Callable[[], None] | None = None) -> None:
        io, now = self.rank.io, self.clock.now
        io.now, io.failing, self._is_woken = now, now < self.refuses_until_s, False
        due_s = self.rank.take_turn(then)
        self.after_turn(self)
        if due_s > now:  # It oversleeps what it only polls for, or schedules would take too long.
            due_s = max(due_s, min(self.driver.next_deadline(), now + _POLL_INTERVAL_S))
        if due_s < self._alarm_s or self._alarm_s <= now:
            self._alarm_s = due_s
            self.clock.at(due_s, self._do, self._ring, (due_s,))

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
