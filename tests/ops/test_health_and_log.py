import pytest

from pdfsm import FailureReason
from pdfsm.net import registrar, registry
from tests.cluster import begin, endings, shuffled_pair, transfer, until
from tests.faults import planted
from tests.ops.probes import LOCAL, SERVED, SHAPE, break_a_thread, get, keep_log, logged, ports, scrape
from tests.pools import attention


def await_health(port, status, text):
    until(lambda: (reply := get(port, "/health"))[0] == status and text in reply[1])


def test_health_names_the_rank_whose_thread_died(cluster):
    sender = cluster.sender(SHAPE, 2, **SERVED)
    await_health(sender.port, 200, "OK")
    sender.register("r", 1)
    sender.only(1).run(break_a_thread)
    await_health(sender.port, 503, "rank 1 of DP group 0: its progress thread failed")
    assert endings("r", sender)[0].reason is FailureReason.INTERNAL_ERROR
    assert [get(port, "/health")[0] for port in ports(sender)] == [200, 503]
    assert [scrape(sender)("healthy", rank=rank) for rank in "01"] == [1, 0]


@pytest.mark.parametrize("secret", [None, "s3cret"])
def test_a_receiver_reports_its_health_and_with_a_secret_no_more(cluster, secret):
    receiver = cluster.receiver(SHAPE, **SERVED, secret=secret)
    (port,) = ports(receiver)
    assert get(port, "/health") == (200, "OK")
    receiver.run(break_a_thread)
    await_health(port, 503, "")
    assert ("planted" in get(port, "/health")[1]) == (secret is None)


def test_health_follows_ranks_that_come_freeze_and_go(cluster):
    def hurry(host):
        registrar.REFRESH_INTERVAL_S, registry._STALE_AFTER_S = 0.05, 0.5

    first, second = cluster.side(), cluster.side()
    first.run(hurry), second.run(hurry)
    first.start("KVSender", SHAPE, dp_size=2, **LOCAL)
    await_health(first.port, 503, "rank 0 of DP group 1 is not registered")
    second.start("KVSender", SHAPE, dp_size=2, dp_rank=1, bootstrap=("127.0.0.1", first.port), **LOCAL)
    await_health(first.port, 200, "OK")
    second.freeze()
    await_health(first.port, 503, "rank 0 of DP group 1 has gone silent")
    second.thaw()
    await_health(first.port, 200, "OK")
    second.close()
    await_health(first.port, 503, "rank 0 of DP group 1 is not registered")


def test_a_good_run_logs_one_line_per_peer_and_escapes_users_text(cluster):
    sender, receiver = cluster.sender(SHAPE, **LOCAL), cluster.receiver(SHAPE, **LOCAL)
    sender.run(keep_log), receiver.run(keep_log)
    for room in range(3):
        transfer(sender, receiver, f"r{room}", room)
    forged = "x\nERROR %s \x1b[2J"
    sender.register(forged, 9)
    receiver.register(forged, sender.info(9))
    sender.abort(forged, forged)
    endings(forged, sender, receiver)
    sender.close()
    until(lambda: not receiver.stats()[0].peers)
    for side in sender, receiver:
        (line,) = logged(side, "INFO")
        assert "by local (shared_memory)" in line and "both are on one machine" in line
        assert logged(side, "WARNING") == logged(side, "ERROR") == []
        ended = [line for line in logged(side, "DEBUG") if line.startswith("request")]
        assert len(ended) == 4 and ended[-1].isprintable() and ended[-1].count(r"x\nERROR %s \x1b[2J") == 2


def test_a_lost_peer_and_the_fence_are_warned_of_once(cluster):
    sender = planted.fit_valve(cluster.sender(SHAPE, **LOCAL), r=planted.HOLD)
    receiver = cluster.receiver(SHAPE, **SERVED, drain_timeout_s=0.1)
    receiver.run(keep_log)
    begin(sender, receiver, "r", 1, *shuffled_pair(1), 30)
    planted.await_kept_write(sender, "r")
    sender.kill()
    until(lambda: scrape(receiver)("fences_total") == 1)
    receiver.close()
    lost, fenced = logged(receiver, "WARNING")
    assert lost.startswith("lost sender rank 0 at 127.0.0.1:")
    assert fenced.startswith("fencing the shared_memory path")


def test_a_peer_that_cannot_be_served_is_warned_of(cluster):
    sender, receiver = cluster.sender(SHAPE, **LOCAL), cluster.receiver(attention(layers=3), **LOCAL)
    receiver.run(keep_log)
    receiver.register("r", sender.info(1))
    assert endings("r", receiver)[0].reason is FailureReason.LAYOUT_MISMATCH
    (line,) = logged(receiver, "WARNING")
    assert "cannot map their caches" in line and logged(receiver, "INFO") == []
