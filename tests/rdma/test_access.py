"""Who gets the keys to registered memory, and a queue pair to use them on. Also untested builds."""

import json
import socket

import pytest

import pdfsm
from pdfsm.access.policy import Access
from pdfsm.transports.mooncake import engine as mooncake_engine
from pdfsm.transports.mooncake import handshake as mooncake_handshake
from pdfsm.transports.mooncake import native as mooncake_native
from pdfsm.transports.mooncake.engine import Engine, Site
from tests.access import machines
from tests.access.machines import as_another_machine, as_another_user, handshake_answers, listening
from tests.cluster import begin, endings, shuffled_pair, transfer, until
from tests.faults import planted
from tests.ops.probes import keep_log, logged
from tests.pools import attention
from tests.rdma import soft_roce
from tests.rdma.soft_roce import packets_held, start_receiver, start_sender

pytestmark = soft_roce.IN_THE_GUEST
SECRET = "correct horse"


def has_keys(answers):
    return [b"rkey" in each for each in answers]


def apart(cluster):
    side = cluster.side()
    side.run(as_another_machine)
    side.run(keep_log)
    return side


def addresses(*sides):
    return sorted(set().union(*(side.run(listening)[0] for side in sides)))


def test_with_a_secret_neither_another_machine_nor_another_user_gets_the_keys(cluster):
    far = cluster.side()
    machines.need_namespaces(far)
    machines.ip(f"link add wire type veth peer name wire netns {far.ranks[0].process.pid}")
    machines.ip("address add 10.78.0.1/24 dev wire")
    machines.ip("link set wire up")
    far.run(
        lambda _: [machines.ip(each) for each in ("address add 10.78.0.2/24 dev wire", "link set wire up")]
    )
    config = {"transport": "auto", "host": "10.78.0.1", "secret": SECRET}
    sender, receiver = start_sender(apart(cluster), **config), start_receiver(apart(cluster), **config)
    transfer(sender, receiver)
    assert [each.carrier for each in receiver.transports()[0].values()] == ["RDMA"]
    everywhere, user = addresses(sender, receiver), cluster.side()
    outer = [each for each in everywhere if not each[0].startswith("127.")]
    assert {ip for ip, _ in outer} == {"10.78.0.1"} and len(outer) < len(everywhere)
    user.run(as_another_user)
    assert far.run(lambda _: all(map(machines.connects, outer))) == [True]
    assert not any(has_keys(far.run(lambda _: handshake_answers(outer))[0]))
    assert not any(has_keys(user.run(lambda _: handshake_answers(everywhere))[0]))

    def ask(secret):
        return mooncake_handshake.ask(name, Access(secret), mooncake_handshake.METADATA, b"{}", 60)

    name = receiver.run(planted.registrations)[0][0].descriptor.name
    assert far.run(lambda _: has_keys([ask(SECRET.encode())])) == [[True]]
    with pytest.raises((OSError, ValueError), match=r"no whole message|reset"):
        far.run(lambda _: ask(b"another"))
    transfer(sender, receiver, "after", 2)
    machines.ip("link delete wire")


def test_without_a_secret_only_the_own_user_gets_the_keys(cluster):
    sender, receiver = start_sender(cluster.side()), start_receiver(cluster.side())
    transfer(sender, receiver)
    everywhere, user = addresses(sender, receiver), cluster.side()
    assert all(ip.startswith("127.") for ip, _ in everywhere)
    # The gates of three engines, and the relay.
    assert sum(has_keys(user.run(lambda _: handshake_answers(everywhere))[0])) == 4
    user.run(as_another_user)
    assert not any(has_keys(user.run(lambda _: handshake_answers(everywhere))[0]))


@pytest.mark.parametrize("protected", [True, False], ids=["pdfsm", "control"])
def test_a_queue_pair_that_was_joined_while_the_engine_started_is_reset(cluster, protected):
    def start(host):
        def join_and_confine(engine, opened):
            mooncake_engine.mooncake_ports.share_port(engine._listener)
            with socket.create_connection(("127.0.0.1", engine.native.get_rpc_port()), 60) as early:
                request = {
                    "local_nic_path": "127.0.0.1:1@rxe0", "peer_nic_path": f"{engine.name}@rxe1",
                    "local_gid": "00:00:00:00:00:00:00:00:00:00:ff:ff:0a:00:00:01", "local_lid": 0,
                    "qp_num": [900, 901], "reply_msg": "",
                }  # fmt: skip
                mooncake_handshake.send(early, 0, json.dumps(request).encode())
                assert json.loads(mooncake_handshake.receive(early)[1])["qp_num"]
            confine(engine, opened)

        confine, Engine._confine = Engine._confine, join_and_confine
        if not protected:
            mooncake_engine.rdma_calls().disconnect_all = lambda engine: None
        host.engine = Engine(Site(), "rxe1", receives=True)

    cluster.side().run(start)
    pairs = soft_roce.run("rdma resource show qp").splitlines()
    assert any("rqpn 900" in each and "state RTS" in each for each in pairs) != protected


def test_auto_takes_tcp_with_a_warning_if_only_one_side_has_rdma(cluster):
    sender = start_sender(apart(cluster), transport="auto")
    receiver = start_receiver(apart(cluster), transport="auto", rdma_device=None)
    transfer(sender, receiver)
    assert [each.name for each in receiver.transports()[0].values()] == ["tcp"]
    (line,) = logged(sender, "WARNING")
    assert "by tcp" in line and "on the receiver rdma_device is not set" in line


@pytest.mark.parametrize("path", ["staged", "direct"])
def test_a_build_that_is_not_tested_works_through_its_public_calls(cluster, path):
    shape, sides = attention(page_size=1, pages=600, heads=1, dim=32), (apart(cluster), apart(cluster))
    for side in sides:
        side.run(lambda _: vars(mooncake_native).update(TESTED_VERSIONS=("0.0",), _PrivateCalls=None))
    sender = start_sender(sides[0], shape)
    receiver = start_receiver(sides[1], shape, mooncake_path=path, drain_timeout_s=1)
    transfer(sender, receiver, num_tokens=500, pages=600)
    assert all("keeps to its public calls" in logged(side, "WARNING")[0] for side in sides)
    with packets_held(then="lost"):
        begin(sender, receiver, "a", 2, *shuffled_pair(2, 600), 32)
        reasons = {each.reason for each in endings("a", sender, receiver)}
        assert reasons == {pdfsm.FailureReason.TRANSPORT_ERROR}
    receiver.snapshot()
    transfer(sender, receiver, "b", 3, pages=600)
    sender.close()
    until(lambda: not soft_roce.registered())
