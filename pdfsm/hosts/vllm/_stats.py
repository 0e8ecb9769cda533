"""pdfsm's figures in vLLM's log line and on its `/metrics`."""

from __future__ import annotations

import collections
import logging
import statistics
import time
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from pdfsm._events import Event, Failed, FailureReason
from pdfsm.hosts.vllm._versions import log
from pdfsm.kv.endpoints import KVReceiver, KVSender
from pdfsm.observe.counts import BUCKETS_S
from pdfsm.observe.escaping import escaped

_DIRECTIONS, _OUTCOMES = ("send", "load"), ("done", "cancelled", "expired", "failed")


class Tally:
    """One worker's endings since vLLM last asked. Every worker counts bytes, and one the requests."""

    def __init__(self, counts_requests: bool) -> None:
        self._counts_requests = counts_requests
        self._data: dict[str, list[float]] = collections.defaultdict(list)

    def add(
        self,
        direction: str,
        event: Event,
        endpoint: KVSender | KVReceiver,
        since_s: float | None,
        is_expired: bool = False,
        is_wanted: bool | None = None,
    ) -> None:
        outcome = "expired" if is_expired else _outcome(event, is_wanted)
        if (story := endpoint.story(event.request_id)) is not None:
            self._data[f"{direction} bytes"].append(story.moved_bytes)
        if not self._counts_requests:
            return
        self._data[f"{direction} {outcome}"].append(1)
        if isinstance(event, Failed):
            name, level = event.request_id.rpartition("/")[0], logging.DEBUG
            level = level if outcome == "cancelled" else logging.WARNING
            text = "pdfsm: the KV %s of request %r ended as %s (%s): %s"
            log.log(level, text, direction, name, outcome, event.reason.value, escaped(event.detail))
        elif since_s is not None:
            self._data[f"{direction} seconds"].append(time.monotonic() - since_s)

    def take(self) -> PdfsmStats | None:
        if not self._data:
            return None
        data, self._data = dict(self._data), collections.defaultdict(list)
        return PdfsmStats(data=data)


def _outcome(event: Event, is_wanted: bool | None) -> str:
    if not isinstance(event, Failed):
        return "done"
    is_abort = event.reason in (FailureReason.ABORTED, FailureReason.PEER_ABORTED)
    return "cancelled" if is_abort and not is_wanted else "failed"


class PdfsmStats(KVConnectorStats):  # type: ignore[misc]
    def reset(self) -> None:
        self.data: dict[str, list[float]] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: PdfsmStats) -> PdfsmStats:
        for name, values in other.data.items():
            self.data.setdefault(name, []).extend(values)
        return self

    def reduce(self) -> dict[str, float]:
        line: dict[str, float] = {}
        for name, values in sorted(self.data.items()):
            direction, what = name.split()
            if what == "bytes":
                line[f"pdfsm {direction} MiB"] = round(sum(values) / (1 << 20), 1)
            elif what == "seconds":
                line[f"pdfsm {direction} median ms"] = round(1e3 * statistics.median(values), 1)
            else:
                line[f"pdfsm {direction}s {what}"] = len(values)
        return line


class PdfsmPromMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        labels = [*self._labelnames, "direction"]
        transfers = self._counter_cls(
            name="vllm:pdfsm_transfers",
            documentation="KV transfers that ended.",
            labelnames=[*labels, "outcome"],
        )
        moved = self._counter_cls(name="vllm:pdfsm_bytes", documentation="KV bytes moved.", labelnames=labels)
        seconds = self._histogram_cls(
            name="vllm:pdfsm_transfer_seconds",
            documentation="Time from the blocks' being ready, or allocated, to the end of their transfer.",
            labelnames=labels,
            buckets=BUCKETS_S,
        )
        self._observers: dict[tuple[int, str], Any] = {}
        for engine, values in self.per_engine_labelvalues.items():
            for direction in _DIRECTIONS:
                self._observers[engine, f"{direction} bytes"] = moved.labels(*values, direction).inc
                self._observers[engine, f"{direction} seconds"] = seconds.labels(*values, direction).observe
                for outcome in _OUTCOMES:
                    counter = transfers.labels(*values, direction, outcome)
                    self._observers[engine, f"{direction} {outcome}"] = counter.inc

    def observe(self, transfer_stats_data: dict[str, list[float]], engine_idx: int = 0) -> None:
        for name, values in transfer_stats_data.items():
            for value in values:
                self._observers[engine_idx, name](value)
