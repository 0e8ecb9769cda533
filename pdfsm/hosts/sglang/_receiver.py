"""One request on one decode rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVReceiver, KVPoll
from sglang.srt.runtime_context import get_schedule

from pdfsm._events import BootstrapInfo, Event, RemotePrefillDone
from pdfsm.hosts.sglang import _plugin
from pdfsm.hosts.sglang._directory import PrefillInfo, parse_address
from pdfsm.hosts.sglang._manager import PdfsmManager
from pdfsm.hosts.sglang._request import CANCELLED, RequestHandle

_WAIT_S = 0.01


class PdfsmReceiver(RequestHandle, BaseKVReceiver):  # type: ignore[misc]
    """SGLang frees the pages when a poll says Failed, so only the final event makes it say so."""

    require_staging = False

    def __init__(self, mgr: PdfsmManager, bootstrap_addr: str, bootstrap_room: int) -> None:
        self.bootstrap_addr = bootstrap_addr
        super().__init__(mgr, bootstrap_room)
        self.route: PrefillInfo | None = None
        self._row: int | None = None
        self._is_stopped, self._priority = False, _priority(_plugin.building[-1])

    def init(self, prefill_dp_rank: int | None) -> None:
        if self._status is not None or self.conclude_state is not None:
            return
        self.route = self.kv_mgr.prefill_info_table.get(self.bootstrap_addr)
        try:
            info = BootstrapInfo(*parse_address(self.bootstrap_addr), self.bootstrap_room, prefill_dp_rank)
        except ValueError as error:
            self._refuse(str(error))
            return
        self._register(info)
        if self.route is not None and self.route.problem:
            self._stop(self.route.problem)

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int | None = None,
        state_indices: Sequence[Any] | None = None,
        decode_prefix_len: int | None = None,
        destination: object = None,
    ) -> None:
        layout, self._row = self.kv_mgr.layout, aux_index or 0
        prefix_pages, rest = divmod(decode_prefix_len or 0, layout.page_size)
        try:
            if rest:
                raise ValueError(f"its cached prefix of {decode_prefix_len} tokens ends inside a page")
            if self._status is not None:
                tables, prefixes = layout.whole(kv_indices, state_indices, prefix_pages)
                num_tokens = (prefix_pages + len(kv_indices)) * layout.page_size
                self.kv_mgr.endpoint.receive(
                    self._id, tables, num_tokens, prefix_tokens=prefixes, priority=self._priority
                )
        except ValueError as error:
            self._stop(str(error))

    def poll(self) -> int:
        """It asks for the pages at once, so that they are named in the same round trip as the room."""
        self._refresh()
        if self.conclude_state is not None:
            return self.conclude_state
        if self._row is not None:
            return int(KVPoll.Transferring)
        is_waiting = self._status is not None and not self._is_stopped
        return int(KVPoll.WaitingForInput if is_waiting else KVPoll.Bootstrapping)

    def abort(self) -> None:
        address, problem = self.kv_mgr.directory.last_error
        is_unreached = self._status is None and address == self.bootstrap_addr
        self._stop(problem if is_unreached and address not in self.kv_mgr.prefill_info_table else CANCELLED)

    def clear(self) -> None:
        """If SGLang gives up first, all ranks wait here until no write can reach the pages."""
        self._stop("SGLang freed its pages")
        while self.conclude_state is None:
            self.kv_mgr.endpoint.wait(_WAIT_S)
            self.kv_mgr.poll()

    def _stop(self, problem: str) -> None:
        """It registers first, since another rank may have, and since prefill should hear of it."""
        self.init(None)
        if self._status is not None and not self._is_stopped:
            self._is_stopped = True
            self.kv_mgr.endpoint.abort(self._id, problem)

    def _succeed(self, event: Event) -> None:
        assert isinstance(event, RemotePrefillDone) and self._row is not None
        try:
            self._check_weights()
            self.kv_mgr.aux.write(self._row, event.first_token)
            self._conclude(None)
        except ValueError as error:
            self._conclude(str(error))

    def _conclude(self, problem: str | None) -> None:
        super()._conclude(problem)
        if problem is not None and not self.failed_by_requested_abort():
            # Prefill may have restarted in another shape.
            self.kv_mgr.prefill_info_table.pop(self.bootstrap_addr, None)


def _priority(req: Any) -> int:
    options = get_schedule()
    if req.priority is None or not options.enable_priority_scheduling:
        return 0
    return int(-req.priority if options.schedule_low_priority_values_first else req.priority)
