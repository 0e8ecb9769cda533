"""`pdfsm requests`, `GET /requests`, and the log's line for a request that waits."""

import json
import time

import pytest

import pdfsm
from pdfsm.cli import main
from pdfsm.observe import stragglers
from tests.access import machines
from tests.cluster import transfer, until
from tests.ops.probes import SERVED, SHAPE, TOKEN_BYTES, get, keep_log, logged, ports
from tests.pools import Pool

ODD = "my stuck/req?id=&%41\n\x1b[2J\udc80é"


def stuck_pair(cluster, **config):
    sender, receiver = cluster.sender(SHAPE, **SERVED, **config), cluster.receiver(SHAPE, **SERVED, **config)
    transfer(sender, receiver, "done")
    for room, name in enumerate([ODD, "younger"], 5):
        receiver.register(name, sender.info(room))
        receiver.receive(name, [room], 1)
    until(lambda: "sender rank 0" in receiver.story("younger")[0].waiting_for, receiver)
    return receiver, f"127.0.0.1:{ports(receiver)[0]}"


def test_live_requests_come_oldest_first_with_what_they_wait_for(cluster, capsys):
    receiver, address = stuck_pair(cluster)
    assert [each.request_id for each in receiver.stories()[0]] == [ODD, "younger", "done"]
    old, young, done = json.loads(get(ports(receiver)[0], "/requests")[1])["requests"]
    assert old["is_live"] and old["age_s"] > young["age_s"] > 0 and "to register room 5" in old["waiting_for"]
    assert (done["is_live"], done["state"], done["carrier"]) == (False, "Success", "shared memory")
    assert done["moved_bytes"] == 30 * TOKEN_BYTES and done["phases_s"]["transfer"] > 0
    assert main(["requests", address]) == 0
    head, _, first, second, third = capsys.readouterr().out.splitlines()
    assert "kv_receive, rank 0: 2 live" in head and first.startswith("my stuck/req?id=&%41\\n\\x1b[2J")
    assert second.startswith("younger") and "sender rank 0 at" in second and "Success" in third


def test_an_id_or_a_part_of_it_gives_the_story(cluster, capsys):
    _, address = stuck_pair(cluster)
    assert main(["requests", address, "stuck/req?id=&%41\n"]) == 0
    text = capsys.readouterr().out
    assert "registered" in text and "waiting for sender rank 0" in text
    assert "younger" not in text and "\x1b" not in text
    assert main(["requests", address, "nobody"]) == 1
    assert "no live or recent request has 'nobody'" in capsys.readouterr().out


def test_with_a_secret_only_whoever_knows_it_is_told(cluster, capsys, monkeypatch):
    receiver, address = stuck_pair(cluster, secret="s3cret")
    status, text = get(ports(receiver)[0], "/requests")
    assert status == 401 and "younger" not in text and get(ports(receiver)[0], "/metrics")[0] == 200
    for secret, expected in (None, 1), ("another", 1), ("s3cret", 0):
        if secret:
            monkeypatch.setenv("PDFSM_SECRET", secret)
        assert main(["requests", address, "--json"]) == expected
        output = capsys.readouterr()
        assert "secret" in output.err and not output.out if expected else json.loads(output.out)["live"] == 2


@machines.as_root
def test_without_a_secret_another_user_is_not_told(cluster):
    receiver, _ = stuck_pair(cluster)
    (port,), other = ports(receiver), cluster.side()
    other.run(machines.as_another_user)
    assert other.run(lambda _: [get(port, each)[0] for each in ("/requests", "/metrics")]) == [[403, 200]]


def test_another_port_is_named_as_the_mistake(cluster, capsys):
    assert main(["requests", f"127.0.0.1:{cluster.sender(SHAPE).port}"]) == 1
    assert "Name the port that PDFSM_METRICS_PORT" in capsys.readouterr().err


def test_a_request_that_waits_long_is_logged_once_without_a_poll(cluster):
    sender, receiver = cluster.sender(SHAPE), cluster.side()
    receiver.run(keep_log)
    receiver.run(lambda _: setattr(stragglers, "LEAST_WAIT_S", 0.5))
    transfer(sender, receiver.start("KVReceiver", SHAPE), "quick")
    for room, name in enumerate(["first", "second"], 5):
        receiver.register(name, sender.info(room))
        until(lambda name=name: any(repr(name) in each for each in logged(receiver, "WARNING")))
    first, second = [each for each in logged(receiver, "WARNING") if "'quick'" not in each]
    assert "request 'first' has been live for" in first and "waits for" in first and "'second'" in second


@pytest.mark.parametrize(("usual_s", "is_logged"), [(0.0, True), (60.0, False)])
def test_what_is_long_depends_on_what_is_usual(monkeypatch, caplog, usual_s, is_logged):
    monkeypatch.setattr(stragglers, "LEAST_WAIT_S", 0.0)
    monkeypatch.setattr(stragglers, "CHECK_INTERVAL_S", 0.0)
    with pdfsm.KVSender(Pool(SHAPE).cache, pdfsm.Config(port=0)) as sender:
        sender._monitor.stragglers._usual_s = usual_s
        sender.register("r", 1)
        sender.story("r")
        time.sleep(0.01)
        sender._monitor.stragglers.check()
    assert ("has been live" in caplog.text) == is_logged
