"""Follows vLLM's weights. They change in the workers, and their version changes in the engine core."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

from pdfsm.engine.checkpoint import Checkpoint
from pdfsm.engine.hooks import caller_with, wrap
from pdfsm.engine.identity import DEFAULT_VERSION, ModelIdentity
from pdfsm.engine.kv_format import KVFormat
from pdfsm.engine.model_settings import settings_parts

ENGINE = "vllm"
# These hand every tensor whole to each worker's `load_weights`.
_WHOLE_TENSOR_BACKENDS = ("nccl", "ipc", "inproc")
_REFRESH = "pdfsm_refresh_identity"


def cache_format(name: str) -> str:
    """vLLM keeps a quantized cache as bytes, and what "fp8" means depends on the GPU."""
    if name in ("fp8", "fp8_e4m3"):
        name = str(importlib.import_module("vllm.platforms").current_platform.fp8_dtype())
    return name.removeprefix("torch.").replace("fp8_e5m2", "float8_e5m2")


class WorkerWeights:
    """One for each of vLLM's workers, which its two connectors share."""

    def __init__(self, vllm_config: Any, worker: Any) -> None:
        self._config, self._worker = vllm_config, worker
        self.listeners: list[Callable[[bool], None]] = []

    @classmethod
    def of_this_worker(cls, vllm_config: Any) -> WorkerWeights:
        worker = caller_with("model_runner", "get_model")
        if worker is None:  # Then nothing can update the weights.
            return cls(vllm_config, None)
        if not hasattr(worker, _REFRESH):
            setattr(worker, _REFRESH, cls(vllm_config, worker))
        weights: WorkerWeights = getattr(worker, _REFRESH)
        return weights

    def __call__(self, version: str) -> str:
        """The engine core calls this on every worker."""
        is_new = "identity" not in vars(self)
        self.identity.set_version(version)
        for listener in self.listeners if is_new else ():
            listener(False)
        return self.identity.embedding_id

    @property
    def model(self) -> Any:
        return None if self._worker is None else self._worker.get_model()

    @functools.cached_property
    def identity(self) -> ModelIdentity:
        """It is made on first use, since an encoder's connector comes before its model."""
        model = self._config.model_config
        settings = model.hf_config.to_dict()
        rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # vLLM picks its factors once, by the longest prompt.
            original = rope.get("original_max_position_embeddings", 0)
            settings["uses_long_rope"] = model.max_model_len > original
        parts = settings_parts(settings, model.dtype, model.quantization)
        identity = ModelIdentity(
            self._source(), parts, self._kv_format, engine=ENGINE, model_type=settings.get("model_type")
        )
        identity.listeners = self.listeners
        if self._worker is not None:
            identity.watch(self.model)
            for owner, name, around in (
                (self._worker.model_runner, "reload_weights", self._reload),
                (self._worker, "init_weight_transfer_engine", self._connect),
                (self._worker, "start_weight_update", self._start),
                (self._worker, "finish_weight_update", self._finish),
            ):
                if hasattr(owner, name):
                    wrap(owner, name, around)
        return identity

    def _source(self) -> Checkpoint | None:
        model, load = self._config.model_config, self._config.load_config
        name = model.model_weights or model.model
        return None if load.load_format == "dummy" else Checkpoint(name, model.revision, load.download_dir)

    def _kv_format(self) -> KVFormat:
        name = self._config.cache_config.cache_dtype
        if name in ("auto", "float16", "bfloat16"):
            return KVFormat(cache_format(str(self._config.model_config.dtype) if name == "auto" else name))
        layers = self._config.compilation_config.static_forward_context.values()
        scales = [
            [*each._k_scale.flatten().tolist(), *each._v_scale.flatten().tolist()]
            for each in layers
            if hasattr(each, "_k_scale") and not each._k_scale.is_meta
        ]
        return KVFormat(cache_format(name), scales)

    def _reload(
        self,
        reload: Callable[..., None],
        weights_iterator: object = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        identity = self.identity
        if weights_iterator is not None:
            identity.begin_update()
            reload(weights_iterator, weights_path, is_checkpoint_format)
            identity.end_update()
            return
        loads = identity.loads
        with identity.muted():
            try:
                reload(None, weights_path, is_checkpoint_format)
            except BaseException:
                if identity.loads > loads or not is_checkpoint_format:
                    identity.begin_update()
                raise
        identity.reloaded(self._source())

    def _connect(self, connect: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self.identity.muted():  # Some backends rehearse a load, with tensors that hold nothing.
            connect(*args, **kwargs)

    def _start(self, start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        start(*args, **kwargs)
        self.identity.begin_update()
        has_plan = getattr(self._worker.weight_transfer_engine, "_plan_metadata", None) is not None
        if has_plan or self._config.weight_transfer_config.backend not in _WHOLE_TENSOR_BACKENDS:
            self.identity.note_unseen()

    def _finish(self, finish: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        is_draft = getattr(self._worker, "_weight_update_is_draft", False)
        finish(*args, **kwargs)
        if not is_draft:  # The target checks a draft's every token.
            self.identity.end_update()


def engine_core() -> Any:
    """From a connector's constructor in the scheduler. None if something else builds it."""
    return caller_with("model_executor", "set_weight_version")


def follow_in_core(core: Any, on_embedding_id: Callable[[str], None] | None = None) -> None:
    """After each call that may have changed the weights, the workers publish their id, even while idle."""

    def refresh() -> None:
        version = core.get_weight_version() or DEFAULT_VERSION
        first, *_ = core.model_executor.collective_rpc(_REFRESH, args=(version,))
        if on_embedding_id is not None:
            on_embedding_id(first)

    def then_refresh(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            result = call(*args, **kwargs)
        except Exception:
            with contextlib.suppress(Exception):
                refresh()
            raise
        refresh()
        return result

    wrap(core, "collective_rpc", then_refresh)
    wrap(core, "set_weight_version", then_refresh)
    if on_embedding_id is not None:
        refresh()
