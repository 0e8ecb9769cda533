import subprocess
import sys
from pathlib import Path

import pytest

from pdfsm.cli import COMMANDS, main

RUN = Path(__file__).parents[1] / "tools" / "run"


def pdfsm_without_torch(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "pdfsm", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pdfsm.cli" in imported
    assert "torch" not in imported
    return result.stdout


def test_help_lists_every_command_without_torch():
    listed = {
        line.split()[0] for line in pdfsm_without_torch("--help").splitlines() if line.startswith("    ")
    }
    assert listed >= set(COMMANDS)


def test_version_without_torch():
    assert pdfsm_without_torch("--version").startswith("pdfsm ")


def test_check_without_torch():
    assert "collision" in pdfsm_without_torch("check", "--scenario=collision")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as stop:
        main([command, "--help"])
    assert stop.value.code == 0
    assert capsys.readouterr().out.startswith(f"usage: pdfsm {command}")


@pytest.mark.parametrize("arguments", [["dance"], ["--loud"], *([name, "--loud\nly"] for name in COMMANDS)])
def test_usage_errors_are_one_line(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    output, errors = capsys.readouterr()
    assert (stop.value.code, output, errors.count("\n")) == (2, "", 1)
    assert errors.startswith("pdfsm")


@pytest.mark.parametrize("target", ["dance", "../run"])
def test_tools_run_refuses_an_unknown_target(target):
    result = subprocess.run([RUN, target], capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr == f"tools/run: there is no target '{target}' (see tools/run --help)\n"
