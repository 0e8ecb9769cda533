"""What both halves of the connector know of their engine, and what they refuse at start-up."""

from __future__ import annotations

import re
from typing import Any

from pdfsm.engine.outcomes import CANCELLED
from pdfsm.engine.settings import layer_interval
from pdfsm.hosts.vllm import _versions
from pdfsm.hosts.vllm._identity import engine_core, follow_in_core
from pdfsm.hosts.vllm._prompts import Prompts
from pdfsm.hosts.vllm._settings import read_settings

REFUSAL = "pdfsm_refusal"
"""In the parameters of a request that the HTTP server has refused, and passes on only to have it aborted."""


class Engine:
    def __init__(self, vllm_config: Any, kv_cache_config: Any, in_scheduler: bool) -> None:
        transfer, parallel = vllm_config.kv_transfer_config, vllm_config.parallel_config
        self.vllm_config, self.id = vllm_config, str(transfer.engine_id)
        self.config, self.options = read_settings(
            transfer.kv_connector_extra_config,
            parallel.data_parallel_index,
            layer_interval=layer_interval(vllm_config.model_config.get_total_num_hidden_layers()),
        )
        self.groups = _versions.cache_groups(kv_cache_config)
        self.is_producer, self.is_consumer = transfer.is_kv_producer, transfer.is_kv_consumer
        self.sends = self.is_producer or self.options.bidirectional_kv_xfer
        self.receives = self.is_consumer or self.options.bidirectional_kv_xfer
        kinds = {group.kind for group in self.groups}
        has_state, self.has_window = bool(kinds & {"state", "ring"}), "window" in kinds
        self.withheld_tokens = max(int(has_state), _versions.tokens_that_drafts_rewrite(vllm_config))
        """At the prompt's end. Decode computes the last token to sample, and needs the state before it."""
        self.unkept_tokens = max(self.withheld_tokens, int(self.has_window))
        """Decode counts these as not loaded, or it would drop the start of the last one's window."""
        # A stage without state has the same blocks, and vLLM tells it too to zero them.
        self.zeroes_blocks = bool(kv_cache_config.needs_kv_cache_zeroing) or "state" in kinds
        self.loads_at_once = self.is_consumer and not self.zeroes_blocks
        """On a consumer, vLLM hands out no block that a queued pass may touch."""
        self.has_priorities = vllm_config.scheduler_config.policy == "priority"
        is_one_of_several = parallel.data_parallel_size > 1 or re.search(r"_dp\d+$", self.id)
        self.splits_calls = bool(is_one_of_several) and not parallel.data_parallel_external_lb
        """The requests of one HTTP call may go to different engines."""
        self.returns_experts = bool(vllm_config.aux_output_config.enabled)
        if self.returns_experts and self.receives and _versions.release() == (0, 32):
            raise ValueError("--enable-return-routed-experts on an engine that loads KV needs vLLM 0.33")
        if self.options.bidirectional_kv_xfer and has_state:
            raise ValueError("pdfsm cannot send recurrent state back to prefill: unset bidirectional_kv_xfer")
        if parallel.prefill_context_parallel_size > 1 and (
            self.receives or parallel.decode_context_parallel_size > 1
        ):
            raise ValueError("pdfsm serves prefill context parallelism only on a kv_producer without DCP")
        core = engine_core() if in_scheduler else None
        self.fingerprint = Prompts(core).fingerprint
        if core is not None and self.config.model_id is None:
            follow_in_core(core)


def has_ended_well(request: Any) -> bool:
    return str(request.get_finished_reason()) not in ("abort", "error")


def why_it_ended(request: Any) -> str:
    return str(request.kv_transfer_params.get(REFUSAL, CANCELLED)) if request.abort_immediately else CANCELLED


def asks_for(request: Any, flag: str, has_role: bool, role: str) -> bool:
    params = request.kv_transfer_params
    asks = isinstance(params, dict) and bool(params.get(flag))
    if asks and not has_role:
        _versions.log.warning("pdfsm: %.200r sets %s, which needs kv_role=%s", request.request_id, flag, role)
    return asks and has_role
