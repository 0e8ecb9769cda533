"""Faults are planted in the code that the specs do not describe, and the checker must notice."""

import math

import pytest

from pdfsm._lifecycles import load_lifecycles, shipped_machines
from pdfsm.check.properties import Property
from pdfsm.fsm.driver import Driver
from pdfsm.fsm.loader import shipped_specs
from pdfsm.fsm.record import guard
from pdfsm.protocol.link import request as link_request
from pdfsm.protocol.link.commands import PublishStops
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.receive import request as receive_request
from pdfsm.protocol.receive.session import RecvSession
from pdfsm.protocol.receive.transfer import Transfer
from pdfsm.protocol.send.fan_out import KVFanOutRequest
from pdfsm.protocol.send.kv import KVSendRequest
from pdfsm.protocol.send.request import SendRequest
from pdfsm.protocol.send.room import Room
from pdfsm.runtime.executor import CommandExecutor
from pdfsm.runtime.turn import Turn
from pdfsm.transports.staging import _StagedWrite
from pdfsm.wire.messages import Receipt
from pdfsm.wire.routes import SenderGroup
from tests.check import specs


def broken_property(name, faults):
    return specs.broken_property(shipped_machines(), name, faults)


def test_a_failed_write_that_keeps_its_slot_of_the_sender_s_ring(monkeypatch):
    reset = _StagedWrite._reset
    monkeypatch.setattr(_StagedWrite, "_reset", lambda self: None if self.error else reset(self))
    assert broken_property("stuck-write", "") is None
    assert broken_property("stuck-write", "fail") is Property.NO_LEAK


def test_a_frozen_receiver_that_keeps_the_whole_sending_ring(monkeypatch):
    monkeypatch.setattr(_StagedWrite, "evict", lambda self: None)
    assert broken_property("stuck-write", "") is None
    assert broken_property("stuck-write", "hang") is Property.NO_NEEDLESS_FAILURE


def test_an_evicted_write_that_counts(monkeypatch):
    advance = _StagedWrite._advance

    def counts(self):
        return "done" if self._is_writing and self._step.poll() == "done" else advance(self)

    monkeypatch.setattr(_StagedWrite, "_advance", counts)
    assert broken_property("stuck-write", "") is Property.DONE_MEANS_RIGHT


def test_a_batch_that_is_scattered_into_an_ended_request_s_pages(monkeypatch):
    ranges = Transfer._ranges

    def of_every_segment(self):
        before = {each.session: each.session.sets for each in self.segments}
        for session in before:
            session.sets |= {"open"}
        found = ranges(self)
        for session, sets in before.items():
            session.sets = sets
        return found

    monkeypatch.setattr(Transfer, "_ranges", of_every_segment)
    monkeypatch.setattr(receive_request.RecvRequest, "release", lambda self: None)
    assert broken_property("batched-staged", "abort") is Property.HANDS_OFF


def test_one_abort_that_fails_the_whole_batch(monkeypatch):
    note_answer = Transfer.note_answer

    def all_or_nothing(self, answer):
        note_answer(self, answer)
        for each in self.segments:
            each.error = self.segments[0].error

    all_or_nothing.kind = "action"
    monkeypatch.setattr(Transfer, "note_answer", all_or_nothing)
    machines = load_lifecycles(shipped_specs()).machines
    assert specs.broken_property(machines, "batched-direct", "abort") is Property.NO_NEEDLESS_FAILURE


def test_a_stop_that_is_not_published(monkeypatch):
    execute = CommandExecutor._execute
    monkeypatch.setattr(
        CommandExecutor, "_execute", lambda self, each: isinstance(each, PublishStops) or execute(self, each)
    )
    assert broken_property("read", "abort") is None
    assert broken_property("in-place", "abort") is Property.DONE_MEANS_RIGHT


def test_a_session_that_stays_with_its_link(monkeypatch):
    monkeypatch.setattr(RecvSession, "release", lambda self: None)
    assert specs.broken_property(shipped_machines(), "staged", "", with_holds=True) is Property.HOLDS


def test_a_turn_that_lets_no_clock_run_out(monkeypatch):
    take = Turn.take

    def without_clocks(self, then=None):
        with monkeypatch.context() as patch:
            patch.setattr(Driver, "next_deadline", lambda self: math.inf)
            return take(self, then)

    monkeypatch.setattr(Turn, "take", without_clocks)
    assert broken_property("direct", "") is None
    assert broken_property("direct", "crash") is Property.CAN_FINISH


