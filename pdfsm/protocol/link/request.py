"""What every request has, whatever it moves and whichever side it is on."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from pdfsm._events import Bootstrapped, Failed, FailureReason, FirstToken, UserEvent
from pdfsm._request_view import RequestView
from pdfsm.fsm.record import Record, action, event, guard
from pdfsm.protocol.link import model_ids
from pdfsm.protocol.link.commands import EventWatch, ReadyEvent
from pdfsm.protocol.link.context import Context
from pdfsm.protocol.link.peer import Peer
from pdfsm.wire.messages import Failure

_AS_SEEN_BY_PEER = {
    FailureReason.ABORTED: FailureReason.PEER_ABORTED,
    FailureReason.CLOSED: FailureReason.PEER_LOST,
}


class Slot(Protocol):
    """A request's row in the host's `MetadataBuffers`."""

    def fill(self, token: FirstToken | None) -> None: ...

    def free(self) -> None: ...


class Request(Record):
    __slots__ = (
        "collisions",
        "ctx",
        "failure",
        "fingerprint",
        "id",
        "model_id",
        "moved_bytes",
        "rooms",
        "slot",
        "verdict",
        "watch",
    )

    SIGNALS = frozenset({"registered", "refused", "computed", "abort", "cancelled", "peer_lost", "broken"})

    def __init__(
        self,
        ctx: Context,
        collisions: dict[Hashable, Request],
        request_id: str,
        rooms: Sequence[int],
        fingerprint: str | None,
    ) -> None:
        # Ranks that give one id different rooms do not mean the same request.
        super().__init__(f"{','.join(map(str, rooms))} {request_id}".encode(errors="surrogatepass"))
        self.ctx, self.collisions = ctx, collisions
        self.id, self.rooms, self.fingerprint = request_id, rooms, fingerprint
        self.model_id, self.moved_bytes = ctx.model_id, 0
        self.slot: Slot | None = None
        self.watch: EventWatch | None = None
        self.failure: Failure | None = None
        """Why this rank stopped. The group's choice among those is the `verdict`."""
        self.verdict: Failure | None = None

    @property
    def digest(self) -> bytes:
        """Names the request to the other side."""
        return hashlib.blake2b(self.key, digest_size=12).digest()

    def release(self) -> None:
        self.watch = None

    def fail(self, reason: FailureReason, problem: str) -> None:
        self.note_failure(self.ctx.failure(reason, problem))

    def model_failure(self, peer: Peer, theirs: str | None) -> Failure:
        problem = model_ids.difference(self.model_id, theirs, "this rank", peer.name)
        return self.ctx.failure(FailureReason.MODEL_MISMATCH, problem)

    def limit(self, name: str) -> str:
        return f"{name}={getattr(self.ctx.config, name):g}"

    def await_event(self, ready: ReadyEvent | None, layers: int = 1) -> None:
        if ready is not None:
            self.watch = EventWatch(self, ready, layers)
            self.ctx.command(self.watch)

    def add_moved(self, size_bytes: int) -> None:
        self.moved_bytes += size_bytes
        self.ctx.moved_bytes += size_bytes

    def call_user(self, function: Callable[[RequestView], object], name: str, fact: object) -> bool:
        """What it raises fails this request, and no other."""
        ctx, has_failed = self.ctx, self.failure is not None
        sizes = self.size_bytes(fact), self.moved_bytes
        try:
            return bool(
                function(RequestView(self.id, self.state, ctx.info.rank, *sizes, has_failed, ctx.shared))
            )
        except BaseException as error:  # Also what `sys.exit` raises.
            ctx.on_user_error(name, error)
            self.fail_by_policy(f"{name}, which a spec names, raised {error!r}")
            return False

    def user_event(self, name: str) -> UserEvent:
        return UserEvent(self.id, name)

    def fail_by_policy(self, text: str) -> None:
        if self.failure is None:
            self.fail(FailureReason.POLICY, text)
            self.ctx.signal(self, "refused")
            self.ctx.signal(self, "broken", self.failure)

    # What a side or a payload adds.

    def size_bytes(self, fact: object) -> int:
        raise NotImplementedError

    def waiting_for(self) -> str:
        """What keeps this rank from voting for the next state, or nothing."""
        raise NotImplementedError

    def places(self) -> Sequence[Hashable]:
        """The request's rooms, as this side tells them apart."""
        raise NotImplementedError

    def peers(self) -> list[Peer]:
        raise NotImplementedError

    def is_moving(self) -> bool:
        raise NotImplementedError

    @guard
    def has_failed(self) -> bool:
        return self.failure is not None

    @guard
    def joins_a_collision(self) -> bool:
        """A request that collided has left its room, but counts as being there until its final event."""
        return bool(self.collisions) and any(place in self.collisions for place in self.places())

    @action
    def note_failure(self, failure: Failure) -> None:
        self.failure = self.failure or failure
        if self.failure.reason is FailureReason.ROOM_COLLISION and not self.failure.is_surplus:
            self.collisions.update(dict.fromkeys(self.places(), self))

    @action
    def join_collision(self) -> None:
        self.failure = next(
            self.collisions[each].failure for each in self.places() if each in self.collisions
        )

    @action
    def clear_collision(self) -> None:
        for place in self.places() if self.failure else ():
            if self.collisions.get(place) is self:
                del self.collisions[place]

    @action
    def free_slot(self) -> None:
        if self.slot is not None:
            self.slot.free()

    @action
    def fail_abort(self, detail: str) -> None:
        self.fail(FailureReason.ABORTED, f"the request was aborted{detail and ': '}{detail}")

    @action
    def fail_stall(self) -> None:
        problem = f"no progress for {self.limit('transfer_timeout_s')}, waiting for {self.waiting_for()}"
        self.fail(FailureReason.TRANSFER_TIMEOUT, problem)

    @action
    def adopt_failure(self, failures: list[Failure]) -> None:
        """The oldest cause that arose on this side, else the oldest."""
        self.verdict = min(failures, key=lambda failure: failure.by_sender != self.ctx.is_sender)
        self.note_failure(self.verdict)

    @action
    def fail_missing_ranks(self, ranks: list[int]) -> None:
        detail = (
            f"ranks {ranks} of the {'sender' if self.ctx.is_sender else 'receiver'}'s group did not register "
            f"this request and room within {self.limit('group_timeout_s')}. "
            "All ranks must register it, at about the same time."
        )
        self.adopt_failure([Failure(FailureReason.GROUP_FAILED.value, detail, self.ctx.is_sender)])

    @event
    def bootstrapped(self) -> Bootstrapped:
        return Bootstrapped(self.id)

    @event
    def failed(self) -> Failed:
        assert self.verdict is not None
        reason = self.verdict.reason
        if self.verdict.by_sender != self.ctx.is_sender:
            reason = _AS_SEEN_BY_PEER.get(reason, reason)
        return Failed(self.id, reason, self.verdict.detail)
