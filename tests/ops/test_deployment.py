"""Port ranges, names, forks and long runs: what an endpoint meets in a cluster."""

import ctypes
import gc
import json
import logging
import os
import random
import socket
import subprocess
import sys
import threading
import time

import pytest

import pdfsm
from pdfsm.net import bootstrap_server
from pdfsm.net.inbox import Inbox
from tests.cluster import begin, endings, shuffled_pair, transfer, until
from tests.faults.crowd import Crowd
from tests.ops.probes import LOCAL, SERVED, SHAPE, Scrape, free_ports, get, listening_ports, ports
from tests.pools import Pool

NIXL = {"transport": "nixl", "transport_options": {"shared_memory": False}}


def new_listeners(side):
    return set().union(*side.run(lambda host: listening_ports() - host.listeners_before))


def started(cluster, kind, ranks=1, prepare=None, **config):
    def before(host):
        host.listeners_before, host.warnings = listening_ports(), []
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: host.warnings.append(record.getMessage())
        logging.getLogger("pdfsm").addHandler(handler)
        if prepare:
            prepare(host)

    side = cluster.side(ranks)
    side.run(before)
    return side.start(kind, SHAPE, **config)


@pytest.mark.mooncake
@pytest.mark.parametrize(
    "transport",
    [{"transport": "mooncake"}, pytest.param(NIXL, marks=pytest.mark.nixl)],
    ids=["mooncake", "nixl"],
)
def test_every_port_lies_in_the_range_that_the_ranks_share(cluster, transport):
    low = free_ports(60)
    sides = [
        started(cluster, kind, 2, port_range=(low, low + 59), **transport)
        for kind in ("KVSender", "KVReceiver")
    ]
    transfer(*sides)
    for side in sides:
        assert len(found := new_listeners(side)) >= 4 and low <= min(found) and max(found) < low + 60


def test_a_range_that_is_full_or_senseless_is_named():
    low = free_ports(1)
    with pytest.raises(OSError, match=f"every port of port_range {low}-{low} is taken"):
        pdfsm.KVSender(Pool(SHAPE).cache, pdfsm.Config(port=0, port_range=(low, low), **LOCAL))
    for bad in (5000, (80, 90), (5000, 4999), (5000, 70000)):
        with pytest.raises(ValueError, match="port_range"):
            pdfsm.Config(port_range=bad)


@pytest.mark.mooncake
def test_a_range_that_mooncake_would_ignore_is_refused(cluster):
    with pytest.raises(ValueError, match="overlaps 32768-60999"):
        cluster.receiver(SHAPE, transport="mooncake", port_range=(40000, 40100))
    with pytest.raises(ValueError, match="start the process with MC_MIN_RPC_PORT=20000"):
        side = cluster.receiver(SHAPE, transport="mooncake")
        side.start("KVReceiver", SHAPE, transport="mooncake", port_range=(20000, 20100))


def with_names(**answers):
    """Each name's answer is an address, or a function that returns one. Other names are unknown."""

    def prepare(host):
        real = socket.getaddrinfo

        def answer(name, *rest, **options):
            if not name[0].isdigit() and name not in answers:
                raise socket.gaierror(socket.EAI_NONAME, "no such name")
            found = answers.get(name, name)
            return real(found() if callable(found) else found, *rest, **options)

        socket.getaddrinfo = answer

    return prepare


def test_only_peers_use_the_advertised_name(cluster):
    sender = started(cluster, "KVSender", 2, with_names(), advertise_host="prefill", **LOCAL)
    assert all(each.healthy for each in sender.stats())
    until(lambda: get(sender.port, "/health")[0] == 200)
    transfer(sender, started(cluster, "KVReceiver", 1, with_names(prefill="127.0.0.1"), **LOCAL))


