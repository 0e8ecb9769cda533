"""What the guards and actions of a user's spec see."""

from __future__ import annotations

from typing import Any

import attrs


@attrs.frozen
class RequestView:
    """One request on one rank, as of one signal."""

    id: str
    state: str
    rank: int
    size_bytes: int
    """What it takes of this rank's cache, as far as `send` or `receive` has said."""
    moved_bytes: int
    has_failed: bool
    shared: dict[str, Any]
    """One for each endpoint and rank. Keep all state here, as plain data, so that the checker sees it."""
