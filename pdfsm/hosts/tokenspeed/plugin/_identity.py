"""Follows the weights of TokenSpeed's target model. A draft's do not count, as the target checks it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pdfsm.engine.checkpoint import Checkpoint
from pdfsm.engine.hooks import wrap
from pdfsm.engine.identity import ModelIdentity
from pdfsm.engine.kv_format import KVFormat
from pdfsm.engine.model_settings import settings_parts
from pdfsm.hosts.tokenspeed.plugin import PROVEN_MODEL_TYPES
from pdfsm.hosts.tokenspeed.plugin._settings import ENGINE


def identity_of(runner: Any) -> ModelIdentity:
    model, options = runner.model_config, runner.server_args
    config, kv_format = model.hf_config.to_dict(), _kv_format(options)
    model_type = config.get("model_type")
    identity = ModelIdentity(
        None
        if options.load_format == "dummy"
        else Checkpoint(model.model_path, model.revision, options.download_dir),
        settings_parts(config, model.dtype, model.quantization),
        lambda: kv_format,
        str(options.weight_version),
        engine=ENGINE,
        model_type=model_type if model_type in PROVEN_MODEL_TYPES else f"{ENGINE}/{model_type}",
    )
    identity.watch(runner.model)
    wrap(runner, "update_weights_from_mooncake", lambda *call: _from_store(identity, *call))
    return identity


def _kv_format(options: Any) -> KVFormat:
    """TokenSpeed refuses KV scales other than 1."""
    if options.kv_cache_dtype in ("auto", "bfloat16"):
        return KVFormat("bfloat16")
    name = "mxfp8" if options.kv_cache_dtype == "mxfp8" else "float8_e4m3fn"
    return KVFormat(
        name if options.kv_cache_quant_method == "none" else f"{name}+{options.kv_cache_quant_method}", ()
    )


def _from_store(identity: ModelIdentity, update: Callable[..., Any], *args: Any) -> Any:
    """A weight store may give each rank other tensors."""
    loads = identity.loads
    with identity.muted():
        result = update(*args)
    if result[0]:
        identity.note_unseen()
        identity.end_update()
    elif identity.loads > loads:
        identity.begin_update()
    return result
