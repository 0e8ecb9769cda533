"""What another package needs to add a transport: see `docs/custom_transports.md`. The modules are private."""

import importlib
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from pdfsm.layout.plan import Plan, descriptors
from pdfsm.transports.base import Connection, Handle, Registration, Status, Transport, TransportError
from pdfsm.wire.messages import Caps, Descriptor

if TYPE_CHECKING:
    from pdfsm.transports.setup import Region, Setup, staged

__all__ = [
    "Caps",
    "Connection",
    "Descriptor",
    "Handle",
    "Plan",
    "Region",
    "Registration",
    "Setup",
    "Status",
    "Transport",
    "TransportError",
    "runs",
    "staged",
]


def __getattr__(name: str) -> object:
    """The rest needs torch, and the checker runs without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("pdfsm.transports.setup"), name)


def runs(plan: Plan) -> npt.NDArray[np.int64]:
    """A row of (source address, destination address, length in bytes) for each contiguous run of the plan."""
    return np.stack(descriptors(plan), axis=1)
