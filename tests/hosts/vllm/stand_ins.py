"""Imports the connector over stand-ins for the few vLLM classes that it derives from or returns."""

import dataclasses
import importlib
import sys
from types import SimpleNamespace

import torch.distributed as dist


class KVConnectorBase_V1:
    def __init__(self, vllm_config, role, kv_cache_config):
        self._vllm_config, self._kv_cache_config = vllm_config, kv_cache_config
        self._kv_transfer_config = vllm_config.kv_transfer_config

    def bind_connector_metadata(self, connector_metadata):
        self._connector_metadata = connector_metadata

    def _get_connector_metadata(self):
        return self._connector_metadata


@dataclasses.dataclass
class KVConnectorTransferResults:
    finished_sending: set
    finished_recving: set
    failed_recving: set


_MODULES = {
    "vllm.distributed.kv_transfer.kv_connector.v1.base": SimpleNamespace(
        KVConnectorBase_V1=KVConnectorBase_V1,
        KVConnectorHandshakeMetadata=type("KVConnectorHandshakeMetadata", (), {}),
        KVConnectorMetadata=type("KVConnectorMetadata", (), {}),
        KVConnectorTransferResults=KVConnectorTransferResults,
    ),
    "vllm.distributed.parallel_state": SimpleNamespace(
        get_tp_group=lambda: SimpleNamespace(cpu_group=dist.group.WORLD)
    ),
    "vllm.v1.metrics.cache_hit_source": SimpleNamespace(CacheHitSource=SimpleNamespace(P2P="p2p")),
}

sys.modules.update(_MODULES)
try:
    PdfsmConnector = importlib.import_module("pdfsm.hosts.vllm").PdfsmConnector
finally:
    for name in _MODULES:
        del sys.modules[name]
