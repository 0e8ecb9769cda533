"""Contenders, targets, and the results that compare them."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias

import msgspec
import numpy as np

Sample: TypeAlias = Mapping[str, float]
"""One round's figures. Less is better, and each key ends in its unit: `_s`, `_bytes` or `_share`."""
Role: TypeAlias = Literal["pdfsm", "baseline", "limit", "peer"]


class Contender:
    def __init__(self, label: str, measure: Callable[[], Sample] = dict) -> None:
        self.label, self.measure = label, measure
        self.samples: dict[str, list[float]] = defaultdict(list)

    def record(self, sample: Sample) -> None:
        for key, value in sample.items():
            self.samples[key].append(value)


class Target(msgspec.Struct, frozen=True):
    """A least `speed` (baseline over ours), a most `cost` (ours over baseline), a most `value` of ours, or
    a least `rate` of ours in bytes a second."""

    kind: Literal["speed", "cost", "value", "rate"]
    bound: float
    slack: float = 0
    """What a `cost` allows on top of its multiple of the baseline, in the result's unit."""

    def most_cost(self, baseline: float) -> float:
        return self.bound * baseline + self.slack


class Series(msgspec.Struct):
    role: Role
    label: str
    median: float
    p10: float
    p90: float
    samples: list[float]


class Result(msgspec.Struct, kw_only=True):
    row: str = ""
    name: str
    unit: str
    series: list[Series]
    ratio: float | None
    """The baseline's median over ours, so more is better."""
    target: Target | None
    met: bool | None
    """`None` without a target, or without the baseline that it refers to."""
    size_bytes: int = 0
    requests: int = 0

    @property
    def baseline(self) -> Series | None:
        return next((each for each in self.series if each.role == "baseline"), None)


class Report(msgspec.Struct, kw_only=True):
    format: int = 1
    machine: dict[str, str]
    settings: dict[str, object]
    results: list[Result] = []
    notes: list[str] = []
    failures: dict[str, str] = {}


def compare(
    name: str,
    ours: Contender,
    baseline: Contender | None,
    target: Target | None = None,
    *,
    key: str = "time_s",
    limit: Contender | None = None,
    peer: Contender | None = None,
    size_bytes: int = 0,
    requests: int = 0,
) -> Result:
    roles: dict[Role, Contender | None] = {"pdfsm": ours, "baseline": baseline, "limit": limit, "peer": peer}
    series = {role: _series(role, each, key) for role, each in roles.items() if each and each.samples[key]}
    median = series["pdfsm"].median
    ratio = series["baseline"].median / median if "baseline" in series and median > 0 else None
    return Result(
        name=name,
        unit=key.rpartition("_")[2],
        series=list(series.values()),
        ratio=ratio,
        target=target,
        met=_is_met(target, median, ratio, size_bytes),
        size_bytes=size_bytes,
        requests=requests,
    )


def _series(role: Role, contender: Contender, key: str) -> Series:
    samples = contender.samples[key]
    low, high = np.percentile(samples, [10, 90]).tolist()
    return Series(role, contender.label, statistics.median(samples), low, high, samples)


def _is_met(target: Target | None, median: float, ratio: float | None, size_bytes: int) -> bool | None:
    if target is not None and target.kind == "value":
        return median <= target.bound
    if target is not None and target.kind == "rate":
        return size_bytes >= target.bound * median
    if target is None or ratio is None:
        return None
    return ratio >= target.bound if target.kind == "speed" else median <= target.most_cost(ratio * median)
