"""Prometheus metrics, built at scrape time from the counts, the specs and the manager.

No label holds a request id, a room or an address, so the number of series is fixed by the specs.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeAlias

import attrs
import prometheus_client
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector

from pdfsm.observe.counts import BUCKETS_S, Counts
from pdfsm.observe.journal import Journal
from pdfsm.observe.tracing import TraceFile
from pdfsm.protocol.link.manager import Manager
from pdfsm.protocol.link.peer import Peer
from pdfsm.protocol.receive.manager import RecvManager
from pdfsm.wire.messages import printable

FAMILIES = {
    "requests": ("gauge", "Live requests, by state."),
    "requests_ended": ("counter", "Requests that ended, by final state."),
    "failures": ("counter", "Failed requests, by reason."),
    "request_seconds": ("histogram", "Time that ended requests spent in each state and phase."),
    "oldest_request_seconds": ("gauge", "Age of the oldest live request."),
    "transitions": ("counter", "Changes of state, in every lifecycle."),
    "moved_bytes": ("counter", "Bytes confirmed as written, or copied into place."),
    "dropped_messages": ("counter", "Control messages that were refused, by kind."),
    "ring_bytes": ("gauge", "The receiver's rings: free, used, or retired until a fence."),
    "fences": ("counter", "Rings or engines destroyed to stop writes that were never answered."),
    "peers": ("gauge", "Links to ranks of the other side, by path and by what carries its bytes."),
    "peers_lost": ("counter", "Links that ended without a goodbye, by signal."),
    "peer_silence_seconds": ("gauge", "How long the quietest peer has been silent."),
    "healthy": ("gauge", "1 while the rank's threads and its group work, and receivers can find a sender."),
    "model_info": ("gauge", "1, with the model id that new requests take as a label."),
    "trace_lost_rows": ("counter", "Trace rows that a slow or full disk cost."),
}
LOSSES = {"peer_timeout": "silent", "disconnected": "disconnected", "gap": "gap"}
"""The signals that end a link without a goodbye, and their labels."""
_DROPS = ("foreign", "malformed", "stale", "unauthenticated", "version")
_BOUNDS = (*map(str, BUCKETS_S), "+Inf")

_Sample: TypeAlias = tuple[str, dict[str, str], float]
"""A family, its own labels and the value. A histogram's name has its suffix after a space."""


@attrs.frozen(eq=False)
class Source:
    """One endpoint on one rank."""

    spec: str
    manager: Manager[Peer]
    lock: contextlib.AbstractContextManager[object]
    error: Callable[[], str]
    counts: Counts
    journal: Journal
    trace: TraceFile | None

    def labels(self, name: str) -> dict[str, str]:
        place = {"dp_rank": str(self.manager.ctx.config.dp_rank), "rank": str(self.manager.ctx.info.rank)}
        if self.manager.ctx.info.pp_size > 1:
            place["pp_rank"] = str(self.manager.ctx.info.pp_rank)
        # prometheus-operator has its own label `endpoint`, and renames ours.
        return {"role": self.spec, "endpoint": name, "pdfsm_endpoint": name, **place}

    def samples(self) -> list[_Sample]:
        # A poll may wait for this lock, so only copy under it.
        with self.lock:
            started = sum(count for name, count in self.counts.started.items() if self._is_request(name))
            transitions = Counter(self.counts.transitions)
            durations = {key: list(each) for key, each in self.counts.durations.items()}
            samples = [*self._levels(), *_links(self.manager), *_rings(self.manager)]
        return [*samples, *self._lifecycles(started, transitions), *_histograms(durations)]

    def _is_request(self, spec: str) -> bool:
        return bool(self.manager.driver.machines[spec].agreed)

    def _levels(self) -> Iterator[_Sample]:
        yield "oldest_request_seconds", {}, self.journal.oldest_s(time.monotonic())
        yield "moved_bytes", {}, self.manager.ctx.moved_bytes
        yield "healthy", {}, not self.error()
        if (model_id := self.manager.ctx.model_id) is not None:
            yield "model_info", {"model_id": model_id}, 1
        for reason, count in self.counts.failures.items():
            yield "failures", {"reason": reason.value}, count
        if self.trace is not None:
            yield "trace_lost_rows", {}, self.trace.lost_rows

    def _lifecycles(self, started: int, transitions: Counter[tuple[str, str, str, str]]) -> Iterator[_Sample]:
        spec = self.manager.driver.machines[self.spec].spec
        population, losses, fences = Counter({spec.initial: started}), Counter[str](), 0
        for (name, source, signal, dest), count in sorted(transitions.items()):
            yield "transitions", {"spec": name, "source": source, "signal": signal, "dest": dest}, count
            if self._is_request(name):
                population.update({source: -count, dest: count})
            elif (name, source) == ("peer", "Connected"):
                losses[signal] += count
            elif (name, dest) == ("recv_buffer", "Fencing") and signal != "closing":
                fences += count
        for name, state in spec.states.items():
            yield "requests_ended" if state.final else "requests", {"state": name}, population[name]
        for signal, label in LOSSES.items():
            yield "peers_lost", {"signal": label}, losses[signal]
        if isinstance(self.manager, RecvManager):
            yield "fences", {}, fences


