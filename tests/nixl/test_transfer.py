"""NIXL between real processes. pdfsm keeps UCX on the interface of `host`, which is loopback here."""

import importlib.util
import logging
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pdfsm
from pdfsm.transports.nixl import agent as nixl_agent
from pdfsm.transports.nixl import options as nixl_options
from pdfsm.transports.nixl import paths as nixl
from tests.access import machines
from tests.cluster import begin, endings, shuffled_pair, transfer, until
from tests.pools import Pool, attention

pytestmark = pytest.mark.nixl
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SHAPE = attention()
TCP = {"shared_memory": False}


def config(**options):
    return {"transport": "nixl", "transport_options": options}


def choices(side):
    return [choice for each in side.transports() for choice in each.values()]


def long_runs(device="cpu"):
    """A page of one buffer is just long enough to be read."""
    return attention(1, 16, 16, device, heads=8, dim=128 if device == "cpu" else 4096)


def count_agents(host):
    start, host.agents = nixl_agent.Agent.__init__, 0

    def counting(*arguments):
        host.agents += 1
        start(*arguments)

    nixl_agent.Agent.__init__ = counting


@pytest.mark.parametrize("device", DEVICES)
def test_long_runs_are_read_and_short_ones_staged_with_no_agent_per_peer(cluster, device):
    sender, shape = cluster.side(), long_runs(device)
    sender.run(count_agents)
    sender.start("KVSender", shape, **config())
    agents = sender.run(lambda host: host.agents)
    carrier = "CMA" if device == "cpu" else "CUDA IPC"
    for room, (ranks, path) in enumerate([(1, "read"), (2, "staged")], 1):
        receiver = cluster.receiver(shape, ranks, **config())
        transfer(sender, receiver, path, room, num_tokens=70, prefix_tokens=3, pages=16)
        assert [(each.name, each.path) for each in choices(receiver)] == [("nixl", path)] * ranks
        assert choices(receiver)[0].carrier == carrier
    assert "too short" in choices(receiver)[0].why
    assert sender.run(lambda host: host.agents) == agents

    def idle_share(_):
        before = time.process_time()
        time.sleep(0.5)
        return (time.process_time() - before) / 0.5

    assert sender.run(idle_share)[0] < 0.2 and max(receiver.run(idle_share)) < 0.2


@pytest.mark.parametrize(
    ("device", "options", "path"),
    [
        ("cpu", TCP, "staged"),
        ("cpu", {"mode": "write"}, "write"),
        pytest.param("cuda", TCP, "staged", marks=pytest.mark.gpu),
    ],
)
def test_over_tcp_nothing_is_read(cluster, device, options, path):
    shape = long_runs(device)
    sender, receiver = (
        cluster.sender(shape, **config(**options)),
        cluster.receiver(shape, **config(**options)),
    )
    before = loopback_bytes()
    transfer(sender, receiver, num_tokens=256, pages=16)
    assert loopback_bytes() - before > 1 << 20
    (choice,) = choices(receiver)
    assert (choice.path, choice.carrier) == (path, "TCP")


def loopback_bytes():
    with open("/proc/net/dev") as table:
        return next(int(line.split()[1]) for line in table if line.split()[0] == "lo:")


def test_a_read_that_ucx_would_emulate_falls_back(cluster):
    """As where a ptrace policy forbids CMA: pdfsm expects it, and UCX has only TCP."""

    def lose_cma(_):
        os.environ["UCX_TLS"] = "^cma"
        nixl_options._allows = lambda *names: True

    sender, receiver = cluster.side(), cluster.side()
    for side, kind in ((sender, "KVSender"), (receiver, "KVReceiver")):
        side.run(lose_cma)
        side.start(kind, long_runs(), **config())
    transfer(sender, receiver, pages=16)
    (choice,) = choices(receiver)
    assert choice.path == "staged" and "neither RDMA, CMA nor CUDA IPC" in choice.why


@pytest.mark.parametrize("device", DEVICES)
def test_embeddings_are_staged_whatever_the_mode(cluster, device):
    encoder, prefill = (
        cluster.side().start(kind, options={"device": device}, **config(mode="read"))
        for kind in ("EmbeddingSender", "EmbeddingReceiver")
    )
    sent = torch.randn(300, 64, generator=torch.Generator().manual_seed(0))
    encoder.register("r", 1)
    encoder.send("r", sent)
    prefill.register("r", [pdfsm.EmbeddingItem(encoder.info(1), 300, 64, torch.float32)])

    def arrived(host):
        events = host.endpoint.poll()
        return [each.embeddings[0].cpu() for each in events if isinstance(each, pdfsm.EmbeddingsReady)]

    assert torch.equal(until(lambda: prefill.run(arrived)[0], encoder)[0], sent)
    assert choices(prefill)[0].path == "staged"


