"""Validate the specs, and model-check the protocol that runs them.

Explores every order of events in each scenario, within its budget of faults. Prints the number of states,
or the shortest sequence that breaks a promise. Exits with 1 if a spec is invalid or a promise is broken.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pdfsm.cli import UsageError

if TYPE_CHECKING:
    from pdfsm.check.scenario import Scenario

_JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "spec_dir",
        nargs="?",
        type=Path,
        metavar="SPEC_DIR",
        help="a folder of specs (default: the shipped ones)",
    )
    add("--deep", action="store_true", help="add the large scenarios, which take minutes")
    add("--scenario", action="append", metavar="NAME", help="explore only this one; repeat it for several")
    add("--list", action="store_true", help="describe the scenarios, and explore none")
    add("--json", action="store_true", help="print one JSON object instead")


def run(args: argparse.Namespace) -> int:
    scenarios = _choose(args)
    report: dict[str, Any] = {"version": _JSON_VERSION, "scenarios": [_describe(each) for each in scenarios]}
    if not args.list:
        report["error"] = _explore(args, scenarios, report["scenarios"])
        report["ok"] = not (
            report["error"] or any(each.get("counterexample") for each in report["scenarios"])
        )
    if args.json:
        print(json.dumps(report, indent=2))
    elif args.list:
        for each in report["scenarios"]:
            kind = "deep" if each["deep"] else "quick"
            print(f"{each['name']:<24} {kind:<5}  {each['about']}; {_budget(each)}")
    elif report["error"]:
        print(f"pdfsm check: {report['error']}", file=sys.stderr)
    elif report["ok"]:
        print(f"Every property holds in {sum(each['states'] for each in report['scenarios']):,} states.")
    return 0 if args.list or report["ok"] else 1


def _choose(args: argparse.Namespace) -> list[Scenario]:
    from pdfsm.check.scenarios import SCENARIOS

    for name in args.scenario or ():
        if name not in SCENARIOS:
            raise UsageError(f"no scenario is called {name!r}; there are {', '.join(SCENARIOS)}")
    if args.scenario:
        return [SCENARIOS[name] for name in dict.fromkeys(args.scenario)]
    return [each for each in SCENARIOS.values() if args.deep or args.list or not each.deep]


def _explore(args: argparse.Namespace, scenarios: list[Scenario], rows: list[dict[str, Any]]) -> str | None:
    """Fills in the rows, up to the first counterexample. Returns what kept it from exploring."""
    import attrs

    from pdfsm._lifecycles import load_lifecycles
    from pdfsm.check.search import TooLarge, check
    from pdfsm.check.snapshots import NotPlainData
    from pdfsm.fsm.loader import shipped_specs
    from pdfsm.fsm.spec import SpecError

    directory = args.spec_dir or shipped_specs()
    if not directory.is_dir():
        raise UsageError(f"{directory} is not a folder of specs")
    try:
        machines, _, skipped = load_lifecycles(directory)
        for path in skipped:
            print(f"pdfsm check: {path} is skipped, as it is part of no lifecycle", file=sys.stderr)
        if not args.json:
            print(f"The {len(machines)} specs in {directory} are valid.", flush=True)
        for scenario, row in zip(scenarios, rows, strict=True):
            started_s = time.process_time()
            row.update(
                attrs.asdict(check(scenario, machines)), cpu_s=round(time.process_time() - started_s, 1)
            )
            if not args.json:
                _show(row)
            if row["counterexample"]:
                break
    except (SpecError, TooLarge, NotPlainData) as error:
        return " ".join(str(error).split())
    return None


def _describe(scenario: Scenario) -> dict[str, Any]:
    faults = sorted(scenario.faults) if scenario.budget else []
    return {
        "name": scenario.name,
        "about": scenario.about,
        "deep": scenario.deep,
        "budget": scenario.budget,
        "faults": faults,
    }


def _budget(row: dict[str, Any]) -> str:
    return f"up to {row['budget']} of: {' '.join(row['faults'])}" if row["budget"] else "no faults"


def _show(row: dict[str, Any]) -> None:
    found = row["counterexample"]
    cost = f"{row['states']:>9,} states {row['cpu_s']:>5.1f} s"
    print(f"{row['name']:<24} {'FAILED' if found else 'ok':<6} {cost}  {_budget(row)}")
    if found:
        print(f'\n"{found["broken"]}" is broken with {row["about"]}:')
        for number, step in enumerate(found["steps"], 1):
            print(f"{number:>4}. {step}")
        print(f"      {found['detail']}")
    sys.stdout.flush()
