"""pdfsm's figures in vLLM's log line and on its `/metrics`."""

from __future__ import annotations

import collections
import statistics
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from pdfsm.engine.metrics import Figures, Metrics, parts


class PdfsmStats(KVConnectorStats):  # type: ignore[misc]
    def reset(self) -> None:
        self.data: Figures = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: PdfsmStats) -> PdfsmStats:
        for name, values in other.data.items():
            self.data.setdefault(name, []).extend(values)
        return self

    def reduce(self) -> dict[str, float]:
        line, times = (
            collections.defaultdict[str, float](int),
            collections.defaultdict[str, list[float]](list),
        )
        for name, values in sorted(self.data.items()):
            family, direction, *labels = parts(name)
            if family == "bytes":
                line[f"pdfsm {direction} MiB"] += round(sum(values) / (1 << 20), 1)
            elif family == "transfer_seconds":
                times[f"pdfsm {direction} median ms"] += values
            elif family == "transfers":
                line[f"pdfsm {direction}s {labels[0]}"] += len(values)
        return {**line, **{name: round(1e3 * statistics.median(each), 1) for name, each in times.items()}}


class PdfsmPromMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        metrics = Metrics("vllm", self._counter_cls, self._histogram_cls, self._gauge_cls, self._labelnames)
        self._observers = {
            engine: metrics.observer(*values) for engine, values in self.per_engine_labelvalues.items()
        }

    def observe(self, transfer_stats_data: Figures, engine_idx: int = 0) -> None:
        self._observers[engine_idx](transfer_stats_data)
