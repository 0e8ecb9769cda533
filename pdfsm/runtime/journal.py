"""Remembers what happened to live and recent requests."""

from __future__ import annotations

from collections import OrderedDict

import attrs

from pdfsm.fsm.driver import Observer
from pdfsm.fsm.record import Record
from pdfsm.protocol.request import Request

MAX_RECENT_REQUESTS = 1024
_MAX_STEPS = 128


@attrs.frozen
class Step:
    """`time_s` is on the clock of `time.monotonic`."""

    time_s: float
    signal: str
    source: str
    dest: str


@attrs.frozen
class Story:
    request_id: str
    state: str
    steps: tuple[Step, ...]
    waiting_for: str


_Steps = list[tuple[float, str, str, str]]


class Journal(Observer):
    def __init__(self) -> None:
        self._live: dict[str, tuple[Request, _Steps]] = {}
        self._recent: OrderedDict[str, _Steps] = OrderedDict()

    def started(self, record: Record, now: float) -> None:
        if isinstance(record, Request):
            self._live[record.id] = record, []

    def fired(self, record: Record, signal: str, source: str, now: float) -> None:
        if isinstance(record, Request):
            steps = self._live[record.id][1]
            if source != record.state or len(steps) < _MAX_STEPS:
                steps.append((now, signal, source, record.state))

    def ended(self, record: Record, now: float) -> None:
        if isinstance(record, Request):
            self._recent.pop(record.id, None)
            self._recent[record.id] = self._live.pop(record.id)[1]
            if len(self._recent) > MAX_RECENT_REQUESTS:
                self._recent.popitem(last=False)

    def story(self, request_id: str) -> Story | None:
        request, steps = self._live.get(request_id) or (None, self._recent.get(request_id))
        if not steps:
            return None
        waiting_for = "" if request is None else request.waiting_for() or "the next poll of every rank"
        return Story(request_id, steps[-1][3], tuple(Step(*step) for step in steps), waiting_for)
