"""Where the time went, as data and as text."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from pdfsm.observe.escaping import escaped
from pdfsm.observe.trace.merging import Side, Transfer
from pdfsm.observe.trace.reading import Trace
from pdfsm.observe.trace_rows import PHASES, Phase

_SHOWN = 5
_SHOWN_VIOLATIONS = 20
_UNFINISHED = "unfinished"


class FileSummary(msgspec.Struct):
    path: str
    endpoint: str
    closed: bool
    lost_rows: int


class Time(msgspec.Struct):
    """Over the requests that were in this state and phase."""

    spec: str
    state: str
    phase: Phase
    requests: int
    total_s: float
    median_s: float
    p99_s: float


class SideSummary(msgspec.Struct):
    spec: str
    request_id: str
    rooms: tuple[int, ...]
    state: str
    reason: str | None
    detail: str
    moved_bytes: int
    phases_s: dict[Phase, float]


class RequestSummary(msgspec.Struct):
    start_unix_s: float
    duration_s: float
    sides: list[SideSummary]


class Summary(msgspec.Struct):
    files: list[FileSummary]
    times: list[Time]
    requests: list[RequestSummary]
    violations: list[str]


def summarize(traces: Sequence[Trace], transfers: Sequence[Transfer], violations: list[str]) -> Summary:
    files = [
        FileSummary(escaped(str(each.path)), each.name, each.is_closed, each.lost_rows) for each in traces
    ]
    requests = [
        RequestSummary(each.start_s, each.duration_s, [_summarize_side(side) for side in each.sides])
        for each in transfers
    ]
    sides = [side for transfer in transfers for side in transfer.sides]
    return Summary(files, _times(sides), requests, list(map(escaped, violations)))


def _summarize_side(side: Side) -> SideSummary:
    end = next(iter(side.ends), None)
    ending = (_UNFINISHED, None, "") if end is None else (end.state, end.reason, end.detail)
    return SideSummary(side.spec, side.request_id, side.rooms, *ending, side.moved_bytes, side.phases_s())


def _times(sides: list[Side]) -> list[Time]:
    samples: defaultdict[tuple[str, str, Phase], list[float]] = defaultdict(list)
    for side in sides:
        for (stage, phase), spent_s in side.spent_s().items():
            if spent_s > 0:
                samples[side.spec, stage, phase].append(spent_s)
    times = [
        Time(*key, len(each), sum(each), _quantile(each, 0.5), _quantile(each, 0.99))
        for key, each in samples.items()
    ]
    return sorted(times, key=lambda time: (time.spec.endswith("_receive"), time.spec, -time.total_s))


def _quantile(values: list[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def as_text(summary: Summary) -> str:
    parts = (
        _overview(summary),
        _table(summary.times),
        _slowest(summary),
        _failures(summary),
        _verdict(summary),
    )
    return "\n\n".join(filter(None, ("\n".join(map(escaped, part)) for part in parts)))


def _overview(summary: Summary) -> Iterator[str]:
    states = [_outcome(request).state for request in summary.requests]
    outcomes = "".join(f", {states.count(state)} {state}" for state in sorted(set(states)))
    both = sum(len(request.sides) > 1 for request in summary.requests)
    yield f"Ranks: {len(summary.files)}. Requests: {len(states)}{outcomes}. Traced on both sides: {both}."
    for file in summary.files:
        if not file.closed:
            yield f"{file.path} ends early: {file.endpoint} crashed, or still runs."
        if file.lost_rows:
            yield f"{file.path} lost {file.lost_rows} rows to a slow or full disk."


def _table(times: list[Time]) -> Iterator[str]:
    if times:
        yield f"{'Where the time went':20}{'state':15}{'phase':10}requests   share   median ms      p99 ms"
    for time in times:
        share = time.total_s / sum(each.total_s for each in times if each.spec == time.spec)
        figures = f"{time.requests:8}{share:8.1%}{1e3 * time.median_s:12.1f}{1e3 * time.p99_s:12.1f}"
        yield f"  {time.spec:18}{time.state:15}{time.phase:10}{figures}"


def _slowest(summary: Summary) -> Iterator[str]:
    if summary.requests:
        yield "Slowest requests"
    for request in sorted(summary.requests, key=lambda each: -each.duration_s)[:_SHOWN]:
        rooms = ", ".join(map(str, request.sides[-1].rooms))
        yield f"  {1e3 * request.duration_s:.1f} ms in room {rooms}"
        for side in request.sides:
            phases = ", ".join(f"{phase} {1e3 * side.phases_s[phase]:.1f} ms" for phase in PHASES)
            yield f"    {side.spec} {side.request_id!r}: {side.state}, {side.moved_bytes:,} bytes ({phases})"


def _failures(summary: Summary) -> Iterator[str]:
    by_reason: defaultdict[str, list[SideSummary]] = defaultdict(list)
    for side in map(_outcome, summary.requests):
        if side.reason is not None:
            by_reason[side.reason].append(side)
    if by_reason:
        yield "Failures"
    for reason, sides in sorted(by_reason.items(), key=lambda item: -len(item[1])):
        yield f"  {len(sides)} {reason.upper()}, first {sides[0].request_id!r}: {sides[0].detail}"


def _verdict(summary: Summary) -> Iterator[str]:
    count = len(summary.violations)
    yield f"Departures from the specs: {count}" if count else "Every traced step follows the specs."
    yield from (f"  {problem}" for problem in summary.violations[:_SHOWN_VIOLATIONS])


def _outcome(request: RequestSummary) -> SideSummary:
    """The receiver's ending, unless only a sender's is known."""
    return next((side for side in reversed(request.sides) if side.state != _UNFINISHED), request.sides[-1])
