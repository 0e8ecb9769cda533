"""What plain sockets can carry: one contiguous buffer, in parts dealt to a thread for each socket."""

from __future__ import annotations

import contextlib
import socket
import struct
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from pdfsm._ports import listen_within
from pdfsm.bench.actors.pool import Pool
from pdfsm.bench.work import BenchError, Place, Setup
from pdfsm.layout.plan import Indices

_PART_BYTES = 4 << 20
_ORDER = struct.Struct("<QQQ")
"""Where the buffer starts, its size, and where this socket's first part starts in it."""


class SocketWriter:
    """A pool on a GPU passes through pinned memory, part by part."""

    def __init__(self, place: Place, setup: Setup, pool: Pool) -> None:
        self._count, self._page_bytes, self._on_gpu = (
            setup.sockets,
            pool.run_bytes,
            pool.device.type == "cuda",
        )
        self._pool = self._host = pool.words.view(-1).view(torch.uint8)
        if self._on_gpu:
            self._host = torch.empty_like(self._pool, device="cpu", pin_memory=True)
        self._view, self._threads = self._host.numpy().data, ThreadPoolExecutor(self._count)
        self._links: list[tuple[socket.socket, Any]] = []
        self._server = listen_within(place.host, place.port_range)
        self.card = self._server.getsockname()
        threading.Thread(target=self._accept, daemon=True).start()

    def write(self, card: Any, source: Indices, destination: Indices) -> None:
        while len(self._links) < self._count:
            self._links.append(self._link(socket.create_connection(tuple(card))))
        start, target, size_bytes = (
            int(n) * self._page_bytes for n in (source[0], destination[0], len(source))
        )

        def send(index: int) -> None:
            link, stream = self._links[index]
            link.sendall(_ORDER.pack(target, size_bytes, index * _PART_BYTES))
            with stream:
                for part in self._parts(start, size_bytes, index * _PART_BYTES):
                    if self._on_gpu:
                        self._host[part].copy_(self._pool[part])
                    link.sendall(self._view[part])
            if not link.recv(1):
                raise BenchError("a plain socket was closed")

        list(self._threads.map(send, range(min(self._count, -(-size_bytes // _PART_BYTES)))))

    def _accept(self) -> None:
        for _ in range(self._count):
            threading.Thread(
                target=self._receive, args=self._link(self._server.accept()[0]), daemon=True
            ).start()
        self._server.close()

    def _receive(self, link: socket.socket, stream: Any) -> None:
        with link, stream:
            while order := link.recv(_ORDER.size, socket.MSG_WAITALL):
                for part in self._parts(*_ORDER.unpack(order)):
                    link.recv_into(self._view[part], 0, socket.MSG_WAITALL)
                    if self._on_gpu:
                        self._pool[part].copy_(self._host[part], non_blocking=True)
                if self._on_gpu:
                    torch.cuda.current_stream(self._pool.device).synchronize()
                link.sendall(b"+")

    def _link(self, link: socket.socket) -> tuple[socket.socket, Any]:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not self._on_gpu:
            return link, contextlib.nullcontext()
        return link, torch.cuda.stream(torch.cuda.Stream(self._pool.device))  # type: ignore[no-untyped-call]

    def _parts(self, start: int, size_bytes: int, first: int) -> Iterator[slice]:
        for offset in range(first, size_bytes, self._count * _PART_BYTES):
            yield slice(start + offset, start + min(offset + _PART_BYTES, size_bytes))
