"""Edits to a copy of the version 1 specs are carried over, or refused by file and key."""

import hashlib

import pytest

from pdfsm._lifecycles import read_folder
from pdfsm.fsm import loader
from pdfsm.fsm.spec import SpecError
from pdfsm.migrate.names import FILES_OF_1, RENAMES
from pdfsm.migrate.specs import read_all
from tests.migrate.folders import v1_copy

ABORT = '{ from = ["live"], on = "abort", do = ["blame_abort", "halt"] },'


def specs(folder):
    return {name: merged.spec() for name, merged in read_folder(folder).items()}


@pytest.fixture(scope="module")
def shipped():
    return specs(loader.shipped_specs())


@pytest.fixture
def carried(tmp_path, shipped):
    def run(name, *edits):
        found = specs(v1_copy(tmp_path, name, *edits))
        changed, *more = (spec for spec in found.values() if spec != shipped[spec.name])
        assert FILES_OF_1.get(changed.name, changed.name) == name and not more
        return changed

    return run


@pytest.mark.parametrize(("version", "digest"), [(1, "04276533f276df47"), (2, "c85a7541316b5683")])
def test_the_frozen_specs_are_the_released_ones(version, digest):
    text = "".join(path.read_text("utf-8") for path in sorted(loader.shipped_specs(version).iterdir()))
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == digest


def names(spec):
    guards = {name for each in spec.transitions for name in (*each.if_, *each.unless)}
    return {
        "state": set(spec.states),
        "signal": set(spec.signals),
        "guard": guards | {each.when or each.while_ for each in spec.signals.values()} - {None},
        "action": {name for each in spec.transitions for name in each.do},
        "resource": {name for state in spec.states.values() for name in state.holds + state.may_hold},
    }


@pytest.mark.parametrize("version", RENAMES)
def test_every_old_name_is_kept_renamed_or_known_to_be_gone(version, shipped):
    later = (
        {FILES_OF_1.get(name, name): spec for name, spec in read_all(None, 2).items()}
        if version == 1
        else shipped
    )
    for name, spec in read_all(None, version).items():
        for kind, old in names(spec).items():
            renames = RENAMES[version][name].get(kind, {})
            assert {renames.get(each, each) for each in old} - {None} <= names(later[name])[kind], name


def test_an_unchanged_copy_is_the_shipped_specs(tmp_path, shipped):
    folder = v1_copy(tmp_path)
    (folder / "notes.toml").write_text("owner = 'me'")
    assert specs(folder) == shipped


def test_writing_a_set_out_is_no_edit(tmp_path, shipped):
    edit = '["open"], on = "gap"', '["Connected", "Connecting"], on = "gap"'
    assert specs(v1_copy(tmp_path, "peer", edit)) == shipped


def test_a_signal_s_edit_keeps_what_this_release_added(carried):
    drained = carried("kv_receive", ('when = "is_quiet"', 'when = "has_offer"')).signals["drained"]
    assert (drained.when, drained.carries) == ("has_chunk", "unsafe")


def test_an_edit_reaches_only_the_payload_whose_file_has_it(carried):
    spec = carried("kv_send", (ABORT, ABORT.replace(', "halt"', "")))
    assert [each.do for each in spec.leaving("Bootstrapped", "abort")] == [("fail_abort",)]


def test_actions_are_merged_with_this_release_s(carried):
    spec = carried(
        "kv_receive", ('do = ["free_slot", "clear_collision"]', 'do = ["halt", "clear_collision"]')
    )
    assert spec.leaving("Draining", "drained")[0].do == ("adopt_unsafe_pages", "stop", "clear_collision")


def test_cases_are_added_in_their_place_and_removed(carried):
    spec = carried(
        "kv_send",
        ('{ from = ["Bootstrapping"], on = "registered", if = ["joins_a_collision"]', "# "),
        (ABORT, '{ from = ["Transferring"], on = "abort", if = ["has_offered"] },' + ABORT),
    )
    assert [each.if_ for each in spec.leaving("Bootstrapping", "registered")] == [()]
    assert [each.if_ for each in spec.leaving("Transferring", "abort")] == [("has_announced",), ()]


