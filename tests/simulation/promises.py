"""The checks on groups, endings and tables. Those on bytes are in `memory` and `tickets`."""

import gc
import types

from pdfsm._events import Failed, FailureReason
from pdfsm.fsm.driver import Observer
from pdfsm.fsm.machine import Machine
from pdfsm.fsm.record import Record
from pdfsm.layout.ring import Ring
from tests.simulation.clock import Violation
from tests.simulation.tickets import ABORT_DETAIL

_CAUSES = {
    "abort": {FailureReason.ABORTED, FailureReason.PEER_ABORTED},
    "mismatch": {FailureReason.REQUEST_MISMATCH},
    "lonely": {FailureReason.CLAIM_TIMEOUT},
    "stuck": {FailureReason.TRANSFER_TIMEOUT},
    "absent_rank": {FailureReason.GROUP_FAILED, FailureReason.CLAIM_TIMEOUT},
    "late_rank": {FailureReason.GROUP_FAILED, FailureReason.CLAIM_TIMEOUT},
    "collision": {FailureReason.ROOM_COLLISION, FailureReason.REQUEST_MISMATCH, FailureReason.CLAIM_TIMEOUT},
}
_HOPELESS = ("mismatch", "lonely", "stuck", "absent_rank")
_HEARTBEATS = ("heard", "hushed")


def edges(machines):
    """Every (spec, state, signal, next state) that the specs allow."""
    return {
        (name, source, each.on, each.to or source)
        for name, machine in machines.items()
        for each in machine.spec.transitions
        for source in each.sources
    }


class Witness(Observer):
    """Follows every record of one rank, so a state that changes outside the specs shows."""

    def __init__(self, run, name):
        self.clock, self.name, self.allowed, self.taken = run.clock, name, run.allowed, run.taken
        self.states = {}

    def started(self, record, now):
        self.states[record] = record.state

    def fired(self, record, signal, source, now):
        edge = record.SPEC, source, signal, record.state
        if self.states[record] != source or edge not in self.allowed:
            raise Violation("the spec is what runs", f"{self.name} took {edge} from {self.states[record]}")
        self.states[record] = record.state
        self.taken.add(edge)
        if signal not in _HEARTBEATS:
            self.clock.counts["signals"] += 1
            if self.clock.transcript:
                move = source if source == record.state else f"{source} => {record.state}"
                self.clock.say(self.name, f"  {_label(record)}: {signal} ({move})")

    def voted(self, record, signal, now):
        if self.clock.transcript:
            self.clock.say(self.name, f"  {_label(record)}: votes {signal}")

    def ended(self, record, now):
        del self.states[record]


def _label(record):
    names = (getattr(record, name, None) for name in ("id", "number", "link", "path"))
    return f"{record.SPEC} {next((name for name in names if name is not None), '')}".strip()


def check_agreement(host):
    """A rank that registers too late, or never, is left out of the group's ending."""

    def is_common(rank, event):
        deserted = isinstance(event, Failed) and event.reason is FailureReason.GROUP_FAILED
        share = rank.live.get(event.request_id)
        return not (deserted and share and (share.ticket.flaw or host.instance in host.run.troubled))

    seen = [[event for event in rank.driver.events if is_common(rank, event)] for rank in host.ranks]
    if any(events != seen[0] for events in seen):
        raise Violation("ranks agree", f"one poll gave the ranks of {host.name} {seen}")


def check_endings(job, tickets):
    """For a job that no fault has touched: it fails only through a flaw of its own, and says which."""
    for ticket in tickets:
        for share in ticket.shares:
            event, where = share.ending, f"{ticket.id} on {share.rank.name}"
            if isinstance(event, Failed):
                if event.reason not in _CAUSES.get(job.flaw, ()) or (
                    job.flaw == "abort" and ABORT_DETAIL not in event.detail
                ):
                    problem = f"{where}, whose flaw is {job.flaw}, got {event}"
                    raise Violation("a bad request fails alone", problem)
            elif event is not None and ticket.item is None and job.flaw in _HOPELESS:
                raise Violation("done means right", f"{where} succeeded despite the flaw {job.flaw}")


def check_that_news_came(receiver):
    """Both sides registered and stayed up, so the receiver has no reason to wait out the long timeout."""
    for share in receiver.shares:
        event = share.ending
        timed_out = isinstance(event, Failed) and event.reason is FailureReason.CLAIM_TIMEOUT
        if timed_out and event.detail.startswith("receiver"):
            raise Violation("nothing hangs", f"{share.rank.name} never heard of the ending: {event}")


def unfinished_business(rank):
    """What an idle rank should not have. Links to live ranks and open inlets are meant to stay."""
    for record, state in rank.witness.states.items():
        if rank.is_closing or (record.SPEC, state) not in (("peer", "Connected"), ("inlet", "Open")):
            return f"{_label(record)} in {state}"
        other = rank.run.network.listeners[record.address] if record.SPEC == "peer" else None
        if other and not (other.is_listening and record.link in other.node.peers):
            return f"{_label(record)}, which the other side has left"
    open_landings = sum(not landing.destroyed for landing in rank.transport.landings)
    if open_landings > sum(record.SPEC == "inlet" for record in rank.witness.states):
        return "an inlet that was never destroyed"
    if rank.driver.tally.entries or rank.driver.voters:
        return f"votes on {[*rank.driver.tally.entries, *rank.driver.voters]}"
    if rank.node.has_work():
        return "work that nobody woke it for"
    return "writes that were never reported" if rank.transport.flying else None


def check_tables(rank):
    """Walks all that an idle node can reach, whatever its tables are called."""
    opaque = (type, types.FunctionType, types.ModuleType, Observer, Machine)
    seen, todo = {id(rank.node)}, [(rank.node, "node")]
    while todo:
        thing, path = todo.pop()
        if isinstance(thing, Record) and thing not in rank.witness.states:
            raise Violation("nothing leaks", f"{rank.name} keeps the ended {_label(thing)} at {path}")
        if (isinstance(thing, Ring) or type(thing).__name__ == "_Lane") and thing.used_bytes:
            raise Violation("nothing leaks", f"{rank.name} has {thing.used_bytes} bytes in use at {path}")
        for other in gc.get_referents(thing):
            if id(other) not in seen and _is_ours(other) and not isinstance(other, opaque):
                seen.add(id(other))
                todo.append((other, f"{path} > {type(other).__name__}"))
    for table in ("rooms", "parked", "endings", "routes", "collisions"):
        if getattr(rank.node, table, None):
            raise Violation("nothing leaks", f"{rank.name} still has {table}: {getattr(rank.node, table)}")


def _is_ours(thing):
    return isinstance(thing, dict | list | tuple | set) or type(thing).__module__.startswith(
        ("collections", "pdfsm.protocol", "pdfsm.fsm", "pdfsm.kv", "pdfsm.embedding")
    )
