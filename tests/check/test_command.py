"""`pdfsm check` as its users run it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pdfsm._lifecycles import shipped_machines
from pdfsm.check.scenarios import SCENARIOS
from pdfsm.check.search import TooLarge, check
from pdfsm.cli import main
from tests.check.specs import NO_DRAIN, edited_specs
from tests.migrate.folders import v1_copy

QUICK = [name for name, scenario in SCENARIOS.items() if not scenario.deep]


@pytest.mark.parametrize("name", QUICK)
def test_the_shipped_specs_keep_every_promise(name, capsys):
    assert main(["check", "--scenario", name]) == 0, capsys.readouterr().out
    assert re.search(rf"^{name} +ok +[\d,]{{2,}} states", capsys.readouterr().out, re.MULTILINE)


def test_a_counterexample_is_the_shortest_and_reads_as_a_story(tmp_path, capsys):
    assert main(["check", str(edited_specs(tmp_path, "receive", NO_DRAIN)), "--scenario", "direct"]) == 1
    output = capsys.readouterr().out
    steps = re.findall(r"^ +\d+\. (.*)", output, re.MULTILINE)
    assert '"no write after release" is broken' in output
    # Two calls, three messages, the fault, connecting and the write: none can be left out.
    assert len(steps) == 8
    assert sum("[fault: " in step for step in steps) == 1
    assert any("receiver emits Failed(a" in step for step in steps)
    assert steps[-1].startswith("sender: a write lands")


def test_json_carries_counts_budgets_and_the_counterexample(tmp_path, capsys):
    specs = edited_specs(tmp_path, "receive", NO_DRAIN)
    assert main(["check", str(specs), "--json", "--scenario", "mixed-origins", "--scenario", "direct"]) == 1
    report = json.loads(capsys.readouterr().out)
    sound, broken = report["scenarios"]
    assert (report["ok"], report["error"]) == (False, None)
    assert (sound["counterexample"], sound["budget"], broken["budget"]) == (None, 0, 1)
    assert sound["states"] > 100
    assert broken["counterexample"]["broken"] == "no write after release"
    assert "crash" in broken["faults"]


def test_a_state_without_a_deadline_is_refused_in_one_line(tmp_path, capsys):
    specs = edited_specs(tmp_path, "send", ('deadlines = ["drain_overdue"]\n', ""))
    assert main(["check", str(specs)]) == 1
    output = capsys.readouterr()
    assert output.out == ""
    assert re.fullmatch(r"pdfsm check: .*send.toml: states.Draining: waits without a way out.*\n", output.err)


def test_a_folder_without_specs_is_named(tmp_path, capsys):
    assert main(["check", str(tmp_path), "--json"]) == 1
    assert f"{tmp_path}: folder: holds no *.toml file" in json.loads(capsys.readouterr().out)["error"]


def test_a_copy_of_the_version_1_specs_is_checked_like_the_shipped_ones(tmp_path, capsys):
    assert main(["check", str(v1_copy(tmp_path)), "--json", "--scenario", "checksums"]) == 0
    [row] = json.loads(capsys.readouterr().out)["scenarios"]
    assert row["states"] == check(SCENARIOS["checksums"], shipped_machines()).states


def test_a_safeguard_taken_out_of_the_version_1_specs_is_caught(tmp_path, capsys):
    specs = v1_copy(tmp_path, "kv_receive", ('when = "is_quiet"', 'when = "has_failed"'))
    assert main(["check", str(specs), "--scenario", "direct"]) == 1
    assert '"no write after release" is broken' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "said"), [(["--scenario", "nope"], "two-senders"), (["no-such-folder"], "not a folder")]
)
def test_bad_arguments_are_usage_errors(arguments, said, capsys):
    assert main(["check", *arguments]) == 2
    assert said in capsys.readouterr().err


def test_every_scenario_is_listed_and_documented(capsys):
    assert main(["check", "--list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(SCENARIOS)
    page = (Path(__file__).parents[2] / "docs" / "verification.md").read_text()
    assert [name for name in SCENARIOS if f"`{name}`" not in page] == []


def test_an_unfinished_search_is_no_pass():
    with pytest.raises(TooLarge, match="more than 50 states"):
        check(SCENARIOS["direct"], shipped_machines(), max_states=50)


def test_another_process_counts_the_same_states_without_torch():
    program = (
        "import sys; from pdfsm.cli import main; main(['check', '--json', '--scenario', 'checksums']); "
        "sys.exit('torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert (
        json.loads(output)["scenarios"][0]["states"]
        == check(SCENARIOS["checksums"], shipped_machines()).states
    )
