"""A copy of the version 1 specs, validated against this release's records."""

import pytest

from pdfsm._lifecycles import load_lifecycles, shipped_machines
from pdfsm.fsm.spec import SpecError
from tests.migrate.folders import v1_copy

ABORT = '{ from = ["live"], on = "abort", do = ["blame_abort", "halt"] },'


def test_an_unchanged_copy_runs_the_shipped_specs(tmp_path):
    found = load_lifecycles(v1_copy(tmp_path)).machines
    assert [each.spec for each in found.values()] == [each.spec for each in shipped_machines().values()]


def test_an_edited_copy_loads(tmp_path):
    folder = v1_copy(
        tmp_path,
        "kv_send",
        (ABORT, '{ from = ["live"], on = "abort", if = ["has_offered"], do = ["offer"] },' + ABORT),
        ('"claim_timeout_s"', '"peer_timeout_s"'),
    )
    spec = load_lifecycles(folder).machines["kv_send"].spec
    assert spec.signals["unclaimed"].after == "peer_timeout_s"
    assert spec.leaving("Transferring", "abort")[0].do == ("announce_chunk",)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"blame_abort"', '"blame_abrot"', r"transitions\[18\].do: unknown action 'blame_abrot'"),
        (
            '"blame_abort"',
            '"decline"',
            r"transitions\[18\].do: unknown action 'decline \(of an older version\)'",
        ),
        ('"is_quiet"', '"is_queit"', "signals.quiet.when: unknown guard 'is_queit'"),
        ('initial = "Bootstrapping"', 'initial = "Boot"', "initial: unknown state 'Boot'"),
        ('name = "kv_send"', 'name = "mine"', "name: must be 'kv_send'"),
        (ABORT, "", "states.Bootstrapping: neither handles nor ignores 'abort'"),
        (ABORT, ABORT * 2, r"transitions\[19\]: can never fire"),
        ("[states.Success]", "[states.Won]", r"transitions\[2\].to: unknown state 'Success'"),
        ('deadlines = ["drain_overdue"]', "", "states.Draining: waits without a way out"),
    ],
)
def test_a_mistake_is_named_by_the_user_s_file_and_key(tmp_path, old, new, message):
    folder = v1_copy(tmp_path, "kv_send", (old, new))
    with pytest.raises(SpecError, match=message) as caught:
        load_lifecycles(folder)
    assert str(caught.value).startswith(str(folder / "kv_send.toml"))
