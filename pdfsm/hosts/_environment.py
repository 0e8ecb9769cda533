"""Settings for hosts that have no place for ours: the `PDFSM_*` variables."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any

import attrs

from pdfsm._config import Config
from pdfsm.transport import rdma_cards

_SET_BY_THE_HOST = ("port", "bootstrap", "dp_rank", "dp_size", "pp_rank", "pp_size")
_FLAGS = {"1": True, "true": True, "0": False, "false": False}
_FORMS: dict[str, tuple[Callable[[str], object], str]] = {
    "bool": (lambda text: _FLAGS[text.lower()], "0 or 1"),
    "int": (int, "an integer"),
    "float": (float, "a number"),
    "tuple[int, int]": (lambda text: tuple(map(int, text.split("-"))), "a range like 15000-15999"),
    "Mapping[str, Any]": (json.loads, "a JSON object"),
}


def environment_settings() -> dict[str, Any]:
    """Reads `PDFSM_HOST` for `host`, and so on."""
    settings = {}
    for field in attrs.fields(Config):
        variable = f"PDFSM_{field.name.upper()}"
        if field.name not in _SET_BY_THE_HOST and os.environ.get(variable):
            settings[field.name] = read_variable(variable, str(field.type).removesuffix(" | None"))
    return settings


def read_variable(variable: str, kind: str) -> Any:
    text, (parse, wanted) = os.environ[variable], _FORMS.get(kind, (str, ""))
    try:
        return parse(text)
    except (KeyError, ValueError):
        raise ValueError(f"{variable} must be {wanted}, not {text!r}") from None


def with_cards(config: Config, named: str | None) -> Config:
    """SGLang and TokenSpeed look for cards unless some are named, and use TCP if there are none."""
    if config.rdma_device or config.transport == "local":
        return config
    found = any(not card.problem for card in rdma_cards.cards()) and not os.environ.get("MC_FORCE_TCP")
    return attrs.evolve(config, rdma_device=named or ("auto" if found else None))
