"""The guards and actions of `specs/embedding_send.toml` and `specs/embedding_receive.toml`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from pdfsm._events import BootstrapInfo, EmbeddingsReady, FailureReason
from pdfsm.embedding.rows import Shape, tiling_problem
from pdfsm.fsm.record import action, event, guard
from pdfsm.layout.pairing import ShardMapping
from pdfsm.layout.planner import Memory
from pdfsm.protocol.link.commands import ReadyEvent
from pdfsm.protocol.receive.manager import RecvManager
from pdfsm.protocol.receive.recv_range import RecvRange
from pdfsm.protocol.receive.request import RecvRequest
from pdfsm.protocol.receive.source import RecvSession
from pdfsm.protocol.send.claimant import SendSession
from pdfsm.protocol.send.manager import SendManager
from pdfsm.protocol.send.request import Chunk, SendRequest
from pdfsm.wire.messages import Segment

if TYPE_CHECKING:
    import torch


@attrs.frozen(eq=False, kw_only=True)
class Tensors(Chunk):
    shape: Shape


@attrs.frozen(eq=False)
class Wanted:
    """One item of a request."""

    info: BootstrapInfo
    shape: Shape
    memory: Memory
    embedding: torch.Tensor
    deepstack: torch.Tensor | None


def _size_bytes(shape: Shape) -> int:
    return shape.shard(0, 1).span * sum(each.unit_bytes for each in shape.mappings)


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
        return _size_bytes(shape) if shape else 0

    def objection(self, session: SendSession, segment: Segment) -> str | None:
        shard = session.claim.shard
        for each in segment.slices:
            if shard is None or not shard.row_start <= each.start < each.stop <= shard.row_start + shard.rows:
                return f"asked for rows {each.start} to {each.stop}, which it did not claim"
        return super().objection(session, segment)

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
        sessions = self.destination.sessions
        sessions, shape = (
            (sessions, fact.shape) if isinstance(fact, Tensors) else ([*sessions, fact], self.shape)
        )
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


class EmbeddingRecvRequest(RecvRequest):
    __slots__ = ("gathered", "gathers", "ready", "shapes", "wanted")

    SPEC = "embedding_receive"
    SIGNALS = RecvRequest.SIGNALS | {"gathered"}

    def __init__(
        self,
        manager: RecvManager,
        request_id: str,
        wanted: Sequence[Wanted],
        ready: ReadyEvent | None = None,
        gathers: list[EmbeddingRecvRequest] | None = None,
        fingerprint: str | None = None,
    ) -> None:
        """With `gathers`, each rank takes a shard, and whoever polls empties that list."""
        infos = [each.info for each in wanted]
        super().__init__(manager.routes, manager.collisions, request_id, infos, fingerprint)
        self.wanted, self.ready, self.gathers, self.gathered = wanted, ready, gathers, False
        self.shapes = {each.info: each.shape for each in wanted}
        # Ranks that expect other shapes must not meet in one collective.
        self.key += repr([attrs.astuple(each.shape) for each in wanted]).encode()
        rank, ranks = (0, 1) if gathers is None else (self.ctx.info.rank, self.ctx.info.ranks)
        for source, each in zip(self.sources, wanted, strict=True):
            source.shard = shard = each.shape.shard(rank, ranks)
            source.range = RecvRange(each.memory, shard.span, shard.row_start, shard.row_start + shard.rows)

    def release(self) -> None:
        super().release()
        self.wanted = ()  # A transfer that waits for the fence keeps its request, but not the tensors.

    def size_bytes(self, fact: object) -> int:
        return sum(map(_size_bytes, self.shapes.values()))

    def mappings_for(self, session: RecvSession) -> Sequence[ShardMapping]:
        """Where several encoder ranks hold the item, the first one sends it."""
        return self.shapes[session.source.info].mappings if session is session.source.sessions[0] else ()

    @guard
    def is_sharded(self) -> bool:
        return self.gathers is not None

    @guard
    def has_all_rows(self) -> bool:
        return self.gathered and (self.watch is None or self.watch.over)

    @action
    def await_stream(self) -> None:
        self.await_event(self.ready)

    @action
    def gather_shards(self) -> None:
        """The endpoint exchanges the rows, outside the lock, and then raises `gathered`."""
        assert self.gathers is not None
        self.gathers.append(self)

    @action
    def note_all_rows(self, ready: ReadyEvent | None) -> None:
        self.gathered = True
        self.await_event(ready)

    @event
    def embeddings_ready(self) -> EmbeddingsReady:
        embeddings = tuple(each.embedding for each in self.wanted)
        return EmbeddingsReady(self.id, embeddings, tuple(each.deepstack for each in self.wanted))
