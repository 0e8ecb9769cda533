"""What can happen next in one process, and what it costs of the fault budget."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from pdfsm.check import user_code
from pdfsm.check.fake.io import Operation, Outcome, Work
from pdfsm.check.process import Process
from pdfsm.check.scenario import Fault

_EARLY = {"ping_due": Fault.PING, "peer_timeout": Fault.SILENCE}
_OUTCOMES = {
    Outcome.FAILED: (Fault.FAIL, "fails"),
    Outcome.IN_DOUBT: (Fault.FAIL, "reports an error, and may still land"),
    Outcome.HUNG: (Fault.HANG, "hangs"),
    Outcome.CORRUPT: (Fault.CORRUPT, "lands with a flipped bit"),
}
_NOUNS = {"register": "registration", "connect": "call to connect", "disconnect": "call to disconnect"}


class Free(enum.Enum):
    """Steps that cost no fault."""

    DUE = enum.auto()
    """It happens sooner or later."""
    POSSIBLE = enum.auto()
    """It may happen, and nothing may rely on it."""
    DEADLINE = enum.auto()
    """It happens if nothing is due."""


class Step(NamedTuple):
    """A method of `Process`, with its arguments. `needs` is something about the others: see `System`."""

    kind: Free | Fault
    label: str
    call: tuple[Any, ...]
    needs: tuple[Any, ...] = ()


def next_steps(process: Process) -> Iterator[Step]:
    if not process.alive:
        return
    yield from _host_steps(process)
    yield from _stream_steps(process)
    for index, work in enumerate(process.io.pending):
        yield from _outcomes(process, index, work)
    yield from _clock_steps(process)
    for link in process.manager.peers:
        yield Step(Free.POSSIBLE, "notices that its connection broke", ("disconnected", link), ("cut", link))


def _host_steps(process: Process) -> Iterator[Step]:
    scripts, driver = process.host.scripts, process.driver
    calling = [
        name for name, each in scripts.items() if not each.ended and each.calls_made < len(each.script.calls)
    ]
    for names in [calling] if process.scenario.together and calling else [[name] for name in calling]:
        progress = scripts[names[0]]
        words, after = progress.script.calls[progress.calls_made], progress.script.after
        label = f"the host calls {words.replace(' ', ', ')} for {' and '.join(names)}"
        yield Step(
            Free.DUE, label, ("call", *names), ("ended", after, progress.script.hasty) if after else ()
        )
    for request_id, progress in scripts.items():
        if progress.live is not None and not progress.script.spared:
            yield Step(Fault.ABORT, f"the host aborts {request_id}", ("abort", request_id))
    if Fault.GUARD in process.scenario.faults and user_code.INVERTED not in process.manager.ctx.shared:
        spec = f"{process.scenario.payload}_{'send' if process.manager.IS_SENDER else 'receive'}"
        is_shared = spec == "kv_send" and any(each.receivers > 1 for each in process.scenario.sends)
        for guard in user_code.guard_names(driver.machines["kv_fan_out" if is_shared else spec]):
            yield Step(Fault.GUARD, f"{guard} gives the opposite answer from now on", ("invert", guard))
            yield Step(Fault.GUARD, f"{guard} calls sys.exit from now on", ("invert", f"exit {guard}"))
    if Fault.UPDATE in process.scenario.faults and process.host.model_id is None:
        yield Step(Fault.UPDATE, "the host updates its weights", ("update",))
    if process.in_group:
        yield Step(Free.DUE, "its collective fails", ("leave_group",), ("broken_group",))
    elif driver.votes:
        yield Step(Free.DUE if driver.urgent else Free.POSSIBLE, "polls", ("poll",))
    if not process.manager.ctx.closed:
        yield Step(Fault.CLOSE, "the host closes the endpoint", ("close",))
    yield Step(Fault.CRASH, "is killed", ("crash",))
    if process.rank.info.ranks == 1:
        yield Step(Fault.RESTART, "is killed, and restarts at the same address", ("restart",))


def _stream_steps(process: Process) -> Iterator[Step]:
    watches: list[Any] = process.rank.executor.watches
    for index, watch in enumerate(watches):
        if not watch.event.hung:
            for done in range(watch.done + 1 if watch.event.is_layerwise else watch.layers, watch.layers + 1):
                label = f"the host's stream passes step {done} of {watch.layers}"
                yield Step(Free.DUE, label, ("compute", index, done))
            yield Step(Fault.HANG, "the host's stream hangs", ("hang_stream", index))


def _outcomes(process: Process, index: int, work: Work) -> Iterator[Step]:
    kind, targets = process.kind_of(work), process.scenario.targets
    noun = f"a {_NOUNS.get(kind, kind)}"
    for place, outcome in enumerate(work.outcomes()):
        call = "finish", index, outcome
        if place:
            spared = any(process.host.scripts[name].script.spared for name in process.requests_of(work))
            if (kind in targets or not targets) and (process.scenario.masked or not spared):
                fault, what = _OUTCOMES[outcome]
                yield Step(fault, f"{noun} {what}", call)
        elif outcome is not Outcome.DONE:
            yield Step(Free.DUE, f"{noun} is given up", call)
        elif isinstance(work, Operation):
            source = ("source", work.peer, tuple(src for src, _ in work.moves)) if kind == "read" else ()
            yield Step(Free.DUE, f"{noun} lands", call, source)
        else:
            yield Step(Free.DUE, f"{noun} ends", call, ("route",) if kind == "lookup" else ())


def _clock_steps(process: Process) -> Iterator[Step]:
    for index, (record, clock) in enumerate(process.clocks()):
        label = f"the deadline `{clock}` of {getattr(record, 'id', f'its {record.SPEC}')} runs out"
        yield Step(_EARLY.get(clock, Fault.TIMEOUT), label, ("ring", index))
        if clock in process.scenario.harmless_clocks:
            yield Step(Free.POSSIBLE, label, ("ring", index))
        if clock != "ping_due":
            # Pings keep a sound link alive for ever, so its lease rescues nobody.
            only_if = ("broken_link", mirror(_counters(record))) if clock == "peer_timeout" else ()
            sooner = process.scenario.sooner if clock == "unclaimed" else ""
            yield Step(Free.DEADLINE, label, ("ring", index), ("no_clock", sooner) if sooner else only_if)
    for index, write in enumerate(process.writes_in_the_way()):
        kind = Free.DUE if write._step.hung else Free.POSSIBLE
        yield Step(kind, "a write keeps its slot for too long", ("outstay", index))
    if process.manager.ctx.closed and process.driver.voters and not process.gave_up:
        for cost in (Free.DEADLINE, Fault.TIMEOUT):
            yield Step(cost, "close() stops waiting", ("give_up",))


def _counters(peer: Any) -> tuple[int, ...]:
    return peer.link, peer.nonce, peer.sent, peer.received


def mirror(counters: Any) -> Hashable:
    """The other end of a sound and idle link."""
    link, nonce, sent, received = counters
    return link, nonce, received, sent
