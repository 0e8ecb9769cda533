"""In each worker: orders go to the `KVReceiver`, and the requests whose loads ended come back."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import attrs

from pdfsm import Event, Failed, FailureReason, KVReceiver
from pdfsm.engine.addresses import why_absent
from pdfsm.engine.handover import PREEMPTED, next_room
from pdfsm.engine.identity import STALE
from pdfsm.engine.outcomes import ABSENT_AFTER_S, Tally, is_final, was_aborted_with
from pdfsm.hosts.vllm._layout import Blocks, CacheLayout
from pdfsm.hosts.vllm._orders import Abort, Claim, Linger, Load
from pdfsm.hosts.vllm._request_ids import request_of
from pdfsm.hosts.vllm._steps import StepEnds


@attrs.define
class Transfer:
    claim: Claim
    load: Load | None = None
    since_s: float | None = None
    is_aborted: bool = False
    is_stale: bool = False
    linger: Linger | None = None


class Loading:
    def __init__(
        self, receiver: KVReceiver, layout: CacheLayout, tally: Tally, steps: StepEnds, zeroes_blocks: bool
    ) -> None:
        self.receiver, self._layout, self._tally, self._zeroes_blocks = receiver, layout, tally, zeroes_blocks
        self._past = steps.past
        self._live: dict[str, Transfer] = {}
        self._unanswered: dict[str, float] = {}
        """Claims that the sender should know at once, and when to give up on each."""
        self._ended: dict[str, bool] = {}
        """By request: whether its load failed."""
        self._freed: set[str] = set()

    def obey(self, orders: Sequence[Claim | Load | Linger | Abort]) -> None:
        for order in orders:
            transfer = self._live.get(order.transfer_id)
            match order:
                case Claim():
                    self._claim(Transfer(order))
                case Load() if transfer is not None:
                    transfer.load, transfer.since_s = order, time.monotonic()
                    self._receive(order)
                case Load(blocks=blocks) if blocks is not None:  # It failed before vLLM found blocks for it.
                    self._ended[order.request_id] = True
                case Linger() if transfer is not None:
                    transfer.linger = order
                case Linger():
                    self._freed.add(order.request_id)
                case Abort(transfer_id, detail) if transfer is not None:
                    transfer.is_aborted = True
                    self.receiver.abort(transfer_id, detail)

    def set_model_id(self, model_id: str, is_stale: bool) -> None:
        self.receiver.set_model_id(model_id)
        for transfer_id, transfer in self._live.items() if is_stale else ():
            transfer.is_stale = True
            self.receiver.abort(transfer_id, STALE)

    def poll(self, polls: int) -> dict[str, bool]:
        for transfer_id, deadline_s in list(self._unanswered.items()):
            if deadline_s > time.monotonic():
                break
            if self.receiver.is_sender_absent(transfer_id):
                self.receiver.abort(transfer_id, why_absent(self._live[transfer_id].claim.info))
            self._unanswered[transfer_id] = self._unanswered.pop(transfer_id) + ABSENT_AFTER_S / 4
        for _ in range(polls):
            self.hear(self.receiver.poll())
        ended, self._ended = self._ended, {}
        return ended

    def take_freed(self) -> set[str]:
        freed, self._freed = self._freed, set()
        return freed

    def hear(self, events: Sequence[Event], can_retry: bool = True) -> None:
        for event in events:
            if not is_final(event):
                continue
            transfer = self._live.pop(event.request_id)
            if transfer.is_stale and not isinstance(event, Failed):  # It had ended before the abort.
                event = Failed(event.request_id, FailureReason.MODEL_MISMATCH, STALE)
            failure = event if isinstance(event, Failed) else None
            self._unanswered.pop(event.request_id, None)
            if failure and failure.reason is FailureReason.FENCE_FAILED:
                raise RuntimeError(f"pdfsm cannot go on, as blocks may still be written: {failure.detail}")
            if was_aborted_with(event, PREEMPTED) and can_retry and not transfer.is_aborted:
                info = attrs.evolve(transfer.claim.info, room=next_room(transfer.claim.info.room))
                self._claim(
                    attrs.evolve(transfer, claim=attrs.evolve(transfer.claim, info=info), is_stale=False)
                )
                continue
            if transfer.load is not None and transfer.load.blocks is not None:
                self._ended[transfer.load.request_id] = failure is not None
            if transfer.linger is not None:
                self._freed.add(transfer.linger.request_id)
            name = request_of(event.request_id)
            self._tally.add(self.receiver, event, name, transfer.since_s, is_wanted=not transfer.is_aborted)

    def _claim(self, transfer: Transfer) -> None:
        claim = transfer.claim
        self._live[claim.transfer_id] = transfer
        self.receiver.register(claim.transfer_id, claim.info, fingerprint=claim.fingerprint)
        if claim.was_offered:
            self._unanswered[claim.transfer_id] = time.monotonic() + ABSENT_AFTER_S
        if transfer.load is not None:
            self._receive(transfer.load)

    def _receive(self, load: Load) -> None:
        layout, total = self._layout, load.num_tokens
        try:
            if load.blocks is None:
                tables = layout.no_tables(total)
                self.receiver.receive(load.transfer_id, tables, total, prefix_tokens=total, ready=self._past)
            else:
                tables = self._prepare(load, load.blocks)
                prefixes, ready = layout.prefixes(load.prefix_tokens), self._past if load.is_idle else None
                self.receiver.receive(
                    load.transfer_id,
                    tables,
                    total,
                    prefix_tokens=prefixes,
                    priority=load.priority,
                    ready=ready,
                )
        except ValueError as error:
            self.receiver.abort(load.transfer_id, f"its blocks cannot be filled: {error}")

    def _prepare(self, load: Load, blocks: Blocks) -> dict[str, Any]:
        """Returns their page tables."""
        if self._zeroes_blocks:
            self._layout.zero_unfilled(blocks, load.prefix_tokens, load.kept_tokens)
        return self._layout.destination(blocks, load.kept_tokens, load.num_tokens)
