"""The guards and actions of `specs/embedding_send.toml` and `specs/embedding_receive.toml`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from pdfsm._events import BootstrapInfo, EmbeddingsReady, FailureReason
from pdfsm.embedding.rows import Shape, tiling_problem
from pdfsm.fsm.record import action, event, guard
from pdfsm.layout.cuts import Cut
from pdfsm.layout.pairing import Part
from pdfsm.layout.planner import Memory
from pdfsm.protocol.claims import InLeg
from pdfsm.protocol.commands import Gate
from pdfsm.protocol.demand import Demand
from pdfsm.protocol.incoming import Incoming
from pdfsm.protocol.intake import Piece
from pdfsm.protocol.outgoing import Chunk, Order, Outgoing
from pdfsm.protocol.receiver import ReceiverNode
from pdfsm.protocol.room import OutLeg
from pdfsm.protocol.sender import SenderNode
from pdfsm.wire.embedding_frames import (
    REGISTER_ROOM_SENTINEL,
    EmbeddingArgsRegisterInfo,
    EmbeddingTransferInfo,
)
from pdfsm.wire.messages import Pull, Shard


@attrs.frozen(eq=False, kw_only=True)
class Tensors(Chunk):
    shape: Shape


@attrs.frozen(eq=False)
class Wanted:
    """One item of a request. `memory.owner` is its embedding and its deepstack, or `None` for that."""

    info: BootstrapInfo
    shape: Shape
    memory: Memory


class EmbeddingOutgoing(Outgoing):
    __slots__ = ("shape",)

    SPEC = "embedding_send"
    SIGNALS = Outgoing.SIGNALS | {"prealloc_frame"}
    PULL_SIGNAL = "prealloc_frame"

    def __init__(self, node: SenderNode, request_id: str, room: int, fingerprint: str | None = None) -> None:
        super().__init__(node, request_id, room, fingerprint, stages=1)
        self.shape: Shape | None = None

    def read(self, order: Order) -> tuple[Sequence[Cut], list[tuple[int, int]]]:
        frame, claimed = EmbeddingTransferInfo.from_zmq(order.frame), order.leg.claim.shard
        if self.shape is None or claimed is None or not self.has_offered():
            raise ValueError("sent a pre-alloc frame before anything was offered")
        start, stop = frame.row_start, frame.row_start + frame.n_tokens
        width = claimed.deepstack_width if frame.has_deepstack else 0
        if problem := self.shape.misfit(
            Shard(start, frame.n_tokens, frame.span, frame.hidden, frame.dtype, width)
        ):
            raise ValueError(problem)
        if (
            frame.room != self.room_number
            or not claimed.row_start <= start < stop <= claimed.row_start + claimed.rows
        ):
            raise ValueError(f"asked for rows {start} to {stop} of room {frame.room}, which it did not claim")
        order.leg.parts = self.shape.parts
        addresses = zip((frame.dst_embedding_ptr, frame.dst_deepstack_ptr), self.shape.parts, strict=False)
        return self.shape.cuts(start, stop), [
            (address, frame.n_tokens * part.unit_bytes) for address, part in addresses
        ]

    @guard
    def shards_do_not_fit(self, fact: OutLeg | Tensors) -> bool:
        return self._misfit(fact) is not None

    @action
    def blame_shards(self, fact: OutLeg | Tensors) -> None:
        problem = f"in room {self.room_number}, {self._misfit(fact)}. Both sides must describe the same item."
        self.blame(FailureReason.REQUEST_MISMATCH, problem)

    @action
    def await_copy_event(self, tensors: Tensors) -> None:
        self.shape = tensors.shape
        self.bind_step()

    def _misfit(self, fact: OutLeg | Tensors) -> str | None:
        legs, shape = (
            (self.legs, fact.shape) if isinstance(fact, Tensors) else ([*self.legs, fact], self.shape)
        )
        shards = []
        for leg in legs:
            if leg.claim.shard is None:
                return f"{leg.peer.name} named no rows"
            if shape is not None and (problem := shape.misfit(leg.claim.shard)):
                return f"{leg.peer.name} {problem}"
            shards.append(leg.claim.shard)
        if not legs or len(legs) < legs[0].claim.fanout:
            return None
        return tiling_problem(
            shards, self.node.card.rank == 0, self.node.card.rank == self.node.card.ranks - 1
        )


class EmbeddingIncoming(Incoming):
    __slots__ = ("gate", "gathered", "gathers", "shapes", "wanted")

    SPEC = "embedding_receive"
    SIGNALS = Incoming.SIGNALS | {"gathered"}

    def __init__(
        self,
        node: ReceiverNode,
        request_id: str,
        wanted: Sequence[Wanted],
        gate: Gate | None = None,
        gathers: list[EmbeddingIncoming] | None = None,
        fingerprint: str | None = None,
    ) -> None:
        """With `gathers`, each rank takes a shard, and whoever polls empties that list."""
        super().__init__(node, request_id, [each.info for each in wanted], fingerprint)
        self.wanted, self.gate, self.gathers, self.gathered = wanted, gate, gathers, False
        self.shapes = {each.info: each.shape for each in wanted}
        # Ranks that expect other shapes must not meet in one collective.
        self.key += repr([attrs.astuple(each.shape) for each in wanted]).encode()
        rank, ranks = (0, 1) if gathers is None else (node.card.rank, node.card.ranks)
        for item, each in zip(self.items, wanted, strict=True):
            item.shard = shard = each.shape.shard(rank, ranks)
            item.demand = Demand(each.memory, shard.span, shard.row_start, shard.row_start + shard.rows)

    def let_go(self) -> None:
        super().let_go()
        self.wanted = ()  # A piece that waits for the fence keeps its request, but not the tensors.

    def parts_for(self, leg: InLeg) -> Sequence[Part]:
        """Where several encoder ranks hold the item, the first one sends it."""
        return self._shape(leg).parts if leg is leg.item.legs[0] else ()

    def take(self, leg: InLeg, limit_bytes: int) -> list[Cut]:
        """A piece is the same rows of both tensors, as one frame can say it."""
        shape = self._shape(leg)
        cut, *_ = [leg.todo.popleft() for _ in shape.parts]
        stop = min(cut.stop, cut.start + max(1, limit_bytes // sum(part.unit_bytes for part in shape.parts)))
        if stop < cut.stop:
            leg.todo.extendleft(reversed(shape.cuts(stop, cut.stop)))
        return shape.cuts(cut.start, stop)

    @guard
    def is_sharded(self) -> bool:
        return self.gathers is not None

    @guard
    def has_all_rows(self) -> bool:
        return self.gathered

    @action
    def await_stream(self) -> None:
        self.await_gate(self.gate)

    @action
    def send_register_frame(self, piece: Piece) -> None:
        assert piece.inlet is not None and piece.inlet.opened is not None
        ring = piece.inlet.opened.register
        frame = EmbeddingArgsRegisterInfo(
            REGISTER_ROOM_SENTINEL, *self.node.card.address, ring.name, ring.base
        )
        self.send_register(piece, frame.to_zmq())

    @action
    def send_prealloc_frame(self, piece: Piece) -> None:
        leg, rows, shape = piece.leg, piece.cuts[0].units, self._shape(piece.leg)
        assert leg.peer.landing is not None
        frame = EmbeddingTransferInfo(
            leg.item.info.room,
            *self.node.card.address,
            mooncake_session_id=leg.peer.landing.name,
            dst_embedding_ptr=piece.address,
            dst_deepstack_ptr=piece.address + len(rows) * shape.parts[0].unit_bytes
            if shape.deepstack_width
            else 0,
            n_tokens=len(rows),
            hidden=shape.hidden,
            dtype=shape.dtype,
            has_deepstack=bool(shape.deepstack_width),
            required_dst_info_num=leg.fanout,
            row_start=int(rows[0]),
            span=shape.rows,
        )
        leg.peer.send(Pull(leg.ticket, piece.number, piece.path), frame.to_zmq())
        self.node.intake.expect(piece)

    @action
    def gather_shards(self) -> None:
        """The endpoint exchanges the rows, outside the node's lock, and then raises `gathered`."""
        assert self.gathers is not None
        self.gathers.append(self)

    @action
    def note_all_rows(self) -> None:
        self.gathered = True

    @event
    def embeddings_ready(self) -> EmbeddingsReady:
        pairs: list[Any] = [each.memory.owner for each in self.wanted]
        return EmbeddingsReady(self.id, tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs))

    def _shape(self, leg: InLeg) -> Shape:
        return self.shapes[leg.item.info]
