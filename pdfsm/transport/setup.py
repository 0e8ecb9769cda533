"""What a transport is told of its rank, in the endpoint's constructor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import msgspec
import torch

from pdfsm._config import Config
from pdfsm.transport.base import Copier, Transport
from pdfsm.wire.messages import Caps, printable

NO_POOL = "embeddings have no pool to share"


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
