"""vLLM's encoder-cache connector: an encoder's outputs go to the engine that prefills.

The encoder's first worker sends. The other engine receives in its scheduler, since vLLM's V1 model runner
calls no connector in a step without tokens. The tensors reach its workers with the step that needs them.
"""

from __future__ import annotations

import collections
import itertools
import logging
import secrets
import threading
import time
from typing import Any

import attrs
import msgspec
import torch
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase, ECConnectorMetadata
from vllm.distributed.parallel_state import get_pp_group, get_tp_group

from pdfsm import BootstrapInfo, EmbeddingItem, EmbeddingReceiver, EmbeddingSender, EmbeddingsReady, Failed
from pdfsm.engine.handover import check_signature, signed
from pdfsm.engine.identity import STALE
from pdfsm.engine.outcomes import ABSENT_AFTER_S, cause
from pdfsm.hosts.vllm._identity import WorkerWeights, engine_core, follow_in_core
from pdfsm.hosts.vllm._prompts import media_digest
from pdfsm.hosts.vllm._settings import read_settings
from pdfsm.hosts.vllm._versions import log

_POLL_INTERVAL_S = 1.0


class _Source(msgspec.Struct, frozen=True):
    """An item's entry in `ec_transfer_params`."""

    peer_host: str
    peer_port: int
    room: int
    width: int
    digest: str
    """Names the item alike on both engines, as its identifier does only if their models have one path."""
    signature: str = ""

    def signed_parts(self) -> tuple[object, ...]:
        return msgspec.structs.astuple(self)[:-1]


@attrs.define
class _Step(ECConnectorMetadata):  # type: ignore[misc]
    rooms: list[tuple[int, str, str]] = attrs.Factory(list)
    """To open, each with its item's identifier and digest."""
    tensors: dict[str, bytes] = attrs.Factory(dict)
    rows: dict[str, int] = attrs.Factory(dict)


@attrs.define
class _Fetch:
    since_s: float
    model_id: str | None
    users: set[str] = attrs.Factory(set)
    is_over: bool = False
    tensor: torch.Tensor | None = None


