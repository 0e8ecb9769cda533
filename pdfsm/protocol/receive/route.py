"""The search for a sender's ranks through its bootstrap server: `specs/route.toml`."""

from __future__ import annotations

from collections import OrderedDict

from pdfsm._events import MAX_RECEIVERS, BootstrapInfo, FailureReason
from pdfsm.fsm.record import Record, action, guard
from pdfsm.layout import pairing, stages
from pdfsm.protocol.link.commands import LookUp
from pdfsm.protocol.link.context import Context
from pdfsm.protocol.link.peer import PeerOwner
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.receive.source import RecvSession, SenderPeer, Source
from pdfsm.wire.messages import Address, Claim, Failure, format_addr
from pdfsm.wire.routes import NoRoute, RouteTable, SenderGroup


class Routes:
    """What is known of the senders, and the links to those of their ranks that this one needs."""

    def __init__(
        self, ctx: Context, owner: PeerOwner, peers: dict[int, SenderPeer], backlog: dict[SenderPeer, None]
    ) -> None:
        self.ctx, self._owner, self._peers, self._backlog = ctx, owner, peers, backlog
        self.rooms: dict[BootstrapInfo, dict[Request, None]] = {}
        self.searches: dict[Address, Route] = {}
        self.tables: dict[Address, RouteTable] = {}
        self._partners: dict[int, list[tuple[SenderPeer, int]]] = {}
        """By a sender group's epoch: this rank's peers in it, each with its fan-out."""
        self._misfits: dict[tuple[int, ...], Failure | None] = {}
        """By the epochs of a sender's stages."""

    def find(self, source: Source) -> None:
        if self.can_route(source):
            self.ctx.signal(source.request, "routed", source)
        elif source.server in self.searches:
            self.searches[source.server].add(source)
        elif len(self.searches) >= self.ctx.config.max_peers:
            self._refuse_peer(source)
        elif not self.ctx.closed:
            self._search(source.server).add(source)

    def doubt(self, peer: SenderPeer) -> None:
        """A sender that answers no claim may have been replaced, which only its server can tell."""
        for server in dict.fromkeys(each.source.server for each in _unanswered(peer)):
            if server not in self.searches:
                self._search(server)

    def note_table(self, server: Address, table: RouteTable) -> None:
        """Claims that a replaced sender has not answered go to its successor. Its other work goes on."""
        self.tables[server] = table
        epochs = {stage.epoch for group in table.groups.values() for stage in group.stages}
        for peer in [each for each in self._peers.values() if each.epoch not in epochs]:
            for session in _unanswered(peer):
                if session.source.server == server and self.can_route(session.source):
                    problem = f"{peer.name} did not answer, and has been replaced. Retry the request."
                    session.failure = self.ctx.failure(FailureReason.PEER_LOST, problem)
                    session.signal("peer_lost", session)

    def leave(self, source: Source) -> None:
        requests = self.rooms.get(source.info, {})
        requests.pop(source.request, None)
        if not requests:
            self.rooms.pop(source.info, None)
        route = self.searches.get(source.server)
        if route is not None and source in route.waiting:
            route.keep_ending(source)

    def can_route(self, source: Source) -> bool:
        table = self.tables.get(source.server)
        return table is not None and (
            _dp_rank(source, table) in table.groups or _dp_rank(source, table) >= table.dp_size
        )

    def claim(self, source: Source) -> list[RecvSession]:
        table, request, info = self.tables[source.server], source.request, source.info
        group = table.groups.get(_dp_rank(source, table)) or table.partial.get(_dp_rank(source, table))
        if group is None:
            problem = (
                f"dp_rank is {info.dp_rank}, but {format_addr(source.server)} has dp_size {table.dp_size}"
            )
            self.ctx.signal(request, "broken", self.ctx.failure(FailureReason.REQUEST_MISMATCH, problem))
            return []
        wanted = [stage for stage in group.stages if stage.pp_rank not in source.claimed_stages]
        partners = [self._partners.get(stage.epoch) or self.dial(stage) for stage in wanted]
        if not all(partners):
            self._refuse_peer(source)
            return []
        source.claimed_stages, buffers = source.claimed_stages | {stage.pp_rank for stage in wanted}, 0
        if group.later_stages or self.ctx.info.pp_size > 1:
            buffers = sum([len(stage.layout.buffers) for stage in group.stages if stage.layout])
            if misfit := self._misfit(group):  # The claims still go out, to carry the cause.
                self.ctx.signal(request, "broken", misfit)
        about = request.fingerprint, source.shard, source.name, len(self.rooms.get(info, ())) > 1, buffers
        sessions = [
            RecvSession(source, peer, self.ctx.draw(), fanout) for stage in partners for peer, fanout in stage
        ]
        for each in sessions:
            each.peer.sessions[each.claim_id] = each
            each.peer.send(
                Claim(each.claim_id, info.room, each.fanout, *about, source.is_superseded, request.model_id)
            )
        return sessions

    def dial(self, group: SenderGroup) -> list[tuple[SenderPeer, int]]:
        """A stage without common layers is dialled too. It carries the request's ending, and the token."""
        ours, theirs, usable = self.ctx.info, group.layout, None
        if ours.layout and theirs and pairing.mismatch(theirs, ours.layout, in_stages=True) is None:
            usable = pairing.common(theirs, ours.layout)
        fanouts = pairing.partners(usable, len(group.addresses), ours.rank, ours.ranks)
        known = {peer.address: peer for peer in self._peers.values() if peer.epoch == group.epoch}
        if len(self._peers) + len(fanouts) - len(known) > self.ctx.config.max_peers:
            return []
        partners = self._partners[group.epoch] = []
        for rank, fanout in fanouts.items():
            peer = known.get(group.addresses[rank])
            if peer is None:
                peer = SenderPeer(self.ctx, self._owner, group, rank, self._backlog)
                self._peers[peer.link] = peer
                self.ctx.start(peer, "dial")
            partners.append((peer, fanout))
        return partners

    def forget(self, epoch: int) -> None:
        self._partners.pop(epoch, None)
        self._misfits.clear()
        for server, table in list(self.tables.items()):
            if any(stage.epoch == epoch for group in table.groups.values() for stage in group.stages):
                del self.tables[server]

    def _search(self, server: Address) -> Route:
        route = self.searches[server] = Route(self, server)
        self.ctx.start(route, "wanted")
        return route

    def _misfit(self, group: SenderGroup) -> Failure | None:
        """What this stage can tell. Gaps and overlaps among its fellow stages are the sender's to find."""
        key, ours = tuple([stage.epoch for stage in group.stages]), self.ctx.info.layout
        if key not in self._misfits and ours is not None:
            theirs = [stage.layout for stage in group.stages if stage.layout]
            problems = [stages.overlap("sender", theirs), stages.gap("sender", theirs, ours)]
            if self.ctx.info.pp_size == 1:
                problems += [stages.gap("receiver", [ours], each) for each in theirs]
            problem = next(filter(None, problems), None)
            reason = FailureReason.LAYOUT_MISMATCH
            self._misfits[key] = self.ctx.failure(reason, stages.explained(problem)) if problem else None
        return self._misfits.get(key)

    def _refuse_peer(self, source: Source) -> None:
        limit = f"max_peers={self.ctx.config.max_peers}"
        problem = f"{format_addr(source.server)} would exceed {limit}. Raise that limit."
        self.ctx.signal(source.request, "broken", self.ctx.failure(FailureReason.LIMIT_EXCEEDED, problem))


