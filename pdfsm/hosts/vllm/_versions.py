"""All that differs between vLLM's releases."""

from __future__ import annotations

import contextlib
import importlib
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import attrs

OLDEST, NEWEST = (0, 32), (0, 36)
OTHER_PROMPT_SCORES = ("prompt_logprob_token_ids", "prompt_logprob_start")
"""Sampling parameters of later releases."""
Kind = Literal["full", "window", "state", "ring"]
# By exact name, since subclasses keep other tokens. Until 0.34 the spec tells, and from 0.35 the manager.
_KINDS: dict[str, Kind] = {
    "FullAttentionSpec": "full",
    "MLAAttentionSpec": "full",
    "FullAttentionManager": "full",
    "SlidingWindowSpec": "window",
    "SlidingWindowMLASpec": "window",
    "SlidingWindowManager": "window",
    "DFlashSlidingWindowManager": "window",
    "ChunkedLocalAttentionSpec": "window",
    "ChunkedLocalAttentionManager": "window",
    "MambaSpec": "state",
    "MambaManager": "state",
    "CircularBufferSpec": "ring",
    "CircularBufferManager": "ring",
}
log = logging.getLogger("vllm.pdfsm")


@attrs.frozen
class CacheGroup:
    index: int
    kind: Kind
    specs: Mapping[str, Any]
    """By layer. A pipeline stage may have none."""
    block_size: int
    window: int
    """How many computed tokens a request keeps at most, or 0 for all."""
    is_chunked: bool
    """Its window does not slide, but starts anew whenever it is full."""
    speculative_blocks: int
    is_prefix_cached: bool
    is_dcp_sharded: bool

    def first_read(self, position: int) -> int:
        """The first token that the one at `position` attends to."""
        if self.is_chunked:
            return position - position % (self.window + 1)
        return max(0, position - self.window) if self.window else 0


def release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", importlib.import_module("vllm").__version__)[:2]))


@contextlib.contextmanager
def checked_imports() -> Iterator[None]:
    version, numbers = importlib.import_module("vllm").__version__, release()
    tested = "vLLM {}.{} to {}.{}".format(*OLDEST, *NEWEST)
    if (0, 1) < numbers < OLDEST:  # A build from source may call itself 0.1.
        raise ImportError(f"pdfsm needs {tested}, and this is vLLM {version}")
    if not OLDEST <= numbers <= NEWEST:
        log.warning("pdfsm is tested with %s, and this is vLLM %s", tested, version)
    try:
        yield
    except ImportError as error:
        raise ImportError(f"pdfsm cannot work with vLLM {version}: {error}. Install {tested}") from error


def cache_groups(kv_cache_config: Any) -> list[CacheGroup]:
    groups = []
    for index, group in enumerate(kv_cache_config.kv_cache_groups):
        if hasattr(group, "manager_config"):
            specs, about, policy = group.kv_cache_specs, group, group.manager_config.params
            name = group.manager_cls.__name__
        else:
            about = group.kv_cache_spec
            by_layer = getattr(about, "kv_cache_specs", {})
            specs = {layer: by_layer.get(layer, about) for layer in group.layer_names}
            policy = next(iter(by_layer.values()), about)
            name = type(policy).__name__
        if not group.enable_kv_transfer or name == "EncoderOnlyAttentionSpec":
            continue
        if name == "UniformTypeKVCacheSpecs":  # Of other stages' layers.
            continue
        if name not in _KINDS or group.host_resident:
            cure = "Try --disable-hybrid-kv-cache-manager, or use another connector"
            raise ValueError(f"pdfsm cannot move KV cache group {index}, which has a {name}. {cure}")
        window, is_chunked = 0, name.startswith("ChunkedLocal")
        if is_chunked:
            window = policy.attention_chunk_size - 1
        elif _KINDS[name] == "window":
            window = policy.sliding_window - 1 + policy.extra_retained_tokens
        spare = policy.num_speculative_blocks if _KINDS[name] == "state" else 0
        flags = about.prefix_cacheable, about.dcp_sharded
        groups.append(
            CacheGroup(index, _KINDS[name], specs, about.block_size, window, is_chunked, spare, *flags)
        )
    return groups


def tokens_that_drafts_rewrite(vllm_config: Any) -> int:
    """At the prompt's end, where a draft's KV depends on tokens that prefill only guessed."""
    if hasattr(vllm_config, "num_reprefillable_tokens"):
        return int(vllm_config.num_reprefillable_tokens)
    return max(0, int(vllm_config.num_prefill_lookahead_tokens) - 1)


def needs_whole_prompt(request: Any) -> bool:
    """As for prompt logprobs."""
    name = "skip_reading_external_kv"
    return bool(getattr(request, name) if hasattr(request, name) else request.skip_reading_prefix_cache)


def set_sampling(request: Any, sampling: Any) -> None:
    """A request works out once how much of the prefix cache its parameters let it read."""
    request.sampling_params = sampling
    name = (
        "prefix_cache_hit_limit"
        if hasattr(request, "prefix_cache_hit_limit")
        else "skip_reading_prefix_cache"
    )
    setattr(request, name, getattr(request, f"get_{name}")())


def loads_up_to_experts() -> bool:
    """Whether KV is loaded for the tokens before `routed_experts_prompt_start`."""
    return release() >= (0, 35)


def tells_of_sleep(connector_base: type) -> bool:
    """From 0.33."""
    return hasattr(connector_base, "unregister_kv_caches")


def holds_blocks_for_drafts(connector_base: type) -> bool:
    """Whether a freed block is reused only after the draft's pass too, and not just the model's."""
    return hasattr(connector_base, "has_unordered_loads")
