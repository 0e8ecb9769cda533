"""`KVSender` and `KVReceiver`. They check what the host passes, and hand it to the request's lifecycle."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch

from pdfsm._config import Config
from pdfsm._events import LATER, MAX_RECEIVERS, MAX_ROOM, BootstrapInfo, FirstToken, Later, integer
from pdfsm.kernels import ready_event
from pdfsm.kv.cache import KVCache
from pdfsm.kv.metadata import MetadataBuffers
from pdfsm.kv.page_owners import PageOwners
from pdfsm.kv.slots import Slot, Slots
from pdfsm.kv.steps import ForwardStep, StepCounter, records_needed
from pdfsm.kv.tables import Pages, SourceTables, destination_tables, masked_groups, prefixes_by_group
from pdfsm.layout.buffers import MAX_TOKENS
from pdfsm.layout.planner import Memory
from pdfsm.protocol.receive.kv import DstPages, KVRecvRequest
from pdfsm.protocol.receive.manager import RecvManager
from pdfsm.protocol.receive.recv_range import RecvRange
from pdfsm.protocol.send.fan_out import KVFanOutRequest
from pdfsm.protocol.send.kv import KVChunk, KVSendRequest
from pdfsm.protocol.send.manager import SendManager
from pdfsm.runtime.endpoint import Endpoint, format_fingerprint
from pdfsm.runtime.interrupts import DeferredSignals
from pdfsm.runtime.startup import LocalBuffers

_MAX_PRIORITY = 2**64
_USUAL_TOKENS = 2048
_ManagerT = TypeVar("_ManagerT", bound=SendManager | RecvManager)
_RequestT = TypeVar("_RequestT", bound=KVSendRequest | KVRecvRequest)


class _KVEndpoint(Endpoint[_ManagerT, _RequestT]):
    _PAYLOAD = "kv"

    def __init__(
        self, cache: KVCache, config: Config | None, group: Any, metadata: MetadataBuffers | None
    ) -> None:
        self._cache, self._slots = cache, None if metadata is None else Slots(metadata)
        super().__init__(config, group)

    def metadata_slot(self, request_id: str) -> int | None:
        """A live request's row in `metadata`. A receiver's stays readable until the poll after its ending."""
        request = self._live.get(request_id)
        return request.slot.index if request is not None and isinstance(request.slot, Slot) else None

    def _describe(self, rank: int, ranks: int) -> LocalBuffers:
        if not isinstance(self._cache, KVCache):
            raise ValueError(f"cache must be a pdfsm.KVCache, not {type(self._cache).__name__}")
        if (
            self._slots is not None
            and self._slots.buffers.max_top_logprobs_num < self.config.max_top_logprobs
        ):
            raise ValueError(
                f"metadata holds {self._slots.buffers.max_top_logprobs_num} top logprobs, fewer than "
                f"max_top_logprobs={self.config.max_top_logprobs}: make the two equal"
            )
        self._layout, self._bases, tensors = self._cache._describe(rank, ranks)
        return LocalBuffers(self._cache.device, self._layout, tensors)

    def _admit(self, request: _RequestT) -> None:
        if self._slots is None:
            super()._admit(request)
            return
        with DeferredSignals():
            request.slot = self._slots.take()
            super()._admit(request)

    def _after_events(self) -> None:
        if self._slots is not None:
            self._slots.settle()


class KVSender(_KVEndpoint[SendManager, KVSendRequest]):
    """One prefill rank's end. Its events are `Bootstrapped`, `Succeeded` and `Failed`."""

    _MANAGER = SendManager

    def __init__(
        self,
        cache: KVCache,
        config: Config | None = None,
        group: Any = None,
        *,
        step_counter: StepCounter | None = None,
        metadata: MetadataBuffers | None = None,
    ) -> None:
        self._own_counter = step_counter
        super().__init__(cache, config, group, metadata)

    @property
    def port(self) -> int:
        """Where receivers find this sender's bootstrap server."""
        return self._bootstrap_port()

    def register(
        self, request_id: str, room: int, *, fingerprint: str | bytes | int | None = None, receivers: int = 1
    ) -> None:
        """`receivers` is how many requests of receivers will claim the room. Each succeeds or fails alone."""
        self._check_new(request_id)
        room, mark = integer("room", room, 0, MAX_ROOM), format_fingerprint(fingerprint)
        about = self._manager, request_id, room, mark, self._layers
        receivers = integer("receivers", receivers, 1, MAX_RECEIVERS)
        self._admit(KVSendRequest(*about) if receivers == 1 else KVFanOutRequest(*about, receivers))

    def begin_forward(self, layers: int | None = None) -> ForwardStep:
        """Call once per forward pass that records on `step_counter`, then `record_cache()` after each layer.

        `layers` is how often the pass records. It must be given if some layers have no KV.
        """
        layers = None if layers is None else integer("layers", layers, 1, 1 << 20)
        needed = records_needed(self._cache._layers, layers, self.config.pp_rank == 0)
        return self.step_counter._reserve(layers or self._layers, needed)

    def send(
        self,
        request_id: str,
        pages: Pages,
        num_tokens: int,
        *,
        last: bool = True,
        first_token: FirstToken | Later | None = None,
        ready: ForwardStep | torch.cuda.Event | None = None,
    ) -> None:
        """Hands over the tokens before `num_tokens`. Their pages must not change until the final event."""
        if (request := self._live.get(request_id)) is None:
            return
        earlier = self._tables.get(request_id) or SourceTables(self._layout)
        if request_id in self._handed:
            raise ValueError(
                f"request {request_id!r} has had its last chunk: pass last=False for those before it"
            )
        num_tokens = integer("num_tokens", num_tokens, earlier.num_tokens, MAX_TOKENS)
        event = ready if isinstance(ready, ForwardStep) else ready_event.of(ready, self._local.device)
        if first_token is not None and first_token is not LATER:
            self._check_token(first_token)
        memory = Memory(self._bases, earlier.extend(pages, num_tokens, bool(last)), self._cache)
        chunk = KVChunk(num_tokens, bool(last), memory, event, first_token)
        if not last:
            self._tables[request_id] = earlier
        self._hand_over(request, "send", chunk, bool(last))

    def set_first_token(self, request_id: str, token: FirstToken | None) -> None:
        """Supplies the token that `send` deferred with `LATER`. `None` says that there is none."""
        if (request := self._live.get(request_id)) is not None:
            self._check_token(token)
            self._hand_over(request, "first_token", token)

    def set_first_tokens(self, request_ids: Sequence[str]) -> None:
        """Like `set_first_token`, with the tokens read in one batch from the requests' rows in `metadata`."""
        if self._slots is None:
            raise ValueError("set_first_tokens needs a sender that was given metadata=MetadataBuffers(...)")
        slots = {each: slot for each in request_ids if (slot := self.metadata_slot(each)) is not None}
        tokens = self._slots.buffers.read(list(slots.values())) if slots else []
        for token in tokens:
            self._check_token(token)
        for request_id, token in zip(slots, tokens, strict=True):
            self.set_first_token(request_id, token)

    def release(self, request_id: str, detail: str = "") -> None:
        """Like `abort`, but this rank's pages may be reused at once: nothing read from now on counts."""
        with DeferredSignals():
            self.abort(request_id, detail)
            self._progress.turn_inline()  # Even with an empty inbox: another thread may be in mid-turn.
            while self._progress.inbox:
                self._progress.turn_inline()

    def _describe(self, rank: int, ranks: int) -> LocalBuffers:
        local = super()._describe(rank, ranks)
        self.step_counter = self._own_counter or StepCounter(local.device)
        self._layers = self._layout.num_layers
        self._token_bytes = self._layout.size_bytes(ranks, _USUAL_TOKENS) / _USUAL_TOKENS
        self._tables: dict[str, SourceTables] = {}
        return local

    def _forget(self, request_id: str) -> None:
        super()._forget(request_id)
        self._tables.pop(request_id, None)

    def _check_token(self, token: object) -> None:
        if not isinstance(token, FirstToken | None):
            raise ValueError(f"the first token must be a pdfsm.FirstToken, not {token!r}")
        if token is not None and len(token.top_logprobs) > self.config.max_top_logprobs:
            raise ValueError(
                f"{len(token.top_logprobs)} top logprobs exceed "
                f"max_top_logprobs={self.config.max_top_logprobs}"
            )


