"""A process that hosts one real endpoint, and knows what every value of its cache must be."""

from __future__ import annotations

import datetime
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from pdfsm._events import BootstrapInfo, Bootstrapped, EmbeddingsReady, Failed
from pdfsm.conformance.faults import Fault, Faults
from pdfsm.conformance.processes import require
from pdfsm.conformance.subject import BUFFERS, Subject
from pdfsm.embedding.endpoints import EmbeddingItem, EmbeddingReceiver, EmbeddingSender
from pdfsm.kv.cache import KVCache
from pdfsm.kv.endpoints import KVReceiver, KVSender
from pdfsm.layout.plan import Indices

HEADS, DIM = 4, 64
TOKEN_BYTES = BUFFERS * HEADS * DIM * 2
_AXES = ["page", "token", "head", "dim"]
_TRANSFERS_PER_REQUEST = 16
Values = npt.NDArray[np.int16]


class Shape(NamedTuple):
    page_size: int = 16
    axes: str = " ".join(_AXES)
    ranks: int = 1


def _values(seed: int, *shape: int) -> Values:
    words = np.random.default_rng(seed).bit_generator.random_raw(np.prod(shape) // 4)
    return np.asarray(words).view(np.int16).reshape(shape)


class _Rank:
    """A request's id is its room, which is also the seed of its values."""

    _endpoint: Any

    def __init__(self, subject: Subject, max_transfer_bytes: int | None = None) -> None:
        torch.set_num_threads(1)
        self._subject, self._faults = subject, Faults(subject.path, max_transfer_bytes)
        self._endings: dict[int, str] = {}
        self._closed = False

    def port(self) -> int:
        return int(self._endpoint.port)

    def ending(self, room: int) -> str | None:
        """`None` while it is live, then "done" or the cause of its failure."""
        return self._endings.get(room)

    def story(self, room: int) -> str:
        return str(self._endpoint.story(str(room)))

    def is_healthy(self) -> bool:
        return bool(self._endpoint.stats().healthy)

    def close(self) -> None:
        self._closed = True
        self._endpoint.close()
        self._faults.close()

    def tick(self) -> None:
        for event in () if self._closed else self._endpoint.poll():
            if not isinstance(event, Bootstrapped):
                room, failed = int(event.request_id), isinstance(event, Failed)
                self._endings[room] = f"{event.reason.name}: {event.detail}" if failed else "done"
                self._ended(room, event)

    def _ended(self, room: int, event: object) -> None:
        raise NotImplementedError


class KVRank(_Rank):
    def __init__(
        self, subject: Subject, is_sender: bool, shape: Shape, rank: int, store: str, fields: dict[str, Any]
    ) -> None:
        """A plain rank's requests are cut into many transfers, so that a fault can strike in between."""
        super().__init__(subject, subject.size_bytes // _TRANSFERS_PER_REQUEST if shape == Shape() else None)
        heads, self._page_size = HEADS // shape.ranks, shape.page_size
        self._heads = slice(rank * heads, (rank + 1) * heads)
        pages, axes = 2 * subject.size_bytes // TOKEN_BYTES // shape.page_size, shape.axes.split()
        self._expected = _values(1 << 40 | is_sender, BUFFERS, pages, shape.page_size, heads, DIM)
        order = [0, *(1 + _AXES.index(axis) for axis in axes)]
        memory = torch.from_numpy(self._expected.transpose(order).copy()).to(subject.device)
        self._cache = memory.permute(np.argsort(order).tolist())
        self._free: list[int] = np.random.default_rng(is_sender).permutation(pages).tolist()
        self._live: dict[int, tuple[list[int], int, int]] = {}
        buffers = list(memory.view(torch.bfloat16))
        cache = KVCache.from_layers(buffers[::2], buffers[1::2], shape.axes, HEADS)
        kind = KVSender if is_sender else KVReceiver
        self._endpoint = kind(cache, subject.config(**fields), _join(subject, store, rank, shape.ranks))

    def plant(self, fault: Fault) -> None:
        self._faults.plant(fault)

    def send(self, room: int, tokens: int) -> None:
        pages = self._take(room, tokens, 0)
        self._note_values(room)
        self._store(pages)
        self._endpoint.register(str(room), room)
        self._endpoint.send(str(room), pages, tokens)

    def receive(self, room: int, port: int, tokens: int, prefix_tokens: int) -> None:
        pages = self._take(room, tokens, prefix_tokens)
        self._endpoint.register(str(room), BootstrapInfo(self._subject.host, port, room))
        self._endpoint.receive(str(room), pages, tokens, prefix_tokens=prefix_tokens)

    def require_intact(self, when: str) -> None:
        """Of every page that no live request has."""
        differs = (self._cache.cpu().numpy() != self._expected).any(axis=(0, 3, 4))
        wrong = np.count_nonzero(differs[self._free])
        require(not wrong, f"{wrong} tokens of its cache are wrong {when}")

    def _ended(self, room: int, event: object) -> None:
        pages = self._live[room][0]
        if isinstance(event, Failed):
            # The host reuses the pages at once.
            self._expected[:, pages] = _values(1 << 41 | room, BUFFERS, len(pages), *self._expected.shape[2:])
            self._store(pages)
        elif isinstance(self._endpoint, KVReceiver):
            self._note_values(room)
        del self._live[room]
        self._free += pages
        if not isinstance(event, Failed) and isinstance(self._endpoint, KVReceiver):
            self.require_intact(f"when request {room} is reported done")

    def _take(self, room: int, tokens: int, prefix_tokens: int) -> list[int]:
        count = -(-tokens // self._page_size)
        pages, self._free = self._free[:count], self._free[count:]
        self._live[room] = pages, tokens, prefix_tokens
        return pages

    def _note_values(self, room: int) -> None:
        pages, tokens, prefix_tokens = self._live[room]
        positions: Indices = np.arange(prefix_tokens, tokens)
        values = _values(room, BUFFERS, tokens, HEADS, DIM)[:, prefix_tokens:, self._heads]
        self._expected[:, np.array(pages)[positions // self._page_size], positions % self._page_size] = values

    def _store(self, pages: list[int]) -> None:
        self._cache[:, pages] = torch.from_numpy(self._expected[:, pages]).to(self._cache.device)


class EmbeddingRank(_Rank):
    def __init__(self, subject: Subject, is_sender: bool) -> None:
        super().__init__(subject)
        kind = EmbeddingSender if is_sender else EmbeddingReceiver
        self._endpoint = kind(subject.config(), device=subject.device)

    def send(self, room: int, rows: int) -> None:
        values = torch.from_numpy(_values(room, rows, TOKEN_BYTES // 2)).to(self._subject.device)
        self._endpoint.register(str(room), room)
        self._endpoint.send(str(room), values.view(torch.bfloat16))

    def receive(self, room: int, port: int, rows: int, _prefix_tokens: int) -> None:
        info = BootstrapInfo(self._subject.host, port, room)
        self._endpoint.register(str(room), [EmbeddingItem(info, rows, TOKEN_BYTES // 2, torch.bfloat16)])

    def _ended(self, room: int, event: object) -> None:
        if isinstance(event, EmbeddingsReady):
            found = event.embeddings[0].view(torch.int16).cpu().numpy()
            require(np.array_equal(found, _values(room, *found.shape)), f"embedding {room} is wrong")


def _join(subject: Subject, store: str, rank: int, ranks: int) -> object:
    if ranks == 1:
        return None
    native: Any = dist
    gloo = native.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout = datetime.timedelta(seconds=subject.patience_s)
    return gloo(native.FileStore(store, ranks), rank, ranks, options)
