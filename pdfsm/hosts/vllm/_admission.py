"""In vLLM's scheduler: keeps prefill from filling up with prompts for which decode has no blocks.

A router that calls both sides at once lets each take the requests in an order of its own. Decode could then
be full of requests that wait for prefill, while prefill is full of others that wait for decode.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pdfsm.hosts.vllm._engine import Engine

# The rest is kept for prompts that decode waits for.
_MOST_UNPLACED_SHARE = 0.5


class Admission:
    """A transfer is placed once decode has named its blocks."""

    def __init__(self, engine: Engine, num_blocks: int) -> None:
        self.cache_manager: Any = None
        paged = [each.block_size for each in engine.groups if each.kind in ("full", "window")]
        self._token_share = sum([1 / each for each in paged]) / num_blocks
        self._is_needed = False
        self._unplaced: set[str] = set()
        self._holding: set[str] = set()
        """Those of them that have been given blocks here."""

    def add(self, transfer_id: str, may_be_awaited: bool) -> None:
        """`may_be_awaited`: decode may be called before prefill has answered."""
        self._is_needed |= may_be_awaited
        self._unplaced.add(transfer_id)

    def must_wait(self, transfer_id: str, num_tokens: int) -> bool:
        """One is always let in, since its router may not call decode until then."""
        if not (self._is_needed and self._holding and transfer_id in self._unplaced):
            return False
        usage: float = self.cache_manager.usage
        return usage > 0 and usage + num_tokens * self._token_share > _MOST_UNPLACED_SHARE

    def note_blocks(self, transfer_id: str) -> None:
        if transfer_id in self._unplaced:
            self._holding.add(transfer_id)

    def forget(self, transfer_ids: Iterable[str]) -> None:
        """They are placed, or have ended."""
        self._unplaced.difference_update(transfer_ids)
        self._holding.difference_update(transfer_ids)
