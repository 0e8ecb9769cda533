"""The plain numbers behind the metrics. Every key comes from a spec or an enum, so they are bounded."""

from __future__ import annotations

import bisect
from collections import defaultdict

from pdfsm._events import FailureReason
from pdfsm.observe.journal import Account

BUCKETS_S = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)


class Counts:
    def __init__(self) -> None:
        self.started: defaultdict[str, int] = defaultdict(int)
        self.transitions: defaultdict[tuple[str, str, str, str], int] = defaultdict(int)
        """By spec, source, signal and destination. How many records are in a state follows from these."""
        self.failures = dict.fromkeys(FailureReason, 0)
        self.durations: defaultdict[tuple[str, str], list[float]] = defaultdict(_histogram)
        """By stage and phase: a count per bucket, one for what lies beyond, and the sum."""

    def add_request(self, account: Account) -> None:
        if account.reason is not None:
            self.failures[account.reason] += 1
        for key, spent_s in account.spent_s.items():
            histogram = self.durations[key]
            histogram[bisect.bisect_left(BUCKETS_S, spent_s)] += 1
            histogram[-1] += spent_s


def _histogram() -> list[float]:
    return [0.0] * (len(BUCKETS_S) + 2)
