"""What a receiving request claims: an item per room, and a leg per sender rank of that room."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs
import msgspec

from pdfsm._events import BootstrapInfo, FailureReason
from pdfsm.layout.cuts import Cut
from pdfsm.layout.pairing import Part
from pdfsm.layout.plan import Indices
from pdfsm.protocol.demand import NOTHING_OFFERED, Demand
from pdfsm.protocol.intake import Piece
from pdfsm.protocol.peer import Peer
from pdfsm.wire.messages import Cancel, Failure, Offer, Shard

if TYPE_CHECKING:
    from pdfsm.protocol.incoming import Incoming


@attrs.define(eq=False)
class Item:
    """One room that a request claims."""

    request: Incoming
    info: BootstrapInfo
    has_siblings: bool
    shard: Shard | None = None
    demand: Demand | None = None
    legs: list[InLeg] = attrs.Factory(list)
    lost: InLeg | None = None
    """An earlier claim that was lost with its link, and that the sender may have heard of."""

    @property
    def server(self) -> tuple[str, int]:
        return self.info.host, self.info.port

    def close(self, legs: Sequence[InLeg], failure: Failure | None = None) -> None:
        failure = failure or self.request.failure
        if failure is not None and self.has_siblings:
            # Each item is a request of its own to its sender, so one's failure is news to the others.
            failure = msgspec.structs.replace(failure, by_sender=False)
        for leg in legs:
            leg.close(failure)


@attrs.define(eq=False)
class InLeg:
    """An item's claim at one sender rank."""

    item: Item
    peer: Peer
    ticket: int
    fanout: int
    is_open: bool = True
    accepted: bool = False
    origin: bytes | None = None
    announced: bool = False
    parts: Sequence[Part] = ()
    offer: Offer = NOTHING_OFFERED
    tables: tuple[Indices, ...] = ()
    todo: deque[Cut] = attrs.Factory(deque)
    pieces: dict[Piece, None] = attrs.Factory(dict)
    unasked_bytes: int = 0
    finished: bool = False
    failure: Failure | None = None

    def close(self, failure: Failure | None) -> None:
        listening = self.peer.legs.pop(self.ticket, None) is not None
        # Closing after the work is done is no news that should fail anyone.
        if listening and failure and not (self.finished and failure.reason is FailureReason.CLOSED):
            self.peer.send(Cancel(self.ticket, failure))
        if self.is_open:
            self.is_open = False
            self.item.request.node.intake.drop_leg(self)
