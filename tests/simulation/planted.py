"""Bugs that the simulator must catch. Each edits a copy of a spec, or replaces a method."""

import math
import shutil

import attrs

from pdfsm._lifecycles import load_lifecycles
from pdfsm.check.properties import Property
from pdfsm.fsm.agreement import Entry
from pdfsm.fsm.driver import Driver
from pdfsm.fsm.loader import shipped_specs
from pdfsm.layout.ring import Ring
from pdfsm.protocol.link.peer import Peer
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.receive.recv_buffer import RecvBuffer
from pdfsm.protocol.receive.request import RecvRequest
from pdfsm.protocol.receive.transfer import Transfer
from pdfsm.protocol.send.request import SendRequest
from pdfsm.protocol.send.room import Room
from pdfsm.runtime.turn import Turn
from pdfsm.transports import staging
from tools.simulator.coverage import Coverage


@attrs.frozen
class Bug:
    broken: Property
    plant: object
    shows_in: object = lambda scenario: True
    """Spares the schedules that cannot show it."""


def edit(spec, old, new):
    def plant(directory, patch):
        path = directory / f"{spec}.toml"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    return plant


def replace(owner, name, method):
    def plant(directory, patch):
        if kind := getattr(getattr(owner, name), "kind", None):
            method.kind = kind  # It stays a guard or an action.
        patch.setattr(owner, name, method)

    return plant


def coverage_with(bug, directory, patch):
    shutil.copytree(shipped_specs(), directory, dirs_exist_ok=True)
    bug.plant(directory, patch)
    return Coverage(load_lifecycles(directory).machines)


def _faulty(kind):
    return lambda scenario: scenario.paths[0].kind == kind and scenario.operation_fault_rate


def _has(defect):
    return lambda scenario: any(each.defect == defect for each in scenario.receivers)


def _emit_twice(self, votes, count=Driver.count):
    count(self, votes)
    self.events += self.events[-1:]


def _emit_in_own_order(self, votes, count=Driver.count):
    count(self, votes)
    self.events.sort(key=lambda event: event.request_id, reverse=bool(self.rank))


def _any_rank_is_enough(self, signal, rule, verdict=Entry.verdict):
    return verdict(self, signal, "any" if signal == "complete" else rule)


def _skip_a_state(self, votes, count=Driver.count):
    count(self, votes)
    for record in self.voters.values():
        record.state = record.state.replace("Bootstrapped", "Transferring")


def _keep_the_slot_after_an_error(self, free_slot=staging._StagedWrite._free_slot):
    if not self.error:
        free_slot(self)


def _sleep_for_good(self, worked, is_behind):
    return math.inf


def _keep_news(self, then=None, take=Turn.take):
    self.on_news = lambda: None
    return take(self, then)


