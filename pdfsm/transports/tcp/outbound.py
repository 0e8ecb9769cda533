"""The sending end. Writes are cut into frames, and whichever stream is free takes the next."""

from __future__ import annotations

import bisect
import functools
import itertools
import logging
import socket
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pdfsm.layout.plan import Plan, descriptors
from pdfsm.transports.base import Connection, Handle, Status, TransportError
from pdfsm.transports.tcp import calls, codec, frames
from pdfsm.transports.tcp.calls import Runs
from pdfsm.transports.tcp.meter import Meter
from pdfsm.transports.tcp.workers import NOTHING, READABLE, RESUMED, WRITABLE, Steps, Watch, Workers

_log = logging.getLogger("pdfsm")
# Each frame costs both ends a wait for the GIL, and keeps a small write waiting for its stream.
_LEAST_FRAME_BYTES, _FRAMES_OF_A_WRITE = 8 << 20, 8
# On a quick link, a stream takes no frame while so much of its own is unanswered. It could fill its peer's
# buffer with several, which one thread would then read while the others had nothing to do.
_MOST_HELD_BYTES = 9 << 20
# On a slow link, a stream holds only so much. What it holds can be neither passed nor given to another.
_SLOW_FRAME_S, _SLOW_STEP_BYTES, _MOST_SLOW_STEPS = 0.035, 512 << 10, 4
_SMALL_WRITE_BYTES = 4 << 20
_LEAST_CODED_BYTES = 4096
_ANSWERS_BYTES = 64 * frames.ANSWER.size


class _Frame(NamedTuple):
    write: _Write
    stream: socket.socket
    sources: array[int]
    destinations: array[int]
    size_bytes: int
    is_coded: bool


