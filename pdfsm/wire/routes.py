"""What senders tell the bootstrap server, and what receivers learn from it."""

from __future__ import annotations

from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta

from pdfsm._config import MAX_STAGES
from pdfsm.layout.buffers import MAX_RANKS, Layout, Name
from pdfsm.wire.messages import Address, Number, Port, Ranks, Stages, Text

ROUTES_VERSION = 1
"""Of these records. Ranks of every wire version find each other through them."""

NO_WIRE = 0
"""The wire version of a sender that has registered without a `Listing`, and speaks frames of its own."""

Payload: TypeAlias = Literal["kv", "embedding"]
_DpSize = Annotated[int, Meta(ge=1, le=65536)]


class Listing(msgspec.Struct, frozen=True):
    """pdfsm's addition to a registration. Only a group's first rank sends the layout."""

    protocol: int
    payload: Payload = msgspec.field(name="cargo")
    epoch: Number = msgspec.field(name="group")
    error: Text = msgspec.field(default="", name="ailment")
    leaving: bool = False
    layout: Layout | None = None
    wire: int = 1
    pp_rank: Number = 0
    pp_size: Stages = 1
    model_id: Name | None = None

    def __post_init__(self) -> None:
        if self.pp_rank >= self.pp_size:
            raise ValueError("pp_rank and pp_size do not fit together")


class Registration(msgspec.Struct, frozen=True):
    """The body of `PUT /route`, in TokenSpeed's words. `engine_rank` counts through all DP groups."""

    world_size: Annotated[int, Meta(ge=1, le=65536 * MAX_RANKS)]
    dp_size: _DpSize
    rank_ip: Name
    rank_port: Port
    engine_rank: Number
    role: Literal["Prefill"] = "Prefill"
    pdfsm: Listing | None = None

    def __post_init__(self) -> None:
        if self.world_size % self.dp_size or self.engine_rank >= self.world_size or self.ranks > MAX_RANKS:
            raise ValueError("engine_rank, world_size and dp_size do not fit together")

    @property
    def ranks(self) -> Ranks:
        return self.world_size // self.dp_size

    @property
    def place(self) -> tuple[int, int, int]:
        """Its DP rank, pipeline stage and rank."""
        dp_rank, rank = divmod(self.engine_rank, self.ranks)
        return dp_rank, self.pdfsm.pp_rank if self.pdfsm else 0, rank


class Complaint(msgspec.Struct, frozen=True):
    """The body of `PUT /unreachable`. Without a `problem`, it takes an earlier one back."""

    receiver: Address
    sender: Address
    problem: Text


class SenderGroup(msgspec.Struct, frozen=True):
    epoch: Number
    addresses: Annotated[tuple[Address, ...], Meta(min_length=1, max_length=MAX_RANKS)]
    layout: Layout | None = None
    wire: int = 1
    pp_rank: int | None = None
    """None without pipeline stages."""
    later_stages: Annotated[tuple[SenderGroup, ...], Meta(max_length=MAX_STAGES)] = ()
    model_id: Name | None = None
    """For routers. Requests compare their own, since this one may change."""

    @property
    def stages(self) -> tuple[SenderGroup, ...]:
        return self, *self.later_stages


class RouteTable(msgspec.Struct, frozen=True):
    """Lists a DP group by its first stage, once each stage's ranks have all registered under one epoch."""

    protocol: int
    payload: Payload = msgspec.field(name="cargo")
    dp_size: _DpSize
    groups: dict[int, SenderGroup]
    missing: Text = ""
    """Some of the pipeline stages that keep a group from being listed."""
    partial: dict[int, SenderGroup] = {}
    """The other stages of such groups."""


class NoRoute(msgspec.Struct, frozen=True):
    """`final` when asking again cannot help."""

    why: str
    final: bool = False
    is_refused: bool = False
    """The machine is there, and nothing listens on the port."""
