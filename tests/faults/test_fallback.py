"""A path that both sides agreed on turns out not to connect."""

import pytest

from pdfsm import FailureReason as Reason
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.faults import planted
from tests.faults.planted import await_idle
from tests.pools import attention

SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)


def hide_the_ring(host):
    """Other processes open it through this descriptor."""
    planted.executor(host).registrations["shared_memory"]._file.close()


def choices(side):
    return sorted((each.name, each.path, each.why) for rank in side.transports() for each in rank.values())


@pytest.mark.parametrize(
    ("shape", "path"),
    [(SHAPE, "tcp_staged"), (attention(axes="page head token dim", dim=256), "tcp_direct")],
    ids=["short runs", "long runs"],
)
def test_auto_falls_back_for_the_rank_whose_shared_memory_cannot_be_opened(cluster, shape, path):
    config = {"staging_bytes": 8192 if shape is SHAPE else 1 << 18}
    sender, receiver = cluster.sender(shape, **config), cluster.receiver(shape, 2, **config)
    receiver.only(1).run(hide_the_ring)
    sender.run(planted.delay_connects)
    for n in range(4):  # All have transfers on the first path by the time it fails.
        begin(sender, receiver, f"r{n}", n, SOURCE[16 * n :], DESTINATION[16 * n :], 64)
    until(lambda: sender.run(lambda host: host.connecting) == [2])
    sender.run(lambda host: host.may_connect.set())
    until(lambda: all(receiver.final(f"r{n}") for n in range(4)), receiver)
    for n in range(4):
        succeed(f"r{n}", sender, receiver)
    kept, fallen = choices(sender)
    assert choices(receiver) == [kept, fallen]
    assert (kept[:2], fallen[:2]) == (("local", "shared_memory"), ("tcp", path))
    assert "not shared_memory" in fallen[2] and "cannot be mapped" in fallen[2]
    transfer(sender, receiver, "after", 9)
    await_idle(sender, receiver)


def test_with_no_other_path_the_request_fails_with_the_cause(cluster):
    sender, receiver = cluster.sender(SHAPE, transport="local"), cluster.receiver(SHAPE)
    receiver.run(hide_the_ring)
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    for ending in endings("r", sender, receiver):
        assert ending.reason is Reason.TRANSPORT_ERROR and "cannot be mapped" in ending.detail
    transfer(sender, cluster.receiver(SHAPE), "other", 2)