class PdfsmEncoderConnector(ECConnectorBase):  # type: ignore[misc]
    """`ec_connector_extra_config` holds fields of `pdfsm.Config`. The encoder serves at `ec_port`."""

    def __init__(self, vllm_config: Any, role: Any) -> None:
        super().__init__(vllm_config=vllm_config, role=role)
        logging.getLogger("pdfsm").parent = logging.getLogger("vllm")
        transfer, dp_index = vllm_config.ec_transfer_config, vllm_config.parallel_config.data_parallel_index
        self._config, _ = read_settings(transfer.ec_connector_extra_config, dp_index, port=transfer.ec_port)
        self._dtype = vllm_config.model_config.dtype
        self._step, self._rooms = _Step(), dict[str, dict[str, int]]()
        self._fetches, self._asked = dict[str, _Fetch](), dict[str, list[str]]()
        self._outbox: _Outbox | None = None
        self._receiver: EmbeddingReceiver | None = None
        self._model_id, in_scheduler = self._config.model_id, role.name == "SCHEDULER"
        if in_scheduler and self.is_consumer:
            self._receiver = EmbeddingReceiver(self._config)
        elif not in_scheduler and self.is_producer and _is_first_worker():
            self._outbox = _Outbox(EmbeddingSender(self._config))
        if self._model_id is None and not in_scheduler:
            weights = WorkerWeights.of_this_worker(vllm_config)
            if (outbox := self._outbox) is not None:
                weights.listeners.append(
                    lambda stale: outbox.set_model_id(weights.identity.embedding_id, stale)
                )
        elif self._model_id is None and (core := engine_core()) is not None:
            follow_in_core(core, self._set_model_id)

    def shutdown(self) -> None:
        for each in (self._outbox, self._receiver):
            if each is not None:
                each.close()

    # In the scheduler.

    def ensure_cache_available(self, request: Any, num_computed_tokens: int, *_: Any, **__: Any) -> bool:
        if self.is_producer and request.request_id not in self._rooms:
            rooms = {each.identifier: secrets.randbits(62) for each in request.mm_features}
            self._rooms[request.request_id] = rooms
            digests = {each.identifier: media_digest(request, each).hex() for each in request.mm_features}
            self._step.rooms += [(room, name, digests[name]) for name, room in rooms.items()]
        if self._receiver is None:
            return True
        if request.request_id not in self._asked:
            self._asked[request.request_id] = [
                each.identifier for each in request.mm_features if self._fetch(self._receiver, request, each)
            ]
        self._poll(self._receiver)
        return all(self._fetches[each].is_over for each in self._asked[request.request_id])

    def has_cache_item(self, identifier: str) -> bool:
        fetch = self._fetches.get(identifier)
        return fetch is not None and fetch.tensor is not None and fetch.model_id == self._model_id

    def update_state_after_alloc(self, request: Any, index: int) -> None:
        fetch = self._fetches.get(identifier := request.mm_features[index].identifier)
        if fetch is not None and fetch.tensor is not None and self.has_cache_item(identifier):
            self._step.tensors[identifier] = fetch.tensor.view(torch.uint8).numpy().tobytes()
            self._step.rows[identifier] = len(fetch.tensor)

    def build_connector_meta(self, scheduler_output: Any) -> _Step:
        step, self._step = self._step, _Step()
        return step

    def request_finished(self, request: Any) -> tuple[bool, dict[str, Any] | None]:
        for identifier in set(self._asked.pop(request.request_id, ())):
            fetch = self._fetches[identifier]
            fetch.users.remove(request.request_id)
            if fetch.is_over and not fetch.users:
                del self._fetches[identifier]
        rooms, items = self._rooms.pop(request.request_id, {}), collections.defaultdict[str, Any](dict)
        widths = self._vllm_config.ec_transfer_config.mm_encoder_output_widths
        for index, feature in enumerate(request.mm_features if rooms else ()):
            name, host = feature.identifier, self._config.advertise_host or self._config.host
            source = _Source(
                host,
                self._config.port,
                rooms[name],
                widths[feature.modality],
                media_digest(request, feature).hex(),
            )
            signature = signed(self._config, *source.signed_parts())
            # Without metadata a proxy leaves the media in the request, so a failed load can be encoded again.
            items[name] |= msgspec.structs.asdict(source) | {"signature": signature, "metadata": {}}
            items[name].setdefault("item_indices", []).append(index)
        return False, dict(items) or None

    def _set_model_id(self, model_id: str) -> None:
        self._model_id = model_id
        if self._receiver is not None:
            self._receiver.set_model_id(model_id)

    def _fetch(self, receiver: EmbeddingReceiver, request: Any, feature: Any) -> bool:
        name, params = feature.identifier, request.ec_transfer_params
        if not isinstance(params, dict):
            return False
        digest, items = (
            media_digest(request, feature).hex(),
            [each for each in params.values() if isinstance(each, dict)],
        )
        if (entry := next((each for each in items if each.get("digest") == digest), None)) is None:
            return False
        if name not in self._fetches:
            try:
                source = msgspec.convert(entry, _Source)
                check_signature(self._config, source.signature, *source.signed_parts())
                info = BootstrapInfo(source.peer_host, source.peer_port, source.room)
                item = EmbeddingItem(info, feature.mm_position.get_num_embeds(), source.width, self._dtype)
                receiver.register(name, [item], fingerprint=digest)
            except (ValueError, msgspec.ValidationError, RuntimeError) as error:
                log.warning("pdfsm: %.200r has bad ec_transfer_params: %.300s", request.request_id, error)
                return False
            self._fetches[name] = _Fetch(time.monotonic(), self._model_id)
        self._fetches[name].users.add(request.request_id)
        return True

    def _poll(self, receiver: EmbeddingReceiver) -> None:
        for name, fetch in self._fetches.items():
            is_late = not fetch.is_over and time.monotonic() - fetch.since_s > ABSENT_AFTER_S
            if is_late and receiver.is_sender_absent(name):
                receiver.abort(name, "the encoder has stopped, or no longer has it")
        for event in receiver.poll():
            if isinstance(event, EmbeddingsReady | Failed):
                fetch = self._fetches[event.request_id]
                fetch.is_over = True
                if isinstance(event, Failed):
                    log.warning("pdfsm: %r is encoded here: %s", event.request_id, cause(event))
                else:
                    fetch.tensor = event.embeddings[0]
                    log.debug("pdfsm: %r came from its encoder", event.request_id)
                if not fetch.users:
                    del self._fetches[event.request_id]

    # In each worker.

    def start_save_caches(self, encoder_cache: dict[str, torch.Tensor], **kwargs: Any) -> None:
        if self._outbox is not None:
            self._outbox.open(self._get_connector_metadata().rooms)
            for identifier in list(self._outbox.unsent):
                if identifier in encoder_cache:
                    self._outbox.send(identifier, encoder_cache[identifier])

    def save_caches(self, encoder_cache: dict[str, torch.Tensor], mm_hash: str, **kwargs: Any) -> None:
        if self._outbox is not None:
            self._outbox.send(mm_hash, encoder_cache[mm_hash])

    def start_load_caches(self, encoder_cache: dict[str, torch.Tensor], **kwargs: Any) -> None:
        step = self._get_connector_metadata()
        for identifier, data in step.tensors.items():
            rows = torch.frombuffer(bytearray(data), dtype=self._dtype).view(step.rows[identifier], -1)
            encoder_cache[identifier] = rows.to(self._vllm_config.device_config.device)


def _is_first_worker() -> bool:
    return bool(get_tp_group().rank_in_group == get_pp_group().rank_in_group == 0)


class _Outbox:
    """An encoder with nothing to encode takes no step, so a thread polls."""

    def __init__(self, sender: EmbeddingSender) -> None:
        self.unsent: dict[str, list[str]] = {}
        """By identifier: the requests that wait for the item to be encoded."""
        self._sender, self._lock, self._is_closed = sender, threading.Lock(), False
        threading.Thread(target=self._run, name="pdfsm-encoder", daemon=True).start()

    def set_model_id(self, model_id: str, is_stale: bool) -> None:
        with self._lock:
            self._sender.set_model_id(model_id)
            for request_id in itertools.chain(*self.unsent.values()) if is_stale else ():
                self._sender.abort(request_id, STALE)

    def open(self, rooms: list[tuple[int, str, str]]) -> None:
        with self._lock:
            for room, identifier, digest in rooms:
                self._sender.register(f"{identifier}/{room}", room, fingerprint=digest)
                self.unsent.setdefault(identifier, []).append(f"{identifier}/{room}")

    def send(self, identifier: str, tensor: torch.Tensor) -> None:
        with self._lock:
            for request_id in self.unsent.pop(identifier, ()):
                self._sender.send(request_id, tensor)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._sender.close()

    def _run(self) -> None:
        while not self._is_closed:
            self._sender.wait(_POLL_INTERVAL_S)
            with self._lock:
                for event in () if self._is_closed else self._sender.poll():
                    identifier = event.request_id.rpartition("/")[0]
                    if isinstance(event, Failed) and event.request_id in self.unsent.get(identifier, ()):
                        self.unsent[identifier].remove(event.request_id)
                        if not self.unsent[identifier]:
                            del self.unsent[identifier]
