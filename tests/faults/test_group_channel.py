"""The ranks' own connections: apart from the host's group, and safe from pauses and interrupts."""

import datetime
import itertools
import os
import socket
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import pdfsm
from pdfsm import _ports
from pdfsm.access.policy import Access
from pdfsm.net.group import Group, GroupError
from pdfsm.net.status_server import StatusServer
from pdfsm.runtime.group_sync import GroupSync
from tests.access.loopback import http_request
from tests.cluster import until
from tests.faults import planted
from tests.pools import attention

SHAPE = attention()


@pytest.fixture(params=["one machine", "several machines"])
def ranks(request, cluster):
    def start(count=2):
        side = cluster.side(count)
        if request.param == "several machines":
            side.run(planted.take_the_socket_doorbell)
        return side

    return start


def host_sum(host):
    value = torch.tensor([10 ** (host.rank + 1)])
    dist.all_reduce(value, group=host.group, async_op=True).wait(datetime.timedelta(seconds=10))
    return value.item()


def test_the_host_s_collectives_may_come_anywhere_between_polls(ranks):
    def serve(host):
        sums = []
        for step in range(6):
            if step == 3:
                host.endpoint.register("r", 1)
                host.endpoint.abort("r")
            if host.rank and step < 3:  # The poll that exchanges votes waits for all ranks.
                sums.append(host_sum(host))
            host.endpoint.poll()
            if not host.rank and step < 3:
                sums.append(host_sum(host))
        if host.rank:
            host.endpoint.poll()
        healthy = host.endpoint.stats().healthy
        host.endpoint.close()
        return healthy, [*sums, host_sum(host)]

    assert ranks().start("KVSender", SHAPE).run(serve) == [(True, [110] * 4)] * 2


def test_a_rank_may_stay_a_poll_ahead_for_longer_than_the_timeout(ranks):
    side = ranks().start("KVSender", SHAPE, group_timeout_s=1)
    side.only(0).poll()
    time.sleep(1.5)
    side.only(1).poll()
    assert [side.poll() for _ in range(3)] == [[]] * 3
    assert all(each.healthy for each in side.stats()) and side.run(host_sum) == [110, 110]


@pytest.mark.parametrize("waits_in", ["doorbell", "exchange"])
def test_a_rank_s_own_pause_does_not_count_against_the_others(ranks, waits_in):
    side = ranks().start("KVSender", SHAPE, group_timeout_s=2)
    first, second = side.only(0), side.only(1)
    if waits_in == "exchange":
        side.register("r", 1)
        side.abort("r")
        side.poll()
    else:
        first.poll()
    first.ranks[0].submit(lambda host: host.endpoint.poll())
    assert not first.ranks[0].pipe.poll(0.3), "it waits for the second rank"
    planted.freeze(first)
    time.sleep(2.2)
    first.thaw()
    time.sleep(0.2)
    second.poll()
    assert first.ranks[0].outcome()[1] is None and first.stats()[0].healthy


@pytest.mark.parametrize("fault", ["kill", "close"])
def test_a_rank_that_is_gone_is_noticed_long_before_the_timeout(ranks, fault):
    side = ranks(4).start("KVSender", SHAPE, group_timeout_s=3600)
    getattr(side.only(1), fault)()
    others = side.only(0, 2, 3)
    until(lambda: not any(each.healthy for each in others.stats()), others)


def test_ranks_that_close_a_poll_apart_exit_cleanly(ranks):
    def leave(host):
        if host.rank:
            host.endpoint.poll()
        host.endpoint.close()
        dist.destroy_process_group()
        host.group = host.endpoint = None
        sys.exit(0)

    side = ranks().start("KVSender", SHAPE)
    for rank in side.ranks:
        rank.submit(leave)
    assert [rank.process.join(30) or rank.process.exitcode for rank in side.ranks] == [0, 0]


