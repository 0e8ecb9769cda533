"""`HostReceiver`: takes a request's KV into host memory, before decode has pages for it."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any, NoReturn

import attrs
import msgspec
import numpy as np
import torch

from pdfsm._config import Config
from pdfsm._events import Failed, FailureReason, RemotePrefillDone, integer
from pdfsm.kernels import copy_table, host_copy
from pdfsm.kernels.device_copy import copy_with_torch, triton_error
from pdfsm.kv.cache import KVCache
from pdfsm.kv.endpoints import KVReceiver
from pdfsm.kv.host_pool import HostPool
from pdfsm.kv.metadata import MetadataBuffers
from pdfsm.kv.tables import Pages, destination_tables, masked_groups, prefixes_by_group
from pdfsm.layout.buffers import MAX_TOKENS, Layout, held_heads
from pdfsm.layout.pairing import Ranked, mappings
from pdfsm.layout.plan import Indices, Plan
from pdfsm.layout.planner import UNOWNED, Memory, plan
from pdfsm.layout.slices import Slice
from pdfsm.protocol.receive.recv_range import NOTHING_READY, RecvRange
from pdfsm.runtime.interrupts import DeferredSignals
from pdfsm.runtime.startup import LocalBuffers
from pdfsm.wire.messages import ChunkReady

_MAX_BUDGET_BYTES = 1 << 46


@attrs.frozen
class _Room:
    cells: list[int]
    tables: tuple[Indices, ...]
    num_tokens: int


class HostReceiver(KVReceiver):
    """A `KVReceiver` whose destination is `budget_bytes` of host memory on each rank, shaped like `cache`.

    Call `reserve` in place of `receive`. After `RemotePrefillDone` the sender is free, and the KV stays here
    until `fill` or `discard`. All ranks of a group make these calls between the same polls.
    """

    def __init__(
        self,
        cache: KVCache,
        config: Config | None = None,
        group: Any = None,
        *,
        budget_bytes: int,
        metadata: MetadataBuffers | None = None,
    ) -> None:
        self._budget_bytes, self._target = budget_bytes, cache
        self._reserved: dict[str, _Room] = {}
        self._arrived: dict[str, _Room] = {}
        self._last_fill: torch.cuda.Event | None = None
        super().__init__(cache, config, group, metadata=metadata)

    @property
    def free_bytes(self) -> int:
        return len(self._pool.free) * self._pool.cell_bytes

    def has_room(self, num_tokens: int) -> bool:
        """Ask before `register`: a request that does not fit belongs on a `KVReceiver`."""
        return self._pool.cells_for(self._pages_of(num_tokens)) <= len(self._pool.free)

    def register(self, request_id: str, *arguments: Any, **options: Any) -> None:
        if isinstance(request_id, str) and request_id in self._arrived:
            raise ValueError(f"request {request_id!r} has KV in host memory: fill or discard it first")
        super().register(request_id, *arguments, **options)

    def reserve(self, request_id: str, num_tokens: int, *, priority: int = 0) -> None:
        """Receives all of the request's tokens, and one slot of each group of state."""
        if request_id not in self._live:
            return
        if request_id in self._reserved:
            raise ValueError(f"request {request_id!r} has its room already: call reserve once")
        if not self.has_room(num_tokens):
            problem = f"only {self.free_bytes} of {self._budget_bytes} bytes are free"
            raise ValueError(f"{num_tokens} tokens do not fit, as {problem}: ask has_room first")
        with DeferredSignals():
            cells, tables = self._pool.take(self._pages_of(num_tokens))
            for name, entries in self._entries_of(num_tokens).items():
                tables[name] = np.concatenate([np.full(entries.start, UNOWNED), tables[name]])
            try:
                # An earlier fill may still be reading these cells.
                super().receive(request_id, tables, num_tokens, priority=priority, ready=self._last_fill)
            except ValueError:
                self._pool.free += cells
                raise
            self._reserved[request_id] = _Room(cells, tuple(tables.values()), int(num_tokens))

    def receive(self, request_id: str, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError("a HostReceiver picks its own pages: call reserve, and later fill")

    def fill(self, request_id: str, pages: Pages, *, prefix_tokens: int | Mapping[str, int] = 0) -> None:
        """Copies the KV into these pages of `cache`, from token `prefix_tokens` on, and frees its room.

        On a GPU the copy is queued on the current stream, so the work that follows there may read the pages.
        """
        if (room := self._arrived.get(request_id)) is None:
            raise ValueError(f"request {request_id!r} has no KV here: fill once, after RemotePrefillDone")
        layout, total = self._target_layout, room.num_tokens
        prefixes = prefixes_by_group(layout, prefix_tokens, total)
        target = Memory(self._target_bases, destination_tables(layout, pages, total, prefixes)[0])
        wanted = RecvRange(target, total, min(prefixes), total, masked_groups(layout, pages), prefixes)
        slices, everything = deque[Slice](), ChunkReady(0, 0, total, layout.num_layers, True, True)
        wanted.watch_coverage(self._mappings)
        wanted.add_slices(slices, 0, self._mappings, room.tables, NOTHING_READY, everything)
        self._copy(plan(self._mappings, slices, Memory(self._copy_bases, room.tables), target))
        self.discard(request_id)

    def discard(self, request_id: str) -> None:
        """Frees the room of a request that has arrived. A live one needs `abort`, a failed one nothing."""
        if request_id in self._live:
            raise ValueError(f"request {request_id!r} is live: abort it, and discard it if it still succeeds")
        if (room := self._arrived.pop(request_id, None)) is not None:
            self._pool.free += room.cells

    def _describe(self, rank: int, ranks: int) -> LocalBuffers:
        super()._describe(rank, ranks)
        self._target_layout, self._target_bases = self._layout, self._bases
        self._pool = HostPool(self._target, integer("budget_bytes", self._budget_bytes, 1, _MAX_BUDGET_BYTES))
        self._cache, block, device = self._pool.cache, self._pool.block, self._target.device
        local = super()._describe(rank, ranks)
        self._copy_bases = self._bases + (block.copy_address - block.address)
        self._mappings = mappings(_alone(self._layout, ranks), _alone(self._target_layout, ranks))
        self._has_kernel = device.type == "cuda" and not triton_error(device)
        return attrs.evolve(local, options=len(self._pool.free))

    def _take_events(self) -> None:
        earlier = len(self._events)
        super()._take_events()
        for event in self._events[earlier:]:
            if event.request_id not in self._reserved:
                continue
            if isinstance(event, RemotePrefillDone):
                self._arrived[event.request_id] = self._reserved.pop(event.request_id)
            elif isinstance(event, Failed):
                cells = self._reserved.pop(event.request_id).cells
                self._pool.free += [] if event.reason is FailureReason.FENCE_FAILED else cells

    def _entries_of(self, num_tokens: int) -> dict[str, range]:
        total = integer("num_tokens", num_tokens, 0, MAX_TOKENS)
        return {
            each.name: range(1) if each.slots else each.page_range(each.first_token(total, 0), total)
            for each in self._layout.groups
        }

    def _pages_of(self, num_tokens: int) -> dict[str, int]:
        """Under DCP the ranks' shares differ. Each counts the most, so that all agree on what fits."""
        entries = self._entries_of(num_tokens)
        counts = {name: len(each) for name, each in entries.items()}
        for group in self._layout.groups:
            if group.dcp_size > 1:
                span = group.page_size * group.dcp_size
                counts[group.name] = -(-num_tokens // span) - group.first_token(num_tokens, 0) // span
        return counts

    def _copy(self, copies: Plan) -> None:
        if (device := self._target.device).type != "cuda":
            host_copy.copy(copies)
            return
        with torch.cuda.device(device):
            if not self._has_kernel:
                copy_with_torch(copies, device)
            elif (table := copy_table.encode(copies)).num_tiles:
                from pdfsm.kernels.copy_kernel import launch

                entries = torch.from_numpy(table.entries).pin_memory().to(device, non_blocking=True)
                launch((table.num_tiles, 1), (entries,), table.num_rects)
            if self._last_fill is not None:  # So that one event stands for the fills on all streams.
                torch.cuda.current_stream().wait_event(self._last_fill)
            self._last_fill = torch.cuda.current_stream().record_event()


def _alone(layout: Layout, ranks: int) -> Ranked:
    """As if this rank's heads were all that there are."""
    buffers = [
        msgspec.structs.replace(each, total_heads=len(held_heads(each.total_heads, 0, ranks)))
        for each in layout.buffers
    ]
    return Ranked(Layout(layout.groups, tuple(buffers)), 0, 1)
