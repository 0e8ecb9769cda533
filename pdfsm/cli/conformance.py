"""Test a transport, built in or from another package, on each path that it offers.

Every check runs in real processes on this machine, which it freezes and kills.
The exit status is 1 if a check fails. docs/custom_transports.md describes the checks.
"""

from __future__ import annotations

import argparse
import json
import math
import re
import textwrap
from typing import TYPE_CHECKING

import attrs

from pdfsm._config import Config
from pdfsm.cli import UsageError

if TYPE_CHECKING:
    from pdfsm.conformance.subject import Subject


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--transport", metavar="NAME", required=True, help="local, tcp, mooncake, nixl, or an installed one")
    add("--path", nargs="+", action="extend", default=[], help="only these paths, which must be offered")
    add("--mode", choices=("write", "staged", "read"), help="only the paths in this mode")
    add("--only", metavar="CHECK", nargs="+", action="extend", default=[], help="only these checks")
    add(
        "--option",
        metavar="KEY=VALUE",
        type=_option,
        action="append",
        default=[],
        help="one of transport_options; the value is JSON, or else a string",
    )
    add("--host", default="127.0.0.1", help="this machine's address to use (default: %(default)s)")
    add("--rdma-device", metavar="NAME", help="as in Config")
    add("--device", type=_device, default="cpu", help="where the caches are: cpu (default), cuda or cuda:N")
    add(
        "--scale",
        metavar="N",
        type=_scale,
        default=1.0,
        help="for a machine N times slower: multiplies all timeouts, and divides sizes by up to 4",
    )


def run(args: argparse.Namespace) -> int:
    from pdfsm.conformance import suite

    if unknown := set(args.only) - suite.CHECKS.keys():
        raise UsageError(f"there is no check {min(unknown)!r}; choose from {', '.join(suite.CHECKS)}")
    passed = failed = 0
    for subject in _subjects(args):
        print(
            f"{subject.transport}, path {subject.path} (mode {subject.mode}), on {subject.device}", flush=True
        )
        for name in suite.CHECKS:
            if name not in (args.only or suite.CHECKS) or not suite.applies(name, subject.mode):
                continue
            result = suite.run_check(name, subject)
            print(f"  {'FAIL' if result.problem else 'ok':4}  {name:16} {result.seconds:6.1f} s", flush=True)
            passed, failed = passed + (not result.problem), failed + bool(result.problem)
            if result.problem:
                printed = [
                    f"The {who} printed:\n{textwrap.indent(text, '  ')}"
                    for who, text in result.output.items()
                ]
                print(textwrap.indent("\n".join([result.problem, *printed]), " " * 8), flush=True)
    if not passed + failed:
        raise UsageError("none of these checks applies to these paths: embeddings need a staged one")
    print(f"{passed} passed, {failed} failed")
    return 1 if failed else 0


def _subjects(args: argparse.Namespace) -> list[Subject]:
    from pdfsm.conformance import suite
    from pdfsm.conformance.processes import Violation
    from pdfsm.conformance.subject import Subject

    subject = Subject(
        transport=args.transport, options=dict(args.option), host=args.host, rdma_device=args.rdma_device,
        device=args.device, scale=args.scale,
    )  # fmt: skip
    try:
        subject = attrs.evolve(subject, insecure=Config.from_env().insecure)
        subject.config()
        paths = suite.offered_paths(subject)
    except (ValueError, Violation) as error:
        raise UsageError(str(error)) from None
    listed = ", ".join(f"{caps.path} (mode {caps.mode})" for caps in paths)
    if unknown := set(args.path) - {caps.path for caps in paths}:
        raise UsageError(f"{args.transport} has no path {min(unknown)!r}, only {listed}")
    subjects = []
    for caps in paths:
        if caps.path not in (args.path or [caps.path]) or args.mode not in (None, caps.mode):
            continue
        if not caps.unavailable_reason:
            subjects.append(attrs.evolve(subject, path=caps.path, mode=caps.mode))
        elif args.path:
            raise UsageError(f"the path {caps.path} is not offered, as {caps.unavailable_reason}")
        else:
            print(
                f"{args.transport}, path {caps.path}: not offered, as {caps.unavailable_reason}", flush=True
            )
    if not subjects:
        raise UsageError(f"{args.transport} offers no such path here; it has {listed}")
    return subjects


def _option(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")
    return text


def _scale(text: str) -> float:
    try:
        scale = float(text)
    except ValueError:
        scale = math.nan
    if not 0.1 <= scale <= 1000:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0.1 to 1000")
    return scale
