"""An endpoint's `Config` inside an engine: the engine's own arguments, and the `PDFSM_` variables."""

from __future__ import annotations

import os
from typing import Any

import attrs

from pdfsm._config import Config, variables
from pdfsm._environment import CONNECTOR_OPTIONS, variable_of
from pdfsm._events import integer
from pdfsm.transports import rdma_cards

__all__ = [
    "connector_options",
    "integer",
    "layer_interval",
    "read_config",
    "trusts_transfer_id",
    "variables",
    "with_cards",
]

_LAYER_GROUPS = 8
_PLACE = ("port", "bootstrap", "dp_rank", "dp_size", "pp_rank", "pp_size")


def read_config(*, has_own_port: bool = False, **defaults: Any) -> Config:
    """The engine places its ranks, so a variable that would place them is refused."""
    for name in _PLACE:
        if name in variables() and not (name == "port" and has_own_port):
            raise ValueError(f"{variable_of(name)} has no effect in an engine, which sets {name}: unset it")
    return Config.from_env(**defaults)


def layer_interval(num_layers: int) -> int:
    """Each group of layers takes the GIL from the forward pass. The last one's time is not hidden."""
    return max(1, num_layers // _LAYER_GROUPS)


def connector_options() -> dict[str, Any]:
    return {name: value for name, value in variables().items() if name in CONNECTOR_OPTIONS}


def trusts_transfer_id(config: Config) -> bool:
    """Nobody signs such parameters, so with a secret the operator must vouch for the router."""
    return bool(variables().get("trust_transfer_id", config.secret is None))


def with_cards(config: Config, named: str | None) -> Config:
    """SGLang and TokenSpeed look for cards unless some are named, and use TCP if there are none."""
    if config.rdma_device or config.transport == "local":
        return config
    found = any(not card.problem for card in rdma_cards.cards()) and not os.environ.get("MC_FORCE_TCP")
    return attrs.evolve(config, rdma_device=named or ("auto" if found else None))
