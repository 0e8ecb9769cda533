"""The `pdfsm` command.

Each subcommand is a module here with `add_arguments(parser)`, `run(args) -> int`, and a docstring as its
help. All are imported for `pdfsm --help`, so they import torch only inside `run`.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import io
import os
import re
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

COMMANDS = ("demo", "check", "bench", "doctor", "requests", "trace", "conformance")


class UsageError(Exception):
    """The user asked for something impossible. Shown as one line, with exit status 2."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {_one_line(message)} (see {self.prog} --help)\n")


def address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:http://)?(?:\[([\w:.%-]+)\]|([\w.-]+)):([0-9]{1,5})/?", text.strip())
    if match is None or not 0 < int(match[3]) <= 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is no address like prefill-0:8998 or [::1]:8998")
    return match[1] or match[2], int(match[3])


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may not cover the user's text.
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        status = _run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("\npdfsm: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Keep the flush at exit from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    finally:
        signal.signal(signal.SIGTERM, previous)
    return status


def _run(arguments: list[str]) -> int:
    # A named command loads no other's module.
    names = arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS
    parser = _build_parser(names)
    args = parser.parse_args(arguments or ["--help"])
    try:
        return int(args.run_command(args))
    except UsageError as error:
        print(f"pdfsm {args.command}: {_one_line(str(error))}", file=sys.stderr)
        return 2


def _build_parser(names: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="pdfsm",
        description="KV cache and embedding transfer for disaggregated LLM serving.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"pdfsm {_version()}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in names:
        module = importlib.import_module(f"{__name__}.{name}")
        description = (module.__doc__ or "").strip()
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(run_command=module.run)
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version("pdfsm")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _one_line(message: str) -> str:
    return " ".join(message.split())


def _terminate(number: int, frame: FrameType | None) -> NoReturn:
    """Unwind like Ctrl-C does, so that a command ends its processes and frees its shared memory."""
    raise SystemExit(128 + number)
