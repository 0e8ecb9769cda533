"""Gives the backend a name of its own, so that without the plugin SGLang refuses to start.

Nothing else of pdfsm is imported, and nothing else of SGLang changed, until a user selects that name.
"""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import logging
import pkgutil
from collections.abc import Callable
from typing import Any

NAME = "pdfsm"
TESTED_VERSIONS = ("1.0.1",)
_PACKAGE = "sglang.srt.disaggregation"
_QUEUES = (f"{_PACKAGE}.prefill:PrefillBootstrapQueue", f"{_PACKAGE}.decode:DecodePreallocQueue")
_NEEDED = (
    *(f"{queue}._init_kv_manager" for queue in _QUEUES),
    *(f"{_PACKAGE}.base.conn:BaseKV{kind}" for kind in ("Manager", "Sender", "Receiver", "BootstrapServer")),
    f"{_PACKAGE}.base.conn:KVPoll",
    f"{_PACKAGE}.base.conn:KVTransferMetric",
    f"{_PACKAGE}.common.conn:KVTransferError",
    f"{_PACKAGE}.pp_consensus_store:PPConsensusStore.collect",
    f"{_PACKAGE}.utils:ABORT_REASON_DECODE",
    f"{_PACKAGE}.utils:ABORT_REASON_REQUEST",
    "sglang.srt.managers.scheduler:Scheduler.ingest_requests",
    "sglang.srt.mem_cache.static_kv_storage:kv_storage_of",
    *(f"sglang.srt.runtime_context:get_{part}" for part in ("disagg", "parallel", "serving")),
    "sglang.srt.utils.network:get_local_ip_auto",
)
_log = logging.getLogger("sglang.pdfsm")
building: list[Any] = []
"""The queue whose manager is being built. SGLang passes on only pointers, and the queue has the tensors."""


def register() -> None:
    """The entry point that SGLang calls in each of its processes."""
    from sglang.srt.arg_groups.choices import add_disagg_transfer_backend_choices
    from sglang.srt.disaggregation.utils import TransferBackend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(f"{_PACKAGE}.utils.get_kv_class", _pick_class, HookType.AROUND)
    others = TransferBackend._missing_
    TransferBackend._missing_ = staticmethod(
        lambda value: _select(TransferBackend) if value == NAME else others(value)
    )
    add_disagg_transfer_backend_choices([NAME])


def lacking(member: str) -> RuntimeError:
    found, tested = importlib.metadata.version("sglang"), ", ".join(TESTED_VERSIONS)
    return RuntimeError(f"pdfsm needs {member}, which SGLang {found} lacks. Install SGLang {tested}")


def _pick_class(original: Callable[[Any, Any], type], backend: Any, kind: Any) -> type:
    if backend.value != NAME or kind.value == "kvargs":
        return original(backend, kind)
    module = importlib.import_module(f"{__package__}._{kind.value}")
    picked: type = getattr(module, f"Pdfsm{kind.value.title().replace('_', '')}")
    return picked


@functools.cache
def _select(backends: type) -> object:
    """Returns a member of SGLang's closed enum."""
    if (version := importlib.metadata.version("sglang")) not in TESTED_VERSIONS:
        _log.warning("pdfsm is tested with SGLang %s, and this is %s", ", ".join(TESTED_VERSIONS), version)
    for name in _NEEDED:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise lacking(name.replace(":", ".")) from error
    for queue in map(pkgutil.resolve_name, _QUEUES):
        queue._init_kv_manager = _noting_the_queue(queue._init_kv_manager)
    member: Any = object.__new__(backends)
    member._name_, member._value_ = NAME.upper(), NAME
    return member


def _noting_the_queue(build: Callable[[Any], object]) -> Callable[[Any], object]:
    @functools.wraps(build)
    def noting(queue: Any) -> object:
        building.append(queue)
        try:
            return build(queue)
        finally:
            building.pop()

    return noting
