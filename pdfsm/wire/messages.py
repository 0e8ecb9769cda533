"""Every message of the control plane. `docs/wire.md` tells their order, and how a release may add to them."""

from __future__ import annotations

from typing import Annotated, TypeAlias

import msgspec
from msgspec import Meta

from pdfsm._config import MAX_STAGES
from pdfsm._events import MAX_EXTRA_BYTES, MAX_SPEC_CANDIDATES, FailureReason, FirstToken
from pdfsm.layout.buffers import MAX_BUFFERS, MAX_RANKS, MAX_TOKENS, Layout, Name
from pdfsm.layout.slices import MAX_SLICES, Slice

WIRE_VERSION = 2
MAX_DETAIL = 4000
MAX_BATCH = 64
MAX_SEGMENTS = 256

MAX_NUMBER = 2**63 - 1
PROBE_CLAIM = 0
"""No claim has this number. A transfer for it brings a fixed pattern, and nothing of the cache."""

Number = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]
Positive = Annotated[int, Meta(ge=1, le=MAX_NUMBER)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Ranks = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
Stages = Annotated[int, Meta(ge=1, le=MAX_STAGES)]
Text = Annotated[str, Meta(max_length=MAX_DETAIL)]
Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Pointer = Annotated[int, Meta(ge=0, lt=1 << 62)]
_TokenId = Annotated[int, Meta(ge=0, lt=1 << 31)]
Address: TypeAlias = tuple[Name, Port]
_REASONS = {reason.value: reason for reason in FailureReason}


class _Record(msgspec.Struct, frozen=True, array_like=True, gc=False):
    pass


class Failure(_Record, frozen=True, tag="Failure"):
    code: Name
    detail: Text
    by_sender: bool
    is_surplus: bool = False
    """The room had no place for this receiver, so it has spent none."""

    @property
    def reason(self) -> FailureReason:
        """A later release may know more reasons. Its detail still tells the cause."""
        return _REASONS.get(self.code, FailureReason.PEER_LOST)


class Token(_Record, frozen=True):
    id: _TokenId
    logprob: float | None
    top_logprobs: Annotated[tuple[tuple[_TokenId, float], ...], Meta(max_length=1 << 16)]
    spec_candidates: Annotated[
        tuple[Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)], ...], Meta(max_length=MAX_SPEC_CANDIDATES)
    ]
    cached_tokens: _TokenId
    extra: Annotated[bytes, Meta(max_length=MAX_EXTRA_BYTES)] = b""

    @classmethod
    def of(cls, token: FirstToken) -> Token:
        return cls(*[getattr(token, name) for name in cls.__struct_fields__])

    @property
    def size_bytes(self) -> int:
        return 16 * (len(self.top_logprobs) + len(self.spec_candidates)) + len(self.extra)

    def public(self) -> FirstToken:
        return FirstToken(**msgspec.structs.asdict(self))


class Receipt(_Record, frozen=True, tag="Receipt"):
    """A receiving rank's account, for its group, of whose data it got: one set of origins per room."""

    origins: tuple[tuple[bytes, ...], ...]
    token: Token | None
    num_tokens: Tokens = 0
    model_id: Name | None = None


class Served(_Record, frozen=True, tag="Served"):
    """A sending rank's account, for its group, of which receivers got all, and why one did not."""

    receivers: tuple[bytes, ...]
    loss: Failure | None


