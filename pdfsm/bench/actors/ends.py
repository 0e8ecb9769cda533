"""What every contender offers a host, and pdfsm's public API behind it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

import pdfsm
from pdfsm.bench.actors.pool import Pool
from pdfsm.bench.work import Address, BenchError, Job, Place, Setup
from pdfsm.transports.cuda_ipc import LOCAL_GBPS
from pdfsm.transports.memory import Block
from pdfsm.transports.setup import ring_bytes
from pdfsm.transports.staging import StagedTransport


class End:
    """One rank of one side. A sender is given its own address."""

    port = 0
    bare_poll: Callable[[], object]
    """The call that a scheduler makes on every step, with nothing of ours around it."""

    def register(self, job: Job, sender: Address) -> None:
        raise NotImplementedError

    def hand_over(self, job: Job) -> None:
        """Sends the source, or names the destination."""
        raise NotImplementedError

    def poll(self) -> list[tuple[int, bool]]:
        """Rooms, each with whether it has ended or only been bootstrapped."""
        raise NotImplementedError

    def wait(self, timeout_s: float) -> None:
        raise NotImplementedError

    def collect(self, job: Job) -> None:
        """Puts what arrived outside the pool into it, to be checked."""


class KVEnd(End):
    def __init__(self, place: Place, setup: Setup, pool: Pool, is_sender: bool, group: Any) -> None:
        config = pdfsm.Config(
            host=place.host,
            port=0,
            port_range=place.port_range,
            secret=place.secret,
            # Their bare baselines open the same ports, onto the same made-up data.
            insecure=setup.transport in ("mooncake", "nixl"),
            transport=setup.transport,
            transport_options=setup.transport_options,
            mooncake_path=setup.path,
            rdma_device=place.rdma_device if setup.transport == "mooncake" else None,
        )
        if setup.staging_bytes is not None:
            config = attrs.evolve(config, staging_bytes=setup.staging_bytes)
        self._pool, self._is_sender = pool, is_sender
        self.endpoint: Any = self._open(config, group)
        if setup.stages_twice and is_sender:
            self._stage_local_paths(ring_bytes(config, torch.device(pool.device), LOCAL_GBPS))
        self.port, self.bare_poll = self.endpoint.port if is_sender else 0, self.endpoint.poll
        self._arrived: dict[str, torch.Tensor] = {}

    def _open(self, config: pdfsm.Config, group: Any) -> Any:
        buffers = self._pool.words.view(torch.bfloat16).unbind()
        cache = pdfsm.KVCache.from_layers(buffers[::2], buffers[1::2], total_heads=self._pool.shape.heads)
        return (pdfsm.KVSender if self._is_sender else pdfsm.KVReceiver)(cache, config, group)

    def _stage_local_paths(self, staging_bytes: int) -> None:
        executor = self.endpoint._progress.executor
        ring = Block.private(staging_bytes, torch.device(self._pool.device), on_device=True)
        path = next(path for path, each in executor.transports.items() if each.caps.mode == "staged")
        executor.transports[path] = StagedTransport(
            executor.transports[path], ring, executor.copier, time.monotonic
        )

    def register(self, job: Job, sender: Address) -> None:
        where = job.room if self._is_sender else pdfsm.BootstrapInfo(sender.host, sender.port, job.room)
        self.endpoint.register(str(job.room), where)

    def hand_over(self, job: Job, ready: torch.cuda.Event | None = None) -> None:
        if self._is_sender:
            self.endpoint.send(str(job.room), job.source, job.tokens, ready=ready)
        else:
            self.endpoint.receive(str(job.room), job.destination, job.tokens, prefix_tokens=job.prefix_tokens)

    def poll(self) -> list[tuple[int, bool]]:
        events: Sequence[pdfsm.Event] = self.endpoint.poll()
        for event in events:
            if isinstance(event, pdfsm.Failed):
                raise BenchError(f"request {event.request_id} failed, {event.reason.value}: {event.detail}")
            if isinstance(event, pdfsm.EmbeddingsReady):
                self._arrived[event.request_id] = event.embeddings[0]
        return [(int(event.request_id), not isinstance(event, pdfsm.Bootstrapped)) for event in events]

    def wait(self, timeout_s: float) -> None:
        self.endpoint.wait(timeout_s)


class EmbeddingEnd(KVEnd):
    """The embedding is a stretch of neighbouring pages in a pool of one buffer."""

    def _open(self, config: pdfsm.Config, group: Any) -> Any:
        return (pdfsm.EmbeddingSender if self._is_sender else pdfsm.EmbeddingReceiver)(
            config, group, device=self._pool.device
        )

    def register(self, job: Job, sender: Address) -> None:
        if self._is_sender:
            return super().register(job, sender)
        info, (rows, hidden) = pdfsm.BootstrapInfo(sender.host, sender.port, job.room), self._rows(job).shape
        self.endpoint.register(str(job.room), [pdfsm.EmbeddingItem(info, rows, hidden, torch.bfloat16)])
        return None

    def hand_over(self, job: Job, ready: torch.cuda.Event | None = None) -> None:
        if self._is_sender:
            self.endpoint.send(str(job.room), self._rows(job))

    def collect(self, job: Job) -> None:
        self._rows(job).copy_(self._arrived.pop(str(job.room)))

    def _rows(self, job: Job) -> torch.Tensor:
        pages = job.source if self._is_sender else job.destination
        return self._pool.words[0, pages[0] : pages[-1] + 1].view(torch.bfloat16).view(job.tokens, -1)
