"""Copies of the shipped specs, broken on purpose."""

import shutil

import attrs

from pdfsm.check.scenarios import SCENARIOS
from pdfsm.check.search import check
from pdfsm.fsm.loader import shipped_specs

NO_DRAIN = ('when = "is_drained"', 'when = "has_failed"')


def edited_specs(folder, name, *edits):
    """A second call edits the same copy."""
    copy = folder / "specs"
    if not copy.exists():
        shutil.copytree(shipped_specs(), copy)
    path = copy / f"{name}.toml"
    text = path.read_text()
    for old, new in edits:
        assert old in text, f"{name}.toml does not say {old!r}"
        text = text.replace(old, new)
    path.write_text(text)
    return copy


def broken_property(machines, name, faults):
    """`faults` narrows those of a quick scenario, which only saves time."""
    scenario = attrs.evolve(SCENARIOS[name], faults=faults)
    assert scenario.faults <= SCENARIOS[name].faults
    assert not scenario.deep
    found = check(scenario, machines).counterexample
    return found and found.broken
