"""On prefill: keeps a request from the scheduler until its embeddings have come from the encoders."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import attrs
from tokenspeed.runtime.multimodal.embedder import _item_token_count
from tokenspeed.runtime.utils.env import envs

from pdfsm import BootstrapInfo, EmbeddingItem, EmbeddingReceiver, EmbeddingsReady, Failed
from pdfsm.engine.hooks import caller_with, wrap
from pdfsm.engine.outcomes import CANCELLED, cause, was_aborted_with
from pdfsm.hosts.tokenspeed.plugin._prefill import Prefill
from pdfsm.hosts.tokenspeed.plugin._transfer import may_use_device

_log = logging.getLogger("tokenspeed.pdfsm")


class Admission:
    """In place of `EpdPrefillAdmission`. Only the loop's thread calls it."""

    def __init__(self, tower: Any) -> None:
        loop = caller_with("kv_transfer", "shutdown_event")
        self._tower, self._staged, self._refused = tower, dict[str, list[Any]](), dict[str, str]()
        self._prefill: Prefill = loop.kv_transfer
        identity, config = self._prefill.identity, attrs.evolve(self._prefill.config, metrics_port=None)
        if identity is not None:
            config = attrs.evolve(config, model_id=identity.embedding_id)
            identity.listeners.append(lambda _: self._receiver.set_model_id(identity.embedding_id))
        self._receiver: EmbeddingReceiver = EmbeddingReceiver(
            config,
            self._prefill.group,
            device=tower.device,
            shard_rows=envs.TOKENSPEED_EPD_EMBEDDING_SHARD.get_set_value_or(False),
        )
        self._prefill.resources.enter_context(self._receiver)
        wrap(loop, "_request_abort_or_mark", self._cancel)

    def stage(self, request_id: str, mm_items: Sequence[Any]) -> None:
        items = [each for each in mm_items if each.encode_handshake is not None]
        try:
            if self._prefill.config.pp_size > 1:
                raise ValueError("an item's room serves one pipeline stage. Use no encoder, or no stages")
            with may_use_device():
                self._receiver.register(request_id, [self._wanted(each) for each in items])
            self._staged[request_id] = items
        except ValueError as error:
            self._refused[request_id] = str(error)

    def has_pending(self) -> bool:
        return bool(self._staged)

    def drain(self) -> tuple[list[str], list[str]]:
        """The requests that may be admitted, and those that have failed."""
        admitted, causes, self._refused = [], self._refused, {}
        with may_use_device():
            events = self._receiver.poll()
        for event in events:
            if isinstance(event, EmbeddingsReady):
                items = self._staged.pop(event.request_id)
                for item, rows, deepstack in zip(items, event.embeddings, event.deepstack, strict=True):
                    item.encoded, item.encoded_deepstack = rows, deepstack
                admitted.append(event.request_id)
            elif isinstance(event, Failed):
                del self._staged[event.request_id]
                is_cancelled = was_aborted_with(event, CANCELLED)
                causes[event.request_id] = (
                    CANCELLED if is_cancelled else f"{event.reason.name}: {cause(event)}"
                )
        if causes and self._receiver.error:
            raise RuntimeError(f"pdfsm cannot go on: {self._receiver.error}")
        for request_id, text in causes.items():
            if text != CANCELLED:
                _log.warning("pdfsm: the embeddings of request %r did not come: %s", request_id, text)
        self._prefill.causes = causes
        return admitted, list(causes)

    def _wanted(self, item: Any) -> EmbeddingItem:
        place = (item.encode_handshake.get(f"bootstrap_{name}") for name in ("host", "port", "room"))
        tower = self._tower
        return EmbeddingItem(
            BootstrapInfo(*place),
            _item_token_count(item),
            tower.hidden,
            tower.dtype,
            tower.hidden * tower.num_deepstack,
        )

    def _cancel(self, mark: Callable[..., None], request_id: str, *args: Any, **kwargs: Any) -> None:
        mark(request_id, *args, **kwargs)
        self._receiver.abort(request_id, CANCELLED)
