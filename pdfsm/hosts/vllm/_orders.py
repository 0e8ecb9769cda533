"""What vLLM's scheduler process tells its workers at each step.

Every order names a transfer, not a request: clients choose request ids, so those may be long, or come again
while an earlier transfer is still ending.
"""

from __future__ import annotations

import attrs

from pdfsm._events import BootstrapInfo
from pdfsm.hosts.vllm._layout import Blocks

PREEMPTED = "prefill preempted it, and sends it again"
"""As an abort's detail: the transfer starts over in the next room."""


@attrs.frozen
class Offer:
    transfer_id: str
    room: int
    fingerprint: bytes


@attrs.frozen
class Stream:
    """Tokens that this step's forward pass completes."""

    transfer_id: str
    blocks: Blocks
    num_tokens: int


@attrs.frozen
class Send:
    """vLLM holds the request's blocks until it is reported."""

    transfer_id: str
    request_id: str
    blocks: Blocks
    num_tokens: int
    lease_s: float


@attrs.frozen
class Claim:
    transfer_id: str
    info: BootstrapInfo
    fingerprint: bytes | None
    was_offered: bool
    """The sender has answered its call already, so if it does not know the room, it never will."""


@attrs.frozen
class Load:
    """Without `blocks`, nothing is needed, and vLLM does not wait."""

    transfer_id: str
    request_id: str
    blocks: Blocks | None
    num_tokens: int
    prefix_tokens: int
    priority: int


@attrs.frozen
class Abort:
    transfer_id: str
    detail: str


@attrs.define
class Orders:
    sender: list[Offer | Stream | Send | Abort] = attrs.Factory(list)
    receiver: list[Claim | Load | Abort] = attrs.Factory(list)
    is_starved: bool = False
    """Requests wait for blocks, and none is running."""
