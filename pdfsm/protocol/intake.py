"""Shares a receiver's rings among its peers and requests, one piece at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from pdfsm._events import FailureReason
from pdfsm.layout.cuts import Cut, size_bytes
from pdfsm.protocol.commands import Copy
from pdfsm.protocol.inlet import Inlet
from pdfsm.protocol.peer import Peer
from pdfsm.wire.messages import Dropped, Landed, Path

if TYPE_CHECKING:
    from pdfsm.protocol.claims import InLeg
    from pdfsm.protocol.receiver import ReceiverNode

# A peer has a few pieces on their way, so that gather, write and scatter overlap. That is also the most
# that a frozen peer can hold, and the most that a small request waits behind.
PIECES_PER_PEER = 4
PIECES_PER_RING = 16
_UNSTAGED_PIECE_BYTES = {Path.DIRECT: 16 << 20, Path.CUDA_IPC: 512 << 20}


@attrs.define(eq=False)
class Piece:
    leg: InLeg
    cuts: Sequence[Cut]
    size_bytes: int
    path: Path
    number: int = 0
    inlet: Inlet | None = None
    offset: int | None = None
    copy: Copy | None = None
    landed: Landed | None = None
    counted: bool = False
    """Whether it counts against its peer's share."""

    @property
    def address(self) -> int:
        if self.inlet is None or self.inlet.opened is None or self.offset is None:
            return 0
        return self.inlet.opened.register.base + self.offset

    @property
    def touches_pages(self) -> bool:
        exposed = self.path is Path.DIRECT and self.inlet is not None and self in self.inlet.pieces
        return exposed or self.copy is not None


@attrs.define(eq=False)
class _Lane:
    """One peer's queue. Its requests take turns."""

    legs: dict[InLeg, None] = attrs.Factory(dict)
    next_piece: Piece | None = None
    used_bytes: int = 0
    unanswered: dict[int, Piece] = attrs.Factory(dict)


