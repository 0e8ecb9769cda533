"""A claim whose sender has not been found: `specs/pending_claim.toml`."""

from __future__ import annotations

from typing import Protocol

from pdfsm.fsm.record import Record, action, guard
from pdfsm.protocol.receive.senders import Senders
from pdfsm.protocol.receive.session import Source
from pdfsm.wire.messages import Failure


class Search(Protocol):
    senders: Senders

    def note_reuse(self, source: Source) -> None: ...

    def keep_ending(self, claim: PendingClaim) -> None: ...

    def remove(self, claim: PendingClaim) -> None: ...


class PendingClaim(Record):
    __slots__ = ("route", "source")

    SPEC = "pending_claim"
    SIGNALS = frozenset({"wanted", "routed", "stage_missing", "refused", "ended", "room_reused"})
    SETS = frozenset({"wanted", "unrouted"})

    def __init__(self, route: Search, source: Source) -> None:
        super().__init__()
        self.route, self.source = route, source

    def release(self) -> None:
        self.route.remove(self)

    @guard
    def knows_some_stages(self) -> bool:
        return not self.route.senders.ctx.closed and self.route.senders.group_of(self.source) is not None

    @guard
    def is_same_request(self, source: Source) -> bool:
        return source.name == self.source.name

    @action
    def reuse_room(self) -> None:
        self.route.note_reuse(self.source)

    @action
    def remember(self) -> None:
        self.route.keep_ending(self)

    @action
    def claim(self) -> None:
        self.route.senders.claim(self.source)

    @action
    def claim_as_superseded(self) -> None:
        self.route.senders.claim(self.source, is_superseded=True)

    @action
    def fail_request(self, failure: Failure) -> None:
        self.source.request.ctx.signal(self.source.request, "broken", failure)