class Caps(_Record, frozen=True):
    """One path that bytes can take. It is all that the protocol knows of a transport."""

    transport: Name
    path: Name
    mode: Name
    """`write`: the sender writes the pages. `staged`: it writes a slot, and the receiver scatters.
    `read`: the receiver reads, and then confirms that the source was held."""
    max_transfer_bytes: Positive
    max_in_flight: Positive
    scope: Name = ""
    """Two ranks can take the path only if theirs are equal, such as the machine."""
    scope_name: Name = "network"
    unavailable_reason: Text = ""
    min_run_bytes: Number = 0
    """Where the two caches' contiguous runs are shorter, a later path is taken if there is one."""
    carrier: Name = ""
    """What carries the bytes, for the operator, such as "RDMA"."""
    carrier_setting: Name = ""
    """If both ranks must have the same carrier: the setting that picks it."""
    near_scope: Name = ""
    near_carrier: Name = ""
    """What carries the bytes instead, between two ranks whose `near_scope` is equal."""
    max_runs: Number = 0
    """If each run takes long: about how many a transfer should have."""
    ring_bytes: Number = 0
    """Of a staged path whose ring is larger than `staging_bytes`."""
    is_last_resort: bool = False
    """Despite its `unavailable_reason`, it is taken with a peer that knows no other path."""


class Descriptor(_Record, frozen=True):
    """What a peer's transport needs to reach registered memory."""

    name: Name
    addresses: Annotated[tuple[Pointer, ...], Meta(max_length=MAX_BUFFERS)] = ()
    data: bytes = b""


class PeerInfo(_Record, frozen=True):
    """How a rank introduces itself."""

    epoch: Number
    """Of the rank's group: random, and new with every start."""
    rank: Number
    ranks: Ranks
    address: Address
    paths: Annotated[tuple[Caps, ...], Meta(max_length=64)]
    """Best first."""
    staging_bytes: Positive
    verify: bool = False
    layout: Layout | None = None
    readable: dict[Name, Descriptor] = {}
    """A sender's cache, for each path on which receivers read it."""
    takes_whole_claims: bool = False
    """Each transfer must be all of one claim. It may answer only once it has several, so none waits."""
    wire: int = WIRE_VERSION
    pp_rank: Number = 0
    pp_size: Stages = 1
    has_checksums: bool = True
    title: Name = ""
    """What messages call it, in place of its rank."""

    def __post_init__(self) -> None:
        if self.rank >= self.ranks or self.pp_rank >= self.pp_size:
            raise ValueError("the rank lies outside its group")


class Shard(_Record, frozen=True):
    """The rows of an embedding that one rank asks for. A `deepstack_width` of -1 is any but none."""

    row_start: Tokens
    rows: Tokens
    span: Tokens
    hidden: Tokens
    dtype: Name
    deepstack_width: Annotated[int, Meta(ge=-1, le=MAX_TOKENS)]


class TableUpdate(_Record, frozen=True):
    """A page table's entries from `start` on, as little-endian int32. Those before it are as they were."""

    start: Tokens
    entries: bytes


class Segment(_Record, frozen=True):
    """One claim's part of a transfer. In a slot, the segments lie packed one after the other."""

    claim_id: Number
    size_bytes: Pointer
    slices: Annotated[tuple[Slice, ...], Meta(max_length=MAX_SLICES)]


# Between two ranks.


class Hello(_Record, frozen=True, tag="Hello"):
    info: PeerInfo
    to_epoch: Number


class Welcome(_Record, frozen=True, tag="Welcome"):
    info: PeerInfo


class Ping(_Record, frozen=True, tag="Ping"):
    pass


class Pong(_Record, frozen=True, tag="Pong"):
    pass


class Bye(_Record, frozen=True, tag="Bye"):
    failure: Failure


class Nudge(_Record, frozen=True, tag="Nudge"):
    """To a rank of the same group: keep polling until you have polled so often."""

    polls: Number


class BufferInfo(_Record, frozen=True, tag="BufferInfo"):
    """The receiver's memory that the following transfers point into. A ring has a size."""

    path: Name
    descriptor: Descriptor
    size_bytes: Pointer


class PathRejected(_Record, frozen=True, tag="PathRejected"):
    """The receiver has fallen back to the next path."""

    path: Name
    why: Text


class TransferRequest(_Record, frozen=True, tag="TransferRequest"):
    """Each attempt has a `number` of its own. After a read, it only asks whether the source was held."""

    number: Number
    path: Name
    offset: Pointer
    segments: Annotated[tuple[Segment, ...], Meta(min_length=1, max_length=MAX_SEGMENTS)]


