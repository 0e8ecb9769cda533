"""Check this machine, and a sender if one is named, and give the cure for each problem.

With a sender, it links to each rank as a receiver would, has it send bytes that are checked here, and
compares the two sides' models. Run it on the decode machine, with decode's PDFSM_ variables.
The exit status is 1 if there is a problem.
A warning rules out only some uses, and does not count.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator

import attrs

from pdfsm._config import Config
from pdfsm.cli import UsageError, address
from pdfsm.doctor.findings import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sender", metavar="HOST:PORT", nargs="?", type=address, help="a sender's bootstrap server"
    )
    parser.add_argument(
        "--decode",
        metavar="HOST:PORT",
        type=address,
        help="decode's metrics port, if not PDFSM_METRICS_PORT here",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    findings = []
    for finding in _examine(args.sender, args.decode):
        findings.append(finding)
        if not args.json:
            print(finding, flush=True)
    is_well = all(finding.status != "problem" for finding in findings)
    if args.json:
        print(json.dumps({"ok": is_well, "findings": [attrs.asdict(finding) for finding in findings]}))
    return 0 if is_well else 1


def _examine(server: tuple[str, int] | None, decode: tuple[str, int] | None) -> Iterator[Finding]:
    from pdfsm.doctor import access, memory, network, rdma, sender
    from pdfsm.transports.mooncake import engine as mooncake_engine

    try:
        config = Config.from_env()
        if config.port_range and (config.transport == "mooncake" or config.rdma_device):
            mooncake_engine.keep_within(config.port_range)
    except ValueError as error:
        raise UsageError(str(error)) from None
    yield from access.check_access(config)
    yield from network.check_mooncake()
    yield from rdma.check_rdma()
    yield from memory.check_shared_memory()
    if server is None:
        yield from memory.check_cuda()  # It takes as long as all the rest.
    else:
        yield from sender.check_sender(server, config, decode)
