"""Copies of the shipped specs, broken on purpose."""

import contextlib
import shutil
from unittest import mock

import attrs

from pdfsm.check.fake.holds import Holds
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


def broken_property(machines, name, faults, with_holds=False):
    """`faults` narrows those of a quick scenario, which only saves time.

    A wrong `holds` is often the first sign of a fault. Without it, the check for the harm must find that.
    """
    scenario = attrs.evolve(SCENARIOS[name], faults=faults)
    assert scenario.faults <= SCENARIOS[name].faults
    with contextlib.nullcontext() if with_holds else mock.patch.object(Holds, "check", lambda *_: None):
        found = check(scenario, machines).counterexample
    return found and found.broken