def test_a_name_that_is_slow_or_fails_at_first_holds_up_nobody_else(cluster):
    def flaky(calls=[]):  # noqa: B006
        calls.append(None)
        if len(calls) == 1:
            raise socket.gaierror(socket.EAI_AGAIN, "try again")
        return "127.0.0.1"

    sender = started(cluster, "KVSender", 1, with_names(slow=lambda: time.sleep(600), flaky=flaky), **LOCAL)
    stuck = cluster.receiver(SHAPE, advertise_host="slow", **LOCAL)
    stuck.register("stuck", sender.info(9))
    until(lambda: sender.stats()[0].peers, stuck)
    transfer(sender, cluster.receiver(SHAPE, advertise_host="flaky", **LOCAL))


def failures(sender, receiver):
    begin(sender, receiver, "r", 1, *shuffled_pair(1), 30)
    return [each.detail for each in endings("r", sender, receiver)]


def warnings_with(side, text):
    return [each for each in side.run(lambda host: host.warnings)[0] if text in each]


QUICK = {"bootstrap_timeout_s": 4, "claim_timeout_s": 5, "peer_timeout_s": 2}


@pytest.mark.parametrize("blocked", ["KVSender", "KVReceiver"])
def test_both_sides_name_a_control_port_that_cannot_be_reached(cluster, blocked):
    sides = {
        kind: started(
            cluster, kind, advertise_host="127.0.0.9" if kind == blocked else None, **QUICK, **LOCAL
        )
        for kind in ("KVSender", "KVReceiver")
    }
    sides["KVSender"].host = "127.0.0.1"
    port = sides[blocked].run(lambda host: host.endpoint._manager.ctx.info.address[1])[0]
    for side, detail in zip(sides.values(), failures(*sides.values()), strict=True):
        assert f"cannot reach 127.0.0.9:{port}" in detail and "same room" not in detail
        assert len(warnings_with(side, f"cannot reach 127.0.0.9:{port}")) == 1


def test_a_sender_that_is_busy_at_first_contact_raises_no_alarm(cluster):
    def stall_at_the_first_greeting(host):
        def meet(*arguments):
            ctypes.PyDLL(None).sleep(stalls_s.pop() if stalls_s else 0)  # With the GIL.
            return real(*arguments)

        stalls_s, real, Inbox._meet = [4], Inbox._meet, meet

    sender = started(cluster, "KVSender", 1, stall_at_the_first_greeting, **LOCAL)
    receiver = started(cluster, "KVReceiver", **LOCAL)
    transfer(sender, receiver)
    assert not warnings_with(sender, "") and not warnings_with(receiver, "")


def block_the_data_plane(host):
    real, control = socket.create_connection, range(15000, 17001)

    def connect(address, *rest):
        if address[1] in control:
            raise TimeoutError("timed out")
        return real(address, *rest)

    socket.create_connection = connect


@pytest.mark.mooncake
def test_both_sides_name_a_data_port_that_cannot_be_reached(cluster):
    sender = started(cluster, "KVSender", 1, block_the_data_plane, transport="mooncake")
    receiver = started(cluster, "KVReceiver", transport="mooncake")
    names = [f"cannot reach 127.0.0.1:{port}" for port in new_listeners(receiver)]
    for side, detail in zip((sender, receiver), failures(sender, receiver), strict=True):
        (name,) = [each for each in names if each in detail]
        assert len(warnings_with(side, name)) == 1


def doctor(sender, **variables):
    command = [sys.executable, "-m", "pdfsm", "doctor", "--json", f"127.0.0.1:{sender.port}"]
    report = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True).stdout
    return {each["topic"]: (each["status"], each["text"]) for each in json.loads(report)["findings"]}


