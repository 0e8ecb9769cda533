"""The checks on endings, and on what is left at rest. Those after every step are in `fake.invariants`."""

from __future__ import annotations

import gc
import types
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence

from pdfsm._events import Failed, FailureReason
from pdfsm.check.properties import Property, Violation
from pdfsm.fsm.driver import Observer
from pdfsm.fsm.machine import Machine
from pdfsm.fsm.record import Record
from pdfsm.protocol.link.peer import Peer
from pdfsm.wire.messages import Address
from tools.simulator.coverage import label
from tools.simulator.process import Process
from tools.simulator.requests import ABORT_DETAIL, GroupRequest
from tools.simulator.scenario import RoutedRequest

_CAUSES = {
    "abort": {FailureReason.ABORTED, FailureReason.PEER_ABORTED},
    "mismatch": {FailureReason.REQUEST_MISMATCH},
    "lonely": {FailureReason.CLAIM_TIMEOUT},
    "surplus": {FailureReason.ROOM_COLLISION, FailureReason.CLAIM_TIMEOUT},
    "stuck": {FailureReason.TRANSFER_TIMEOUT},
    "absent_rank": {FailureReason.GROUP_FAILED, FailureReason.CLAIM_TIMEOUT},
    "late_rank": {FailureReason.GROUP_FAILED, FailureReason.CLAIM_TIMEOUT},
    "collision": {FailureReason.ROOM_COLLISION, FailureReason.REQUEST_MISMATCH, FailureReason.CLAIM_TIMEOUT},
}
_HOPELESS = ("mismatch", "lonely", "stuck", "absent_rank")
_AT_REST = {("peer", "Connected"), ("recv_buffer", "Open"), ("recv_buffer", "Idle"), ("connection", "Open")}
_WALKED = ("pdfsm.protocol", "pdfsm.fsm", "pdfsm.runtime", "pdfsm.transports")
_is_walked: dict[type, bool] = dict.fromkeys((dict, list, tuple, set, deque, OrderedDict), True)


def check_endings(routed: RoutedRequest, sides: Sequence[GroupRequest], is_mixed: bool) -> None:
    """For a request that no fault has touched: it fails only through a flaw of its own, and says which."""
    flawed = [side for side in sides if side.flaw]
    for rank in (rank for side in sides for rank in side.ranks):
        event, flaw = rank.ending, routed.flaw or ""
        # A stage that expects the right length may be done before another one finds that it does not.
        is_concerned = any(
            each.host.instance.is_sender
            or (each is rank.group if flaw == "mismatch" else each.sample == rank.group.sample)
            for each in flawed
        )
        if isinstance(event, Failed):
            if event.reason is FailureReason.MODEL_MISMATCH and is_mixed:
                continue
            if event.reason not in _CAUSES.get(flaw, ()) or (
                flaw == "abort" and ABORT_DETAIL not in event.detail
            ):
                problem = f"{rank.where}, whose flaw is {routed.flaw}, got {event}"
                raise Violation(Property.NO_NEEDLESS_FAILURE, problem)
        elif event is not None and not rank.process.instance.is_sender and flaw in _HOPELESS and is_concerned:
            raise Violation(Property.DONE_MEANS_RIGHT, f"{rank.where} succeeded despite the flaw {flaw}")


def check_success(sides: Sequence[GroupRequest]) -> None:
    for rank in (rank for side in sides for rank in side.ranks):
        if isinstance(rank.ending, Failed):
            problem = f"another receiver's trouble gave {rank.where} {rank.ending}"
            raise Violation(Property.NO_NEEDLESS_FAILURE, problem)


def check_one_is_refused(routed: RoutedRequest, sides: Sequence[GroupRequest]) -> None:
    check_success(sides[: len(routed.items)])
    failed = {side.id for side in sides for rank in side.ranks if isinstance(rank.ending, Failed)}
    if len(failed) != 1:
        raise Violation(
            Property.NO_NEEDLESS_FAILURE, f"one receiver was surplus, and {sorted(failed)} failed"
        )


def check_that_news_came(receiver: GroupRequest) -> None:
    """Both sides registered and stayed up, so the receiver has no reason to wait out the long timeout."""
    for rank in receiver.ranks:
        event = rank.ending
        is_timeout = isinstance(event, Failed) and event.reason is FailureReason.CLAIM_TIMEOUT
        if isinstance(event, Failed) and is_timeout and event.detail.startswith("receiver"):
            raise Violation(Property.TOLD_AT_ONCE, f"{rank.where} never heard of the ending: {event}")


def leftover(process: Process, listeners: Mapping[Address, Process]) -> str | None:
    """What an idle rank should not have. Links to live ranks and open buffers are meant to stay."""
    for record, state in process.log.states.items():
        if process.manager.ctx.closed or (record.SPEC, state) not in _AT_REST:
            return f"{label(record)} in {state}"
        if isinstance(record, Peer):
            other = listeners[record.address]
            if not (other.is_listening and record.link in other.manager.peers):
                return f"{label(record)}, which the other side has left"
    if process.rank.io.pending:
        return f"a {process.rank.io.pending[0].kind} pending"
    return " and ".join(process.rank.leftovers()) or None


def check_tables(process: Process) -> None:
    """Walks all that an idle executor and its manager can reach, whatever their tables are called."""
    root: object = process.rank.turn
    parents, todo = {id(root): root}, [root]
    while todo:
        thing = todo.pop()
        if isinstance(thing, Record) and thing not in process.log.states:
            problem, path = f"{process.name} keeps the ended {label(thing)} through", []
            while thing is not root:
                path.append(type(thing := parents[id(thing)]).__name__)
            raise Violation(Property.NO_LEAK, f"{problem} {' > '.join(reversed(path))}")
        for other in gc.get_referents(thing):
            if (kind := type(other)) not in _is_walked:
                is_opaque = issubclass(kind, type | types.FunctionType | Observer | Machine)
                _is_walked[kind] = kind.__module__.startswith(_WALKED) and not is_opaque
            if _is_walked[kind] and id(other) not in parents:
                parents[id(other)] = thing
                todo.append(other)
