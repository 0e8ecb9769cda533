"""Follows the weights of SGLang's target model. A draft's do not count, as the target checks its tokens."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.runtime_context import get_model, get_serving

from pdfsm.engine.checkpoint import Checkpoint
from pdfsm.engine.hooks import wrap
from pdfsm.engine.identity import ModelIdentity
from pdfsm.engine.kv_format import LayerScales
from pdfsm.engine.model_settings import settings_parts
from pdfsm.hosts.sglang._plugin import ENGINE

_Call = Callable[..., Any]
_IDENTITY = "pdfsm_identity"


def identity_of(runner: Any) -> ModelIdentity:
    """It outlasts a switch of roles, since the weights may no longer be the checkpoint's."""
    identity: ModelIdentity | None = getattr(runner, _IDENTITY, None)
    if identity is not None:
        return identity
    model = runner.model_config
    kv_format = LayerScales(runner.kv_cache_dtype, runner.model, get_model().quantization_param_path)
    config = model.hf_config.to_dict()
    settings = settings_parts(config, model.dtype, model.quantization)
    source = None if runner.load_config.load_format == "dummy" else _source(runner)
    version, model_type = str(get_serving().weight_version), config.get("model_type")
    identity = ModelIdentity(source, settings, kv_format, version, engine=ENGINE, model_type=model_type)
    identity.watch(runner.model)
    setattr(runner, _IDENTITY, identity)
    _install_hooks()
    return identity


def _source(runner: Any) -> Checkpoint:
    model = runner.model_config
    name = getattr(model, "model_weights", None) or model.model_path
    return Checkpoint(name, model.revision, runner.load_config.download_dir)


@functools.cache
def _install_hooks() -> None:
    """On the classes, since their instances take no attributes."""
    for name, around in (
        ("update_weights_from_disk", _from_disk),
        ("update_weights_from_ipc", _from_ipc),
        ("begin_weight_update", _begin),
        ("update_weights_from_tensor", _from_tensor),
        ("end_weight_update", _end),
    ):
        wrap(WeightUpdater, name, functools.partial(_if_watched, around))
    wrap(SchedulerWeightUpdaterManager, "plugin_weight_update", _from_plugin)


def _if_watched(around: _Call, method: _Call, updater: Any, *args: Any, **kwargs: Any) -> Any:
    runner = updater.get_model_runner()
    if not hasattr(runner, _IDENTITY):
        return method(updater, *args, **kwargs)
    return around(functools.partial(method, updater), runner, getattr(runner, _IDENTITY), *args, **kwargs)


def _from_disk(update: _Call, runner: Any, identity: ModelIdentity, *args: Any, **kwargs: Any) -> Any:
    loads = identity.loads
    with identity.muted():
        try:
            result = update(*args, **kwargs)
        except BaseException:
            if identity.loads > loads:
                identity.begin_update()
            raise
    if kwargs.get("weight_name_filter") is not None or not (result[0] or identity.loads > loads):
        return result  # One rank has fetched experts that it lacked, or nothing was written.
    if getattr(runner.model, "_weights_invalid_error", None):
        identity.begin_update()
    else:  # After a failure, SGLang has read its earlier path again.
        identity.reloaded(_source(runner)._replace(name=runner.model_config.model_path))
    return result


def _from_ipc(update: _Call, _runner: Any, identity: ModelIdentity, *args: Any, **kwargs: Any) -> Any:
    loads, result = identity.loads, update(*args, **kwargs)
    if result[0]:
        if identity.loads == loads:
            identity.note_unseen()
        identity.end_update()
    return result


def _begin(begin: _Call, _runner: Any, identity: ModelIdentity) -> None:
    identity.begin_update()
    begin()


def _from_tensor(
    update: _Call, _runner: Any, identity: ModelIdentity, named_tensors: Any, load_format: str | None = None
) -> Any:
    if load_format not in (None, "flattened_bucket"):  # These write a rank's parameters themselves.
        identity.note_unseen()
    return update(named_tensors, load_format)


def _end(end: _Call, _runner: Any, identity: ModelIdentity, **kwargs: Any) -> Any:
    if (error := end(**kwargs)) is None:
        identity.end_update()
    return error


def _from_plugin(update: _Call, manager: Any, request: Any) -> Any:
    """A platform's transport may give each rank other tensors."""
    identity = getattr(manager.tp_worker.model_runner, _IDENTITY, None)
    if identity is None or request.selector == "draft":
        return update(manager, request)
    with identity.muted():
        result = update(manager, request)
    if result.success:
        identity.note_unseen()
    return result
