import shutil

import pytest

from pdfsm._lifecycles import load_lifecycles, shipped_machines
from pdfsm.fsm.loader import shipped_specs
from pdfsm.fsm.spec import SpecError


@pytest.fixture
def specs(tmp_path):
    return shutil.copytree(shipped_specs(), tmp_path / "specs")


ABORT = '{ from = ["live"], on = "abort", do = ["fail_abort", "stop"] },'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 3", "version = 4", "version: is 4, and this release reads 1 to 3"),
        ("version = 3", "version = ", "file: .*line 1"),
        ('initial = "Bootstrapping"', 'initial = "Boot"', "initial: unknown state 'Boot'"),
        ('"fail_abort"', '"fail_abrot"', r"transitions\[\d+\].do: unknown action 'fail_abrot'"),
        ('"fingerprints_differ"', '"nope"', r"transitions\[\d+\].if: unknown guard 'nope'"),
        ('to = "Transferring"', 'to = "Moving"', r"transitions\[1\].to: unknown state 'Moving'"),
        ('emit = "Bootstrapped"', 'emit = "Done"', r"transitions\[0\].emit: unknown event 'Done'"),
        ('on = "abort"', 'on = "quit"', r"transitions\[\d+\].on: unknown signal 'quit'"),
        ('"claim_timeout_s"', '"claim_s"', "signals.unclaimed.after: unknown timeout 'claim_s'"),
        ("\nabort = {", "\nabort2 = {", "signals.abort: is raised by the code"),
        ('agree = "absent"', 'agree = "most"', "signals.rank_missing.agree: .*'most'"),
        ("[states.Success]", "[states.Success]\ncolour = 1", "states.Success: .*unknown field 'colour'"),
        (
            "[states.Success]",
            "[states.Limbo]\nfinal = true\n[states.Success]",
            "states.Limbo: is unreachable",
        ),
        (
            'from = ["Draining"], on = "drained"',
            'from = ["Draining", "Success"], on = "drained"',
            "leaves the final state Success",
        ),
        (ABORT, "", "states.Bootstrapping: neither handles nor ignores 'abort'"),
        (ABORT, ABORT * 2, "can never fire in Bootstrapping"),
        (ABORT, ABORT.replace("do =", 'to = "Failed", do ='), "the ranks do not agree on"),
        ('deadlines = ["drain_overdue"]', "", "states.Draining: waits without a way out"),
        ('deadlines = ["drain_overdue"]', 'deadlines = ["stalled"]', "nothing happens on 'stalled'"),
        ('Draining = ["abort"', 'live = ["abort"]\nDraining = ["abort"', "always handles"),
    ],
)
def test_a_broken_spec_is_refused_with_file_and_key(specs, old, new, message):
    file = specs / "send.toml"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))
    with pytest.raises(SpecError, match=rf"/send\.toml: .*{message}"):
        load_lifecycles(specs)


def loaded(machines):
    return {name: machine.spec for name, machine in machines.items()}


def test_every_lifecycle_has_a_record():
    assert sorted(shipped_machines()) == sorted(
        {each.stem for each in shipped_specs().glob("*.toml")} - {"send", "receive"}
    )


def test_a_folder_needs_only_what_differs(tmp_path):
    extension = 'version = 3\nextends = "{}"\nsignals.{} = {{ after = "peer_timeout_s" }}'
    (tmp_path / "send.toml").write_text(extension.format("send", "stalled"))
    (tmp_path / "kv_send.toml").write_text(extension.format("kv_send", "unclaimed"))
    shipped = loaded(shipped_machines())
    changed = {
        name: [signal for signal, each in spec.signals.items() if each != shipped[name].signals[signal]]
        for name, spec in loaded(load_lifecycles(tmp_path).machines).items()
        if spec != shipped[name]
    }
    both = ["unclaimed", "stalled"]
    assert changed == {"kv_send": both, "kv_fan_out": both, "embedding_send": ["stalled"]}


def test_a_file_that_breaks_its_shipped_base_is_named(tmp_path):
    (tmp_path / "peer.toml").write_text('version = 3\nextends = "peer"\ninitial = "Connected"')
    with pytest.raises(
        SpecError, match=r"states\.Connecting of the shipped peer\.toml: is unreach"
    ) as caught:
        load_lifecycles(tmp_path)
    assert str(caught.value).startswith(str(tmp_path / "peer.toml"))


def test_a_folder_that_would_change_nothing_is_refused(tmp_path):
    with pytest.raises(SpecError, match="absent: folder: does not exist"):
        load_lifecycles(tmp_path / "absent")
    with pytest.raises(SpecError, match=r"holds no \*\.toml"):
        load_lifecycles(tmp_path)
    (tmp_path / "kv_sned.toml").write_text('version = 3\nextends = "kv_send"')
    with pytest.raises(SpecError, match=r"kv_sned\.toml: file: would have no effect"):
        load_lifecycles(tmp_path)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n"), ("utf-8", "\r")]
)
def test_specs_as_people_save_them_read_like_clean_ones(specs, encoding, newline):
    for file in specs.glob("*.toml"):
        file.write_bytes(file.read_text().replace("\n", newline).encode(encoding))
    assert loaded(load_lifecycles(specs).machines) == loaded(shipped_machines())
