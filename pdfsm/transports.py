"""What another package needs to add a transport. See `docs/custom_transports.md`."""

import numpy as np
import numpy.typing as npt

from pdfsm.layout.plan import Plan, descriptors
from pdfsm.transport.base import Connection, Handle, Registration, Status, Transport, TransportError
from pdfsm.transport.setup import Region, Setup, staged
from pdfsm.wire.messages import Caps, Descriptor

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


def runs(plan: Plan) -> npt.NDArray[np.int64]:
    """A row of (source address, destination address, length in bytes) for each contiguous run of the plan."""
    return np.stack(descriptors(plan), axis=1)