def _unanswered(peer: SenderPeer) -> list[RecvSession]:
    return [each for each in peer.sessions.values() if not any(one.accepted for one in each.of_its_stage())]


def _dp_rank(source: Source, table: RouteTable) -> int:
    return source.info.room % table.dp_size if source.info.dp_rank is None else source.info.dp_rank


class Route(Record):
    __slots__ = ("ctx", "ended", "is_refused", "problem", "routes", "server", "waiting")

    SPEC = "route"
    SIGNALS = frozenset({"wanted", "answered", "closing"})

    def __init__(self, routes: Routes, server: Address) -> None:
        super().__init__()
        self.ctx, self.routes, self.server = routes.ctx, routes, server
        self.problem, self.is_refused = "it has not answered yet", False
        self.waiting: dict[Source, None] = {}
        self.ended: OrderedDict[int, tuple[list[Source], float]] = OrderedDict()
        """By room: sources that ended before the sender heard of them, and until when it is to be told."""

    def add(self, source: Source) -> None:
        self.waiting[source] = None
        if source.info.room in self.ended:
            earlier, _ = self.ended[source.info.room]
            earlier[:] = [each for each in earlier if each.name != source.name]
            for each in earlier:
                each.is_superseded = True

    def keep_ending(self, source: Source) -> None:
        del self.waiting[source]
        earlier, _ = self.ended.pop(source.info.room, ([], 0.0))
        sources = [*earlier[-MAX_RECEIVERS:], source]
        self.ended[source.info.room] = sources, self.ctx.now + self.ctx.config.bootstrap_timeout_s
        if len(self.ended) > self.ctx.config.max_unclaimed_rooms:
            self.ended.popitem(last=False)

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
    def hand_out(self, table: RouteTable) -> None:
        routes = self.routes
        routes.note_table(self.server, table)
        self.is_refused = False
        self.problem = (
            f"it lacks ranks of {table.missing}"
            if table.missing
            else f"of its {table.dp_size} DP groups only {sorted(table.groups)} have registered all ranks"
        )
        for room, (sources, _) in list(self.ended.items()):
            if all(map(routes.can_route, sources)):
                del self.ended[room]
            for source in sources:  # The stages that are there need not wait for those that are not.
                if routes.can_route(source) or _dp_rank(source, table) in table.partial:
                    source.close(routes.claim(source))
        for source in [each for each in self.waiting if routes.can_route(each)]:
            del self.waiting[source]
            self.ctx.signal(source.request, "routed", source)

    @action
    def note_problem(self, answer: NoRoute) -> None:
        self.problem, self.is_refused = answer.why, answer.is_refused

    @action
    def fail_waiting(self) -> None:
        problem = f"the bootstrap server at {format_addr(self.server)} cannot be used: {self.problem}"
        failure = self.ctx.failure(FailureReason.BOOTSTRAP_REFUSED, problem)
        for source in self.waiting:
            self.ctx.signal(source.request, "broken", failure)

    @action
    def drop_old_endings(self) -> None:
        while self.ended and next(iter(self.ended.values()))[1] <= self.ctx.now:
            self.ended.popitem(last=False)

    @action
    def forget(self) -> None:
        del self.routes.searches[self.server]
