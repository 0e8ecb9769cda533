"""The guards and actions that only KV requests have: `specs/kv_send.toml` and `specs/kv_receive.toml`."""

from __future__ import annotations

from typing import Protocol

import attrs

from pdfsm._events import LATER, BootstrapInfo, FirstToken, Later, RemotePrefillDone
from pdfsm.fsm.record import action, event
from pdfsm.protocol.claims import InLeg
from pdfsm.protocol.commands import Gate
from pdfsm.protocol.demand import Demand
from pdfsm.protocol.incoming import Incoming
from pdfsm.protocol.outgoing import Chunk, Outgoing
from pdfsm.protocol.receiver import ReceiverNode
from pdfsm.protocol.room import OutLeg
from pdfsm.protocol.sender import SenderNode
from pdfsm.wire.messages import Offer, Path, Receipt, Token, pack_tables


class Slot(Protocol):
    """A request's row in the host's `MetadataBuffers`."""

    def fill(self, token: FirstToken | None) -> None: ...

    def free(self) -> None: ...


@attrs.frozen(eq=False)
class KVChunk(Chunk):
    first_token: FirstToken | Later | None = None


@attrs.frozen
class Destination:
    demand: Demand
    gate: Gate | None = None


class KVOutgoing(Outgoing):
    __slots__ = ("slot", "token", "token_is_set")

    SPEC = "kv_send"
    SIGNALS = Outgoing.SIGNALS | {"pull", "first_token"}
    PULL_SIGNAL = "pull"

    def __init__(
        self,
        node: SenderNode,
        request_id: str,
        room: int,
        fingerprint: str | None,
        stages: int,
        slot: Slot | None = None,
    ) -> None:
        super().__init__(node, request_id, room, fingerprint, stages)
        self.slot = slot
        self.token: FirstToken | Later | None = None
        self.token_is_set = False

    def seal(self) -> tuple[bool, Token | None]:
        return self.token is not LATER, Token.of(self.token) if isinstance(self.token, FirstToken) else None

    def tables_for(self, leg: OutLeg) -> tuple[bytes, ...] | None:
        assert self.memory is not None and self.node.card.layout is not None
        in_place = Path.CUDA_IPC in leg.peer.terms.paths
        shown = [in_place or group.partial or group.slots for group in self.node.card.layout.groups]
        tables = zip(self.memory.tables, shown, strict=True)
        return pack_tables(table if show else table[:0] for table, show in tables) if any(shown) else None

    @action
    def note_chunk_token(self, chunk: KVChunk) -> None:
        if isinstance(chunk.first_token, FirstToken):
            self.note_first_token(chunk.first_token)
        elif chunk.first_token is LATER and not self.token_is_set:
            self.token = LATER

    @action
    def note_first_token(self, token: FirstToken | None) -> None:
        self.token, self.token_is_set = token, True

    @action
    def free_slot(self) -> None:
        if self.slot is not None:
            self.slot.free()


class KVIncoming(Incoming):
    __slots__ = ("slot",)

    SPEC = "kv_receive"
    SIGNALS = Incoming.SIGNALS | {"receive"}

    def __init__(
        self,
        node: ReceiverNode,
        request_id: str,
        info: BootstrapInfo,
        fingerprint: str | None,
        slot: Slot | None = None,
    ) -> None:
        super().__init__(node, request_id, (info,), fingerprint)
        self.slot = slot

    def objection(self, leg: InLeg, offer: Offer) -> str | None:
        limit = self.node.config.max_top_logprobs
        if offer.token is not None and len(offer.token.top_logprobs) > limit:
            return f"sends {len(offer.token.top_logprobs)} top logprobs, and max_top_logprobs is {limit} here"
        return super().objection(leg, offer)

    @action
    def note_destination(self, destination: Destination) -> None:
        self.items[0].demand = destination.demand
        self.await_gate(destination.gate)

    @action
    def fill_slot(self, receipts: list[Receipt]) -> None:
        if self.slot is not None:
            self.slot.fill(_first_token(receipts))

    @action
    def free_slot(self) -> None:
        if self.slot is not None:
            self.slot.free()

    @event
    def remote_prefill_done(self, receipts: list[Receipt]) -> RemotePrefillDone:
        return RemotePrefillDone(self.id, _first_token(receipts))


def _first_token(receipts: list[Receipt]) -> FirstToken | None:
    """One sender rank's token is enough, and every receiver rank reports the same one."""
    return next((receipt.token.public() for receipt in receipts if receipt.token), None)
