"""One request on one prefill rank."""

from __future__ import annotations

import collections
import time
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from sglang.srt.disaggregation.base.conn import BaseKVSender, KVPoll, KVTransferMetric
from sglang.srt.disaggregation.utils import ABORT_REASON_REQUEST
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel

from pdfsm import FirstToken, ForwardStep
from pdfsm.engine.outcomes import CANCELLED
from pdfsm.hosts.sglang._manager import PdfsmManager
from pdfsm.hosts.sglang._request import RequestHandle

_CANCELLED_STAGE = -1
"""In `stage_endings`, beside `KVPoll.Success` and `KVPoll.Failed`."""


@attrs.frozen
class _Chunk:
    start: int
    pages: Any
    """From page `start` on. They and `states` may be read once `copied` has fired."""
    num_tokens: int
    copied: Any
    ready: Any
    is_last: bool = False
    states: Sequence[Any] | None = None
    token: FirstToken | None = None


class PdfsmSender(RequestHandle, BaseKVSender):  # type: ignore[misc]
    """It reports no prefix, and so is given every page. Decode asks only for those that it lacks."""

    supports_host_tensor_indices = True
    """Or else SGLang would wait for the running pass, to read each chunk's page table."""
    may_be_sent_ahead = False
    _next_send_wait_event: Any = None
    _step: ForwardStep | None = None
    _is_cleared = False

    def __init__(
        self,
        mgr: PdfsmManager,
        bootstrap_addr: str,
        bootstrap_room: int,
        req_has_disagg_prefill_dp_rank: bool = False,
    ) -> None:
        super().__init__(mgr, bootstrap_room)
        self._pages, self._filled, self._row, self.num_tokens = np.empty(0, np.int64), 0, 0, 0
        self._chunks = collections.deque[_Chunk]()
        if not mgr.awaits_prefill:
            self._open_room()
        if self.conclude_state is None and mgr.config.dp_size > 1 and not req_has_disagg_prefill_dp_rank:
            self._announce_dp_rank()

    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        self._pages, self._filled, self._row = np.empty(num_kv_indices, np.int64), 0, aux_index or 0
        self.num_tokens = 0
        self._open_room()

    def mark_prefill_complete(self) -> None:
        self._open_room()

    def send_ahead(self, pages: Any, num_tokens: int, copied: Any, step: ForwardStep) -> None:
        """All of the prompt, as its last pass begins."""
        if self._step is not None:
            self._stop("SGLang has retracted it after its pages were sent")
        self._step = step
        self._queue(_Chunk(0, pages, num_tokens, copied, step))

    def send(
        self,
        kv_indices: Any,
        state_indices: Sequence[Any] | None = None,
        num_kv_tokens: int | None = None,
        indices_event: Any = None,
        send_aux: bool = True,
    ) -> None:
        manager, start, self._filled = self.kv_mgr, self._filled, self._filled + len(kv_indices)
        is_last, self._since_s = self._filled >= len(self._pages), time.monotonic()
        self.num_tokens += (
            len(kv_indices) * manager.layout.page_size if num_kv_tokens is None else num_kv_tokens
        )
        ready, self._next_send_wait_event = self._next_send_wait_event or indices_event, None
        if manager.layout.cache.device.type != "cuda":
            ready = None
        if self._step is not None:  # Its pages are known, and on their way.
            if not is_last:
                return
            if manager.layout.has_only_pages:
                kv_indices, indices_event, ready = (), None, self._step
        has_token = is_last and send_aux and manager.is_first_rank and manager.is_last_stage
        try:
            token = manager.aux.read(self._row, self._top_logprobs) if has_token else None
        except ValueError as error:
            self._stop(str(error))
            return
        self._queue(
            _Chunk(start, kv_indices, self.num_tokens, indices_event, ready, is_last, state_indices, token)
        )

    def hand_over(self) -> bool:
        """Sends the chunks whose tables have come from the GPU. Returns whether any are left."""
        while self._chunks and self.conclude_state is None:
            if (copied := self._chunks[0].copied) is not None and not copied.query():
                return True
            try:
                self._send(self._chunks.popleft())
            except ValueError as error:
                self._stop(str(error))
        self._chunks.clear()
        return False

    def fail(self, problem: str) -> None:
        self._stop(problem)

    def poll(self) -> int:
        self.hand_over()
        self._refresh()
        if self.conclude_state is not None:
            return self.conclude_state
        if not self._is_bootstrapped:
            return int(KVPoll.Bootstrapping)
        return int(KVPoll.Transferring if self._filled else KVPoll.WaitingForInput)

    def poll_pp_consensus(self) -> int:
        """Only the first stage is asked. The others may send before they have heard from decode."""
        return min(self.poll(), int(KVPoll.Failed if self._failed_stages() else KVPoll.Success))

    def poll_pp_release(self) -> int:
        """Every stage frees its pages on this answer."""
        state, endings = self.poll_pp_consensus(), self._stage_endings()
        return int(KVPoll.Transferring) if state == KVPoll.Success and None in endings else state

    def failed_by_requested_abort(self) -> bool:
        stages = self._failed_stages()
        return stages == {_CANCELLED_STAGE} if stages else super().failed_by_requested_abort()

    def get_transfer_metric(self) -> Any:
        story = self.kv_mgr.endpoint.story(self._id)
        return KVTransferMetric(
            transfer_latency_s=self._ended_s and self._since_s and self._ended_s - self._since_s,
            transfer_total_bytes=story and story.moved_bytes,
        )

    def clear(self) -> None:
        self._stop("SGLang freed its pages")
        if self.kv_mgr.stage_endings is not None and not self._is_cleared:
            self.kv_mgr.stage_endings.pop(self._id)
        self._is_cleared = True

    def _open_room(self) -> None:
        if not self._is_registered and self.conclude_state is None:
            self._register(self.bootstrap_room)

    def _stop(self, problem: str) -> None:
        """SGLang may free the pages next, without a poll. Decode hears of it only through the room."""
        self._open_room()
        if self._statuses and self.conclude_state is None:
            self.kv_mgr.endpoint.release(self._id, problem)
        self._conclude(ABORT_REASON_REQUEST if problem == CANCELLED else problem)

    def _conclude(self, problem: str | None) -> None:
        if self.conclude_state is None:
            super()._conclude(problem)
            if (endings := self.kv_mgr.stage_endings) is not None:
                is_cancelled = super().failed_by_requested_abort()
                endings[self._id] = _CANCELLED_STAGE if is_cancelled else self.conclude_state

    def _stage_endings(self) -> list[int | None]:
        endings = self.kv_mgr.stage_endings
        return [] if endings is None or self.kv_mgr.config.pp_rank else endings.collect(self._id)

    def _failed_stages(self) -> set[int | None]:
        return set(self._stage_endings()) - {None, KVPoll.Success}

    def _announce_dp_rank(self) -> None:
        config, room = self.kv_mgr.config, self.bootstrap_room
        is_asked = envs.SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK.get()
        if is_asked or get_parallel().load_balance_method != "follow_bootstrap_room":
            if self.kv_mgr.is_first_rank and not config.pp_rank and config.bootstrap:
                self.kv_mgr.directory.tell_dp_rank(config.bootstrap, room, self.fail_from_thread)
        elif room % config.dp_size != config.dp_rank:
            self._stop(
                f"it runs on DP rank {config.dp_rank}, and decode looks for room {room} on rank "
                f"{room % config.dp_size}. Set SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK=1 on both"
            )

    def _queue(self, chunk: _Chunk) -> None:
        self._chunks.append(chunk)
        if self.hand_over():
            self.kv_mgr.awaiting_pages[self] = None

    def _send(self, chunk: _Chunk) -> None:
        layout, stop = self.kv_mgr.layout, chunk.start + len(chunk.pages)
        self._check_weights()
        self._pages[chunk.start : stop] = np.asarray(chunk.pages)
        if chunk.is_last:
            tables = layout.whole(self._pages, chunk.states, chunk.num_tokens)[0]
        else:
            tables = layout.chunk(self._pages[:stop])
        self.kv_mgr.endpoint.send(
            self._id, tables, chunk.num_tokens, last=chunk.is_last, first_token=chunk.token, ready=chunk.ready
        )
