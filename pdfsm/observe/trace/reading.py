"""Turns a trace file into the lives of its records."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs
import msgspec

from pdfsm.observe.trace_rows import (
    TRACE_VERSION,
    Close,
    End,
    Gap,
    Header,
    Phase,
    Row,
    Shift,
    Start,
    Step,
    Vote,
)

MAX_ROW_CHARACTERS = 1 << 20
_decode = msgspec.json.Decoder(Row).decode


class TraceError(ValueError):
    """The text names the file, and the line where there is one."""


@attrs.frozen
class Span:
    """Times are seconds since 1970, by the clock of the rank's machine."""

    stage: str
    phase: Phase
    start_s: float
    stop_s: float


@attrs.define(eq=False)
class Life:
    """One record on one rank. Each row has its line number."""

    trace: Trace
    line: int
    start: Start
    rows: list[tuple[int, Step | Vote | Shift | End | Gap]] = attrs.Factory(list)
    end: End | None = None
    has_gaps: bool = False

    @property
    def start_s(self) -> float:
        return self.trace.header.unix_s + self.start.time_s

    @property
    def stop_s(self) -> float:
        return self.trace.header.unix_s + (self.trace.last_time_s if self.end is None else self.end.time_s)

    def spans(self) -> list[Span]:
        spans, stage, since_s = [], self.start.state, self.start_s
        phase: Phase = "queue"
        for _, row in self.rows:
            if (
                isinstance(row, Step | Vote | Shift)
                and row.stage
                and row.phase
                and (row.stage, row.phase) != (stage, phase)
            ):
                spans.append(Span(stage, phase, since_s, self.trace.header.unix_s + row.time_s))
                stage, phase, since_s = row.stage, row.phase, spans[-1].stop_s
        return [*spans, Span(stage, phase, since_s, self.stop_s)]


@attrs.define(eq=False)
class Trace:
    """One endpoint on one rank."""

    path: Path
    header: Header
    lives: list[Life] = attrs.Factory(list)
    strays: list[int] = attrs.Factory(list)
    """The lines of rows whose record is not live, with no gap to explain it."""
    last_time_s: float = 0.0
    lost_rows: int = 0
    is_closed: bool = False
    _live: dict[int, Life] = attrs.Factory(dict)

    def go_on_from(self, earlier: Trace) -> None:
        """Records that began in the part before this one end here."""
        self._live, earlier._live, earlier.is_closed = earlier._live, {}, True

    @property
    def key(self) -> tuple[str, int, int]:
        return self.header.group, self.header.rank, self.header.part

    @property
    def name(self) -> str:
        return f"{self.header.spec} rank {self.header.rank} at {self.header.address}"

    def add(self, line: int, row: Row) -> None:
        self.last_time_s = max(self.last_time_s, row.time_s)
        if isinstance(row, Start):
            self._live[row.record] = Life(self, line, row)
            self.lives.append(self._live[row.record])
        elif isinstance(row, Close):
            self.is_closed = True
        elif isinstance(row, Gap):
            self.lost_rows += row.lost_rows
            for life in self._live.values():
                life.rows.append((line, row))
                life.has_gaps = True
        elif not isinstance(row, Header) and row.record in self._live:
            self._live[row.record].rows.append((line, row))
            if isinstance(row, End):
                self._live.pop(row.record).end = row
        elif not self.lost_rows and not self.header.part:  # Its start may have been rotated out.
            self.strays.append(line)


def read(path: Path, known: Mapping[tuple[str, int, int], Trace] = {}) -> list[Trace]:
    """Several if files were joined end to end, and none if the process died before its first row.

    `known` has the traces read so far, by `key`.
    """
    traces: list[Trace] = []
    torn: TraceError | None = None
    for line, text in _lines(path):
        if torn is not None:
            raise torn
        try:
            row = _parse(text, f"{path}:{line}")
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            torn = TraceError(f"{path}:{line}: this is no row of a pdfsm trace: {error}")
            # Only a last row may be cut off by a crash.
            is_cut = text.startswith("{") and (not text.endswith("}") or "truncated" in str(error))
            if not is_cut or (traces and traces[-1].is_closed):
                raise torn from None
            continue
        if isinstance(row, Header):
            traces.append(Trace(path, row))
            if (earlier := known.get((row.group, row.rank, row.part - 1))) is not None:
                traces[-1].go_on_from(earlier)
        elif traces:
            traces[-1].add(line, row)
        else:
            raise TraceError(f"{path}:{line}: the header row is missing. Pass the file from its first line")
    return traces


class _Version(msgspec.Struct):
    kind: str = ""
    version: int = TRACE_VERSION


def _parse(text: str, place: str) -> Row:
    # The version comes first: a later one may have a header that this release cannot decode.
    if '"version"' in text:
        probe = msgspec.json.decode(text, type=_Version)
        if probe.kind == "header" and probe.version not in range(1, TRACE_VERSION + 1):
            problem = f"the trace has version {probe.version!r}, and this release reads 1 to {TRACE_VERSION}"
            raise TraceError(f"{place}: {problem}. Upgrade pdfsm")
    row: Row = _decode(text)
    return row


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as raw:
            is_wide = raw.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
            encoding, errors = ("utf-16", "replace") if is_wide else ("utf-8", "surrogateescape")
            with io.TextIOWrapper(raw, encoding, errors) as file:
                for line, text in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                    # After a power cut, a file may end in zeros.
                    if not (stripped := text.strip("\ufeff\0\x1a \t\n")):
                        continue
                    if len(text) > MAX_ROW_CHARACTERS:
                        raise TraceError(f"{path}:{line}: a row has at most {MAX_ROW_CHARACTERS} characters")
                    yield line, stripped
    except OSError as error:
        raise TraceError(f"{path}: {error.strerror}") from None
