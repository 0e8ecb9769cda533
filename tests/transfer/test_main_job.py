"""KV cache moves between real processes, and every value is checked."""

import os
import socket

import pytest

import pdfsm
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.conftest import path_name
from tests.pools import attention

SHAPE = attention()
TOKEN = pdfsm.FirstToken(
    7,
    logprob=-0.1,
    top_logprobs=[(7, -0.1), (9, -2.5)],
    spec_candidates=[3, 4],
    cached_tokens=8,
    extra=b"\0\xff" * 999,
)


@pytest.mark.parametrize("ranks", [1, 2])
def test_whole_request_prefix_hit_and_full_hit(cluster, path, ranks):
    sender, receiver = cluster.sender(SHAPE, ranks, **path), cluster.receiver(SHAPE, ranks, **path)
    assert transfer(sender, receiver, "whole", 1, 61, first_token=TOKEN).first_token == TOKEN
    assert transfer(sender, receiver, "pages", 2, 61, prefix_tokens=16).first_token is None
    transfer(sender, receiver, "inside a page", 3, 61, prefix_tokens=18)
    before = receiver.stats()
    assert (
        transfer(sender, receiver, "full hit", 4, 61, prefix_tokens=61, first_token=TOKEN).first_token
        == TOKEN
    )
    assert receiver.stats() == before
    assert sum(each.bytes_moved for each in before) == (61 + 45 + 43) * 4 * 4 * 8 * 2
    assert {choice.path for rank in receiver.transports() for choice in rank.values()} == {path_name(path)}


@pytest.mark.parametrize("ranks", [1, 2])
def test_bytes_arrive_while_neither_side_polls(cluster, path, ranks):
    small_ring = {**path, "staging_bytes": 4096}
    sender, receiver = (
        cluster.sender(SHAPE, ranks, **small_ring),
        cluster.receiver(SHAPE, ranks, **small_ring),
    )
    begin(sender, receiver, "r", 1, *shuffled_pair(1), 200)
    until(receiver.is_intact)
    succeed("r", sender, receiver)


def test_chunks_move_as_they_are_handed_over(cluster, path):
    sender, receiver = cluster.sender(SHAPE, 2, **path), cluster.receiver(SHAPE, 2, **path)
    source, destination = shuffled_pair(1)
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    receiver.receive("r", destination, 50, prefix_tokens=8)
    for start, stop in [(0, 5), (5, 19), (19, 19), (19, 50)]:
        sender.fill(source, stop, 1, start)
        sender.send("r", source, stop, last=stop == 50)
        receiver.expect(destination, stop, 1, 8)
        until(receiver.is_intact)
    succeed("r", sender, receiver)


