"""In vLLM's scheduler: the requests whose KV comes from another engine."""

from __future__ import annotations

from typing import Any

import attrs

from pdfsm import BootstrapInfo
from pdfsm.engine.handover import HandOver
from pdfsm.hosts.vllm._engine import Engine, asks_for, has_ended_well, why_it_ended
from pdfsm.hosts.vllm._orders import Abort, Claim, Linger, Load
from pdfsm.hosts.vllm._prompt_outputs import PromptOutputs
from pdfsm.hosts.vllm._prompts import MEDIA, take_media
from pdfsm.hosts.vllm._request_ids import call_and_place, name_transfer
from pdfsm.hosts.vllm._versions import log, needs_whole_prompt

_LOADING = "WAITING_FOR_REMOTE_KVS"


@attrs.define
class _Pending:
    transfer_id: str
    num_tokens: int
    kept_tokens: int
    least_tokens: int
    """Fewer are computed here."""
    claim: Claim | None = None
    """None if the parameters are unusable. The load then fails, like any other that nobody serves."""
    load: Load | None = None


class Claims:
    def __init__(self, engine: Engine, outputs: PromptOutputs) -> None:
        self._outputs = outputs
        self._orders: list[Claim | Load | Linger | Abort] = []
        self._arrivals: list[Any] = []
        """The requests that have come since the last step."""
        self._engine, self._pending = engine, dict[str, _Pending]()
        self._claimed: set[BootstrapInfo] = set()
        self._should_warn = not engine.is_producer

    def add(self, request: Any) -> None:
        """Claims on arrival, so that the sender waits for as long as the request queues, and no longer."""
        engine, params, length = self._engine, request.kv_transfer_params, request.num_prompt_tokens
        if asks_for(request, "do_remote_prefill", engine.is_consumer, "kv_consumer"):
            take_media(request, params.get(MEDIA))
            # vLLM computes the last token in any case, to sample from it.
            least = 1 if engine.unkept_tokens else 2
            self._claim(request, length - engine.withheld_tokens, length - engine.unkept_tokens, least)
            self._outputs.take(request, length - engine.withheld_tokens)
            if needs_whole_prompt(request):  # vLLM will load nothing, so prefill need not wait for its turn.
                self.load(request, None, 0)
        elif engine.options.bidirectional_kv_xfer and isinstance(params, dict):
            held = params.get("remote_num_tokens")
            if params.get("do_remote_decode") and isinstance(held, int) and held > 0:
                self._claim(request, held, held, max(1, engine.options.kv_recompute_threshold))
                is_same = params.get("remote_fingerprint") == engine.fingerprint(request, held).hex()
                if not is_same or held >= length - engine.withheld_tokens:
                    self._withdraw(request, "the next turn does not go on from these tokens")
        elif self._should_warn:
            self._should_warn = False
            text = "pdfsm: %.200r names no prefill, so it is computed here, as any like it will be. %s."
            log.warning(text, request.request_id, "If it came through a router, check that router's PD mode")

    def may_load(self, request: Any) -> bool:
        """A request loads once. After a preemption or a failed load, vLLM computes it here."""
        pending = self._pending.get(request.request_id)
        return pending is not None and pending.load is None

    def tokens_to_load(self, request: Any, cached_tokens: int) -> int:
        if not self.may_load(request):
            return 0
        pending = self._pending[request.request_id]
        missing = pending.kept_tokens - cached_tokens
        return missing if missing >= pending.least_tokens else 0

    def load(self, request: Any, blocks: Any, tokens: int) -> None:
        if self.may_load(request):
            pending = self._pending[request.request_id]
            tables, kept = blocks.get_block_ids() if tokens else None, pending.kept_tokens
            pending.load = Load(
                pending.transfer_id,
                request.request_id,
                tables,
                pending.num_tokens,
                kept - tokens,
                kept,
                self._priority(request),
                self._engine.loads_at_once and self._is_whole_blocks(kept - tokens),
            )
            self._orders.append(pending.load)

    def finish(self, request: Any, may_linger: bool) -> bool:
        """Returns whether vLLM must hold the request. An abort would fail a prefill that is still at work."""
        if (pending := self._pending.get(request.request_id)) is None:
            return False
        is_unneeded = pending.load is not None and pending.load.blocks is None
        may_be_at_work = pending.claim is not None and not pending.claim.was_offered
        if is_unneeded and may_be_at_work and may_linger and has_ended_well(request):
            self._forget(request)
            self._orders.append(Linger(pending.transfer_id, request.request_id))
            return True
        self._withdraw(request, why_it_ended(request))
        return False

    def take_orders(self) -> list[Claim | Load | Linger | Abort]:
        """Once vLLM has scheduled a step. A request that is loading may get its blocks reported later."""
        orders, arrivals, self._orders, self._arrivals = self._orders, self._arrivals, [], []
        if not self._engine.options.host_memory_bytes:
            return orders
        waiting = [each for each in arrivals if self.may_load(each) and each.status.name != _LOADING]
        pending = [self._pending[each.request_id] for each in waiting]
        tokens = {each.transfer_id: each.num_tokens for each in pending}
        return [
            attrs.evolve(each, early_tokens=tokens.get(each.transfer_id, 0))
            if isinstance(each, Claim)
            else each
            for each in orders
        ]

    def _priority(self, request: Any) -> int:
        return -request.priority if self._engine.has_priorities else 0  # In vLLM the lowest is first.

    def _is_whole_blocks(self, cached_tokens: int) -> bool:
        """vLLM copies a block that is cached in part, within this step."""
        return all(cached_tokens % each.block_size == 0 for each in self._engine.groups)

    def _withdraw(self, request: Any, why: str) -> None:
        """vLLM itself holds the blocks of a request that ends while loading, until the load is reported."""
        if (pending := self._forget(request)) is not None:
            self._orders.append(Abort(pending.transfer_id, why))

    def _forget(self, request: Any) -> _Pending | None:
        pending = self._pending.pop(request.request_id, None)
        if pending is not None and pending.claim is not None:
            self._claimed.discard(pending.claim.info)
        return pending

    def _claim(self, request: Any, num_tokens: int, kept_tokens: int, least_tokens: int) -> None:
        if num_tokens < 1 and not request.abort_immediately:
            return
        engine, pending = (
            self._engine,
            _Pending(name_transfer(request), num_tokens, kept_tokens, least_tokens),
        )
        mark = engine.fingerprint(request, num_tokens)
        try:
            source = HandOver.from_params(
                request.kv_transfer_params, engine.config, engine.options.trust_transfer_id
            )
        except ValueError as error:
            cure = "Pass on those of the other engine's response"
            log.warning(
                "pdfsm: %.200r has bad kv_transfer_params: %.300s. %s.", request.request_id, error, cure
            )
        else:
            info = source.source(call_and_place(request.request_id)[1], mark)
            if info is None or info in self._claimed:
                log.info("pdfsm: %.200r is computed here, as nothing is held for it", request.request_id)
                return
            self._claimed.add(info)
            # vLLM passes on a rejected request without its prompt, only to have it aborted.
            known = None if request.abort_immediately else mark
            pending.claim = Claim(
                pending.transfer_id, info, known, source.ticket.is_computed, self._priority(request)
            )
            self._arrivals.append(request)
            self._orders.append(pending.claim)
        self._pending[request.request_id] = pending
