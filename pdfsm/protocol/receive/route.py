"""The search for a sender's ranks through its bootstrap server: `specs/route.toml`."""

from __future__ import annotations

from collections import OrderedDict

from pdfsm._events import MAX_RECEIVERS, FailureReason
from pdfsm.fsm.record import Record, action, guard
from pdfsm.protocol.link.commands import LookUp
from pdfsm.protocol.receive.pending_claim import PendingClaim
from pdfsm.protocol.receive.senders import Senders
from pdfsm.protocol.receive.session import RecvSession, SenderPeer, Source
from pdfsm.wire.messages import Address, format_addr
from pdfsm.wire.routes import NoRoute, RouteTable


class Routes:
    """The searches under way."""

    def __init__(self, senders: Senders) -> None:
        self.ctx, self.senders = senders.ctx, senders
        self.searches: dict[Address, Route] = {}
        self.pending: dict[Source, PendingClaim] = {}

    def find(self, source: Source) -> None:
        if self.senders.can_route(source):
            self.senders.claim(source)
        elif source.server not in self.searches and len(self.searches) >= self.ctx.config.max_peers:
            self.senders.refuse_peer(source)
        elif not self.ctx.closed and source not in self.pending:
            route = self._search(source.server)
            self.pending[source] = PendingClaim(route, source)
            route.add(self.pending[source])

    def doubt(self, peer: SenderPeer) -> None:
        """A sender that answers no claim may have been replaced, which only its server can tell."""
        for session in list(filter(RecvSession.is_stage_unanswered, peer.sessions.values())):
            self._search(session.source.server)

    def _search(self, server: Address) -> Route:
        if server not in self.searches:
            self.searches[server] = Route(self, server)
            self.ctx.start(self.searches[server], "wanted")
        return self.searches[server]


class Route(Record):
    __slots__ = ("ctx", "ended", "is_refused", "problem", "routes", "senders", "server", "waiting")

    SPEC = "route"
    SIGNALS = frozenset({"wanted", "answered", "left", "closing"})

    def __init__(self, routes: Routes, server: Address) -> None:
        super().__init__()
        self.ctx, self.routes, self.senders, self.server = routes.ctx, routes, routes.senders, server
        self.problem, self.is_refused = "it has not answered yet", False
        self.waiting: dict[PendingClaim, None] = {}
        self.ended: OrderedDict[int, list[PendingClaim]] = OrderedDict()
        """By room: the claims whose requests have ended."""

    def add(self, claim: PendingClaim) -> None:
        self.waiting[claim] = None
        self.ctx.start(claim, "wanted", None, claim.source.request.counts, claim.source.request)

    def note_reuse(self, source: Source) -> None:
        for earlier in self.ended.get(source.info.room, ()):
            self.ctx.signal(earlier, "room_reused", source)

    def keep_ending(self, claim: PendingClaim) -> None:
        del self.waiting[claim]
        (claims := self.ended.setdefault(claim.source.info.room, [])).append(claim)
        is_crowded = len(self.ended) > self.ctx.config.max_unclaimed_rooms
        for oldest in next(iter(self.ended.values())) if is_crowded else claims[: -MAX_RECEIVERS - 1]:
            self.ctx.signal(oldest, "refused")

    def remove(self, claim: PendingClaim) -> None:
        del self.routes.pending[claim.source]
        room = claim.source.info.room
        if claim in self.waiting:
            del self.waiting[claim]
        elif len(self.ended[room]) > 1:
            self.ended[room].remove(claim)
        else:
            del self.ended[room]
        self.ctx.signal(self, "left")

    @guard
    def has_no_waiters(self) -> bool:
        return not (self.waiting or self.ended)

    @guard
    def has_table(self, answer: RouteTable | NoRoute) -> bool:
        return isinstance(answer, RouteTable)

    @guard
    def is_final(self, answer: NoRoute) -> bool:
        return answer.final

    @action
    def look_up(self) -> None:
        self.ctx.command(LookUp(self, self.server))

    @action
    def note_table(self, table: RouteTable) -> None:
        self.senders.tables[self.server], self.is_refused = table, False
        self.problem = (
            f"it lacks ranks of {table.missing}"
            if table.missing
            else f"of its {table.dp_size} DP groups only {sorted(table.groups)} have registered all ranks"
        )

    @action
    def give_up_replaced(self, table: RouteTable) -> None:
        """Only the claims that a replaced sender has not answered. Its other work goes on."""
        senders = self.senders
        epochs = {stage.epoch for group in table.groups.values() for stage in group.stages}
        by_stage = {
            (session.source, peer.epoch): session
            for peer in senders.peers.values()
            for session in (peer.sessions.values() if peer.epoch not in epochs else ())
            if session.source.server == self.server and session.is_stage_unanswered()
        }
        for session in by_stage.values():
            if senders.can_route(session.source):
                problem = f"{session.peer.name} did not answer, and has been replaced. Retry the request."
                self.ctx.signal(session, "replaced", self.ctx.failure(FailureReason.PEER_LOST, problem))

    @action
    def hand_out(self) -> None:
        for claim in self._claims():
            if self.senders.can_route(claim.source):
                self.ctx.signal(claim, "routed")
            elif self.senders.group_of(claim.source) is not None:
                self.ctx.signal(claim, "stage_missing")

    @action
    def note_problem(self, answer: NoRoute) -> None:
        self.problem, self.is_refused = answer.why, answer.is_refused

    @action
    def fail_waiting(self) -> None:
        problem = f"the bootstrap server at {format_addr(self.server)} cannot be used: {self.problem}"
        failure = self.ctx.failure(FailureReason.BOOTSTRAP_REFUSED, problem)
        for claim in self._claims():
            self.ctx.signal(claim, "refused", failure)

    @action
    def forget(self) -> None:
        del self.routes.searches[self.server]

    def _claims(self) -> list[PendingClaim]:
        """The endings come first, so that none meets a live claim in its room."""
        return [*(each for claims in self.ended.values() for each in claims), *self.waiting]
