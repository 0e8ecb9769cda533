"""How a cache stores its numbers: the format, and for a quantized one its scales."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from pdfsm.engine.model_settings import short_digest


class KVFormat(NamedTuple):
    name: str
    scales: Sequence[Sequence[float]] | None = None
    """For each layer of this rank, if the cache is quantized."""
    are_overridden: bool = False
    """The scales come from elsewhere than the checkpoint, and are those of all ranks."""

    def parts(self, checkpoint_has_scales: bool) -> dict[str, str]:
        if self.scales is None:
            return {"kv": self.name}
        values = {f"{value:.7g}" for layer in self.scales for value in layer} or {"1"}
        if len(values) == 1:
            return {"kv": self.name, "kv_scales": values.pop()}
        # The weights' digest covers those of a checkpoint, also on other ranks and stages.
        are_covered = checkpoint_has_scales and not self.are_overridden
        return {"kv": self.name, "kv_scales": "checkpoint" if are_covered else short_digest(self.scales)}


class LayerScales:
    """For SGLang and TokenSpeed, whose attention layers have a `k_scale` and a `v_scale`."""

    def __init__(self, dtype: torch.dtype | None, model: torch.nn.Module, scales_file: str | None) -> None:
        self._name, self._model = str(dtype).removeprefix("torch."), model
        self._is_quantized = dtype is not None and dtype.itemsize == 1
        # The engine goes on without the file if it cannot use it.
        is_used = self._is_quantized and self._scales()
        self._from_file = _read_scales(scales_file) if scales_file and is_used else None

    def __call__(self) -> KVFormat:
        if self._from_file is not None:
            return KVFormat(self._name, self._from_file, are_overridden=True)
        return KVFormat(self._name, self._scales() if self._is_quantized else None)

    def _scales(self) -> list[list[float]]:
        pairs = (
            [getattr(each, name, None) for name in ("k_scale", "v_scale")] for each in self._model.modules()
        )
        return [
            [value for scale in pair for value in torch.as_tensor(scale).flatten().tolist()]
            for pair in pairs
            if not any(scale is None for scale in pair)
        ]


def _read_scales(path: str) -> list[tuple[float, ...]] | None:
    """Ranks with equal scales count as one, so that the parallel shape does not show."""
    try:
        by_rank = json.loads(Path(path).read_bytes())["kv_cache"]["scaling_factor"]
        ranks = [by_rank[rank] for rank in sorted(by_rank, key=int)]
        return list(dict.fromkeys(tuple(each[layer] for layer in sorted(each, key=int)) for each in ranks))
    except (OSError, ValueError, LookupError, TypeError):
        return None
