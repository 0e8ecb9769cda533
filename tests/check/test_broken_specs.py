"""Each safeguard is taken out of the specs, and the checker must notice."""

import attrs
import pytest

from pdfsm._lifecycles import load_lifecycles
from pdfsm.check.properties import Property
from pdfsm.check.scenarios import SCENARIOS
from pdfsm.check.search import check
from tests.check.specs import NO_DRAIN, broken_property, edited_specs


def any_rank(signal):
    return f'{signal} = {{ agree = "all"', f'{signal} = {{ agree = "any"'


def does_nothing(signal, actions):
    return f'on = "{signal}", do = {actions}', f'on = "{signal}"'


def never(guard):
    return f'if = ["{guard}"]', f'if = ["{guard}"], unless = ["{guard}"]'


STOP = 'to = "Draining", do = ["adopt_failure", "stop"]'
READS_AT_ONCE = (
    '"reserved", if = ["is_read"], to = "Reading", do = ["hold_pages", "read"] },'
    '{ from = ["Queued"], on = "ready", to = "Planned"'
)
UNPAIRED = '["note_retry", "fail_request", "close_claims", "remember_doubt"]'
OVERDUE = 'on = "fence_overdue"'
ONLY_WAITS = 'to = "Released", do = ["free_slot", "release_pages", "requeue"]'

# By the property that breaks: the spec, the edit, the scenario, and the faults that it takes.
BREAKAGES = {
    Property.HANDS_OFF: {
        "no drain": ("receive", NO_DRAIN, "direct", "abort"),
        "no fence, only a wait": ("transfer", ('do = ["fence"]', ONLY_WAITS), "direct", "fail"),
        "a slot in doubt is freed": ("transfer", never("may_still_land"), "staged", "fail"),
        "any rank drained": ("receive", any_rank("drained"), "two-receivers", "abort"),
        "no wait for the stream": ("embedding_receive", ('"await_stream", ', ""), "embedding", ""),
        "a failed fence is not reported": (
            "transfer", ('"report_unsafe_pages", ', ""), "failed-fence", "fail",
        ),
        "a failed fence counts as done": (
            "recv_buffer", ('["give_up_transfers"]', '["release_transfers"]'), "failed-ring-fence", "fail",
        ),
        "a stuck read is not reported": ("transfer", ('"report_unsafe_pages", ', ""), "stuck-read", "fail"),
    },
    Property.HOLDS: {
        "a state holds less than it says": (
            "transfer", ('"note_answer", "hold_pages", "scatter"', '"note_answer", "scatter"'), "staged", "",
        ),
        "a state holds more than it says": (
            "transfer", ('["release_pages", "post"]', '["post"]'), "read", "",
        ),
        "a room is kept": ("kv_send", ('"leave_room", "free_slot"', '"free_slot"'), "direct", ""),
        "a session ends while its pages may be written": (
            "recv_session", ('"ended", to = "Draining"', '"ended", to = "Cancelled"'), "direct", "abort",
        ),
        "a claim is not listed": ("send_session", (', do = ["listen"]', ""), "direct", ""),
        "a connection is never closed": (
            "connection", ('"idle", to = "Closing", do = ["disconnect"]', '"idle", to = "Closing"'),
            "direct", "fail",
        ),
        "a room keeps its request": (
            "room", ('"note_ending", "close_claims", "forget"', '"note_ending", "forget"'), "direct", "",
        ),
        "a link outlives its peer": ("peer", ('"Closed", do = ["hang_up"]', '"Closed"'), "direct", "close"),
        "a slot outlives its transfer": (
            "transfer", ('"free_slot", "release_pages", "count"', '"release_pages", "count"'), "staged", "",
        ),
    },
    Property.CAN_FINISH: {
        "a fenced transfer is not asked for again": (
            "transfer", ('"free_slot", "release_pages", "requeue"', '"free_slot", "release_pages"'),
            "batched-direct", "abort",
        ),
        "no fence at all": ("transfer", does_nothing("overdue", '["fence"]'), "direct", "fail"),
        "no deadline for the fence": (
            "recv_buffer", (f'{OVERDUE}, to = "Unfenced", do = ["give_up_transfers"]', OVERDUE),
            "failed-fence", "fail hang",
        ),
        "no deadline for a read": ("transfer", does_nothing("overdue", '["fence_reads"]'), "read", "hang"),
        "no claim deadline": ("send", ('deadlines = ["unclaimed", ', "deadlines = ["), "direct", "crash"),
        "a deadline that does nothing": (
            "send", does_nothing("stalled", '["fail_stall", "stop"]'), "embedding", "hang",
        ),
        "a lease that does nothing": (
            "send", does_nothing("peer_lost", '["note_failure", "stop"]'), "direct", "crash",
        ),
    },
    Property.DONE_MEANS_RIGHT: {
        "any rank complete": ("receive", any_rank("complete"), "two-receivers", ""),
        "any shard complete": ("receive", any_rank("complete"), "row-shards", ""),
        "a failed scatter counts": ("transfer", never("copy_failed"), "staged", "fail"),
        "a read is not confirmed": (
            "transfer", ('if = ["source_was_held"], unless', "unless"), "read", "abort",
        ),
        "the stop count is not read": (
            "transfer", ('if = ["source_was_held"], unless', "unless"), "in-place", "abort",
        ),
        "a planned read does not wait": (
            "transfer", ('"reserved", if = ["is_read"], to = "Planned"', READS_AT_ONCE), "ahead-read", "",
        ),
        "no origin check": ("receive", never("has_mixed_origins"), "mixed-origins", ""),
        "no checksum check": ("transfer", ('"compare_checksums", ', ""), "checksums", "corrupt"),
    },
    Property.ONE_ENDING: {
        "no Bootstrapped": ("receive", (', emit = "Bootstrapped"', ""), "direct", ""),
        "two endings": ("send", (STOP, STOP + ', emit = "Failed"'), "embedding", "abort"),
    },
    Property.NO_LEAK: {
        "a slot is kept": (
            "kv_receive", ('"adopt_unsafe_pages", "free_slot"', '"adopt_unsafe_pages"'), "direct", "abort",
        ),
    },
    Property.NO_NEEDLESS_FAILURE: {
        "any rank delivered": ("send", any_rank("delivered"), "two-senders", ""),
        "no fallback": ("transfer", never("can_fall_back"), "fallback", "fail"),
    },
    Property.TOLD_AT_ONCE: {
        "an ending is not told": (
            "room", ('"HostTold", do = ["fail_newcomer", "remember_doubt"]', '"Paired", do = ["pair"]'),
            "direct", "abort",
        ),
        "a retry's request waits for a claim that got the old ending": (
            "room", (f'"HostTold", do = {UNPAIRED}', '"Paired"'),
            "retry-sender", "",
        ),
        "a retry's claim waits for a request that got the old ending": (
            "room", ('unless = ["is_refused", "is_shared"]', 'if = ["is_refused", "is_shared"]'),
            "retry-receiver", "",
        ),
        "a stage is not told that another is missing": (
            "pending_claim", never("knows_some_stages"), "missing-stage", "",
        ),
    },
    Property.NO_EXCEPTION: {
        "no verdict": ("send", ('"adopt_failure", ', ""), "direct", "abort"),
    },
}  # fmt: skip


