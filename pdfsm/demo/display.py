"""Shows the demo in a terminal: one lane per stage, the text as it is decoded, then the verdict."""

from __future__ import annotations

import bisect
import os
import shutil
import textwrap
import time
from collections.abc import Mapping, Sequence
from typing import TextIO

from pdfsm.demo.engine import PAGE_TOKENS
from pdfsm.demo.messages import Computed, Decoded, Entered, Job, Note, Ready, Stage
from pdfsm.demo.processes import Seat
from pdfsm.demo.report import Answer, Report

_BOLD, _DIM, _RED, _GREEN, _YELLOW, _CYAN = 1, 2, 31, 32, 33, 36
_STATE_STYLES = {"Success": _GREEN, "Failed": _RED, "Draining": _RED, "Transferring": _YELLOW}
_LANE_COLUMNS = 24
# Rows come from several processes. Holding each this long lets them appear in the order they happened.
_HOLD_S = 0.15


def _printable(text: str) -> str:
    """One line, in which a prompt or an answer cannot steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(text.split()))


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:.2f} MiB" if size_bytes >= 2**20 else f"{size_bytes / 2**10:.1f} KiB"


def _span(numbers: range) -> str:
    return str(numbers[0]) if len(numbers) == 1 else f"{numbers[0]}-{numbers[-1]}"


class Display:
    """With no stream, shows nothing. A terminal also gets colour, and a status line that is rewritten."""

    _job: Job

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._live = stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
        self._colour = self._live and not os.environ.get("NO_COLOR")
        self._columns = max(40, min(shutil.get_terminal_size().columns, 110))
        self._lanes: list[Stage] = []
        self._started_s = 0.0
        self._status = ""
        self._held_rows: list[tuple[float, str]] = []

    def plan(self, job: Job, texts: Sequence[str]) -> None:
        self._job, shape = job, job.model.shape
        name = job.model.name + (" (built in; its weights are random)" if job.model.name == "tiny" else "")
        self._field("model", f"{name} on {job.options.device}")
        self._field(
            "cache",
            f"{shape.layers} layers of {shape.kv_heads} KV heads x {shape.head_dim} in float32, "
            f"in shuffled pages of {PAGE_TOKENS} tokens",
        )
        for request, text in zip(job.requests, texts, strict=True):
            self._field(request.id, f"{textwrap.shorten(text, 200)} ({request.prompt_tokens} tokens)")

    def begin(self, ranks: Mapping[Seat, Ready]) -> None:
        self.status("")
        self._lanes = list(dict.fromkeys(seat.stage for seat in ranks))
        for stage in self._lanes:
            own = {seat: ready for seat, ready in ranks.items() if seat.stage == stage}
            heads = [
                _span(ready.heads) for seat, ready in own.items() if seat.pipeline.is_last and ready.heads
            ]
            layers = [_span(ready.layers) for seat, ready in own.items() if seat.rank == 0 and ready.layers]
            text = f"{len(own)} processes" if len(own) > 1 else "1 process"
            text += f", with KV heads {' | '.join(heads)}" if heads else ", with the vision tower"
            self._field(stage, text + f", in stages of layers {' | '.join(layers)}" * (len(layers) > 1))
        self._line("")
        lanes = "".join(stage.ljust(_LANE_COLUMNS) for stage in self._lanes)
        self._line(self._styled(f"{'ms':>8}      {lanes.rstrip()}", _BOLD))
        self._started_s = time.monotonic()

    def note(self, stage: Stage, note: Note) -> None:
        match note:
            case Entered():
                label = f"image {note.state}" if note.link == "embedding" else note.state
                self._row(stage, note.request_id, note.time_s, label, _STATE_STYLES.get(note.state, _CYAN))
            case Computed():
                label = f"forward pass, {note.duration_s * 1e3:.0f} ms"
                self._row(stage, note.request_id, note.time_s, label, _DIM)
            case Decoded(last=True):
                self._set_status("")
                self._row(
                    stage, note.request_id, time.monotonic(), f"decoded {len(note.tokens)} tokens", _DIM
                )
            case Decoded():
                text = _printable(self._job.model.detokenize(note.tokens))
                self._set_status(f"{note.request_id} {text[-(self._columns - 12) :]}")

    def tick(self, hold_s: float = _HOLD_S) -> None:
        while self._held_rows and self._held_rows[0][0] <= time.monotonic() - hold_s:
            self._line(self._held_rows.pop(0)[1])

    def status(self, text: str) -> None:
        """Shows the rows still held, then `text` until something replaces it."""
        self.tick(hold_s=0)
        self._set_status(text)

    def verdict(self, report: Report) -> None:
        self.status("")
        for number, answer in enumerate(report.requests, 1):
            self._answer(f"#{number}", answer)
        self._line("")
        moved = f"{_size(report.bytes_moved)} of KV cache"
        if report.embedding_bytes_moved:
            moved += f" and {_size(report.embedding_bytes_moved)} of image embeddings"
        self._field("moved", moved + (", layer by layer during the forward pass" if report.layerwise else ""))
        self._field("over", f"{report.transport} ({report.path}): {report.why}")
        error = max(answer.logprob_error for answer in report.requests)
        logprobs = "first-token logprobs " + (f"differ by at most {error:.1g}" if error else "are identical")
        if report.match:
            tokens = sum(len(answer.tokens) for answer in report.requests)
            summary = f"all {tokens} tokens equal single-process generation, and decode never saw a prompt"
            self._field("MATCH", f"{summary}; {logprobs}", _GREEN)
        else:
            wrong = ", ".join(f"#{n}" for n, answer in enumerate(report.requests, 1) if not answer.match)
            summary = f"single-process generation disagrees on {wrong}"
            self._field("MISMATCH", f"{summary}; {logprobs}", _RED)

    def _answer(self, request_id: str, answer: Answer) -> None:
        self._line("")
        self._field(request_id, answer.text)
        if answer.tokens != answer.reference_tokens:
            self._field("expected", answer.reference_text, _RED)
        timing = (
            f"prefill took {answer.prefill_ms:.1f} ms; decode had its cache {answer.handover_ms:.1f} ms later"
        )
        self._line(" " * 10 + self._styled(timing, _DIM))

    def _row(self, stage: Stage, request_id: str, time_s: float, label: str, style: int) -> None:
        indent = " " * (_LANE_COLUMNS * self._lanes.index(stage))
        elapsed_ms = (time_s - self._started_s) * 1e3
        row = f"{elapsed_ms:8.1f}  {request_id:<4}{indent}{self._styled(label, style)}"
        bisect.insort(self._held_rows, (time_s, row), key=lambda held: held[0])

    def _field(self, name: str, text: str, style: int = _BOLD) -> None:
        lines = textwrap.wrap(_printable(text), self._columns - 11)
        self._line(self._styled(name.ljust(10), style) + ("\n" + " " * 10).join(lines))

    def _set_status(self, text: str) -> None:
        self._status = text
        if self._live:
            self._write(f"\r\x1b[K{self._styled(text[: self._columns - 1], _DIM)}")

    def _line(self, text: str) -> None:
        self._write(("\r\x1b[K" if self._live else "") + text + "\n")
        if self._status:
            self._set_status(self._status)

    def _styled(self, text: str, style: int) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self._colour and text else text

    def _write(self, text: str) -> None:
        if self._stream is not None:
            self._stream.write(text)
            self._stream.flush()
