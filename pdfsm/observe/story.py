"""One request's life on one rank, as `story()` tells it."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from pdfsm._events import FailureReason
from pdfsm.observe.escaping import escaped


@attrs.frozen
class Step:
    """A signal that fired, or this rank's vote for one. Times are on the clock of `time.monotonic`.

    A signal that fired `count` times in one state is one step, from `time_s` to `last_time_s`.
    """

    time_s: float
    signal: str
    source: str
    dest: str
    is_vote: bool
    count: int
    last_time_s: float


@attrs.frozen
class Story:
    """`cause` is known as soon as this rank stops the request, and `reason` once its group has agreed."""

    request_id: str
    state: str
    steps: tuple[Step, ...]
    waiting_for: str
    reason: FailureReason | None
    cause: str
    moved_bytes: int
    phases_s: Mapping[str, float] = attrs.field(hash=False)
    """The time so far in the phases `queue`, `transfer` and `poll`."""
    carrier: str = ""
    """What carries its bytes, such as "RDMA". Empty until it has a peer."""

    def __str__(self) -> str:
        phases = ", ".join(f"{phase} {1e3 * spent_s:.1f} ms" for phase, spent_s in self.phases_s.items())
        over = f" over {escaped(self.carrier)}" if self.carrier and self.moved_bytes else ""
        lines = [
            f"request {self.request_id!r}: {self.state}, {self.moved_bytes:,} bytes moved{over} ({phases})"
        ]
        lines += [_spell(step, self.steps[0].time_s) for step in self.steps]
        if self.cause:
            lines.append(f"{self.reason.name if self.reason else 'stopped'}: {escaped(self.cause)}")
        if self.waiting_for:
            lines.append(f"waiting for {escaped(self.waiting_for)}")
        return "\n".join(lines)


def _spell(step: Step, start_s: float) -> str:
    line = f"{1e3 * (step.time_s - start_s):12.1f} ms  {'voted ' if step.is_vote else ''}{step.signal}"
    if step.source != step.dest:
        return f"{line}: {step.source} -> {step.dest}"
    if step.count > 1:
        return f"{line} x{step.count}, until {1e3 * (step.last_time_s - start_s):.1f} ms"
    return line