def test_a_case_that_gained_a_guard_is_found(carried):
    spec = carried("embedding_receive", ('["leave_rooms", "gather_shards"]', '["gather_shards"]'))
    assert [each.do for each in spec.transitions if each.to == "Gathering"] == [("gather_shards",)]


def test_a_new_deadline_is_carried_over(carried):
    spec = carried(
        "peer",
        ("[signals]", '[signals]\nslow = { after = "bootstrap_timeout_s" }'),
        ('deadlines = ["hushed", "silent"]', 'deadlines = ["silent", "slow"]'),
        ("transitions = [", 'transitions = [{ from = ["open"], on = "slow", restart = ["hushed"] },'),
    )
    assert spec.signals["slow"].after == "bootstrap_timeout_s"
    assert spec.states["Connecting"].deadlines == ("peer_timeout", "slow")
    assert spec.leaving("Connected", "slow")[0].restart == ("ping_due",)


def test_a_state_that_joins_a_set_gets_this_release_s_transitions(carried):
    spec = carried(
        "kv_receive",
        ('"Transferring"] }', '"Transferring", "Paused"] }'),
        ("[states.Success]", '[states.Paused]\nignore = ["quiet", "drain_overdue"]\n[states.Success]'),
    )
    assert spec.leaving("Paused", "unfenced") and "drained" in spec.states["Paused"].ignore


def test_the_order_of_votes_is_carried_over(tmp_path):
    vote = 'quiet = { agree = "all", when = "is_quiet" }\n'
    spec = specs(v1_copy(tmp_path, "kv_send", (vote, ""), ("fault = {", vote + "fault = {")))["kv_send"]
    assert list(spec.signals)[:2] == ["drained", "fault"]


def test_the_inlet_s_edits_reach_the_receive_buffer(carried):
    spec = carried("inlet", ('"bootstrap_timeout_s"', '"claim_timeout_s"'))
    assert (spec.name, spec.signals["unopened"].after) == ("recv_buffer", "claim_timeout_s")


@pytest.mark.parametrize(
    ("name", "old", "new", "key"),
    [
        ("kv_receive", '["blame_checksum", "halt", ', "[", r"transitions\[24\]"),
        ("kv_receive", '["copy_in"], restart = ["stalled"]', '["copy_in"]', r"transitions\[21\]"),
        ("kv_receive", 'after = "drain_timeout_s"', 'after = "claim_timeout_s"', "signals.drain_overdue"),
        ("kv_receive", 'deadlines = ["drain_overdue"]', "", "states.Draining.deadlines"),
        ("kv_send", '"halt", "decline"', '"decline", "halt"', r"transitions\[14\].do"),
        ("inlet", 'initial = "Opening"', 'initial = "Open"', "initial"),
        ("inlet", '"unopened", to = "Closed"', '"unopened", to = "Open"', r"transitions\[3\].to"),
        ("inlet", 'on = "wanted", do = ["open"]', 'on = "wanted"', r"transitions\[0\]"),
        (
            "peer",
            '{ from = ["Connected"], on = "register_frame", do = ["note_ring"] },',
            "",
            r"transitions \(on 'register_frame' in Connected\)",
        ),
    ],
)
def test_an_edit_without_a_counterpart_is_named(tmp_path, name, old, new, key):
    with pytest.raises(SpecError, match=rf"specs/{name}\.toml: {key}: this edit has no counterpart"):
        read_folder(v1_copy(tmp_path, name, (old, new)))


def test_a_folder_is_upgraded_one_file_at_a_time(tmp_path):
    folder = v1_copy(tmp_path, "peer", ('about = "The link', 'about = "My link'))
    for name in ("send", "recv_buffer"):
        (folder / f"{name}.toml").write_text(f'version = 2\nextends = "{name}"\nstates.Extra.final = true')
    with pytest.raises(SpecError, match=r"inlet\.toml: file: is replaced by recv_buffer\.toml"):
        read_folder(folder)
    (folder / "inlet.toml").unlink()
    found = specs(folder)
    assert found["peer"].about.startswith("My link")
    assert all("Extra" in found[name].states for name in ("kv_send", "embedding_send", "recv_buffer"))
