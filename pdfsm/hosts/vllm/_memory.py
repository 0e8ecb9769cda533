"""What pdfsm asks of the memory of vLLM's cache. From 0.34 that is virtual, and takes all of the GPU."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from pdfsm.engine.gpu_memory import needed_bytes
from pdfsm.engine.hooks import wrap
from pdfsm.hosts.vllm._settings import read_settings

_ring_bytes: dict[str, int] = {}
"""By the connector's settings, as a `MultiConnector` may have several."""


def cache_access(transfer_config: Any) -> Any:
    """vLLM asks first as it reads its options, and again in each worker as that allocates the cache."""
    access = importlib.import_module("vllm.config.kv_transfer").KVCacheAccess
    in_worker = importlib.import_module("vllm.config").get_current_vllm_config_or_none()
    if in_worker is None or not in_worker.cache_config.enable_extensible_kv_cache:
        return access.REGISTERS  # Asked for files now, vLLM would refuse every option that makes it plain.
    config, options = read_settings(transfer_config.kv_connector_extra_config)
    sends = transfer_config.is_kv_producer or options.bidirectional_kv_xfer
    receives = transfer_config.is_kv_consumer or options.bidirectional_kv_xfer
    _ring_bytes[repr(transfer_config)] = needed_bytes(config, sends=sends, receives=receives)
    _leave_room_for_rings()
    is_read = sends and config.transport in ("auto", "local")
    return access.REGISTERS | access.EXPORTS_FD if is_read else access.REGISTERS


@functools.cache
def _leave_room_for_rings() -> None:
    """The connector is built only after the cache has grown. What this call withholds, torch leaves too."""

    def reserve(less_media: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        return max(0, less_media(*args, **kwargs) - sum(_ring_bytes.values()))

    wrap(importlib.import_module("vllm.v1.worker.extensible_kv_cache"), "reserve_mm_ipc_gpu_memory", reserve)
