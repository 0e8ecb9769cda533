"""A rank's `Config` and groups, from TokenSpeed's arguments and the `PDFSM_` variables."""

from __future__ import annotations

import contextlib
import urllib.parse
from typing import Any

import attrs
from tokenspeed.runtime.distributed.process_group_manager import process_group_manager
from tokenspeed.runtime.utils.network import get_ip

from pdfsm import Config
from pdfsm.engine.bootstrap import PrefillInfo, PrefillServer, on_this_machine
from pdfsm.engine.gpu_memory import needed_bytes
from pdfsm.engine.settings import read_config, variables, with_cards

ENGINE = "tokenspeed"


def config_of(options: Any, **defaults: Any) -> Config:
    mapping = options.mapping
    config = read_config(
        host=_host(options),
        dp_rank=mapping.attn.dp_rank,
        dp_size=mapping.attn.dp_size,
        pp_rank=mapping.pp_rank if mapping.has_pp else 0,
        pp_size=mapping.pp_size,
        **defaults,
    )
    return with_cards(config, options.disaggregation_ib_device)


def ring_bytes(options: Any) -> int:
    """What the endpoint for KV will take of this rank's GPU."""
    sends = options.disaggregation_mode == "prefill"
    return needed_bytes(config_of(options), sends=sends, receives=not sends)


def with_server(config: Config, options: Any, resources: contextlib.ExitStack) -> Config:
    """A sender's first rank runs the bootstrap server, since a headless TokenSpeed has no other process."""
    host, port = config.host, options.disaggregation_bootstrap_port
    # A gateway may know this machine by another address than the one that TokenSpeed has found.
    if not _is_loopback(host) and not variables().get("host"):
        host = "::" if ":" in host else "0.0.0.0"
    if options.mapping.rank == 0:
        served = Config(
            host=host, advertise_host="unused", port=port, secret=config.secret, insecure=config.insecure
        )
        resources.callback(PrefillServer(served, PrefillInfo(ENGINE, config.dp_size), ENGINE).close)
    if options.node_rank:
        host = str(urllib.parse.urlsplit(f"//{options.dist_init_addr}").hostname)
    return attrs.evolve(config, bootstrap=on_this_machine(host, port))


def gloo_group(ranks: tuple[int, ...]) -> Any:
    """None for a rank that is alone."""
    return process_group_manager.get_process_group("gloo", ranks) if len(ranks) > 1 else None


def _host(options: Any) -> str:
    """A server on loopback needs no secret. TokenSpeed's own lookup may probe the network."""
    given = variables()
    if given.get("host"):
        return str(given["host"])
    is_open = given.get("secret") or given.get("insecure") or options.mapping.nnodes > 1
    return str(options.host if _is_loopback(options.host) and not is_open else get_ip())


def _is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")
