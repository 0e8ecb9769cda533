"""Prefill's side: sends each chunk's layers as they are computed, and then the first token.

When the scheduler plans a request's next step, it swaps the pages of the last one for equal pages of its
prefix cache, and reuses them at once. So a chunk that is not the last hands over only earlier chunks' pages.
The last one hands over all, and the scheduler hears of its result only when the transfer has ended.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from tokenspeed.runtime.pd.prefill_executor import DisaggPrefillExecutor
from tokenspeed_scheduler import PD, ForwardEvent

from pdfsm import LATER, Config, Event, Failed, FirstToken, ForwardStep, KVSender
from pdfsm.engine.handover import checked_room
from pdfsm.engine.hooks import wrap
from pdfsm.hosts.tokenspeed.plugin._arena import Blocks
from pdfsm.hosts.tokenspeed.plugin._settings import with_server
from pdfsm.hosts.tokenspeed.plugin._transfer import Request, Transfer


@attrs.define
class _Sending(Request):
    handed_over: Blocks = attrs.Factory(dict)
    result: Any = None
    """The last chunk's, which is kept from the scheduler."""


class Prefill(Transfer[KVSender, _Sending], DisaggPrefillExecutor):  # type: ignore[misc]
    """TokenSpeed tells its role by this base class. None of its methods runs."""

    _REQUEST = _Sending

    def __init__(self, options: Any, executor: Any, fields_by_step: Sequence[Sequence[str]]) -> None:
        super().__init__(options, executor, fields_by_step)
        self.causes: dict[str, str] = {}
        """Of the requests whose embeddings have just failed."""
        self._succeeded: list[Any] = []
        self._is_layerwise = options.disaggregation_layerwise_interval > 0
        if self._is_layerwise:
            executor.attn_backend.register_step_counter(self.endpoint.step_counter)
            if executor.draft_attn_backend is not None:
                executor.register_draft_final_step_counter(self.endpoint.step_counter)
        wrap(self._loop, "_commit_forward_results", self._commit)

    def prepare_prefill(self, op: Any) -> None:
        """On the forward thread, just before the pass."""
        if not self._is_layerwise or not op.num_extends():
            return
        starts, lengths, prompts = op.extend_prefix_lens, op.input_lengths, op.prefill_lengths
        with self._exclusively():
            with self._executor.device_module.stream(self._executor.execution_stream):
                step = self.endpoint.begin_forward(self._arena.steps)
            for row, request_id, request, blocks in self._rows(op):
                if starts[row] + lengths[row] >= prompts[row]:
                    self._send(request_id, request, blocks, prompts[row], step, last=True)
                elif settled := starts[row] - starts[row] % self._arena.page_tokens:
                    self._send(request_id, request, blocks, settled, step, last=False)

    def generate_events(self) -> list[Any]:
        due, self._succeeded = self._succeeded, []
        return due + super().generate_events()

    def abort(self, request_id: str, bootstrap_info: Any) -> None:
        """Fails the decode side of a request whose embeddings did not come."""
        detail = f"prefill got no embeddings: {self.causes.pop(request_id, 'no cause is known')}"
        # The client may use its id again before this has ended.
        name = f"{request_id:.900} (room {bootstrap_info.bootstrap_room})"
        with self._exclusively():
            self._requests.setdefault(name, _Sending(bootstrap_info))
            self._stop(name, detail)

    def execute(self, op: Any) -> None:
        """The scheduler plans this only after the transfer."""

    def record_cached_tokens(self, request_id: str, cached_tokens: int) -> None:
        """`_commit` reads it, with the token."""

    def record_bootstrap_logprob(self, request_id: str, logprob: float) -> None:
        """`_commit` reads it, with the token."""

    def _open(self, config: Config) -> KVSender:
        return KVSender(self._arena.cache, with_server(config, self.options, self.resources), self.group)

    def _enter(self, request_id: str, request: _Sending) -> None:
        room = checked_room(request.info.bootstrap_room)
        self.endpoint.register(request_id, room, fingerprint=request.fingerprint)

    def _in_flight(self) -> int:
        return super()._in_flight() + len(self._succeeded)

    def _commit(self, commit: Callable[..., list[Any]], op: Any, *args: Any) -> list[Any]:
        states = {each: self._state(each) for each in op.request_ids}
        events, kept = commit(op, *args), set[int]()
        results = {
            each.request_id: each
            for each in events
            if isinstance(each, ForwardEvent.ExtendResult) and each.tokens
        }
        with self._exclusively():
            for row, request_id, request, blocks in self._rows(op) if results else ():
                if (result := results.get(request_id)) is None:
                    continue
                if (state := self._state(request_id)) is None:  # The scheduler is about to free its pages.
                    self.endpoint.release(request_id, "prefill found NaN in its logits")
                    # TokenSpeed would leave its client waiting.
                    self._loop.output_processor.publish_finished_at_admission(request_id, states[request_id])
                    continue
                request.result, request.since_s = result, time.monotonic()
                kept.add(id(result))
                if request.is_stale:  # Without its token, it cannot succeed before the abort counts.
                    continue
                if not self._is_layerwise:
                    self._send(request_id, request, blocks, op.prefill_lengths[row], None, last=True)
                with self._failing_alone(request_id):
                    self.endpoint.set_first_token(request_id, _first_token(result, state))
        return [each for each in events if id(each) not in kept]

    def _send(
        self,
        request_id: str,
        request: _Sending,
        blocks: Blocks,
        stop: int,
        step: ForwardStep | None,
        *,
        last: bool,
    ) -> None:
        with self._failing_alone(request_id):
            if not all(
                np.array_equal(blocks[name][: len(row)], row) for name, row in request.handed_over.items()
            ):
                raise ValueError("the scheduler has moved pages that were being sent")
            if not last:
                request.handed_over = blocks = self._arena.history(blocks, stop)
            tables = self._arena.tables(blocks, stop)
            self.endpoint.send(
                request_id, tables, stop, last=last, first_token=LATER if last else None, ready=step
            )

    def _end(self, event: Event, request: _Sending) -> list[Any]:
        results = [] if request.result is None else [request.result]
        if isinstance(event, Failed):
            return [*results, self._fail(event)]
        # A round later, since the plan between the two puts the last chunk's pages into the prefix cache.
        self._succeeded.append(PD.SucceededEvent(event.request_id))
        return results


def _first_token(result: Any, state: Any) -> FirstToken:
    return FirstToken(
        result.tokens[0],
        logprob=next(iter(state.output_token_logprobs_val or ()), None),
        spec_candidates=result.spec_candidate_ids,
        cached_tokens=state.cached_tokens,
    )
