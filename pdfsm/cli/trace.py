"""Show where the time went in a traced run, and check the run against the specs.

Set Config.trace_dir on both sides, and pass their files or folders.
The exit status is 1 if the run departs from the specs, and 2 if a file cannot be read.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import msgspec

from pdfsm._lifecycles import read_folder
from pdfsm.cli import UsageError
from pdfsm.fsm import loader
from pdfsm.fsm.spec import Spec, SpecError
from pdfsm.observe.escaping import escaped
from pdfsm.observe.trace import conformance, merging, perfetto, summary
from pdfsm.observe.trace.reading import Trace, TraceError, read
from pdfsm.observe.trace_rows import TRACE_VERSION


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", type=Path, help="a trace, or a folder of them")
    parser.add_argument("--perfetto", metavar="OUT", type=Path, help="write a timeline for ui.perfetto.dev")
    parser.add_argument(
        "--specs", metavar="DIR", type=Path, help="specs to use in place of the recorded ones"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every request")


def run(args: argparse.Namespace) -> int:
    if args.specs and not any(args.specs.glob("[!.]*.toml")):
        raise UsageError(f"--specs {args.specs} holds no *.toml file")
    try:
        traces = _read_traces(args.files)
        versions = sorted({trace.header.version for trace in traces if args.specs or not trace.header.specs})
        specs = {version: _read_specs(args.specs, version) for version in versions}
    except (TraceError, SpecError) as error:
        raise UsageError(escaped(str(error))) from None
    transfers = merging.merge(traces)
    report = summary.summarize(traces, transfers, conformance.violations(traces, transfers, specs))
    if args.perfetto is not None:
        _write_timeline(args.perfetto, msgspec.json.encode(perfetto.timeline(traces, transfers)))
    print(json.dumps(msgspec.to_builtins(report)) if args.json else summary.as_text(report))
    return 1 if report.violations else 0


def _read_specs(folder: Path | None, trace_version: int) -> dict[str, Spec]:
    if trace_version < TRACE_VERSION:
        from pdfsm.migrate.specs import read_all

        return read_all(folder, trace_version)
    return {name: merged.spec() for name, merged in read_folder(folder or loader.shipped_specs()).items()}


def _read_traces(names: list[Path]) -> list[Trace]:
    traces: dict[tuple[str, int, int], Trace] = {}
    for name in names:
        for path in sorted(name.glob("[!.]*.jsonl")) if name.is_dir() else [name]:
            found = read(path, traces)
            if not found:
                print(f"pdfsm trace: {escaped(str(path))} holds no whole row", file=sys.stderr)
            for trace in found:
                # Of two copies of one rank's trace, the later one has more.
                key = trace.key
                traces[key] = max(traces.get(key, trace), trace, key=lambda each: each.last_time_s)
    if not traces:
        raise UsageError("there is no trace in these files. Set Config.trace_dir to write some")
    return list(traces.values())


def _write_timeline(path: Path, timeline: bytes) -> None:
    if path.suffix == ".jsonl":
        raise UsageError(f"--perfetto {path} looks like a trace, which it would overwrite: end it in .json")
    try:
        path.write_bytes(timeline)
    except OSError as error:
        raise UsageError(f"--perfetto {path} cannot be written: {error.strerror}") from None
