"""Ranks of different wire versions fail their requests at once, and name both versions."""

import functools
import sys

import pytest

import pdfsm
from pdfsm import FailureReason as Reason
from pdfsm.wire.messages import WIRE_VERSION
from tests.access.loopback import dropped, post
from tests.cluster import endings, transfer, until
from tests.pools import attention

SHAPE = attention(layers=1)


def of_version(side, version):
    """It introduces itself so, to its bootstrap server and to its peers."""

    def pretend(host):
        startup = sys.modules["pdfsm.runtime.startup"]
        startup.WIRE_VERSION, startup.PeerInfo = version, functools.partial(startup.PeerInfo, wire=version)

    side.run(pretend)
    return side


@pytest.mark.parametrize("version", [1, WIRE_VERSION + 1, 99])
@pytest.mark.parametrize("other", ["sender", "receiver"])
def test_both_sides_name_both_versions(cluster, other, version):
    versions = {"sender": WIRE_VERSION, "receiver": WIRE_VERSION, other: version}
    sender, receiver = (of_version(cluster.side(), each) for each in versions.values())
    sender, receiver = sender.start("KVSender", SHAPE), receiver.start("KVReceiver", SHAPE)
    sender.register("r", 1)
    receiver.register("r", pdfsm.BootstrapInfo("127.0.0.1", sender.port, 1))
    for ending in endings("r", sender, receiver):
        assert ending.reason is Reason.TRANSPORT_ERROR
        assert (
            "wire version {sender}, and the receiver version {receiver}".format(**versions) in ending.detail
        )


def test_a_receiver_needs_no_answer_to_name_them(cluster):
    sender = of_version(cluster.side(), 1).start("KVSender", SHAPE)
    sender.run(lambda host: setattr(host.endpoint._manager, "deliver", lambda envelope: None))
    receiver = cluster.receiver(SHAPE)
    receiver.register("r", pdfsm.BootstrapInfo("127.0.0.1", sender.port, 1))
    (ending,) = endings("r", receiver)
    assert ending.reason is Reason.TRANSPORT_ERROR and "wire version 1" in ending.detail
    transfer(cluster.sender(SHAPE), receiver, "after", 2)


def test_a_message_in_another_framing_is_counted(cluster):
    sender = cluster.sender(SHAPE)
    post(sender, [[b"pdfsm\x01" + bytes(64)]])
    until(lambda: dropped(sender) == {"version": 1})
    transfer(sender, cluster.receiver(SHAPE), "after", 2)