def test_a_write_to_a_frozen_peer_is_stopped_while_another_peer_is_served(cluster):
    sender, options = cluster.side(), config(**TCP)
    sender.run(count_agents)
    sender.start("KVSender", SHAPE, peer_timeout_s=3, **options)
    (agents,) = sender.run(lambda host: host.agents)
    frozen, healthy = cluster.receiver(SHAPE, **options), cluster.receiver(SHAPE, **options)
    transfer(sender, healthy, "before", 1)

    def freeze_it_before_the_write(host, pid=frozen.ranks[0].process.pid):
        submit = nixl._Connection.submit

        def once(*arguments):
            nixl._Connection.submit, host.has_frozen = submit, True
            os.kill(pid, signal.SIGSTOP)
            return submit(*arguments)

        nixl._Connection.submit, host.has_frozen = once, False

    sender.run(freeze_it_before_the_write)
    source, destination = shuffled_pair(2)
    sender.register("stuck", 2)
    frozen.register("stuck", sender.info(2))
    frozen.receive("stuck", destination, 30)
    sender.send("stuck", source, 30)
    until(lambda: sender.run(lambda host: host.has_frozen)[0], sender)
    transfer(sender, healthy, "meanwhile", 3)
    assert endings("stuck", sender)[0].reason is pdfsm.FailureReason.PEER_LOST
    until(lambda: sender.run(lambda host: host.agents) == [agents + 1], sender)
    transfer(sender, healthy, "after", 4)


def test_different_modes_fail_the_request_with_the_cause(cluster):
    sender = cluster.sender(SHAPE, **config(mode="write"))
    receiver = cluster.receiver(SHAPE, **config(mode="staged"))
    begin(sender, receiver, "r", 1, *shuffled_pair(1), 30)
    assert "on the sender the mode is 'write'" in endings("r", receiver)[0].detail


def test_ucx_listens_only_on_the_interface_of_the_host_and_leaves_logging_alone(cluster):
    def listening(_):
        sockets = {os.readlink(each.path) for each in os.scandir("/proc/self/fd")}
        with open("/proc/net/tcp") as table:
            rows = [line.split() for line in table]
        return [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]

    receiver = cluster.receiver(SHAPE, **config())
    (addresses,) = receiver.run(listening)
    assert len(addresses) > 1 and set(addresses) == {"0100007F"}
    assert receiver.run(lambda _: logging.raiseExceptions) == [True]


@pytest.mark.parametrize("namespace", [None, "pid", "ipc"])
def test_the_carrier_is_what_carries_the_bytes_between_containers(cluster, namespace):
    sender, shape = cluster.side(), long_runs()
    machines.need_namespaces(sender)  # So that loopback counts nothing else.
    receiver = machines.join(cluster.side(), sender)
    if namespace:
        machines.in_a_container(receiver, {"pid": machines.PID, "ipc": machines.IPC}[namespace])
    sender.start("KVSender", shape, **config(mode="staged"))
    receiver.start("KVReceiver", shape, **config(mode="staged"))
    transfer(sender, receiver, num_tokens=256, pages=16)
    carrier = "TCP" if sender.run(lambda _: loopback_bytes())[0] > 1 << 20 else "CMA"
    assert [each.carrier for side in (sender, receiver) for each in choices(side)] == [carrier] * 2
    assert carrier == ("TCP" if namespace else "CMA")


def test_threads_may_make_a_process_s_first_endpoints_at_once(cluster):
    def start_all(_):
        def start(_):
            barrier.wait()
            return pdfsm.KVReceiver(cache, pdfsm.Config(**config())).close()

        def slowly(spec):  # Whatever the machine, every thread gets here unless it is kept out.
            time.sleep(0.2)
            loads.append(spec.name)
            return load(spec)

        cache, barrier, loads = Pool(SHAPE).cache, threading.Barrier(3), []
        load, importlib.util.module_from_spec = importlib.util.module_from_spec, slowly
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(start, range(3))), len(loads)

    assert cluster.side().run(start_all) == [([[]] * 3, 1)]
