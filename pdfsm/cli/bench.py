"""Measure pdfsm on this machine, beside its baselines and the hardware's limits.

Each row runs its contenders in real processes, round by round in turn, and checks every byte. The targets
are set for the default model, TP and transport. A missed target is shown, and only a failed row exits with 1.

For two hosts, set PDFSM_SECRET to the same text on both, and run:
  on the decode host:   pdfsm bench --serve 7000 --host DECODE_IP
  on the prefill host:  pdfsm bench --connect DECODE_IP:7000 --host PREFILL_IP
The Mooncake baselines have no authentication, so do this only on a network that you trust.
"""

from __future__ import annotations

import argparse
import functools
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pdfsm._config import Config, is_loopback
from pdfsm.cli import UsageError

if TYPE_CHECKING:
    from pdfsm.bench.rows import Row
    from pdfsm.bench.session import Settings
    from pdfsm.bench.work import Place

# Each flag's default for the rows, for --quick and for --trace.
_SHAPE = {
    "layers": (32, 2, 1),
    "kv_heads": (8, 2, 1),
    "head_dim": (128, 16, 32),
    "page_size": (16, 16, 256),
    "tokens": (2048, 128, 2048),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", nargs="+", metavar="ROW", help="run these rows alone")
    add("--list", action="store_true", help="list the rows")
    add(
        "--rounds",
        type=_between(1, 100_000),
        help="timed rounds of each contender (default: set by each row)",
    )
    add("--quick", action="store_true", help="tiny sizes, to see that everything works")
    add(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write the report as JSON, to stdout without FILE",
    )
    add("--verbose", action="store_true", help="show what the worker processes log")
    add("--gpu", action="store_true", help="run the GPU rows")
    add(
        "--peers",
        nargs="?",
        const=".venv-peers",
        metavar="DIR",
        help="add TokenSpeed, NIXL and SGLang from DIR, where `tools/run bench-peers` installs them",
    )
    add = parser.add_argument_group("model and transport").add_argument
    for name, (default, _, replayed) in _SHAPE.items():
        also = "" if default == replayed else f", and {replayed} with --trace"
        add(
            f"--{name.replace('_', '-')}",
            type=_between(1, 1 << 24),
            metavar="N",
            help=f"default: {default}{also}",
        )
    add(
        "--prefill-tp", type=_between(1, 64), default=1, metavar="N", help="pdfsm's ranks; a baseline has one"
    )
    add("--decode-tp", type=_between(1, 64), default=1, metavar="N")
    add("--transport", choices=("tcp", "mooncake", "local"), help="default: tcp, or mooncake on RDMA")
    add("--mooncake-path", choices=("staged", "direct"), default="staged")
    add("--rdma-device", metavar="NAME", help="use RDMA on this host's card, instead of TCP")
    add = parser.add_argument_group("trace replay").add_argument
    add(
        "--trace",
        type=Path,
        metavar="FILE",
        help="replay a JSONL trace in Mooncake's format, instead of the rows",
    )
    add("--speed", type=float, default=45.0, help="how many times faster requests arrive (default: 45)")
    add = parser.add_argument_group("two hosts").add_argument
    add("--host", default="127.0.0.1", metavar="IP", help="this host's IPv4 address (default: 127.0.0.1)")
    add("--serve", type=_between(0, 65535), metavar="PORT", help="be the decode half, until interrupted")
    add("--connect", metavar="IP:PORT", help="be the prefill half, and print the report")


def run(args: argparse.Namespace) -> int:
    from pdfsm.bench import rows, workers
    from pdfsm.bench.work import BenchError

    if args.list:
        for name, row in (rows.CPU | rows.GPU).items():
            print(f"{name:<16}{row.__doc__}")
        return 0
    with tempfile.TemporaryDirectory(prefix="pdfsm-bench-") as folder:
        place = _place(args, folder)
        try:
            if args.serve is None:
                return _measure(args, place)
            workers.serve(
                place, args.serve, lambda port: print(f"serving on {place.host}:{port}", flush=True)
            )
        except BenchError as error:
            raise UsageError(str(error)) from None
    return 0


def _measure(args: argparse.Namespace, place: Place) -> int:
    import msgspec

    from pdfsm.bench import rows, runner

    settings = _settings(args)
    chosen = _rows(args, settings)
    path = None if args.json in (None, "-") else Path(args.json)
    if path is not None and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise UsageError(f"--json cannot write {path}")
    show = functools.partial(print, file=sys.stderr if args.json == "-" else sys.stdout, flush=True)
    report = runner.run(chosen, settings, place, bool(chosen.keys() & rows.GPU.keys()), show)
    encoded = msgspec.json.encode(report)
    if path is not None:
        path.write_bytes(encoded + b"\n")
    elif args.json:
        print(encoded.decode())
    return 1 if report.failures else 0


def _rows(args: argparse.Namespace, settings: Settings) -> dict[str, Row]:
    from pdfsm.bench import rows, trace_file
    from pdfsm.bench.rows.replay import replay

    if args.trace is None:
        known = rows.CPU | rows.GPU
        if unknown := [name for name in args.only or () if name not in known]:
            raise UsageError(f"there is no row {unknown[0]!r}: choose from {', '.join(known)}")
        return {name: known[name] for name in args.only or (rows.GPU if args.gpu else rows.CPU)}
    if args.only or args.gpu or args.rounds or (args.prefill_tp, args.decode_tp) != (1, 1):
        raise UsageError("--trace runs once, on the CPU at TP 1: leave out --only, --gpu, --rounds and TP")
    if trace_file.BLOCK_TOKENS % settings.shape.page_tokens:
        raise UsageError(f"--page-size must divide a trace's blocks of {trace_file.BLOCK_TOKENS} tokens")
    if not 1e-3 <= args.speed <= 1e9:
        raise UsageError(f"--speed must be from 0.001 to 1e9, not {args.speed}")
    return {"trace": functools.partial(replay, arrivals=trace_file.read(args.trace), speed=args.speed)}


def _settings(args: argparse.Namespace) -> Settings:
    from pdfsm.bench.session import Settings
    from pdfsm.bench.work import Address, Shape

    column = 2 if args.trace else 1 if args.quick else 0
    layers, heads, head_dim, page_size, tokens = (
        getattr(args, name) or each[column] for name, each in _SHAPE.items()
    )
    shape, decode_half = Shape(2 * layers, heads, head_dim, page_size), None
    if head_dim % 2:
        raise UsageError(f"--head-dim must be even, not {head_dim}")
    for ranks in (args.prefill_tp, args.decode_tp):
        if heads % ranks and ranks % heads:
            raise UsageError(f"{ranks} ranks cannot share {heads} KV heads equally")
    size_bytes = -(-tokens // page_size) * shape.page_bytes
    if 8 * size_bytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise UsageError(
            f"a request of {size_bytes / 2**30:.1f} GiB is over an eighth of memory: lower --tokens"
        )
    if args.connect is not None:
        host, _, port = args.connect.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 65536) or args.transport == "local":
            raise UsageError(
                f"--connect needs a transport between machines and IP:PORT, not {args.connect!r}"
            )
        decode_half = Address(host, int(port))
    return Settings(
        shape=shape,
        tokens=tokens,
        prefill_tp=args.prefill_tp,
        decode_tp=args.decode_tp,
        transport=args.transport or ("mooncake" if args.rdma_device else "tcp"),
        path=args.mooncake_path,
        rounds=args.rounds,
        quick=args.quick,
        decode_half=decode_half,
    )


def _place(args: argparse.Namespace, folder: str) -> Place:
    from pdfsm.bench.work import Place

    is_half = args.serve is not None or args.connect is not None
    try:
        config = Config.from_env()
    except ValueError as error:
        raise UsageError(str(error)) from None
    secret = config.secret if is_half else None
    if is_half and secret is None:
        raise UsageError("two halves need PDFSM_SECRET set to the same text on both hosts")
    if args.peers is not None and not Path(args.peers, "tokenspeed").is_dir():
        raise UsageError(f"{args.peers} holds no peers: `tools/run bench-peers` installs and runs them")
    try:
        with socket.create_server((args.host, args.serve or 0)) as probe:
            host = probe.getsockname()[0]
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot listen on {args.host}: {error}") from None
    if host == "0.0.0.0":
        raise UsageError("--host must be the one address at which the other half reaches this host")
    if secret is None and not is_loopback(host):
        secret = secrets.token_hex()
    peers = args.peers and os.path.abspath(args.peers)
    text = os.fsdecode(secret) if secret else None
    return Place(host, folder, peers, args.rdma_device, text, args.verbose, config.port_range)


def _between(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, not {text}")
        return int(text)

    return integer
