"""The model id of an engine's rank, from evidence, and how it follows the engine's updates of its weights."""

from __future__ import annotations

import contextlib
import logging
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from pdfsm.engine import checkpoint
from pdfsm.engine.checkpoint import Checkpoint, Samples
from pdfsm.engine.hooks import wrap
from pdfsm.engine.kv_format import KVFormat
from pdfsm.engine.model_settings import shown
from pdfsm.engine.proven import bound_to_engine

DEFAULT_VERSION = "default"
STALE = "the weights were updated while it was in flight"
_KV_SCALE = re.compile(r"\b(k|v|kv)_scale$|[kv]_proj\.output_scale$")
_UNREADABLE = (RuntimeError, TypeError, AttributeError, ValueError)
_log = logging.getLogger("pdfsm")


class ModelIdentity:
    """An adapter tells it of each update. Its listeners learn whether KV computed so far has gone stale.

    Weights that come whole through the model's `load_weights` are sampled like a checkpoint's, so a rank that
    was sent them has the id of one that read them from disk. Any other update is *unseen*: it is known by
    its weight version, and without a new one, by this rank's own parameters.
    """

    def __init__(
        self,
        source: Checkpoint | None,
        settings: Mapping[str, str],
        kv_format: Callable[[], KVFormat],
        version: str = DEFAULT_VERSION,
        *,
        engine: str | None = None,
        model_type: object = None,
    ) -> None:
        """Without a `source`, the weights are made up. Name the `engine` if it shows canonical buffers."""
        self.listeners: list[Callable[[bool], None]] = []
        self.loads = 0
        """Calls of the model's `load_weights` so far."""
        self._settings, self._kv_format, self._version = settings, kv_format, version
        self._engine, self._model_type = engine, model_type
        self._model: Any = None
        self._samples, self._parts = Samples(), dict[str, str]()
        self._version_before_unseen: str | None = None
        self._update: _Update | None = None
        self._has_new_weights = self._is_outdated = self._is_muted = False
        self._read(source)
        self._parts = self._describe()

    @property
    def kv_id(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self._parts.items())

    @property
    def embedding_id(self) -> str:
        return ",".join(f"{name}={self._parts[name]}" for name in ("weights", "version", *self._settings))

    def watch(self, model: torch.nn.Module) -> None:
        """Trainers' own extensions call `load_weights` too, without telling the engine."""
        self._model = model
        if hasattr(model, "load_weights"):
            wrap(model, "load_weights", self._load_weights)

    def refresh(self) -> None:
        """Call it before a request is registered or computed. It costs nothing if nothing has changed."""
        if self._is_outdated:
            before, self._parts = self._parts, self._describe()
            is_stale = self._has_new_weights and before["weights"] != self._parts["weights"]
            self._has_new_weights = self._is_outdated = False
            for listener in self.listeners if before != self._parts else ():
                listener(is_stale)

    def set_version(self, version: str) -> None:
        if version != self._version:
            self._version, self._is_outdated = version, True
        self.refresh()

    # Updates from disk.

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Loads are only counted. From disk, a rank may read just its own share."""
        outer, self._is_muted = self._is_muted, True
        try:
            yield
        finally:
            self._is_muted = outer

    def reloaded(self, source: Checkpoint | None) -> None:
        self._update = self._version_before_unseen = None
        if not self._read(source):
            self._version_before_unseen = self._version
        self._note_new_weights()
        self.refresh()

    # Updates from a trainer.

    def begin_update(self) -> None:
        """Until it ends, and so for good if it fails, this rank pairs with nobody."""
        self._update = _Update(self._version, secrets.token_hex(4), set())
        self._note_new_weights()
        self.refresh()

    def note_unseen(self) -> None:
        """Weights change that do not come whole through `load_weights`."""
        self._version_before_unseen = self._version if self._update is None else self._update.version
        self._note_new_weights()

    def end_update(self) -> None:
        if self._update is not None and not self._update.sampled:
            self.note_unseen()
        self._update = None
        self._note_new_weights()
        self.refresh()

    def _load_weights(self, load: Callable[..., Any], weights: Any, *args: Any, **kwargs: Any) -> Any:
        self.loads += 1
        if self._is_muted:
            return load(weights, *args, **kwargs)
        names: list[str] = []
        sampled = self._sampling(weights, names)
        try:
            return load(list(sampled) if isinstance(weights, list | tuple) else sampled, *args, **kwargs)
        except BaseException:
            self._samples |= {name: secrets.token_bytes(16) for name in names}  # Until they are sent again.
            raise
        finally:
            if self._update is not None:
                self._update.sampled.update(names)
            self._note_new_weights()

    def _sampling(self, weights: Iterable[Any], names: list[str]) -> Iterator[Any]:
        for item in weights:
            if checkpoint.is_sampled(name := item[0]):
                try:
                    self._samples[name] = checkpoint.sample(item[1])
                    names.append(name)
                except _UNREADABLE:
                    self.note_unseen()
            yield item

    def _note_new_weights(self) -> None:
        self._has_new_weights = self._is_outdated = True

    def _read(self, source: Checkpoint | None) -> bool:
        self._samples, self._fallback = {}, "dummy"
        if source is not None:
            try:
                self._samples, self._fallback = source.samples(), ""
            except OSError as error:
                self._fallback = shown("@".join(filter(None, source[:2])))
                text = "the model id rests on the name %r, which other weights may have too: %s"
                _log.warning(text, self._fallback, error)
        return bool(self._samples)

    def _describe(self) -> dict[str, str]:
        kv = self._kv_format().parts(any(map(_KV_SCALE.search, self._samples)))
        kv = bound_to_engine(kv, self._engine, self._model_type) if self._engine else kv
        return {"weights": self._weights(), "version": shown(self._version), **self._settings, **kv}

    def _weights(self) -> str:
        if self._update is not None:
            return f"updating-{self._update.token}"
        known = checkpoint.summary(self._samples) if self._samples else self._fallback
        if self._version_before_unseen is None:
            return known
        if self._version != self._version_before_unseen:
            return f"{known}+updated"
        _log.info("without a new weight version, this update pairs only ranks that hold the whole model")
        try:
            return f"unversioned-{checkpoint.summary(checkpoint.sample_all(self._model.named_parameters()))}"
        except _UNREADABLE:
            return f"unversioned-{secrets.token_hex(8)}"


class _Update(NamedTuple):
    version: str
    """As it began."""
    token: str
    sampled: set[str]
