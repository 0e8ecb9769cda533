"""`pdfsm trace` on stored files. Never regenerate `traces_v1/`: every later release must open it."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

from pdfsm.cli import main
from pdfsm.observe.trace.reading import MAX_ROW_CHARACTERS, read

SAMPLES = Path(__file__).parent / "traces_v1"
SENT, RECEIVED = (SAMPLES.joinpath(f"{name}.jsonl").read_text("utf-8") for name in ("kv_send", "kv_receive"))


@pytest.fixture
def trace(tmp_path, capsys):
    """Runs the command on files with these contents, and returns its status, output and errors."""

    def run(*contents, flags=("--json",)):
        paths = [tmp_path / f"{number}.jsonl" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        status = main(["trace", *map(str, paths), *flags])
        output, errors = capsys.readouterr()
        return status, json.loads(output) if output and "--json" in flags else output, errors

    return run


def changed(text, line, /, **fields):
    rows = text.splitlines()
    rows[line - 1] = json.dumps(json.loads(rows[line - 1]) | fields) if fields else ""
    return "\n".join(rows)


def test_version_1_opens_and_its_sides_are_merged(trace):
    done, aborted = trace(SENT, RECEIVED)[1]["requests"]
    assert [side["request_id"] for side in done["sides"]] == ["prefill-1", "decode-1"]
    assert [side["moved_bytes"] for side in done["sides"]] == [20480, 20480]
    # From lines 2, 19, 22 and 25 of kv_receive.jsonl.
    phases_s = {"queue": 0.257503 - 0.006906, "transfer": 0.26651 - 0.257503, "poll": 0.277531 - 0.26651}
    assert done["sides"][1]["phases_s"] == pytest.approx(phases_s, abs=2e-6)
    assert [side["reason"] for side in aborted["sides"]] == ["peer_aborted", "aborted"]
    assert aborted["sides"][0]["rooms"] == [2**63 - 1] and aborted["sides"][0]["detail"].endswith("déjà vu")


def test_the_command_needs_no_torch():
    code = f"import sys, pdfsm.cli; pdfsm.cli.main(['trace', {str(SAMPLES)!r}])"
    code += "; assert 'torch' not in sys.modules"
    output = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", code], capture_output=True, check=True
    ).stdout
    assert b"Requests: 2, 1 Failed, 1 Success. Traced on both sides: 2." in output
    assert b"(queue 250.6 ms, transfer 9.0 ms, poll 11.0 ms)" in output and b"1 ABORTED" in output


SAVED = {
    "bom": ["\ufeff" + SENT, RECEIVED],
    "crlf": [SENT.replace("\n", "\r\n"), RECEIVED.replace("\n", "\r")],
    "blank lines": ["\n" + SENT.replace("\n", "\n \n"), RECEIVED.rstrip()],
    "utf-16": [SENT.encode("utf-16"), RECEIVED],
    "joined": [SENT + "\ufeff" + RECEIVED],
    "given twice": [SENT, RECEIVED[:2000], RECEIVED, SENT],
    "zeros at the end": [SENT + "\0" * 4096, RECEIVED],
    "a new field": [changed(SENT, 2, colour="red"), RECEIVED],
    "beside an empty file": [SENT, "", RECEIVED],
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(trace, name):
    clean, saved = trace(SENT, RECEIVED)[1], trace(*SAVED[name])[1]
    assert (saved["requests"], saved["times"]) == (clean["requests"], clean["times"])


def test_a_file_cut_off_at_any_byte_of_a_row_opens(tmp_path, trace):
    data = RECEIVED.replace("hung up", "hung {up}").encode()
    start, path = data.index(b'{"kind":"end","time_s":0.326659'), tmp_path / "cut"
    for size in range(start, data.index(b"\n", start)):
        path.write_bytes(data[:size])
        (found,) = read(path)
        assert [life.end is None for life in found.lives if life.start.request_id] == [False, True]
    output = trace(SENT, data[: start + 9] + b"\n", flags=())[1]
    assert "1.jsonl ends early" in output and "Traced on both sides: 2" in output


BAD = {
    "0.jsonl:3: this is no row": RECEIVED.replace('"state":"Asking"}', '"sta'),
    "0.jsonl:42: this is no row": RECEIVED.replace('"close"', '"encore"'),
    "0.jsonl:2: this is no row of a pdfsm trace: Expected `float`": changed(RECEIVED, 2, time_s="soon"),
    "0.jsonl:36: this is no row": RECEIVED.encode("latin-1"),
    "0.jsonl:1: the trace has version 4, and this release reads 1 to 3": '{"kind":"header","version":4}',
    "0.jsonl:2: the header row is missing": changed(RECEIVED, 1),
    "0.jsonl:1: this is no row": gzip.compress(RECEIVED.encode(), mtime=0),
    "0.jsonl:1: a row has at most": "{" * (MAX_ROW_CHARACTERS + 1),
    "there is no trace in these files": "",
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_row_is_named_by_its_line(trace, message):
    status, output, errors = trace(BAD[message])
    assert (status, output) == (2, "") and message in errors.splitlines()[-1]


def test_bad_paths_are_named_and_no_trace_is_overwritten(trace, tmp_path):
    assert "absent: No such file" in trace(SENT, flags=[str(tmp_path / "absent")])[2]
    assert "holds no *.toml" in trace(SENT, flags=["--specs", str(tmp_path)])[2]
    assert "cannot be written" in trace(SENT, flags=["--perfetto", str(tmp_path)])[2]
    assert "overwrite" in trace(SENT, flags=["--perfetto", str(tmp_path / "0.jsonl")])[2]
    assert (tmp_path / "0.jsonl").read_text("utf-8") == SENT


DEPARTURES = {
    ":16: request 'decode-1' goes from Bootstrapping to Success": changed(RECEIVED, 16, dest="Success"),
    ":17: request 'decode-1' fires 'offered' in Bootstrapped, but was in": changed(RECEIVED, 16),
    ":24: request 'decode-1' fires 'complete', which needs all ranks": changed(RECEIVED, 22),
    ":25: request 'decode-1' ends in Success, which is no final state": changed(RECEIVED, 24),
    ":2: request 'decode-1' had not ended when the endpoint closed": changed(RECEIVED, 25),
    ":2: request 'decode-1' starts in Draining": changed(RECEIVED, 2, state="Draining"),
    ":15: request 'decode-1' votes 'abort'": changed(RECEIVED, 15, signal="abort"),
    ":17: request 'decode-1' goes back in time": changed(RECEIVED, 17, time_s=0),
    ":27: the record has not started, or has ended": changed(RECEIVED, 27, record=0),
    ":3: detour names the lifecycle": changed(RECEIVED, 3, spec="detour"),
}


@pytest.mark.parametrize("message", DEPARTURES)
def test_a_departure_from_the_specs_is_found(trace, message):
    status, report, _ = trace(DEPARTURES[message])
    assert status == 1 and any(message in line for line in report["violations"]), report["violations"]


def test_ranks_that_disagree_are_found(trace):
    twin = changed(RECEIVED, 1, rank=1)
    found = trace(RECEIVED, changed(twin, 36, reason="peer_lost"))[1]["violations"]
    assert [
        line for line in found if "Failed, peer_lost, but through Draining, Failed, aborted on rank 0" in line
    ]
    assert not [line for line in trace(RECEIVED, twin)[1]["violations"] if "but through" in line]


def test_one_room_at_two_senders_is_told_apart(trace):
    other = changed(SENT, 1, group="b", address="127.0.0.1:9").replace("prefill", "other")
    requests = trace(SENT, other, RECEIVED)[1]["requests"]
    pairs = {tuple(side["request_id"] for side in request["sides"]) for request in requests}
    assert pairs == {("prefill-1", "decode-1"), ("prefill-2", "decode-2"), ("other-1",), ("other-2",)}


def test_users_text_cannot_steer_the_terminal(trace):
    output = trace(RECEIVED.replace("decode-2", r"\u001b[2J").replace("hung up", r"a\nb"), flags=())[1]
    assert "\x1b" not in output and r"a\nb" in output


def test_the_timeline_tiles_each_request_with_its_phases(trace, tmp_path):
    trace(SENT, RECEIVED, flags=["--perfetto", str(tmp_path / "out.json")])
    events = json.loads((tmp_path / "out.json").read_bytes())["traceEvents"]
    whole, *parts = [each for each in events if each["ph"] == "X" and each["pid"] == 2][:5]
    assert whole["name"] == "decode-1" and whole["dur"] == sum(part["dur"] for part in parts)
    names = ["Bootstrapping: queue", "Bootstrapped: queue", "Transferring: transfer", "Success: poll"]
    assert [part["name"] for part in parts] == names and parts[2]["dur"] == pytest.approx(9007, abs=2)
    assert [(each["ph"], each["pid"]) for each in events if "id" in each] == [("s", 1), ("f", 2)] * 2
