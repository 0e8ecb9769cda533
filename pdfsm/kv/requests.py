"""The guards and actions that only KV requests have: `specs/kv_send.toml` and `specs/kv_receive.toml`."""

from __future__ import annotations

from typing import Protocol

import attrs

from pdfsm._events import LATER, BootstrapInfo, FailureReason, FirstToken, Later, RemotePrefillDone
from pdfsm.fsm.record import action, event, guard
from pdfsm.protocol.link.commands import ReadyEvent
from pdfsm.protocol.receive.manager import RecvManager
from pdfsm.protocol.receive.recv_range import RecvRange
from pdfsm.protocol.receive.request import RecvRequest
from pdfsm.protocol.receive.source import RecvSession
from pdfsm.protocol.send.claimant import SendSession
from pdfsm.protocol.send.manager import SendManager
from pdfsm.protocol.send.request import Chunk, SendRequest
from pdfsm.wire import tables
from pdfsm.wire.messages import ChunkReady, Failure, Receipt, TableUpdate, Token


class Slot(Protocol):
    """A request's row in the host's `MetadataBuffers`."""

    def fill(self, token: FirstToken | None) -> None: ...

    def free(self) -> None: ...


@attrs.frozen(eq=False)
class KVChunk(Chunk):
    first_token: FirstToken | Later | None = None


@attrs.frozen
class DstPages:
    range: RecvRange
    ready: ReadyEvent | None = None
    """The host's own work on the pages must end before ours begins."""
    priority: int = 0


class KVSendRequest(SendRequest):
    __slots__ = ("slot", "token", "token_is_set")

    SPEC = "kv_send"
    SIGNALS = SendRequest.SIGNALS | {"first_token"}

    def __init__(
        self,
        manager: SendManager,
        request_id: str,
        room: int,
        fingerprint: str | None,
        layers: int,
        slot: Slot | None = None,
    ) -> None:
        super().__init__(manager.rooms, manager.collisions, request_id, room, fingerprint, layers)
        self.slot, self.token_is_set = slot, False
        self.token: FirstToken | Later | None = None

    def seal(self) -> tuple[bool, Token | None]:
        if self.ctx.info.pp_rank + 1 < self.ctx.info.pp_size:  # Only the last stage samples.
            return True, None
        return self.token is not LATER, Token.of(self.token) if isinstance(self.token, FirstToken) else None

    def size_bytes(self, fact: object) -> int:
        chunk, info = fact if isinstance(fact, Chunk) else next(reversed(self.chunks), None), self.ctx.info
        return info.layout.size_bytes(info.ranks, chunk.stop) if chunk and info.layout else 0

    def table_updates(self, session: SendSession, shown_tokens: int) -> tuple[TableUpdate, ...]:
        """The entries from the first page that earlier chunks did not fill, for the groups that need them."""
        assert self.ctx.info.layout is not None
        groups, is_read = self.ctx.info.layout.groups, session.peer.terms.has_mode("read")
        if not (is_read or any(group.partial or group.slots for group in groups)):
            return ()
        return tuple(
            tables.pack(table, 0 if group.moves_last else group.full_pages(shown_tokens))
            if is_read or group.partial or group.slots
            else tables.pack(tables.EMPTY)
            for group, table in zip(groups, self.chunks[-1].memory.tables, strict=True)
        )

    @action
    def note_chunk_token(self, chunk: KVChunk) -> None:
        if isinstance(chunk.first_token, FirstToken):
            self.note_first_token(chunk.first_token)
        elif chunk.first_token is LATER and not self.token_is_set:
            self.token = LATER

    @action
    def note_first_token(self, token: FirstToken | None) -> None:
        self.token, self.token_is_set = token, True

    @action
    def free_slot(self) -> None:
        if self.slot is not None:
            self.slot.free()


class KVRecvRequest(RecvRequest):
    __slots__ = ("slot",)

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

    def objection(self, session: RecvSession, chunk: ChunkReady) -> str | None:
        limit = self.ctx.config.max_top_logprobs
        if chunk.token is not None and len(chunk.token.top_logprobs) > limit:
            return f"sends {len(chunk.token.top_logprobs)} top logprobs, and max_top_logprobs is {limit} here"
        return super().objection(session, chunk)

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

    @action
    def free_slot(self) -> None:
        if self.slot is not None:
            self.slot.free()

    @event
    def remote_prefill_done(self, receipts: list[Receipt]) -> RemotePrefillDone:
        return RemotePrefillDone(self.id, _first_token(receipts), num_tokens=receipts[0].num_tokens)


def _first_token(receipts: list[Receipt]) -> FirstToken | None:
    """One sender rank's token is enough, and every receiver rank reports the same one."""
    return next((receipt.token.public() for receipt in receipts if receipt.token), None)
