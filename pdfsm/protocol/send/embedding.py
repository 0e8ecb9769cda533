"""What only an encoder's item has: `specs/embedding_send.toml`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from pdfsm._events import FailureReason
from pdfsm.fsm.record import action, guard
from pdfsm.layout.pairing import ShardMapping
from pdfsm.protocol.link.rows import Shape, tiling_problem
from pdfsm.protocol.send.manager import SendManager
from pdfsm.protocol.send.request import Chunk, SendRequest
from pdfsm.protocol.send.session import SendSession
from pdfsm.wire.messages import Segment

if TYPE_CHECKING:
    pass


@attrs.define(eq=False, kw_only=True)
class Tensors(Chunk):
    shape: Shape


class EmbeddingSendRequest(SendRequest):
    __slots__ = ("shape",)

    SPEC = "embedding_send"

    def __init__(
        self, manager: SendManager, request_id: str, room: int, fingerprint: str | None = None
    ) -> None:
        super().__init__(manager.rooms, manager.collisions, request_id, room, fingerprint, layers=1)
        self.shape: Shape | None = None

    def mappings_for(self, session: SendSession) -> Sequence[ShardMapping]:
        return self.shape.mappings if self.shape else ()

    def size_bytes(self, fact: object) -> int:
        shape = fact.shape if isinstance(fact, Tensors) else self.shape
        return shape.size_bytes if shape else 0

    def objection(self, session: SendSession, segment: Segment, is_due: bool = False) -> str | None:
        shard = session.claim.shard
        for each in segment.slices:
            if shard is None or not shard.row_start <= each.start < each.stop <= shard.row_start + shard.rows:
                return f"asked for rows {each.start} to {each.stop}, which it did not claim"
        return super().objection(session, segment, is_due)

    @guard
    def shards_do_not_fit(self, fact: SendSession | Tensors) -> bool:
        return self._misfit(fact) is not None

    @action
    def fail_shards(self, fact: SendSession | Tensors) -> None:
        problem = f"in room {self.rooms[0]}, {self._misfit(fact)}. Both sides must describe the same item."
        self.fail(FailureReason.REQUEST_MISMATCH, problem)

    @action
    def note_shape(self, tensors: Tensors) -> None:
        self.shape = tensors.shape

    def _misfit(self, fact: SendSession | Tensors) -> str | None:
        claimants, shape = (
            (self.destinations, fact.shape) if isinstance(fact, Tensors) else ([fact.claimant], self.shape)
        )
        sessions = [session for each in claimants for session in each.sessions]
        shards = []
        for session in sessions:
            if session.claim.shard is None:
                return f"{session.peer.name} named no rows"
            if shape is not None and (problem := shape.misfit(session.claim.shard)):
                return f"{session.peer.name} {problem}"
            shards.append(session.claim.shard)
        if not sessions or len(sessions) < sessions[0].claim.fanout:
            return None
        return tiling_problem(shards, self.ctx.info.rank == 0, self.ctx.info.rank == self.ctx.info.ranks - 1)
