"""Traces of versions 1 and 2, as those releases wrote them, beside their reports. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest

from pdfsm.cli import main
from tests.migrate.folders import v1_copy

TRACES = Path(__file__).parent / "traces_v1"
# A peer's life in version 2. Its last signal is called "silent" in version 1.
VERSION_2 = """\
{"kind":"header","time_s":0,"version":2,"unix_s":1,"spec":"kv_send","group":"a","dp_rank":0,"rank":0,"ranks":1,"address":"a"}
{"kind":"start","time_s":0,"record":0,"spec":"peer","state":"Connecting"}
{"kind":"step","time_s":1,"record":0,"signal":"peer_timeout","source":"Connecting","dest":"Closed"}
"""
FENCE = '{ from = ["Doubtful"], on = "overdue", to = "Fencing", do = ["step_aside", "destroy"] },'


@pytest.fixture
def trace(capsys):
    def run(*arguments):
        status = main(["trace", "--json", *map(str, arguments)])
        output, errors = capsys.readouterr()
        return status, json.loads(output)["violations"] if output else errors

    return run


@pytest.fixture
def mixed(tmp_path):
    folder = shutil.copytree(TRACES / "fence", tmp_path / "traces")
    (folder / "new.jsonl").write_text(VERSION_2)
    return folder


@pytest.mark.parametrize("run", ["kv", "embedding", "fence"])
def test_the_report_is_the_one_that_version_1_printed(run, capsys, monkeypatch):
    monkeypatch.chdir(TRACES)
    assert main(["trace", run]) == 0
    assert capsys.readouterr().out == (TRACES / run / "report.txt").read_text("utf-8")


@pytest.mark.parametrize("run", ["kv", "embedding"])
def test_the_report_is_the_one_that_version_2_printed(run, capsys, monkeypatch):
    monkeypatch.chdir(TRACES.with_name("traces_v2"))
    assert main(["trace", run]) == 0
    assert capsys.readouterr().out == Path(run, "report.txt").read_text("utf-8")


def test_a_version_2_trace_replays_against_the_folder_that_ran(trace):
    traces, folders = TRACES.with_name("traces_v2") / "kv", TRACES.with_name("specs_v2")
    assert trace(traces, "--specs", folders / "first_token_deadline") == (0, [])
    status, (violation,) = trace(traces, "--specs", folders / "tenant_limit")
    assert status == 1 and "'late'" in violation


def test_the_timeline_shows_a_version_1_fence(trace, tmp_path):
    trace(TRACES / "fence", "--perfetto", tmp_path / "out.json")
    assert "inlet overdue: Doubtful -> Fencing" in (tmp_path / "out.json").read_text("utf-8")


def test_each_trace_of_a_mixed_folder_replays_against_the_specs_of_its_version(trace, mixed):
    assert trace(mixed) == (0, [])
    (mixed / "new.jsonl").write_text(VERSION_2.replace("peer_timeout", "silent"))
    status, (violation,) = trace(mixed)
    assert status == 1 and "new.jsonl:3: peer goes from Connecting to Closed on 'silent'" in violation


def test_an_unchanged_copy_of_the_specs_serves_both_versions(trace, mixed, tmp_path):
    assert trace(mixed, "--specs", v1_copy(tmp_path)) == (0, [])


def test_a_version_1_trace_replays_against_version_1_files_as_they_are(trace, mixed, tmp_path):
    specs = v1_copy(tmp_path, "inlet", (FENCE, ""))
    status, (violation,) = trace(TRACES / "fence", "--specs", specs)
    assert status == 1 and "inlet goes from Doubtful to Fencing on 'overdue'" in violation
    status, errors = trace(mixed, "--specs", specs)
    assert status == 2 and "inlet.toml: transitions" in errors and "no counterpart" in errors


def test_a_version_2_trace_replays_against_the_edits_of_a_version_1_file(trace, mixed, tmp_path):
    specs = v1_copy(tmp_path, "peer", ('["open"], on = "silent"', '["Connected"], on = "silent"'))
    status, (violation,) = trace(mixed, "--specs", specs)
    assert status == 1 and "new.jsonl:3" in violation


def test_version_2_files_apply_only_to_version_2_traces(trace, mixed, tmp_path):
    (tmp_path / "peer.toml").write_text('version = 2\nextends = "peer"\ninitial = "Connected"')
    status, (violation,) = trace(mixed, "--specs", tmp_path)
    assert status == 1 and "new.jsonl:2: peer starts in Connecting" in violation
