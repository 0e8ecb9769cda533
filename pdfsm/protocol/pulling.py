"""What a receiving request does with each piece: pull it, make the last copy, and count it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pdfsm._events import FailureReason
from pdfsm.fsm.record import action, guard
from pdfsm.layout import cuts
from pdfsm.layout.cuts import Cut
from pdfsm.layout.planner import Memory
from pdfsm.protocol.claims import InLeg
from pdfsm.protocol.commands import Copy
from pdfsm.protocol.intake import Piece
from pdfsm.protocol.request import Request
from pdfsm.wire.messages import (
    Path,
    Pull,
)

if TYPE_CHECKING:
    from pdfsm.protocol.receiver import ReceiverNode


class Pulling(Request):
    __slots__ = ("moving",)

    SIGNALS = Request.SIGNALS | {"granted", "landed", "dropped", "copied", "released"}
    node: ReceiverNode
    moving: dict[Piece, None]
    """The pieces that have had their turn, and are not yet released."""

    def take(self, leg: InLeg, limit_bytes: int) -> list[Cut]:
        return cuts.take(leg.parts, leg.todo, limit_bytes)

    @guard
    def reads_in_place(self, piece: Piece) -> bool:
        return piece.path is Path.CUDA_IPC

    @guard
    def ring_is_unregistered(self, piece: Piece) -> bool:
        opened = piece.inlet and piece.inlet.opened
        return bool(opened and opened.register != piece.leg.peer.landing)

    @guard
    def is_in_place(self, piece: Piece) -> bool:
        return piece.offset is None and not piece.leg.peer.terms.verify

    @guard
    def has_another_path(self, copy: Copy) -> bool:
        return isinstance(copy.source, Memory) and copy.piece.leg.peer.terms.paths[-1] is not Path.CUDA_IPC

    @guard
    def copy_failed(self, copy: Copy) -> bool:
        return copy.error is not None

    @guard
    def is_confirmed(self, copy: Copy) -> bool:
        """If no request has halted on the sender since its offer, then neither has this one."""
        return copy.piece.landed is not None or (copy.held and not copy.piece.leg.peer.terms.verify)

    @guard
    def checksums_differ(self, copy: Copy) -> bool:
        return copy.verify and copy.checksum != copy.piece.landed.checksum

    @guard
    def is_quiet(self) -> bool:
        return self.failure is not None and not any(piece.touches_pages for piece in self.moving)

    def send_register(self, piece: Piece, frame: Sequence[bytes]) -> None:
        assert piece.inlet is not None and piece.inlet.opened is not None
        piece.leg.peer.landing = piece.inlet.opened.register
        piece.leg.peer.send(piece.inlet.opened.register, frame)

    @action
    def register_ring(self, piece: Piece) -> None:
        self.send_register(piece, ())

    @action
    def send_pull(self, piece: Piece) -> None:
        pull = Pull(piece.leg.ticket, piece.number, piece.path, piece.address, tuple(piece.cuts))
        piece.leg.peer.send(pull, bulky=any(cut.listed for cut in piece.cuts))
        self.node.intake.expect(piece)

    @action
    def ask_if_still_held(self, copy: Copy) -> None:
        self.send_pull(copy.piece)

    @action
    def copy_in(self, piece: Piece) -> None:
        leg, opened = piece.leg, piece.inlet and piece.inlet.opened
        assert leg.item.demand is not None and leg.peer.card is not None
        source: int | Memory | None = None if piece.offset is None else piece.address
        if piece.landed is None:
            source = Memory(np.array(leg.peer.card.bases, np.int64), leg.tables)
        piece.copy = Copy(
            link=leg.peer.link,
            piece=piece,
            parts=leg.parts,
            cuts=piece.cuts,
            size_bytes=piece.size_bytes,
            source=source,
            destination=leg.item.demand.memory,
            handle=opened and opened.handle,
            ipc=leg.peer.card.ipc,
            verify=piece.landed is not None and leg.peer.terms.verify,
            halts=leg.offer.halts,
        )
        self.node.commands.append(piece.copy)

    @action
    def count_piece(self, fact: Piece | Copy) -> None:
        piece = fact.piece if isinstance(fact, Copy) else fact
        piece.leg.unasked_bytes += 0 if piece.landed else piece.size_bytes
        self.moved_bytes += piece.size_bytes
        self.node.moved_bytes += piece.size_bytes
        self.node.intake.release(piece)

    @action
    def discard_piece(self, copy: Copy) -> None:
        self.node.intake.release(copy.piece)

    @action
    def fall_back(self, copy: Copy) -> None:
        terms = copy.piece.leg.peer.terms
        if terms.paths[0] is Path.CUDA_IPC:
            terms.passed_over.append(f"not {terms.paths.pop(0)}, as {copy.error}")
        self.node.intake.retry(copy.piece)

    @action
    def fence(self) -> None:
        for piece in list(self.moving):
            if piece.inlet is not None and piece in piece.inlet.pieces:
                self.node.signal(piece.inlet, "fence")

    @action
    def blame_copy(self, copy: Copy) -> None:
        self.blame(
            FailureReason.TRANSPORT_ERROR,
            f"bytes from {copy.piece.leg.peer.name} could not be copied: {copy.error}",
        )

    @action
    def blame_checksum(self, copy: Copy) -> None:
        self.blame(
            FailureReason.CHECKSUM_MISMATCH,
            f"{copy.size_bytes} bytes had the checksum {copy.piece.landed.checksum} on "
            f"{copy.piece.leg.peer.name} and have {copy.checksum} here. "
            "Check the link, and that neither host writes pages in transfer.",
        )
