"""The rows of a trace file. `docs/operations.md` describes them, and later releases must read them."""

from __future__ import annotations

from typing import Annotated, Literal, TypeAlias, get_args

import msgspec
from msgspec import Meta

from pdfsm.fsm.spec import Spec

TRACE_VERSION = 3

Phase: TypeAlias = Literal["queue", "transfer", "poll"]
PHASES: tuple[Phase, ...] = get_args(Phase)
_Seconds = Annotated[float, Meta(ge=0, le=1e11)]
_Count = Annotated[int, Meta(ge=0)]


class _Row(msgspec.Struct, tag_field="kind", tag=str.lower, omit_defaults=True, gc=False):
    time_s: _Seconds
    """Since the header's `unix_s`, on a monotonic clock."""


class Header(_Row):
    version: int
    unix_s: _Seconds
    spec: str
    group: str
    """The same for the ranks of one start of one group."""
    dp_rank: _Count
    rank: _Count
    ranks: _Count
    address: str
    pp_rank: _Count = 0
    spec_digest: str = ""
    specs: dict[str, Spec] = {}
    """The lifecycles that ran, merged. Version 1 has none."""
    part: _Count = 0
    """How many files of this trace came before."""


class Start(_Row):
    record: _Count
    spec: str
    state: str
    request_id: str | None = None
    rooms: tuple[_Count, ...] = ()
    parent: _Count | None = None
    """The record of its request."""


class Step(_Row):
    record: _Count
    signal: str
    source: str
    dest: str
    stage: str | None = None
    phase: Phase | None = None


class Vote(_Row):
    record: _Count
    signal: str
    stage: str
    phase: Phase


class Shift(_Row):
    """A request's sessions have begun or ceased to move bytes."""

    record: _Count
    stage: str
    phase: Phase


class End(_Row):
    record: _Count
    state: str
    moved_bytes: _Count = 0
    peers: tuple[str, ...] = ()
    reason: str | None = None
    detail: str = ""


class Gap(_Row):
    """The disk was too slow or full."""

    lost_rows: _Count


class Close(_Row):
    """The endpoint was closed in good order."""


Row: TypeAlias = Header | Start | Step | Vote | Shift | End | Gap | Close