class Intake:
    def __init__(self, node: ReceiverNode) -> None:
        self.node = node
        self.inlets: dict[Path, Inlet] = {}
        self.lanes: dict[Peer, _Lane] = {}
        self.stirred = False
        self._turns: dict[Peer, None] = {}

    def add_peer(self, peer: Peer) -> None:
        self.lanes[peer] = _Lane()
        if peer.terms.refusal is None:
            self._inlet(peer.terms.paths[0])

    def drop_peer(self, peer: Peer) -> None:
        if peer in self.lanes:
            for piece in list(self.lanes[peer].unanswered.values()):
                self._retire(piece)
            del self.lanes[peer]
            self._turns.pop(peer, None)

    def queue(self, leg: InLeg) -> None:
        if leg.todo and leg.peer in self.lanes:
            self.lanes[leg.peer].legs[leg] = None
            self._turns[leg.peer] = None
            self.stirred = True

    def drop_leg(self, leg: InLeg) -> None:
        lane = self.lanes.get(leg.peer)
        if lane is not None:
            lane.legs.pop(leg, None)
            if lane.next_piece is not None and lane.next_piece.leg is leg:
                lane.next_piece, self.stirred = None, True
        for piece in list(leg.pieces):
            if piece not in leg.item.request.moving:  # It never had its turn.
                del leg.pieces[piece]
            if piece.copy is not None:
                piece.copy.revoked = True
            if piece.inlet is None and lane is not None and piece.number in lane.unanswered:
                self._retire(piece)  # Read in place already, so its answer no longer matters.
            self._orphan(piece)

    def pump(self) -> None:
        """Grants pieces in turn until no peer can take one. Whoever finds a ring full is first next time."""
        while self.stirred:
            self.stirred = False
            turns, full = deque(self._turns), set[Path]()
            while turns:
                peer = turns.popleft()
                if peer in self._turns and peer.terms.paths[0] not in full and self._grant(peer, full):
                    turns.append(peer)

    def expect(self, piece: Piece) -> None:
        """The pull has been sent."""
        self.lanes[piece.leg.peer].unanswered[piece.number] = piece
        if piece.inlet is not None:
            piece.inlet.pieces[piece] = None

    def answered(self, peer: Peer, answer: Landed | Dropped) -> None:
        piece = self.lanes[peer].unanswered.pop(answer.number, None)
        if piece is None:
            return  # An attempt that a fence has ended.
        request, wanted = piece.leg.item.request, piece.leg.is_open
        if isinstance(answer, Landed) and wanted:
            piece.landed = answer
            self._settle(piece)
            self.node.signal(request, "landed", piece)
            return
        if isinstance(answer, Landed) or answer.clean:
            self.release(piece)
        else:
            self._retire(piece)
        if isinstance(answer, Dropped) and wanted:
            problem = f"{peer.name} could not write over the {piece.path} path: {answer.why}"
            self.node.signal(request, "dropped", self.node.failure(FailureReason.TRANSPORT_ERROR, problem))

    def copied(self, copy: Copy) -> None:
        piece = copy.piece
        piece.copy = None
        if piece.leg.is_open:
            self.node.signal(piece.leg.item.request, "copied", copy)
        else:
            self.release(piece)

    def release(self, piece: Piece) -> None:
        """Nothing can write the piece any more."""
        self._settle(piece)
        self._uncount(piece)
        if piece.inlet is not None and piece.inlet.ring is not None and piece.offset is not None:
            piece.inlet.ring.give_back(piece.offset)
            piece.offset, self.stirred = None, True
        del piece.leg.pieces[piece], piece.leg.item.request.moving[piece]
        if not piece.leg.is_open:
            self.node.signal(piece.leg.item.request, "released")

    def retry(self, piece: Piece) -> None:
        self.release(piece)
        if piece.leg.is_open:
            piece.leg.todo.extendleft(reversed(piece.cuts))
            self.queue(piece.leg)

    def stop_listening(self, piece: Piece) -> None:
        if piece.leg.peer in self.lanes:
            self.lanes[piece.leg.peer].unanswered.pop(piece.number, None)
        self._uncount(piece)

    def fail_queued(self, path: Path, why: str) -> None:
        failure = self.node.failure(
            FailureReason.TRANSPORT_ERROR, f"the {path} path could not be opened: {why}"
        )
        for peer, lane in self.lanes.items():
            if peer.terms.paths[:1] == [path]:
                for leg in (*lane.legs, *([lane.next_piece.leg] if lane.next_piece else [])):
                    self.node.signal(leg.item.request, "broken", failure)

    def _inlet(self, path: Path) -> Inlet | None:
        if path is not Path.CUDA_IPC and path not in self.inlets:
            self.inlets[path] = Inlet(self, path)
            self.node.driver.start(self.inlets[path], "wanted")
        return self.inlets.get(path)

    def _grant(self, peer: Peer, full: set[Path]) -> bool:
        lane, path, limit_bytes = self.lanes[peer], peer.terms.paths[0], self._piece_bytes(peer)
        if not (lane.legs or lane.next_piece) or lane.used_bytes >= self._share_bytes(peer, limit_bytes):
            del self._turns[peer]
            return False
        piece = lane.next_piece = lane.next_piece or self._cut(lane, path, limit_bytes)
        piece.path, piece.inlet = path, self._inlet(path)
        if problem := self._too_large(piece):
            self.node.signal(
                piece.leg.item.request, "broken", self.node.failure(FailureReason.LIMIT_EXCEEDED, problem)
            )
            return True
        if piece.inlet is not None:
            if piece.inlet.opened is not None and piece.inlet.ring is not None:
                piece.offset = piece.inlet.ring.take(piece.size_bytes)
            if piece.inlet.opened is None or (piece.inlet.ring is not None and piece.offset is None):
                full.add(path)
                return False
        lane.next_piece, lane.used_bytes = None, lane.used_bytes + piece.size_bytes
        piece.number, piece.counted = self.node.draw(), True
        piece.leg.item.request.moving[piece] = None
        self._turns[peer] = self._turns.pop(peer)
        self.node.signal(piece.leg.item.request, "granted", piece)
        return True

    def _cut(self, lane: _Lane, path: Path, limit_bytes: int) -> Piece:
        leg = next(iter(lane.legs))
        cuts = leg.item.request.take(leg, limit_bytes)
        del lane.legs[leg]
        if leg.todo:
            lane.legs[leg] = None
        piece = Piece(leg, cuts, size_bytes(leg.parts, cuts), path)
        leg.pieces[piece] = None
        return piece

    def _share_bytes(self, peer: Peer, piece_bytes: int) -> int:
        """It shrinks as the ring fills, down to one piece, so that a few frozen peers cannot hold it all."""
        inlet = self.inlets.get(peer.terms.paths[0])
        if inlet is None or inlet.ring is None or (peer.card is not None and peer.card.foreign):
            return PIECES_PER_PEER * piece_bytes
        free_bytes = inlet.ring.size_bytes - inlet.ring.used_bytes
        return max(1, min(PIECES_PER_PEER * piece_bytes, free_bytes // PIECES_PER_PEER))

    def _piece_bytes(self, peer: Peer) -> int:
        assert peer.card is not None
        path, ours = peer.terms.paths[0], self.node.config.staging_bytes
        if peer.card.foreign:
            return peer.card.staging_bytes  # It takes one destination for all of an item's rows.
        if path in _UNSTAGED_PIECE_BYTES and not peer.terms.verify:
            return _UNSTAGED_PIECE_BYTES[path]
        return min(ours, peer.card.staging_bytes) // PIECES_PER_RING or 1

    def _too_large(self, piece: Piece) -> str | None:
        peer = piece.leg.peer
        assert peer.card is not None
        room_bytes = min(self.node.config.staging_bytes, peer.card.staging_bytes)
        if piece.path in _UNSTAGED_PIECE_BYTES or piece.size_bytes <= room_bytes:
            return None
        return (
            f"{piece.size_bytes} bytes from {peer.name} must move in one piece, and staging_bytes is "
            f"{room_bytes}. Raise it on both sides."
        )

    def _uncount(self, piece: Piece) -> None:
        lane = self.lanes.get(piece.leg.peer)
        if piece.counted and lane is not None:
            lane.used_bytes -= piece.size_bytes
            if lane.legs or lane.next_piece:
                self._turns[piece.leg.peer], self.stirred = None, True
        piece.counted = False

    def _settle(self, piece: Piece) -> None:
        if piece.inlet is not None:
            piece.inlet.pieces.pop(piece, None)
            if piece in piece.inlet.orphans:
                piece.inlet.orphans.remove(piece)
                piece.inlet.suspects.discard(piece)
                self.node.signal(piece.inlet, "settled")

    def _orphan(self, piece: Piece) -> None:
        if piece.inlet is not None and piece in piece.inlet.pieces:
            piece.inlet.orphans.add(piece)
            self.node.signal(piece.inlet, "orphaned")

    def _retire(self, piece: Piece) -> None:
        """No answer will come, yet the write may. Only the fence frees such a piece."""
        self.stop_listening(piece)
        if piece.inlet is None:
            self.release(piece)
        else:
            piece.inlet.retired_bytes += piece.size_bytes
            self._orphan(piece)
