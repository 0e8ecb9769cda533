"""vLLM's connector interface. vLLM makes one instance in its scheduler, and one in each worker."""

from __future__ import annotations

from typing import Any

import attrs
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorTransferResults,
)
from vllm.distributed.parallel_state import get_tp_group
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from pdfsm.hosts.vllm._layout import check_supported, describe
from pdfsm.hosts.vllm._orders import Orders
from pdfsm.hosts.vllm._scheduler import SchedulerHalf
from pdfsm.hosts.vllm._worker import WorkerHalf, read_config


@attrs.define
class _Step(KVConnectorMetadata):  # type: ignore[misc]
    orders: Orders


@attrs.define
class _Bootstrap(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    host: str
    port: int


class PdfsmConnector(KVConnectorBase_V1):  # type: ignore[misc]
    """`kv_connector_extra_config` holds fields of `pdfsm.Config`."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_supported(vllm_config, kv_cache_config)
        self._config = read_config(vllm_config)
        self._scheduler = SchedulerHalf(vllm_config)
        self._worker: WorkerHalf | None = None

    # In the scheduler.

    def set_xfer_handshake_metadata(self, metadata: dict[int, _Bootstrap]) -> None:
        if self._kv_transfer_config.is_kv_producer:
            self._scheduler.address = metadata[0].host, metadata[0].port

    def on_new_request(self, request: Any) -> None:
        self._scheduler.claim(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        tokens = self._scheduler.tokens_to_load(request, num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.load(request, blocks, num_external_tokens)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        self._scheduler.withdraw(request)
        params = self._scheduler.offer(request, block_ids)
        return params is not None, params

    def build_connector_meta(self, scheduler_output: Any) -> _Step:
        return _Step(self._scheduler.take_orders())

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        cache, pages_per_block = describe(kv_caches, self._vllm_config, self._kv_cache_config)
        group = (
            get_tp_group().cpu_group if self._vllm_config.parallel_config.tensor_parallel_size > 1 else None
        )
        self._worker = WorkerHalf(cache, pages_per_block, self._config, group, self._kv_transfer_config)

    def get_handshake_metadata(self) -> _Bootstrap | None:
        if self._worker is None or self._worker.sender is None:
            return None
        return _Bootstrap(self._config.advertise_host or self._config.host, self._worker.sender.port)

    def bind_connector_metadata(self, connector_metadata: _Step) -> None:
        """Sends start before the step's forward pass, since earlier ones filled their blocks."""
        super().bind_connector_metadata(connector_metadata)
        assert self._worker is not None
        self._worker.send(connector_metadata.orders)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        assert self._worker is not None
        self._worker.receive(self._get_connector_metadata().orders)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        assert self._worker is not None
        sent, loaded, failed = self._worker.poll()
        return KVConnectorTransferResults(
            finished_sending=sent, finished_recving=loaded, failed_recving=failed
        )

    def shutdown(self) -> None:
        if self._worker is not None:
            self._worker.close()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all of it has arrived."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """Decode learns of a request only after prefill has finished, so no layer could leave early."""

    def wait_for_save(self) -> None:
        """vLLM holds the blocks until their send is reported."""
