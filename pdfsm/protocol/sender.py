"""The sending side of the protocol: it routes each message to its room or request."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdfsm._events import FailureReason
from pdfsm.fsm.record import Record
from pdfsm.layout.planner import Memory
from pdfsm.protocol.commands import Write
from pdfsm.protocol.node import Node
from pdfsm.protocol.outgoing import Order
from pdfsm.protocol.peer import Peer
from pdfsm.protocol.room import OutLeg, Room
from pdfsm.wire.messages import (
    Cancel,
    Claim,
    Dropped,
    Envelope,
    Failure,
    Finished,
    Hello,
    Message,
    Pull,
    Ready,
    Register,
    unpack_tables,
)


class SenderNode(Node):
    IS_SENDER = True
    SIDE = "sender"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rooms: dict[int, Room] = {}
        self.halts = 0
        """Requests halted while read in place. The world publishes it before the host sees any event."""
        self.parked: set[int] = set()
        self.endings: OrderedDict[int, Room] = OrderedDict()

    def enter(self, number: int, signal: str, fact: object) -> Room:
        room = self.rooms.get(number)
        if room is None:
            room = self.rooms[number] = Room(self, number)
            self.driver.start(room, signal, fact)
        else:
            self.signal(room, signal, fact)
        return room

    def written(self, write: Write) -> None:
        request = write.leg[0]
        if write in request.writes:
            self.signal(request, "written", write)
        else:
            request.disown_write(write)

    def close(self) -> None:
        super().close()
        for request in list(self.driver.voters.values()):
            self.signal(request, "closing")

    def others(self) -> list[Record]:
        return [*self.peers.values(), *self.rooms.values()]

    def stranger(self, envelope: Envelope) -> None:
        hello = envelope.messages[0]
        if not isinstance(hello, Hello) or hello.to_group != self.card.group or self.closed:
            self.dropped["stale"] += 1
            return
        peer = self.peers[envelope.link] = Peer(self, envelope.link, hello.card.group, hello.card.address)
        peer.nonce, peer.received = self.draw(), 1
        self.driver.start(peer, "hello", hello.card)
        if len(self.peers) > self.config.max_peers:
            problem = f"it serves max_peers={self.config.max_peers} ranks already. Raise that limit."
            self.signal(peer, "closing", self.failure(FailureReason.LIMIT_EXCEEDED, problem))

    def hear(self, peer: Peer, message: Message, frame: Sequence[bytes]) -> None:
        if isinstance(message, Register):
            self.signal(peer, "register_frame", message)
        elif isinstance(message, Claim) and message.ticket not in peer.legs:
            self._claim(peer, message)
        elif not isinstance(message, Ready | Pull | Finished | Cancel):
            self.dropped["foreign"] += 1
        elif message.ticket in peer.legs:
            self._hear_of(peer.legs[message.ticket], message, frame)
        elif isinstance(message, Pull):
            peer.send(Dropped(message.number, True, "the request has ended"))

    def lost(self, peer: Peer, failure: Failure) -> None:
        for leg in list(peer.legs.values()):
            self._end_claim(leg, "peer_lost", failure)

    def _claim(self, peer: Peer, claim: Claim) -> None:
        limit = self.config.max_unclaimed_rooms
        if len(self.parked) >= limit and claim.room not in self.rooms:
            problem = (
                f"max_unclaimed_rooms={limit} rooms wait for its host to register them. Raise that limit."
            )
            peer.send(Cancel(claim.ticket, self.failure(FailureReason.LIMIT_EXCEEDED, problem)))
            return
        leg = peer.legs[claim.ticket] = OutLeg(peer, claim, peer.terms.parts)
        self.enter(claim.room, "claimed", leg)

    def _hear_of(
        self, leg: OutLeg, message: Ready | Pull | Finished | Cancel, frame: Sequence[bytes]
    ) -> None:
        request = self.rooms[leg.claim.room].request
        if isinstance(message, Cancel):
            self._end_claim(leg, "cancelled", message.failure)
        elif isinstance(message, Ready):
            leg.ready, card = True, leg.peer.card
            if card and card.layout and len(message.tables) == len(card.layout.groups):
                leg.destination = Memory(np.array(card.bases, np.int64), unpack_tables(message.tables))
            if request is not None:
                self.signal(request, "ready")
        elif request is None:
            self.dropped["foreign"] += 1
        elif isinstance(message, Pull):
            self.signal(request, request.PULL_SIGNAL, Order(leg, message, frame))
        else:
            leg.finished = True
            request.moved_bytes += message.unasked_bytes
            self.moved_bytes += message.unasked_bytes
            self.signal(request, "finished")

    def _end_claim(self, leg: OutLeg, signal: str, failure: Failure) -> None:
        leg.failure = failure
        leg.close(None)
        self.signal(self.rooms[leg.claim.room], signal, leg)
