"""What has been shown to mean the same in vLLM and in SGLang. Anything else stays within one engine.

Equal weights and shapes do not show it: an engine may permute a head, or fold a scale into its keys.
"""

from __future__ import annotations

from collections.abc import Mapping

from pdfsm.engine.model_settings import shown

MODEL_TYPES = frozenset({
    "deepseek_v2", "deepseek_v3", "gemma2", "gemma3_text", "glm4", "llama", "mistral", "mixtral", "phi3",
    "qwen2", "qwen3", "qwen3_moe",
})  # fmt: skip
"""`tools/run mixed all` runs each of them."""


def bound_to_engine(kv_parts: Mapping[str, str], engine: str, model_type: object) -> dict[str, str]:
    """The parts of a model id, with the engine's name in those that are unproven."""
    parts = dict(kv_parts)
    if "kv_scales" in parts:  # Attention backends differ in whether they apply them, and in how they round.
        parts["kv_scales"] += f" (in {engine}; a quantized cache is unproven across engines)"
    if model_type not in MODEL_TYPES:
        parts["engine"] = f"{engine} ({shown(str(model_type))} is unproven across engines)"
    return parts