def test_a_turn_that_takes_the_host_s_calls_in_reverse(monkeypatch):
    feed = Turn.feed
    monkeypatch.setattr(Turn, "feed", lambda self, limit: (self.inbox.reverse(), feed(self, limit)))
    assert broken_property("direct", "") is not None


def test_a_slot_that_is_filled_before_the_forward_pass_has_ended(monkeypatch):
    is_early = guard(lambda self, requested: False)
    monkeypatch.setattr(SendRequest, "is_early", is_early)
    machines = load_lifecycles(shipped_specs()).machines
    assert specs.broken_property(machines, "staged", "") is None
    assert specs.broken_property(machines, "ahead-slot", "") is Property.DONE_MEANS_RIGHT


def test_sender_ranks_that_each_give_out_the_places(monkeypatch):
    monkeypatch.setattr(Room, "gives_places", True)
    assert broken_property("surplus", "") is Property.NO_NEEDLESS_FAILURE
    assert broken_property("surplus-ranks", "") is Property.NO_NEEDLESS_FAILURE


def test_a_failed_fence_that_does_not_name_the_pages(monkeypatch):
    monkeypatch.setattr(receive_request, "_LISTED_PAGES", 0)
    assert broken_property("failed-fence", "fail") is Property.FENCE_FAILED_IS_TRUE


def test_a_rank_that_counts_only_its_own_ballot(monkeypatch):
    count = Driver.count
    monkeypatch.setattr(
        Driver, "count", lambda self, ballots: count(self, [ballots[self.rank]] * len(ballots))
    )
    assert broken_property("two-receivers", "") is Property.RANKS_AGREE


def test_an_earlier_stage_whose_token_counts(monkeypatch):
    monkeypatch.setattr(KVSendRequest, "_samples", True)
    assert broken_property("sender-stages", "") is Property.DONE_MEANS_RIGHT


def test_a_receiver_that_is_done_with_its_first_stage(monkeypatch):
    monkeypatch.setattr(SenderGroup, "stages", property(lambda self: (self,)))
    assert broken_property("sender-stages", "") is not None


def test_a_dropped_receiver_that_goes_on_reading(monkeypatch):
    monkeypatch.setattr(KVFanOutRequest, "publish_stop", lambda self: None)
    assert broken_property("fan-out-read", "") is None
    assert broken_property("fan-out-read", "silence") is Property.DONE_MEANS_RIGHT


def test_a_request_whose_model_id_follows_its_endpoint_s(monkeypatch):
    monkeypatch.setattr(Request, "model_id", property(lambda self: self.ctx.model_id, lambda *_: None))
    assert broken_property("update", "") is None
    assert broken_property("update", "update") is Property.DONE_MEANS_RIGHT
    assert broken_property("update-both", "") is Property.NO_NEEDLESS_FAILURE


def test_ranks_that_do_not_compare_their_model_ids(monkeypatch):
    monkeypatch.setattr(receive_request, "Receipt", lambda *fields: Receipt(*fields[:-1]))
    assert broken_property("update-ranks", "") is Property.RANKS_AGREE


@pytest.mark.parametrize("name", ["kv_send", "kv_receive"])
def test_a_refusal_at_registration_that_the_other_side_never_hears_of(monkeypatch, tmp_path, name):
    rule = '{ from = ["live"], on = "registered", if = ["rules.refuses"], fail = "no" }'
    (tmp_path / "rules.py").write_text("def refuses(request): return False")
    (tmp_path / f"{name}.toml").write_text(f'version = 3\nextends = "{name}"\ntransitions = [{rule}]')
    assert specs.broken_property(load_lifecycles(tmp_path).machines, "direct", "") is None
    base = name.removeprefix("kv_")
    rule = '{ from = ["Bootstrapping"], on = "refused", unless = ["has_entered"] }'
    (tmp_path / f"{base}.toml").write_text(f'version = 3\nextends = "{base}"\ntransitions = [{rule}]')
    assert specs.broken_property(load_lifecycles(tmp_path).machines, "direct", "") is Property.TOLD_AT_ONCE


def test_a_guard_whose_exit_ends_the_turn(monkeypatch, tmp_path):
    rule = '{ from = ["live"], on = "receive", if = ["rules.refuses"], fail = "no" }'
    (tmp_path / "rules.py").write_text("def refuses(request): return False")
    (tmp_path / "kv_receive.toml").write_text(f'version = 3\nextends = "kv_receive"\ntransitions = [{rule}]')
    assert specs.broken_property(load_lifecycles(tmp_path).machines, "direct", "") is None
    monkeypatch.setattr(link_request, "BaseException", Exception, raising=False)
    assert specs.broken_property(load_lifecycles(tmp_path).machines, "direct", "") is Property.NO_EXCEPTION
