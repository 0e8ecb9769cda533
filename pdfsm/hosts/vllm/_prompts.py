"""In vLLM's scheduler: a request's fingerprint. vLLM's own names for media and adapters will not do.

It hashes an image together with the model's path, and one adapter's name may stand for other weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pdfsm.engine.fingerprint import adapter_on_disk, digest, fingerprint
from pdfsm.engine.hooks import wrap

MEDIA = "remote_media"
"""In prefill's answer, for a decode that is given the prompt's tokens without its media."""
_DIGESTS = "pdfsm_digests"


def media_digest(request: Any, feature: Any) -> bytes:
    """Of what the encoder is given. It is kept on the request, since a feature takes no new attributes."""
    digests: dict[str, bytes] = vars(request).setdefault(_DIGESTS, {})
    if feature.identifier not in digests:
        # With a processor cache in shared memory, only the workers can read the tensors.
        is_here = feature.data is not None and "monotonic_id" not in feature.data
        content = {name: each.data for name, each in feature.data.items()} if is_here else feature.mm_hash
        # With an adapter in the vision tower, the identifier begins with that adapter's name.
        digests[feature.identifier] = digest(
            [feature.identifier.removesuffix(feature.mm_hash or ""), content]
        )
    return digests[feature.identifier]


def media_of(request: Any, num_tokens: int) -> str:
    """Names the media among the first so many tokens, if there are any."""
    media = [each for each in request.mm_features or () if each.mm_position.offset < num_tokens]
    if not media:
        return str(getattr(request, MEDIA, ""))
    return digest([(each.mm_position.offset, media_digest(request, each)) for each in media]).hex()


def take_media(request: Any, media: object) -> None:
    """The tokens of all images are alike, so the prefix cache has to be told that the KV is not."""
    if isinstance(media, str) and media and not request.mm_features:
        setattr(request, MEDIA, media)
        request.cache_salt = digest([request.cache_salt, media]).hex()
        request.block_hashes.clear()
        request.update_block_hashes()


class Prompts:
    def __init__(self, core: Any) -> None:
        """`core` is vLLM's engine core, or None in a worker."""
        self._adapters: dict[int, tuple[str, str]] = {}
        """By vLLM's number: the path, and what it held when vLLM loaded it."""
        if core is not None:
            wrap(core, "add_lora", self._add_adapter)
            wrap(core, "preprocess_add_request", _hash_media)

    def fingerprint(self, request: Any, num_tokens: int) -> bytes:
        """Of all that the KV of the first so many tokens depends on."""
        media: list[object] = [*filter(None, [media_of(request, num_tokens)])]
        if request.prompt_embeds is not None:
            media.append(request.prompt_embeds[:num_tokens])
        adapter = self._adapter(request.lora_request) if request.lora_request else ""
        return fingerprint(request.all_token_ids[:num_tokens], adapter, media)

    def _adapter(self, lora: Any) -> str:
        path, found = self._adapters.get(lora.lora_int_id, (None, ""))
        if path != lora.lora_path or lora.load_inplace:
            found = adapter_on_disk(lora.lora_name, lora.lora_path)
            self._adapters[lora.lora_int_id] = lora.lora_path, found
        return found

    def _add_adapter(self, add: Callable[[Any], bool], lora_request: Any) -> bool:
        result = add(lora_request)
        self._adapters.pop(lora_request.lora_int_id, None)
        self._adapter(lora_request)
        return result


def _hash_media(preprocess: Callable[..., tuple[Any, int]], *args: Any) -> tuple[Any, int]:
    """On vLLM's input thread, so that a large image does not hold up a step."""
    request, wave = preprocess(*args)
    for feature in request.mm_features or () if request.kv_transfer_params else ():
        media_digest(request, feature)
    return request, wave