def test_data_parallel_groups_serve_their_own_rooms(cluster, path):
    first = cluster.sender(SHAPE, 2, dp_size=2, **path)
    second = cluster.sender(SHAPE, 2, dp_size=2, dp_rank=1, bootstrap=("127.0.0.1", first.port), **path)
    receivers = [cluster.receiver(SHAPE, ranks, **path) for ranks in (2, 1)]
    assert second.port == first.port
    for room in range(4):
        transfer((first, second)[room % 2], receivers[room // 2], f"r{room}", room)
    source, destination = shuffled_pair(9)
    second.fill(source, 10, 9)
    receivers[0].expect(destination, 10, 9)
    second.register("chosen", 8)
    second.send("chosen", source, 10)
    receivers[0].register("chosen", first.info(8, dp_rank=1))
    receivers[0].receive("chosen", destination, 10)
    succeed("chosen", second, receivers[0])
    receivers[1].register("beyond", first.info(8, dp_rank=2))
    assert "dp_size 2" in endings("beyond", receivers[1])[0].detail


def test_many_requests_between_many_peers(cluster, path):
    senders = [cluster.sender(SHAPE, **path) for _ in range(2)]
    receivers = [cluster.receiver(SHAPE, **path) for _ in range(2)]
    source, destination = shuffled_pair(1)
    pairs = {f"r{n}": (senders[n % 2], receivers[n // 2 % 2]) for n in range(16)}
    for n, (name, pair) in enumerate(pairs.items()):
        begin(*pair, name, n, source[4 * n : 4 * n + 4], destination[4 * n : 4 * n + 4], 13 + n % 4)
    until(
        lambda: all(side.final(name) for name, pair in pairs.items() for side in pair), *senders, *receivers
    )
    for name, pair in pairs.items():
        succeed(name, *pair)


def test_bootstrapped_means_reachable_and_destination_known(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.receiver(SHAPE)
    receiver.register("r", sender.info(1))
    until(lambda: receiver.events == [pdfsm.Bootstrapped("r")], receiver)
    sender.register("r", 1)
    until(lambda: "destination" in sender.story("r")[0].waiting_for, sender)
    assert sender.poll() == sender.events == []
    receiver.receive("r", [1], 3)
    until(lambda: sender.events == [pdfsm.Bootstrapped("r")], sender)


@pytest.mark.parametrize("aborter", [0, 1], ids=["sender", "receiver"])
def test_abort_on_one_rank_reaches_everyone_with_its_detail(cluster, aborter):
    sides = cluster.sender(SHAPE, 2), cluster.receiver(SHAPE, 2)
    sides[0].register("r", 1)
    sides[1].register("r", sides[0].info(1))
    sides[aborter].only(1).abort("r", "the client left \N{SNOWMAN} \udc80")
    events = endings("r", *sides)
    assert events[aborter].reason is pdfsm.FailureReason.ABORTED
    assert events[1 - aborter].reason is pdfsm.FailureReason.PEER_ABORTED
    assert all("the client left \N{SNOWMAN}" in event.detail for event in events)
    transfer(*sides, "again", 1)


def test_the_receiver_may_come_before_the_sender_has_started(cluster):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    receiver = cluster.receiver(SHAPE)
    receiver.register("r", pdfsm.BootstrapInfo("localhost", port, 1))
    receiver.receive("r", [5, 2], 7)
    receiver.expect([5, 2], 7, 1)
    until(lambda: "refused" in receiver.story("r")[0].waiting_for, receiver)
    sender = cluster.sender(SHAPE, port=port)
    sender.fill([0, 1], 7, 1)
    sender.register("r", 1)
    sender.send("r", [0, 1], 7)
    succeed("r", sender, receiver)


def test_ipv6(cluster, transport):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    transfer(
        cluster.sender(SHAPE, host="::1", **transport), cluster.receiver(SHAPE, host="[::1]", **transport)
    )


def test_proxy_variables_do_not_apply(cluster, transport):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        names = ["http_proxy", "HTTP_PROXY", "https_proxy", "all_proxy", "ALL_PROXY"]
        sides = cluster.side(), cluster.side()
        for side in sides:
            side.run(lambda host: os.environ.update(dict.fromkeys(names, url), no_proxy="", NO_PROXY=""))
        transfer(
            sides[0].start("KVSender", SHAPE, **transport), sides[1].start("KVReceiver", SHAPE, **transport)
        )
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_the_sender_may_close_before_the_receiver_has_polled(cluster, transport):
    sender, receiver = cluster.sender(SHAPE, **transport), cluster.receiver(SHAPE, **transport)
    begin(sender, receiver, "r", 1, *shuffled_pair(1), 30)
    assert endings("r", sender) == [pdfsm.Succeeded("r")]
    assert sender.close() == [[]]
    until(lambda: not receiver.stats()[0].peers)
    assert endings("r", receiver) == [pdfsm.RemotePrefillDone("r")]
    assert receiver.is_intact()


def test_wait_returns_for_another_endpoint_of_the_group_and_for_a_rank_that_closes(cluster):
    def start(host):
        host.other = pdfsm.EmbeddingReceiver(None, host.group)
        host.endpoint.register("r", 1)

    def abort_and_poll(host):
        if host.rank == 1:
            host.endpoint.abort("r")
        while True:
            assert host.rank == 1 or host.other.wait(30)
            host.other.poll()
            if events := host.endpoint.poll():
                return events

    def close_or_wait(host):
        if host.rank == 1:
            return host.endpoint.close()
        while host.endpoint.stats().in_flight:
            assert host.endpoint.wait(30)
            events = host.endpoint.poll()
        return events

    sender = cluster.sender(SHAPE, 2)
    sender.run(start)
    assert {event.reason for [event] in sender.run(abort_and_poll)} == {pdfsm.FailureReason.ABORTED}
    sender.register("s", 2)
    assert [event.reason.name for [event] in sender.run(close_or_wait)] == ["GROUP_FAILED", "CLOSED"]
