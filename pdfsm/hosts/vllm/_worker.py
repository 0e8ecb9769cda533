"""The connector's half in each of vLLM's workers: orders go to the endpoints, and events come back."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import attrs

from pdfsm._config import Config
from pdfsm._events import FINAL_EVENTS, Event, Failed, FailureReason
from pdfsm.hosts.vllm._orders import Orders
from pdfsm.kv.cache import KVCache
from pdfsm.kv.endpoints import KVReceiver, KVSender

_log = logging.getLogger("vllm.pdfsm")
# Each DP engine serves its own bootstrap, and its responses say where.
_SETTINGS = attrs.fields_dict(Config).keys() - {"bootstrap", "dp_rank", "dp_size"}
# Prefill has finished before decode hears of a request, so a claim is only a proxy's hop away.
_CLAIM_TIMEOUT_S = 60.0
_ROUTINE = (FailureReason.ABORTED, FailureReason.PEER_ABORTED)


def read_config(vllm_config: Any) -> Config:
    given = vllm_config.kv_transfer_config.kv_connector_extra_config
    if unknown := given.keys() - _SETTINGS:
        known = ", ".join(sorted(_SETTINGS))
        raise ValueError(f"kv_connector_extra_config has no setting {min(unknown)!r}; it has {known}")
    defaults = {
        "host": os.environ.get("VLLM_HOST_IP") or "127.0.0.1",
        "port": 0,
        "secret": os.environ.get("PDFSM_SECRET") or None,
        "claim_timeout_s": _CLAIM_TIMEOUT_S,
    }
    config = Config(**(defaults | given))
    return attrs.evolve(
        config, port=config.port and config.port + vllm_config.parallel_config.data_parallel_index
    )


class WorkerHalf:
    """All ranks get the same orders at the same step, and poll once per step, as a group must."""

    def __init__(self, cache: KVCache, pages_per_block: int, config: Config, group: Any, roles: Any) -> None:
        self._pages_per_block = pages_per_block
        with contextlib.ExitStack() as stack:
            self.sender = (
                stack.enter_context(KVSender(cache, config, group)) if roles.is_kv_producer else None
            )
            self.receiver = (
                stack.enter_context(KVReceiver(cache, config, group)) if roles.is_kv_consumer else None
            )
            self._endpoints = stack.pop_all()
        # From transfer to request, for those whose blocks vLLM holds until it hears from us.
        self._sending: dict[str, str] = {}
        self._loading: dict[str, str] = {}
        self._claimed: set[str] = set()

    def send(self, orders: Orders) -> None:
        for send in orders.sends:
            assert self.sender is not None
            self._sending[send.transfer_id] = send.request_id
            self.sender.register(send.transfer_id, send.room, fingerprint=send.fingerprint)
            self.sender.send(send.transfer_id, self._pages(send.blocks), send.num_tokens)

    def receive(self, orders: Orders) -> None:
        if self.receiver is None:
            return
        for claim in orders.claims:
            self._claimed.add(claim.transfer_id)
            self.receiver.register(claim.transfer_id, claim.info, fingerprint=claim.fingerprint)
        for load in orders.loads:
            self._loading[load.transfer_id] = load.request_id
            pages = self._pages(load.blocks)
            self.receiver.receive(load.transfer_id, pages, load.num_tokens, prefix_tokens=load.prefix_tokens)
        for abort in orders.aborts:
            self.receiver.abort(abort.transfer_id, abort.detail)

    def poll(self) -> tuple[set[str], set[str], set[str]]:
        """The requests whose sends ended, those whose loads ended, and those of the loads that failed."""
        sent = {self._sending.pop(event.request_id) for event in _endings(self.sender)}
        loaded = set()
        for event in _endings(self.receiver):
            self._claimed.remove(event.request_id)
            if not isinstance(event, Failed):
                loaded.add(self._loading.pop(event.request_id))
        # This includes a claim that had failed before vLLM found blocks for it.
        failed = {self._loading.pop(each) for each in self._loading.keys() - self._claimed}
        return sent, loaded | failed, failed

    def close(self) -> None:
        self._endpoints.close()

    def _pages(self, blocks: list[int]) -> list[int]:
        split = self._pages_per_block
        return blocks if split == 1 else [block * split + part for block in blocks for part in range(split)]


def _endings(endpoint: KVSender | KVReceiver | None) -> Iterator[Event]:
    for event in endpoint.poll() if endpoint else ():
        if isinstance(event, Failed):
            level = logging.DEBUG if event.reason in _ROUTINE else logging.WARNING
            _log.log(level, "pdfsm: %r failed (%s): %s", event.request_id, event.reason.value, event.detail)
        if isinstance(event, FINAL_EVENTS):
            yield event
