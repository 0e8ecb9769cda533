"""The receiving side of the protocol: it finds senders, and routes each message to its request."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pdfsm._events import BootstrapInfo, FailureReason
from pdfsm.fsm.record import Record
from pdfsm.layout import pairing
from pdfsm.protocol.claims import InLeg, Item
from pdfsm.protocol.commands import Command, Copy
from pdfsm.protocol.incoming import Incoming
from pdfsm.protocol.intake import Intake
from pdfsm.protocol.node import Node
from pdfsm.protocol.peer import Peer
from pdfsm.protocol.route import Route
from pdfsm.wire.messages import (
    Accept,
    Address,
    Cancel,
    Claim,
    Dropped,
    Failure,
    Landed,
    Message,
    Offer,
    spell,
)
from pdfsm.wire.routes import RouteTable, SenderGroup


class ReceiverNode(Node):
    IS_SENDER = False
    SIDE = "receiver"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.intake = Intake(self)
        self.rooms: dict[BootstrapInfo, Incoming] = {}
        self.routes: dict[Address, Route] = {}
        self.tables: dict[Address, RouteTable] = {}
        self._partners: dict[int, list[tuple[Peer, int]]] = {}
        """By a sender group's epoch: this rank's peers in it, each with its fan-out."""

    def find(self, item: Item) -> None:
        if self.can_route(item):
            self.signal(item.request, "routed", item)
        elif item.server in self.routes:
            self.routes[item.server].add(item)
        elif len(self.routes) >= self.config.max_peers:
            self._refuse_peer(item)
        elif not self.closed:
            route = self.routes[item.server] = Route(self, item.server)
            route.add(item)
            self.driver.start(route, "wanted")

    def leave(self, item: Item) -> None:
        if self.rooms.get(item.info) is item.request:
            del self.rooms[item.info]
        route = self.routes.get(item.server)
        if route is not None and item in route.waiting:
            route.keep_ending(item)

    def can_route(self, item: Item) -> bool:
        table = self.tables.get(item.server)
        return table is not None and (
            _dp_rank(item, table) in table.groups or _dp_rank(item, table) >= table.dp_size
        )

    def claim(self, item: Item) -> list[InLeg]:
        table, request = self.tables[item.server], item.request
        group = table.groups.get(_dp_rank(item, table))
        if group is None:
            problem = f"dp_rank is {item.info.dp_rank}, but {spell(item.server)} has dp_size {table.dp_size}"
            self.signal(request, "broken", self.failure(FailureReason.REQUEST_MISMATCH, problem))
            return []
        partners = self._partners.get(group.epoch) or self.dial(group)
        if not partners:
            self._refuse_peer(item)
        legs = [InLeg(item, peer, self.draw(), fanout) for peer, fanout in partners]
        for leg in legs:
            leg.peer.legs[leg.ticket] = leg
            leg.peer.send(Claim(leg.ticket, item.info.room, leg.fanout, request.fingerprint, item.shard))
        return legs

    def copied(self, copy: Copy) -> None:
        self.intake.copied(copy)

    def has_work(self) -> bool:
        return self.intake.stirred or super().has_work()

    def flush(self) -> list[Command]:
        self.intake.pump()
        return super().flush()

    def others(self) -> list[Record]:
        return [*self.peers.values(), *self.routes.values(), *self.intake.inlets.values()]

    def met(self, peer: Peer) -> None:
        self.intake.add_peer(peer)

    def hear(self, peer: Peer, message: Message, frame: Sequence[bytes]) -> None:
        if isinstance(message, Landed | Dropped):
            self.intake.answered(peer, message)
            return
        if not isinstance(message, Accept | Offer | Cancel):
            self.dropped["foreign"] += 1
            return
        leg = peer.legs.get(message.ticket)
        if leg is None:
            return
        if isinstance(message, Cancel):
            del peer.legs[leg.ticket]
            self.signal(leg.item.request, "cancelled", message.failure)
        elif peer.terms.refusal is not None:
            self.signal(leg.item.request, "broken", peer.terms.refusal)
        elif isinstance(message, Accept):
            leg.item.request.note_accept(leg, message.origin)
            self.signal(leg.item.request, "accepted", leg)
        else:
            self.signal(leg.item.request, "offered", (leg, message))

    def lost(self, peer: Peer, failure: Failure) -> None:
        self.intake.drop_peer(peer)
        self._partners.pop(peer.group, None)
        for server, table in list(self.tables.items()):
            if any(group.epoch == peer.group for group in table.groups.values()):
                del self.tables[server]
        legs, peer.legs = peer.legs, {}
        for leg in legs.values():
            leg.failure = failure
            self.signal(leg.item.request, "peer_lost", leg)

    def dial(self, group: SenderGroup) -> list[tuple[Peer, int]]:
        ours, theirs = self.card.layout, group.layout
        usable = theirs if ours and theirs and pairing.mismatch(theirs, ours) is None else None
        fanouts = pairing.partners(usable, len(group.addresses), self.card.rank, self.card.ranks)
        known = {peer.address: peer for peer in self.peers.values() if peer.group == group.epoch}
        if len(self.peers) + len(fanouts) - len(known) > self.config.max_peers:
            return []
        partners = self._partners[group.epoch] = []
        for rank, fanout in fanouts.items():
            peer = known.get(group.addresses[rank])
            if peer is None:
                peer = Peer(self, self.draw(), group.epoch, group.addresses[rank])
                self.peers[peer.link] = peer
                self.driver.start(peer, "dial")
            partners.append((peer, fanout))
        return partners

    def _refuse_peer(self, item: Item) -> None:
        problem = f"{spell(item.server)} would exceed max_peers={self.config.max_peers}. Raise that limit."
        self.signal(item.request, "broken", self.failure(FailureReason.LIMIT_EXCEEDED, problem))


def _dp_rank(item: Item, table: RouteTable) -> int:
    return item.info.room % table.dp_size if item.info.dp_rank is None else item.info.dp_rank
