"""What the coordinator and its workers tell each other."""

from __future__ import annotations

from typing import Literal

import msgspec

ITEM_BYTES = 2
"""Every cache holds bfloat16."""
BUSY_STEP_S = 0.002
"""How long a busy host holds the GIL between polls."""


class BenchError(Exception):
    """A row could not be measured. The text names the cause."""


class Place(msgspec.Struct, frozen=True):
    """What a worker knows of its own host. It never comes over the network."""

    host: str
    folder: str
    peers: str | None
    rdma_device: str | None
    secret: str | None
    verbose: bool = False
    port_range: tuple[int, int] | None = None


class Shape(msgspec.Struct, frozen=True):
    buffers: int
    heads: int
    head_dim: int
    page_tokens: int

    @property
    def page_bytes(self) -> int:
        """One page in all buffers and on all ranks."""
        return self.buffers * self.page_tokens * self.heads * self.head_dim * ITEM_BYTES

    def folded(self) -> Shape:
        """The same bytes in one buffer, where neighbouring pages are one contiguous range."""
        return Shape(1, self.heads * self.buffers, self.head_dim, self.page_tokens)


Kind = Literal[
    "kv", "floor", "embedding", "blocking", "sleeping", "nvlink_intra", "nixl", "tokenspeed", "sockets"
]
TransportName = Literal["tcp", "mooncake", "local"]


class Setup(msgspec.Struct, frozen=True):
    """One contender's pools and endpoints. Page 0 is never used, since TokenSpeed reserves it."""

    kind: Kind
    shape: Shape
    pool_pages: int
    device: str = "cpu"
    transport: TransportName = "tcp"
    path: Literal["staged", "direct"] = "staged"
    """Mooncake's."""
    transport_options: dict[str, str | int] = {}
    sockets: int = 1
    """How many plain ones."""
    staging_bytes: int | None = None
    expandable: bool = False
    """Whether a pool on a GPU lies in expandable segments, which are virtual memory."""
    is_exportable: bool = True
    """Whether those can be mapped by another process."""
    stages_twice: bool = False
    """Whether a local sender gathers into a ring of its own, as on RDMA. The write is then one plain copy."""


class NixlSetup(msgspec.Struct, frozen=True):
    tcp: bool
    head_major: bool
    """Whether a page holds head after head, and not token after token."""
    threads: int
    """In bare NIXL's pool."""


class Job(msgspec.Struct, frozen=True, array_like=True):
    room: int
    source: list[int]
    destination: list[int]
    tokens: int
    prefix_tokens: int = 0


class Address(msgspec.Struct, frozen=True):
    host: str
    port: int


class Arrival(msgspec.Struct, frozen=True, array_like=True):
    """One row of a trace."""

    time_s: float
    tokens: int
    output_tokens: int
    blocks: list[int]


class Run(msgspec.Struct):
    """What one rank saw. The keys are rooms, and the times are on the rank's own clock."""

    began_s: dict[int, float] = {}
    ended_s: dict[int, float] = {}
    cpu_s: float = 0.0
    grown_bytes: int = 0
    steps_s: list[float] = []
    polls_s: list[float] = []
    moved_bytes: int = 0
    moved_runs: int = 0
