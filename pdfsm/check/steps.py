"""What can happen next on one rank, and what it costs of the fault budget."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from pdfsm.check.rank import Job, Rank
from pdfsm.check.scenarios import Fault
from pdfsm.layout.planner import Memory
from pdfsm.protocol.commands import Copy, DestroyInlet, LookUp, OpenInlet, Watch, Write

_EARLY = {"hushed": Fault.PING, "silent": Fault.SILENCE}


class Free(enum.Enum):
    """Steps that cost no fault."""

    DUE = enum.auto()
    """It happens sooner or later."""
    POSSIBLE = enum.auto()
    """It may happen, and nothing may rely on it."""
    DEADLINE = enum.auto()
    """It happens if nothing is due."""


class Step(NamedTuple):
    """A method of `Rank`, with its arguments. `needs` is something about the other ranks: see `System`."""

    kind: Free | Fault
    label: str
    call: tuple[Any, ...]
    needs: tuple[Any, ...] = ()


def next_steps(rank: Rank) -> Iterator[Step]:
    if not rank.alive:
        return
    yield from _host_steps(rank)
    for index, job in enumerate(rank.jobs):
        for kind, label, outcome, *needs in _outcomes(rank, job):
            yield Step(kind, label, ("finish", index, outcome), tuple(needs))
    for index, (record, clock) in enumerate(rank.clocks()):
        label = f"the deadline `{clock}` of {getattr(record, 'id', f'its {record.SPEC}')} runs out"
        yield Step(_EARLY.get(clock, Fault.TIMEOUT), label, ("ring", index))
        if clock != "hushed":
            # Pings keep a sound link alive for ever, so its lease rescues nobody.
            only_if = ("broken_link", _mirror(record)) if clock == "silent" else ()
            yield Step(Free.DEADLINE, label, ("ring", index), only_if)
    for link in rank.node.peers:
        yield Step(Free.POSSIBLE, "notices that its connection broke", ("disconnected", link), ("cut", link))


def _host_steps(rank: Rank) -> Iterator[Step]:
    for request_id, progress in rank.host.scripts.items():
        script = progress.script
        if not progress.ended and progress.calls_made < len(script.calls):
            label = f"the host calls {script.calls[progress.calls_made].replace(' ', ', ')} for {request_id}"
            yield Step(Free.DUE, label, ("call", request_id), ("ended", script.after) if script.after else ())
        if progress.request is not None and not script.spared:
            yield Step(Fault.ABORT, f"the host aborts {request_id}", ("abort", request_id))
    if rank.in_group:
        yield Step(Free.DUE, "its collective fails", ("leave_group",), ("broken_group",))
    elif rank.node.driver.votes:
        yield Step(Free.DUE if rank.node.driver.urgent else Free.POSSIBLE, "polls", ("poll",))
    if not rank.node.closed:
        yield Step(Fault.CLOSE, "the host closes the endpoint", ("close",))
    yield Step(Fault.CRASH, "is killed", ("crash",))
    if rank.node.card.ranks == 1:
        yield Step(Fault.RESTART, "is killed, and restarts at the same address", ("restart",))


def _outcomes(rank: Rank, job: Job) -> Iterator[tuple[Any, ...]]:
    match command := job.command:
        case Write() if job.given_up:
            yield Free.DUE, "a write is given up with its link", "error"
        case Write():
            yield Free.DUE, "a write lands", "done"
            if command.revoked:
                yield Free.DUE, "a revoked write never starts", "skipped"
            if not _is_spared(rank, command.leg[0]):
                yield Fault.FAIL, "a write reports an error", "error"
                yield Fault.HANG, "a write hangs", "hung"
                yield Fault.CORRUPT, "a write lands with a flipped bit", "corrupt"
        case Copy():
            card = command.piece.leg.peer.card
            source = ("source", card.rank, card.group) if isinstance(command.source, Memory) else ()
            yield Free.DUE, "a copy runs", "done", *source
            if command.revoked:
                yield Free.DUE, "a revoked copy never starts", "skipped"
            if not _is_spared(rank, command.piece.leg.item.request):
                yield Fault.FAIL, "a copy fails", "error"
        case Watch():
            for passed in range(command.passed + 1, command.stages + 1):
                yield Free.DUE, f"the host's stream passes step {passed} of {command.stages}", passed
            yield Fault.HANG, "the host's stream hangs", "hung"
        case LookUp():
            yield Free.DUE, "a lookup is answered", "done", "route"
            yield Fault.FAIL, "a lookup fails", "error"
        case OpenInlet():
            yield Free.DUE, f"the {command.path} inlet opens", "done"
            if not any(each.script.spared for each in rank.host.scripts.values()):
                yield Fault.FAIL, f"the {command.path} inlet cannot be opened", "error"
                yield Fault.HANG, f"opening the {command.path} inlet hangs", "hung"
        case DestroyInlet():
            yield Free.DUE, "the fenced inlet is destroyed", "done"


def _is_spared(rank: Rank, request: Any) -> bool:
    return rank.host.scripts[request.id].script.spared


def _mirror(peer: Any) -> Hashable:
    """The other end of a sound and idle link."""
    return peer.link, peer.nonce, peer.received, peer.sent
