"""The connector's half in vLLM's scheduler: it turns `kv_transfer_params` and blocks into orders."""

from __future__ import annotations

import array
import hashlib
import itertools
import logging
from typing import Any

from pdfsm._events import MAX_ROOM, BootstrapInfo
from pdfsm.hosts.vllm._orders import Abort, Claim, Load, Orders, Send

# Under "vllm", so that the lines appear in vLLM's log.
_log = logging.getLogger("vllm.pdfsm")
_MAX_NAME = 200


class SchedulerHalf:
    def __init__(self, vllm_config: Any) -> None:
        self.address: tuple[str, int] | None = None
        """Where this engine's workers serve bootstrap."""
        self._transfer = vllm_config.kv_transfer_config
        self._model = str(vllm_config.model_config.served_model_name)
        self._serial = itertools.count()
        self._orders = Orders()
        self._claims: dict[str, tuple[str, BootstrapInfo | None]] = {}
        self._claimed: set[BootstrapInfo | None] = set()
        self._without_blocks: set[str] = set()

    def take_orders(self) -> Orders:
        orders, self._orders = self._orders, Orders()
        return orders

    def claim(self, request: Any) -> None:
        """Claims on arrival, so that prefill waits for as long as the request queues, and no longer."""
        if not self._asks_for(request, "do_remote_prefill", self._transfer.is_kv_consumer, "kv_consumer"):
            return
        info = _source(request)
        if info is not None and info in self._claimed:
            return  # The samples of a request with n > 1 share one prefill, which can be fetched once.
        transfer_id = self._name_transfer(request)
        self._claims[request.request_id] = transfer_id, info
        self._without_blocks.add(request.request_id)
        if info is not None:
            self._claimed.add(info)
            # vLLM passes on a rejected request without its prompt, only to have it aborted.
            fingerprint = None if request.abort_immediately else self._fingerprint(request)
            self._orders.claims.append(Claim(transfer_id, info, fingerprint))

    def tokens_to_load(self, request: Any, cached_tokens: int) -> int:
        """A request loads once. After a preemption or a failed load, vLLM computes it here."""
        if request.request_id not in self._without_blocks:
            return 0
        missing: int = request.num_prompt_tokens - cached_tokens
        # vLLM computes the last token again in any case, to sample from it.
        return missing if missing > 1 else 0

    def load(self, request: Any, blocks: Any, tokens: int) -> None:
        request_id, total = request.request_id, request.num_prompt_tokens
        if request_id not in self._without_blocks:
            return
        self._without_blocks.remove(request_id)
        transfer_id, _ = self._claims[request_id]
        if tokens:
            table = blocks.get_block_ids()[0]
            self._orders.loads.append(Load(transfer_id, request_id, table, total, total - tokens))
        else:
            self._orders.aborts.append(Abort(transfer_id, "decode needs none of these tokens"))

    def withdraw(self, request: Any) -> None:
        """vLLM itself holds the blocks of a request that ends while loading, until the load is reported."""
        if (claim := self._claims.pop(request.request_id, None)) is not None:
            self._claimed.discard(claim[1])
            self._without_blocks.discard(request.request_id)
            self._orders.aborts.append(Abort(claim[0], "the request ended on decode"))

    def offer(self, request: Any, blocks: list[int]) -> dict[str, Any] | None:
        """Hands over a finished prefill, and returns the `kv_transfer_params` that lead decode to it."""
        if not self._asks_for(request, "do_remote_decode", self._transfer.is_kv_producer, "kv_producer"):
            return None
        request_id, total = request.request_id, request.num_prompt_tokens
        if str(request.get_finished_reason()) in ("abort", "error") or request.num_computed_tokens < total:
            return None
        assert self.address is not None
        transfer_id = self._name_transfer(request)
        room = _room(self._transfer.engine_id, transfer_id)
        self._orders.sends.append(
            Send(transfer_id, request_id, room, self._fingerprint(request), list(blocks), total)
        )
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self._transfer.engine_id,
            "remote_request_id": transfer_id,
            "remote_block_ids": [list(blocks)],  # Unused here, but proxies look for it.
            "remote_host": self.address[0],
            "remote_port": self.address[1],
        }

    def _asks_for(self, request: Any, flag: str, has_role: bool, role: str) -> bool:
        params = request.kv_transfer_params
        asks = isinstance(params, dict) and bool(params.get(flag))
        if asks and not has_role:
            _log.warning("pdfsm: %.200r sets %s, which needs kv_role=%s", request.request_id, flag, role)
        return asks and has_role

    def _name_transfer(self, request: Any) -> str:
        return f"{request.request_id[:_MAX_NAME]}/{next(self._serial)}"

    def _fingerprint(self, request: Any) -> bytes:
        adapter = request.lora_request.lora_name if request.lora_request else None
        digest = hashlib.sha256(ascii((self._model, adapter)).encode())
        digest.update(array.array("q", request.prompt_token_ids or ()))
        return digest.digest()


def _room(engine_id: str, transfer_id: str) -> int:
    """Derived from vLLM's usual fields, so that a proxy has nothing new to pass on."""
    digest = hashlib.sha256(ascii((engine_id, transfer_id)).encode()).digest()
    return int.from_bytes(digest[:8]) & MAX_ROOM


def _source(request: Any) -> BootstrapInfo | None:
    """`None` if the parameters are unusable. The load then fails, like any other that nobody serves."""
    params = request.kv_transfer_params
    try:
        for name in ("remote_engine_id", "remote_request_id"):
            if not isinstance(params.get(name), str):
                raise ValueError(f"{name} must be a string, not {params.get(name)!r}")
        room = _room(params["remote_engine_id"], params["remote_request_id"])
        return BootstrapInfo(params.get("remote_host"), params.get("remote_port"), room)
    except ValueError as error:
        _log.warning(
            "pdfsm: %.200r has bad kv_transfer_params: %.300s. Pass on those of prefill's response.",
            request.request_id,
            error,
        )
        return None
