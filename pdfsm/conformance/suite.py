"""Finds a transport's paths, and runs one check on one of them."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable

import attrs

from pdfsm._lifecycles import shipped_machines
from pdfsm.conformance import endpoint_checks, transport_checks
from pdfsm.conformance.processes import Processes, Violation
from pdfsm.conformance.subject import Subject
from pdfsm.conformance.transport_rank import TransportRank
from pdfsm.wire.messages import Caps

Check = Callable[[Processes], None]
_ALL: tuple[Check, ...] = (
    transport_checks.exact_bytes,
    transport_checks.true_status,
    transport_checks.late_write,
    transport_checks.first_contact,
    transport_checks.peer_death,
    transport_checks.leaks,
    endpoint_checks.unequal_layouts,
    endpoint_checks.embeddings,
    endpoint_checks.failed_transfer,
    endpoint_checks.slow_peer,
    endpoint_checks.bad_neighbour,
    endpoint_checks.frozen_peer,
    endpoint_checks.restarted_peer,
)
CHECKS = {check.__name__.replace("_", "-"): check for check in _ALL}


@attrs.frozen
class Result:
    seconds: float
    problem: str
    """Empty if it passed."""
    output: dict[str, str]
    """What the processes printed, by name."""


def offered_paths(subject: Subject) -> list[Caps]:
    """A path is unavailable if it is on either side. Raises `Violation` if the transport does not start."""
    found: dict[str, Caps] = {}
    # Mooncake offers its direct path only when asked for it, so each name is asked for.
    for name in ("direct", "staged"):
        run = Processes(attrs.evolve(subject, path=name))
        try:
            sides = [run.start(side, TransportRank, side == "sender") for side in ("sender", "receiver")]
            offered = [caps for side in sides for caps in side("offered")]
        finally:
            for process in run.started:
                process.close()
        for caps in offered:
            if subject.transport in (caps.transport, "auto") and (
                caps.path not in found or caps.path == name
            ):
                ruled_out = [each for each in offered if each.path == caps.path and each.unavailable_reason]
                found[caps.path] = (ruled_out or [caps])[0]
    return list(found.values())


def applies(name: str, mode: str) -> bool:
    return name != "embeddings" or mode == "staged"


def run_check(name: str, subject: Subject) -> Result:
    """Call it in a process that has started neither threads nor CUDA, since it forks."""
    shipped_machines()
    gc.freeze()  # The children inherit the specs, and their collectors skip what torch has made.
    run, started_s, problem = Processes(subject), time.monotonic(), ""
    try:
        CHECKS[name](run)
        for process in run.started:
            process.require_alive()
    except Violation as violation:
        problem = str(violation)
    finally:
        for process in run.started:
            process.kill()
        output = {process.name: text for process in run.started if (text := process.close())}
    return Result(time.monotonic() - started_s, problem, output)
