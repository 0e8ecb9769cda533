"""One request on one prefill rank."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import BaseKVSender, KVPoll, KVTransferMetric
from sglang.srt.disaggregation.utils import ABORT_REASON_REQUEST
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel

from pdfsm.engine.outcomes import CANCELLED
from pdfsm.hosts.sglang._manager import PdfsmManager
from pdfsm.hosts.sglang._request import RequestHandle

_CANCELLED_STAGE = -1
"""In `stage_endings`, beside `KVPoll.Success` and `KVPoll.Failed`."""


class PdfsmSender(RequestHandle, BaseKVSender):  # type: ignore[misc]
    """It reports no prefix, and so is given every page. Decode asks only for those that it lacks."""

    _next_send_wait_event: Any = None
    _is_cleared = False

    def __init__(
        self,
        mgr: PdfsmManager,
        bootstrap_addr: str,
        bootstrap_room: int,
        req_has_disagg_prefill_dp_rank: bool = False,
    ) -> None:
        super().__init__(mgr, bootstrap_room)
        self._pages, self._filled, self._row, self._num_tokens = np.empty(0, np.int64), 0, 0, 0
        if self.conclude_state is None:
            self._register(bootstrap_room)
        if self.conclude_state is None and mgr.config.dp_size > 1 and not req_has_disagg_prefill_dp_rank:
            self._announce_dp_rank()

    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        self._pages, self._filled, self._row = np.empty(num_kv_indices, np.int64), 0, aux_index or 0
        self._num_tokens = 0

    def send(
        self, kv_indices: Any, state_indices: Sequence[Any] | None = None, num_kv_tokens: int | None = None
    ) -> None:
        if self.conclude_state is not None:
            return
        manager, start, self._filled = self.kv_mgr, self._filled, self._filled + len(kv_indices)
        is_last, self._since_s = self._filled >= len(self._pages), time.monotonic()
        self._num_tokens += (
            len(kv_indices) * manager.layout.page_size if num_kv_tokens is None else num_kv_tokens
        )
        try:
            self._check_weights()
            self._pages[start : self._filled] = kv_indices
            pages, layout = self._pages[: self._filled], manager.layout
            tables = (
                layout.whole(pages, state_indices, self._num_tokens)[0] if is_last else layout.chunk(pages)
            )
            has_token = is_last and manager.is_first_rank and manager.is_last_stage
            token = manager.aux.read(self._row, self._top_logprobs) if has_token else None
            with self._after_the_forward_pass():
                manager.endpoint.send(self._id, tables, self._num_tokens, last=is_last, first_token=token)
        except ValueError as error:
            self._stop(str(error))

    def poll(self) -> int:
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

    def _stop(self, problem: str) -> None:
        """SGLang may free the pages next, without a poll."""
        if self._status is not None and self.conclude_state is None:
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

    def _after_the_forward_pass(self) -> contextlib.AbstractContextManager[Any]:
        """pdfsm reads the pages after all that is queued on the current stream."""
        event, self._next_send_wait_event = self._next_send_wait_event, None
        device = self.kv_mgr.layout.cache.device
        if event is None or device.type != "cuda":
            return contextlib.nullcontext()
        stream = _waiting_stream(device)
        stream.wait_event(event)
        return torch.cuda.stream(stream)


@functools.cache
def _waiting_stream(device: torch.device) -> torch.cuda.Stream:
    """It does the waiting, so that the scheduler's own stream does not."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
