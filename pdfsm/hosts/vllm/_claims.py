"""In vLLM's scheduler: the requests whose KV comes from another engine."""

from __future__ import annotations

from typing import Any

import attrs

from pdfsm._events import BootstrapInfo
from pdfsm.hosts.vllm import _params
from pdfsm.hosts.vllm._engine import Engine, asks_for
from pdfsm.hosts.vllm._orders import Abort, Claim, Load
from pdfsm.hosts.vllm._params import Place
from pdfsm.hosts.vllm._versions import log


@attrs.define
class _Pending:
    transfer_id: str
    num_tokens: int
    least_tokens: int
    """Fewer are computed here."""
    info: BootstrapInfo | None = None
    """None if the parameters are unusable. The load then fails, like any other that nobody serves."""
    has_blocks: bool = False


class Claims:
    def __init__(self, engine: Engine) -> None:
        self.orders: list[Claim | Load | Abort] = []
        self._engine, self._pending = engine, dict[str, _Pending]()
        self._claimed: set[BootstrapInfo | None] = set()

    def add(self, request: Any) -> None:
        """Claims on arrival, so that the sender waits for as long as the request queues, and no longer."""
        engine, params = self._engine, request.kv_transfer_params
        if asks_for(request, "do_remote_prefill", engine.is_consumer, "kv_consumer"):
            # vLLM computes the last token in any case, to sample from it.
            least = 1 if engine.withheld_tokens else 2
            self._claim(request, request.num_prompt_tokens - engine.withheld_tokens, least)
        elif engine.options.bidirectional_kv_xfer and isinstance(params, dict):
            held = params.get("remote_num_tokens")
            if params.get("do_remote_decode") and isinstance(held, int) and held > 0:
                self._claim(request, held, max(1, engine.options.kv_recompute_threshold))
                is_same = params.get("remote_fingerprint") == engine.fingerprint(request, held).hex()
                if not is_same or held >= request.num_prompt_tokens - engine.withheld_tokens:
                    self.withdraw(request, "the next turn does not go on from these tokens")

    def may_load(self, request: Any) -> bool:
        """A request loads once. After a preemption or a failed load, vLLM computes it here."""
        pending = self._pending.get(request.request_id)
        return pending is not None and not pending.has_blocks

    def tokens_to_load(self, request: Any, cached_tokens: int) -> int:
        if not self.may_load(request):
            return 0
        pending = self._pending[request.request_id]
        missing = pending.num_tokens - cached_tokens
        return missing if missing >= pending.least_tokens else 0

    def load(self, request: Any, blocks: Any, tokens: int) -> None:
        if self.may_load(request):
            pending = self._pending[request.request_id]
            pending.has_blocks, total = True, pending.num_tokens
            tables = blocks.get_block_ids() if tokens else None
            priority = -request.priority if self._engine.has_priorities else 0  # In vLLM the lowest is first.
            self.orders.append(
                Load(pending.transfer_id, request.request_id, tables, total, total - tokens, priority)
            )

    def withdraw(self, request: Any, why: str = "the request ended on decode") -> None:
        """vLLM itself holds the blocks of a request that ends while loading, until the load is reported."""
        if (pending := self._pending.pop(request.request_id, None)) is not None:
            self._claimed.discard(pending.info)
            self.orders.append(Abort(pending.transfer_id, why))

    def _claim(self, request: Any, num_tokens: int, least_tokens: int) -> None:
        if num_tokens < 1 and not request.abort_immediately:
            return
        pending = _Pending(_params.name_transfer(request), num_tokens, least_tokens)
        mark = self._engine.fingerprint(request, num_tokens)
        try:
            pending.info, was_offered = self._source(request, mark)
        except ValueError as error:
            cure = "Pass on those of the other engine's response"
            log.warning(
                "pdfsm: %.200r has bad kv_transfer_params: %.300s. %s.", request.request_id, error, cure
            )
        else:
            if pending.info is None or pending.info in self._claimed:
                log.info("pdfsm: %.200r is computed here, as nothing is held for it", request.request_id)
                return
            self._claimed.add(pending.info)
            # vLLM passes on a rejected request without its prompt, only to have it aborted.
            known = None if request.abort_immediately else mark
            self.orders.append(Claim(pending.transfer_id, pending.info, known, was_offered))
        self._pending[request.request_id] = pending

    def _source(self, request: Any, fingerprint: bytes) -> tuple[BootstrapInfo | None, bool]:
        params, place = request.kv_transfer_params, Place.of(request.request_id)
        if params.get("transfer_id") is not None and params.get("do_remote_prefill"):
            if not self._engine.options.trust_transfer_id:
                raise ValueError(
                    "no prefill can sign a transfer_id. If the proxy sets it, set trust_transfer_id"
                )
            return _params.read_paired_source(params, place), False
        engine_id, info, ticket = _params.read_source(self._engine.secret, params)
        room = ticket.room(engine_id, place, fingerprint)
        return None if room is None else attrs.evolve(info, room=room), True
