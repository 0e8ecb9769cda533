"""The least that a transfer layer can be, as the stated baseline around a writer.

The receiver names its pages, one thread of the sender writes request after request, and a message says
that each is done. There is no agreement, cancelling or recovery.
"""

from __future__ import annotations

import queue
import threading
from typing import Any

import msgspec
import numpy as np
import zmq

from pdfsm._ports import listen_within
from pdfsm.bench.actors.ends import End
from pdfsm.bench.actors.pool import Pool
from pdfsm.bench.actors.sockets import SocketWriter
from pdfsm.bench.actors.writers import MooncakeWriter, NixlWriter
from pdfsm.bench.work import Address, BenchError, Job, Place, Setup

_WRITERS = {"nixl": NixlWriter, "sockets": SocketWriter}


class _Pusher(End):
    def __init__(self, place: Place, setup: Setup, pool: Pool) -> None:
        self._writer: Any = _WRITERS.get(setup.kind, MooncakeWriter)(place, setup, pool)
        self._context, self._outboxes = zmq.Context(), dict[str, Any]()
        self._inbox = self._context.socket(zmq.PULL)
        listener = listen_within(place.host, place.port_range)
        listener.setblocking(False)
        self.port = listener.getsockname()[1]
        self._inbox.setsockopt(zmq.USE_FD, listener.detach())
        self._inbox.bind(f"tcp://{place.host}:{self.port}")
        self._url, self.bare_poll = f"tcp://{place.host}:{self.port}", self.poll

    def wait(self, timeout_s: float) -> None:
        self._inbox.poll(int(timeout_s * 1000) + 1)

    def _post(self, url: str, *message: object) -> None:
        if url not in self._outboxes:
            self._outboxes[url] = self._context.socket(zmq.PUSH)
            self._outboxes[url].sndhwm = 0
            self._outboxes[url].connect(url)
        self._outboxes[url].send(msgspec.msgpack.encode(message))

    def _messages(self) -> list[Any]:
        messages = []
        while self._inbox.get(zmq.EVENTS):
            messages.append(msgspec.msgpack.decode(self._inbox.recv()))
        return messages


class PushSender(_Pusher):
    def __init__(self, place: Place, setup: Setup, pool: Pool) -> None:
        super().__init__(place, setup, pool)
        self._inbox.bind("inproc://written")
        self._sources: dict[int, Job] = {}
        self._destinations: dict[int, Any] = {}
        self._queue = queue.SimpleQueue[Any]()
        threading.Thread(target=self._write, daemon=True).start()

    def register(self, job: Job, sender: Address) -> None:
        pass

    def hand_over(self, job: Job) -> None:
        self._sources[job.room] = job
        self._match(job.room)

    def poll(self) -> list[tuple[int, bool]]:
        events = []
        for room, destination, error in self._messages():
            if error:
                raise BenchError(error)
            if destination:
                self._destinations[room] = destination
                self._match(room)
            events.append((room, not destination))
        return events

    def _match(self, room: int) -> None:
        if room in self._sources and room in self._destinations:
            self._queue.put((self._sources.pop(room), *self._destinations.pop(room)))

    def _write(self) -> None:
        while True:
            job, url, card, pages = self._queue.get()
            error = None
            try:
                self._writer.write(card, np.array(job.source[-len(pages) :]), np.array(pages))
                self._post(url, job.room)
            except Exception as caught:  # Raised again by `poll`.
                error = str(caught) or repr(caught)
            self._post("inproc://written", job.room, None, error)


class PushReceiver(_Pusher):
    def __init__(self, place: Place, setup: Setup, pool: Pool) -> None:
        super().__init__(place, setup, pool)
        self._page_tokens, self._events = setup.shape.page_tokens, list[tuple[int, bool]]()

    def register(self, job: Job, sender: Address) -> None:
        self._sender = f"tcp://{sender.host}:{sender.port}"
        self._events.append((job.room, False))

    def hand_over(self, job: Job) -> None:
        pages = job.destination[job.prefix_tokens // self._page_tokens :]
        self._post(self._sender, job.room, (self._url, self._writer.card, pages), None)

    def poll(self) -> list[tuple[int, bool]]:
        events, self._events = self._events, []
        return events + [(room, True) for (room,) in self._messages()]

    def wait(self, timeout_s: float) -> None:
        if not self._events:
            super().wait(timeout_s)
