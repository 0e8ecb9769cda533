"""Each safeguard is taken out, and the checker must notice."""

import attrs
import pytest

from pdfsm._lifecycles import load_machines, shipped_machines
from pdfsm.check.properties import Property
from pdfsm.check.scenarios import SCENARIOS
from pdfsm.check.search import check
from pdfsm.fsm.driver import Driver
from pdfsm.protocol.intake import Intake
from tests.check.specs import NO_DRAIN, edited_specs


def broken_property(machines, name, faults):
    """`faults` narrows those of a quick scenario, which only saves time."""
    scenario = attrs.evolve(SCENARIOS[name], faults=faults)
    assert scenario.faults <= SCENARIOS[name].faults
    assert not scenario.deep
    found = check(scenario, machines).counterexample
    return found and found.broken


def any_rank(signal):
    return f'{signal} = {{ agree = "all"', f'{signal} = {{ agree = "any"'


def does_nothing(signal, actions):
    return f'on = "{signal}", do = {actions}', f'on = "{signal}"'


def never(guard):
    return f'if = ["{guard}"]', f'if = ["{guard}"], unless = ["{guard}"]'


FENCE = 'on = "overdue", to = "Fencing", do = ["step_aside", "destroy"]'
HALT = 'to = "Draining", do = ["adopt_failure", "halt"]'

# By the property that breaks: the spec, the edit, the scenario, and the faults that it takes.
BREAKAGES = {
    Property.HANDS_OFF: {
        "no drain": ("kv_receive", NO_DRAIN, "direct", "abort"),
        "no fence, only a wait": (
            "inlet", (FENCE, 'on = "overdue", to = "Closed", do = ["step_aside", "retry_pieces"]'),
            "direct", "fail",
        ),
        "any rank quiet": ("kv_receive", any_rank("quiet"), "two-receivers", "abort"),
        "no wait for the stream": ("embedding_receive", ('"await_stream", ', ""), "embedding", ""),
    },
    Property.CAN_FINISH: {
        "no fence at all": ("inlet", ('"step_aside", "destroy"', '"step_aside"'), "direct", "fail"),
        "no claim deadline": ("kv_send", ('deadlines = ["unclaimed", ', "deadlines = ["), "direct", "crash"),
        "a deadline that does nothing": (
            "embedding_send", does_nothing("stalled", '["blame_stall", "halt"]'), "embedding", "hang",
        ),
        "a lease that does nothing": (
            "kv_send", does_nothing("peer_lost", '["note_failure", "halt"]'), "direct", "crash",
        ),
    },
    Property.DONE_MEANS_RIGHT: {
        "any rank complete": ("kv_receive", any_rank("complete"), "two-receivers", ""),
        "any shard complete": ("embedding_receive", any_rank("complete"), "row-shards", ""),
        "a failed write is confirmed": ("kv_send", (', "write_failed"]', "]"), "staged", "fail"),
        "a read in place is not confirmed": (
            "kv_receive", ('["ask_if_still_held"]', '["count_piece", "finish_leg"]'), "in-place", "abort",
        ),
        "no origin check": ("kv_receive", never("has_mixed_origins"), "mixed-origins", ""),
        "no checksum check": ("kv_receive", never("checksums_differ"), "checksums", "corrupt"),
    },
    Property.ONE_ENDING: {
        "no Bootstrapped": ("kv_receive", (', emit = "Bootstrapped"', ""), "direct", ""),
        "two endings": ("embedding_send", (HALT, HALT + ', emit = "Failed"'), "embedding", "abort"),
    },
    Property.NO_LEAK: {
        "a slot is kept": ("kv_receive", ('do = ["free_slot", ', "do = ["), "direct", "abort"),
        "a room is kept": ("kv_send", ('"leave_room", "free_slot"', '"free_slot"'), "direct", ""),
    },
    Property.NO_NEEDLESS_FAILURE: {
        "any rank delivered": ("kv_send", any_rank("delivered"), "two-senders", ""),
    },
    Property.TOLD_AT_ONCE: {
        "an ending is not told": (
            "room", ('if = ["host_was_told"]', 'unless = ["all_were_told"]'), "direct", "abort",
        ),
    },
    Property.NO_EXCEPTION: {
        "no verdict": ("kv_send", ('"adopt_failure", ', ""), "direct", "abort"),
    },
}  # fmt: skip


@pytest.mark.parametrize(
    ("broken", "spec", "edit", "scenario", "faults"),
    [pytest.param(key, *case, id=name) for key, cases in BREAKAGES.items() for name, case in cases.items()],
)
def test_a_broken_spec_passes_the_loader_and_is_caught(tmp_path, broken, spec, edit, scenario, faults):
    assert broken_property(load_machines(edited_specs(tmp_path, spec, edit)), scenario, faults) is broken


CONFIRMS_AFTER_HALT = [
    (
        '["live"], on = "written", unless = ["has_failed", "write_failed"]',
        '["live", "Draining"], on = "written", unless = ["write_failed"]',
    )
]
RELEASES_BEFORE_IT_CANCELS = [
    ('do = ["free_slot", ', 'do = ["halt", '),
    (', emit = "Failed"', ""),
    ('do = ["adopt_failure", "halt"]', 'do = ["adopt_failure", "free_slot"], emit = "Failed"'),
    ('["blame_abort", "halt"]', '["blame_abort"]'),
]


@pytest.mark.parametrize(
    ("edits", "broken"),
    [
        (CONFIRMS_AFTER_HALT, None),
        (RELEASES_BEFORE_IT_CANCELS, None),
        (CONFIRMS_AFTER_HALT + RELEASES_BEFORE_IT_CANCELS, Property.DONE_MEANS_RIGHT),
    ],
    ids=["confirms", "releases", "both"],
)
def test_two_safeguards_keep_a_reused_source_from_being_confirmed(tmp_path, edits, broken):
    machines = load_machines(edited_specs(tmp_path, "kv_send", *edits))
    assert broken_property(machines, "direct", "abort") is broken


def test_a_ring_slot_reused_after_a_failed_write_is_caught(monkeypatch):
    monkeypatch.setattr(Intake, "_retire", Intake.release)
    assert broken_property(shipped_machines(), "reused-room", "fail") is Property.DONE_MEANS_RIGHT


def test_a_rank_that_counts_only_its_own_ballot_is_caught(monkeypatch):
    count = Driver.count
    monkeypatch.setattr(
        Driver, "count", lambda self, ballots: count(self, [ballots[self.rank]] * len(ballots))
    )
    assert broken_property(shipped_machines(), "two-receivers", "") is Property.RANKS_AGREE


def test_an_endless_search_for_the_sender_is_caught(tmp_path):
    specs = edited_specs(tmp_path, "kv_receive", does_nothing("unreached", '["blame_unreached", "halt"]'))
    found = check(
        attrs.evolve(SCENARIOS["first-contact"], faults="crash"), load_machines(specs)
    ).counterexample
    assert found.broken is Property.CAN_FINISH
    assert "goes round for ever" in found.detail
