"""How a spec is merged with those it extends, and which file is named for a mistake."""

import pytest

from pdfsm.fsm import loader
from pdfsm.fsm.record import Record, action, guard
from pdfsm.fsm.spec import Signal, SpecError

BASE = """
version = 3
name = "base"
about = "A job."
initial = "Queued"
sets = { live = ["Queued", "Running"] }
transitions = [
  { from = ["Queued"], on = "start", if = ["is_small", "is_urgent"], to = "Done" },
  { from = ["Queued"], on = "start", to = "Running" },
  { from = ["live"], on = "late", to = "Done", do = ["log"] },
  { from = ["Running"], on = "stop", if = ["is_small"], to = "Done" },
]
[signals]
late = { after = "short_s", while = "is_urgent" }
start = {}
stop = {}
[states]
Queued = { about = "Waits.", holds = ["slot"], deadlines = ["late"] }
Running = { deadlines = ["late"] }
Done = { final = true }
[ignore]
Queued = ["stop"]
Running = ["start", "stop"]
"""


class Job(Record):
    SPEC, SIGNALS = "job", frozenset({"start", "stop"})
    is_small, is_urgent = guard(lambda self: True), guard(lambda self: True)
    log, retry = action(lambda self: None), action(lambda self: None)


@pytest.fixture
def load(tmp_path):
    def run(text, base=BASE, extends="base"):
        (tmp_path / "base.toml").write_text(base)
        (tmp_path / "job.toml").write_text(f'version = 3\nextends = "{extends}"\nname = "job"\n{text}')
        return loader.validate(loader.merge("job", tmp_path), Job, ["short_s", "long_s"])

    return run


def transitions(*lines):
    return "transitions = [" + ", ".join(f"{{ {line} }}" for line in lines) + "]\n"


def test_scalars_and_signals_replace_and_a_state_s_lists_add(load):
    spec = load('signals.late = { after = "long_s" }\nstates.Queued = { about = "New.", holds = ["pages"] }')
    assert (spec.name, spec.about, spec.initial) == ("job", "A job.", "Queued")
    assert list(spec.signals) == ["late", "start", "stop"] and spec.signals["late"] == Signal(after="long_s")
    queued = spec.states["Queued"]
    assert (queued.about, queued.holds, queued.deadlines) == ("New.", ("slot", "pages"), ("late",))


def test_the_same_case_is_replaced_in_place_and_only_in_the_states_named(load):
    spec = load(
        transitions(
            'from = ["Running"], on = "late", to = "Done", do = ["retry"]',
            'from = ["Queued"], on = "start", if = ["is_urgent", "is_small"], to = "Running", do = ["log"]',
        )
    )
    assert [spec.leaving(state, "late")[0].do for state in ("Queued", "Running")] == [("log",), ("retry",)]
    assert [each.do for each in spec.leaving("Queued", "start")] == [("log",), ()]


def test_new_guarded_cases_go_first_and_an_unguarded_one_last(load):
    spec = load(
        transitions(
            'from = ["live"], on = "stop", do = ["log"]',
            'from = ["Running"], on = "stop", if = ["is_urgent"]',
            'from = ["Running"], on = "stop", unless = ["is_small"]',
            'from = ["Running"], on = "start", if = ["is_urgent"]',
        )
    )
    cases = [(each.if_, each.unless) for each in spec.leaving("Running", "stop")]
    assert cases == [(("is_urgent",), ()), ((), ("is_small",)), (("is_small",), ()), ((), ())]
    assert (spec.states["Queued"].ignore, spec.states["Running"].ignore) == ((), ("start",))


def test_a_child_s_set_applies_to_the_transitions_of_its_base(load):
    spec = load(
        transitions('from = ["Running"], on = "stop", to = "Paused"')
        + 'sets.live = ["Queued", "Running", "Paused"]\n'
        + 'states.Paused.deadlines = ["late"]\nignore.elsewhere = ["start", "stop"]'
    )
    assert [each.to for each in spec.leaving("Paused", "late")] == ["Done"]


def test_a_chain_is_merged_from_its_root(load, tmp_path):
    (tmp_path / "middle.toml").write_text('version = 3\nextends = "base"\nstates.Queued.holds = ["a"]')
    assert load('states.Queued.holds = ["b"]', extends="middle").states["Queued"].holds == ("slot", "a", "b")


IN_THE_CHILD = {
    r"transitions\[0\].do: unknown action 'lgo'": transitions(
        'from = ["Running"], on = "late", do = ["lgo"]'
    ),
    r"transitions\[1\]: can never fire": transitions(
        *['from = ["Queued"], on = "start", to = "Running"'] * 2
    ),
    "ignore: unknown signal 'stpo'": 'ignore.Queued = ["stpo"]',
    "ignore: unknown signal 'sotp'": 'ignore.elsewhere = ["sotp"]',
    "ignore: lists 'start', which Queued always handles": 'ignore.live = ["start"]',
    "ignore.Qeued: unknown state 'Qeued'": 'ignore.Qeued = ["stop"]',
    "states.Queued.ignore: belongs in the table": 'states.Queued.ignore = ["stop"]',
    "states.Queued: neither handles nor ignores 'later'": transitions(
        'from = ["Queued"], on = "later", if = ["is_small"], to = "Done"'
    )
    + 'signals.later.after = "long_s"\nstates.Queued.deadlines = ["later"]',
    "states.Running: .* nothing happens on 'start'": 'states.Running.lease = "start"',
    "states.Queued.holds: Expected `array`": 'states.Queued.holds = "slot"',
    "signals.late.after: unknown timeout": 'signals.late.after = "soon_s"',
    "sets.live: unknown state 'Lost'": 'sets.live = ["Queued", "Running", "Lost"]',
}


@pytest.mark.parametrize("message", IN_THE_CHILD)
def test_a_mistake_in_the_child_is_named_there(load, message):
    with pytest.raises(SpecError, match=rf"job\.toml: {message}"):
        load(IN_THE_CHILD[message])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"log"', '"lgo"', r"transitions\[2\].do: unknown action 'lgo'"),
        ('Queued = ["stop"]', 'Queued = ["stop", "stpo"]', "ignore: unknown signal 'stpo'"),
        ('Queued = ["stop"]', "Queued = []", "states.Queued: neither handles nor ignores 'stop'"),
        ('"short_s"', '"soon_s"', "signals.late.after: unknown timeout"),
        ('initial = "Queued"', 'initial = "New"', "initial: unknown state"),
        ("version = 3", "version = 2", "ignore: needs `version = 3`"),
        ("version = 3", 'version = 1\nextends = "peer"', "extends: needs `version = 3`"),
        ("version = 3", 'version = 3\nextends = "job"', "extends: .*circle: job extends base extends job"),
        ("version = 3", 'version = 3\nextends = "absent"', "extends: there is no absent.toml"),
        ("version = 3", 'version = 3\nextends = "../peer"', "extends: Expected `str` matching"),
    ],
)
def test_a_mistake_in_the_base_is_named_there(load, old, new, message):
    child = transitions('from = ["Queued"], on = "start", if = ["is_urgent"]') + "ignore.Queued = []"
    assert old in BASE
    with pytest.raises(SpecError, match=rf"base\.toml: {message}"):
        load(child, BASE.replace(old, new))


def test_a_base_of_another_version_is_named(load):
    with pytest.raises(SpecError, match=r"base\.toml: version: must be 3, since job\.toml extends it"):
        load("", BASE.replace("version = 3", "version = 2").partition("[ignore]")[0])
