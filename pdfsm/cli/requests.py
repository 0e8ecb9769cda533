"""List a running rank's requests: the live ones, oldest first, and then the recent ones.

HOST:PORT is the rank's metrics port, which an engine opens if it is started with PDFSM_METRICS_PORT.
With an ID, it tells the story of each request whose id contains that text, such as the engine's own id.
If the endpoint has a secret, set PDFSM_SECRET to the same.
The exit status is 1 if the rank cannot be asked, or no request has that id.
"""

from __future__ import annotations

import argparse
import sys
import urllib.parse

import msgspec

from pdfsm._config import Config, secret_key
from pdfsm.cli import UsageError, address
from pdfsm.net.bootstrap_client import BootstrapClient, BootstrapError
from pdfsm.observe.escaping import escaped
from pdfsm.observe.listing import ListedRequest, Listing
from pdfsm.wire.messages import format_addr

_SHOWN_RECENT = 20
_SHOWN_ID_ENDS = 28
"""vllm-router puts both engines' addresses into the middle of an id."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rank", metavar="HOST:PORT", type=address, help="a rank's metrics port")
    parser.add_argument("id", metavar="ID", nargs="?", help="all or part of a request's id")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with all recent requests")


def run(args: argparse.Namespace) -> int:
    try:
        config = Config.from_env()
    except ValueError as error:
        raise UsageError(str(error)) from None
    client = BootstrapClient(args.rank, secret_key(config), config.insecure)
    query = "" if args.id is None else f"?id={urllib.parse.quote(args.id, safe='', errors='replace')}"
    try:
        reply = client.request("GET", f"/requests{query}")
        listing = msgspec.json.decode(reply, type=Listing)
    except (BootstrapError, msgspec.DecodeError) as error:
        cure = "" if "secret" in str(error) else ". Name the port that PDFSM_METRICS_PORT gives that rank"
        print(f"pdfsm requests: {format_addr(args.rank)}: {escaped(str(error))}{cure}", file=sys.stderr)
        return 1
    if args.json:
        print(reply.decode())
    elif args.id is None:
        _print_table(listing)
    else:
        stories = ["\n".join(map(escaped, (each.story or "").split("\n"))) for each in listing.requests]
        print("\n\n".join(stories) or f"no live or recent request has {args.id!r} in its id")
    return int(args.id is not None and not listing.requests)


def _print_table(listing: Listing) -> None:
    live = [each for each in listing.requests if each.is_live]
    recent = listing.requests[len(live) :][:_SHOWN_RECENT]
    print(f"{escaped(listing.role)}, rank {listing.rank}: {listing.live} live, then {len(recent)} recent")
    rows = [("ID", "STATE", "AGE", "QUEUE", "TRANSFER", "POLL", "MiB", "WAITING FOR, OR CAUSE")]
    rows += map(_row, live + recent)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _row(each: ListedRequest) -> tuple[str, str, str, str, str, str, str, str]:
    queue, transfer, poll = (_time(each.phases_s.get(name, 0)) for name in ("queue", "transfer", "poll"))
    why = each.waiting_for or (f"{each.reason}: {each.cause}" if each.reason else "")
    name, size = escaped(each.request_id), f"{each.moved_bytes / 2**20:.1f}"
    if len(name) > 2 * _SHOWN_ID_ENDS + 3:
        name = f"{name[:_SHOWN_ID_ENDS]}...{name[-_SHOWN_ID_ENDS:]}"
    return name, escaped(each.state), _time(each.age_s), queue, transfer, poll, size, escaped(why)


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1e3 * seconds:.0f} ms"
