"""Users' specs on real endpoints, in the checker, in traces and in diagrams."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pdfsm
from pdfsm import FailureReason as Reason
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.pools import attention

ROOT = Path(__file__).parents[2]
DEADLINE, TENANTS = (ROOT / "docs" / "examples" / name for name in ("first_token_deadline", "tenant_limit"))
SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)
SCENARIOS = [f"--scenario={name}" for name in ("direct", "two-receivers", "batched-staged", "fan-out")]


def folder_with(path, name="kv_receive", text="", **modules):
    path.mkdir(exist_ok=True)
    (path / f"{name}.toml").write_text(f'version = 2\nextends = "{name}"\n{text}')
    for module, source in modules.items():
        (path / f"{module}.py").write_text(source)
    return path


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "pdfsm", *arguments], capture_output=True, text=True)


def test_the_deadline_example_fails_a_late_request_on_both_sides(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE, 2, spec_dir=DEADLINE)
    begin(sender, receiver, "late", 9, SOURCE[:8], DESTINATION[:8], 30, first_token=pdfsm.LATER)
    for ending in endings("late", sender, receiver):
        assert ending.reason is Reason.POLICY and "its first token was late" in ending.detail
    assert receiver.history("late")[1] == pdfsm.UserEvent("late", "FirstTokenLate")
    receiver.snapshot()
    transfer(sender, receiver)
    assert len(receiver.history("r")) == 2


def test_the_tenant_example_admits_each_tenant_up_to_its_limit(cluster, tmp_path):
    folder = Path(shutil.copytree(TENANTS, tmp_path / "specs"))
    source = (folder / "tenants.py").read_text()
    (folder / "tenants.py").write_text(source.replace("256 << 20", "16 * 128"))  # 16 tokens on a rank.
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE, 2, spec_dir=folder)

    def start(name, room):
        begin(
            sender,
            receiver,
            name,
            room,
            SOURCE[2 * room :],
            DESTINATION[2 * room :],
            8,
            first_token=pdfsm.LATER,
        )

    for room, name in enumerate(["a/1", "a/2", "b/1"]):
        start(name, room)
    sender.register("a/3", 3)
    receiver.register("a/3", sender.info(3))
    receiver.receive("a/3", DESTINATION[40:], 8)
    for ending in endings("a/3", sender, receiver):
        assert ending.reason is Reason.POLICY and "too many bytes in flight" in ending.detail
    until(receiver.is_intact)
    sender.set_first_token("a/1", None)
    receiver.abort("a/2")
    endings("a/1", receiver), endings("a/2", receiver)
    for room, name in enumerate(["a/4", "a/5"], 4):
        start(name, room)
    until(receiver.is_intact)
    for name in ("b/1", "a/4", "a/5"):
        sender.set_first_token(name, None)
        succeed(name, sender, receiver)
    assert receiver.run(lambda host: host.endpoint._manager.ctx.shared) == [{}, {}]


def test_hooks_emit_before_the_final_event_also_with_several_receivers(cluster, tmp_path):
    text = """events = ["Started", "Ending"]
    hooks = [{ to = "Transferring", emit = "Started" }, { to = "Success", emit = "Ending" }]"""
    sender = cluster.sender(SHAPE, 2, spec_dir=folder_with(tmp_path, "send", text))
    receiver = cluster.receiver(SHAPE)
    for room, count in enumerate([1, 2]):
        name = f"r{room}"
        sender.register(name, room, receivers=count)
        sender.send(name, SOURCE, 4)
        for sample in range(count):
            receiver.register(f"{name}.{sample}", sender.info(room))
            receiver.receive(f"{name}.{sample}", [2 * room + sample], 4)
        endings(name, sender)
        own = [pdfsm.UserEvent(name, each) for each in ("Started", "Ending")]
        assert sender.history(name) == [pdfsm.Bootstrapped(name), *own, pdfsm.Succeeded(name)]


RAISING = {
    "text": 'hooks = [{ on = "receive", do = ["mine.count"] }]',
    "mine": "def count(request):\n    return 1 / (request.id != 'a')",
}


def test_python_that_raises_fails_its_request_and_no_other(cluster, tmp_path):
    sender, receiver = (
        cluster.sender(SHAPE),
        cluster.receiver(SHAPE, spec_dir=folder_with(tmp_path, **RAISING)),
    )
    begin(sender, receiver, "a", 9, SOURCE, DESTINATION, 30)
    (ending,) = endings("a", receiver)
    assert ending.reason is Reason.POLICY and "mine.count" in ending.detail and "ZeroDiv" in ending.detail
    receiver.snapshot()
    transfer(sender, receiver)
    assert receiver.stats()[0].healthy


@pytest.mark.parametrize("change", ["spec", "python", "line ends"])
def test_ranks_whose_specs_differ_refuse_to_start(cluster, tmp_path, change):
    other = Path(shutil.copytree(TENANTS, tmp_path / "specs"))
    name, old, new = {
        "spec": ("kv_receive.toml", b"too many", b"a lot of"),
        "python": ("tenants.py", b"256", b"257"),
        "line ends": ("tenants.py", b"\n", b"\r\n"),
    }[change]
    (other / name).write_bytes((other / name).read_bytes().replace(old, new))

    def start(host):
        host.start("KVReceiver", SHAPE, {"spec_dir": [TENANTS, other][host.rank]}, {})

    if change == "line ends":
        assert cluster.side(2).run(start) == [None, None]
    else:
        with pytest.raises(ValueError, match="ranks 0 and 1 of the group run different specs"):
            cluster.side(2).run(start)


def test_a_trace_replays_against_the_specs_that_wrote_it(cluster, tmp_path):
    text = (DEADLINE / "kv_receive.toml").read_text().replace("2.0", "0.1")
    (specs := tmp_path / "specs").mkdir()
    (specs / "kv_receive.toml").write_text(text)
    sender = cluster.sender(SHAPE, trace_dir=tmp_path)
    receiver = cluster.receiver(SHAPE, spec_dir=specs, trace_dir=tmp_path)
    receiver.register("r", sender.info(1))
    endings("r", receiver)
    sender.close(), receiver.close()
    shutil.rmtree(specs)
    assert command("trace", tmp_path).returncode == 0
    shipped = command("trace", tmp_path, "--specs", ROOT / "specs")
    assert shipped.returncode == 1 and "'late'" in shipped.stdout
    headers = [json.loads(path.read_text().partition("\n")[0]) for path in tmp_path.glob("*.jsonl")]
    assert len({header["spec_digest"] for header in headers}) == 2


@pytest.mark.parametrize("folder", [DEADLINE, TENANTS], ids=lambda folder: folder.name)
def test_the_examples_keep_every_promise(folder):
    result = command("check", folder, *SCENARIOS)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_checker_takes_a_branch_that_the_guard_never_would(tmp_path):
    text = 'transitions = [{ from = ["live"], on = "receive", if = ["mine.is_huge"] }]'
    folder = folder_with(
        tmp_path, text=text, mine="def is_huge(request):\n    return request.size_bytes > 1e12"
    )
    result = command("check", folder, "--scenario=direct")
    assert result.returncode == 1
    assert "mine.is_huge gives the opposite answer" in result.stdout and "can finish" in result.stdout


def test_the_checker_reports_python_that_raises(tmp_path):
    result = command("check", folder_with(tmp_path, **RAISING), "--scenario=direct")
    assert result.returncode == 1 and "mine.count raised ZeroDivisionError" in result.stdout


def test_the_diagram_tool_draws_a_folder(tmp_path):
    tool = [sys.executable, ROOT / "tools" / "diagrams.py", "--specs", DEADLINE, "--out", tmp_path]
    subprocess.run(tool, check=True)
    assert "first_token_s" in (tmp_path / "kv_receive.svg").read_text()
    assert "fail, emit FirstTokenLate" in (tmp_path / "kv_receive.md").read_text()


GOOD = "def is_late(request):\n    return False\n\ndef helper(a, b):\n    pass"


@pytest.mark.parametrize(
    ("text", "key", "problem"),
    [
        ("timeout = {}", "top level", "the nearest is 'timeouts'"),
        ("timeouts = { mine_s = 0 }", "timeouts.mine_s", "> 0"),
        ("timeouts = { claim_timeout_s = 1 }", "timeouts.claim_timeout_s", "is set in Config"),
        (
            'timeouts = { mine_s = 1 }\nsignals.late = { after = "mine" }',
            "signals.late.after",
            "nearest is 'mine_s'",
        ),
        ('hooks = [{ to = "Sucess" }]', "hooks[0].to", "nearest is 'Success'"),
        ('hooks = [{ too = "Success" }]', "hooks[0]", "nearest is 'to'"),
        ('hooks = [{ on = "receive", to = "Success" }]', "hooks[0]", "matches no transition"),
        ('hooks = [{ to = "Success", do = ["mine.is_lat"] }]', "hooks[0].do", "nearest is 'is_late'"),
        ('hooks = [{ to = "Success", do = ["min.is_late"] }]', "hooks[0].do", "nearest is 'mine'"),
        ('hooks = [{ to = "Success", do = ["mine.helper"] }]', "hooks[0].do", "must take one argument"),
        (
            'events = ["Mine"]\nhooks = [{ to = "Success", emit = "Mien" }]',
            "hooks[0].emit",
            "nearest is 'Mine'",
        ),
        (
            'events = ["Mine"]\nhooks = [{ on = "receive", emit = "Mine" }]',
            "hooks[0].emit",
            "do not agree on",
        ),
        ('events = ["Failed"]', "events", "one of pdfsm's own"),
        (
            'transitions = [{ from = ["live"], on = "fault", if = ["mine.is_late"] }]',
            "transitions[0]",
            "each rank",
        ),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_nearest_name(tmp_path, text, key, problem):
    with pytest.raises(ValueError) as error:
        pdfsm.EmbeddingReceiver(pdfsm.Config(spec_dir=folder_with(tmp_path, text=text, mine=GOOD)))
    assert str(error.value).startswith(f"{tmp_path / 'kv_receive.toml'}: {key}: ")
    assert problem in str(error.value)


def test_python_that_does_not_load_is_named(tmp_path):
    folder = folder_with(tmp_path, text=RAISING["text"], mine="import no_such_module")
    with pytest.raises(ValueError, match=r"mine\.py: file: cannot be loaded: ModuleNotFoundError"):
        pdfsm.EmbeddingReceiver(pdfsm.Config(spec_dir=folder))
