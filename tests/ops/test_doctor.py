import importlib.util
import json
import os
import resource
import socket
import subprocess

import pytest
import torch

import pdfsm
from pdfsm.cli import main
from pdfsm.doctor import access, memory, network, rdma
from pdfsm.doctor import sender as sender_checks
from pdfsm.net import bootstrap_client
from pdfsm.transports.mooncake import engine as mooncake_engine
from pdfsm.transports.mooncake import ports as mooncake_ports
from tests.cluster import transfer, until
from tests.faults.planted import freeze
from tests.ops.probes import LOCAL, SHAPE, get
from tests.pools import attention
from tests.rdma.sysfs import NO_GID, add_card, write


def troubles(findings):
    """Each as one line, with its cure."""
    found = [each for each in findings if each.status != "ok"]
    assert all(each.cure for each in found)
    return [f"{each.status} {each.topic}: {each.text} -> {each.cure}" for each in found]


def examine(port):
    return troubles(sender_checks.check_sender(("127.0.0.1", port), pdfsm.Config()))


def test_a_healthy_sender_with_a_secret(cluster, monkeypatch, capsys):
    sender = cluster.sender(SHAPE, 2, **LOCAL, host="::1", secret="s3cret")
    until(lambda: get(sender.port, "/health", "::1")[0] == 200)
    monkeypatch.setenv("PDFSM_SECRET", "s3cret")
    assert main(["doctor", f"[::1]:{sender.port}", "--json"]) == 0
    output = capsys.readouterr().out
    report = json.loads(output)
    good = [(each["topic"], each["text"]) for each in report["findings"] if each["status"] == "ok"]
    assert report["ok"] and "s3cret" not in output
    topics = ["shared memory", "bootstrap", "version", "health", "ranks", "ranks"]
    topics += [*["way back", "data plane"] * 2, "layout"]
    assert [topic for topic, _ in good][-len(topics) :] == topics
    assert good[-1][1] == "'kv': 2 layers, 64 pages of 4 tokens, 4 buffers of 4 heads x 8 torch.float16"
    for wrong in {}, {"PDFSM_SECRET": "other"}:
        monkeypatch.delenv("PDFSM_SECRET", raising=False)
        for name, value in wrong.items():
            monkeypatch.setenv(name, value)
        assert main(["doctor", f"http://[::1]:{sender.port}/"]) == 1
        assert "Cure: set PDFSM_SECRET" in capsys.readouterr().out
    assert [(each.peers, each.dropped_messages) for each in sender.stats()] == [(0, 0)] * 2
    transfer(sender, cluster.receiver(SHAPE, **LOCAL, host="::1", secret="s3cret"))


def test_missing_different_frozen_and_dead_ranks(cluster, monkeypatch):
    first = cluster.sender(SHAPE, **LOCAL, dp_size=2)
    health, ranks = examine(first.port)
    assert "rank 0 of DP group 1 is not registered" in health and "DP groups [1] have not" in ranks
    joining = {"dp_size": 2, "dp_rank": 1, "bootstrap": ("127.0.0.1", first.port)}
    second = cluster.sender(attention(dim=16), **LOCAL, **joining)
    until(lambda: get(first.port, "/health")[0] == 200)
    (layout,) = examine(first.port)
    assert layout.startswith("problem layout: a receiver like DP group 0 cannot use DP group 1")
    monkeypatch.setattr(sender_checks, "_TIMEOUT_S", 0.3)
    for harm, symptom in (freeze, "timed out"), (lambda side: side.kill(), "refused"):
        harm(second)
        (line,) = [line for line in examine(first.port) if "rank 0 of DP group 1 at" in line]
        assert "does not answer" in line and symptom in line