BUGS = {
    "failed writes keep their slots of the sender's ring": Bug(
        Property.NO_LEAK,
        replace(staging._StagedWrite, "_free_slot", _keep_the_slot_after_an_error),
        _has("unwritable_receiver"),
    ),
    "frozen receivers hold the sender's whole ring": Bug(
        Property.SERVED_AT_ONCE,
        replace(staging.StagedTransport, "take_slot", lambda self, connection, size: self.ring.take(size)),
        _has("frozen_receiver"),
    ),
    "frozen receivers have a share each, and keep it": Bug(
        Property.SERVED_AT_ONCE, replace(staging, "MIN_PATIENCE_S", math.inf), _has("frozen_receiver")
    ),
    "a replaced sender is awaited until its link times out": Bug(
        Property.SERVED_AT_ONCE,
        replace(Peer, "report_silence", lambda self: None),
        lambda scenario: any(each.kind == "vanish" for each in scenario.faults),
    ),
    "a turn sleeps through its next deadline": Bug(
        Property.CAN_FINISH,
        replace(Turn, "_next", _sleep_for_good),
        lambda scenario: any(each.flaw == "lonely" for each in scenario.requests),
    ),
    "a turn does not say that a poll is worth making": Bug(
        Property.CAN_FINISH, replace(Turn, "take", _keep_news)
    ),
    "every sender rank gives out the places": Bug(
        Property.NO_NEEDLESS_FAILURE,
        lambda directory, patch: patch.setattr(Room, "gives_places", True),
        lambda scenario: any(each.flaw == "surplus" for each in scenario.requests),
    ),
    "events are repeated": Bug(Property.ONE_ENDING, replace(Driver, "count", _emit_twice)),
    "one rank's bytes are enough": Bug(
        Property.DONE_MEANS_RIGHT, replace(Entry, "verdict", _any_rank_is_enough)
    ),
    "layers go before they are computed": Bug(
        Property.DONE_MEANS_RIGHT, replace(SendRequest, "_layers_done", property(lambda self: self.layers))
    ),
    "a read is not confirmed": Bug(
        Property.DONE_MEANS_RIGHT,
        replace(Transfer, "source_was_held", lambda self, job: True),
        _faulty("read"),
    ),
    "a request takes the model id of the moment at which it meets its peer": Bug(
        Property.DONE_MEANS_RIGHT,
        replace(Request, "model_id", property(lambda self: self.ctx.model_id, lambda self, value: None)),
        lambda scenario: scenario.updates,
    ),
    "ranks do not compare their model ids": Bug(
        Property.DONE_MEANS_RIGHT,
        replace(RecvRequest, "has_mixed_origins", lambda self, receipts: False),
        lambda scenario: scenario.updates and any(each.ranks > 1 for each in scenario.receivers),
    ),
    "the host's stream is not awaited": Bug(
        Property.HANDS_OFF, replace(RecvRequest, "await_event", lambda self, ready: None)
    ),
    "there is no drain": Bug(
        Property.HANDS_OFF,
        replace(RecvRequest, "is_drained", lambda self: self.failure is not None),
        _faulty("write"),
    ),
    "an error counts as proof that writing has stopped": Bug(
        Property.HANDS_OFF, replace(Transfer, "may_still_land", lambda self, answer: False), _faulty("write")
    ),
    "a slot is reused while its write may land": Bug(
        Property.HANDS_OFF, replace(Transfer, "may_still_land", lambda self, answer: False), _faulty("staged")
    ),
    "a transfer lets go of the pages while it verifies them": Bug(
        Property.HOLDS,
        edit("transfer", '["free_slot", "checksum"]', '["free_slot", "checksum", "release_pages"]'),
        lambda scenario: scenario.senders[0].config.verify,
    ),
    "a fence that worked is reported as failed": Bug(
        Property.FENCE_FAILED_IS_TRUE,
        replace(RecvBuffer, "release_transfers", lambda self: self._tell_transfers("unfenced")),
        _faulty("write"),
    ),
    "code changes a state": Bug(Property.SPEC_RUNS, replace(Driver, "count", _skip_a_state)),
    "ranks order their events differently": Bug(
        Property.RANKS_AGREE,
        replace(Driver, "count", _emit_in_own_order),
        lambda scenario: len(scenario.requests) > 2,
    ),
    "an unclaimed room has no deadline": Bug(
        Property.CAN_FINISH,
        replace(SendRequest, "fail_no_claim", lambda self: None),
        lambda scenario: any(each.flaw == "lonely" for each in scenario.requests),
    ),
    "ring slots are not given back": Bug(
        Property.NO_LEAK, replace(Ring, "give_back", lambda self, offset: None)
    ),
    "a failed request keeps its slot": Bug(
        Property.HOLDS, edit("kv_receive", '"adopt_unsafe_pages", "free_slot", ', '"adopt_unsafe_pages", ')
    ),
    "a path that does not connect has no fallback": Bug(
        Property.NO_NEEDLESS_FAILURE,
        replace(Transfer, "can_fall_back", lambda self, outcome: False),
        lambda scenario: len(scenario.paths) > 1 and scenario.call_fault_rate,
    ),
    "the late side is not told": Bug(
        Property.TOLD_AT_ONCE,
        replace(Room, "all_were_told", lambda self: True),
        lambda scenario: any(each.flaw == "abort" for each in scenario.requests),
    ),
    "a slot is given back twice": Bug(
        Property.NO_EXCEPTION,
        replace(Ring, "give_back", lambda self, at, once=Ring.give_back: (once(self, at), once(self, at))),
    ),
}
