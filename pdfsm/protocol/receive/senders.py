"""What a receiver knows of its senders, and the links to those of their ranks that it needs."""

from __future__ import annotations

from pdfsm._events import BootstrapInfo, FailureReason
from pdfsm.layout import pairing, stages
from pdfsm.protocol.link import handshake
from pdfsm.protocol.link.context import Context
from pdfsm.protocol.link.peer import PeerOwner
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.receive.session import RecvSession, SenderPeer, Source
from pdfsm.wire.messages import Address, Claim, Failure, format_addr
from pdfsm.wire.routes import RouteTable, SenderGroup


class Senders:
    def __init__(
        self, ctx: Context, owner: PeerOwner, peers: dict[int, SenderPeer], backlog: dict[SenderPeer, None]
    ) -> None:
        self.ctx, self.peers, self._owner, self._backlog = ctx, peers, owner, backlog
        self.tables: dict[Address, RouteTable] = {}
        self.rooms: dict[BootstrapInfo, dict[Request, None]] = {}
        self._partners: dict[int, list[tuple[SenderPeer, int]]] = {}
        """By a sender group's epoch: this rank's peers in it, each with its fan-out."""
        self._misfits: dict[tuple[int, ...], Failure | None] = {}
        """By the epochs of a sender's stages."""

    def can_route(self, source: Source) -> bool:
        table = self.tables.get(source.server)
        return table is not None and (
            (dp_rank := _dp_rank(source, table)) in table.groups or dp_rank >= table.dp_size
        )

    def group_of(self, source: Source) -> SenderGroup | None:
        """It may lack stages."""
        if (table := self.tables.get(source.server)) is None:
            return None
        return table.groups.get(dp_rank := _dp_rank(source, table)) or table.partial.get(dp_rank)

    def claim(self, source: Source, is_superseded: bool = False) -> None:
        """Starts a session at each rank of the stages that have no claim yet."""
        ctx, request, info, group = self.ctx, source.request, source.info, self.group_of(source)
        if group is None:
            dp_size = self.tables[source.server].dp_size
            problem = f"dp_rank is {info.dp_rank}, but {format_addr(source.server)} has dp_size {dp_size}"
            ctx.signal(request, "broken", ctx.failure(FailureReason.REQUEST_MISMATCH, problem))
            return
        wanted = [stage for stage in group.stages if stage.pp_rank not in source.claimed_stages]
        partners = [self._partners.get(stage.epoch) or self.dial(stage) for stage in wanted]
        if not all(partners):
            self.refuse_peer(source)
            return
        if misfit := self._misfit(group):  # The claims still go out, to carry the cause.
            ctx.signal(request, "broken", misfit)
        source.claimed_stages, buffers = source.claimed_stages | {stage.pp_rank for stage in wanted}, 0
        if group.later_stages or ctx.info.pp_size > 1:
            buffers = sum([len(stage.layout.buffers) for stage in group.stages if stage.layout])
        about = request.fingerprint, source.shard, source.name, len(self.rooms.get(info, ())) > 1, buffers
        sessions = [(RecvSession(source, peer), fanout) for stage in partners for peer, fanout in stage]
        if request.failure is None:
            source.sessions += [session for session, _ in sessions]
        for session, fanout in sessions:
            claim = Claim(session.claim_id, info.room, fanout, *about, is_superseded, request.model_id)
            ctx.start(session, "claim", claim, request.counts, request)

    def dial(self, group: SenderGroup) -> list[tuple[SenderPeer, int]]:
        """A stage without common layers is dialled too. It carries the request's ending, and the token."""
        ours, theirs, usable = self.ctx.info, group.layout, None
        if ours.layout and theirs and pairing.mismatch(theirs, ours.layout, in_stages=True) is None:
            usable = pairing.common(theirs, ours.layout)
        fanouts = pairing.partners(usable, len(group.addresses), ours.rank, ours.ranks)
        known = {peer.address: peer for peer in self.peers.values() if peer.epoch == group.epoch}
        if len(self.peers) + len(fanouts) - len(known) > self.ctx.config.max_peers:
            return []
        partners = self._partners[group.epoch] = []
        for rank, fanout in fanouts.items():
            peer = known.get(group.addresses[rank])
            if peer is None:
                peer = SenderPeer(self.ctx, self._owner, group, rank, self._backlog)
                self.peers[peer.link] = peer
                self.ctx.start(peer, "dial")
            partners.append((peer, fanout))
        return partners

    def forget(self, epoch: int) -> None:
        self._partners.pop(epoch, None)
        self._misfits.clear()
        for server, table in list(self.tables.items()):
            if any(stage.epoch == epoch for group in table.groups.values() for stage in group.stages):
                del self.tables[server]

    def refuse_peer(self, source: Source) -> None:
        limit = f"max_peers={self.ctx.config.max_peers}"
        problem = f"{format_addr(source.server)} would exceed {limit}. Raise that limit."
        self.ctx.signal(source.request, "broken", self.ctx.failure(FailureReason.LIMIT_EXCEEDED, problem))

    def _misfit(self, group: SenderGroup) -> Failure | None:
        """What this stage can tell. Gaps and overlaps among its fellow stages are the sender's to find."""
        key, ours = tuple([stage.epoch for stage in group.stages]), self.ctx.info
        if key not in self._misfits:
            problems = []
            if ours.layout is not None and (group.later_stages or ours.pp_size > 1):
                theirs = [stage.layout for stage in group.stages if stage.layout]
                problems = [stages.overlap("sender", theirs), stages.gap("sender", theirs, ours.layout)]
                if ours.pp_size == 1:
                    problems += [stages.gap("receiver", [ours.layout], each) for each in theirs]
            self._misfits[key] = None
            if problem := handshake.version_problem(group.wire, ours.wire):
                self._misfits[key] = self.ctx.failure(FailureReason.TRANSPORT_ERROR, problem)
            elif problem := next(filter(None, problems), None):
                self._misfits[key] = self.ctx.failure(
                    FailureReason.LAYOUT_MISMATCH, stages.explained(problem)
                )
        return self._misfits[key]


def _dp_rank(source: Source, table: RouteTable) -> int:
    return source.info.room % table.dp_size if source.info.dp_rank is None else source.info.dp_rank
