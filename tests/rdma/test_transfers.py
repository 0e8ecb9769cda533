"""Real verbs between two processes. The cards' counters show what carried the bytes."""

import os
import warnings

import pytest
import torch

import pdfsm
from pdfsm.doctor import rdma
from pdfsm.transports import rdma_cards
from pdfsm.transports.mooncake import rdma as mooncake_rdma
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.faults import planted
from tests.pools import attention
from tests.rdma import soft_roce
from tests.rdma.soft_roce import SHAPE, packets_held, start_receiver, start_sender

pytestmark = soft_roce.IN_THE_GUEST
# Runs of 32 KiB and of 8 KiB. Either way, a request of 768 tokens is 6 MiB.
NUM_TOKENS, SIZE_BYTES = 768, 6 << 20
LONG_RUNS = attention(page_size=16, heads=8, dim=128)
SHORT_RUNS = attention(page_size=4, pages=256, heads=8, dim=128)


@pytest.mark.parametrize(
    ("setting", "shape", "path"),
    [
        ("staged", LONG_RUNS, "staged"),
        ("direct", SHORT_RUNS, "direct"),
        ("auto", LONG_RUNS, "direct"),
        ("auto", SHORT_RUNS, "staged"),
    ],
    ids=["staged", "direct", "auto, long runs", "auto, short runs"],
)
def test_rdma_carries_the_bytes(cluster, setting, shape, path):
    sender = start_sender(cluster.side(), LONG_RUNS)
    receiver = start_receiver(cluster.side(), shape, mooncake_path=setting)
    packets, tcp_bytes = soft_roce.packets_received(), soft_roce.tcp_bytes()
    source, destination = shuffled_pair(1)[0], shuffled_pair(1, shape.pages)[1]
    begin(sender, receiver, "r", 1, source, destination, NUM_TOKENS)
    succeed("r", sender, receiver)
    packets, tcp_bytes = soft_roce.packets_received() - packets, soft_roce.tcp_bytes() - tcp_bytes
    print(f"{SIZE_BYTES} bytes, {path}: {packets} RDMA packets, and {tcp_bytes} bytes of TCP")
    assert packets >= SIZE_BYTES // 4096 and tcp_bytes < SIZE_BYTES // 20
    for side in sender, receiver:
        (choice,) = side.transports()[0].values()
        assert (choice.name, choice.path, choice.carrier) == (
            "mooncake",
            path,
            "RDMA",
        ) and "RDMA" in choice.why


def test_more_runs_than_a_write_submits_at_once(cluster):
    shape = attention(page_size=1, pages=6000, heads=1, dim=32)
    sender = start_sender(cluster.side(), shape)
    receiver = start_receiver(cluster.side(), shape, mooncake_path="direct")
    transfer(sender, receiver, num_tokens=5000, pages=6000)


@pytest.mark.parametrize("path", ["staged", "direct"])
def test_several_writes_are_in_flight(cluster, path):
    def batches(host):
        with host.endpoint._progress.lock:
            (remote,) = planted.executor(host).remotes.values()
            return len(getattr(remote.connection, "inner", remote.connection).batches)

    sender, receiver = start_sender(cluster.side()), start_receiver(cluster.side(), mooncake_path=path)
    transfer(sender, receiver, "first", 9)
    source, destination = shuffled_pair(1)
    with packets_held(then="lost"):
        for room in 1, 2, 3:
            begin(sender, receiver, str(room), room, source[2 * room :], destination[2 * room :], 32)
            until(lambda room=room: sender.run(batches) == [room], sender, receiver)


def test_a_sender_registers_at_start_up_and_for_no_peer(cluster):
    sender = start_sender(cluster.side())
    regions = soft_roce.registered()
    assert len(regions) == len(SHAPE.buffers) + 1
    threads = []
    for room, path in enumerate(["direct", "direct", "staged", "direct"], 1):
        transfer(sender, start_receiver(cluster.side(), mooncake_path=path), str(room), room)
        threads.append(sender.run(planted.footprint)[0][0])
    assert soft_roce.registered() == regions and threads[-1] <= threads[0] + 1
    sender.close()
    until(lambda: not soft_roce.registered())


