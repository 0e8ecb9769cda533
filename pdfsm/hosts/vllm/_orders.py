"""What vLLM's scheduler process tells its workers at each step.

Every order names a transfer, not a request: clients choose request ids, so those may be long, or come again
while an earlier transfer is still ending.
"""

from __future__ import annotations

import math

import attrs

from pdfsm import BootstrapInfo, FirstToken
from pdfsm.hosts.vllm._layout import Blocks


@attrs.frozen
class Offer:
    transfer_id: str
    room: int
    fingerprint: bytes | None


@attrs.frozen
class Stream:
    """Tokens that this step's forward pass completes."""

    transfer_id: str
    blocks: Blocks
    num_tokens: int
    new_tokens: int
    """Those of them that no earlier order had."""


@attrs.frozen
class Send:
    """vLLM holds the request's blocks until it is reported."""

    transfer_id: str
    request_id: str
    blocks: Blocks
    num_tokens: int
    lease_s: float
    step: int
    """The last whose forward pass wrote the blocks."""
    first_token: FirstToken | None = None


@attrs.frozen
class Claim:
    transfer_id: str
    info: BootstrapInfo
    fingerprint: bytes | None
    was_offered: bool
    """The sender has answered its call already, so if it does not know the room, it never will."""
    priority: int = 0
    early_tokens: int = 0
    """If the request has to wait for blocks: its tokens, which host memory may take meanwhile."""


@attrs.frozen
class Load:
    """Without `blocks`, nothing is needed, and vLLM does not wait."""

    transfer_id: str
    request_id: str
    blocks: Blocks | None
    num_tokens: int
    prefix_tokens: int
    kept_tokens: int
    """Those that vLLM will count as computed."""
    priority: int
    is_idle: bool = False
    """No queued work on the GPU touches the blocks."""


@attrs.frozen
class Linger:
    """The request has ended without a load. Until it is reported, vLLM steps, and so lets prefill finish."""

    transfer_id: str
    request_id: str


@attrs.frozen
class Abort:
    transfer_id: str
    detail: str


@attrs.define
class Orders:
    sender: list[Offer | Stream | Send | Abort] = attrs.Factory(list)
    receiver: list[Claim | Load | Linger | Abort] = attrs.Factory(list)
    step: int = 0
    has_pass: bool = False
    longest_lease_s: float = math.inf
    """Of blocks that no decode has asked for."""
    is_starved: bool = False
    """Requests wait for blocks, and none is running."""
