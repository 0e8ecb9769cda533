"""Follows prefill's forward passes, so that a prompt's last chunk leaves layer by layer."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec, get_parallel

from pdfsm.engine.passes import ForwardPass, is_worth_hiding

_log = logging.getLogger("sglang.pdfsm")
_NAP_S = 0.0001
_DISORDER = "the model has come back to an earlier layer"


class Passes:
    """SGLang itself hands a chunk over only after its pass, or with the next pass if more follow."""

    def __init__(self, scheduler: Any, manager: Any) -> None:
        self._scheduler, self._manager = scheduler, manager
        self._has_seen_order = self._has_seen_disorder = False
        """A model may loop over its layers. So single layers leave only after a pass in which none did."""
        self._layer: int | None = None
        """The one that the running pass has reached."""
        self._senders: list[Any] = []
        self._pass: ForwardPass | None = None
        self._stream: Any = None
        self._backend: Any = None
        manager.hook(scheduler, "process_batch_result", self._process_result)
        if obstacle := _obstacle(scheduler, manager):
            _log.info("pdfsm sends each chunk after its forward pass, because of %s", obstacle)
            return
        manager.hook(scheduler.model_worker, "forward_batch_generation", self._forward)
        if scheduler.tree_cache.supports_prefix_sharing():
            scheduler.disagg_prefill_deferred_frees = {}
            manager.hook(scheduler, "checkpoint_disagg_prefill", self._checkpoint)

    def _forward(self, forward: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self._has_seen_disorder or batch is None or not batch.forward_mode.is_extend():
            return forward(batch, *args, **kwargs)
        if (backend := self._scheduler.tp_worker.model_runner.attn_backend) is not self._backend:
            self._backend = backend
            self._manager.hook(backend, "forward", self._attend)
        self._layer, self._stream = -1, self._current_stream()
        self._senders = self._send_ahead(batch)
        try:
            result = forward(batch, *args, **kwargs)
            if self._pass is not None:
                self._pass.end()  # A whole graph, and a draft, report no layers.
            self._has_seen_order |= self._layer >= 0
        finally:
            self._layer, self._senders, self._pass = None, [], None
        self._manager.hand_over()
        return result

    def _send_ahead(self, batch: Any) -> list[Any]:
        """Every rank marks the same requests, since that decides when their pages are freed."""
        scheduler, layout = self._scheduler, self._manager.layout
        reqs = [
            req
            for req in batch.reqs
            if hasattr(req.disagg_kv_sender, "send_ahead")
            and not req.pending_bootstrap
            and req is not batch.chunked_req
            and req.extend_end >= len(req.origin_input_ids)
        ]
        if not reqs or not layout.has_chunks or batch.hicache_consumer_index >= 0:
            return []
        for req in reqs:
            req.disagg_kv_sender.may_be_sent_ahead = True
        sender = self._manager.endpoint
        num_tokens = sum([len(req.origin_input_ids) - req.disagg_kv_sender.num_tokens for req in reqs])
        if self._stream and not is_worth_hiding(sender, num_tokens):
            return []
        rows, size = scheduler.req_to_token_pool.req_to_token, layout.page_size
        tables = [rows[req.kv.req_pool_idx, : len(req.origin_input_ids) : size] for req in reqs]
        rows = scheduler.token_to_kv_pool_allocator.translate_kv_indices_for_transfer(torch.cat(tables))
        pages = (rows // size).to("cpu", non_blocking=True)
        copied = self._stream and self._stream.record_event()
        self._pass = ForwardPass(sender, layout.num_layers, num_tokens)
        for req, own in zip(reqs, pages.split([len(each) for each in tables]), strict=True):
            req.disagg_kv_sender.send_ahead(own, len(req.origin_input_ids), copied, self._pass.step)
        return [req.disagg_kv_sender for req in reqs]

    def _attend(self, attend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A layer counts as computed once the next begins, since some store their KV around this call."""
        if self._layer is not None and not self._has_seen_disorder:
            layer = (kwargs["layer"] if "layer" in kwargs else args[3]).layer_id
            if layer < self._layer:
                self._has_seen_disorder = True
                _log.warning("pdfsm sends each chunk after its forward pass, as %s", _DISORDER)
                for sender in self._senders if self._has_seen_order else ():
                    sender.fail(_DISORDER)
            elif self._pass and self._has_seen_order and self._current_stream() == self._stream:
                self._pass.reach(layer)
            self._layer = layer
            self._manager.hand_over()
        return attend(*args, **kwargs)

    def _checkpoint(self, checkpoint: Callable[[Any], None], req: Any) -> None:
        """The prefix cache frees pages that it has already. SGLang can put that off until the send ends."""
        scheduler = self._scheduler
        if not getattr(req.disagg_kv_sender, "may_be_sent_ahead", False):
            checkpoint(req)
            return
        frees: list[Any] = []
        with scheduler.tree_cache.defer_device_frees(frees):
            checkpoint(req)
        if frees:
            scheduler.disagg_prefill_deferred_frees.setdefault(req, []).extend(frees)

    def _process_result(self, process: Callable[..., Any], batch: Any, result: Any) -> Any:
        """SGLang is about to sleep through a pass, during which page tables may arrive from the GPU."""
        done = getattr(result, "copy_done", None)
        while self._manager.hand_over() and done is not None and not done.query():
            time.sleep(_NAP_S)
        return process(batch, result)

    def _current_stream(self) -> Any:
        device = self._manager.layout.cache.device
        return torch.cuda.current_stream(device) if device.type == "cuda" else None


def _obstacle(scheduler: Any, manager: Any) -> str | None:
    cache = scheduler.tree_cache
    obstacles = {
        "pipeline stages": get_parallel().pp_size > 1,
        "context parallelism": get_parallel().attn_cp_size > 1 or get_parallel().attn_dcp_size > 1,
        "the prefill_complete policy": manager.awaits_prefill,
        "scales or state that may be written after their layer": not manager.layout.is_plain,
        "two-batch overlap": get_exec().overlap.enable_two_batch_overlap,
        "a model that does not generate token by token": scheduler.dllm_config or not scheduler.is_generation,
        "unified memory": scheduler.enable_unified_memory,
        f"the {type(cache).__name__}, which may free pages in transfer": (
            cache.supports_prefix_sharing() and not hasattr(cache, "defer_device_frees")
        ),
    }
    return next((name for name, applies in obstacles.items() if applies), None)
