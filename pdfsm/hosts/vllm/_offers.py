"""In vLLM's scheduler: the requests whose KV another engine will fetch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import attrs

from pdfsm.engine.handover import (
    ALL_PROMPTS,
    ALL_SAMPLES,
    LISTED,
    ONE,
    PREEMPTED,
    HandOver,
    Place,
    Ticket,
    next_room,
)
from pdfsm.hosts.vllm import _versions
from pdfsm.hosts.vllm._admission import Admission
from pdfsm.hosts.vllm._engine import Engine, asks_for, has_ended_well, why_it_ended
from pdfsm.hosts.vllm._first_tokens import first_token
from pdfsm.hosts.vllm._layout import Blocks
from pdfsm.hosts.vllm._orders import Abort, Offer, Send, Stream
from pdfsm.hosts.vllm._prompt_outputs import PromptOutputs
from pdfsm.hosts.vllm._prompts import MEDIA, media_of
from pdfsm.hosts.vllm._request_ids import call_and_place, name_transfer

_STARVED_LEASE_SHARE = 1 / 6
# Enough for a proxy's call that is already on its way to decode.
_PAUSED_LEASE_S = 0.25
Answer = tuple[bool, dict[str, Any] | None]
"""Whether vLLM must hold the blocks, and the response's `kv_transfer_params`."""


@attrs.define
class _Pending:
    request: Any
    offer: Offer
    ticket: Ticket
    num_tokens: int
    cached_tokens: int = 0
    step: int = 0