@pytest.mark.mooncake
def test_the_doctor_tries_the_way_back_and_the_data_plane(cluster, monkeypatch):
    sender = started(cluster, "KVSender", transport="mooncake")
    status, text = doctor(sender)["data plane"]
    assert status == "warning" and "the sender offers 'mooncake', and the receiver 'local' or 'tcp'" in text
    monkeypatch.setenv("PDFSM_TRANSPORT", "mooncake")
    found = doctor(sender)
    assert found["way back"][0] == found["data plane"][0] == "ok"
    status, text = doctor(sender, PDFSM_ADVERTISE_HOST="127.0.0.9")["way back"]
    assert status == "problem" and "cannot reach 127.0.0.9:" in text
    sender.run(block_the_data_plane)
    status, text = doctor(sender)["data plane"]
    assert status == "problem" and "cannot reach 127.0.0.1:1" in text


def test_healthy_and_the_health_route_agree_while_a_sender_is_not_listed(cluster):
    def health():
        return sender.stats()[0].healthy, get(ports(sender)[0], "/health")[0]

    port = free_ports(1)
    sender = cluster.sender(SHAPE, bootstrap=("127.0.0.1", port), **SERVED)
    until(lambda: health() == (False, 503))
    with pdfsm.BootstrapServer(pdfsm.Config(port=port)):
        until(lambda: health() == (True, 200) and get(port, "/health")[0] == 200)
    assert Scrape(get(ports(sender)[0], "/metrics")[1])("moved_bytes_total", pdfsm_endpoint="0") == 0


def test_a_forked_helper_keeps_no_port_and_cannot_use_the_endpoint(cluster, transport):
    def fork(host):
        answer, tell = os.pipe()
        if not (helper := os.fork()):
            outcomes = []
            for call in (host.endpoint.poll, host.endpoint.stats, lambda: host.endpoint.register("r", 1)):
                try:
                    outcomes.append(repr(call()))
                except RuntimeError as error:
                    outcomes.append(str(error))
            os.write(tell, json.dumps([outcomes, list(listening_ports() - host.listeners_before)]).encode())
            time.sleep(60)
            os._exit(0)
        return helper, json.loads(os.read(answer, 4096))

    sender, receiver = started(cluster, "KVSender", **transport), cluster.receiver(SHAPE, **transport)
    transfer(sender, receiver)
    ((helper, (outcomes, kept)),) = sender.run(fork)
    try:
        assert all("belongs to the parent process" in each for each in outcomes) and not kept
        transfer(sender, receiver, "parent", 2)
        sender.kill()
        transfer(cluster.sender(SHAPE, port=sender.port, **transport), receiver, "restarted", 3)
    finally:
        os.kill(helper, 9)


def test_closed_endpoints_keep_no_descriptor_without_the_garbage_collector(cluster, transport):
    def churn(host):
        gc.disable()
        cache, config, counts = (
            Pool(SHAPE).cache,
            pdfsm.Config(port=0, staging_bytes=1 << 16, **transport),
            [],
        )
        for _ in range(2):
            for _ in range(25):
                pdfsm.KVSender(cache, config).close()
                pdfsm.KVReceiver(cache, config).close()
            counts.append(len(os.listdir("/proc/self/fd")))
        return counts

    ((early, late),) = cluster.side().run(churn)
    assert late <= early


def test_rooms_are_unsigned_64_bit_numbers(cluster, tmp_path):
    sender, receiver = (
        each(SHAPE, trace_dir=tmp_path, **LOCAL) for each in (cluster.sender, cluster.receiver)
    )
    sender.register("r", 2**64 - 1)
    receiver.register("r", sender.info(2**64 - 1))
    sender.send("r", [0], 1)
    receiver.receive("r", [0], 1)
    assert endings("r", sender, receiver) == [pdfsm.Succeeded("r"), pdfsm.RemotePrefillDone("r")]
    with pytest.raises(ValueError, match="room must be"):
        sender.register("s", 2**64)


def trace(*arguments):
    return subprocess.run([sys.executable, "-m", "pdfsm", "trace", "--json", *arguments], capture_output=True)


