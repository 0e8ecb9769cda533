"""Runs rows one after another, and collects the report."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import attrs

from pdfsm.bench import display
from pdfsm.bench.results import Report, Result
from pdfsm.bench.rows import Row
from pdfsm.bench.session import Session, Settings
from pdfsm.bench.work import BenchError, Place


def run(
    rows: Mapping[str, Row], settings: Settings, place: Place, gpu: bool, show: Callable[[str], None]
) -> Report:
    """A row that fails is reported with the results that it has, and the others still run."""
    report = Report(machine=_machine(), settings={})
    with contextlib.closing(Session("", settings, place, False, report.notes)) as bench:
        display.progress("starting", is_detail=True)
        obstacles = [bench.alone("triggers", decode).call("mooncake_obstacle") for decode in (False, True)]
        if gpu:
            report.machine["gpu"] = bench.alone("kernels").call("card")
    if obstacle := obstacles[0] or obstacles[1]:
        if settings.transport == "mooncake":
            raise BenchError(f"Mooncake cannot be measured: {obstacle}")
        report.notes.append(f"there is no Mooncake baseline: {obstacle}")
    if settings.quick:
        report.notes.append("--quick shows that the rows work; its figures and verdicts mean nothing")
    report.settings = attrs.asdict(settings) | {"peers": place.peers is not None}
    display.progress("")
    show(f"{', '.join(report.machine.values())}\nEach figure is a median, with [p10, p90] of the rounds.\n")
    for number, (name, row) in enumerate(rows.items(), 1):
        title = f"[{number}/{len(rows)}] {name}"
        display.progress(title)
        results: list[Result] = []
        with contextlib.closing(Session(title, settings, place, not obstacle, report.notes)) as bench:
            try:
                results.extend(row(bench))
            except BenchError as error:
                report.failures[name] = str(error)
        display.progress("")
        for result in results:
            result.row = name
            show(display.describe(result))
        report.results += results
    show(display.summary(report))
    return report


def _machine() -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": f"{len(os.sched_getaffinity(0))} cores",
        "python": f"Python {platform.python_version()}",
        "torch": f"torch {importlib.metadata.version('torch')}",
    }
