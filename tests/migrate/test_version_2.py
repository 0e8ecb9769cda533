"""Spec folders of version 2: the examples and the shipped files, as that release had them."""

import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

from pdfsm._lifecycles import load_lifecycles, shipped_machines
from pdfsm.check.scenarios import SCENARIOS
from pdfsm.check.search import check
from pdfsm.fsm.loader import shipped_specs
from pdfsm.fsm.spec import SpecError

OLD_EXAMPLES, EXAMPLES = Path(__file__).with_name("specs_v2"), Path(__file__).parents[2] / "docs" / "examples"


def behaviour(machines):
    """For each state and signal, the transitions in order."""
    return {
        (name, state, signal): [
            (each.if_, each.unless, each.to, each.do, each.events, each.fail) for each in rows
        ]
        for name, machine in machines.items()
        for state in machine.spec.states
        for signal in machine.spec.signals
        if (rows := machine.spec.leaving(state, signal))
    }


@pytest.fixture
def copy(tmp_path):
    def edit(name=None, *edits):
        folder = shutil.copytree(shipped_specs(2), tmp_path / "specs")
        for old, new in edits:
            path = folder / f"{name}.toml"
            assert old in path.read_text()
            path.write_text(path.read_text().replace(old, new, 1))
        return folder

    return edit


def test_an_unchanged_copy_runs_the_shipped_specs(copy):
    assert [each.spec for each in load_lifecycles(copy()).machines.values()] == [
        each.spec for each in shipped_machines().values()
    ]


@pytest.mark.parametrize("name", ["first_token_deadline", "tenant_limit"])
def test_an_example_means_what_today_s_does(name):
    old, new = load_lifecycles(OLD_EXAMPLES / name).machines, load_lifecycles(EXAMPLES / name).machines
    assert behaviour(old) == behaviour(new) != behaviour(shipped_machines())
    for field in ("signals", "timeouts", "events"):
        assert getattr(old["kv_receive"].spec, field) == getattr(new["kv_receive"].spec, field)
    assert check(attrs.evolve(SCENARIOS["direct"], faults="abort timeout"), old).counterexample is None


def test_an_edit_of_a_base_reaches_its_children(copy):
    machines = load_lifecycles(copy("send", ('"claim_timeout_s"', '"peer_timeout_s"'))).machines
    for name in ("kv_send", "kv_fan_out", "embedding_send"):
        assert machines[name].spec.signals["unclaimed"].after == "peer_timeout_s"


def test_an_edited_action_keeps_what_this_release_added(copy):
    machines = load_lifecycles(
        copy("transfer", ('["take_slot", "post"]', '["take_slot", "post", "retire"]'))
    ).machines
    assert set(machines["transfer"].spec.leaving("Queued", "granted")[0].do) == {
        "take_slot",
        "post",
        "retire",
        "report_start",
    }


def test_an_edit_of_what_moved_to_a_session_is_named(copy):
    folder = copy(
        "receive", ('if = ["was_forgotten"], do = ["fail_lost_claim", "stop"]', 'if = ["was_forgotten"]')
    )
    with pytest.raises(
        SpecError, match=r"/receive\.toml: transitions\[10\]: .* the signal 'accepted' is gone"
    ):
        load_lifecycles(folder)


def test_a_user_s_signal_may_have_a_name_that_this_release_took(tmp_path):
    text = (OLD_EXAMPLES / "first_token_deadline" / "kv_receive.toml").read_text()
    (tmp_path / "kv_receive.toml").write_text(
        text.replace('"late"', '"refused"').replace("\nlate =", "\nrefused =")
    )
    spec = load_lifecycles(tmp_path).machines["kv_receive"].spec
    (clock,) = (name for name, each in spec.signals.items() if each.after == "first_token_s")
    assert clock in spec.states["Transferring"].deadlines and spec.leaving("Transferring", clock)[0].fail
    assert spec.signals["refused"].is_fact


def test_files_of_all_versions_work_together(tmp_path):
    shutil.copy(shipped_specs(1) / "peer.toml", tmp_path)
    shutil.copy(OLD_EXAMPLES / "first_token_deadline" / "kv_receive.toml", tmp_path)
    (tmp_path / "receive.toml").write_text(
        'version = 3\nextends = "receive"\nsignals.stalled.after = "peer_timeout_s"'
    )
    signals = load_lifecycles(tmp_path).machines["kv_receive"].spec.signals
    assert (signals["late"].after, signals["stalled"].after) == ("first_token_s", "peer_timeout_s")


@pytest.mark.parametrize(("folder", "is_loaded"), [(EXAMPLES, False), (OLD_EXAMPLES, True)])
def test_the_migration_loads_only_for_an_old_file(folder, is_loaded):
    program = (
        "import sys, pdfsm._lifecycles as specs, pdfsm.cli.trace; specs.shipped_machines();"
        "specs.load_lifecycles(sys.argv[1]); print('pdfsm.migrate' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, folder / "tenant_limit"], text=True)
    assert output.strip() == str(is_loaded)
