"""What vLLM's scheduler process tells its workers at each step.

Every order names a transfer, not a request: clients choose request ids, so those may be long, or come again
while an earlier transfer is still ending.
"""

from __future__ import annotations

import attrs

from pdfsm._events import BootstrapInfo


@attrs.frozen
class Send:
    transfer_id: str
    request_id: str
    room: int
    fingerprint: bytes
    blocks: list[int]
    num_tokens: int


@attrs.frozen
class Claim:
    transfer_id: str
    info: BootstrapInfo
    fingerprint: bytes | None


@attrs.frozen
class Load:
    transfer_id: str
    request_id: str
    blocks: list[int]
    num_tokens: int
    prefix_tokens: int


@attrs.frozen
class Abort:
    transfer_id: str
    detail: str


@attrs.define
class Orders:
    sends: list[Send] = attrs.Factory(list)
    claims: list[Claim] = attrs.Factory(list)
    loads: list[Load] = attrs.Factory(list)
    aborts: list[Abort] = attrs.Factory(list)
