"""In each worker: orders go to the `KVSender`, and the requests whose blocks are free come back."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from pdfsm import Bootstrapped, Event, KVSender
from pdfsm.engine.identity import STALE
from pdfsm.engine.outcomes import EXPIRED, GONE, Tally, is_final
from pdfsm.engine.passes import ForwardPass
from pdfsm.hosts.vllm._layout import CacheLayout
from pdfsm.hosts.vllm._orders import Abort, Offer, Orders, Send, Stream
from pdfsm.hosts.vllm._request_ids import request_of
from pdfsm.hosts.vllm._steps import StepEnds

_LEASE_CHECK_INTERVAL_S = 0.1
_DEADLOCK = "prefill's and decode's caches were full of different requests, and waited for each other"


class Sending:
    def __init__(self, sender: KVSender, layout: CacheLayout, tally: Tally, steps: StepEnds) -> None:
        self.sender, self._layout, self._tally, self._steps = sender, layout, tally, steps
        self._live: set[str] = set()
        self.settled: set[str] = set()
        """The transfers that have got a destination, or have ended."""
        self._held: dict[str, tuple[Send, float]] = {}
        """By transfer: the order, and when it came."""
        self._freed: set[str] = set()
        self._longest_lease_s, self._checked_s = math.inf, 0.0
        self._moved_s = math.inf
        """While the scheduler is starved: when there last was a way out."""
        self._pass: ForwardPass | None = None
        self._awaited: list[str] = []
        """The layers that it has yet to compute, last first."""
        self._computed: set[str] = set()

    def obey(self, orders: Orders) -> None:
        self._longest_lease_s = orders.longest_lease_s
        self._moved_s = min(self._moved_s, time.monotonic()) if orders.is_starved else math.inf
        self.end_forward()
        self._steps.begin(orders.step, orders.has_pass)
        for order in orders.sender:
            match order:
                case Offer(transfer_id, room, fingerprint):
                    self._live.add(transfer_id)
                    self.sender.register(transfer_id, room, fingerprint=fingerprint)
                case Abort(transfer_id, detail):
                    self.sender.abort(transfer_id, detail)
                case Send() if order.transfer_id not in self._live:
                    self._freed.add(order.request_id)
                case Send():
                    self._held[order.transfer_id] = order, time.monotonic()
                    self._send(order, first_token=order.first_token, ready=self._steps.of(order.step))
                case Stream():
                    self._pass = self._pass or self._begin_forward(orders)
                    self._send(order, last=False, ready=self._pass.step)

    def set_model_id(self, model_id: str, is_stale: bool) -> None:
        """Blocks that are complete keep their id, and a decode that still has it may take them."""
        self.sender.set_model_id(model_id)
        for transfer_id in self._live - self._held.keys() if is_stale else ():
            self.sender.abort(transfer_id, STALE)

    def note_layer(self, name: str) -> None:
        if self._pass is not None:
            self._computed.add(name)
            while self._awaited and self._awaited[-1] in self._computed:
                self._awaited.pop()
            self._pass.reach(len(self._layout.hooked_layers) - len(self._awaited))

    def end_forward(self) -> None:
        """A CUDA graph's replay reports no layers."""
        if self._pass is not None:
            self._pass.end()
            self._pass = None
            self._computed.clear()

    def poll(self, polls: int) -> set[str]:
        if self._held and time.monotonic() - self._checked_s > _LEASE_CHECK_INTERVAL_S:
            self._end_leases()
            self._end_deadlock()
        for _ in range(polls):
            self.hear(self.sender.poll())
        freed, self._freed = self._freed, set()
        return freed

    def drain(self, timeout_s: float) -> None:
        """No pass will run again, so only complete blocks are worth waiting for."""
        for transfer_id in self._live - self._held.keys():
            self.sender.abort(transfer_id, GONE)
        self.hear(self.sender.drain(timeout_s))

    def hear(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, Bootstrapped) or is_final(event):
                self.settled.add(event.request_id)
            if is_final(event):
                self._live.remove(event.request_id)
                if (held := self._held.pop(event.request_id, None)) is not None:
                    self._freed.add(held[0].request_id)
                name = request_of(event.request_id)
                self._tally.add(self.sender, event, name, held and held[1], is_wanted=False)

    def _send(self, order: Stream | Send, last: bool = True, **options: object) -> None:
        try:
            tables = self._layout.source(order.blocks, order.num_tokens, last)
            self.sender.send(order.transfer_id, tables, order.num_tokens, last=last, **options)  # type: ignore[arg-type]
        except ValueError as error:
            self.sender.abort(order.transfer_id, f"its blocks cannot be sent: {error}")

    def _begin_forward(self, orders: Orders) -> ForwardPass:
        self._awaited = self._layout.hooked_layers[::-1]
        num_tokens = sum([each.new_tokens for each in orders.sender if isinstance(each, Stream)])
        return ForwardPass(self.sender, len(self._awaited) + 1, num_tokens)

    def _end_leases(self) -> None:
        """Blocks that decode has asked for stay for as long as it lives."""
        self._checked_s = now = time.monotonic()
        for transfer_id, (order, since_s) in self._held.items():
            lease_s = min(order.lease_s, self._longest_lease_s)
            if now - since_s > lease_s and self.sender.is_unclaimed(transfer_id):
                self.sender.abort(transfer_id, EXPIRED)

    def _end_deadlock(self) -> None:
        """Decode has blocks only for prompts that find none here, and none for those that fill this cache."""
        if self._moved_s == math.inf:
            return
        placed = {each for each in self._live if self.sender.status(each) != "Bootstrapping"}
        if not placed or not placed.isdisjoint(self._held):
            self._moved_s = time.monotonic()
        elif time.monotonic() - self._moved_s > self._held[newest := next(reversed(self._held))][0].lease_s:
            self.sender.abort(newest, _DEADLOCK)
