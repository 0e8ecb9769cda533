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

NAME, ENGINE = "pdfsm", "sglang"
TESTED_VERSIONS = ("1.0.1",)
_PACKAGE = "sglang.srt.disaggregation"
_QUEUES = (f"{_PACKAGE}.prefill:PrefillBootstrapQueue", f"{_PACKAGE}.decode:DecodePreallocQueue")
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater:WeightUpdater"
_TOKENIZER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
_TOKENIZE = f"{_TOKENIZER}._create_tokenized_object"
_RETAIN = "sglang.srt.mem_cache.static_kv_storage.StaticKVStorage.bind_window_retention"
_BUDGET = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator._profile_available_bytes"
_NEEDED = (
    *(f"{queue}._init_kv_manager" for queue in _QUEUES),
    *(f"{_PACKAGE}.base.conn:BaseKV{kind}" for kind in ("Manager", "Sender", "Receiver", "BootstrapServer")),
    f"{_PACKAGE}.base.conn:KVPoll",
    f"{_PACKAGE}.base.conn:KVTransferMetric",
    f"{_PACKAGE}.common.conn:KVTransferError",
    f"{_PACKAGE}.pp_consensus_store:PPConsensusStore.collect",
    f"{_PACKAGE}.utils:ABORT_REASON_DECODE",
    f"{_PACKAGE}.utils:ABORT_REASON_REQUEST",
    f"{_QUEUES[0]}.create_sender",
    f"{_QUEUES[1]}._create_receiver_and_enqueue",
    "sglang.srt.managers.scheduler:Scheduler.ingest_requests",
    "sglang.srt.managers.req_types:MM_PAD_SHIFT_VALUE",
    "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager.plugin_weight_update",
    *(f"{_UPDATER}.update_weights_from_{source}" for source in ("disk", "tensor", "ipc")),
    *(f"{_UPDATER}.{edge}_weight_update" for edge in ("begin", "end")),
    _TOKENIZE,
    _RETAIN,
    _BUDGET,
    f"{_PACKAGE}.mode:FAKE_BOOTSTRAP_HOST",
    f"{_PACKAGE}.utils:pre_alloc_fill_len",
    "sglang.srt.managers.io_struct:GenerateReqInput.normalize_batch_and_arguments",
    "sglang.srt.sampling.sampling_params:SamplingParams.for_sample",
    "sglang.srt.mem_cache.static_kv_storage:kv_storage_of",
    *(
        f"sglang.srt.runtime_context:get_{part}"
        for part in ("disagg", "model", "parallel", "schedule", "serving")
    ),
    "sglang.srt.utils.network:get_local_ip_auto",
)
_log = logging.getLogger("sglang.pdfsm")
building: list[Any] = []
"""What one of our objects is being built for: a queue, with its tensors, or a request, with its prompt."""


def register() -> None:
    """The entry point that SGLang calls in each of its processes."""
    from sglang.srt.arg_groups.choices import add_disagg_transfer_backend_choices
    from sglang.srt.disaggregation.utils import TransferBackend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(f"{_PACKAGE}.utils.get_kv_class", _pick_class, HookType.AROUND)
    HookRegistry.register(_TOKENIZE, _tokenize, HookType.AROUND)
    HookRegistry.register(f"{_TOKENIZER}.__init__", _make_tokenizer, HookType.AROUND)
    HookRegistry.register(_RETAIN, _retain, HookType.AROUND)
    HookRegistry.register(_BUDGET, _leave_room, HookType.AROUND)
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


def _is_selected() -> bool:
    from sglang.srt.runtime_context import get_disagg

    options = get_disagg()
    return bool(options.disaggregation_transfer_backend == NAME and options.disaggregation_mode != "null")


def _make_tokenizer(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if _is_selected():
        importlib.import_module(f"{__package__}._rooms").install()
        importlib.import_module(f"{__package__}._vllm_router").install()


def _tokenize(original: Callable[..., Any], manager: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    tokenized = original(manager, obj, *args, **kwargs)
    if _is_selected():
        importlib.import_module(f"{__package__}._prompts").note_media(obj, tokenized)
        importlib.import_module(f"{__package__}._rooms").note_admitted()
    return tokenized


def _retain(bind: Callable[..., None], storage: Any, sliding_window: int | None, reaches: Any) -> None:
    """A decode that computes the prompt's last token again, as vLLM's does, reads one token further back."""
    bind(storage, sliding_window, reaches)
    if sliding_window is not None and _is_selected():
        kept = storage.retained_window_lengths()
        bind(storage, sliding_window, {name: length + 1 for name, length in kept.items()})


def _leave_room(profile: Callable[..., int], configurator: Any, *args: Any, **kwargs: Any) -> int:
    """The pools are sized before the endpoint allocates its rings."""
    available = profile(configurator, *args, **kwargs)
    if _is_selected():
        available -= importlib.import_module(f"{__package__}._manager").ring_bytes(configurator.gpu_id)
    return available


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
    from pdfsm.engine.hooks import wrap

    prefill, decode = map(pkgutil.resolve_name, _QUEUES)
    for queue, make_handle in ((prefill, "create_sender"), (decode, "_create_receiver_and_enqueue")):
        wrap(queue, "_init_kv_manager", lambda build, queue: _building(queue, build, queue))
        wrap(
            queue, make_handle, lambda build, queue, req, *a, **k: _building(req, build, queue, req, *a, **k)
        )
    member: Any = object.__new__(backends)
    member._name_, member._value_ = NAME.upper(), NAME
    return member


def _building(subject: object, build: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    building.append(subject)
    try:
        return build(*args, **kwargs)
    finally:
        building.pop()