def _links(manager: Manager[Peer]) -> Iterator[_Sample]:
    ctx = manager.ctx
    links = Counter((peer.path or "none", peer.terms.carrier or "none") for peer in manager.peers.values())
    offered = [(caps.path, caps.carrier or caps.transport) for caps in ctx.info.paths]
    for path, carrier in dict.fromkeys([*offered, ("none", "none"), *links]):
        yield "peers", {"path": path, "carrier": carrier}, links[path, carrier]
    for kind in dict.fromkeys((*_DROPS, *ctx.dropped)):
        yield "dropped_messages", {"kind": kind}, ctx.dropped[kind]
    # Every message restarts its peer's lease, and the clocks are in the order of their starts.
    due_s = next(iter(manager.driver.clocks["peer_timeout_s"].values()), None)
    silence_s = 0.0 if due_s is None else time.monotonic() - due_s + ctx.config.peer_timeout_s
    yield "peer_silence_seconds", {}, max(0.0, silence_s)


def _rings(manager: Manager[Peer]) -> Iterator[_Sample]:
    for path, buffer in manager.queue.buffers.items() if isinstance(manager, RecvManager) else ():
        if (ring := buffer.ring) is not None:
            retired_bytes = min(ring.used_bytes, buffer.retired_bytes)
            yield "ring_bytes", {"path": path, "use": "free"}, ring.size_bytes - ring.used_bytes
            yield "ring_bytes", {"path": path, "use": "used"}, ring.used_bytes - retired_bytes
            yield "ring_bytes", {"path": path, "use": "retired"}, retired_bytes


def _histograms(durations: dict[tuple[str, str], list[float]]) -> Iterator[_Sample]:
    for (state, phase), (*buckets, sum_s) in sorted(durations.items()):
        labels = {"state": state, "phase": phase}
        for bound, count in zip(_BOUNDS, itertools.accumulate(buckets), strict=True):
            yield "request_seconds _bucket", {**labels, "le": bound}, count
        yield "request_seconds _count", labels, sum(buckets)
        yield "request_seconds _sum", labels, sum_s


class _Collector(Collector):
    """One per registry, however many endpoints it has, because a family may appear only once."""

    def __init__(self) -> None:
        self.sources: dict[Source, dict[str, str]] = {}

    def describe(self) -> list[Metric]:
        return [Metric(f"pdfsm_{name}", text, kind) for name, (kind, text) in FAMILIES.items()]

    def collect(self) -> list[Metric]:
        families = dict(zip(FAMILIES, self.describe(), strict=True))
        for source, common in self.sources.copy().items():
            for name, labels, value in source.samples():
                name, _, suffix = name.partition(" ")
                family = families[name]
                suffix = "_total" if family.type == "counter" else suffix
                family.add_sample(family.name + suffix, common | labels, float(value))
        return [family for family in families.values() if family.samples]


_collectors: weakref.WeakKeyDictionary[CollectorRegistry, _Collector] = weakref.WeakKeyDictionary()
_registering = threading.Lock()


def register(source: Source, registry: CollectorRegistry | None, name: str | None) -> Callable[[], None]:
    """Returns the function that takes the source out again."""
    if not isinstance(registry, CollectorRegistry | None):
        raise ValueError(f"registry must be a CollectorRegistry, not {type(registry).__name__}")
    if name is not None and not (isinstance(name, str) and name):
        raise ValueError(f"name must be None or a string that is not empty, not {name!r}")
    target = prometheus_client.REGISTRY if registry is None else registry
    with _registering:
        collector = _collectors.get(target) or _Collector()
        if source in collector.sources:
            raise ValueError("this endpoint's metrics are in that registry already")
        names = map(str, itertools.count()) if name is None else [printable(name)]
        labels = next(
            (each for each in map(source.labels, names) if each not in collector.sources.values()), None
        )
        if labels is None:
            raise ValueError(
                f"that registry has a {source.spec} endpoint {name!r} of this rank: use another name"
            )
        if not collector.sources:
            target.register(collector)
        collector.sources[source], _collectors[target] = labels, collector

    def unregister() -> None:
        with _registering:
            del collector.sources[source]
            if not collector.sources:
                del _collectors[target]
                with contextlib.suppress(KeyError):  # The host has emptied its registry.
                    target.unregister(collector)

    return unregister


def exposition(source: Source) -> bytes:
    registry = CollectorRegistry()
    unregister = register(source, registry, None)
    try:
        return prometheus_client.generate_latest(registry)
    finally:
        unregister()
