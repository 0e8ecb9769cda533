"""Traces of real runs, also with a crash and with a disk that is full or stuck."""

import json
import os
import resource
import signal
import threading

import pytest
import torch

import pdfsm
from pdfsm.cli import main
from pdfsm.observe import tracing
from tests.cluster import endings, transfer, until
from tests.ops.probes import LOCAL, SERVED, SHAPE, TOKEN_BYTES, keep_log, logged, scrape


@pytest.fixture
def report(tmp_path, capsys):
    def run():
        status, found = main(["trace", str(tmp_path), "--json"]), json.loads(capsys.readouterr().out)
        assert (status, found["violations"]) == (0, [])
        return found

    return run


def test_two_groups_are_merged_and_follow_the_specs_up_to_a_crash(cluster, tmp_path, report):
    sender, receiver = (
        start(SHAPE, 2, **LOCAL, trace_dir=tmp_path) for start in (cluster.sender, cluster.receiver)
    )
    for tokens in 10, 20:
        sender.events, receiver.events = [], []
        transfer(sender, receiver, "again \udc80", 5, tokens)
    sender.register("cut", 6)
    receiver.register("cut", sender.info(6))
    until(lambda: receiver.history("cut"), sender, receiver)
    until(lambda: all(b'"cut"' in path.read_bytes() for path in tmp_path.iterdir()))
    sender.kill()
    endings("cut", receiver)
    receiver.close()
    found = report()
    assert [file["closed"] for file in found["files"]] == [True, True, False, False]
    assert [
        [(side["state"], side["moved_bytes"]) for side in each["sides"]] for each in found["requests"]
    ] == [
        [("Success", 10 * TOKEN_BYTES)] * 2,
        [("Success", 20 * TOKEN_BYTES)] * 2,
        [("unfinished", 0), ("Failed", 0)],
    ]


def test_an_embedding_request_is_merged_with_all_its_items(cluster, tmp_path, report):
    encoder, prefill = (
        cluster.side().start(kind, **LOCAL, trace_dir=str(tmp_path))
        for kind in ("EmbeddingSender", "EmbeddingReceiver")
    )
    prefill.register("r", [pdfsm.EmbeddingItem(encoder.info(room), 3, 4, torch.float32) for room in (1, 2)])
    for room in 1, 2:
        encoder.register(f"item{room}", room)
        encoder.send(f"item{room}", torch.ones(3, 4))
    endings("r", prefill)
    (story,) = prefill.story("r")
    prefill.close(), encoder.close()
    (request,) = report()["requests"]
    assert [side["request_id"] for side in request["sides"]] == ["item1", "item2", "r"]
    assert request["sides"][2]["phases_s"] == pytest.approx(story.phases_s, abs=2e-5)


def test_a_full_disk_costs_rows_and_no_transfer(cluster, tmp_path, report):
    def limit_files(size_bytes):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, resource.RLIM_INFINITY))

    sender, receiver = cluster.sender(SHAPE, **SERVED, trace_dir=tmp_path), cluster.receiver(SHAPE, **LOCAL)
    sender.run(keep_log)
    sender.run(lambda host: limit_files(500))
    for room in 1, 2:
        transfer(sender, receiver, f"lost{room}", room)
    until(lambda: scrape(sender)("trace_lost_rows_total"))
    assert scrape(sender)("healthy") == 1
    sender.run(lambda host: limit_files(resource.RLIM_INFINITY))
    transfer(sender, receiver, "kept", 3)
    sender.close()
    found = report()
    assert found["files"][0]["lost_rows"] > 0 and found["requests"][-1]["sides"][0]["state"] == "Success"
    (warning,) = logged(sender, "WARNING")
    assert "is losing rows" in warning


def test_a_stuck_disk_holds_up_nothing_and_memory_stays_bounded(cluster, tmp_path, report):
    def jam(host):
        host.disk, write, tracing.MAX_QUEUED_ROWS = threading.Event(), os.pwrite, 20
        os.pwrite = lambda *arguments: host.disk.wait() and write(*arguments)

    sender, receiver = cluster.side(), cluster.receiver(SHAPE, **LOCAL)
    sender.run(jam)
    sender.start("KVSender", SHAPE, **LOCAL, trace_dir=tmp_path)
    for room in range(4):
        transfer(sender, receiver, f"r{room}", room)
    assert sender.run(lambda host: len(host.endpoint._monitor._tracer.file._queue)) == [20]
    sender.run(lambda host: host.disk.set())
    sender.close()
    (file,) = report()["files"]
    assert file["closed"] and file["lost_rows"] > 40


def test_a_failed_start_says_why_and_leaves_nothing(tmp_path):
    (tmp_path / "file").touch()
    threads = set(threading.enumerate())
    with pytest.raises(OSError, match=r"cannot write a trace in .*Set trace_dir"):
        pdfsm.EmbeddingSender(pdfsm.Config(port=0, **SERVED, trace_dir=tmp_path / "file" / "traces"))
    with (
        pdfsm.BootstrapServer(pdfsm.Config(port=0)) as taken,
        pytest.raises(OSError, match="serve bootstrap"),
    ):
        pdfsm.EmbeddingSender(pdfsm.Config(port=taken.port, **SERVED, trace_dir=tmp_path))
    assert os.listdir(tmp_path) == ["file"] and set(threading.enumerate()) <= threads
