"""Prefill's later ranks of attention context parallelism. Each gathers all KV, so the first sends it."""

from __future__ import annotations

from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVManager, BaseKVSender, KVPoll, KVTransferMetric
from sglang.srt.disaggregation.common.conn import KVTransferError


class PdfsmManager(BaseKVManager):  # type: ignore[misc]
    deferred_bootstrap, is_dummy_cp_rank = None, True

    def __init__(self, args: Any, *_: Any) -> None:
        self.kv_args = args

    def register_to_bootstrap(self) -> None:
        """No decode talks to this rank."""


class PdfsmSender(BaseKVSender):  # type: ignore[misc]
    """SGLang acts on the least state of all ranks. This one has the greatest, so the first rank decides."""

    def __init__(self, mgr: PdfsmManager, bootstrap_addr: str, bootstrap_room: int, **_: Any) -> None:
        self.kv_mgr, self.bootstrap_room = mgr, bootstrap_room

    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        pass

    def send(self, *_: Any, **__: Any) -> None:
        pass

    def poll(self) -> int:
        return int(KVPoll.Success)

    poll_pp_consensus = poll_pp_release = poll

    def get_transfer_metric(self) -> Any:
        return KVTransferMetric()

    def failure_exception(self) -> None:
        raise KVTransferError(self.bootstrap_room, "another rank failed it", True)
