"""pdfsm over NIXL, and bare NIXL driven as vLLM drives it."""

from __future__ import annotations

import os
import secrets
from typing import Any, cast

import attrs
import msgspec
import numpy as np
import torch.distributed as dist
import zmq

import pdfsm
from pdfsm.bench.actors.ends import End, KVEnd
from pdfsm.bench.actors.host import Host
from pdfsm.bench.actors.pool import Pool
from pdfsm.bench.work import Address, BenchError, Job, NixlSetup, Place, Setup
from pdfsm.layout.buffers import held_heads
from pdfsm.transports.nixl import agent as nixl_agent


class NixlHost(Host):
    def __init__(
        self, place: Place, setup: Setup, nixl: NixlSetup, is_sender: bool, group: str, rank: int, ranks: int
    ) -> None:
        self._nixl, self._rank, self._ranks = nixl, rank, ranks
        super().__init__(place, setup, is_sender, group, rank, ranks)

    def _open(self) -> End:
        try:
            nixl_agent.load()
        except ImportError as error:
            raise BenchError(str(error)) from None
        os.environ["UCX_NET_DEVICES"] = "lo"
        os.environ["UCX_TLS"] = "^sm,cuda_ipc" if self._nixl.tcp else "all"
        if self._pool.device.type == "cuda":  # Without NVLink, bare NIXL would otherwise read over TCP.
            os.environ["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"
        if self._nixl.head_major:
            self._pool.words = self._pool.words.transpose(2, 3).contiguous().transpose(2, 3)
            self._pool.synchronize()
        if self._setup.kind == "kv":
            return _PdfsmEnd(self._place, self._setup, self._pool, self._is_sender, self._group)
        kind = _BareSender if self._is_sender else _BareReceiver
        return kind(self._nixl, self._pool, self._rank, self._ranks, self._group)


class _PdfsmEnd(KVEnd):
    def _open(self, config: pdfsm.Config, group: Any) -> Any:
        return super()._open(attrs.evolve(config, transport="nixl", rdma_device=None), group)


class _Bare(End):
    """The receiver reads, and messages stand in for the router. There is no agreement or recovery."""

    def __init__(self, setup: NixlSetup, pool: Pool, rank: int, ranks: int, group: Any) -> None:
        self._setup, self._pool, self._rank, self._ranks = setup, pool, rank, ranks
        self._nixl = nixl = nixl_agent.load()
        config = nixl.nixlAgentConfig()
        # By default its thread spins, which would slow it and the other contenders.
        config.useProgThread, config.pthrDelay = True, 100_000
        self._agent = nixl.nixlAgent(secrets.token_hex(8), config)
        self._agent.createBackend("UCX", {"num_threads": str(setup.threads)} if setup.threads else {})
        self._kind = nixl.VRAM_SEG if pool.device.type == "cuda" else nixl.DRAM_SEG
        region = (pool.words.data_ptr(), pool.words.nbytes, pool.device.index or 0, "")
        self._agent.registerMem(nixl.nixlRegDList(self._kind, [region]))
        self._context, self._events = zmq.Context(), list[tuple[int, bool]]()
        self.bare_poll = self.poll
        self._start(group)

    def _start(self, group: Any) -> None:
        raise NotImplementedError


class _BareSender(_Bare):
    """Rank 0 speaks for all."""

    def _start(self, group: Any) -> None:
        card = (self._agent.getLocalMD(), self._pool.words.data_ptr())
        self._cards = [card] * self._ranks
        if group is not None:
            dist.all_gather_object(self._cards, card, group)
        self._socket = self._context.socket(zmq.ROUTER)
        self.port = self._socket.bind_to_random_port("tcp://127.0.0.1")
        self._readers: dict[int, list[bytes]] = {}

    def register(self, job: Job, sender: Address) -> None:
        if self._rank:
            self._events.append((job.room, False))

    def hand_over(self, job: Job) -> None:
        if self._rank:
            self._events.append((job.room, True))
        for reader in self._readers.get(job.room, ()):
            self._socket.send_multipart([reader, msgspec.msgpack.encode((job.room, job.source, self._cards))])

    def poll(self) -> list[tuple[int, bool]]:
        events, self._events = self._events, []
        while cast(int, self._socket.get(zmq.EVENTS)) & zmq.POLLIN:
            reader, message = self._socket.recv_multipart()
            room, is_done, ranks = msgspec.msgpack.decode(message)
            readers = self._readers.setdefault(room, [])
            (readers.remove if is_done else readers.append)(reader)
            if len(readers) == (0 if is_done else ranks):
                events.append((room, is_done))
        return events

    def wait(self, timeout_s: float) -> None:
        if not self._events:
            self._socket.poll(int(timeout_s * 1000) + 1)


class _BareReceiver(_Bare):
    """Descriptors are prepared once, and a request picks them by index. It spins while a read is out."""

    def _start(self, group: Any) -> None:
        self._socket = self._context.socket(zmq.DEALER)
        self._lists: list[tuple[int, int, int]] = []
        self._jobs: dict[int, Job] = {}
        self._reads: dict[int, list[int]] = {}

    def register(self, job: Job, sender: Address) -> None:
        if not self._socket.get(zmq.LAST_ENDPOINT):
            self._socket.connect(f"tcp://{sender.host}:{sender.port}")
        self._socket.send(msgspec.msgpack.encode((job.room, False, self._ranks)))
        self._events.append((job.room, False))

    def hand_over(self, job: Job) -> None:
        self._jobs[job.room] = job

    def poll(self) -> list[tuple[int, bool]]:
        events, self._events = self._events, []
        while cast(int, self._socket.get(zmq.EVENTS)) & zmq.POLLIN:
            self._read(*msgspec.msgpack.decode(self._socket.recv()))
        for room, reads in list(self._reads.items()):
            while reads and self._agent.getXferStatus(reads[-1]) == self._nixl.NIXL_SUCCESS:
                self._agent.releaseXferReq(reads.pop())
            if not reads:
                del self._reads[room]
                self._socket.send(msgspec.msgpack.encode((room, True, self._ranks)))
                events.append((room, True))
        return events

    def wait(self, timeout_s: float) -> None:
        if self._reads:
            os.sched_yield()
        elif not self._events:
            self._socket.poll(int(timeout_s * 1000) + 1)

    def _read(self, room: int, source: list[int], cards: list[tuple[bytes, int]]) -> None:
        self._lists = self._lists or self._prepare(cards)
        pages = np.array([self._jobs.pop(room).destination, source], np.int32)
        buffers, pool_pages = self._pool.words.shape[:2]
        places = (np.arange(buffers, dtype=np.int32)[:, None] * pool_pages + pages[:, None, :]).reshape(2, -1)
        self._reads[room] = []
        for ours, theirs, runs in self._lists:
            here, there = (places[:, :, None] * runs + np.arange(runs, dtype=np.int32)).reshape(2, -1)
            self._reads[room].append(self._agent.makeXferReq(self._nixl.NIXL_READ, ours, here, theirs, there))
            self._agent.postXferReq(self._reads[room][-1])

    def _prepare(self, cards: list[tuple[bytes, int]]) -> list[tuple[int, int, int]]:
        """For each sender that has some of our heads: both lists, and how many runs a page has."""
        shape, lists = self._pool.shape, []
        ours = held_heads(shape.heads, self._rank, self._ranks)
        for rank, (metadata, address) in enumerate(cards):
            theirs = held_heads(shape.heads, rank, len(cards))
            if heads := range(max(ours.start, theirs.start), min(ours.stop, theirs.stop)):
                runs = 1 if ours == theirs or self._setup.head_major else shape.page_tokens
                here = self._list(self._nixl.NIXL_INIT_AGENT, self._pool.words.data_ptr(), ours, heads, runs)
                there = self._list(self._agent.loadRemoteMD(metadata), address, theirs, heads, runs)
                lists.append((here, there, runs))
        return lists

    def _list(self, agent: str, address: int, held: range, heads: range, runs: int) -> int:
        buffers, pages, tokens, _, words = self._pool.words.shape
        head_bytes = tokens * words * self._pool.words.element_size() // runs
        starts = np.arange(buffers * pages * runs) * len(held) + heads.start - held.start
        lengths = np.full_like(starts, len(heads) * head_bytes)
        table = nixl_agent.rows(address + starts * head_bytes, lengths, self._pool.device.index)
        return int(self._agent.prepXferDlist(agent, self._nixl.nixlXferDList(self._kind, table)))
