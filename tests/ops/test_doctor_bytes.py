"""`pdfsm doctor HOST:PORT` moves bytes, and compares the models."""

import re

import pytest

import pdfsm
from pdfsm.cli import main
from pdfsm.doctor.sender import check_sender
from pdfsm.layout import probe
from tests.cluster import begin, shuffled_pair, succeed, until
from tests.ops.probes import SHAPE, get, ports
from tests.pools import attention


def findings(sender, topic, **config):
    until(lambda: get(sender.port, "/health")[0] == 200)
    found = check_sender(("127.0.0.1", sender.port), pdfsm.Config(**config))
    return [(each.status, each.text) for each in found if each.topic == topic]


@pytest.mark.parametrize(
    ("transport", "shape", "way"),
    [
        ("auto", SHAPE, "local (shared_memory) over shared memory"),
        ("tcp", SHAPE, "tcp (tcp_staged) over TCP"),
        ("tcp", attention(page_size=16, dim=64), "tcp (tcp_direct) over TCP"),
        pytest.param("mooncake", SHAPE, "mooncake (staged) over TCP", marks=pytest.mark.mooncake),
    ],
)
def test_bytes_take_the_way_of_serving_beside_a_live_request(cluster, transport, shape, way):
    sender, receiver = (
        cluster.sender(shape, 2, transport=transport),
        cluster.receiver(shape, 2, transport=transport),
    )
    begin(sender, receiver, "r", 1, *shuffled_pair(1), 30, first_token=pdfsm.LATER)
    found = findings(sender, "data plane", transport=transport)
    assert [status for status, _ in found] == ["ok", "ok"]
    for _, text in found:
        size_mib, rate = re.search(r"([\d.]+) MiB at ([\d.]+) GB/s", text).groups()
        assert way in text and float(size_mib) > 1 and float(rate) > 0
    sender.set_first_token("r", None)
    succeed("r", sender, receiver)
    assert {each.path for each in receiver.transports()[0].values()} == {re.search(r"\((\w+)", way)[1]}


@pytest.mark.parametrize("fault", ["one bit", "another transfer's", "nothing"])
def test_wrong_bytes_are_a_problem(cluster, fault):
    def plant(host):
        real = probe.plan
        if fault == "one bit":
            host.endpoint._progress.executor.pattern._memory[70000] ^= 1
        else:
            probe.plan = lambda *each: real(*each[:3], 0) if fault != "nothing" else []

    sender = cluster.sender(SHAPE)
    sender.run(plant)
    [(status, text)] = findings(sender, "data plane")
    assert status == "problem" and "arrived changed" in text


def test_the_models_are_compared(cluster, capsys):
    sender = cluster.sender(SHAPE, model_id="weights=a,dtype=half")
    receiver = cluster.receiver(SHAPE, model_id="weights=b,dtype=half", metrics_port=0)
    [(status, text)] = findings(sender, "model")
    assert status == "warning" and "Decode's is not known" in text
    assert findings(sender, "model", model_id="weights=a,dtype=half")[0][0] == "ok"
    [port] = ports(receiver)
    assert main(["doctor", f"127.0.0.1:{sender.port}", "--decode", f"127.0.0.1:{port}"]) == 1
    assert "the models differ in weights" in capsys.readouterr().out
    receiver.set_model_id("weights=a,dtype=half")
    [(status, text)] = findings(sender, "model", metrics_port=port)
    assert status == "ok" and "the models match" in text
    assert findings(sender, "model", metrics_port=1)[0][0] == "warning"
