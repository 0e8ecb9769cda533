"""Results as text."""

from __future__ import annotations

import sys

from pdfsm.bench.results import Report, Result, Series

_SCALES = {
    "s": ((1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns")),
    "bytes": ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")),
    "share": ((0.01, "%"),),
}


def amount(value: float, unit: str) -> str:
    scale, name = next((each for each in _SCALES[unit] if abs(value) >= each[0]), _SCALES[unit][-1])
    return f"{_digits(value / scale)} {name}"


def spread(series: Series, unit: str) -> str:
    return f"[{amount(series.p10, unit)}, {amount(series.p90, unit)}]" if len(series.samples) > 1 else ""


def ratio(result: Result) -> str:
    """In the direction that its target is stated in."""
    if not result.ratio:
        return ""
    if result.target is None:
        return (
            f"{_digits(result.ratio)}x better" if result.ratio >= 1 else f"{_digits(1 / result.ratio)}x worse"
        )
    if result.target.kind == "speed":
        return f"{_digits(result.ratio)}x the speed"
    return f"{_digits(1 / result.ratio)}x the cost"


def target(result: Result) -> str:
    if result.target is None:
        return ""
    if result.target.kind == "value":
        return f"at most {amount(result.target.bound, result.unit)}"
    if result.target.kind == "rate":
        return f"at least {result.target.bound / 1e9:g} GB/s"
    if result.target.slack and result.baseline:
        slack, most = result.target.slack, result.target.most_cost(result.baseline.median)
        return (
            f"at most {result.target.bound:g}x + {amount(slack, result.unit)} = {amount(most, result.unit)}"
        )
    return f"{'at least' if result.target.kind == 'speed' else 'at most'} {result.target.bound:g}x"


def verdict(result: Result) -> str:
    return "" if result.target is None else {True: "met", False: "MISSED", None: "not judged"}[result.met]


def describe(result: Result) -> str:
    judgement = f"target {target(result)}: {verdict(result)}" if result.target else "no target"
    lines = [f"{result.name}  |  {', '.join(filter(None, [ratio(result), judgement]))}"]
    for series in result.series:
        rates = [f"{_digits(result.size_bytes / series.median / 1e9)} GB/s"] if result.size_bytes else []
        rates += [f"{_digits(result.requests / series.median)} requests/s"] if result.requests else []
        label = series.label if series.role == "pdfsm" else f"{series.role}: {series.label}"
        figures = f"{amount(series.median, result.unit):>10} {spread(series, result.unit):<22}"
        lines.append(f"  {figures} {', '.join([label, *rates])}")
    return "\n".join(lines) + "\n"


def summary(report: Report) -> str:
    judged = [result for result in report.results if result.met is not None]
    lines = [f"note: {note}" for note in report.notes]
    lines += [f"MISSED: {result.name}" for result in judged if not result.met]
    lines += [f"FAILED: {row}: {error}" for row, error in report.failures.items()]
    return "\n".join([*lines, f"{sum(bool(result.met) for result in judged)} of {len(judged)} targets met"])


def progress(text: str, is_detail: bool = False) -> None:
    """A terminal gets one line that rewrites itself, and a log a line for all but the details."""
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
    elif text and not is_detail:
        print(text, file=sys.stderr, flush=True)


def _digits(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
