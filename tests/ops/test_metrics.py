import socket
import time
from pathlib import Path

import prometheus_client
import pytest
import torch
import zmq

import pdfsm
from pdfsm.observe.metrics import FAMILIES
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.faults import planted
from tests.ops.probes import LOCAL, NEVER_S, SERVED, SHAPE, TOKEN_BYTES, Scrape, get, ports, scrape
from tests.pools import Pool

SOURCE, DESTINATION = shuffled_pair(1)
DOCS = Path(__file__).parents[2] / "docs"
WAIT_S = 0.5


def test_requests_bytes_and_failures_are_counted_on_every_rank(cluster):
    sender, receiver = cluster.sender(SHAPE, 2, **SERVED), cluster.receiver(SHAPE, 2, **SERVED)
    transfer(sender, receiver, "done", 1, 30)
    for request_id, room in ("aborted", 2), ("waiting", 3):
        sender.register(request_id, room)
        receiver.register(request_id, sender.info(room))
    until(lambda: receiver.history("aborted") and receiver.history("waiting"), sender, receiver)
    receiver.abort("aborted")
    endings("aborted", sender, receiver)
    sides = (sender, "Bootstrapping", "peer_aborted"), (receiver, "Bootstrapped", "aborted")
    for side, state, reason in sides:
        metrics = scrape(side)
        for rank in "01":
            assert metrics("requests", rank=rank) == metrics("requests", rank=rank, state=state) == 1
            assert metrics("requests_ended_total", rank=rank, state="Success") == 1
            assert metrics("requests_ended_total", rank=rank, state="Failed") == 1
            assert (
                metrics("failures_total", rank=rank)
                == metrics("failures_total", rank=rank, reason=reason)
                == 1
            )
            assert metrics("moved_bytes_total", rank=rank) == 30 * TOKEN_BYTES / 2
            assert metrics("peers", rank=rank) == metrics("peers", rank=rank, path="shared_memory") == 1
            assert metrics("oldest_request_seconds", rank=rank) > 0
    assert Scrape(get(sender.port, "/metrics")[1])("requests_ended_total", rank="0") == 2


@pytest.mark.parametrize("late", ["send", "receive", "write", "poll"])
def test_a_long_wait_is_booked_to_its_own_phase(cluster, late):
    """The wait must be in its phase, and all phases must fit the elapsed time, so no other has it too."""
    sender = planted.fit_valve(cluster.sender(SHAPE, **SERVED), r=planted.HOLD)
    receiver = cluster.receiver(SHAPE, **SERVED)
    sender.fill(SOURCE, 30, 1)
    receiver.expect(DESTINATION, 30, 1)
    calls = {
        "send": lambda: sender.send("r", SOURCE, 30),
        "receive": lambda: receiver.receive("r", DESTINATION, 30),
    }
    started_s = time.monotonic()
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    for name in sorted(calls, key=lambda name: name == late):
        sender.story("r"), receiver.story("r")  # Both requests have started before the wait does.
        time.sleep(WAIT_S * (name == late))
        calls[name]()
    planted.await_kept_write(sender, "r")
    time.sleep(WAIT_S * (late == "write"))
    sender.run(lambda host: host.valve.open())
    until(lambda: {side.story("r")[0].waiting_for for side in (sender, receiver)} == {"the next poll"})
    time.sleep(WAIT_S * (late == "poll"))
    succeed("r", sender, receiver)
    elapsed_s, slow = time.monotonic() - started_s, {"write": "transfer", "poll": "poll"}.get(late, "queue")
    for side in sender, receiver:
        metrics = scrape(side)
        spent = {
            phase: metrics("request_seconds_sum", phase=phase) for phase in ("queue", "transfer", "poll")
        }
        assert spent[slow] >= WAIT_S and sum(spent.values()) <= elapsed_s and min(spent.values()) > 0
        assert side.story("r")[0].phases_s == pytest.approx(spent)
        assert metrics("request_seconds_bucket", phase="transfer", le="+Inf") == 1
    assert scrape(sender)("request_seconds_bucket", phase=slow, le="0.3") < scrape(sender)(
        "request_seconds_count", phase=slow
    )


def test_a_short_write_behind_a_long_one_counts_as_queueing(cluster):
    small = {**SERVED, "staging_bytes": 16 * 1024}
    sender = planted.fit_valve(cluster.sender(SHAPE, **small), long=planted.HOLD)
    receiver = cluster.receiver(SHAPE, **small)
    begin(sender, receiver, "long", 1, SOURCE, DESTINATION, 128)
    planted.await_kept_write(sender, "long")
    started_s = time.monotonic()
    begin(sender, receiver, "short", 2, SOURCE[32:], DESTINATION[32:], 1)
    until(lambda: receiver.story("short")[0].state == "Transferring", sender, receiver)
    time.sleep(WAIT_S)
    assert scrape(receiver)("ring_bytes", use="used") == 14 * 1024
    sender.run(lambda host: host.valve.open())
    endings("long", sender, receiver)
    succeed("short", sender, receiver)
    for side in sender, receiver:
        short, long = (side.story(name)[0].phases_s for name in ("short", "long"))
        assert short["queue"] >= WAIT_S and long["transfer"] >= WAIT_S
        assert 0 < short["transfer"] <= time.monotonic() - started_s - WAIT_S
    assert scrape(receiver)("ring_bytes", use="free") == 16 * 1024