class KVReceiver(_KVEndpoint[RecvManager, KVRecvRequest]):
    """One decode rank's end. Its events are `Bootstrapped`, `RemotePrefillDone` and `Failed`."""

    _MANAGER = RecvManager

    def __init__(
        self,
        cache: KVCache,
        config: Config | None = None,
        group: Any = None,
        *,
        metadata: MetadataBuffers | None = None,
    ) -> None:
        super().__init__(cache, config, group, metadata)

    def register(
        self, request_id: str, info: BootstrapInfo, *, fingerprint: str | bytes | int | None = None
    ) -> None:
        self._check_new(request_id)
        if not isinstance(info, BootstrapInfo):
            raise ValueError(f"info must be a pdfsm.BootstrapInfo, not {info!r}")
        self._admit(KVRecvRequest(self._manager, request_id, info, format_fingerprint(fingerprint)))

    def receive(
        self,
        request_id: str,
        pages: Pages,
        num_tokens: int,
        *,
        prefix_tokens: int | Mapping[str, int] = 0,
        at_most: bool = False,
        priority: int = 0,
        ready: torch.cuda.Event | None = None,
    ) -> None:
        """Names the pages to fill, from token `prefix_tokens` on. They are pdfsm's until the final event.

        With `at_most`, the sender may end before `num_tokens`, and the event says where.
        A higher `priority` moves first.
        """
        if (request := self._live.get(request_id)) is None:
            return
        if request_id in self._handed:
            raise ValueError(f"request {request_id!r} has its pages already: call receive once")
        num_tokens = integer("num_tokens", num_tokens, 0, MAX_TOKENS)
        priority = integer("priority", priority, -_MAX_PRIORITY, _MAX_PRIORITY)
        prefixes = prefixes_by_group(self._layout, prefix_tokens, num_tokens)
        tables, written = destination_tables(self._layout, pages, num_tokens, prefixes, bool(at_most))
        memory, masked = Memory(self._bases, tables, self._cache), masked_groups(self._layout, pages)
        wanted = RecvRange(memory, num_tokens, min(prefixes), num_tokens, masked, prefixes, bool(at_most))
        event = ready_event.of(ready, self._local.device)
        self._owners.take(request_id, written)
        self._hand_over(request, "receive", DstPages(wanted, event, priority), last=True)

    def _describe(self, rank: int, ranks: int) -> LocalBuffers:
        local, seen = super()._describe(rank, ranks), dict[tuple[int, int], str]()
        for buffer, address in zip(self._layout.buffers, self._bases.tolist(), strict=True):
            if (other := seen.setdefault((buffer.group, address), buffer.name)) != buffer.name:
                raise ValueError(
                    f"buffers {other!r} and {buffer.name!r} are one tensor, so one would overwrite "
                    "the other: list it once, on both sides"
                )
        self._owners = PageOwners(self._layout)
        return local

    def _forget(self, request_id: str) -> None:
        super()._forget(request_id)
        self._owners.release(request_id)
