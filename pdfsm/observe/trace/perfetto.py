"""A timeline in the Chrome trace format, which ui.perfetto.dev opens.

Each rank is a process. Its requests take the first free lane, and arrows lead from sender to receiver.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from pdfsm.observe.trace.merging import Transfer
from pdfsm.observe.trace.reading import Life, Trace
from pdfsm.observe.trace_rows import Step, Vote

_Event: TypeAlias = dict[str, Any]
# Version 1 traces call the receive buffer "inlet".
_MARKED = ("peer", "recv_buffer", "inlet")


def timeline(traces: Sequence[Trace], transfers: Sequence[Transfer]) -> dict[str, Any]:
    drawing = _Drawing(min(trace.header.unix_s for trace in traces))
    events = [event for number, trace in enumerate(traces, 1) for event in drawing.rank(number, trace)]
    return {"displayTimeUnit": "ms", "traceEvents": [*events, *drawing.arrows(transfers)]}


class _Drawing:
    def __init__(self, origin_s: float) -> None:
        self._origin_s = origin_s
        self._places: dict[Life, _Event] = {}

    def rank(self, number: int, trace: Trace) -> Iterator[_Event]:
        yield {"ph": "M", "name": "process_name", "pid": number, "args": {"name": trace.name}}
        yield {
            "ph": "M",
            "name": "thread_name",
            "pid": number,
            "tid": number << 16,
            "args": {"name": "links"},
        }
        busy: list[tuple[int, int]] = []
        free: list[int] = []
        for life in trace.lives:
            if life.start.request_id is None:
                yield from self._marks(life, {"pid": number, "tid": number << 16})
                continue
            while busy and busy[0][0] < self._us(life.start_s):
                heapq.heappush(free, heapq.heappop(busy)[1])
            lane = free[0] if free else len(busy) + 1
            place = self._places[life] = {"pid": number, "tid": (number << 16) + lane}
            if free:
                heapq.heappop(free)
            else:
                yield {"ph": "M", "name": "thread_name", **place, "args": {"name": f"requests {lane}"}}
            heapq.heappush(busy, (self._us(life.stop_s), lane))
            yield from self._request(life, place)

    def arrows(self, transfers: Sequence[Transfer]) -> Iterator[_Event]:
        pairs = [(sender, each.sides[-1]) for each in transfers for sender in each.sides[:-1]]
        for number, (sender, receiver) in enumerate(pairs, 1):
            for kind, life, time_s in (
                ("s", sender.lives[0], sender.lives[0].start_s),
                ("f", receiver.lives[0], receiver.lives[0].spans()[-1].start_s),
            ):
                arrow = {"ph": kind, "id": number, "name": "room", "cat": "room", "bp": "e"}
                yield {**arrow, **self._places[life], "ts": self._us(time_s)}

    def _request(self, life: Life, place: _Event) -> Iterator[_Event]:
        # As text, since a room does not fit a JavaScript number.
        facts: _Event = {"rooms": ", ".join(map(str, life.start.rooms)), "state": "unfinished"}
        if (end := life.end) is not None:
            facts |= {"state": end.state, "moved_bytes": end.moved_bytes, "detail": end.detail}
        yield self._slice(life.start.request_id or "", life.start_s, life.stop_s) | place | {"args": facts}
        for span in life.spans():
            if span.stop_s > span.start_s:
                yield self._slice(f"{span.stage}: {span.phase}", span.start_s, span.stop_s) | place
        yield from self._marks(life, place)

    def _marks(self, life: Life, place: _Event) -> Iterator[_Event]:
        if life.start.request_id is None and life.start.spec not in _MARKED:
            return
        for _, row in life.rows:
            if isinstance(row, Vote):
                name = f"voted {row.signal}"
            elif isinstance(row, Step) and row.source != row.dest:
                name = f"{life.start.spec} {row.signal}: {row.source} -> {row.dest}"
            else:
                continue
            yield {"ph": "i", "name": name, **place, "ts": self._us(life.trace.header.unix_s + row.time_s)}

    def _slice(self, name: str, start_s: float, stop_s: float) -> _Event:
        return {"ph": "X", "name": name, "ts": self._us(start_s), "dur": self._us(stop_s) - self._us(start_s)}

    def _us(self, time_s: float) -> int:
        return round((time_s - self._origin_s) * 1e6)
