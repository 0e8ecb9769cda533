"""How transfers end, counted and logged alike in every engine."""

from __future__ import annotations

import collections
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from pdfsm._events import FINAL_EVENTS, Event, Failed, FailureReason
from pdfsm.kv.endpoints import KVReceiver, KVSender
from pdfsm.observe.counts import BUCKETS_S
from pdfsm.observe.escaping import escaped

Direction: TypeAlias = Literal["send", "load"]
Figures: TypeAlias = dict[str, list[float]]
"""By names like `send bytes`, `load seconds` and `load failed`."""

# As an abort's detail, each tells the other engine too what has happened.
CANCELLED = "its engine cancelled it"
EXPIRED = "no decode asked for it in time"
GONE = "the engine that computed it has stopped, or has freed its blocks"
ABSENT_AFTER_S = 1.0
"""Before `GONE`. Long enough for a sender that has just restarted to be looked up again."""
_OUTCOMES = ("done", "cancelled", "expired", "failed")
_log = logging.getLogger("pdfsm")


def is_final(event: Event) -> bool:
    return isinstance(event, FINAL_EVENTS)


def was_aborted_with(event: Event, detail: str) -> bool:
    """On either side."""
    aborts = FailureReason.ABORTED, FailureReason.PEER_ABORTED
    return isinstance(event, Failed) and event.reason in aborts and event.detail.endswith(detail)


def cause(failure: Failed) -> str:
    """Safe to log, though a peer wrote it."""
    return escaped(failure.detail)


class Tally:
    """One rank's endings since the last `take`. Every rank counts bytes, and one the requests."""

    def __init__(self, counts_requests: bool) -> None:
        self._counts_requests = counts_requests
        self._figures: Figures = collections.defaultdict(list)

    def add(
        self,
        endpoint: KVSender | KVReceiver,
        event: Event,
        name: str,
        since_s: float | None,
        is_wanted: bool = True,
    ) -> None:
        """`name` is the engine's for the request. `since_s` is when its pages were ready, or allocated."""
        direction: Direction = "send" if isinstance(endpoint, KVSender) else "load"
        if (story := endpoint.story(event.request_id)) is not None:
            self._figures[f"{direction} bytes"].append(story.moved_bytes)
        if not self._counts_requests:
            return
        outcome = _outcome(event, is_wanted)
        self._figures[f"{direction} {outcome}"].append(1)
        if isinstance(event, Failed):
            level = logging.DEBUG if outcome == "cancelled" else logging.WARNING
            text = "pdfsm: the KV %s of request %r ended as %s (%s): %s"
            _log.log(level, text, direction, name, outcome, event.reason.value, cause(event))
        elif since_s is not None:
            self._figures[f"{direction} seconds"].append(time.monotonic() - since_s)

    def take(self) -> Figures:
        figures, self._figures = dict(self._figures), collections.defaultdict(list)
        return figures


class Metrics:
    """The figures as Prometheus metrics, made with the engine's own classes and labels."""

    def __init__(
        self, prefix: str, counter: Callable[..., Any], histogram: Callable[..., Any], labels: Sequence[str]
    ) -> None:
        labels = [*labels, "direction"]
        self._transfers = counter(
            name=f"{prefix}:pdfsm_transfers",
            documentation="KV transfers that ended.",
            labelnames=[*labels, "outcome"],
        )
        self._bytes = counter(
            name=f"{prefix}:pdfsm_bytes", documentation="KV bytes moved.", labelnames=labels
        )
        self._seconds = histogram(
            name=f"{prefix}:pdfsm_transfer_seconds",
            documentation="Time from the pages' being ready, or allocated, to the end of their transfer.",
            labelnames=labels,
            buckets=BUCKETS_S,
        )

    def observer(self, *label_values: object) -> Callable[[Mapping[str, Sequence[float]]], None]:
        """Every series starts at zero now."""
        observers: dict[str, Callable[[float], None]] = {}
        for direction in "send", "load":
            observers[f"{direction} bytes"] = self._bytes.labels(*label_values, direction).inc
            observers[f"{direction} seconds"] = self._seconds.labels(*label_values, direction).observe
            for outcome in _OUTCOMES:
                observers[f"{direction} {outcome}"] = self._transfers.labels(
                    *label_values, direction, outcome
                ).inc

        def observe(figures: Mapping[str, Sequence[float]]) -> None:
            for name, values in figures.items():
                for value in values:
                    observers[name](value)

        return observe


def _outcome(event: Event, is_wanted: bool) -> str:
    if not isinstance(event, Failed):
        return "done"
    if event.reason is FailureReason.ABORTED and was_aborted_with(event, EXPIRED):
        return "expired"
    return "cancelled" if was_aborted_with(event, "") and not is_wanted else "failed"
