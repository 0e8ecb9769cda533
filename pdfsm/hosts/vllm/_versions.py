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
Kind = Literal["full", "window", "state", "ring"]
# By exact name, since subclasses keep other tokens. Until 0.34 the spec tells, and from 0.35 the manager.
_KINDS: dict[str, Kind] = {
    "FullAttentionSpec": "full",
    "MLAAttentionSpec": "full",
    "FullAttentionManager": "full",
    "SlidingWindowSpec": "window",
    "SlidingWindowMLASpec": "window",
    "SlidingWindowManager": "window",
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
    """How many computed tokens a request keeps, or 0 for all."""
    speculative_blocks: int
    is_prefix_cached: bool
    is_dcp_sharded: bool


@contextlib.contextmanager
def checked_imports() -> Iterator[None]:
    version = importlib.import_module("vllm").__version__
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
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
        is_window = _KINDS[name] == "window"
        window = policy.sliding_window - 1 + policy.extra_retained_tokens if is_window else 0
        spare = policy.num_speculative_blocks if _KINDS[name] == "state" else 0
        flags = about.prefix_cacheable, about.dcp_sharded
        groups.append(CacheGroup(index, _KINDS[name], specs, about.block_size, window, spare, *flags))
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


def tells_of_sleep(connector_base: type) -> bool:
    """From 0.33."""
    return hasattr(connector_base, "unregister_kv_caches")


def holds_blocks_for_drafts(connector_base: type) -> bool:
    """Whether a freed block is reused only after the draft's pass too, and not just the model's."""
    return hasattr(connector_base, "has_unordered_loads")
