"""Caches and embeddings on a real GPU, between separately started processes."""

import dataclasses
import gc
import os
import sys
import threading

import pytest
import torch

import pdfsm
from pdfsm import BufferGroup, FailureReason
from pdfsm.transports import cuda_ipc
from pdfsm.transports.base import Handle, TransportError
from pdfsm.transports.mooncake import engine as mooncake_engine
from pdfsm.transports.setup import Setup
from tests.access import machines
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.conftest import path_params, skip_or_fail
from tests.embedding import test_transfer as embeddings
from tests.pools import attention, shuffled
from tests.tcp.test_compression import moves_fewer_bytes
from tests.transfer.test_layouts import MLA, hybrid

pytestmark = pytest.mark.gpu
SHAPE = attention(device="cuda")
HALF_A_SECOND = 1_000_000_000


@pytest.fixture(params=path_params("local", "staged", "direct", "tcp_staged"))
def path(request):
    return request.param


@pytest.fixture(params=path_params("local", "staged", "tcp_staged"))
def transport(request):
    return request.param


def virtual_memory(is_exportable=True):
    return {
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": str(int(is_exportable)),
    }


def on_gpu(shape):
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
    sender, receiver = cluster.sender(on_gpu(hybrid(4))), cluster.receiver(on_gpu(hybrid(2)))
    tables = [{"kv": shuffled(21, n), "swa": shuffled(21, n + 2), "state": [n, 9]} for n in (1, 2)]
    begin(sender, receiver, "r", 1, *tables, 41)
    succeed("r", sender, receiver)


@pytest.mark.parametrize(
    ("side", "is_exportable", "path"),
    [("sender", 1, "cuda_ipc"), ("receiver", 0, "cuda_ipc"), ("sender", 0, "device_ring")],
)
def test_expandable_segments(cluster, side, is_exportable, path):
    sides = {"sender": cluster.side(), "receiver": cluster.side()}
    sides[side].run(lambda host: os.environ.update(virtual_memory(is_exportable)))
    transfer(sides["sender"].start("KVSender", SHAPE), sides["receiver"].start("KVReceiver", SHAPE))
    [choice] = sides["receiver"].transports()[0].values()
    assert choice.path == path and ("file descriptor" in choice.why) == (path == "device_ring")


@pytest.mark.parametrize("is_virtual", [False, True])
def test_two_containers_of_a_pod_need_no_network(cluster, is_virtual):
    sender, receiver = cluster.side(), machines.in_a_container(cluster.side())
    sender.run(lambda host: os.environ.update(virtual_memory() if is_virtual else {}))
    transfer(sender.start("KVSender", SHAPE), receiver.start("KVReceiver", SHAPE))
    # Whether an IPC handle opens across process namespaces is up to the driver.
    assert paths(receiver) <= ({"cuda_ipc"} if is_virtual else {"cuda_ipc", "shared_memory"})


def test_a_mapping_that_fails_falls_back_and_says_why(cluster):
    def refuse(*_):
        raise sys.modules["pdfsm.transports.ipc_handles"].IpcUnavailable("no peer access")

    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    receiver.run(lambda host: setattr(sys.modules["pdfsm.transports.cuda_ipc"], "ImportedMemory", refuse))
    transfer(sender, receiver)
    [choice] = receiver.transports()[0].values()
    assert choice.path == "device_ring" and "no peer access" in choice.why
    sender = cluster.sender(SHAPE)
    sender.run(lambda host: setattr(sys.modules["pdfsm.transports.cuda_ipc"], "ImportedMemory", refuse))
    transfer(sender, receiver, "next", 2)
    assert paths(sender) == {"shared_memory"}


@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
def test_every_path_between_host_and_gpu(cluster, path, devices):
    if "mooncake_path" in path and not mooncake_engine.supports_cuda():
        skip_or_fail("gpu", "the direct path needs a CUDA build of Mooncake")
    shapes = [attention(device=device) for device in devices]
    sender, receiver = cluster.sender(shapes[0], **path), cluster.receiver(shapes[1], **path)
    transfer(sender, receiver, num_tokens=200, prefix_tokens=3)
    if "mooncake_path" in path:
        assert paths(receiver) == {"direct"}
    if path["transport"] == "tcp":
        assert paths(receiver) == {"tcp_staged"}


@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
def test_tcp_compresses_between_host_and_gpu(cluster, devices):
    moves_fewer_bytes(cluster, *devices)