def interrupted(call, opcodes):
    """Raises KeyboardInterrupt before that opcode of the call. False if the call has fewer."""
    count = itertools.count()

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(count) == opcodes:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def test_an_idle_poll_may_be_interrupted_at_any_opcode_and_repeated(ranks):
    rounds = 500

    def serve(host):
        group = Group(host.group, 10)
        sync, heard, hits = GroupSync(group, ("127.0.0.1", 1), None, None, "", 10), [], 0

        def poll(news):
            heard.append((sync.polls, sync.has_news()))
            sync.ring(news)

        for step in range(rounds):
            if host.rank == 0:
                hits += interrupted(lambda: poll(False), step)
                if sync.polls == 2 * step:
                    poll(False)
            else:
                time.sleep(0.002 * (host.rank == 1))  # The first rank is interrupted while it waits, too.
                poll(host.rank == 2 and step % 3 == 0)
            poll(False)
        return sync.polls, sorted(set(heard)), hits, group.gather(b"%d" % host.rank)

    expected = [(n, n % 6 == 1) for n in range(2 * rounds)]
    outcomes = ranks(3).run(serve)
    assert [(polls, heard) for polls, heard, *_ in outcomes] == [(2 * rounds, expected)] * 3
    assert 100 < outcomes[0][2] < rounds and outcomes[0][3] == [b"0", b"1", b"2"]


def test_only_the_members_of_a_subgroup_call_and_may_make_several_channels(cluster):
    def use(host):
        before = planted.footprint()
        groups = [Group(host.subgroup, 30) for _ in range(2)]
        large = groups[1].gather(bytes([host.rank]) * (8 << 20))
        small = groups[0].gather(b"x" * groups[0].rank)
        table = torch.full((4, 6), float(host.rank), dtype=torch.bfloat16)
        groups[0].broadcast([(table[:1], 0), (table[1:1], 0), (table[1:, :2], 0), (table[1:, 2:], 1)])
        for group in groups * 2:
            group.close()
        with pytest.raises(GroupError):
            groups[0].gather(b"")
        assert large == [bytes([rank]) * (8 << 20) for rank in (1, 2)] and small == [b"", b"x"]
        assert table.tolist() == [[1] * 6] + [[1, 1, 2, 2, 2, 2]] * 3
        assert planted.footprint() == before

    side = cluster.side(3)
    side.run(lambda host: setattr(host, "subgroup", dist.new_group([1, 2])))
    side.only(1, 2).run(use)


def test_a_rank_that_cannot_listen_tells_the_others(cluster):
    def start(host):
        def refuse(*_, **__):
            raise OSError(24, "Too many open files")

        if host.rank:
            _ports.listen = refuse
        with pytest.raises(OSError if host.rank else RuntimeError, match="Too many open files"):
            Group(host.group, 3600)
        return host_sum(host)

    assert cluster.side(2).run(start) == [110, 110]


def test_connections_without_the_token_take_no_rank_s_place(cluster):
    def start(host):
        def dial_after_strangers(address, *args):
            for greeting in (b"", b"short", bytes(16) + (2).to_bytes(4)):
                strangers.append(dial(address))
                strangers[-1].sendall(greeting)
            return dial(address, *args)

        dial, strangers, socket.create_connection = socket.create_connection, [], dial_after_strangers
        rows = Group(host.group, 30).gather(b"%d" % host.rank)
        return rows, len(strangers)

    assert cluster.side(2).run(start) == [([b"0", b"1"], 0), ([b"0", b"1"], 6)]


def test_a_forked_child_that_closes_its_copy_leaves_the_group_working(cluster):
    def use(host):
        group = Group(host.group, 30)
        if not (child := os.fork()):
            group.close()
            os._exit(0)
        os.waitpid(child, 0)
        return group.gather(b"x")

    assert cluster.side(2).run(use) == [[b"x", b"x"]] * 2


def test_closing_the_http_servers_ends_their_connections():
    config = pdfsm.Config(port=0)
    for server in (StatusServer("127.0.0.1", 0, Access.of(config), {}, {}), pdfsm.BootstrapServer(config)):
        with socket.create_connection(("127.0.0.1", server.port), timeout=30) as idle:
            assert http_request(server.port, "GET", "/")[0] == 404  # So the idle one has been accepted.
            server.close()
            assert idle.recv(1) == b""
            assert not [each for each in threading.enumerate() if each.name == "pdfsm-http"]
