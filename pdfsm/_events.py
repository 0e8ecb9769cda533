"""What `poll()` returns, and the records that requests are made of."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Final, SupportsFloat, SupportsIndex, TypeAlias

import attrs

if TYPE_CHECKING:
    import torch

MAX_ROOM = 2**64 - 1
MAX_RECEIVERS = 256
MAX_SPEC_CANDIDATES = 4096
MAX_EXTRA_BYTES = 1 << 20


class FailureReason(enum.Enum):
    ABORTED = "aborted"
    """`abort` was called on this side."""
    PEER_ABORTED = "peer_aborted"
    """`abort` was called on the other side."""
    CLOSED = "closed"
    """This endpoint was closed, or is draining."""
    BOOTSTRAP_TIMEOUT = "bootstrap_timeout"
    """The sender could not be reached."""
    BOOTSTRAP_REFUSED = "bootstrap_refused"
    """The bootstrap server has another secret, protocol version or kind of sender."""
    CLAIM_TIMEOUT = "claim_timeout"
    """The other side never registered the room."""
    TRANSFER_TIMEOUT = "transfer_timeout"
    """A started transfer, or the forward pass it waits for, made no progress."""
    PEER_LOST = "peer_lost"
    """A rank of the other side died, froze, restarted or closed."""
    ROOM_COLLISION = "room_collision"
    """Two live requests share a room."""
    LAYOUT_MISMATCH = "layout_mismatch"
    """The two sides hold data that cannot be mapped onto each other."""
    MODEL_MISMATCH = "model_mismatch"
    """The two sides have different model ids, or only one has any."""
    REQUEST_MISMATCH = "request_mismatch"
    """The two sides disagree on the request: its fingerprint, tokens or rows."""
    TRANSPORT_ERROR = "transport_error"
    """The sides share no transport, or a write failed."""
    CHECKSUM_MISMATCH = "checksum_mismatch"
    """With `Config.verify`, the bytes changed on their way."""
    LIMIT_EXCEEDED = "limit_exceeded"
    """A limit on peers, unclaimed rooms or size was reached."""
    GROUP_FAILED = "group_failed"
    """A collective failed, or a rank never registered the request."""
    INTERNAL_ERROR = "internal_error"
    """One of the endpoint's threads died."""
    FENCE_FAILED = "fence_failed"
    """A write could not be stopped. Unlike with any other reason, the pages are not safe to reuse."""
    POLICY = "policy"
    """A transition with `fail` in a user's spec, on either side."""


def integer(name: str, value: object, low: int, high: int) -> int:
    """`value` as a plain integer within bounds, or a `ValueError` that names it."""
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        number = low - 1
    if isinstance(value, bool) or not low <= number <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")
    return number


def seconds(name: str, value: object) -> float:
    """A time to wait. None is for ever."""
    number = math.inf if value is None else math.nan
    if hasattr(value, "__float__"):
        number = float(value)
    if math.isnan(number):
        raise ValueError(f"{name} must be a number of seconds or None, not {value!r}")
    return number


def _token_id(value: SupportsIndex) -> int:
    return integer("a token id", value, 0, 2**31 - 1)


def _token_count(value: SupportsIndex) -> int:
    return integer("cached_tokens", value, 0, 2**31 - 1)


def _token_ids(values: Iterable[SupportsIndex] | None) -> tuple[int, ...]:
    values = () if values is None else values
    ids = tuple(integer("a speculative candidate", value, -(2**31), 2**31 - 1) for value in values)
    if len(ids) > MAX_SPEC_CANDIDATES:
        raise ValueError(f"{len(ids)} speculative candidates exceed the limit of {MAX_SPEC_CANDIDATES}")
    return ids


def _logprob(value: SupportsFloat | None) -> float | None:
    return None if value is None else float(value)


def _ranked(pairs: Iterable[tuple[SupportsIndex, SupportsFloat]] | None) -> tuple[tuple[int, float], ...]:
    try:
        return () if pairs is None else tuple((_token_id(token), float(logprob)) for token, logprob in pairs)
    except TypeError as error:
        raise ValueError(f"top_logprobs must be (token id, logprob) pairs: {error}") from None


def _extra(value: bytes | bytearray | memoryview) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise ValueError(f"extra must be bytes, not {type(value).__name__}")
    if len(extra := bytes(value)) > MAX_EXTRA_BYTES:
        raise ValueError(f"{len(extra)} extra bytes exceed the limit of {MAX_EXTRA_BYTES}")
    return extra


@attrs.frozen
class FirstToken:
    """The token that prefill sampled. `top_logprobs` holds (token id, logprob) pairs.

    `extra` is whatever else the host sends with it, such as a hidden state.
    """

    id: int = attrs.field(converter=_token_id)
    logprob: float | None = attrs.field(default=None, converter=_logprob, kw_only=True)
    top_logprobs: tuple[tuple[int, float], ...] = attrs.field(default=(), converter=_ranked, kw_only=True)
    spec_candidates: tuple[int, ...] = attrs.field(default=(), converter=_token_ids, kw_only=True)
    cached_tokens: int = attrs.field(default=0, converter=_token_count, kw_only=True)
    extra: bytes = attrs.field(default=b"", converter=_extra, kw_only=True, repr=False)


class Later(enum.Enum):
    LATER = "later"


LATER: Final = Later.LATER
"""As `send(first_token=)`: the token follows through `set_first_token`."""


@attrs.frozen
class BootstrapInfo:
    """Where a request's sender serves bootstrap, and the room that the router gave both sides."""

    host: str
    port: int
    room: int
    dp_rank: int | None = None

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.host, str) or not self.host or len(self.host) > 255:
            raise ValueError(f"host must be an address or a host name, not {self.host!r}")
        object.__setattr__(self, "host", self.host.strip("[]"))
        object.__setattr__(self, "port", integer("port", self.port, 1, 65535))
        object.__setattr__(self, "room", integer("room", self.room, 0, MAX_ROOM))
        if self.dp_rank is not None:
            object.__setattr__(self, "dp_rank", integer("dp_rank", self.dp_rank, 0, 65535))


@attrs.frozen
class Bootstrapped:
    """On a sender, the destination is known. On a receiver, the sender is reachable."""

    request_id: str


@attrs.frozen
class Succeeded:
    """The sender's source is free."""

    request_id: str


@attrs.frozen
class RemotePrefillDone:
    """Every token that was asked for is in place, on every rank."""

    request_id: str
    first_token: FirstToken | None = None
    num_tokens: int | None = attrs.field(default=None, eq=False, kw_only=True)
    """The request's length, which with `receive(at_most=True)` is the sender's choice."""


@attrs.frozen
class EmbeddingsReady:
    """One tensor per item, in the order of registration. They belong to the host."""

    request_id: str
    embeddings: tuple[torch.Tensor, ...] = attrs.field(eq=False, repr=False)
    deepstack: tuple[torch.Tensor | None, ...] = attrs.field(eq=False, repr=False)


@attrs.frozen
class Failed:
    """The request ended. Its pages may be reused at once, unless the reason is `FENCE_FAILED`."""

    request_id: str
    reason: FailureReason
    detail: str


@attrs.frozen
class UserEvent:
    """An event that a user's spec emits. It ends nothing."""

    request_id: str
    name: str


Event: TypeAlias = Bootstrapped | Succeeded | RemotePrefillDone | EmbeddingsReady | Failed | UserEvent
FINAL_EVENTS = (Succeeded, RemotePrefillDone, EmbeddingsReady, Failed)
