"""On an encoder: runs the vision tower, and sends each item's embedding from where it lies."""

from __future__ import annotations

import collections
import contextlib
import logging
import signal
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch
from tokenspeed.runtime.epd.encode_executor import assign_encoded_embeddings
from tokenspeed.runtime.utils.env import envs

from pdfsm import EmbeddingSender, Failed
from pdfsm.engine.outcomes import CANCELLED, cause, is_final, was_aborted_with
from pdfsm.hosts.tokenspeed.plugin._identity import identity_of
from pdfsm.hosts.tokenspeed.plugin._settings import config_of, gloo_group, with_server
from pdfsm.hosts.tokenspeed.plugin._stopping import Stopping

_log = logging.getLogger("tokenspeed.pdfsm")


class Encoder:
    """In place of `DisaggEncodeExecutor`. Every rank gets the same calls, from one thread."""

    def __init__(self, runner: Any) -> None:
        options, self._model, self._resources = runner.server_args, runner.model, contextlib.ExitStack()
        config = config_of(options, claim_timeout_s=envs.TOKENSPEED_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get())
        if config.model_id is None:
            config = attrs.evolve(config, model_id=identity_of(runner).embedding_id)
        group, device = gloo_group(options.mapping.attn.tp_group), next(runner.model.parameters()).device
        self._sender = EmbeddingSender(with_server(config, options, self._resources), group, device=device)
        self._resources.enter_context(self._sender)
        self._live, self._held = set[str](), set[str]()
        self._max_held: int = envs.TOKENSPEED_EPD_ENCODE_RING_SLOTS.get()
        self._stopping, self._is_asked_to_stop = Stopping(group, self._sender), threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: self._is_asked_to_stop.set())

    def register(self, request_id: str, _host: str, _port: int, room: int) -> None:
        try:
            self._sender.register(request_id, room)
            self._live.add(request_id)
        except ValueError as error:
            # Its embedding must not go to the room of the request that has the same id.
            self._sender.abort(request_id, str(error))
            _log.warning("pdfsm: the embedding of request %r cannot be sent: %s", request_id, error)

    def execute(self, request_items: Sequence[tuple[str, Any]]) -> None:
        by_modality = collections.defaultdict(list)
        for _, item in request_items:
            by_modality[item.modality].append(item)
        towers = self._model.get_multimodal_encoder_specs()
        with torch.inference_mode():
            for modality, items in by_modality.items():
                assign_encoded_embeddings(items, towers[modality].fn(items), self._model)
        for request_id, item in request_items:
            self.send_item(request_id, item)

    def send_item(self, request_id: str, item: Any) -> None:
        try:
            self._sender.send(request_id, item.encoded, item.encoded_deepstack)
            self._held |= {request_id} & self._live
        except ValueError as error:
            self._sender.abort(request_id, str(error))

    def fail_rooms(self, request_ids: Iterable[str], error: Exception) -> int:
        failed = self._live.intersection(request_ids)
        for request_id in failed:
            self._sender.abort(request_id, f"the vision tower failed: {error!r}")
        return len(failed)

    def reap_concluded_senders(self, _awaiting_the_tower: object) -> None:
        """Called once a round."""
        for event in filter(is_final, self._sender.poll()):
            self._live.discard(event.request_id)
            self._held.discard(event.request_id)
            if isinstance(event, Failed) and self._sender.error:
                raise RuntimeError(f"pdfsm cannot go on: {event.detail}")
            if isinstance(event, Failed) and not was_aborted_with(event, CANCELLED):
                text = "pdfsm: the embedding of request %r was not sent (%s): %s"
                _log.warning(text, event.request_id, event.reason.value, cause(event))
        if self._stopping.is_due(self._is_asked_to_stop.is_set(), len(self._live)):
            self._resources.close()
            raise SystemExit  # The encoder's loop has no other end.

    def has_deferred(self) -> bool:
        """It pauses the tower, so that embeddings which nobody takes do not fill the GPU."""
        return len(self._held) >= self._max_held

    def drain_deferred(self) -> None:
        """Nothing is deferred, since nothing is copied."""
