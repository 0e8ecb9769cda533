"""What only a prefill's request has: `specs/kv_send.toml`."""

from __future__ import annotations

import attrs

from pdfsm._events import LATER, FirstToken, Later
from pdfsm.fsm.record import action
from pdfsm.protocol.link.request import Slot
from pdfsm.protocol.send.manager import SendManager
from pdfsm.protocol.send.request import Chunk, SendRequest
from pdfsm.protocol.send.session import SendSession
from pdfsm.wire import tables
from pdfsm.wire.messages import TableUpdate, Token


@attrs.define(eq=False)
class KVChunk(Chunk):
    first_token: FirstToken | Later | None = None


class KVSendRequest(SendRequest):
    __slots__ = ("token", "token_is_set")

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

    def awaits_token(self) -> bool:
        return self.token is LATER and self._samples

    def final_token(self) -> Token | None:
        return Token.of(self.token) if isinstance(self.token, FirstToken) and self._samples else None

    @property
    def _samples(self) -> bool:
        """Only the last stage does."""
        return self.ctx.info.pp_rank + 1 == self.ctx.info.pp_size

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
