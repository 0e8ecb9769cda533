"""Imports the connector over stand-ins for vLLM, for `tests/gpu`. All other tests have the real classes."""

import dataclasses
import enum
import importlib
import sys
from types import SimpleNamespace

import torch.distributed as dist

Role = enum.Enum("Role", "SCHEDULER WORKER")


class KVConnectorBase_V1:
    def __init__(self, vllm_config, role, kv_cache_config):
        self._vllm_config, self._kv_cache_config = vllm_config, kv_cache_config
        self._kv_transfer_config = vllm_config.kv_transfer_config

    def bind_connector_metadata(self, connector_metadata):
        self._connector_metadata = connector_metadata


@dataclasses.dataclass
class KVConnectorTransferResults:
    finished_sending: set
    finished_recving: set
    failed_recving: set


@dataclasses.dataclass
class KVConnectorStats:
    data: dict


class Ranks:
    """vLLM's tensor-parallel group, over the test's own."""

    def __init__(self):
        self.cpu_group = dist.group.WORLD
        self.world_size, self.rank_in_group = (
            (dist.get_world_size(), dist.get_rank()) if self.cpu_group else (1, 0)
        )

    def broadcast_object(self, value):
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box)
        return box[0]


def _classes(*names):
    return {name: type(name, (), {}) for name in names}


_ONE_STAGE = SimpleNamespace(world_size=1, rank_in_group=0, broadcast_object=lambda value: value)
_MODULES = {
    "vllm": SimpleNamespace(__version__="0.32.0"),
    "vllm.distributed.ec_transfer.ec_connector.base": SimpleNamespace(
        **_classes("ECConnectorBase", "ECConnectorMetadata")
    ),
    "vllm.distributed.kv_transfer.kv_connector.factory": SimpleNamespace(
        KVConnectorFactory=SimpleNamespace(register_connector=lambda *_: None)
    ),
    "vllm.distributed.kv_transfer.kv_connector.v1.metrics": SimpleNamespace(
        KVConnectorStats=KVConnectorStats, **_classes("KVConnectorPromMetrics")
    ),
    "vllm.distributed.kv_transfer.kv_connector.v1.base": SimpleNamespace(
        KVConnectorBase_V1=KVConnectorBase_V1,
        KVConnectorTransferResults=KVConnectorTransferResults,
        **_classes(
            "KVConnectorHandshakeMetadata", "KVConnectorMetadata", "KVConnectorWorkerMetadata", "SupportsHMA"
        ),
    ),
    "vllm.distributed.parallel_state": SimpleNamespace(
        get_tp_group=Ranks, get_pp_group=lambda: _ONE_STAGE, get_pcp_group=None
    ),
    "vllm.v1.metrics.cache_hit_source": SimpleNamespace(CacheHitSource=SimpleNamespace(P2P="p2p")),
}

sys.modules.update(_MODULES)
try:
    PdfsmConnector = importlib.import_module("pdfsm.hosts.vllm").PdfsmConnector
finally:
    for name in _MODULES:
        del sys.modules[name]
