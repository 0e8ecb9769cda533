"""In vLLM's scheduler: the token that prefill sampled, from which SGLang's decode goes on."""

from __future__ import annotations

from typing import Any

from pdfsm import FirstToken


def first_token(request: Any, output: Any, cached_tokens: int, max_top_logprobs: int) -> FirstToken | None:
    """A request that ends has its tokens but not their logprobs, which only the step's `output` holds."""
    if not (tokens := request.output_token_ids):
        return None
    wanted = request.sampling_params.num_logprobs
    if wanted is None or len(tokens) > 1 or output is None or output.logprobs is None:
        return FirstToken(tokens[0], cached_tokens=cached_tokens)
    row = output.logprobs.slice_request(output.req_ids.index(request.request_id), 1)
    # The sampled token comes first, and then as many of the best as any request of the step wants.
    stop = 1 + min(max_top_logprobs, max(0, wanted))
    own, *best = zip(row.logprob_token_ids[0][:stop], row.logprobs[0][:stop], strict=True)
    return FirstToken(tokens[0], logprob=own[1], top_logprobs=best, cached_tokens=cached_tokens)