def test_a_cache_that_cannot_be_registered_is_staged_unless_direct_was_asked_for(cluster):
    def limit(host):
        real = mooncake_rdma.Engine.register
        # An address that nothing is mapped at.
        mooncake_rdma.Engine.register = lambda engine, ranges: real(
            engine, [(1 << 30, 4096)] if ranges[1:] else ranges
        )

    sender, receiver = cluster.side(), start_receiver(cluster.side(), mooncake_path="direct")
    sender.run(limit)
    with pytest.raises(Exception, match="refused to register"):
        start_sender(sender, mooncake_path="direct")
    transfer(start_sender(sender), receiver)
    (choice,) = receiver.transports()[0].values()
    assert choice.path == "staged" and "on the sender Mooncake refused to register" in choice.why


def test_auto_takes_both_cards_and_ipv6_works(cluster):
    config = {"rdma_device": "auto", "host": "::1"}
    sender, receiver = start_sender(cluster.side(), **config), start_receiver(cluster.side(), **config)
    assert sender.run(lambda host: rdma_cards.choose("auto", torch.device("cpu"))) == [["rxe0", "rxe1"]]
    transfer(sender, receiver, num_tokens=1024)


@pytest.mark.parametrize("with_rdma", ["sender", "receiver"])
def test_rdma_on_one_side_only_is_named(cluster, with_rdma):
    sender = start_sender(cluster.side(), rdma_device="rxe0" if with_rdma == "sender" else None)
    receiver = start_receiver(cluster.side(), rdma_device="rxe1" if with_rdma == "receiver" else None)
    begin(sender, receiver, "r", 1, *shuffled_pair(1), 30)
    uses = "RDMA and the receiver TCP" if with_rdma == "sender" else "TCP and the receiver RDMA"
    for event in endings("r", sender, receiver):
        assert event.reason is pdfsm.FailureReason.TRANSPORT_ERROR
        assert f"the sender uses {uses}: set rdma_device on both sides or on neither" in event.detail


def test_tcp_beside_usable_cards_warns_once(cluster):
    def start_two(host):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for kind in "KVSender", "KVReceiver":
                host.start(kind, SHAPE, {**soft_roce.CONFIG, "port": 0}, {})
                host.endpoint.close()
        return [str(each.message) for each in caught if "RDMA" in str(each.message)]

    ((text,),) = cluster.side().run(start_two)
    assert "uses TCP" in text and "rxe0, rxe1" in text


@pytest.fixture(params=["lacks its device node", "has port 1 DOWN"])
def broken_card(request):
    node = "/dev/infiniband/uverbs0"
    if "node" in request.param:
        os.rename(node, f"{node}.away")
        yield request.param
        os.rename(f"{node}.away", node)
    else:
        soft_roce.run("ip link add spare type veth peer name spare_end")
        soft_roce.run("rdma link add rxe2 type rxe netdev spare")
        yield request.param
        soft_roce.run("rdma link delete rxe2")
        soft_roce.run("ip link delete spare")


def test_a_card_that_sysfs_lists_but_that_cannot_be_used_is_refused(cluster, broken_card):
    name, side = "rxe0" if "node" in broken_card else "rxe2", cluster.side()
    with pytest.raises(ValueError, match=f"'{name}' {broken_card}"):
        start_sender(side, rdma_device=name)
    warned = side.run(lambda host: [each.text for each in rdma.check_rdma() if each.status != "ok"])[0]
    assert len(warned) == 1 and warned[0].startswith(f"{name} {broken_card}")
    # Should sysfs hide the trouble, the engine is seen to have left the card out.
    side.run(lambda host: setattr(rdma_cards, "_trouble", lambda *_: ("", "")))
    for names in name, f"rxe1,{name}":
        with pytest.raises(Exception, match="Mooncake cannot use all of rdma_device"):
            start_sender(side, rdma_device=names)