class Offers:
    def __init__(self, engine: Engine, scheduler: Any, outputs: PromptOutputs, admission: Admission) -> None:
        self.address: tuple[str, int] | None = None
        """Where this engine's workers serve bootstrap."""
        self.orders: list[Offer | Stream | Send | Abort] = []
        self._engine, self._pending = engine, dict[str, _Pending]()
        self._streaming: dict[str, _Pending] = {}
        self._admission = admission
        self._scheduler, self._outputs, self._step = scheduler, outputs, 0

    def add(self, request: Any) -> None:
        """Opens the room now, so that it exists before any response names it."""
        engine = self._engine
        if not asks_for(request, "do_remote_decode", engine.is_producer, "kv_producer"):
            return
        num_tokens = request.num_prompt_tokens - engine.withheld_tokens
        # With prompt logprobs, the whole prompt is needed here, and decode computes it anyway.
        if num_tokens < 1 or (engine.withheld_tokens and _versions.needs_whole_prompt(request)):
            return
        transfer_id, mark = name_transfer(request), engine.fingerprint(request, num_tokens)
        try:
            ticket, place = self._ticket(request, transfer_id)
        except ValueError as error:
            _versions.log.warning(
                "pdfsm: %.200r has bad kv_transfer_params: %.300s", request.request_id, error
            )
            return
        if (room := ticket.room(place, mark)) is not None:
            self._prepare(request, ticket)
            offer = Offer(transfer_id, room, None if request.abort_immediately else mark)
            self._pending[request.request_id] = _Pending(request, offer, ticket, num_tokens)
            self.orders.append(offer)
            self._admission.add(transfer_id, may_be_awaited=not ticket.is_computed)

    def must_wait(self, request: Any) -> bool:
        pending = self._pending.get(request.request_id)
        return pending is not None and self._admission.must_wait(
            pending.offer.transfer_id, pending.num_tokens
        )

    def note_blocks(self, request: Any) -> None:
        if (pending := self._pending.get(request.request_id)) is not None:
            self._admission.note_blocks(pending.offer.transfer_id)

    def note_cached(self, request: Any, cached_tokens: int) -> None:
        if (pending := self._pending.get(request.request_id)) is not None:
            pending.cached_tokens = cached_tokens

    @property
    def is_paused(self) -> bool:
        return self._scheduler is not None and self._scheduler.pause_state.name != "UNPAUSED"

    def longest_lease_s(self, is_starved: bool) -> float:
        """A pause waits for held blocks."""
        if self.is_paused:
            return _PAUSED_LEASE_S
        return _STARVED_LEASE_SHARE * self._engine.config.claim_timeout_s if is_starved else math.inf

    def schedule(self, step: int, scheduled: dict[str, int], blocks_of: Callable[[str], Blocks]) -> None:
        """In a room that the router named, decode may be waiting, so each layer leaves once computed."""
        self._step = step
        for request_id, pending in list(self._streaming.items()):
            if pending.request.num_preemptions:
                del self._streaming[request_id]
                lost, again = pending.offer, name_transfer(pending.request)
                pending.offer = Offer(again, next_room(lost.room), lost.fingerprint)
                self.orders += [Abort(lost.transfer_id, PREEMPTED), pending.offer]
                self._admission.add(again, may_be_awaited=True)
        for request_id in scheduled.keys() & self._pending.keys():
            pending = self._pending[request_id]
            computed, pending.step = pending.request.num_computed_tokens, step
            if (
                not pending.ticket.is_computed
                and not pending.request.num_preemptions
                and computed < pending.num_tokens
            ):
                sent = computed if request_id in self._streaming else 0
                self._streaming[request_id] = pending
                num_tokens = min(pending.num_tokens, computed + scheduled[request_id])
                about = pending.offer.transfer_id, blocks_of(request_id)
                self.orders.append(Stream(*about, num_tokens, num_tokens - sent))

    def finish(self, request: Any, blocks: Blocks) -> Answer:
        self._streaming.pop(request.request_id, None)
        pending = self._pending.pop(request.request_id, None)
        if pending is None:
            return self._send_back(request, blocks) if has_ended_well(request) else (False, None)
        if not has_ended_well(request) or request.num_computed_tokens < pending.num_tokens:
            self.orders.append(Abort(pending.offer.transfer_id, why_it_ended(request)))
            return False, None
        engine, transfer_id = self._engine, pending.offer.transfer_id
        about = self._outputs.output, pending.cached_tokens, engine.config.max_top_logprobs
        token = None if engine.withheld_tokens else first_token(request, *about)
        lease_s = engine.config.claim_timeout_s
        self.orders.append(
            Send(transfer_id, request.request_id, blocks, pending.num_tokens, lease_s, pending.step, token)
        )
        if not pending.ticket.is_computed:
            return True, None
        media = media_of(request, pending.num_tokens)
        params = self._params(pending.ticket, blocks) | self._outputs.params(request, pending.num_tokens)
        return True, params | ({MEDIA: media} if media else {})

    def _ticket(self, request: Any, transfer_id: str) -> tuple[Ticket, Place]:
        engine, (call, place) = self._engine, call_and_place(request.request_id)
        if (given := Ticket.given_to_prefill(request.kv_transfer_params)) is not None:
            return given, place
        if engine.splits_calls:
            return Ticket(ONE, transfer_id, engine.id, call), place._replace(sample=None)
        return Ticket(
            ALL_PROMPTS if place.sample is None else ALL_SAMPLES, transfer_id, engine.id, call
        ), place

    def _prepare(self, request: Any, ticket: Ticket) -> None:
        if self._engine.unkept_tokens:  # A further step would change the state, or drop part of the window.
            request.max_tokens = 1
        if ticket.scope != LISTED and request.sampling_params is not None:
            # vllm-router sets it to 1, whatever the client asked for. Decode may go on from this token.
            request.sampling_params.min_tokens = 0
        _shorten(request, self._engine.withheld_tokens)

    def _send_back(self, request: Any, blocks: Blocks) -> Answer:
        """Decode keeps a finished turn for the prefill of the next."""
        engine, params = self._engine, request.kv_transfer_params
        is_decode = isinstance(params, dict) and params.get("do_remote_prefill")
        if not (engine.options.bidirectional_kv_xfer and is_decode):
            return False, None
        ticket = Ticket(ONE, name_transfer(request), engine.id)
        if call_and_place(request.request_id)[1] != Place() or (room := ticket.room(Place())) is None:
            return False, None
        num_tokens = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
        mark, lease_s = engine.fingerprint(request, num_tokens), engine.options.decoder_kv_blocks_ttl
        self.orders += [
            Offer(ticket.name, room, mark),
            Send(ticket.name, request.request_id, blocks, num_tokens, lease_s, self._step),
        ]
        held = {"remote_num_tokens": num_tokens, "remote_fingerprint": mark.hex()}
        return True, self._params(ticket, blocks) | {
            "do_remote_prefill": False,
            "do_remote_decode": True,
            **held,
        }

    def _params(self, ticket: Ticket, blocks: Blocks) -> dict[str, Any]:
        assert self.address is not None
        params = HandOver(*self.address, ticket).params(self._engine.config)
        return params | {"remote_block_ids": [list(each) for each in blocks]}


def _shorten(request: Any, tokens: int) -> None:
    """vLLM has no call for this. Its own connectors edit the request too."""
    if tokens:
        request.num_prompt_tokens -= tokens
        for name in ("prompt_token_ids", "prompt_embeds"):
            if (values := getattr(request, name)) is not None:
                setattr(request, name, values[:-tokens])
        del request._all_token_ids[-tokens:]
        del request.block_hashes[-tokens:]
        request.update_block_hashes()
