"""What a transport is told of its rank, in the endpoint's constructor."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import msgspec
import torch

from pdfsm._config import Config
from pdfsm.transports.base import Copier, Transport
from pdfsm.transports.memory import Block
from pdfsm.transports.staging import StagedTransport
from pdfsm.wire.messages import Caps, printable

NO_POOL = "embeddings have no pool to share"
# Beside a busy host a slot is back after about two of its steps, and not all of a ring is in flight.
_RING_S = 0.01
_MOST_SHARE_OF_GPU = 1 / 128


class Region(NamedTuple):
    address: int
    size_bytes: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Region:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return cls(tensor.data_ptr(), (last + 1) * tensor.element_size())


@attrs.frozen
class Setup:
    config: Config
    is_sender: bool
    ip: str
    """To listen on. Peers dial `host`."""
    device: torch.device
    cache: Sequence[Region]
    """One for each buffer; they may overlap. Embeddings have none, as each request brings its tensors."""
    copier: Copier
    wake: Callable[[], None]
    """Has the handles polled soon. Any thread may call it."""

    @property
    def host(self) -> str:
        return self.config.advertise_host or self.ip


Factory: TypeAlias = Callable[[Setup], Sequence[Transport | Caps]]
"""Returns its paths, best first. One that this rank cannot take is given as `unavailable` caps."""


def unavailable(caps: Caps, reason: str) -> Caps:
    return msgspec.structs.replace(caps, unavailable_reason=printable(reason))


def ring_bytes(config: Config, device: torch.device, link_gbps: float) -> int:
    """The default grows to keep a quick link full."""
    if config.staging_bytes != attrs.fields(Config).staging_bytes.default or device.type != "cuda":
        return config.staging_bytes
    most_bytes = torch.cuda.get_device_properties(device).total_memory * _MOST_SHARE_OF_GPU
    wanted_bytes = int(min(link_gbps * 1e9 / 8 * _RING_S, most_bytes))
    return max(config.staging_bytes, wanted_bytes >> 21 << 21)


def staged(
    setup: Setup, writer: Callable[[Sequence[Region]], Transport], *, on_device: bool = False
) -> Transport:
    """The path `staged`: gather into a ring, write it in one run, and let the receiver scatter.

    `writer` is given the ring as its only region, and returns a transport in the `write` mode. The ring is
    in host memory, unless `on_device` puts it on the cache's GPU.
    """
    ring = Block.private(setup.config.staging_bytes, setup.device, on_device)
    inner = writer([Region(ring.address, ring.size_bytes)])
    if inner.caps.mode != "write":
        inner.close()
        raise ValueError(f"staged() needs a transport in the mode 'write', not {inner.caps.mode!r}")
    transport = StagedTransport(inner, ring, setup.copier, time.monotonic)
    transport.registers_on_demand, transport.is_optional = inner.registers_on_demand, inner.is_optional
    transport.descriptors_per_peer = inner.descriptors_per_peer
    return transport
