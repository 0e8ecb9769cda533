"""In vLLM's scheduler: the prompt's logprobs and routed experts, which only a pass over the prompt gives.

vLLM loads no KV for a request that asks for them. So prefill's answer carries them, decode's request stops
asking, and they join the output of its first token. If no load vouches for them, the request asks again.
"""

from __future__ import annotations

import base64
import copy
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import numpy as np
import torch

from pdfsm.engine.fingerprint import digest
from pdfsm.engine.hooks import wrap
from pdfsm.hosts.vllm import _versions
from pdfsm.hosts.vllm._engine import Engine

OUTPUTS = "remote_prompt_outputs"
_MAX_BYTES = 32 << 20


@attrs.frozen
class _Wishes:
    top_logprobs: int | None
    experts_from: int | None


@attrs.frozen
class _Taken:
    request: Any
    asked: Any
    """Its own sampling parameters."""
    logprobs: list[torch.Tensor]
    """Token ids, logprobs and ranks."""
    experts: bytes
    experts_tokens: int


class PromptOutputs:
    def __init__(self, engine: Engine, scheduler: Any) -> None:
        self._engine, self._taken, self._unloaded = engine, dict[str, _Taken](), set[str]()
        self.output: Any = None
        """The model's, while vLLM works through it."""
        if scheduler is not None:
            wrap(scheduler, "update_from_output", self._completing)

    def params(self, request: Any, num_tokens: int) -> dict[str, Any]:
        """On prefill, as the request ends with its first token."""
        output, wishes = self.output, self._wishes(request, num_tokens)
        if wishes is None or output is None or request.num_output_tokens != 1:
            return {}
        parts: dict[str, Any] = {}
        if wishes.top_logprobs is not None:
            if (tensors := output.prompt_logprobs_dict.get(request.request_id)) is None:
                return {}
            ids, logprobs = (each[:, : wishes.top_logprobs + 1] for each in tensors[:2])
            parts = {"ids": ids.int(), "logprobs": logprobs.float(), "ranks": tensors[2].int()}
        if wishes.experts_from is not None:
            routed = (output.aux_output_connector_output or {}).get(request.request_id)
            if routed is None or routed.token_start != wishes.experts_from:
                return {}
            parts["experts"] = routed.rows[: num_tokens - routed.token_start]
        if sum(each.nbytes for each in parts.values()) > _MAX_BYTES:
            return {}
        texts = {name: base64.b64encode(np.asarray(each).tobytes()).decode() for name, each in parts.items()}
        return {OUTPUTS: {"of": self._mark(request, num_tokens, wishes), **texts}}

    def take(self, request: Any, num_tokens: int) -> None:
        """On decode, as the request arrives. Those of another prompt, or of other wishes, are passed over."""
        given = request.kv_transfer_params.get(OUTPUTS)
        if not isinstance(given, dict) or (wishes := self._wishes(request, num_tokens)) is None:
            return
        if given.get("of") != self._mark(request, num_tokens, wishes):
            return
        sampling, logprobs, experts, experts_tokens = copy.copy(request.sampling_params), [], b"", 0
        try:
            if wishes.top_logprobs is not None:
                logprobs = self._read_logprobs(given, num_tokens - 1, wishes.top_logprobs + 1)
                sampling.prompt_logprobs, sampling.skip_reading_prefix_cache = None, False
            if wishes.experts_from is not None:
                experts, experts_tokens = base64.b64decode(given["experts"]), num_tokens - wishes.experts_from
                sampling.routed_experts_prompt_start = num_tokens
        except (KeyError, TypeError, ValueError) as error:
            _versions.log.warning("pdfsm: %.200r has bad %s: %.300r", request.request_id, OUTPUTS, error)
            return
        taken = _Taken(request, request.sampling_params, logprobs, experts, experts_tokens)
        self._taken[request.request_id] = taken
        _versions.set_sampling(request, sampling)

    def must_wait(self, request: Any) -> bool:
        """When it gets no load. vLLM has looked in its prefix cache already, and must look again."""
        if request.request_id in self._taken and not request.num_preemptions:
            self._unloaded.add(request.request_id)
        return request.request_id in self._unloaded

    def give_back(self, failed: Iterable[str] = ()) -> None:
        """Outside of vLLM's scheduling. The requests without a load, or with one that failed, ask again."""
        for name in self._unloaded.union(failed):
            if (taken := self._taken.pop(name, None)) is not None:
                _versions.set_sampling(taken.request, taken.asked)
        self._unloaded.clear()

    def forget(self, request: Any) -> None:
        self._taken.pop(request.request_id, None)

    def _wishes(self, request: Any, num_tokens: int) -> _Wishes | None:
        """None if it has none, or any that cannot be met."""
        if (sampling := request.sampling_params) is None:
            return None
        top, start = sampling.prompt_logprobs, sampling.routed_experts_prompt_start
        wants_experts = self._engine.returns_experts and start < num_tokens
        if top is None and (not wants_experts or _versions.needs_whole_prompt(request)):
            return None
        if top is not None and (top < 0 or num_tokens < max(2, request.num_prompt_tokens)):
            return None
        if wants_experts and not _versions.loads_up_to_experts():
            return None
        if any(getattr(sampling, name, None) is not None for name in _versions.OTHER_PROMPT_SCORES):
            return None
        return _Wishes(top, start if wants_experts else None)

    def _mark(self, request: Any, num_tokens: int, wishes: _Wishes) -> str:
        config = self._engine.vllm_config
        form = config.model_config.logprobs_mode, getattr(config.aux_output_config, "compact_layers", False)
        return digest(
            [self._engine.fingerprint(request, num_tokens).hex(), *attrs.astuple(wishes), *form]
        ).hex()

    def _read_logprobs(self, given: dict[str, Any], rows: int, width: int) -> list[torch.Tensor]:
        def read(name: str, dtype: type, *shape: int) -> torch.Tensor:
            return torch.from_numpy(np.frombuffer(base64.b64decode(given[name]), dtype).reshape(shape).copy())

        ids = read("ids", np.int32, rows, width)
        # The HTTP server looks each one up, in a task that serves all requests.
        if ids.min() < 0 or ids.max() >= self._engine.vllm_config.model_config.get_vocab_size():
            raise ValueError("a token id lies outside the vocabulary")
        return [ids, read("logprobs", np.float32, rows, width), read("ranks", np.int32, rows)]

    def _completing(self, update: Callable[..., Any], scheduler_output: Any, output: Any) -> Any:
        names = self._taken.keys() & output.req_ids if self._taken and output.sampled_token_ids else ()
        for name in names:
            if self._taken[name].request.num_output_tokens:
                del self._taken[name]
            elif len(output.sampled_token_ids[output.req_ids.index(name)]):
                _add(self._taken[name], name, output)
        self.output = output
        try:
            return update(scheduler_output, output)
        finally:
            self.output = None


def _add(taken: _Taken, name: str, output: Any) -> None:
    from vllm.v1.outputs import LogprobsTensors

    if taken.logprobs:
        output.prompt_logprobs_dict = {**output.prompt_logprobs_dict, name: LogprobsTensors(*taken.logprobs)}
    if taken.experts_tokens and (own := (output.aux_output_connector_output or {}).get(name)) is not None:
        try:
            rows = np.frombuffer(taken.experts, own.rows.dtype).reshape(
                taken.experts_tokens, *own.rows.shape[1:]
            )
        except ValueError as error:  # Only a client that has edited them gets here.
            _versions.log.warning("pdfsm: %.200r has bad %s: %.300r", name, OUTPUTS, error)
        else:
            own.token_start, own.rows = own.token_start - len(rows), np.concatenate([rows, own.rows])
