"""Caches and embeddings on a real card, between separately started processes."""

import dataclasses
import os
import sys
import threading

import pytest
import torch

import pdfsm
from pdfsm import BufferGroup, FailureReason
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.embedding import test_transfer as embeddings
from tests.pools import attention, shuffled
from tests.transfer.test_layouts import MLA, hybrid

pytestmark = pytest.mark.gpu
SHAPE = attention(device="cuda")
HALF_A_SECOND = 1_000_000_000


def on_card(shape):
    return dataclasses.replace(shape, device="cuda")


def paths(side):
    return {choice.path for rank in side.transports() for choice in rank.values()}


def test_unequal_tp_axis_order_and_page_size_through_ipc(cluster):
    sender = cluster.sender(
        attention(page_size=16, device="cuda", axes="kv page token head dim"), 2, verify=True
    )
    receiver = cluster.receiver(attention(page_size=4, device="cuda", axes="page head token dim"))
    transfer(sender, receiver, num_tokens=101, prefix_tokens=6)
    assert paths(sender) == paths(receiver) == {"cuda_ipc"}


def test_dcp_and_recurrent_state_through_ipc(cluster):
    sender = cluster.sender(attention(device="cuda", **MLA))
    transfer(
        sender,
        cluster.receiver(attention(device="cuda", group=BufferGroup(dcp_size=2), **MLA), 2),
        num_tokens=37,
    )
    sender, receiver = cluster.sender(on_card(hybrid(4))), cluster.receiver(on_card(hybrid(2)))
    tables = [{"kv": shuffled(21, n), "swa": shuffled(21, n + 2), "state": [n, 9]} for n in (1, 2)]
    begin(sender, receiver, "r", 1, *tables, 41)
    succeed("r", sender, receiver)


