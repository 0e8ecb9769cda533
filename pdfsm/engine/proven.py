"""What has been shown to mean the same in vLLM and in SGLang. Anything else stays within one engine.

Equal weights and shapes do not show it: an engine may permute a head, or fold a scale into its keys.
"""

from __future__ import annotations

from pdfsm.engine.model_settings import shown

MODEL_TYPES = frozenset({"llama", "qwen3", "gemma2", "deepseek_v3"})
"""`tools/run mixed all` runs each of them."""


def engine_part(engine: str, model_type: object, kv_scales: str | None) -> dict[str, str]:
    """The part of a model id that keeps an unproven pair apart. `kv_scales` is that of the id."""
    if model_type not in MODEL_TYPES:
        return {"engine": f"{engine} ({shown(str(model_type))} is unproven across engines)"}
    if kv_scales not in (None, "1"):  # Some attention backends apply them, and others do not.
        return {"engine": f"{engine} (KV scales are unproven across engines)"}
    return {}
