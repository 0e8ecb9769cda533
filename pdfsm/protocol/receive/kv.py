"""What only a decode's request has: `specs/kv_receive.toml`."""

from __future__ import annotations

import attrs

from pdfsm._events import BootstrapInfo, FailureReason, FirstToken, RemotePrefillDone
from pdfsm.fsm.record import action, event, guard
from pdfsm.protocol.link.commands import ReadyEvent
from pdfsm.protocol.link.request import Slot
from pdfsm.protocol.receive.manager import RecvManager
from pdfsm.protocol.receive.recv_range import RecvRange
from pdfsm.protocol.receive.request import RecvRequest
from pdfsm.wire.messages import ChunkReady, Failure, Receipt


@attrs.frozen
class DstPages:
    range: RecvRange
    ready: ReadyEvent | None = None
    """The host's own work on the pages must end before ours begins."""
    priority: int = 0


class KVRecvRequest(RecvRequest):
    __slots__ = ()

    SPEC = "kv_receive"
    SIGNALS = RecvRequest.SIGNALS | {"receive"}

    def __init__(
        self,
        manager: RecvManager,
        request_id: str,
        info: BootstrapInfo,
        fingerprint: str | None,
        slot: Slot | None = None,
    ) -> None:
        super().__init__(manager.routes, manager.collisions, request_id, (info,), fingerprint)
        self.slot, self.sources[0].name = slot, self.digest

    def size_bytes(self, fact: object) -> int:
        wanted, info = fact.range if isinstance(fact, DstPages) else self.sources[0].range, self.ctx.info
        if wanted is None or info.layout is None:
            return 0
        prefixes = wanted.prefixes or (wanted.first,) * len(info.layout.groups)
        return info.layout.size_bytes(info.ranks, wanted.total, prefixes)

    def objection(self, chunk: ChunkReady) -> str | None:
        limit = self.ctx.config.max_top_logprobs
        if chunk.token is not None and len(chunk.token.top_logprobs) > limit:
            return f"sends {len(chunk.token.top_logprobs)} top logprobs, and max_top_logprobs is {limit} here"
        return None

    @guard
    def has_mixed_lengths(self, receipts: list[Receipt]) -> bool:
        return any(each.num_tokens != receipts[0].num_tokens for each in receipts)

    @action
    def fail_mixed_lengths(self, receipts: list[Receipt]) -> None:
        lengths = " and ".join(map(str, sorted({each.num_tokens for each in receipts})))
        detail = f"the ranks moved {lengths} tokens. All ranks of a side must pass the same num_tokens."
        self.adopt_failure([Failure(FailureReason.REQUEST_MISMATCH.value, detail, by_sender=False)])

    @action
    def note_destination(self, pages: DstPages) -> None:
        self.sources[0].range, self.sources[0].priority = pages.range, pages.priority
        self.await_event(pages.ready)

    @action
    def fill_slot(self, receipts: list[Receipt]) -> None:
        if self.slot is not None:
            self.slot.fill(_first_token(receipts))

    @event
    def remote_prefill_done(self, receipts: list[Receipt]) -> RemotePrefillDone:
        return RemotePrefillDone(self.id, _first_token(receipts), num_tokens=receipts[0].num_tokens)


def _first_token(receipts: list[Receipt]) -> FirstToken | None:
    """One sender rank's token is enough, and every receiver rank reports the same one."""
    return next((receipt.token.public() for receipt in receipts if receipt.token), None)