@pytest.mark.parametrize("expandable", ["sender", "receiver"])
def test_expandable_segments(cluster, expandable):
    sides = {"sender": cluster.side(), "receiver": cluster.side()}
    sides[expandable].run(lambda host: os.environ.update(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"))
    transfer(sides["sender"].start("KVSender", SHAPE), sides["receiver"].start("KVReceiver", SHAPE))
    [choice] = sides["receiver"].transports()[0].values()
    if expandable == "sender":
        assert choice.path == "shared_memory" and "expandable" in choice.why
    else:
        assert choice.path == "cuda_ipc"


def test_a_mapping_that_fails_falls_back_and_says_why(cluster):
    def refuse(*_):
        raise sys.modules["pdfsm.transport.ipc_handles"].IpcUnavailable("no peer access")

    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    receiver.run(lambda host: setattr(sys.modules["pdfsm.transport.in_place"], "ImportedMemory", refuse))
    transfer(sender, receiver)
    [choice] = receiver.transports()[0].values()
    assert choice.path == "shared_memory" and "no peer access" in choice.why


@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
def test_every_path_between_host_and_card(cluster, path, devices):
    shapes = [attention(device=device) for device in devices]
    sender, receiver = cluster.sender(shapes[0], **path), cluster.receiver(shapes[1], **path)
    transfer(sender, receiver, num_tokens=200, prefix_tokens=3)
    if "mooncake_path" in path:
        assert paths(receiver) == {"direct"}


@pytest.mark.mooncake
@pytest.mark.parametrize("mooncake_path", ["staged", "direct"])
def test_registered_device_memory_as_on_rdma(cluster, mooncake_path):
    """The engines use TCP, but rings, registration and batches are those of RDMA."""
    sides = [
        make(SHAPE, transport="mooncake", mooncake_path=mooncake_path)
        for make in (cluster.sender, cluster.receiver)
    ]
    for side in sides:
        side.run(lambda host: setattr(host.endpoint._loop._world._mover.transports["mooncake"], "rdma", True))
    transfer(*sides, num_tokens=200)


def test_copies_are_ordered_after_the_work_queued_on_both_streams(cluster, path):
    sender, receiver = cluster.sender(SHAPE, **path), cluster.receiver(SHAPE, **path)
    transfer(sender, receiver, "warm", 2)
    source, destination = shuffled_pair(1)
    sender.fill(source, 32, 1)
    receiver.expect(destination, 32, 1)
    sender.register("r", 1)
    receiver.register("r", sender.info(1))

    def compute_late(host):
        right = {name: view.clone() for name, view in host.pool.bytes.items()}
        for view in host.pool.bytes.values():
            view.zero_()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            torch.cuda._sleep(HALF_A_SECOND)
            for name, view in host.pool.bytes.items():
                view.copy_(right[name])
            host.endpoint.send("r", source, 32)
        host.kept = right
        assert not stream.query()

    def zero_late(host):
        # Loading a kernel for the first time would wait for the sleep.
        for cycles in (0, 4 * HALF_A_SECOND):
            torch.cuda._sleep(cycles)
            for view in host.pool.bytes.values():
                for page in destination[:8]:
                    view[page].zero_()
        host.endpoint.receive("r", destination, 32)
        assert not torch.cuda.current_stream().query()

    sender.run(compute_late)
    receiver.run(zero_late)
    succeed("r", sender, receiver)


def test_a_copy_does_not_wait_for_the_hosts_other_work(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    transfer(sender, receiver, "warm", 2)
    sender.register("s", 3)
    receiver.register("s", sender.info(3))
    receiver.receive("s", [5], 4)
    receiver.run(lambda host: torch.cuda._sleep(20 * HALF_A_SECOND))
    sender.send("s", [1], 4)
    assert endings("s", receiver) == [pdfsm.RemotePrefillDone("s")]
    assert receiver.run(lambda host: torch.cuda.current_stream().query()) == [False]


def test_layers_leave_under_graph_replay(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)

    def capture(host):
        host.computed = {name: view.clone() for name, view in host.pool.bytes.items()}
        host.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(host.graph):
            for layer in range(2):
                torch.cuda._sleep(HALF_A_SECOND // 20)
                for kind in "kv":
                    host.pool.bytes[f"layer{layer}.{kind}"].copy_(host.computed[f"layer{layer}.{kind}"])
                host.endpoint.step_counter.record_cache()

    def forward(host, room):
        host.pool.fill([1, 2], 8, room)
        for name, view in host.pool.bytes.items():
            host.computed[name].copy_(view)
            view.zero_()
        host.endpoint.send(f"r{room}", [1, 2], 8, ready=host.endpoint.begin_forward())
        host.graph.replay()

    sender.run(capture)
    for room in range(3):
        sender.register(f"r{room}", room)
        receiver.register(f"r{room}", sender.info(room))
        receiver.receive(f"r{room}", [7, 4], 8)
        receiver.expect([7, 4], 8, room)
        sender.run(lambda host, room=room: forward(host, room))
        succeed(f"r{room}", sender, receiver)


@pytest.mark.parametrize("fault", ["abort", "kill", "freeze"])
def test_a_read_in_place_counts_only_if_the_source_was_held(cluster, fault):
    def hold_copies(host):
        copier = host.endpoint._loop._world._mover.copier
        copy, host.reached, host.go = copier.copy, threading.Event(), threading.Event()
        copier.copy = lambda plan: (host.reached.set(), host.go.wait(), copy(plan))

    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE, peer_timeout_s=2)
    receiver.run(hold_copies)
    begin(sender, receiver, "r", 1, *shuffled_pair(1), 30)
    assert receiver.run(lambda host: host.reached.wait(30)) == [True]
    if fault == "abort":
        sender.abort("r")
        endings("r", sender)
        sender.fill(shuffled_pair(1)[0], 30, 2)
    else:
        getattr(sender, fault)()
    until(lambda: receiver.story("r")[0].state == "Draining", receiver)
    assert receiver.poll() == [] and receiver.final("r") is None, "Failed must wait for the queued copy"
    receiver.run(lambda host: host.go.set())
    assert endings("r", receiver)[0].reason in (FailureReason.PEER_ABORTED, FailureReason.PEER_LOST)
    receiver.snapshot()
    transfer(cluster.sender(SHAPE), receiver, "next", 3)


@pytest.mark.parametrize("aborted", ["r", "other"])
def test_a_halt_during_a_read_is_noticed_before_any_message_says_so(cluster, aborted):
    def hold_copies_and_messages(host):
        copier, node = host.endpoint._loop._world._mover.copier, host.endpoint._node
        copy, host.reached, host.go, host.unheard = copier.copy, threading.Event(), threading.Event(), []

        def held(plan):
            if not host.reached.is_set():
                node.deliver = lambda *message: host.unheard.append(message)
                host.reached.set()
                host.go.wait()
            copy(plan)

        copier.copy = held

    def hear_again(host):
        def deliver(node):
            del node.deliver
            for message in host.unheard:
                node.deliver(*message)

        host.endpoint._loop.submit(deliver, host.endpoint._node)

    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    begin(sender, receiver, "other", 2, [60], [60], 4, last=False)
    until(receiver.is_intact)
    receiver.run(hold_copies_and_messages)
    begin(sender, receiver, "r", 1, [1, 2], [3, 4], 8)
    assert receiver.run(lambda host: host.reached.wait(30)) == [True]
    sender.abort(aborted)
    endings(aborted, sender)
    receiver.run(lambda host: host.go.set())
    until(lambda: any(step.signal == "copied" for step in receiver.story("r")[0].steps), receiver)
    receiver.poll()
    assert receiver.final("r") is None
    receiver.run(hear_again)
    assert isinstance(endings("r", receiver)[0], pdfsm.Failed if aborted == "r" else pdfsm.RemotePrefillDone)


def test_pools_larger_than_4_gib(cluster, transport):
    pages, last = 160_000, [159_999, 3, 140_000]

    def start(host, kind):
        host.kv = torch.zeros(pages, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
        host.endpoint = kind(pdfsm.KVCache.from_layers([host.kv]), pdfsm.Config(port=0, **transport))
        return getattr(host.endpoint, "port", None)

    values = torch.randn(3, 16, 8, 128).bfloat16()
    sender, receiver = cluster.side(), cluster.side()
    [port] = sender.run(lambda host: start(host, pdfsm.KVSender))
    receiver.run(lambda host: start(host, pdfsm.KVReceiver))
    sender.run(lambda host: host.kv.index_copy_(0, torch.tensor(last).cuda(), values.cuda()).numel())
    sender.register("r", 1)
    sender.send("r", last, 48)
    receiver.register("r", pdfsm.BootstrapInfo("127.0.0.1", port, 1))
    receiver.receive("r", last[::-1], 48)
    assert endings("r", sender, receiver)[1] == pdfsm.RemotePrefillDone("r")
    [(found, count)] = receiver.run(lambda host: (host.kv[last[::-1]].cpu(), int(host.kv.count_nonzero())))
    assert torch.equal(found, values) and count == int(values.count_nonzero())


@pytest.mark.parametrize(("source", "target"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_embeddings(cluster, transport, source, target):
    encoder = cluster.side().start("EmbeddingSender", None, {"device": source}, **transport)
    receiver = cluster.side(2).start(
        "EmbeddingReceiver", None, {"device": target, "shard_rows": True}, **transport
    )
    items = [embeddings.item(encoder, 1, 301, 32, 96)]
    embeddings.watch(receiver).register("r", items)
    embeddings.encode(encoder, 1, 301, 32, 96)
    endings("r", receiver)
    embeddings.check(receiver, "r", items)
    assert receiver.run(lambda host: host.ready["r"].embeddings[0].device.type) == [target] * 2
