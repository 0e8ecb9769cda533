"""What TokenSpeed's event loop knows, and does not pass to its transfer layer: the model and the prompts."""

from __future__ import annotations

import contextlib
import json
import logging
from typing import Any

from pdfsm.engine.checkpoint import Checkpoint
from pdfsm.engine.fingerprint import fingerprint
from pdfsm.engine.hooks import caller_with
from pdfsm.engine.identity import ModelIdentity
from pdfsm.engine.kv_format import KVFormat, LayerScales
from pdfsm.engine.model_settings import settings_parts
from pdfsm.hosts.tokenspeed._records import KVArgs, KVManagerArgs

_log = logging.getLogger("pdfsm.hosts.tokenspeed")


class EventLoop:
    """Make it beneath the loop's constructor. Any other host tells only what is in its arguments."""

    def __init__(self) -> None:
        self._loop = caller_with("model_executor", "output_processor", "server_args")

    def identity(self, args: KVManagerArgs, kv_args: KVArgs) -> ModelIdentity | None:
        if self._loop is None:
            return _identity_by_name(args.served_model_name, str(kv_args.dtype).removeprefix("torch."))
        runner, options = self._loop.model_executor.model_runner, self._loop.server_args
        model = runner.model_config
        source = Checkpoint(model.model_path, model.revision, options.download_dir)
        identity = ModelIdentity(
            None if options.load_format == "dummy" else source,
            settings_parts(model.hf_config.to_dict(), model.dtype, model.quantization),
            LayerScales(kv_args.dtype, runner.model, options.quantization_param_path),
        )
        identity.watch(runner.model)
        return identity

    def fingerprint(self, request_id: str) -> bytes | None:
        """TokenSpeed has no adapters, and writes each image's hash into the token ids."""
        state: Any = self._loop and self._loop.output_processor.rid_to_state.get(request_id)
        return None if state is None else fingerprint(state.prompt_input_ids)


def _identity_by_name(served_name: str | None, kv_format: str) -> ModelIdentity | None:
    """The served name is the model's path, unless the operator gave another."""
    if not served_name:
        _log.warning("models are not compared, as there is neither a served_model_name nor a model_id")
        return None
    source, config = Checkpoint(served_name), {}
    with contextlib.suppress(OSError, ValueError):
        config = json.loads((source.path() / "config.json").read_bytes())
    return ModelIdentity(source, settings_parts(config, "unknown", None), lambda: KVFormat(kv_format))
