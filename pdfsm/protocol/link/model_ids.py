"""Says how two model ids differ."""

from __future__ import annotations

_CURE = (
    "Load the same model with the same settings on both sides. If this pair is meant, "
    "give both sides one model_id, which in an engine is the variable PDFSM_MODEL_ID."
)


def difference(first: str | None, second: str | None, first_holder: str, second_holder: str) -> str:
    """Of two ids like `a=1,b=2`, it names the parts that differ."""
    ours, theirs = _parts(first), _parts(second)
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)] if ours and theirs else []
    what = f"the models differ in {' and '.join(names)}" if names else "the models differ"
    return f"{what}: {first_holder} has {_shown(first)}, and {second_holder} has {_shown(second)}. {_CURE}"


def _parts(model_id: str | None) -> dict[str, str]:
    parts = [each.partition("=") for each in (model_id or "").split(",")]
    return {name: value for name, _, value in parts} if all(sign for _, sign, _ in parts) else {}


def _shown(model_id: str | None) -> str:
    return "no model id" if model_id is None else f"the model id {model_id!r}"
