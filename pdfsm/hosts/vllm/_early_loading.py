"""In each worker: the KV of a request that waits for blocks goes to host memory, so prefill need not wait."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from pdfsm import Event, Failed, FailureReason, HostReceiver, RemotePrefillDone
from pdfsm.engine.outcomes import CANCELLED
from pdfsm.hosts.vllm._loading import Loading, Transfer
from pdfsm.hosts.vllm._orders import Abort, Claim, Linger, Load


class EarlyLoading(Loading):
    """It holds back a request's success until its blocks are filled, or nobody needs them."""

    receiver: HostReceiver

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._arrived: dict[str, RemotePrefillDone] = {}
        self._stream: torch.cuda.Stream | None = None

    def take(self, orders: Sequence[Claim | Load | Linger | Abort]) -> list[Claim | Load | Linger | Abort]:
        """Obeys those that are its own, and returns the others."""
        if (device := self._layout.cache.device).type == "cuda":
            self._stream = torch.cuda.current_stream(device)  # The model's. A poll may come on another.
        own = {each.transfer_id for each in orders} & self._live.keys()
        self.obey([each for each in orders if each.transfer_id in own])
        self.hear(())  # New requests get the room that this frees.
        for each in orders:
            if isinstance(each, Claim) and each.early_tokens and self.receiver.has_room(each.early_tokens):
                own.add(each.transfer_id)
                self.obey([each])
        return [each for each in orders if each.transfer_id not in own]

    def hear(self, events: Sequence[Event], can_retry: bool = True) -> None:
        self._arrived |= {each.request_id: each for each in events if isinstance(each, RemotePrefillDone)}
        told: list[Event] = [each for each in events if not isinstance(each, RemotePrefillDone)]
        for transfer_id, success in list(self._arrived.items()):
            transfer = self._live[transfer_id]
            if transfer.is_aborted:
                told.append(Failed(transfer_id, FailureReason.ABORTED, CANCELLED))
            elif not can_retry:
                told.append(Failed(transfer_id, FailureReason.CLOSED, "its engine has stopped"))
            elif transfer.is_stale:
                told.append(success)  # `Loading` fails it.
            elif transfer.load is not None:
                told.append(self._fill(transfer.load) or success)
            else:
                continue
            del self._arrived[transfer_id]
            self.receiver.discard(transfer_id)
        super().hear(told, can_retry)

    def _claim(self, transfer: Transfer) -> None:
        super()._claim(transfer)
        claim = transfer.claim
        self.receiver.reserve(claim.transfer_id, claim.early_tokens, priority=claim.priority)

    def _receive(self, load: Load) -> None:
        """`hear` fills the blocks."""

    def _fill(self, load: Load) -> Failed | None:
        if load.blocks is None:
            return None
        try:
            with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
                tables, prefixes = self._prepare(load, load.blocks), self._layout.prefixes(load.prefix_tokens)
                self.receiver.fill(load.transfer_id, tables, prefix_tokens=prefixes)
        except ValueError as error:
            return Failed(load.transfer_id, FailureReason.ABORTED, f"its blocks cannot be filled: {error}")
        return None
