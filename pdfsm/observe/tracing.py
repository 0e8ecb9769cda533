"""Writes one rank's trace. The driver's thread only queues rows, so the disk never holds up a poll."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import secrets
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

import msgspec

from pdfsm.fsm.record import Record
from pdfsm.fsm.spec import Spec
from pdfsm.observe import trace_rows as rows
from pdfsm.observe.journal import Account
from pdfsm.protocol.link.request import Request
from pdfsm.wire.messages import PeerInfo, format_addr, printable

MAX_QUEUED_ROWS = 65536
_ROWS_PER_WRITE = 1024  # Encoding holds the GIL, which the scheduler needs.
_KEPT_PARTS = 4
_WRITE_INTERVAL_S = 0.1
_CLOSE_TIMEOUT_S = 2.0

_log = logging.getLogger("pdfsm")
_encode_lines = msgspec.json.Encoder().encode_lines


class TraceFile:
    """A bounded queue of rows, and the thread that empties it. What is lost leaves a `Gap`."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path, self._part, self._max_part_bytes = path, 0, max_bytes // _KEPT_PARTS
        self._descriptor = self._create(0)
        self._queue: deque[rows.Row] = deque()
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._size_bytes = 0
        # Each counter has one thread that writes it.
        self._unqueued = self._unqueued_noted = self._unwritten = self._unwritten_noted = 0

    @property
    def lost_rows(self) -> int:
        return self._unqueued + self._unwritten

    def add(self, row: rows.Row) -> None:
        if len(self._queue) >= MAX_QUEUED_ROWS:
            self._unqueued += 1
        else:
            self._note_overflow(row.time_s)
            self._queue.append(row)

    def begin(self, header: rows.Header) -> None:
        self._thread = threading.Thread(target=self._run, args=(header,), name="pdfsm-trace", daemon=True)
        self._thread.start()

    def close(self, time_s: float) -> None:
        if self._thread is None:
            os.close(self._descriptor)
            self.path.unlink(missing_ok=True)
            return
        self._note_overflow(time_s)
        self._queue.append(rows.Close(time_s))
        self._stopping.set()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _note_overflow(self, time_s: float) -> None:
        if self._unqueued != self._unqueued_noted:
            self._queue.append(rows.Gap(time_s, self._unqueued - self._unqueued_noted))
            self._unqueued_noted = self._unqueued

    def _run(self, header: rows.Header) -> None:
        with contextlib.suppress(OSError):
            self._append([], header)
        stopping = False
        while not stopping:
            stopping = self._stopping.wait(_WRITE_INTERVAL_S)
            while self._queue:
                count = min(len(self._queue), _ROWS_PER_WRITE)
                self._write(header, [self._queue.popleft() for _ in range(count)])
        with contextlib.suppress(OSError):
            os.close(self._descriptor)

    def _write(self, header: rows.Header, batch: list[rows.Row]) -> None:
        owed: list[rows.Row] = []
        if self._unwritten != self._unwritten_noted:
            owed.append(rows.Gap(batch[0].time_s, self._unwritten - self._unwritten_noted))
        try:
            self._append(owed + batch, header)
            self._unwritten_noted = self._unwritten
        except OSError as error:
            if not self._unwritten:
                _log.warning("the trace %r is losing rows, and transfers go on: %s", str(self.path), error)
            self._unwritten += len(batch)

    def _path_of(self, part: int) -> Path:
        return self.path.with_stem(f"{self.path.stem}_{part:06}") if part else self.path

    def _create(self, part: int) -> int:
        return os.open(self._path_of(part), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)

    def _rotate(self) -> None:
        if self._part + 1 >= _KEPT_PARTS:
            self._path_of(self._part + 1 - _KEPT_PARTS).unlink(missing_ok=True)
        full, self._descriptor = self._descriptor, self._create(self._part + 1)
        self._part, self._size_bytes = self._part + 1, 0
        os.close(full)

    def _append(self, batch: list[rows.Row], header: rows.Header) -> None:
        """All of it or none, so that no half row lies in the middle once the disk has room again."""
        data, written = _encode_lines(batch), 0
        if len(data) > self._max_part_bytes // 2 and len(batch) > 1:
            self._append(batch[: len(batch) // 2], header)
            self._append(batch[len(batch) // 2 :], header)
            return
        if self._size_bytes + len(data) > self._max_part_bytes:
            self._rotate()
        if not self._size_bytes:
            data = _encode_lines([msgspec.structs.replace(header, part=self._part)]) + data
        try:
            while written < len(data):
                written += os.pwrite(self._descriptor, data[written:], self._size_bytes + written)
        except OSError:
            os.ftruncate(self._descriptor, self._size_bytes)
            raise
        self._size_bytes += written


class Tracer:
    """Turns what the driver does into rows. Only requests have an account."""

    def __init__(
        self, directory: str | os.PathLike[str], spec: str, dp_rank: int, rank: int, max_bytes: int
    ) -> None:
        self._spec, self._dp_rank = spec, dp_rank
        self._start_s, self._unix_s = time.monotonic(), time.time()
        self._numbers: dict[Record, int] = {}
        self._next_number = itertools.count()
        stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(self._unix_s))
        try:
            Path(directory).mkdir(parents=True, exist_ok=True)
            self.file = TraceFile(
                Path(directory, f"{spec}-dp{dp_rank}-rank{rank}-{stamp}-{secrets.token_hex(3)}.jsonl"),
                max_bytes,
            )
        except OSError as error:
            problem = f"cannot write a trace in {os.fspath(directory)!r}: {error.strerror}"
            raise OSError(error.errno, f"{problem}. Set trace_dir to a folder this user may write") from None

    def begin(self, info: PeerInfo, specs: dict[str, Spec], spec_digest: str) -> None:
        place = f"{info.epoch:x}", self._dp_rank, info.rank, info.ranks, format_addr(info.address)
        said = _without_defaults(msgspec.to_builtins(specs))
        self.file.begin(
            rows.Header(
                0.0, rows.TRACE_VERSION, self._unix_s, self._spec, *place, info.pp_rank, spec_digest, said
            )
        )

    def close(self) -> None:
        self.file.close(self._since_start(time.monotonic()))

    def started(self, record: Record, now: float) -> None:
        number = self._numbers[record] = next(self._next_number)
        row = rows.Start(self._since_start(now), number, record.SPEC, record.state)
        if isinstance(record, Request):
            row.request_id, row.rooms = printable(record.id), tuple(record.rooms)
        elif record.parent is not None:
            row.parent = self._numbers.get(record.parent)
        self.file.add(row)

    def fired(self, record: Record, signal: str, source: str, account: Account | None, now: float) -> None:
        row = rows.Step(self._since_start(now), self._numbers[record], signal, source, record.state)
        if account is not None:
            row.stage, row.phase = account.stage, account.phase
        self.file.add(row)

    def moved(self, record: Record, account: Account, now: float) -> None:
        self.file.add(rows.Shift(self._since_start(now), self._numbers[record], account.stage, account.phase))

    def voted(self, record: Record, signal: str, account: Account, now: float) -> None:
        time_s = self._since_start(now)
        self.file.add(rows.Vote(time_s, self._numbers[record], signal, account.stage, account.phase))

    def ended(self, record: Record, account: Account | None, now: float) -> None:
        row = rows.End(self._since_start(now), self._numbers.pop(record), record.state)
        if account is not None and isinstance(record, Request):
            row.moved_bytes, row.detail = account.moved_bytes, account.cause
            row.reason = None if account.reason is None else account.reason.value
            row.peers = tuple(dict.fromkeys(format_addr(peer.address) for peer in record.peers()))
        self.file.add(row)

    def _since_start(self, now: float) -> float:
        return max(0, int((now - self._start_s) * 1e6)) / 1e6


def _without_defaults(table: Any) -> Any:
    """Every file of a trace repeats the specs, and most of their fields are empty."""
    if isinstance(table, dict):
        given = (key for key, each in table.items() if each is not False and each not in (None, "", ()))
        return {key: _without_defaults(table[key]) for key in given}
    return list(map(_without_defaults, table)) if isinstance(table, list | tuple) else table
