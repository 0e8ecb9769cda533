"""In vLLM's scheduler: the token that prefill sampled, from which SGLang's decode goes on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pdfsm import FirstToken
from pdfsm.engine.hooks import wrap


class FirstTokens:
    """A request that ends has its tokens but not their logprobs, which only the step's output holds."""

    def __init__(self, scheduler: Any, max_top_logprobs: int) -> None:
        self._max_top_logprobs = max_top_logprobs
        self._output: Any = None
        if scheduler is not None:
            wrap(scheduler, "update_from_output", self._holding_output)

    def of(self, request: Any, cached_tokens: int) -> FirstToken | None:
        if not (tokens := request.output_token_ids):
            return None
        output, wanted = self._output, request.sampling_params.num_logprobs
        if wanted is None or len(tokens) > 1 or output is None or output.logprobs is None:
            return FirstToken(tokens[0], cached_tokens=cached_tokens)
        row = output.logprobs.slice_request(output.req_ids.index(request.request_id), 1)
        # The sampled token comes first, and then as many of the best as any request of the step wants.
        stop = 1 + min(self._max_top_logprobs, max(0, wanted))
        own, *best = zip(row.logprob_token_ids[0][:stop], row.logprobs[0][:stop], strict=True)
        return FirstToken(tokens[0], logprob=own[1], top_logprobs=best, cached_tokens=cached_tokens)

    def _holding_output(self, update: Callable[..., Any], scheduler_output: Any, output: Any) -> Any:
        self._output = output
        try:
            return update(scheduler_output, output)
        finally:
            self._output = None
