"""Builds a `Config` from the host's arguments and the `PDFSM_*` variables."""

from __future__ import annotations

import os
import urllib.parse

import attrs

from pdfsm import Config
from pdfsm.engine.settings import read_config, with_cards
from pdfsm.hosts.tokenspeed._records import KVArgs, KVManagerArgs

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def endpoint_config(config: Config | None, args: KVManagerArgs, kv_args: KVArgs, *, sends: bool) -> Config:
    config = with_cards(config or read_config(), kv_args.ib_device)
    # On decode too, where it keeps the groups' metrics ports apart.
    config = attrs.evolve(config, dp_size=args.dp_size, dp_rank=args.attn_dp_rank or 0)
    if not sends:
        return config
    # The server runs on the first node. On a single node the host leaves that address empty or local.
    first_node = urllib.parse.urlsplit(f"//{args.dist_init_addr or ''}").hostname
    if first_node is None or first_node in _LOOPBACK:
        first_node = config.advertise_host if config.host in ("0.0.0.0", "::") else config.host
    server = config.bootstrap or (str(first_node), args.bootstrap_port)
    return attrs.evolve(config, bootstrap=server)


def failure_probability() -> float:
    """For tests of the host: the chance that one poll fails one request."""
    variable = "DISAGGREGATION_TEST_FAILURE_PROB"
    try:
        return float(os.environ.get(variable) or 0)
    except ValueError:
        raise ValueError(f"{variable} must be a number, not {os.environ[variable]!r}") from None