class TransferDone(_Record, frozen=True, tag="TransferDone"):
    """Nothing more is written. Each segment is stored, from a source held throughout, unless it is `void`."""

    number: Number
    void: dict[int, Text] = {}
    checksums: dict[int, Number] = {}


class TransferFailed(_Record, frozen=True, tag="TransferFailed"):
    """If `in_doubt`, some of it may still be written at any time. If `unusable`, the path did not connect."""

    number: Number
    why: Text
    in_doubt: bool
    unusable: bool = False


# About one room. The receiver numbers its claims, so a reused room is a new claim.


class Claim(_Record, frozen=True, tag="Claim"):
    claim_id: Number
    room: Annotated[int, Meta(ge=0)]
    fanout: Ranks
    """How many ranks of this receiver stage claim this room from this sender rank."""
    fingerprint: Name | None = None
    shard: Shard | None = None
    request: Annotated[bytes, Meta(max_length=32)] = b""
    """Names the receiver's request, alike on all its ranks and stages."""
    shared: bool = False
    """Another live request of this rank has the same room."""
    buffers: Number = 0
    """From a receiver in stages: how many buffers all of the sender's stages hold."""
    superseded: bool = False
    """It ended before first contact, and another request took its room. It counts only among several."""
    model_id: Name | None = None


class Accept(_Record, frozen=True, tag="Accept"):
    """`origin` names the sender's request, and `model_id` its model. `None` until it is registered."""

    claim_id: Number
    origin: Annotated[bytes, Meta(max_length=32)] | None
    model_id: Name | None = None
    is_tentative: bool = False
    """The first stage may yet find this receiver surplus. So `Finished` must wait for its `Accept`."""


class DstReady(_Record, frozen=True, tag="DstReady"):
    """The destination is known and may be written. `tables` is for paths that write the pages."""

    claim_id: Number
    tables: tuple[TableUpdate, ...] = ()


class ChunkReady(_Record, frozen=True, tag="ChunkReady"):
    """Tokens before `start` are computed, and those up to `stop` in the first `layers` layers."""

    claim_id: Number
    start: Tokens
    stop: Tokens
    layers: Annotated[int, Meta(ge=0, le=MAX_BUFFERS)]
    last: bool
    sealed: bool
    """Nothing more follows, and `token` is final."""
    token: Token | None = None
    tables: tuple[TableUpdate, ...] = ()
    """The sender's page tables, where the receiver needs them and they have changed."""
    stops: Number = 0
    """For a read: how many requests the sender has stopped so far, of which this is none."""
    coming: Annotated[int, Meta(ge=0, le=MAX_BUFFERS)] = 0
    """If the layers end all at once: how many will be computed by the next of these messages."""


class Finished(_Record, frozen=True, tag="Finished"):
    claim_id: Number
    unasked_bytes: Number = 0
    """What was read without asking, so that the sender can count it."""


class Cancel(_Record, frozen=True, tag="Cancel"):
    claim_id: Number
    failure: Failure
    is_unpaired: bool = False
    """From a receiver that had not heard of a request in the room."""


Message: TypeAlias = (
    Hello | Welcome | Ping | Pong | Bye | Nudge
    | BufferInfo | PathRejected | TransferRequest | TransferDone | TransferFailed
    | Claim | Accept | DstReady | ChunkReady | Finished | Cancel
)  # fmt: skip


class Envelope(_Record, frozen=True):
    """The receiver draws `link` and the sender `nonce`, so nothing said to an earlier process fits."""

    link: Number
    nonce: Number
    from_sender: bool
    sequence: Number
    messages: Annotated[tuple[Message, ...], Meta(min_length=1, max_length=MAX_BATCH)]


def printable(text: str) -> str:
    """Any user text, made fit for the wire."""
    text = text.encode(errors="backslashreplace").decode()
    return text if len(text) <= MAX_DETAIL else text[: MAX_DETAIL - 3] + "..."


def format_addr(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
