"""The `transport_options` of `tcp`."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping
from typing import Any

import attrs

from pdfsm._events import integer

MAX_STREAMS = 64
COMPRESSION = ("auto", "on", "off")
_CHOICES = {"compression": COMPRESSION, "path": ("auto", "direct", "staged")}
_LEAST_DEFAULT_STREAMS, _MOST_DEFAULT_STREAMS = 2, 8


def cores() -> int:
    return len(os.sched_getaffinity(0))


@attrs.frozen
class Options:
    streams: int
    compression: str = "auto"
    path: str = "auto"

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        known = attrs.fields_dict(cls)
        if unknown := given.keys() - known.keys():
            raise ValueError(f"tcp has the transport_options {', '.join(known)}, and not {min(unknown)!r}")
        for name, choices in _CHOICES.items():
            if given.get(name, "auto") not in choices:
                raise ValueError(f"tcp's {name} must be one of {', '.join(choices)}, not {given[name]!r}")
        default = min(max(cores() // 2, _LEAST_DEFAULT_STREAMS), _MOST_DEFAULT_STREAMS)
        streams = integer("tcp's streams", given.get("streams", default), 1, MAX_STREAMS)
        options = cls(**{**given, "streams": streams})
        # An engine's image may have pdfsm without its dependencies, and bytes move without this one.
        if importlib.util.find_spec("zstandard") is not None:
            return options
        if options.compression == "on":
            raise ImportError("tcp's compression='on' needs a codec: pip install zstandard")
        return attrs.evolve(options, compression="off")
