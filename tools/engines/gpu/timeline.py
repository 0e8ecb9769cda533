"""Where a timed request's time went, from the traces of both servers. They share this machine's clock."""

import bisect
import collections
import statistics

from pdfsm.observe.trace import reading
from pdfsm.observe.trace_rows import Step, Vote

_SIDES = {"kv_send": "prefill", "kv_receive": "decode"}
_VERBS = {Step: "gets", Vote: "votes"}
# Links live longer than requests, and would only add their pings.
_LEFT_OUT = ("peer",)


def read(folder):
    """Every signal and vote of both sides, as (time, line, side, name), in order."""
    events = []
    for path in folder.glob("*.jsonl"):
        for trace in reading.read(path):
            side, unix_s = _SIDES[trace.header.spec], trace.header.unix_s
            events += [
                (unix_s + row.time_s, line, side, f"{life.start.spec} {_VERBS[type(row)]} {row.signal}")
                for life in trace.lives
                for line, row in life.rows
                if type(row) in _VERBS and life.start.spec not in _LEFT_OUT
            ]
    return sorted(events)


def describe(events, calls):
    """`calls` have the start and the end of requests that ran one at a time. Each figure is their median."""
    seen = collections.defaultdict(list)
    for start_s, end_s in calls:
        times = collections.defaultdict(list)
        first, stop = (bisect.bisect(events, (each,)) for each in (start_s, end_s))
        for time_s, _, *name in events[first:stop]:
            times[tuple(name)].append(1e3 * (time_s - start_s))
        times["client", "has its answer"] = [1e3 * (end_s - start_s)]
        for name, own in times.items():
            seen[name].append((own[0], own[-1], len(own)))
    rows = [
        (*map(statistics.median, zip(*samples, strict=True)), *name)
        for name, samples in seen.items()
        if 2 * len(samples) > len(calls)
    ]
    return [
        f"{first:8.1f}  {side:8}{name}" + f", {count:g} times until {last:.1f}" * (count > 1)
        for first, last, count, side, name in sorted(rows, key=lambda row: row[0])
    ]
