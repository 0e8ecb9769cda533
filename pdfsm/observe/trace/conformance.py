"""Replays a run against the specs. A trace holds no guard's value, so any guarded transition may be taken."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from pdfsm.fsm.spec import Spec
from pdfsm.observe.trace.merging import Side, Transfer
from pdfsm.observe.trace.reading import Life, Trace
from pdfsm.observe.trace_rows import End, Gap, Step, Vote

# A rank that closes, or whose group has failed, decides alone.
_ALONE = ("closed", "group_failed")


def violations(
    traces: Sequence[Trace], transfers: Sequence[Transfer], specs: Mapping[int, Mapping[str, Spec]]
) -> list[str]:
    """`specs` has lifecycles by trace version, to use in place of a trace's own."""
    found = []
    for trace in traces:
        found += [f"{trace.path}:{line}: the record has not started, or has ended" for line in trace.strays]
        for life in trace.lives:
            start = life.start
            name = start.spec if start.request_id is None else f"request {start.request_id!r}"
            for line, problem in _replay(
                life, specs.get(trace.header.version, trace.header.specs).get(start.spec)
            ):
                found.append(f"{trace.path}:{line}: {name} {problem}")
                break
    return found + [
        problem for transfer in transfers for side in transfer.sides for problem in _disputes(side)
    ]


def _replay(life: Life, spec: Spec | None) -> Iterator[tuple[int, str]]:
    if spec is None:
        yield life.line, f"names the lifecycle {life.start.spec!r}, which has no spec"
        return
    if life.start.state != spec.initial:
        yield life.line, f"starts in {life.start.state}, and not in {spec.initial}"
    state: str | None = life.start.state
    votes, time_s = set[str](), life.start.time_s
    for line, row in life.rows:
        if isinstance(row, Gap):
            state = None
            votes.update(spec.signals)
            continue
        if row.time_s < time_s:
            yield line, "goes back in time"
        time_s = row.time_s
        if isinstance(row, Vote):
            if row.signal not in spec.signals or not spec.signals[row.signal].agree:
                yield line, f"votes {row.signal!r}, which ranks do not vote on"
            votes.add(row.signal)
        elif isinstance(row, End):
            if state not in (None, row.state) or not (
                row.state in spec.states and spec.states[row.state].final
            ):
                yield line, f"ends in {row.state}, which is no final state that it had reached"
        elif isinstance(row, Step):
            yield from ((line, problem) for problem in _objections(spec, row, state, votes))
            state = row.dest
    if life.trace.is_closed and life.start.request_id is not None and life.end is None and not life.has_gaps:
        yield life.line, "had not ended when the endpoint closed"


def _objections(spec: Spec, step: Step, state: str | None, votes: set[str]) -> Iterator[str]:
    if state not in (None, step.source):
        yield f"fires {step.signal!r} in {step.source}, but was in {state}"
    elif not any((each.to or step.source) == step.dest for each in spec.leaving(step.source, step.signal)):
        yield f"goes from {step.source} to {step.dest} on {step.signal!r}, which {spec.name} does not allow"
    elif spec.signals[step.signal].agree == "all" and step.signal not in votes:
        yield f"fires {step.signal!r}, which needs all ranks, without this rank's vote"


def _disputes(side: Side) -> Iterator[str]:
    ended = [(life, life.end) for life in side.lives if life.end is not None]
    if any(life.trace.lost_rows for life in side.lives) or any(end.reason in _ALONE for _, end in ended):
        return
    courses = [
        (*(row.dest for _, row in life.rows if isinstance(row, Step) and row.source != row.dest), end.reason)
        for life, end in ended
    ]
    for (life, _), course in zip(ended, courses, strict=True):
        if course != courses[0]:
            ours, theirs = (", ".join(filter(None, each)) for each in (course, courses[0]))
            yield (
                f"{life.trace.path}:{life.line}: request {side.request_id!r} went through {ours}, "
                f"but through {theirs} on rank {ended[0][0].trace.header.rank}"
            )