def test_traces_rotate_within_their_size_and_still_read(tmp_path):
    config = pdfsm.Config(port=0, trace_dir=tmp_path / "traces", trace_max_bytes=1 << 20, **LOCAL)
    with pdfsm.KVSender(Pool(SHAPE).cache, config) as sender:
        sender.register("older than any file", 1 << 40)
        for room in range(3000):
            sender.register(str(room), room)
            sender.abort(str(room))
            sender.poll()
    files = sorted((tmp_path / "traces").iterdir())
    assert len(files) == 4 and (1 << 19) < sum(each.stat().st_size for each in files) <= 1 << 20
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs/kv_send.toml").write_text('version = 2\nname = "kv_send"\nextends = "kv_send"\n')
    for hidden in ("traces/._a.jsonl", "specs/._kv_send.toml"):  # As macOS leaves them.
        (tmp_path / hidden).write_bytes(b"\x00\x05\x16\x07Mac OS X")
    result = trace(tmp_path / "traces", "--specs", tmp_path / "specs")
    assert result.returncode == 0, result.stderr + result.stdout[-2000:]
    assert b'"2999"' in result.stdout and b'"0"' not in result.stdout


def test_lookups_for_a_missing_group_back_off(monkeypatch):
    asked, real = [], bootstrap_server._Routes.route
    monkeypatch.setattr(
        bootstrap_server._Routes, "route", lambda *each: asked.append(time.monotonic()) or real(*each)
    )
    cache, config = Pool(SHAPE).cache, pdfsm.Config(port=0, dp_size=2, **LOCAL)
    with pdfsm.KVSender(cache, config) as sender, pdfsm.KVReceiver(cache, config) as receiver:
        receiver.register("r", pdfsm.BootstrapInfo("127.0.0.1", sender.port, 1))
        until(lambda: len(asked) > 12)
    assert asked[12] - asked[10] >= 1.0


def test_64_decode_ranks_and_16_prefill_groups_link_up_in_any_order(cluster):
    def start(kind, index):
        def run(host):
            group = {"dp_rank": index, "dp_size": 16, "bootstrap": server} if kind == "KVSender" else {}
            endpoint = getattr(pdfsm, kind)(
                Pool(SHAPE).cache, pdfsm.Config(staging_bytes=1 << 16, **group, **LOCAL)
            )
            vars(host).setdefault("endpoints", []).append(endpoint)
            for room in range(index, 1024, 16) if group else range(16 * index, 16 * index + 16):
                endpoint.register(str(room), room if group else pdfsm.BootstrapInfo(*server, room))
                (endpoint.send if group else endpoint.receive)(str(room), [room % 16], 1)

        return run

    def poll(host):
        return [type(event).__name__ for each in host.endpoints for event in each.poll()]

    def all_done():
        events.extend(name for side in sides for name in side.run(poll)[0])
        assert "Failed" not in events
        return events.count("RemotePrefillDone") == events.count("Succeeded") == 1024

    server, sides, events = ("127.0.0.1", free_ports(1)), [cluster.side() for _ in range(4)], []
    order = [("KVSender", index) for index in range(16)] + [("KVReceiver", index) for index in range(64)]
    random.Random(0).shuffle(order)
    for place, each in enumerate(order[:60]):
        sides[place % 4].run(start(*each))
    with pdfsm.BootstrapServer(pdfsm.Config(port=server[1])):
        for place, each in enumerate(order[60:]):
            sides[place % 4].run(start(*each))
        until(all_done)


def test_256_peers_cost_no_python_thread_each(cluster, transport):
    sender, crowd = (
        cluster.sender(SHAPE, **transport),
        Crowd(cluster, SHAPE, 256, staging_bytes=1 << 16, **transport),
    )
    (before,) = sender.run(lambda host: threading.active_count())
    crowd.succeed(sender, crowd.begin(sender, "r", 1, 4))
    assert sender.stats()[0].peers == 256
    until(lambda: sender.run(lambda host: threading.active_count())[0] <= before)
