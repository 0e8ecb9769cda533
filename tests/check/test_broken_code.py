"""Faults are planted in the code that the specs do not describe, and the checker must notice."""

import pytest

from pdfsm._lifecycles import load_machines, shipped_machines
from pdfsm.check.properties import Property
from pdfsm.fsm.driver import Driver
from pdfsm.fsm.loader import shipped_specs
from pdfsm.protocol.link.commands import PublishStops
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.receive import request as receive_request
from pdfsm.protocol.receive.transfer import Transfer
from pdfsm.protocol.send.fan_out import KVFanOutRequest
from pdfsm.protocol.send.kv import KVSendRequest
from pdfsm.runtime.executor import CommandExecutor
from pdfsm.transports.staging import _StagedWrite
from pdfsm.wire.messages import Receipt, Token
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
        closed = [each.session for each in self.segments if not each.session.is_open]
        for session in closed:
            session.is_open = True
        found = ranges(self)
        for session in closed:
            session.is_open = False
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
    machines = load_machines(shipped_specs())
    assert specs.broken_property(machines, "batched-direct", "abort") is Property.NO_NEEDLESS_FAILURE


def test_a_stop_that_is_not_published(monkeypatch):
    execute = CommandExecutor._execute
    monkeypatch.setattr(
        CommandExecutor, "_execute", lambda self, each: isinstance(each, PublishStops) or execute(self, each)
    )
    assert broken_property("read", "abort") is None
    assert broken_property("in-place", "abort") is Property.DONE_MEANS_RIGHT


def test_a_request_that_miscounts_its_transfers(monkeypatch):
    release = Transfer.release

    def once_too_few(self):
        release(self)
        self.segments[0].session.source.in_flight.page_holds += 1

    monkeypatch.setattr(Transfer, "release", once_too_few)
    assert broken_property("staged", "") is Property.HOLDS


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
    monkeypatch.setattr(KVSendRequest, "seal", lambda self: (True, Token.of(self.token)))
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
    (tmp_path / f"{name}.toml").write_text(f'version = 2\nextends = "{name}"\ntransitions = [{rule}]')
    assert specs.broken_property(load_machines(tmp_path), "direct", "") is None
    fail = Request.fail_by_policy
    monkeypatch.setattr(Request, "fail_by_policy", lambda self, text, signal: fail(self, text, ""))
    assert specs.broken_property(load_machines(tmp_path), "direct", "") is Property.TOLD_AT_ONCE