@pytest.mark.mooncake
def test_a_ring_in_device_memory_as_on_rdma(cluster):
    """The engines use TCP, which needs a wheel with CUDA for that."""

    def keep_ring_on_device(host):
        block = sys.modules["pdfsm.transports.memory"].Block
        private = block.private
        block.private = lambda size_bytes, device, on_device=False: private(size_bytes, device, True)

    if not getattr(mooncake_engine.load(), "SUPPORT_CUDA", False):
        pytest.skip("the Mooncake wheel has no CUDA support")
    sides = {"KVSender": cluster.side(), "KVReceiver": cluster.side()}
    for kind, side in sides.items():
        side.run(keep_ring_on_device)
        side.start(kind, SHAPE, transport="mooncake", mooncake_path="staged")
    transfer(*sides.values(), num_tokens=200)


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


def hold_copies(host, on_reached=lambda: None):
    """Copies begin only once `host.go` is set."""
    copier, host.reached, host.go = (
        host.endpoint._progress.executor.copier,
        threading.Event(),
        threading.Event(),
    )
    start = copier.start

    class Held(Handle):
        poll_interval_s, copy = 0.001, None

        def __init__(self, plan):
            self.plan = plan
            if not host.reached.is_set():
                on_reached()
                host.reached.set()

        def poll(self):
            if not host.go.is_set():
                return "pending"
            self.copy = self.copy or start(self.plan)
            return self.copy.poll()

    copier.start = Held


@pytest.mark.parametrize("fault", ["abort", "kill", "freeze"])
def test_a_read_in_place_counts_only_if_the_source_was_held(cluster, fault):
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
def test_a_stop_during_a_read_is_noticed_before_any_message_says_so(cluster, aborted):
    def hold_copies_and_messages(host):
        host.unheard = []
        hold_copies(host, lambda: setattr(host.endpoint._manager, "deliver", host.unheard.append))

    def hear_again(host):
        def deliver(manager):
            del manager.deliver
            for envelope in host.unheard:
                manager.deliver(envelope)

        host.endpoint._progress.submit(deliver, host.endpoint._manager)

    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    begin(sender, receiver, "other", 2, [60], [60], 4, last=False)
    until(receiver.is_intact)
    receiver.run(hold_copies_and_messages)
    begin(sender, receiver, "r", 1, [1, 2], [3, 4], 8)
    assert receiver.run(lambda host: host.reached.wait(30)) == [True]
    sender.abort(aborted)
    endings(aborted, sender)
    receiver.run(lambda host: host.go.set())
    until(lambda: receiver.run(lambda host: not host.endpoint._progress.executor.running)[0], receiver)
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
    if source == target and transport["transport"] == "local":
        assert paths(receiver) == {"device_ring"}


@pytest.mark.parametrize("expandable", [False, True])
def test_graphs_are_captured_while_bytes_move(cluster, transport, expandable):
    """In the default mode, a forbidden call of any thread would invalidate the capture."""

    def begin_capture(host):
        host.value, host.graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
        host.value += 1
        host.capture = torch.cuda.graph(host.graph)
        host.capture.__enter__()
        host.value += 1

    def end_capture(host):
        host.capture.__exit__(None, None, None)
        host.graph.replay()
        return host.value.item()

    sender, receiver = cluster.side(), cluster.receiver(SHAPE, **transport)
    sender.run(lambda host: os.environ.update(virtual_memory(is_exportable=False) if expandable else {}))
    sender.start("KVSender", SHAPE, **transport)
    source, destination = shuffled_pair(1)
    sender.fill(source, 200, 1)
    receiver.expect(destination, 200, 1)
    for side in (sender, receiver):
        side.run(begin_capture)
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    receiver.receive("r", destination, 200)
    sender.send("r", source, 200)
    endings("r", sender, receiver)
    assert sender.run(end_capture) == receiver.run(end_capture) == [2.0]
    succeed("r", sender, receiver)


@pytest.mark.parametrize("fenced", ["before", "during"])
def test_a_ring_that_is_fenced_before_it_is_mapped_is_refused(monkeypatch, fenced):
    device = torch.device("cuda", 0)
    setup = Setup(pdfsm.Config(staging_bytes=1 << 21), False, "127.0.0.1", device, [], None, None)
    transport, imported = cuda_ipc.DeviceRingTransport(setup), cuda_ipc.ImportedMemory
    ring = transport.register()
    monkeypatch.setattr(cuda_ipc, "_own_rings", {})
    transport.connect(ring.descriptor).close()
    if fenced == "before":
        ring.fence()
    else:
        monkeypatch.setattr(cuda_ipc, "ImportedMemory", lambda *args: ring.fence() or imported(*args))
    with pytest.raises(TransportError, match="cannot be mapped"):
        transport.connect(ring.descriptor)