class Streams(Connection):
    """They stand and fall together."""

    def __init__(
        self,
        peer: str,
        addresses: Sequence[int],
        streams: Sequence[socket.socket],
        compression: str,
        movers: Workers,
        clerk: Workers,
        wake: Callable[[], None],
    ) -> None:
        self.addresses = np.array(addresses, np.int64)
        self._peer, self._streams, self._compression, self._wake = peer, streams, compression, wake
        carriers = streams[1:]
        self._lock, self._meter, self._error = threading.Lock(), Meter(peer, carriers), ""
        self._numbers, self._unanswered = itertools.count(frames.REFUSED + 1), dict[int, _Frame]()
        self._pending: set[_Write] = set()
        self._queues = deque([deque[_Write](), deque[_Write]()])
        """Those with bytes that no stream has taken. Small writes and large ones take turns."""
        self._small, self._large = self._queues
        self._queued_bytes = self._unsent_bytes = 0
        self._idle, self._held_bytes = set(carriers), dict.fromkeys(carriers, 0)
        self._sending: dict[socket.socket, Watch] = {}
        self._watches: list[Watch] = []
        try:
            for stream in carriers:
                self._sending[stream] = self._watch(movers, stream, self._send(stream), RESUMED)
            self._watch(clerk, streams[0], self._read_answers(streams[0]), READABLE)
        except OSError as error:
            self.close()
            raise TransportError(f"the streams to {peer} cannot be served: {error}") from None

    def submit(self, plan: Plan) -> Handle:
        write = _Write(plan, functools.partial(self._fail, "the write was given up"))
        with self._lock:
            if self._error:
                raise TransportError(self._error)
            self._pending.add(write)
            (self._small if write.size_bytes <= _SMALL_WRITE_BYTES else self._large).append(write)
            self._queued_bytes += write.size_bytes
            self._resume(-(-write.size_bytes // self._fit_to_link(write)))
        return write

    def is_lost(self) -> bool:
        return bool(self._error)

    def close(self) -> None:
        self._fail("the connection is closed")
        while self._watches:
            self._watches.pop().stop()
        self._unanswered.clear()
        for each in self._streams:
            each.close()

    def _watch(self, workers: Workers, stream: socket.socket, steps: Steps, events: int) -> Watch:
        self._watches.append(watch := Watch(workers, stream.fileno(), steps, self._note_end))
        watch.start(events)
        return watch

    def _resume(self, count: int) -> None:
        """Idle streams, first those that hold least."""
        for stream in sorted(filter(self._has_room, self._idle), key=self._held_bytes.__getitem__)[:count]:
            self._idle.remove(stream)
            self._sending[stream].resume(WRITABLE)

    def _has_room(self, stream: socket.socket) -> bool:
        return self._meter.is_slow is not False or self._held_bytes[stream] < _MOST_HELD_BYTES

    def _send(self, stream: socket.socket) -> Steps:
        while True:
            if (frame := self._take(stream)) is None:
                yield RESUMED
            else:
                yield from self._send_frame(stream, frame)
                yield NOTHING

    def _take(self, stream: socket.socket) -> _Frame | None:
        with self._lock:
            if not (self._queued_bytes and self._has_room(stream)):
                self._idle.add(stream)
                return None
            if self._meter.is_slow is not False:
                self._meter.look()
            self._queues.rotate()
            queue = self._queues[0] or self._queues[1]
            is_coded = self._compression == "on" or (
                self._compression == "auto" and self._meter.should_compress()
            )
            frame = queue[0].take(stream, self._fit_to_link(queue[0]), is_coded)
            if queue[0].taken_bytes == queue[0].size_bytes:
                queue.popleft()
            self._queued_bytes -= frame.size_bytes
            self._held_bytes[stream] += frame.size_bytes
            return frame

    def _fit_to_link(self, write: _Write) -> int:
        """Sets how much the sockets hold, and returns the size of a frame."""
        if self._meter.is_slow is False:
            share_bytes = -(-write.size_bytes // _FRAMES_OF_A_WRITE)
            size_bytes, unsent_bytes = min(max(share_bytes, _LEAST_FRAME_BYTES), frames.MAX_FRAME_BYTES), 0
        else:
            # Until the link is judged, frames are of 1 MiB.
            steps = self._meter.stream_bytes(_SLOW_FRAME_S) // _SLOW_STEP_BYTES if self._meter.is_slow else 2
            size_bytes = unsent_bytes = min(max(steps, 1), _MOST_SLOW_STEPS) * _SLOW_STEP_BYTES
        if unsent_bytes != self._unsent_bytes:
            self._unsent_bytes = unsent_bytes
            for each in self._sending:
                calls.set_most_unsent(each, unsent_bytes)
        return size_bytes

    def _send_frame(self, stream: socket.socket, frame: _Frame) -> Steps:
        sources, sent_bytes = frame.sources, frame.size_bytes
        if frame.is_coded and frame.size_bytes >= _LEAST_CODED_BYTES:
            coded = self._encode(frame)
            if len(coded) < frame.size_bytes:
                sources, sent_bytes = (
                    array("Q", (np.frombuffer(coded, np.uint8).ctypes.data, len(coded))),
                    len(coded),
                )
        self._unanswered[number := next(self._numbers)] = frame
        head = bytearray(
            frames.HEADER.pack(number, len(frame.destinations) // 2, frame.size_bytes, sent_bytes)
        )
        head += frame.destinations
        runs = Runs(array("Q", (calls.address_of(head), len(head))) + sources, len(head) + sent_bytes)
        # One call gives all to a quick peer. For any other, no thread waits a second time.
        runs.send(stream, wait=True)
        while runs.left_bytes:
            with self._lock:
                self._meter.look()
            yield WRITABLE
            runs.send(stream, wait=False)

    def _encode(self, frame: _Frame) -> bytes:
        began_s = time.monotonic()
        coded = codec.encode(frame.sources, frame.size_bytes)
        with self._lock:
            self._meter.note_coded(frame.size_bytes, len(coded), time.monotonic() - began_s)
        return coded

    def _read_answers(self, stream: socket.socket) -> Steps:
        data = b""
        while True:
            data += calls.receive_now(stream, _ANSWERS_BYTES)
            whole_bytes = len(data) - len(data) % frames.ANSWER.size
            for (number,) in frames.ANSWER.iter_unpack(data[:whole_bytes]):
                if (frame := self._unanswered.pop(number, None)) is None:
                    raise TransportError("the peer refused a frame, and its log says why")
                self._note_stored(frame)
            data = data[whole_bytes:]
            yield READABLE

    def _note_stored(self, frame: _Frame) -> None:
        with self._lock:
            write = frame.write
            write.stored_bytes += frame.size_bytes
            self._meter.frames += 1
            self._held_bytes[frame.stream] -= frame.size_bytes
            if self._queued_bytes:
                self._resume(1)
            if write.stored_bytes == write.size_bytes and write in self._pending:
                self._pending.remove(write)
                write.status = "done"
                self._wake()
                if not self._pending:
                    self._meter.look()

    def _note_end(self, error: Exception | None) -> None:
        if error is not None and not isinstance(error, OSError | TransportError):
            _log.error("a tcp stream failed unexpectedly", exc_info=error)
        self._fail(f"the stream to {self._peer} broke: {error or 'the endpoint is closed'}")

    def _fail(self, why: str) -> None:
        """A frame cannot be taken back from a stream, so this ends every write."""
        with self._lock:
            if self._error:
                return
            self._error, self._queued_bytes = why, 0
            for each in self._streams:
                calls.shut_down(each)
            for queue in self._queues:
                queue.clear()
            while self._pending:
                write = self._pending.pop()
                write.error, write.status = why, "in_doubt" if write.taken_bytes else "failed"
                self._wake()


class _Write(Handle):
    def __init__(self, plan: Plan, give_up: Callable[[], None]) -> None:
        sources, destinations, lengths = descriptors(plan)
        # Not numpy's arrays, since slicing and copying these keeps the GIL.
        self._tables = [
            array("Q", np.stack((each, lengths), 1).tobytes()) for each in (sources, destinations)
        ]
        self._ends, self._give_up = array("Q", np.cumsum(lengths).tobytes()), give_up
        self.size_bytes, self.taken_bytes, self.stored_bytes = self._ends[-1], 0, 0
        self.status: Status = "pending"

    def poll(self) -> Status:
        return self.status

    def cancel(self) -> None:
        if self.status == "pending":
            self._give_up()

    def take(self, stream: socket.socket, most_bytes: int, is_coded: bool) -> _Frame:
        ends, start = self._ends, self.taken_bytes
        first = bisect.bisect_right(ends, start)
        self.taken_bytes = stop = min(start + most_bytes, ends[min(first + frames.MAX_RUNS, len(ends)) - 1])
        last, skipped_bytes = bisect.bisect_left(ends, stop), start - (ends[first - 1] if first else 0)
        sources, destinations = (each[2 * first : 2 * last + 2] for each in self._tables)
        for runs in (sources, destinations):
            runs[0] += skipped_bytes
            runs[1] -= skipped_bytes
            runs[-1] -= ends[last] - stop
        return _Frame(self, stream, sources, destinations, stop - start, is_coded)
