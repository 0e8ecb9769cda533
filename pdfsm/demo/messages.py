"""What the demo's router and its ranks tell each other. Times are `time.monotonic()`."""

from __future__ import annotations

from typing import Literal, TypeAlias

import attrs

import pdfsm
from pdfsm.demo.model import Model, Prompt

Stage: TypeAlias = Literal["encode", "prefill", "decode"]


@attrs.frozen(kw_only=True)
class Options:
    transport: Literal["auto", "mooncake", "local", "tcp"]
    device: str
    prefill_tp: int
    decode_tp: int
    prefill_pp: int = 1
    decode_pp: int = 1
    layerwise: bool
    max_new_tokens: int
    zero_kv: bool


@attrs.frozen(kw_only=True)
class Request:
    """Decode is given the prompt's length, and never the prompt."""

    id: str
    room: int
    prompt_tokens: int
    prompt: Prompt | None


@attrs.frozen
class Job:
    model: Model
    options: Options
    requests: list[Request]


@attrs.frozen(kw_only=True)
class Ready:
    """A rank has its model and endpoints. `port` is where its stage serves bootstrap, if it sends."""

    port: int | None = None
    heads: range = range(0)
    layers: range = range(0)


@attrs.frozen
class Entered:
    """A request's state machine changed state."""

    request_id: str
    time_s: float
    link: Literal["embedding", "kv"]
    state: str


@attrs.frozen
class Computed:
    """A forward pass over the image or the prompt ended."""

    request_id: str
    time_s: float
    duration_s: float


@attrs.frozen
class Arrived:
    """Decode was given `RemotePrefillDone`."""

    request_id: str
    time_s: float


@attrs.frozen
class Decoded:
    request_id: str
    first_token: pdfsm.FirstToken
    tokens: tuple[int, ...]
    last: bool


@attrs.frozen(kw_only=True)
class Finished:
    """A rank's totals. `transport` and `bytes_received` describe the link into its stage."""

    tokens_run: int = 0
    bytes_received: int = 0
    transport: pdfsm.TransportChoice | None = None


@attrs.frozen
class Crashed:
    cause: str


Note: TypeAlias = Ready | Entered | Computed | Arrived | Decoded | Finished | Crashed
