"""The `PDFSM_` variables. One that would have no effect is refused, since it may be meant as a safeguard."""

from __future__ import annotations

import difflib
import json
import os
import re
import string
from collections.abc import Callable, Mapping
from typing import Any

CONNECTOR_OPTIONS = {
    "trust_transfer_id": "bool",
    "host_memory_bytes": "int",
    "bidirectional_kv_xfer": "bool",
    "kv_recompute_threshold": "int",
    "decoder_kv_blocks_ttl": "float",
}
"""Of the engines' adapters. Every process admits them, as a fleet often shares one environment."""

_PREFIX = "PDFSM_"
_PADDING = string.whitespace + "\ufeff"
# A template that expands to nothing must not turn these off. Other empty variables count as unset.
_SAFEGUARDS = ("secret", "verify", "spec_dir", "port_range", "trust_transfer_id")
# What Kubernetes sets in every pod for a service whose name starts with "pdfsm".
_SERVICE_LINK = re.compile(
    r"\w+_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)"
)
_UNEXPANDED = re.compile(r"\$\(\w+\)|\$\{\w+\}")
_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def _address(text: str) -> tuple[str, int]:
    host, port = text.rsplit(":", 1)
    return host, int(port)


_FORMS: dict[str, tuple[Callable[[str], object], str]] = {
    "bool": (lambda text: _FLAGS[text.lower()], "0 or 1"),
    "int": (int, "an integer"),
    "float": (float, "a number"),
    "tuple[int, int]": (lambda text: tuple(map(int, text.split("-"))), "a range like 15000-15999"),
    "tuple[str, int]": (_address, "an address like prefill-0:8998"),
    "Mapping[str, Any]": (json.loads, "a JSON object"),
}


def variable_of(setting: str) -> str:
    return _PREFIX + setting.upper()


def read_variables(types: Mapping[str, str]) -> dict[str, Any]:
    """The settings that are set, each parsed by the text of its type annotation."""
    known, settings = {variable_of(name): name for name in types}, {}
    for variable, text in os.environ.items():
        variable, text = variable.strip(_PADDING), text.strip(_PADDING)
        if not _is_ours(variable, known) or _SERVICE_LINK.match(f"{variable}={text}"):
            continue
        if variable not in known:
            nearest = difflib.get_close_matches(variable.upper(), known, 1, 0.0)[0]
            raise ValueError(f"pdfsm has no variable {variable!r}. The nearest is {nearest}")
        name = known[variable]
        if _UNEXPANDED.fullmatch(text):
            raise ValueError(
                f"{variable} is {text!r}, which was not expanded: define that variable before it"
            )
        if text:
            settings[name] = _parse(variable, text, types[name])
        elif name in _SAFEGUARDS:
            raise ValueError(f"{variable} is empty: give it a value, or unset it")
    return settings


def _is_ours(variable: str, known: Mapping[str, str]) -> bool:
    """Also a known name in lower case, or with the letters of its prefix swapped."""
    head, _, rest = variable.upper().partition("_")
    return variable.startswith(_PREFIX) or (sorted(f"{head}_") == sorted(_PREFIX) and _PREFIX + rest in known)


def _parse(variable: str, text: str, annotation: str) -> object:
    parse, wanted = _FORMS.get(annotation.removesuffix(" | None"), (str, ""))
    try:
        return parse(text)
    except (KeyError, ValueError):
        raise ValueError(f"{variable} must be {wanted}, not {text!r}") from None
