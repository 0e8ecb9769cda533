"""Builds a `Config` from the host's arguments and the `PDFSM_*` variables."""

from __future__ import annotations

import os
import urllib.parse
from typing import Any

import attrs

from pdfsm._config import Config
from pdfsm.hosts.tokenspeed._records import KVArgs, KVManagerArgs

_SET_BY_THE_HOST = ("port", "bootstrap", "dp_rank", "dp_size")
_FLAGS = {"1": True, "true": True, "0": False, "false": False}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def from_environment(**given: Any) -> Config:
    """Reads `PDFSM_HOST` for `host`, and so on."""
    fields: dict[str, Any] = {"transport": "mooncake"}
    for field in attrs.fields(Config):
        variable = f"PDFSM_{field.name.upper()}"
        if field.name not in _SET_BY_THE_HOST and (text := os.environ.get(variable)):
            fields[field.name] = _parse(variable, text, type(field.default))
    return Config(**(fields | given))


def _parse(variable: str, text: str, kind: type) -> object:
    try:
        if kind is bool:
            return _FLAGS[text.lower()]
        return kind(text) if kind in (int, float) else text
    except (KeyError, ValueError):
        wanted = {bool: "0 or 1", int: "an integer", float: "a number"}[kind]
        raise ValueError(f"{variable} must be {wanted}, not {text!r}") from None


def endpoint_config(config: Config | None, args: KVManagerArgs, kv_args: KVArgs, *, sends: bool) -> Config:
    config = config or from_environment()
    config = attrs.evolve(config, rdma_device=config.rdma_device or kv_args.ib_device or None)
    if not sends:
        return config
    # The server runs on the first node. On a single node the host leaves that address empty or local.
    first_node = urllib.parse.urlsplit(f"//{args.dist_init_addr or ''}").hostname
    if first_node is None or first_node in _LOOPBACK:
        first_node = config.advertise_host if config.host in ("0.0.0.0", "::") else config.host
    server = config.bootstrap or (str(first_node), args.bootstrap_port)
    return attrs.evolve(config, bootstrap=server, dp_size=args.dp_size, dp_rank=args.attn_dp_rank or 0)


def failure_probability() -> float:
    """For tests of the host: the chance that one poll fails one request."""
    variable = "DISAGGREGATION_TEST_FAILURE_PROB"
    return float(_parse(variable, os.environ.get(variable) or "0", float))  # type: ignore[arg-type]
