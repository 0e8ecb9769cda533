"""Receivers whose writes fail or never end keep nothing that the sender needs for the others."""

import pytest

from pdfsm import FailureReason as Reason
from pdfsm.transports.base import TransportError
from pdfsm.transports.mooncake import paths as mooncake
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.conftest import PATHS
from tests.faults import planted
from tests.faults.crowd import Crowd
from tests.faults.planted import HOLD, await_idle, await_kept_write, fit_valve
from tests.pools import attention

SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)
RING_BYTES = 32 << 10
# No deadline can pass, so nothing that comes back has waited for one.
PATIENT = {"staging_bytes": RING_BYTES} | {f"{name}_timeout_s": 600 for name in ("peer", "transfer", "drain")}


def fail_writes(host, targets, step):
    """Below the staging, so the write has its slot by then."""

    def faulty(real):
        def call(self, *args):
            if (self if step == "submit" else self._connection).target in targets:
                raise TransportError("the planted error")
            return real(self, *args)

        return call

    owner = mooncake._Connection if step == "submit" else mooncake._Write
    setattr(owner, step, faulty(getattr(owner, step)))


@pytest.mark.mooncake
@pytest.mark.parametrize("fault", ["engines gone", "submit", "poll"])
def test_failed_writes_to_four_ranks_give_their_slots_back(cluster, fault):
    config = PATHS["staged"] | PATIENT
    sender, group = (
        cluster.sender(SHAPE, **config),
        cluster.receiver(SHAPE, 4, **config | {"staging_bytes": 1 << 22}),
    )
    transfer(sender, group, "before", 9)
    if fault == "engines gone":
        group.run(lambda host: planted.executor(host).registrations["staged"].fence())
    else:
        targets = [info.descriptor.name for (info,) in group.run(planted.registrations)]
        sender.run(lambda host: fail_writes(host, targets, fault))
    for n in range(3):  # Each is larger than the ring.
        begin(sender, group, f"r{n}", n, SOURCE, DESTINATION, 256)
        assert [each.reason for each in endings(f"r{n}", sender, group)] == [Reason.TRANSPORT_ERROR] * 2
    assert sender.stats()[0].peers == 4, "their pings go on"
    await_idle(sender)
    transfer(sender, cluster.receiver(SHAPE, **config), "fifth", 5, 256)
    assert sender.stats()[0].healthy


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("local", 4),
        *(
            pytest.param(*each, marks=pytest.mark.mooncake)
            for each in (("direct", 4), ("staged", 4), ("staged", 20))
        ),
    ],
)
def test_receivers_that_freeze_in_mid_transfer_stall_no_other(cluster, name, count):
    """Twenty hold the whole ring, so slots are taken from their writes, which must then be made anew."""

    def is_stuck(host):
        staged = planted.executor(host).transports["staged"]
        return staged.ring.used_bytes >= min(count * staged.caps.max_transfer_bytes, RING_BYTES)

    config = PATHS[name] | PATIENT
    sender, crowd = fit_valve(cluster.sender(SHAPE, **config)), Crowd(cluster, SHAPE, count, **config)
    known, new = cluster.receiver(SHAPE, **config), cluster.receiver(SHAPE, **config)
    transfer(sender, known, "before", 9)
    crowd.succeed(sender, crowd.begin(sender, "first", 100, 4))
    sender.run(lambda host: host.valve.faults.update({f"stuck{n}": HOLD for n in range(count)}))
    stuck = crowd.begin(sender, "stuck", 200, 128)
    for each in stuck:
        await_kept_write(sender, each)
    planted.freeze(crowd.side)
    sender.run(lambda host: host.valve.open())
    until(lambda: name != "staged" or sender.run(is_stuck)[0])
    for room, receiver in enumerate((known, new, known)):
        begin(sender, receiver, f"r{room}", room, shuffled_pair(200)[0][32:], DESTINATION, 128)
        succeed(f"r{room}", sender, receiver)
    assert not any(sender.final(each) for each in stuck)
    crowd.side.thaw()
    crowd.succeed(sender, stuck)
    await_idle(sender)
