"""Decode's side: names the pages that the scheduler has allocated, and hands it the first token."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
from tokenspeed.runtime.pd.decode_executor import DisaggDecodeExecutor
from tokenspeed_scheduler import PD

from pdfsm import (
    BootstrapInfo,
    Config,
    Event,
    Failed,
    FailureReason,
    FirstToken,
    KVReceiver,
    RemotePrefillDone,
)
from pdfsm.engine.handover import PREEMPTED, checked_room, next_room
from pdfsm.engine.identity import STALE
from pdfsm.engine.outcomes import was_aborted_with
from pdfsm.hosts.tokenspeed.plugin._transfer import Request, Transfer


@attrs.define
class _Receiving(Request):
    room: int | None = None
    is_announced: bool = False
    pool_slot: int = 0
    prefix_tokens: int = 0
    receive: Callable[[], None] | None = None


class _Landed(NamedTuple):
    request: _Receiving
    token: FirstToken


class Decode(Transfer[KVReceiver, _Receiving], DisaggDecodeExecutor):  # type: ignore[misc]
    """TokenSpeed tells its role by this base class. None of its methods runs."""

    _REQUEST = _Receiving

    def __init__(self, options: Any, executor: Any, fields_by_step: Sequence[Sequence[str]]) -> None:
        super().__init__(options, executor, fields_by_step)
        self._landed: dict[str, _Landed] = {}
        self._vocab_size: int = executor.model_runner.model_config.vocab_size
        self._candidates: int = executor.runtime_states.future_input_map.shape[1]

    def execute(self, op: Any) -> None:
        """On the forward thread, once the pages have been zeroed."""
        prefixes, prompts, slots = op.extend_prefix_lens, op.prefill_lengths, op.request_pool_indices
        with self._exclusively():
            for row, request_id, request, blocks in self._rows(op):
                request.pool_slot, request.prefix_tokens = slots[row], prefixes[row]
                with self._failing_alone(request_id):
                    request.receive, request.since_s = (
                        functools.partial(
                            self.endpoint.receive,
                            request_id,
                            self._arena.tables(blocks, prompts[row], prefixes[row]),
                            prompts[row],
                            prefix_tokens=self._arena.prefixes(prefixes[row]),
                        ),
                        time.monotonic(),
                    )
                    request.receive()

    def generate_events(self) -> list[Any]:
        self._landed.clear()
        return super().generate_events()

    # Asked after each `RemotePrefillDoneEvent`.

    def pop_remote_cached_tokens(self, request_id: str) -> int:
        request, token = self._landed[request_id]
        return max(request.prefix_tokens, token.cached_tokens)

    def pop_remote_bootstrap_logprob(self, request_id: str) -> float | None:
        return self._landed[request_id].token.logprob

    def pop_remote_cache_slot(self, request_id: str) -> int:
        return self._landed[request_id].request.pool_slot

    def pop_remote_spec_candidate_ids(self, request_id: str) -> tuple[int, list[int]] | None:
        """They are only proposals, and TokenSpeed raises on those of a prefill that drafts another number."""
        request, token = self._landed[request_id]
        ids = list(token.spec_candidates)
        are_usable = len(ids) == self._candidates and ids[0] == token.id and max(ids) < self._vocab_size
        return (request.pool_slot, ids) if are_usable else None

    def _open(self, config: Config) -> KVReceiver:
        return KVReceiver(self._arena.cache, config, self.group)

    def _enter(self, request_id: str, request: _Receiving) -> None:
        info = request.info
        request.room = checked_room(info.bootstrap_room) if request.room is None else next_room(request.room)
        source = BootstrapInfo(info.bootstrap_host, info.bootstrap_port, request.room)
        self.endpoint.register(request_id, source, fingerprint=request.fingerprint)
        if request.receive is not None:
            request.receive()

    def _bootstrapped(self, request_id: str) -> list[Any]:
        request = self._requests[request_id]
        is_first, request.is_announced = not request.is_announced, True
        return super()._bootstrapped(request_id) if is_first else []

    def _review(self, event: Event, request: _Receiving) -> Event | None:
        request_id, state = event.request_id, self._state(event.request_id)
        if was_aborted_with(event, PREEMPTED) and state and not (state.to_abort or request.is_stale):
            self._try_to_enter(request_id, request)
            return None
        if not isinstance(event, RemotePrefillDone):
            return event
        if request.is_stale:  # It had ended before the abort.
            return Failed(request_id, FailureReason.MODEL_MISMATCH, STALE)
        if event.first_token is None or event.first_token.id >= self._vocab_size:
            detail = "prefill sent no first token of this model, and TokenSpeed's decode needs one"
            return Failed(request_id, FailureReason.REQUEST_MISMATCH, detail)
        return event

    def _end(self, event: Event, request: _Receiving) -> list[Any]:
        if isinstance(event, Failed):
            return [self._fail(event)]
        assert isinstance(event, RemotePrefillDone) and event.first_token is not None
        self._landed[event.request_id] = _Landed(request, event.first_token)
        return [PD.RemotePrefillDoneEvent(event.request_id, event.first_token.id)]
