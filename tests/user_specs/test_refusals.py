"""A spec or a guard that would never take effect is refused."""

import pytest

import pdfsm
from pdfsm.cli import main
from tests.cluster import begin, endings
from tests.user_specs.test_running import DEADLINE, DESTINATION, SHAPE, SOURCE, folder_with

SPEC = (DEADLINE / "kv_receive.toml").read_text()
SENDER = {"kv_send.toml": 'version = 2\nextends = "kv_send"\n'}
GUARDED = 'transitions = [{ from = ["live"], on = "receive", if = ["rules.guard"], fail = "no" }]'


def check(folder, capsys, files=()):
    for name, text in dict(files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return main(["check", str(folder), "--scenario=retraction"]), capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"deadline.toml": SPEC.replace("]", "", 1)}, "deadline.toml"),
        ({"deadline.toml": SPEC.replace("]", "", 1)} | SENDER, "deadline.toml"),
        ({"deadline.toml": SPEC.replace("version = 3", "")} | SENDER, "deadline.toml: version"),
        ({"kv_receive.toml.txt": SPEC} | SENDER, "rename it to kv_receive.toml"),
        ({"KV_Receive.TOML": SPEC} | SENDER, "rename it to kv_receive.toml"),
        ({"prod/kv_receive.toml": SPEC, "pyproject.toml": ""}, "skips prod/kv_receive.toml, pyproject.toml"),
        ({"kv_receive.toml": SPEC.replace('live = { deadlines = ["late"] }', "")}, "no state lists 'late'"),
    ],
)
def test_a_folder_whose_spec_would_be_lost(tmp_path, capsys, files, message):
    status, errors = check(tmp_path, capsys, files)
    assert status == 1 and message in errors
    with pytest.raises(ValueError, match=message):
        pdfsm.EmbeddingReceiver(pdfsm.Config(spec_dir=tmp_path))


def test_other_files_beside_a_spec_are_named_and_do_no_harm(tmp_path, capsys):
    others = {"pyproject.toml": "[tool.ruff]", "kv_receive.toml.bak": "[", "old/kv_send.toml": "["}
    status, errors = check(tmp_path, capsys, {"kv_receive.toml": SPEC} | others)
    assert status == 0 and all(f"{name} is skipped" in errors for name in others)


@pytest.mark.parametrize(
    "source",
    [
        "async def guard(request): return False",
        "def guard(request): yield False",
        "class Guard:\n async def __call__(self, request): return False\nguard = Guard()",
    ],
)
def test_a_guard_whose_body_would_never_run(tmp_path, capsys, source):
    status, errors = check(folder_with(tmp_path, text=GUARDED, rules=source), capsys)
    assert status == 1 and "rules.guard is async or a generator" in errors


def test_one_that_a_decorator_hides_fails_its_request_and_says_why(cluster, tmp_path):
    source = "async def inner(request): return True\ndef guard(request): return inner(request)"
    folder = folder_with(tmp_path, text=GUARDED.replace("if =", "unless ="), rules=source)
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE, spec_dir=folder)
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    assert "is async" in endings("r", receiver)[0].detail


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GUARDED.replace('["live"], on = "receive"', '["Transferring"], on = "registered"'), "comes only in"),
        (GUARDED.replace("fail =", 'unless = ["rules.guard"], fail ='), "both `if` and `unless`"),
    ],
)
def test_a_rule_that_nothing_could_set_off(tmp_path, capsys, text, message):
    status, errors = check(folder_with(tmp_path, text=text, rules="def guard(request): return False"), capsys)
    assert status == 1 and message in errors
