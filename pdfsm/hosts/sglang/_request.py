"""What SGLang's sender and receiver objects share: one request of the endpoint, and its ending."""

from __future__ import annotations

import functools
import time
from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.utils import ABORT_REASON_DECODE, ABORT_REASON_REQUEST

from pdfsm import Bootstrapped, Event, Failed, FailureReason
from pdfsm.engine.handover import checked_room
from pdfsm.engine.identity import STALE
from pdfsm.engine.outcomes import CANCELLED, is_final, was_aborted_with
from pdfsm.hosts.sglang import _plugin
from pdfsm.hosts.sglang._manager import PdfsmManager
from pdfsm.hosts.status import StatusHandle

_REQUESTED = {FailureReason.ABORTED: ABORT_REASON_REQUEST, FailureReason.PEER_ABORTED: ABORT_REASON_DECODE}


class RequestHandle:
    """A mistake in one request fails that request, and never raises into the scheduler."""

    def __init__(self, mgr: PdfsmManager, bootstrap_room: int) -> None:
        self.kv_mgr, self.bootstrap_room = mgr, bootstrap_room
        self.conclude_state: int | None = None
        req = _plugin.building[-1]
        self._id, self._problem, self._is_bootstrapped = mgr.name_request(req.rid, bootstrap_room), "", False
        self._caches, self._is_registered = [0, 1] if mgr.layout.is_split else [0], False
        """Which of the manager's endpoints it uses, and whether those have been told of it."""
        self._statuses: dict[int, StatusHandle] = {}
        """For each of them, until its final event."""
        self._failure: Failed | None = None
        self._since_s: float | None = None
        """When its pages were ready, or allocated."""
        self._ended_s: float | None = None
        self._weight_updates = mgr.follow_weights()
        self._fingerprint, self.lora_id = mgr.prompts.fingerprint(req), req.lora_id
        self._name = req.rid
        self._top_logprobs: int | None = req.logprob.top_logprobs_num if req.return_logprob else None
        try:
            # SGLang's decode takes room 0 for a row that has not arrived.
            checked_room(bootstrap_room, least=1)
            mgr.live.add(self._id)
        except ValueError as error:
            self._conclude(str(error))

    @property
    def _endpoint(self) -> Any:
        return self.kv_mgr.endpoints[self._caches[-1]]

    def fail_from_thread(self, problem: str) -> None:
        self.kv_mgr.from_threads.append(functools.partial(self._stop, problem))

    def abort(self) -> None:
        self._stop(CANCELLED)

    def failed_by_requested_abort(self) -> bool:
        return self._problem in _REQUESTED.values()

    def failure_exception(self) -> None:
        """SGLang frees the pages next, also on a rank that has seen no failure."""
        problem = self._problem
        self.clear()
        raise KVTransferError(self.bootstrap_room, problem or "another rank failed it", not problem)

    def clear(self) -> None:
        raise NotImplementedError

    def _stop(self, problem: str) -> None:
        raise NotImplementedError

    def _start_over(self, event: Event) -> bool:
        return False

    def _succeed(self, event: Event) -> None:
        self._conclude(None)

    def _conclude(self, problem: str | None) -> None:
        if self.conclude_state is None:
            self.conclude_state = KVPoll.Success if problem is None else KVPoll.Failed
            self._problem, self._ended_s = problem or "", time.monotonic()

    def _register(self, place: object) -> None:
        self._is_registered = True
        try:
            for at in self._caches:
                self.kv_mgr.endpoints[at].register(self._id, place, fingerprint=self._fingerprint)
                self._statuses[at] = self.kv_mgr.handles[at].add(self._id, functools.partial(self._hear, at))
        except ValueError as error:
            self._refuse(str(error))

    def _check_weights(self) -> None:
        if self.kv_mgr.follow_weights() != self._weight_updates:
            raise ValueError(STALE)

    def _refuse(self, problem: str) -> None:
        """For causes that are the same on every rank, in place of `_register`."""
        self.kv_mgr.live.discard(self._id)
        self._conclude(problem)

    def _refresh(self) -> None:
        """A rank that is alone need not wait for the scheduler's next iteration."""
        for status in [*self._statuses.values()] if self.kv_mgr.group is None else ():
            status.poll()

    def _abort(self, problem: str) -> None:
        for at in self._statuses:
            self.kv_mgr.endpoints[at].abort(self._id, problem)

    def _hear(self, cache: int, event: Event) -> None:
        if not is_final(event):
            self._is_bootstrapped |= isinstance(event, Bootstrapped)
            return
        del self._statuses[cache]  # It refers back to this object, and SGLang freezes the cycle collector.
        self.kv_mgr.check_health(event)
        if isinstance(event, Failed) and self._failure is None:
            self._failure = event
            self._abort(event.detail)
        if not self._statuses:
            event, self._failure = self._failure or event, None
            self._end(event)

    def _end(self, event: Event) -> None:
        self.kv_mgr.live.discard(self._id)
        if self._start_over(event):
            return
        is_cancelled = was_aborted_with(event, CANCELLED)
        self.kv_mgr.count(self._endpoint, event, self._name, self._since_s, is_wanted=not is_cancelled)
        if not isinstance(event, Failed):
            self._succeed(event)
        elif is_cancelled:
            self._conclude(_REQUESTED[event.reason])
        else:
            may_be_its_adapter = self.lora_id and event.reason is FailureReason.REQUEST_MISMATCH
            hint = (
                " Or the other side is not SGLang: LoRA is unproven across engines."
                if may_be_its_adapter
                else ""
            )
            self._conclude(f"{event.reason.name}: {event.detail}{hint}")
