#!/usr/bin/env python3
"""Draws the reports of `pdfsm bench --json` as a chart, and prints them as a Markdown table."""

import argparse
import math
import re
import sys
from html import escape
from pathlib import Path

import msgspec

from pdfsm.bench import display
from pdfsm.bench.results import Report, Result, Series

DEFAULT_CHART = Path(__file__).resolve().parents[1] / "docs" / "performance.svg"
WIDTH, LEFT, RIGHT, TOP, ROW_HEIGHT = 1020, 460, 850, 84, 36
LEAST_RATIO, MOST_RATIO = 1 / 4, 64
INK, FAINT, GRID, MET, MISSED = "#1f2328", "#59636e", "#d8dee4", "#1a7f64", "#c4432b"


def read(path: Path) -> Report:
    try:
        report = msgspec.json.decode(path.read_text("utf-8-sig"), type=Report)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        sys.exit(f"{path} is not a report of `pdfsm bench --json`: {error}")
    if report.format != 1:
        sys.exit(f"{path} has format {report.format}, and this tool reads format 1")
    return report


def table(results: list[Result]) -> str:
    rows = [["Work", "pdfsm", "Baseline", "Ratio", "Target", "Limit and peer"], ["---"] * 6]
    for result in results:
        figures = {each.role: figure(each, result.unit) for each in result.series}
        named = {each.role: f"{plain(each.label)}: {figures[each.role]}" for each in result.series}
        verdict = "**MISSED**" if result.met is False else display.verdict(result)
        rows.append(
            [
                plain(result.name),
                figures["pdfsm"],
                named.get("baseline", ""),
                display.ratio(result),
                f"{display.target(result)}: {verdict}" if result.target else "",
                "; ".join(named[role] for role in ("limit", "peer") if role in named),
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def figure(series: Series, unit: str) -> str:
    return f"{display.amount(series.median, unit)} {display.spread(series, unit)}".strip()


def plain(label: str) -> str:
    return re.sub(r"([\\|*_`<\[])", r"\\\1", " ".join(label.split()))


def chart(results: list[Result], machines: list[str]) -> str:
    """A bar for each ratio that has a target. Longer is better in all of them."""
    bottom = TOP + ROW_HEIGHT * len(results)
    height = bottom + 20 + 16 * len(machines)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img" '
        'font-family="Helvetica, Arial, sans-serif">',
        "<title>pdfsm against its baselines</title>",
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        text(16, 28, "pdfsm against its baselines", 17, INK, 'font-weight="bold"'),
        text(
            16, 48, "The baseline's median over pdfsm's, so right is better. A black tick is the target.", 12
        ),
    ]
    for power in range(round(math.log2(LEAST_RATIO)), round(math.log2(MOST_RATIO)) + 1):
        x = position(2.0**power)
        parts.append(line(x, TOP - 4, bottom, GRID if power else FAINT, 1))
        parts.append(text(x, TOP - 10, f"{2.0**power:g}x", 11, FAINT, 'text-anchor="middle"'))
    for number, result in enumerate(results):
        parts += bar(result, TOP + ROW_HEIGHT * number)
    parts += [text(16, bottom + 22 + 16 * number, each, 11) for number, each in enumerate(machines)]
    return "\n".join([*parts, "</svg>\n"])


def bar(result: Result, top: float) -> list[str]:
    baseline, target = result.baseline, result.target
    wanted = target.bound if target.kind == "speed" else baseline.median / target.most_cost(baseline.median)
    colour, (low, high) = MET if result.met else MISSED, sorted((position(1), position(result.ratio)))
    ratio = f"{result.ratio:,.0f}x" if result.ratio >= 100 else f"{result.ratio:.3g}x"
    beyond = "" if LEAST_RATIO <= result.ratio <= MOST_RATIO else ", off the scale"
    return [
        text(16, top + 15, result.name, 13, INK),
        text(16, top + 29, f"against {baseline.label}", 11),
        f'<rect x="{low:.1f}" y="{top + 10}" width="{max(high - low, 2):.1f}" height="16" fill="{colour}"/>',
        line(position(wanted), top + 5, top + 31, INK, 2),
        text(RIGHT + 14, top + 15, ratio + beyond, 13, INK, 'font-weight="bold"'),
        text(RIGHT + 14, top + 29, f"target {wanted:.3g}x: {display.verdict(result)}", 11, colour),
    ]


def position(ratio: float) -> float:
    share = math.log(max(ratio, LEAST_RATIO) / LEAST_RATIO) / math.log(MOST_RATIO / LEAST_RATIO)
    return LEFT + (RIGHT - LEFT) * min(share, 1)


def text(x: float, y: float, words: str, size: int, colour: str = FAINT, more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" font-size="{size}" fill="{colour}" {more}>{escape(words)}</text>'


def line(x: float, top: float, bottom: float, colour: str, width: int) -> str:
    return f'<path d="M{x:.1f} {top}V{bottom}" stroke="{colour}" stroke-width="{width}"/>'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path, metavar="REPORT.json")
    parser.add_argument("--svg", type=Path, default=DEFAULT_CHART, help="default: docs/performance.svg")
    args = parser.parse_args()
    reports = [read(path) for path in args.reports]
    results = [result for report in reports for result in report.results]
    # Memory, and the scaling rows, which compare pdfsm with itself, are left to the table.
    drawn = [
        each
        for each in results
        if each.ratio and each.met is not None and each.unit == "s" and not each.row.startswith("scale-")
    ]
    if drawn:
        machines = dict.fromkeys(", ".join(report.machine.values()) for report in reports)
        args.svg.write_text(chart(drawn, list(machines)), "utf-8")
    print(table(results))


if __name__ == "__main__":
    main()