@pytest.mark.parametrize(
    ("broken", "spec", "edit", "scenario", "faults"),
    [pytest.param(key, *case, id=name) for key, cases in BREAKAGES.items() for name, case in cases.items()],
)
def test_a_broken_spec_passes_the_loader_and_is_caught(tmp_path, broken, spec, edit, scenario, faults):
    machines = load_lifecycles(edited_specs(tmp_path, spec, edit)).machines
    assert broken_property(machines, scenario, faults, broken is Property.HOLDS) is broken


CONFIRMS_AFTER_STOP = [
    (
        "send",
        '["live"], on = "written", unless = ["has_failed", "write_failed"]',
        '["live", "Draining"], on = "written", unless = ["write_failed"]',
    )
]
RELEASES_BEFORE_IT_CANCELS = [
    ("kv_send", '["free_slot", "clear_collision"], emit = "Failed"', '["stop", "clear_collision"]'),
    ("send", '["adopt_failure", "stop"]', '["adopt_failure", "free_slot"], emit = "Failed"'),
    ("send", '["fail_abort", "stop"]', '["fail_abort"]'),
    (
        "embedding_send",
        "transitions = [",
        "transitions = [\n" + f'{{ from = ["live"], on = "fault", {STOP} }},',
    ),
]


@pytest.mark.parametrize(
    ("edits", "broken"),
    [
        (CONFIRMS_AFTER_STOP, None),
        (RELEASES_BEFORE_IT_CANCELS, None),
        (CONFIRMS_AFTER_STOP + RELEASES_BEFORE_IT_CANCELS, Property.DONE_MEANS_RIGHT),
    ],
    ids=["confirms", "releases", "both"],
)
def test_two_safeguards_keep_a_reused_source_from_being_confirmed(tmp_path, edits, broken):
    for name, *edit in edits:
        specs = edited_specs(tmp_path, name, edit)
    assert broken_property(load_lifecycles(specs).machines, "direct", "abort") is broken


@pytest.mark.parametrize(
    ("spec", "edit", "scenario", "faults"),
    [
        (
            "room",
            (
                '"is_rival", "is_next_use"], unless = ["is_shared"]',
                '"is_next_use"], unless = ["is_next_use"]',
            ),
            "retraction",
            "",
        ),
        (
            "kv_fan_out",
            ('do = ["drop_destination"]', 'do = ["drop_destination", "fail_last", "stop"]'),
            "fan-out",
            "abort",
        ),
    ],
    ids=["a room's next use is a collision", "one receiver's abort fails all"],
)
def test_a_needless_failure_in_a_shared_room_is_caught(tmp_path, spec, edit, scenario, faults):
    machines = load_lifecycles(edited_specs(tmp_path, spec, edit)).machines
    assert broken_property(machines, scenario, faults) is Property.NO_NEEDLESS_FAILURE


def test_an_endless_search_for_the_sender_is_caught(tmp_path):
    specs = edited_specs(tmp_path, "receive", does_nothing("unreached", '["fail_unreached", "stop"]'))
    found = check(
        attrs.evolve(SCENARIOS["first-contact"], faults="crash"), load_lifecycles(specs).machines
    ).counterexample
    assert found.broken is Property.CAN_FINISH
    assert "goes round for ever" in found.detail
