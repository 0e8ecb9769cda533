"""The least that any hand-over on one GPU takes: one message, one launch and its wait."""

from __future__ import annotations

import socket
from typing import Any

import torch

from pdfsm._ports import listen_within
from pdfsm.bench.actors.ends import End
from pdfsm.bench.actors.pool import Pool
from pdfsm.bench.work import Address, Job, Place, Setup


class FloorEnd(End):
    """The receiver has a source of its own, and copies one contiguous stretch when it is told to."""

    def __init__(self, place: Place, setup: Setup, pool: Pool, is_sender: bool, group: Any) -> None:
        self._pool, self._is_sender = pool, is_sender
        self._events: list[tuple[int, bool]] = []
        self._link: socket.socket | None = None
        if is_sender:
            self._server = listen_within(place.host, place.port_range)
            self.port = self._server.getsockname()[1]
        else:
            self._source = Pool(setup, True)
        self._due: tuple[Job, torch.Tensor, torch.Tensor] | None = None

    def register(self, job: Job, sender: Address) -> None:
        if self._link is None:
            address = sender.host, sender.port
            self._link = self._server.accept()[0] if self._is_sender else socket.create_connection(address)
            self._link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._events.append((job.room, False))

    def hand_over(self, job: Job, ready: torch.cuda.Event | None = None) -> None:
        assert self._link is not None
        if not self._is_sender:
            source = self._source.words[0, job.source[0] : job.source[-1] + 1]
            self._due = job, source, self._pool.words[0, job.destination[0] : job.destination[-1] + 1]
            return
        if ready is not None:
            ready.synchronize()
        self._link.sendall(b"+")
        self._events.append((job.room, True))

    def wait(self, timeout_s: float) -> None:
        if not self._events and self._due is not None and self._link is not None:
            (job, source, destination), self._due = self._due, None
            self._link.recv(1)
            destination.copy_(source)
            self._pool.synchronize()
            self._events.append((job.room, True))

    def poll(self) -> list[tuple[int, bool]]:
        events, self._events = self._events, []
        return events
