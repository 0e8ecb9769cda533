"""The receiving end. It places every byte itself, so closing its streams is a fence."""

from __future__ import annotations

import contextlib
import functools
import logging
import socket
import threading
from collections.abc import Sequence

from pdfsm.transports.base import Registration, TransportError
from pdfsm.transports.tcp import calls, codec, frames, handshake
from pdfsm.transports.tcp.calls import Runs
from pdfsm.transports.tcp.handshake import Key
from pdfsm.transports.tcp.listener import Listener
from pdfsm.transports.tcp.workers import NOTHING, READABLE, Steps, Watch, Workers
from pdfsm.wire.messages import Descriptor

_log = logging.getLogger("pdfsm")
# On a slow link, a thread is woken for so many bytes and not for each packet.
_WAKING_BYTES = 256 << 10


class OpenMemory(Registration):
    def __init__(
        self,
        descriptor: Descriptor,
        regions: Sequence[tuple[int, int]],
        key: Key,
        listener: Listener,
        movers: Workers,
    ) -> None:
        self.descriptor, self._regions = descriptor, frames.Regions(regions)
        self._key, self._listener, self._movers = key, listener, movers
        self._lock = threading.Lock()
        self._watches: dict[socket.socket, Watch] = {}
        self._peers: dict[bytes, list[socket.socket]] = {}
        """The streams that have given one name. They end together, and the first has the answers."""
        listener.keys[key] = self._admit

    def fence(self) -> None:
        with self._lock:
            self._listener.keys.pop(self._key, None)
            watches = list(self._watches.values())
        for each in watches:
            each.stop()

    def _admit(self, name: bytes, stream: socket.socket) -> None:
        with self._lock:
            (streams := self._peers.setdefault(name, [])).append(stream)
            steps, on_end = (
                _receive(stream, streams[0], self._regions),
                functools.partial(self._end, stream, name),
            )
            watch = self._watches[stream] = Watch(self._movers, stream.fileno(), steps, on_end)
            with contextlib.suppress(OSError):
                if self._key in self._listener.keys:
                    calls.make_stream(stream)
                    calls.send_now(stream, handshake.ADMITTED)
                    return watch.start(READABLE)
        return watch.stop()

    def _end(self, stream: socket.socket, name: bytes, error: Exception | None) -> None:
        with self._lock:
            del self._watches[stream]
            streams = self._peers[name]
            for each in streams:
                calls.shut_down(each)
            if self._watches.keys().isdisjoint(streams):  # Until then, a thread may still answer.
                for each in self._peers.pop(name):
                    each.close()
        if isinstance(error, TransportError):
            _log.warning("a peer's tcp streams were closed, as %s", error)
        elif error is not None and not isinstance(error, OSError):
            _log.error("a peer's tcp stream failed unexpectedly", exc_info=error)


def _receive(stream: socket.socket, answers: socket.socket, regions: frames.Regions) -> Steps:
    while True:
        yield from _read_little(stream, header := bytearray(frames.HEADER.size))
        number, *sizes = frames.HEADER.unpack(header)
        try:
            yield from _store(stream, regions, *sizes)
        except TransportError:
            calls.send_now(answers, frames.ANSWER.pack(frames.REFUSED))
            raise
        calls.send_now(answers, frames.ANSWER.pack(number))
        yield NOTHING


def _store(
    stream: socket.socket, regions: frames.Regions, count: int, size_bytes: int, sent_bytes: int
) -> Steps:
    if not (0 < count <= frames.MAX_RUNS and 0 < sent_bytes <= size_bytes <= frames.MAX_FRAME_BYTES):
        raise TransportError("a frame's header is malformed")
    yield from _read_little(stream, table := bytearray(count * frames.RUN_BYTES))
    runs = regions.place(table, size_bytes)
    if sent_bytes == size_bytes:
        yield from _read_much(stream, Runs(runs, size_bytes))
    else:
        yield from _read_much(stream, Runs.of(data := bytearray(sent_bytes)))
        codec.decode(data, runs, size_bytes)


def _read_little(stream: socket.socket, data: bytearray) -> Steps:
    runs = Runs.of(data)
    while True:
        runs.receive(stream, wait=False, keep_gil=True)
        if not runs.left_bytes:
            return
        yield READABLE


def _read_much(stream: socket.socket, runs: Runs) -> Steps:
    """One call takes all from a quick peer. For any other, no thread waits a second time."""
    runs.receive(stream, wait=True)
    if runs.left_bytes:
        while runs.left_bytes:
            calls.set_least_readable(stream, min(runs.left_bytes, _WAKING_BYTES))
            yield READABLE
            runs.receive(stream, wait=False)
        calls.set_least_readable(stream, 1)
