"""The receiving end. It places every byte itself, so closing its streams is a fence."""

from __future__ import annotations

import functools
import logging
import socket
import threading
from collections.abc import Sequence

from pdfsm.transport.base import Registration, TransportError
from pdfsm.transport.tcp import calls, codec, frames, handshake
from pdfsm.transport.tcp.calls import Runs
from pdfsm.transport.tcp.handshake import Key
from pdfsm.transport.tcp.listener import Listener
from pdfsm.transport.tcp.workers import NOTHING, READABLE, Steps, Watch, Workers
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
        self._lock, self._streams = threading.RLock(), dict[socket.socket, Watch]()
        listener.keys[key] = self._admit

    def fence(self) -> None:
        with self._lock:
            self._listener.keys.pop(self._key, None)
            watches = list(self._streams.copy().values())
        for each in watches:
            each.stop()

    def _admit(self, stream: socket.socket) -> None:
        on_end = functools.partial(self._close, stream)
        watch = Watch(self._movers, stream.fileno(), _receive(stream, self._regions), on_end)
        try:
            calls.make_stream(stream)
            with self._lock:
                if self._key not in self._listener.keys:
                    raise ConnectionAbortedError
                is_short = handshake.is_short_of_descriptors(stream)
                calls.send_now(stream, handshake.ENOUGH if is_short else handshake.MORE)
                self._streams[stream] = watch
                watch.start(READABLE)
        except OSError:
            watch.stop()

    def _close(self, stream: socket.socket, error: Exception | None) -> None:
        stream.close()
        self._streams.pop(stream, None)
        if isinstance(error, TransportError):
            _log.warning("a peer's tcp stream was closed, as %s", error)
        elif error is not None and not isinstance(error, OSError):
            _log.error("a peer's tcp stream failed unexpectedly", exc_info=error)


def _receive(stream: socket.socket, regions: frames.Regions) -> Steps:
    while True:
        try:
            yield from _receive_frame(stream, regions)
        except TransportError:
            calls.send_now(stream, frames.REFUSED)
            raise
        calls.send_now(stream, frames.STORED)
        yield NOTHING


def _receive_frame(stream: socket.socket, regions: frames.Regions) -> Steps:
    yield from _read_little(stream, header := bytearray(frames.HEADER.size))
    count, size_bytes, sent_bytes = frames.HEADER.unpack(header)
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
