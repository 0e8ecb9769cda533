"""vLLM's connector interface. vLLM makes one instance in its scheduler, and one in each worker."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import attrs
import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from pdfsm.engine.hooks import caller_with, wrap
from pdfsm.hosts.vllm import _versions
from pdfsm.hosts.vllm._admission import Admission
from pdfsm.hosts.vllm._claims import Claims
from pdfsm.hosts.vllm._engine import Engine
from pdfsm.hosts.vllm._layout import Blocks
from pdfsm.hosts.vllm._memory import cache_access
from pdfsm.hosts.vllm._offers import Answer, Offers
from pdfsm.hosts.vllm._orders import Orders
from pdfsm.hosts.vllm._prompt_outputs import PromptOutputs
from pdfsm.hosts.vllm._stats import PdfsmPromMetrics, PdfsmStats
from pdfsm.hosts.vllm._worker import Worker


@attrs.define
class _Step(KVConnectorMetadata):  # type: ignore[misc]
    orders: Orders


@attrs.define
class _Bootstrap(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    host: str
    port: int


@attrs.define
class _Settled(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """The sends that have a destination now, or have ended."""

    transfer_ids: set[str]

    def aggregate(self, other: _Settled) -> _Settled:
        return _Settled(self.transfer_ids | other.transfer_ids)


class PdfsmConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """`kv_connector_extra_config` holds fields of `pdfsm.Config`, and the options in `docs/vllm.md`."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._engine = engine = Engine(vllm_config, kv_cache_config, role.name == "SCHEDULER")
        may_sleep = vllm_config.model_config.enable_sleep_mode and role.name == "WORKER"
        if may_sleep and not _versions.tells_of_sleep(KVConnectorBase_V1):
            self._follow_sleep(caller_with("model_runner", "wake_up"))
        if vllm_config.speculative_config and not _versions.holds_blocks_for_drafts(KVConnectorBase_V1):
            engine.loads_at_once = False
        scheduler = caller_with("update_from_output")
        self._outputs = outputs = PromptOutputs(engine, scheduler)
        self._admission = Admission(engine, kv_cache_config.num_blocks)
        self._offers = Offers(engine, scheduler, outputs, self._admission)
        self._claims = Claims(engine, outputs)
        self._without_blocks = set[str]()
        self._worker: Worker | None = None
        self._step = 0

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return cache_access(kv_transfer_config)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> PdfsmStats:
        return PdfsmStats(data=data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> PdfsmPromMetrics:
        return PdfsmPromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # In the scheduler.

    def set_xfer_handshake_metadata(self, metadata: dict[Any, Any]) -> None:
        if not self._engine.sends:
            return
        first = next(iter(metadata.values()))
        if not isinstance(first, _Bootstrap):
            raise ValueError("in a MultiConnector, list PdfsmConnector before any other with a handshake")
        self._offers.address = first.host, first.port

    set_xfer_handshake_metadata_pp_aware = set_xfer_handshake_metadata

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._admission.cache_manager = kv_cache_manager
        if self._engine.has_window and self._engine.sends:
            wrap(kv_cache_manager, "remove_skipped_blocks", _keeping_the_last_window)

    def on_new_request(self, request: Any) -> None:
        self._without_blocks.add(request.request_id)
        self._claims.add(request)
        self._offers.add(request)

    def may_load_async(self, request: Any) -> bool:
        return self._claims.may_load(request)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(group.index for group in self._engine.groups)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        if self._offers.must_wait(request):
            return None, False
        self._offers.note_cached(request, num_computed_tokens)
        tokens = self._claims.tokens_to_load(request, num_computed_tokens)
        if not tokens and self._outputs.must_wait(request):
            return None, False
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._without_blocks.discard(request.request_id)
        self._offers.note_blocks(request)
        self._claims.load(request, blocks, num_external_tokens)

    def update_connector_output(self, connector_output: Any) -> None:
        self._outputs.give_back(connector_output.failed_recving)
        if (settled := connector_output.kv_connector_worker_meta) is not None:
            self._admission.forget(settled.transfer_ids)

    def request_finished(self, request: Any, block_ids: list[int]) -> Answer:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(self, request: Any, block_ids: Blocks) -> Answer:
        self._without_blocks.discard(request.request_id)
        self._outputs.forget(request)
        is_held, params = self._offers.finish(request, block_ids)
        return self._claims.finish(request, may_linger=not is_held) or is_held, params

    def build_connector_meta(self, scheduler_output: Any) -> _Step:
        offers, claims, scheduled = self._offers, self._claims, scheduler_output.num_scheduled_tokens
        self._step += 1
        self._outputs.give_back()
        offers.schedule(self._step, scheduled, lambda each: self._kv_cache_manager.get_block_ids(each))
        is_starved = bool(self._without_blocks) and not scheduled and not offers.is_paused
        about = self._step, bool(scheduled), offers.longest_lease_s(is_starved), is_starved
        orders = Orders(offers.orders, claims.take_orders(), *about)
        offers.orders = []
        return _Step(orders)

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.shutdown()
        self._worker = Worker(self._engine, kv_caches, self._kv_cache_config.num_blocks)

    def unregister_kv_caches(self) -> None:
        if self._worker is not None:
            self._worker.stop()

    def restore_kv_caches(self) -> None:
        if self._worker is not None:
            self._worker.start()

    def _follow_sleep(self, worker: Any) -> None:
        """Does what later releases do. Peers and cards would keep the memory that the cache had before."""

        def sleep(method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            self.unregister_kv_caches()
            method(*args, **kwargs)

        def discard(method: Callable[..., None], tags: tuple[str, ...]) -> None:
            if "kv_cache" in tags:
                self.unregister_kv_caches()
            method(tags)

        def wake_up(method: Callable[..., None], tags: list[str] | None = None) -> None:
            method(tags)
            if tags is None or "kv_cache" in tags:
                self.restore_kv_caches()

        for around in sleep, discard, wake_up:
            wrap(worker, around.__name__, around)

    def get_handshake_metadata(self) -> _Bootstrap | None:
        return (
            None
            if self._worker is None or self._worker.address is None
            else _Bootstrap(*self._worker.address)
        )

    @property
    def supports_transfer_polling(self) -> bool:
        """Between steps, ranks would poll unequally often."""
        return bool(self._vllm_config.parallel_config.tensor_parallel_size == 1)

    def bind_connector_metadata(self, connector_metadata: _Step) -> None:
        """Transfers start before the step's forward pass, and run beside it."""
        super().bind_connector_metadata(connector_metadata)
        assert self._worker is not None
        self._worker.obey(connector_metadata.orders)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """They have started."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all of it has arrived."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        # With micro-batches, a layer is reported when only some of its tokens are computed.
        if self._worker and self._worker.sending and not self._vllm_config.parallel_config.use_ubatching:
            self._worker.sending.note_layer(layer_name)

    def wait_for_save(self) -> None:
        """It waits for nothing: vLLM holds the blocks until their send is reported."""
        if self._worker and self._worker.sending:
            self._worker.sending.end_forward()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        assert self._worker is not None
        sent, loads = self._worker.poll()
        failed = {request_id for request_id, has_failed in loads.items() if has_failed}
        return KVConnectorTransferResults(
            finished_sending=sent, finished_recving=set(loads), failed_recving=failed
        )

    def build_connector_worker_meta(self) -> _Settled | None:
        settled = self._worker and self._worker.take_settled()
        return _Settled(settled) if settled else None

    def get_kv_connector_stats(self) -> PdfsmStats | None:
        figures = None if self._worker is None else self._worker.take_figures()
        return PdfsmStats(data=figures) if figures else None

    def shutdown(self) -> None:
        if self._worker is not None:
            self._worker.close()


def _keeping_the_last_window(
    remove: Callable[..., None], request_id: str, processed_computed_tokens: int, *args: Any, **kwargs: Any
) -> None:
    """As a request ends, vLLM would keep only the window of the token after its last."""
    remove(request_id, max(0, processed_computed_tokens - 1), *args, **kwargs)


# MultiConnector finds the class of a child's stats by its name alone.
with contextlib.suppress(ValueError):
    KVConnectorFactory.register_connector(PdfsmConnector.__name__, __name__, PdfsmConnector.__name__)