def test_ports_that_are_no_usable_sender(cluster, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "cannot be reached" in examine(unused.getsockname()[1])[0]
    with pdfsm.BootstrapServer(pdfsm.Config(port=0)) as empty:
        assert "start the sender's ranks" in examine(empty.port)[0]
    sender = cluster.sender(SHAPE, **LOCAL, metrics_port=0)
    assert "name the sender's Config.port" in examine(*sender.run(lambda host: host.endpoint.metrics_port))[0]
    monkeypatch.setattr(bootstrap_client, "ROUTES_VERSION", 99)
    (line,) = examine(sender.port)
    assert "and this side 99" in line and line.endswith("install the same release of pdfsm on both sides")


@pytest.mark.parametrize("address", ["127.0.0.1", "::1:8998", "127.0.0.1:0", "127.0.0.1:65536", ":8998", ""])
def test_a_bad_address_is_a_usage_error(address, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", address])
    assert "is no address like" in capsys.readouterr().err


@pytest.mark.mooncake
def test_mooncake_as_installed_and_as_broken(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert [(each.topic, each.status) for each in network.check_mooncake()] == [
        ("mooncake", "ok"),
        ("libraries", "ok"),
    ]
    listing = "libnuma.so.1 => not found\nlibcudart.so.12 => not found\nlibc.so.6 => /lib/libc.so.6 (0x1)"
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 0, listing))
    monkeypatch.setattr(mooncake_engine, "installed_wheels", lambda: {"one": "0.3.13", "two": "0.3.13"})
    monkeypatch.setenv("MC_TCP_PROTO", "1")
    both, harmful, numa, cuda = troubles(network.check_mooncake())
    assert "pip uninstall one two" in both and harmful.endswith("writes -> unset it")
    assert numa.endswith("apt-get install libnuma1") and "libcudart" in cuda


def test_no_mooncake_is_only_a_warning(monkeypatch):
    monkeypatch.setattr(mooncake_engine, "installed_wheels", dict)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    (line,) = troubles(network.check_mooncake())
    assert line.startswith("warning") and "pdfsm[cpu]" in line


def test_what_an_operator_gets_wrong_about_rdma(tmp_path, monkeypatch):
    faults = {}, {"state": "1: DOWN"}, {"node": False}, {"gid": NO_GID}, {}
    for number, fault in enumerate(faults):
        add_card(tmp_path, f"mlx5_{number}", **fault)
    monkeypatch.setattr(rdma, "_driven_cards", lambda: {"mlx5_0"})
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("MC_FORCE_TCP", "1")
    findings = list(rdma.check_rdma(tmp_path))
    assert findings[0].text == "mlx5_0 is usable: Ethernet, 400 Gb/sec"
    down, node, gid, driver, locked, gpu, forced = troubles(findings)
    assert "mlx5_1 has port 1 DOWN" in down and "uverbs2" in node and "mlx5_3 has no GID" in gid
    assert "no driver for mlx5_4" in driver and "65,536" in locked and "ulimit -l" in locked
    assert "modprobe nvidia_peermem" in gpu and "unset MC_FORCE_TCP" in forced
    write(tmp_path / "sys/module/nvidia_peermem/version", "1")
    write(tmp_path / "proc/self/status", "CapEff:\t0000000000004000")
    assert troubles(rdma.check_rdma(tmp_path)) == [down, node, gid, driver, forced]


@pytest.mark.mooncake
def test_a_mooncake_build_that_does_not_fit_a_gpu_cache(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(mooncake_engine, "supports_cuda", lambda: False)
    (line,) = troubles(network.check_mooncake())
    assert "cannot register a GPU cache" in line and line.endswith("pdfsm[cuda13]")


def test_who_is_served_and_how_many(monkeypatch):
    assert "only this user" in next(access.check_access(pdfsm.Config())).text
    assert "know the secret" in next(access.check_access(pdfsm.Config(secret="s3cret"))).text
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    anyone, files = troubles(access.check_access(pdfsm.Config(insecure=True)))
    assert "anyone who reaches" in anyone and "PDFSM_SECRET" in anyone
    assert "1,024 open files" in files and "max_peers=512" in files and "ulimit -n" in files
    assert not troubles(access.check_access(pdfsm.Config(max_peers=8)))


def test_a_kernel_that_cannot_seal_mooncake_s_port(tmp_path, monkeypatch):
    add_card(tmp_path, "mlx5_0")
    monkeypatch.setattr(mooncake_ports, "_TCP_MD5SIG_EXT", 999)
    assert any("no TCP_MD5SIG" in line for line in troubles(rdma.check_rdma(tmp_path)))


def test_shared_memory_that_is_forbidden(monkeypatch):
    def forbidden(_name):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "memfd_create", forbidden)
    (line,) = troubles(memory.check_shared_memory())
    assert line.startswith("problem") and "not permitted" in line


@pytest.mark.gpu
def test_cuda_ipc_between_two_processes():
    assert [(each.topic, each.status) for each in memory.check_cuda()] == [("cuda", "ok"), ("cuda ipc", "ok")]
