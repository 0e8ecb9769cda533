"""In vLLM's scheduler: the requests whose KV another engine will fetch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from pdfsm.hosts.vllm import _params, _versions
from pdfsm.hosts.vllm._engine import Engine, asks_for
from pdfsm.hosts.vllm._layout import Blocks
from pdfsm.hosts.vllm._orders import PREEMPTED, Abort, Offer, Send, Stream
from pdfsm.hosts.vllm._params import Place, Ticket

Answer = tuple[bool, dict[str, Any] | None]
"""Whether vLLM must hold the blocks, and the response's `kv_transfer_params`."""


@attrs.define
class _Pending:
    request: Any
    offer: Offer
    ticket: Ticket | None
    """None where the proxy pairs the calls by a `transfer_id`."""
    num_tokens: int


class Offers:
    def __init__(self, engine: Engine) -> None:
        self.address: tuple[str, int] | None = None
        """Where this engine's workers serve bootstrap."""
        self.orders: list[Offer | Stream | Send | Abort] = []
        self._engine, self._pending = engine, dict[str, _Pending]()
        self._streaming: dict[str, _Pending] = {}

    def add(self, request: Any) -> None:
        """Opens the room now, so that it exists before any response names it."""
        engine, place = self._engine, Place.of(request.request_id)
        if not asks_for(request, "do_remote_decode", engine.is_producer, "kv_producer"):
            return
        num_tokens, params = request.num_prompt_tokens - engine.withheld_tokens, request.kv_transfer_params
        # With prompt logprobs, the whole prompt is needed here, and decode computes it anyway.
        if num_tokens < 1 or (engine.withheld_tokens and _versions.needs_whole_prompt(request)):
            return
        transfer_id, mark = _params.name_transfer(request), engine.fingerprint(request, num_tokens)
        ticket, room = None, None
        if isinstance(params.get("transfer_id"), str):
            room = _params.paired_room(params, place)
        elif engine.splits_calls:
            ticket = Ticket(transfer_id, place.call, _params.ONE)
            room = ticket.room(engine.id, place._replace(sample=None), mark)
        else:
            scope = _params.ALL_PROMPTS if place.sample is None else _params.ALL_SAMPLES
            ticket = Ticket(transfer_id, place.call, scope)
            room = ticket.room(engine.id, place, mark)
        if room is not None:
            _shorten(request, engine.withheld_tokens)
            self._pending[request.request_id] = _Pending(
                request, Offer(transfer_id, room, mark), ticket, num_tokens
            )
            self.orders.append(self._pending[request.request_id].offer)

    def stream(self, scheduled: dict[str, int], blocks_of: Callable[[str], Blocks]) -> None:
        """With a `transfer_id` decode may be waiting already, so each layer leaves once it is computed."""
        for request_id, pending in list(self._streaming.items()):
            if pending.request.num_preemptions:
                del self._streaming[request_id]
                lost, again = pending.offer, _params.name_transfer(pending.request)
                pending.offer = Offer(again, lost.room + 1, lost.fingerprint)
                self.orders += [Abort(lost.transfer_id, PREEMPTED), pending.offer]
        for request_id in scheduled.keys() & self._pending.keys():
            pending = self._pending[request_id]
            computed = pending.request.num_computed_tokens
            if (
                pending.ticket is None
                and not pending.request.num_preemptions
                and computed < pending.num_tokens
            ):
                self._streaming[request_id] = pending
                num_tokens = min(pending.num_tokens, computed + scheduled[request_id])
                self.orders.append(Stream(pending.offer.transfer_id, blocks_of(request_id), num_tokens))

    def finish(self, request: Any, blocks: Blocks) -> Answer:
        self._streaming.pop(request.request_id, None)
        pending = self._pending.pop(request.request_id, None)
        is_whole = str(request.get_finished_reason()) not in ("abort", "error")
        if pending is None:
            return self._send_back(request, blocks) if is_whole else (False, None)
        if not is_whole or request.num_computed_tokens < pending.num_tokens:
            self.orders.append(Abort(pending.offer.transfer_id, "the request ended on prefill"))
            return False, None
        lease_s = self._engine.config.claim_timeout_s
        self.orders.append(
            Send(pending.offer.transfer_id, request.request_id, blocks, pending.num_tokens, lease_s)
        )
        return True, pending.ticket and self._params(pending.ticket, blocks, is_prefill=True)

    def _send_back(self, request: Any, blocks: Blocks) -> Answer:
        """Decode keeps a finished turn for the prefill of the next."""
        engine, params, place = self._engine, request.kv_transfer_params, Place.of(request.request_id)
        is_decode = isinstance(params, dict) and params.get("do_remote_prefill")
        if (
            not (engine.options.bidirectional_kv_xfer and is_decode)
            or place.prompt
            or place.sample is not None
        ):
            return False, None
        num_tokens = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
        ticket, mark = (
            Ticket(_params.name_transfer(request), "", _params.ONE),
            engine.fingerprint(request, num_tokens),
        )
        self.orders += [
            Offer(ticket.transfer_id, _params.room_of(engine.id, ticket.transfer_id), mark),
            Send(
                ticket.transfer_id,
                request.request_id,
                blocks,
                num_tokens,
                engine.options.decoder_kv_blocks_ttl,
            ),
        ]
        held = {"remote_num_tokens": num_tokens, "remote_fingerprint": mark.hex()}
        return True, self._params(ticket, blocks, is_prefill=False) | held

    def _params(self, ticket: Ticket, blocks: Blocks, is_prefill: bool) -> dict[str, Any]:
        assert self.address is not None
        return {
            "do_remote_prefill": is_prefill,
            "do_remote_decode": not is_prefill,
            "remote_block_ids": [list(each) for each in blocks],  # Unused here, but proxies look for it.
            **_params.write_source(self._engine.secret, self._engine.id, self.address, ticket),
        }


def _shorten(request: Any, tokens: int) -> None:
    """vLLM has no call for this. Its own connectors edit the request too."""
    if tokens:
        request.num_prompt_tokens, request.max_tokens = request.num_prompt_tokens - tokens, 1
        for name in ("prompt_token_ids", "prompt_embeds"):
            if (values := getattr(request, name)) is not None:
                setattr(request, name, values[:-tokens])
        del request._all_token_ids[-tokens:]
        del request.block_hashes[-tokens:]
        request.update_block_hashes()
