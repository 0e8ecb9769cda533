"""A connector's extra config: the fields of `pdfsm.Config`, and a few of the connector's own."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Annotated, Any

import attrs
import msgspec

from pdfsm import Config
from pdfsm.engine.settings import connector_options, read_config, trusts_transfer_id
from pdfsm.hosts.vllm import _ray

_ray.carry_variables()
# Each DP engine serves its own bootstrap, and its responses say where.
_CONFIG_FIELDS = attrs.fields_dict(Config).keys() - {"bootstrap", "dp_rank", "dp_size", "pp_rank", "pp_size"}
# A claim is only a proxy's hop away. This is `NixlConnector`'s lease.
_CLAIM_TIMEOUT_S = 30.0


class Options(msgspec.Struct, frozen=True):
    """All but the first two have the names and the defaults of `NixlConnector`'s."""

    trust_transfer_id: bool = False
    host_memory_bytes: Annotated[int, msgspec.Meta(ge=0)] = 0
    bidirectional_kv_xfer: bool = False
    kv_recompute_threshold: int = 64
    decoder_kv_blocks_ttl: float = 480.0


def read_settings(given: Mapping[str, Any], dp_index: int = 0, **defaults: Any) -> tuple[Config, Options]:
    known = _CONFIG_FIELDS | set(Options.__struct_fields__)
    if unknown := given.keys() - known:
        raise ValueError(f"pdfsm has no setting {min(unknown)!r}; it has {', '.join(sorted(known))}")
    defaults = {
        "host": os.environ.get("VLLM_HOST_IP") or _ray.node_address(dict(given)) or "127.0.0.1",
        "port": 0,
        "claim_timeout_s": _CLAIM_TIMEOUT_S,
        **defaults,
    }
    fields = {name: value for name, value in given.items() if name in _CONFIG_FIELDS}
    config = attrs.evolve(read_config(has_own_port=True, **(defaults | fields)), **fields)
    try:
        unsigned = {"trust_transfer_id": trusts_transfer_id(config)}
        options = msgspec.convert({**unsigned, **connector_options(), **given}, Options)
    except msgspec.ValidationError as error:
        raise ValueError(f"a setting of pdfsm is wrong: {error}") from None
    return attrs.evolve(config, port=config.port and config.port + dp_index), options
