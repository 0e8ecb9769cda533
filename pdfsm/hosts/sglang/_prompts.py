"""A request's fingerprint. SGLang's own names for media and adapters will not do.

It hashes an image together with the model's path, and draws a random id for each adapter that it loads.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from sglang.srt.managers.req_types import MM_PAD_SHIFT_VALUE

from pdfsm.engine.fingerprint import adapter_in_memory, adapter_on_disk, digest, fingerprint
from pdfsm.engine.hooks import wrap
from pdfsm.hosts.sglang._plugin import ENGINE

_MEDIA = "pdfsm_media"


def note_media(request: Any, tokenized: Any) -> None:
    """In the tokenizer's process, which alone has the media as the client gave them."""
    media = [getattr(request, f"{kind}_data", None) or None for kind in ("image", "video", "audio")]
    if any(media):
        sampling = tokenized.sampling_params
        sampling.custom_params = {**(sampling.custom_params or {}), _MEDIA: digest(media).hex()}


def prompts_of(runner: Any) -> Prompts:
    """They outlast a switch of roles, as the adapters do."""
    if not hasattr(runner, "pdfsm_prompts"):
        runner.pdfsm_prompts = Prompts(getattr(runner, "lora_manager", None))
    prompts: Prompts = runner.pdfsm_prompts
    return prompts


class Prompts:
    def __init__(self, adapters: Any) -> None:
        """`adapters` is SGLang's LoRA manager, or None."""
        self._adapters, self._contents = adapters, dict[str, str]()
        if adapters is not None:
            for ref in adapters.lora_refs.values():
                self._contents[ref.lora_id] = adapter_on_disk(ref.lora_name, ref.lora_path)
            wrap(adapters, "load_lora_adapter", self._from_disk)
            wrap(adapters, "load_lora_adapter_from_tensors", self._from_tensors)
            wrap(adapters, "unload_lora_adapter", self._unload)

    def fingerprint(self, req: Any) -> bytes:
        """A retracted request is prefilled again, with all of its output but the last token."""
        given = (req.sampling_params.custom_params or {}).get(_MEDIA)
        # A gateway that prepares the media itself gives decode only their placeholders.
        prompt = req.origin_input_ids_unpadded if given is None else req.origin_input_ids
        ids = np.concatenate([np.asarray(each, np.int64) for each in (prompt, req.output_ids[:-1])])
        np.minimum(ids, MM_PAD_SHIFT_VALUE, out=ids)  # Above it stand parts of SGLang's own hashes.
        media: list[object] = [] if given is None else [given]
        if req.input_embeds is not None:
            media.append(np.asarray(req.input_embeds, np.float32))
        if (overrides := req.positional_embed_overrides) is not None:
            media.append((overrides.positions, overrides.embeds))
        if req.bidir_prefix_len >= 0:
            media.append(req.bidir_prefix_len)
        adapter = self._contents.get(req.lora_id, req.lora_id or "")
        # No other engine has been shown to apply an adapter as SGLang does.
        return fingerprint(ids, adapter and f"{ENGINE} {adapter}", media)

    def adapter_name(self, lora_id: str | None) -> str | None:
        ref = self._adapters.lora_refs.get(lora_id) if self._adapters is not None else None
        return None if ref is None else str(ref.lora_name)

    def _from_disk(self, load: Callable[[Any], Any], lora_ref: Any) -> Any:
        if (result := load(lora_ref)).success:
            self._contents[lora_ref.lora_id] = adapter_on_disk(lora_ref.lora_name, lora_ref.lora_path)
        return result

    def _from_tensors(
        self,
        load: Callable[..., Any],
        lora_ref: Any,
        tensors: Any,
        config_dict: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        contents = adapter_in_memory(tensors.items(), config_dict)
        if (result := load(lora_ref, tensors, config_dict, *args, **kwargs)).success:
            self._contents[lora_ref.lora_id] = contents
        return result

    def _unload(self, unload: Callable[[Any], Any], lora_ref: Any) -> Any:
        if (result := unload(lora_ref)).success:
            self._contents.pop(lora_ref.lora_id, None)
        return result
