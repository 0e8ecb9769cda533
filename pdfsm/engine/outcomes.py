"""How transfers end, counted and logged alike in every engine."""

from __future__ import annotations

import collections
import logging
import operator
import time
from collections.abc import Callable, Iterator

from pdfsm._events import FINAL_EVENTS, Event, Failed, FailureReason
from pdfsm.engine.metrics import NO_CARRIER, Figures, key, parts
from pdfsm.kv.endpoints import KVReceiver, KVSender
from pdfsm.observe.escaping import escaped

# As an abort's detail, each tells the other engine too what has happened.
CANCELLED = "its engine cancelled it"
EXPIRED = "no decode asked for it in time"
GONE = "the engine that computed it has stopped, or has freed its blocks"
ABSENT_AFTER_S = 1.0
"""Before `GONE`. Long enough for a sender that has just restarted to be looked up again."""
_LEVELS_INTERVAL_S = 1.0
_JOINS: dict[str, Callable[[float, float], float]] = {"requests": operator.add, "healthy": min}
"""For two endpoints of one direction. Of any other level, the higher one counts."""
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
    """One rank's figures since the last `take`. Every rank counts bytes, and one all else."""

    def __init__(self, counts_requests: bool) -> None:
        self._counts_requests = counts_requests
        self._figures: Figures = collections.defaultdict(list)
        self._levels: dict[str, float] = {}
        self._levels_s = 0.0

    def add(
        self,
        endpoint: KVSender | KVReceiver,
        event: Event,
        name: str,
        since_s: float | None,
        is_wanted: bool = True,
    ) -> None:
        """`name` is the engine's for the request. `since_s` is when its pages were ready, or allocated."""
        direction, story, figures = _direction(endpoint), endpoint.story(event.request_id), self._figures
        carrier = (story and story.carrier) or NO_CARRIER
        figures[key("bytes", direction, carrier)].append(story.moved_bytes if story else 0)
        if not self._counts_requests:
            return
        outcome = _outcome(event, is_wanted)
        figures[key("transfers", direction, outcome, carrier)].append(1)
        for phase, spent_s in story.phases_s.items() if story else ():
            figures[key("phase_seconds", direction, phase)].append(spent_s)
        if isinstance(event, Failed):
            if outcome != "cancelled":
                figures[key("failures", direction, event.reason.value)].append(1)
            level = logging.DEBUG if outcome == "cancelled" else logging.WARNING
            text = "pdfsm: the KV %s of request %r ended as %s (%s): %s"
            _log.log(level, text, direction, name, outcome, event.reason.value, cause(event))
        elif since_s is not None:
            figures[key("transfer_seconds", direction, carrier)].append(time.monotonic() - since_s)

    def take(self, *endpoints: KVSender | KVReceiver) -> Figures:
        """With the endpoints' levels, once a second and after each ending: an idle engine asks no more."""
        if self._counts_requests and (
            self._figures or time.monotonic() - self._levels_s > _LEVELS_INTERVAL_S
        ):
            self._levels_s = time.monotonic()
            levels: dict[str, float] = {}
            for name, level in (pair for each in endpoints for pair in _levels(each, self._levels_s)):
                join = _JOINS.get(parts(name)[0], max)
                levels[name] = join(levels[name], level) if name in levels else level
            for name, level in (dict.fromkeys(self._levels, 0.0) | levels).items():
                if level != self._levels.get(name):
                    self._figures[name].append(level)
            self._levels = levels
        if not self._figures:
            return {}
        figures, self._figures = dict(self._figures), collections.defaultdict(list)
        return figures

    def take_last(self) -> Figures:
        """Once the endpoints have closed. A process that goes on would show their last levels for ever."""
        for name in self._levels:
            self._figures[name].append(float(parts(name)[0] == "healthy"))
        self._levels, self._counts_requests = {}, False
        return self.take()


def _direction(endpoint: KVSender | KVReceiver) -> str:
    return "send" if isinstance(endpoint, KVSender) else "load"


def _levels(endpoint: KVSender | KVReceiver, now: float) -> Iterator[tuple[str, float]]:
    """It takes no lock, for which a step would have to wait."""
    direction, manager = _direction(endpoint), endpoint._manager
    yield key("requests", direction), len(endpoint._live)
    yield key("oldest_request_seconds", direction), endpoint._monitor.journal.oldest_s(now)
    yield key("healthy", direction), float(not (endpoint.error or endpoint._monitor.listing_problem()))
    if manager.ctx.model_id is not None:
        yield key("model_info", direction, manager.ctx.model_id), 1
    carriers = collections.Counter(each.terms.carrier or NO_CARRIER for each in list(manager.peers.values()))
    yield from ((key("peers", direction, carrier), count) for carrier, count in carriers.items())


def _outcome(event: Event, is_wanted: bool) -> str:
    if not isinstance(event, Failed):
        return "done"
    if event.reason is FailureReason.ABORTED and was_aborted_with(event, EXPIRED):
        return "expired"
    return "cancelled" if was_aborted_with(event, "") and not is_wanted else "failed"
