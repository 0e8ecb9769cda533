import shutil

import pytest

from pdfsm._lifecycles import load_machines, shipped_machines
from pdfsm.fsm.loader import shipped_specs
from pdfsm.fsm.spec import SpecError


@pytest.fixture
def specs(tmp_path):
    return shutil.copytree(shipped_specs(), tmp_path / "specs")


ABORT = '{ from = ["live"], on = "abort", do = ["blame_abort", "halt"] },'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2", "version: is 2, and this release reads 1"),
        ("version = 1", "version = ", "file: .*line 1"),
        ('initial = "Bootstrapping"', 'initial = "Boot"', "initial: unknown state 'Boot'"),
        ('"blame_abort"', '"blame_abrot"', r"transitions\[\d+\].do: unknown action 'blame_abrot'"),
        ('"fingerprints_differ"', '"nope"', r"transitions\[\d+\].if: unknown guard 'nope'"),
        ('to = "Success"', 'to = "Sucess"', r"transitions\[2\].to: unknown state 'Sucess'"),
        ('emit = "Succeeded"', 'emit = "Done"', r"transitions\[2\].emit: unknown event 'Done'"),
        ('on = "abort"', 'on = "stop"', r"transitions\[\d+\].on: unknown signal 'stop'"),
        ('"claim_timeout_s"', '"claim_s"', "signals.unclaimed.after: unknown timeout 'claim_s'"),
        ("\nabort = {", "\nabort2 = {", "signals.abort: is raised by the code"),
        ('agree = "absent"', 'agree = "most"', "signals.deserted.agree: .*'most'"),
        ("[states.Success]", "[states.Success]\ncolour = 1", "states.Success: .*unknown field `colour`"),
        (
            "[states.Success]",
            "[states.Limbo]\nfinal = true\n[states.Success]",
            "states.Limbo: is unreachable",
        ),
        (
            'from = ["Draining"], on = "quiet"',
            'from = ["Draining", "Success"], on = "quiet"',
            "leaves the final state Success",
        ),
        (ABORT, "", "states.Bootstrapping: neither handles nor ignores 'abort'"),
        (ABORT, ABORT * 2, "can never fire in Bootstrapping"),
        (ABORT, ABORT.replace("do =", 'to = "Failed", do ='), "the ranks do not agree on"),
        ('deadlines = ["drain_overdue"]', "", "states.Draining: waits without a way out"),
        ('deadlines = ["drain_overdue"]', 'deadlines = ["stalled"]', "nothing happens on 'stalled'"),
        (
            '"started", "delivered", "quiet", "drain',
            '"abort", "started", "delivered", "quiet", "drain',
            "always handles",
        ),
    ],
)
def test_a_broken_spec_is_refused_with_file_and_key(specs, old, new, message):
    file = specs / "kv_send.toml"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))
    with pytest.raises(SpecError, match=rf"kv_send\.toml: .*{message}"):
        load_machines(specs)


def test_a_missing_spec_is_named(specs):
    (specs / "peer.toml").unlink()
    with pytest.raises(SpecError, match=r"peer\.toml: file: .*No such file"):
        load_machines(specs)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n"), ("utf-8", "\r")]
)
def test_specs_as_people_save_them_read_like_clean_ones(specs, encoding, newline):
    for file in specs.iterdir():
        file.write_bytes(file.read_text().replace("\n", newline).encode(encoding))
    loaded = {name: machine.spec for name, machine in load_machines(specs).items()}
    assert loaded == {name: machine.spec for name, machine in shipped_machines().items()}
