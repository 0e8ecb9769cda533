"""One request on one decode rank."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import attrs
from sglang.srt.disaggregation.base.conn import BaseKVReceiver, KVPoll, KVTransferDestination
from sglang.srt.disaggregation.utils import ABORT_REASON_REQUEST, pre_alloc_fill_len
from sglang.srt.runtime_context import get_schedule

from pdfsm import BootstrapInfo, Event, FirstToken, RemotePrefillDone
from pdfsm.engine.bootstrap import PrefillInfo
from pdfsm.engine.handover import PREEMPTED, next_room
from pdfsm.engine.outcomes import ABSENT_AFTER_S, CANCELLED, GONE, was_aborted_with
from pdfsm.hosts.sglang import _plugin
from pdfsm.hosts.sglang._directory import parse_address
from pdfsm.hosts.sglang._manager import PdfsmManager
from pdfsm.hosts.sglang._request import RequestHandle
from pdfsm.hosts.sglang._rooms import computed_ticket

_WAIT_S = 0.01


class PdfsmReceiver(RequestHandle, BaseKVReceiver):  # type: ignore[misc]
    """SGLang frees the pages when a poll says Failed, so only the final event makes it say so."""

    require_staging = False

    def __init__(self, mgr: PdfsmManager, bootstrap_addr: str, bootstrap_room: int) -> None:
        self.bootstrap_addr = bootstrap_addr
        super().__init__(mgr, bootstrap_room)
        self.route: PrefillInfo | None = None
        self._row: int | None = None
        self._info: BootstrapInfo | None = None
        self._destination: tuple[dict[str, Any], dict[str, int], int, int] | None = None
        self._absent_at_s: float | None = None
        """When to ask whether a prefill that has answered already still knows the room."""
        self._req, self._is_stopped = _plugin.building[-1], False

    @property
    def supports_host_destination(self) -> bool:
        return self.kv_mgr.supports_host_destination

    def is_abort_release_safe(self) -> bool:
        return self.conclude_state is not None

    def init(self, prefill_dp_rank: int | None) -> None:
        if self._info is not None or self.conclude_state is not None:
            return
        self.route = self.kv_mgr.prefill_info_table.get(self.bootstrap_addr)
        try:
            self._info = BootstrapInfo(*parse_address(self.bootstrap_addr), self._room(), prefill_dp_rank)
        except ValueError as error:
            self._refuse(str(error))
            return
        if not self.supports_host_destination:  # Otherwise it does not know its endpoint yet.
            self._claim()
        if self.route is not None and (problem := self.route.problem or self._lack_of(self.route.engine)):
            self._stop(problem)

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int | None = None,
        state_indices: Sequence[Any] | None = None,
        decode_prefix_len: int | None = None,
        destination: object = None,
    ) -> None:
        layout, self._row, self._since_s = self.kv_mgr.layout, aux_index or 0, time.monotonic()
        if self._info is not None and not self._is_registered:
            self._caches = [int(destination == KVTransferDestination.HOST)]
            self._claim()
        prefix_pages, rest = divmod(decode_prefix_len or 0, layout.page_size)
        try:
            if rest:
                raise ValueError(f"its cached prefix of {decode_prefix_len} tokens ends inside a page")
            if self.conclude_state is None:
                num_tokens, priority = pre_alloc_fill_len(self._req), _priority(self._req)
                tables, prefixes = layout.whole(kv_indices, state_indices, num_tokens, prefix_pages)
                self._destination = tables, prefixes, num_tokens, priority
                self._receive()
        except ValueError as error:
            self._stop(str(error))

    def poll(self) -> int:
        """It asks for the pages at once, so that they are named in the same round trip as the room."""
        self._refresh()
        if self._absent_at_s is not None and self._absent_at_s < time.monotonic():
            self._absent_at_s = time.monotonic() + ABSENT_AFTER_S / 4
            if self._endpoint.is_sender_absent(self._id):
                self._endpoint.abort(self._id, GONE)
        if self.conclude_state is not None:
            return self.conclude_state
        if self._row is not None:
            return int(KVPoll.Transferring)
        is_waiting = self._info is not None and not self._is_stopped
        if is_waiting and self.kv_mgr.awaits_prefill:
            is_waiting = self._is_bootstrapped and not self._endpoint.is_sender_absent(self._id)
        return int(KVPoll.WaitingForInput if is_waiting else KVPoll.Bootstrapping)

    def abort(self) -> None:
        address, problem = self.kv_mgr.directory.last_error
        is_unreached = self._info is None and address == self.bootstrap_addr
        self._stop(problem if is_unreached and address not in self.kv_mgr.prefill_info_table else CANCELLED)

    def clear(self) -> None:
        """If SGLang gives up first, all ranks wait here until no write can reach the pages."""
        self._stop("SGLang freed its pages")
        while self.conclude_state is None:
            self._endpoint.wait(_WAIT_S)
            self.kv_mgr.poll()

    def _stop(self, problem: str) -> None:
        """It registers first, since another rank may have, and since prefill should hear of it."""
        self.init(None)
        if is_unplaced := not self._is_registered and self.conclude_state is None:
            self._claim()
        if self._statuses and not self._is_stopped:
            self._is_stopped = True
            self._abort(problem)
        if is_unplaced:  # It has no pages, and the other ranks register only once this one says Failed.
            self._conclude(ABORT_REASON_REQUEST if problem == CANCELLED else problem)

    def _claim(self) -> None:
        self._weight_updates = self.kv_mgr.follow_weights()
        self._register(self._info)

    def _receive(self) -> None:
        if self._destination is None:
            return
        (tables, prefixes, num_tokens, priority), share_of = self._destination, self.kv_mgr.layout.share_of
        for at in self._caches:
            self.kv_mgr.endpoints[at].receive(
                self._id,
                share_of(at, tables),
                num_tokens,
                prefix_tokens=share_of(at, prefixes),
                priority=priority,
            )

    def _room(self) -> int:
        if (computed := computed_ticket(self._req)) is None:
            return self.bootstrap_room
        ticket, place = computed
        if (room := ticket.room(place, self._fingerprint)) is None:
            raise ValueError(
                "prefill holds nothing for this prompt or sample, and SGLang cannot compute it here. "
                "Send one prompt with n=1, or give each of prefill's DP engines a URL of its own"
            )
        self._absent_at_s = time.monotonic() + ABSENT_AFTER_S
        return room

    def _lack_of(self, engine: str) -> str:
        """What this request needs of a prefill besides KV and a token, which only SGLang's sends."""
        needs = {
            "the hidden states that speculative decoding starts from": self.kv_mgr.speculates,
            "a sampling mask": self._req.return_sampling_mask,
            "a retracted request a second time": bool(self._req.output_ids),
        }
        lacking = next((name for name, is_needed in needs.items() if is_needed), None)
        if lacking is None or engine == _plugin.ENGINE:
            return ""
        return f"a prefill on {engine} cannot send {lacking}. Do without, or prefill on SGLang"

    def _start_over(self, event: Event) -> bool:
        """A prefill that sends layer by layer loses what it has sent if it is preempted."""
        if self._is_stopped or self._info is None or not was_aborted_with(event, PREEMPTED):
            return False
        self._info = attrs.evolve(self._info, room=next_room(self._info.room))
        self.kv_mgr.live.add(self._id)
        self._claim()
        self._receive()
        return True

    def _succeed(self, event: Event) -> None:
        assert isinstance(event, RemotePrefillDone) and self._row is not None
        try:
            self._check_weights()
            _check_may_end(self._req, event.first_token)
            self.kv_mgr.aux.write(self._row, event.first_token, self.bootstrap_room, self._top_logprobs)
            self._conclude(None)
        except ValueError as error:
            self._conclude(str(error))

    def _conclude(self, problem: str | None) -> None:
        super()._conclude(problem)
        if problem is not None and not self.failed_by_requested_abort():
            # Prefill may have restarted in another shape.
            self.kv_mgr.prefill_info_table.pop(self.bootstrap_addr, None)


def _check_may_end(req: Any, token: FirstToken | None) -> None:
    sampling = req.sampling_params
    if token is None or not sampling.min_new_tokens or sampling.ignore_eos or req.output_ids:
        return
    if token.id in {*(sampling.stop_token_ids or ()), *(req.eos_token_ids or ())}:
        raise ValueError("prefill ended the answer before min_tokens, which vllm-router hides from it")


def _priority(req: Any) -> int:
    options = get_schedule()
    if req.priority is None or not options.enable_priority_scheduling:
        return 0
    return int(-req.priority if options.schedule_low_priority_values_first else req.priority)
