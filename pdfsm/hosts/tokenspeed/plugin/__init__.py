"""pdfsm as a plugin of TokenSpeed 0.1.1. See `docs/tokenspeed.md`.

TokenSpeed has no registry of transfer layers, so `register` takes over the places where it builds its own.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from pdfsm.engine.hooks import wrap
from pdfsm.engine.settings import variables

TESTED_VERSION = "0.1.1"
PROVEN_MODEL_TYPES = frozenset({"deepseek_v3", "llama", "qwen2", "qwen3"})
"""TokenSpeed's KV of each has been compared with that of transformers, like the other engines'."""
_BUILDER = "execution.device:_build_kv_transfer"
_RESERVE = "execution.device:recv_pool_bytes"
_ADMISSION = "epd.prefill_admission:make_epd_prefill_admission"
_PREPARE_TOWER = "execution.model_runner:ModelRunner.prepare_multimodal_runtime"
_ENCODE_EXECUTOR = "epd.encode_executor:DisaggEncodeExecutor"
_UNNEEDED = (
    "pd.mooncake.conn:MooncakeKVBootstrapServer",
    "epd.mooncake.conn:MooncakeEmbeddingBootstrapServer",
    "epd.mooncake.encode:MooncakeEmbeddingManagerEncode",
)
_LOOP_METHODS = (
    "_commit_forward_results", "_request_abort_or_mark", "_shutdown_complete", "_submit_scheduler_requests",
)  # fmt: skip
_NEEDED = (
    *(_BUILDER, _RESERVE, _ADMISSION, _PREPARE_TOWER, _ENCODE_EXECUTOR, *_UNNEEDED),
    *(f"engine.event_loop:EventLoop.{name}" for name in _LOOP_METHODS),
)


@functools.cache
def register() -> None:
    """The entry point, which each of TokenSpeed's processes calls as it reads the model's config."""
    for name in _NEEDED:
        _find(name)
    _wrap(_BUILDER, _build_transfer)
    _wrap(_RESERVE, _leave_room_for_rings)
    _wrap(_ADMISSION, _build_admission)
    # An encoder has imported its classes before it loads plugins, so their names cannot be rebound.
    for name in _UNNEEDED:
        _find(name).__new__ = lambda *_, **__: None
    _wrap(_PREPARE_TOWER, _replace_encode_executor)


def _replace_encode_executor(prepare: Callable[[Any], None], runner: Any) -> None:
    """Its constructor, which comes next on an encoder, is not given the runner."""
    prepare(runner)
    if runner.server_args.disaggregation_mode == "encode":
        _find(_ENCODE_EXECUTOR).__new__ = lambda *_, **__: _ours("_encoder").Encoder(runner)


def _build_transfer(_: object, server_args: Any, executor: Any, **placement: Any) -> object:
    if (mode := server_args.disaggregation_mode) == "null":
        return None
    kind = _ours("_prefill").Prefill if mode == "prefill" else _ours("_decode").Decode
    return kind(server_args, executor, placement["producer_fields_by_step"])


def _leave_room_for_rings(reserved: Callable[..., int], server_args: Any, *args: Any) -> int:
    """TokenSpeed takes this off the memory that its cache may have."""
    is_used = server_args.disaggregation_mode != "null"
    return reserved(server_args, *args) + (_ours("_settings").ring_bytes(server_args) if is_used else 0)


def _build_admission(_: object, server_args: Any, _rank: int, **about: Any) -> object:
    if server_args.disaggregation_mode != "prefill" or not about["model_config"].is_multimodal_active:
        return None
    return _ours("_admission").Admission(about["encoder_model_facts"]())


def _ours(module: str) -> Any:
    """They import TokenSpeed, and a server that is not disaggregated needs none of them."""
    return importlib.import_module(f"{__name__}.{module}")


def _wrap(name: str, around: Callable[..., Any]) -> None:
    owner, _, attribute = name.replace(":", ".").rpartition(".")
    wrap(_find(owner), attribute, around)


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"tokenspeed.runtime.{name}")
    except (ImportError, AttributeError) as error:
        # After an exception TokenSpeed goes on with its own layer, which would ignore a PDFSM_SECRET.
        raise (SystemExit if variables() else RuntimeError)(
            f"pdfsm needs tokenspeed.runtime.{name}, and {error}. "
            f"Install TokenSpeed {TESTED_VERSION}, or set TOKENSPEED_DISABLE_PLUGINS=pdfsm"
        ) from error