def test_a_lost_peer_shows_as_silence_then_as_retired_slots(cluster):
    sender = planted.fit_valve(cluster.sender(SHAPE, **LOCAL), r=planted.HOLD)
    receiver = cluster.receiver(SHAPE, **SERVED, peer_timeout_s=NEVER_S, drain_timeout_s=NEVER_S)
    begin(sender, receiver, "r", 1, SOURCE, DESTINATION, 30)
    planted.await_kept_write(sender, "r")
    planted.freeze(sender)
    time.sleep(0.2)
    assert 0.1 < scrape(receiver)("peer_silence_seconds") < NEVER_S / 2
    sender.kill()
    assert endings("r", receiver)[0].reason is pdfsm.FailureReason.PEER_LOST
    metrics = scrape(receiver)
    assert metrics("peers_lost_total") == metrics("peers_lost_total", signal="disconnected") == 1
    assert metrics("peers") == metrics("fences_total") == metrics("ring_bytes", use="used") == 0
    assert metrics("ring_bytes", use="retired") == 30 * TOKEN_BYTES


def test_refused_messages_are_counted_and_health_stays_good(cluster):
    sender = cluster.sender(SHAPE, **SERVED)
    (port,) = sender.run(lambda host: host.endpoint._manager.ctx.info.address[1])
    with zmq.Context() as context, context.socket(zmq.PUSH) as pusher:
        pusher.connect(f"tcp://127.0.0.1:{port}")
        pusher.send(b"pdfsm\xff")
        pusher.send(b"pdfsm\x02" + bytes(33))
    until(lambda: scrape(sender)("dropped_messages_total") == 2)
    metrics = scrape(sender)
    assert [metrics("dropped_messages_total", kind=kind) for kind in ("version", "malformed")] == [1, 1]
    assert metrics("healthy") == 1 and get(sender.port, "/health") == (200, "OK")


def test_labels_hold_no_ids_rooms_or_addresses(cluster):
    sender, receiver = cluster.sender(SHAPE, **SERVED), cluster.receiver(SHAPE, **SERVED)
    transfer(sender, receiver, "secret-id", 987654321)
    for side in sender, receiver:
        series = str(scrape(side).series())
        assert not any(text in series for text in ("secret-id", "987654321", "127.0.0.1"))


def test_with_a_secret_only_the_metrics_port_serves_them(cluster):
    sender = cluster.sender(SHAPE, **SERVED, secret="s3cret", host="::1")
    status, text = get(sender.port, "/metrics", "::1")
    assert status == 401 and "metrics_port" in text
    assert Scrape(get(*ports(sender), "/metrics", "::1")[1])("healthy") == 1
    assert get(*ports(sender), "/route", "::1")[0] == 404


def test_each_rank_adds_its_number_to_the_port(cluster):
    """Rank 1 of DP group 1 comes fourth. Its port is taken, and the other rank learns why."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port, side = taken.getsockname()[1], cluster.side(2)
        config = {**LOCAL, "port": 0, "dp_size": 2, "dp_rank": 1}
        for rank in side.ranks:
            rank.submit(
                lambda host: host.start(
                    "KVSender", SHAPE, config | {"metrics_port": host.rank * (port - 3)}, {}
                )
            )
        for _, error in [rank.outcome() for rank in side.ranks]:
            assert f"cannot serve metrics at 127.0.0.1:{port}" in str(error)


def test_endpoints_share_a_registry_until_they_close():
    registry, config = prometheus_client.CollectorRegistry(), pdfsm.Config(port=0, **LOCAL)
    prometheus_client.Counter("hosts_own", "Stays.", registry=registry)
    odd = 'b"} 1\n\\'
    with (
        pdfsm.KVReceiver(Pool(SHAPE).cache, config) as first,
        pdfsm.KVReceiver(Pool(SHAPE).cache, config) as second,
        pdfsm.EmbeddingSender(config) as encoder,
    ):
        first.register_metrics(registry)
        with pytest.raises(ValueError, match="use another name"):
            second.register_metrics(registry, "0")
        with pytest.raises(ValueError, match="already"):
            first.register_metrics(registry)
        with pytest.raises(ValueError, match="must be a CollectorRegistry"):
            second.register_metrics("registry")
        second.register_metrics(registry)
        encoder.register_metrics(registry, odd)
        encoder.register_metrics()
        encoder.register("r", 1)
        encoder.send("r", torch.ones(2, 2))
        encoder.poll()
        metrics = Scrape(prometheus_client.generate_latest(registry).decode())
        assert len({family.name for family in metrics.families}) == len(metrics.families)
        assert len(metrics.series()) == len(metrics.samples)
        assert [metrics("requests", endpoint=name) for name in ("0", "1", odd)] == [0, 0, 1]
        assert Scrape(prometheus_client.generate_latest().decode())("requests", role="embedding_send") == 1
    for each in registry, prometheus_client.REGISTRY:
        assert b"pdfsm_" not in prometheus_client.generate_latest(each)
    assert b"hosts_own" in prometheus_client.generate_latest(registry)
    with pytest.raises(ValueError, match="closed"):
        first.register_metrics(registry)


@pytest.mark.parametrize(
    "setting", [{"metrics_port": -1}, {"metrics_port": "80"}, {"trace_dir": ""}, {"trace_dir": 3}]
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        pdfsm.Config(**setting)


def test_the_manual_lists_every_metric_and_reason():
    manual = "".join((DOCS / each).read_text() for each in ("monitoring.md", "operations.md"))
    names = [f"pdfsm_{name}{'_total' * (kind == 'counter')}" for name, (kind, _) in FAMILIES.items()]
    assert [name for name in (*names, *pdfsm.FailureReason.__members__) if f"| `{name}`" not in manual] == []