def test_receivers_have_unmapped_the_cache_when_close_returns(cluster):
    def free_cache(host):
        host.endpoint.close()
        before = torch.cuda.mem_get_info()[0]
        host.endpoint = host.kv = None
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0] - before

    def start(host, kind, pages):
        host.kv = torch.ones(pages, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
        host.endpoint = kind(pdfsm.KVCache.from_layers([host.kv]), pdfsm.Config(port=0))
        return getattr(host.endpoint, "port", None)

    sender, receiver = cluster.side(), cluster.side()
    [port] = sender.run(lambda host: start(host, pdfsm.KVSender, 1 << 18))
    receiver.run(lambda host: start(host, pdfsm.KVReceiver, 4))
    sender.register("r", 1)
    sender.send("r", [1], 16)
    receiver.register("r", pdfsm.BootstrapInfo("127.0.0.1", port, 1))
    receiver.receive("r", [2], 16)
    assert endings("r", sender, receiver)[1] == pdfsm.RemotePrefillDone("r")
    assert paths(receiver) == {"cuda_ipc"}
    assert sender.run(free_cache)[0] > 4 << 30, "most of the 8 GiB is free again"


def test_a_request_never_synchronises_a_stream(cluster):
    def forbid(host):
        torch.cuda.set_sync_debug_mode("error")
        driver, host.calls = sys.modules["pdfsm.kernels.cuda_driver"], set()
        library = driver._library

        class Spy:
            def __init__(self, kind):
                self.kind = kind

            def __getattr__(self, name):
                host.calls.add(name)
                return getattr(library(self.kind), name)

        driver._library = Spy

    def waits(host):
        torch.cuda.set_sync_debug_mode("default")
        return [name for name in host.calls if "Synchronize" in name], len(host.calls)

    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    transfer(sender, receiver, "warm", 2)
    source, destination = shuffled_pair(1)
    sender.fill(source, 200, 1)
    receiver.expect(destination, 200, 1)
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    for side in (sender, receiver):
        side.run(forbid)
    receiver.receive("r", destination, 200)
    sender.send("r", source, 200)
    endings("r", sender, receiver)
    [(sender_waits, _)], [(receiver_waits, calls)] = sender.run(waits), receiver.run(waits)
    assert sender_waits == receiver_waits == [] and calls
    succeed("r", sender, receiver)


def test_the_hosts_own_events_order_the_copies(cluster, path):
    """They are on other streams than the current one, which is busy for longer."""
    sender, receiver = cluster.sender(SHAPE, **path), cluster.receiver(SHAPE, **path)
    transfer(sender, receiver, "warm", 2)
    source, destination = shuffled_pair(1)
    sender.fill(source, 32, 1)
    receiver.expect(destination, 32, 1)
    sender.register("r", 1)
    receiver.register("r", sender.info(1))

    def late(host, call, pages, work):
        work()  # Loading a kernel for the first time would wait for the sleep.
        torch.cuda.synchronize()
        host.streams, event = (torch.cuda.Stream(), torch.cuda.Stream()), torch.cuda.Event()
        with pytest.raises(ValueError, match="has not been recorded"):
            call("r", pages, 32, ready=event)
        with torch.cuda.stream(host.streams[0]):
            work(before=lambda: torch.cuda._sleep(HALF_A_SECOND))
            event.record()
        with torch.cuda.stream(host.streams[1]):
            torch.cuda._sleep(30 * HALF_A_SECOND)
            call("r", pages, 32, ready=event)
        assert not event.query()

    def compute(host):
        right = {name: view.clone() for name, view in host.pool.bytes.items()}

        def work(before=lambda: torch.cuda._sleep(0)):
            torch._foreach_zero_(list(host.pool.bytes.values()))
            before()
            for name, view in host.pool.bytes.items():
                view.copy_(right[name])

        host.kept = right
        late(host, host.endpoint.send, source, work)

    def zero(host):
        def work(before=lambda: torch.cuda._sleep(0)):
            for _ in range(3):
                before()
            for view in host.pool.bytes.values():
                for page in destination[:8]:
                    view[page].zero_()

        late(host, host.endpoint.receive, destination, work)

    receiver.run(zero)
    sender.run(compute)
    endings("r", sender, receiver)
    assert not any(side.run(lambda host: host.streams[1].query())[0] for side in (sender, receiver))
    succeed("r", sender, receiver)
