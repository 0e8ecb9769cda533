"""pdfsm's series on an engine's own `/metrics`, made with the engine's classes and labels.

An endpoint lives in a worker, and `/metrics` in another process. So a rank hands plain `Figures` to the
engine, which carries them over.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from pdfsm._events import FailureReason
from pdfsm.observe.counts import BUCKETS_S
from pdfsm.observe.trace_rows import PHASES

Figures: TypeAlias = dict[str, list[float]]
"""What was observed since the last report. `key` makes the keys, and `parts` takes them apart."""
NO_CARRIER = "none"
_SEPARATOR = "\t"  # No label value has one.


class _Family(NamedTuple):
    kind: str
    text: str
    labels: Mapping[str, Sequence[str]] = MappingProxyType({})
    """With the values whose series exist from the start, so that their first increase shows."""


_CARRIER = {"carrier": [NO_CARRIER]}
_OUTCOME = {"outcome": ["done", "cancelled", "expired", "failed"]}
_FAMILIES = {
    "transfers": _Family("counter", "KV transfers that ended.", _OUTCOME | _CARRIER),
    "bytes": _Family("counter", "KV bytes moved.", _CARRIER),
    "transfer_seconds": _Family(
        "histogram", "From ready or allocated pages to the transfer's end.", _CARRIER
    ),
    "failures": _Family("counter", "Failed transfers.", {"reason": [each.value for each in FailureReason]}),
    "phase_seconds": _Family("counter", "Where ended requests spent their time.", {"phase": PHASES}),
    "requests": _Family("gauge", "Live requests."),
    "oldest_request_seconds": _Family("gauge", "Age of the oldest live request."),
    "healthy": _Family("gauge", "1 while the endpoint's threads and its group work."),
    "peers": _Family("gauge", "Links to ranks of the other side.", {"carrier": []}),
    "model_info": _Family("gauge", "1 for the model id that new requests take.", {"model_id": []}),
}
_METHODS = {"counter": "inc", "histogram": "observe", "gauge": "set"}


def key(family: str, direction: str, *labels: str) -> str:
    return _SEPARATOR.join((family, direction, *labels))


def parts(name: str) -> list[str]:
    return name.split(_SEPARATOR)


class Metrics:
    def __init__(
        self,
        prefix: str,
        counter: Callable[..., Any],
        histogram: Callable[..., Any],
        gauge: Callable[..., Any],
        labels: Sequence[str],
    ) -> None:
        kinds: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
            "counter": (counter, {}),
            "histogram": (histogram, {"buckets": BUCKETS_S}),
            "gauge": (gauge, {"multiprocess_mode": "mostrecent"}),
        }
        self._metrics = {
            name: kinds[each.kind][0](
                name=f"{prefix}:pdfsm_{name}",
                documentation=each.text,
                labelnames=[*labels, "direction", *each.labels],
                **kinds[each.kind][1],
            )
            for name, each in _FAMILIES.items()
        }

    def observer(self, *label_values: object) -> Callable[[Mapping[str, Sequence[float]]], None]:
        observers: dict[str, Callable[[float], None]] = {}

        def observer_of(name: str) -> Callable[[float], None]:
            if name not in observers:
                family, *labels = parts(name)
                series = self._metrics[family].labels(*label_values, *labels)
                observers[name] = getattr(series, _METHODS[_FAMILIES[family].kind])
            return observers[name]

        def observe(figures: Mapping[str, Sequence[float]]) -> None:
            for name, values in figures.items():
                for value in values:
                    observer_of(name)(value)

        for family, each in _FAMILIES.items():
            for labels in itertools.product(*each.labels.values()) if each.kind != "gauge" else ():
                observer_of(key(family, "send", *labels))
                observer_of(key(family, "load", *labels))
        return observe
