"""Every message of the control plane. `docs/wire.md` tells the order they come in."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Annotated, TypeAlias

import msgspec
import numpy as np
from msgspec import Meta

from pdfsm._events import MAX_ROOM, MAX_SPEC_CANDIDATES, FailureReason, FirstToken
from pdfsm.layout.buffers import MAX_BUFFERS, MAX_RANKS, MAX_TOKENS, Layout, Name
from pdfsm.layout.cuts import MAX_CUTS, Cut
from pdfsm.layout.plan import Indices

MAX_DETAIL = 4000
MAX_BATCH = 64

Number = Annotated[int, Meta(ge=0, le=MAX_ROOM)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Ranks = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
Text = Annotated[str, Meta(max_length=MAX_DETAIL)]
Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Pointer = Annotated[int, Meta(ge=0, lt=1 << 62)]
_TokenId = Annotated[int, Meta(ge=0, lt=1 << 31)]
Address: TypeAlias = tuple[Name, Port]


class Path(enum.StrEnum):
    """How bytes travel, best first."""

    CUDA_IPC = "cuda_ipc"
    SHARED_MEMORY = "shared_memory"
    DIRECT = "direct"
    STAGED = "staged"

    @property
    def transport(self) -> str:
        return "local" if self in (Path.CUDA_IPC, Path.SHARED_MEMORY) else "mooncake"


class _Record(msgspec.Struct, frozen=True, array_like=True):
    pass


class _Tagged(_Record, frozen=True, tag=True):
    pass


class Failure(_Tagged, frozen=True):
    reason: FailureReason
    detail: Text
    by_sender: bool


class Token(_Record, frozen=True):
    id: _TokenId
    logprob: float | None
    top_logprobs: Annotated[tuple[tuple[_TokenId, float], ...], Meta(max_length=1 << 16)]
    spec_candidates: Annotated[
        tuple[Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)], ...], Meta(max_length=MAX_SPEC_CANDIDATES)
    ]
    cached_tokens: _TokenId

    @classmethod
    def of(cls, token: FirstToken) -> Token:
        return cls(token.id, token.logprob, token.top_logprobs, token.spec_candidates, token.cached_tokens)

    def public(self) -> FirstToken:
        return FirstToken(**msgspec.structs.asdict(self))


class Receipt(_Tagged, frozen=True):
    """A receiving rank's account, for its group, of whose data it got: one set of origins per room."""

    origins: tuple[tuple[bytes, ...], ...]
    token: Token | None


class Card(_Record, frozen=True):
    """How a rank introduces itself."""

    group: Number
    """The epoch of the rank's group: random, and new with every start."""
    rank: Number
    ranks: Ranks
    address: Address
    machine: Name
    """Equal for processes that can share memory."""
    paths: dict[Path, Text]
    """Empty text where the rank can take the path, else why it cannot."""
    staging_bytes: Annotated[int, Meta(ge=1, le=MAX_ROOM)]
    verify: bool = False
    layout: Layout | None = None
    bases: Annotated[tuple[Pointer, ...], Meta(max_length=MAX_BUFFERS)] = ()
    """The buffers' addresses, where the other side reaches into the cache itself."""
    ipc: bytes = b""
    foreign: bool = False
    """A TokenSpeed peer, for which a bridge speaks."""

    def __post_init__(self) -> None:
        if self.rank >= self.ranks and not self.foreign:
            raise ValueError("the rank lies outside its group")


class Shard(_Record, frozen=True):
    """The rows of an embedding that one rank asks for. A `deepstack_width` of -1 is any but none."""

    row_start: Tokens
    rows: Tokens
    span: Tokens
    hidden: Tokens
    dtype: Name
    deepstack_width: Annotated[int, Meta(ge=-1, le=MAX_TOKENS)]


# Between two ranks.


class Hello(_Tagged, frozen=True):
    card: Card
    to_group: Number


class Welcome(_Tagged, frozen=True):
    card: Card


class Ping(_Tagged, frozen=True):
    pass


class Pong(_Tagged, frozen=True):
    pass


class Bye(_Tagged, frozen=True):
    failure: Failure


class Register(_Tagged, frozen=True):
    """The memory that the following pulls point into."""

    path: Path
    name: Name
    base: Pointer
    size_bytes: Pointer


class Nudge(_Tagged, frozen=True):
    """To a rank of the same group: keep polling until you have polled so often."""

    polls: Number


# About one room. The receiver numbers its claims with tickets, so a reused room is a new ticket.


class Claim(_Tagged, frozen=True):
    ticket: Number
    room: Number
    fanout: Ranks
    """How many receiver ranks claim this room from this sender rank."""
    fingerprint: Name | None = None
    shard: Shard | None = None


class Accept(_Tagged, frozen=True):
    """`origin` names the sender's request. It is `None` until that is registered."""

    ticket: Number
    origin: Annotated[bytes, Meta(max_length=32)] | None


class Ready(_Tagged, frozen=True):
    """The destination is known and may be written. `tables` is for the direct path."""

    ticket: Number
    tables: tuple[bytes, ...] = ()


class Offer(_Tagged, frozen=True):
    """Tokens before `start` are computed, and those up to `stop` in the first `stages` layers."""

    ticket: Number
    start: Tokens
    stop: Tokens
    stages: Annotated[int, Meta(ge=0, le=MAX_BUFFERS)]
    last: bool
    sealed: bool
    """Nothing more follows, and `token` is final."""
    token: Token | None = None
    tables: tuple[bytes, ...] | None = None
    """The sender's page tables, where the receiver needs them and they have changed."""
    halts: Number = 0
    """For a read in place: how many requests the sender has halted so far, not counting this one."""


class Pull(_Tagged, frozen=True):
    """Each attempt at some bytes has a `number` of its own."""

    ticket: Number
    number: Number
    path: Path
    address: Pointer = 0
    cuts: Annotated[tuple[Cut, ...], Meta(max_length=MAX_CUTS)] = ()


class Landed(_Tagged, frozen=True):
    """Every byte of the pull is stored, and the source was held throughout."""

    number: Number
    checksum: Number | None = None


class Dropped(_Tagged, frozen=True):
    """The pull was not served. Unless `clean`, part of it may still be written at any time."""

    number: Number
    clean: bool
    why: Text


class Finished(_Tagged, frozen=True):
    ticket: Number
    unasked_bytes: Number = 0
    """What was read in place without a pull, so that the sender can count it."""


class Cancel(_Tagged, frozen=True):
    ticket: Number
    failure: Failure


Message: TypeAlias = (
    Hello | Welcome | Ping | Pong | Bye | Register | Nudge
    | Claim | Accept | Ready | Offer | Pull | Landed | Dropped | Finished | Cancel
)  # fmt: skip


class Envelope(_Record, frozen=True):
    """The receiver draws `link` and the sender `nonce`, so nothing said to an earlier process fits."""

    link: Number
    nonce: Number
    from_sender: bool
    sequence: Number
    messages: Annotated[tuple[Message, ...], Meta(min_length=1, max_length=MAX_BATCH)]


def pack_tables(tables: Iterable[Indices]) -> tuple[bytes, ...]:
    return tuple(table.astype("<i4").tobytes() for table in tables)


def unpack_tables(tables: Iterable[bytes]) -> tuple[Indices, ...]:
    return tuple(np.frombuffer(table, "<i4", len(table) // 4).astype(np.int64) for table in tables)


def printable(text: str) -> str:
    """Any user text, made fit for the wire."""
    text = text.encode(errors="backslashreplace").decode()
    return text if len(text) <= MAX_DETAIL else text[: MAX_DETAIL - 3] + "..."


def spell(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
