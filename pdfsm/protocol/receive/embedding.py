"""What only a request for embeddings has: `specs/embedding_receive.toml`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from pdfsm._events import BootstrapInfo, EmbeddingsReady
from pdfsm.fsm.record import action, event, guard
from pdfsm.layout.pairing import ShardMapping
from pdfsm.layout.planner import Memory
from pdfsm.protocol.link.commands import ReadyEvent
from pdfsm.protocol.link.rows import Shape
from pdfsm.protocol.receive.manager import RecvManager
from pdfsm.protocol.receive.recv_range import RecvRange
from pdfsm.protocol.receive.request import RecvRequest
from pdfsm.protocol.receive.session import RecvSession

if TYPE_CHECKING:
    import torch


@attrs.frozen(eq=False)
class Wanted:
    """One item of a request."""

    info: BootstrapInfo
    shape: Shape
    memory: Memory
    embedding: torch.Tensor
    deepstack: torch.Tensor | None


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
        return sum(each.size_bytes for each in self.shapes.values())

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
