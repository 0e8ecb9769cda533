import functools

import prometheus_client

import pdfsm
from pdfsm.engine import outcomes
from pdfsm.engine.metrics import Metrics
from pdfsm.engine.outcomes import Tally, is_final
from tests.cluster import until
from tests.ops.probes import SHAPE, TOKEN_BYTES
from tests.pools import Pool


def test_an_engine_s_series_follow_its_endpoint(monkeypatch):
    def value(name, **labels):
        observe(tally.take(receiver))
        return registry.get_sample_value(f"e:pdfsm_{name}", {"engine": "0", "direction": "load", **labels})

    def finish():
        [event] = until(lambda: [*filter(is_final, receiver.poll())])
        tally.add(receiver, event, event.request_id, 0.0)

    monkeypatch.setattr(outcomes, "_LEVELS_INTERVAL_S", 0)
    registry, tally = prometheus_client.CollectorRegistry(), Tally(True)
    kinds = prometheus_client.Counter, prometheus_client.Histogram, prometheus_client.Gauge
    metrics = Metrics("e", *(functools.partial(each, registry=registry) for each in kinds), ["engine"])
    observe, config = metrics.observer("0"), pdfsm.Config(port=0, transport="tcp", model_id="a b")
    with (
        pdfsm.KVSender(Pool(SHAPE).cache, config) as sender,
        pdfsm.KVReceiver(Pool(SHAPE).cache, config) as receiver,
    ):
        for room in 1, 2:
            receiver.register(str(room), pdfsm.BootstrapInfo("127.0.0.1", sender.port, room))
        until(lambda: value("peers", carrier="TCP"))
        assert value("requests") == 2 and value("oldest_request_seconds") > 0 and value("healthy") == 1
        sender.register("1", 1)
        sender.send("1", [0], 3)
        receiver.receive("1", [1], 3)
        finish()
        assert value("transfers_total", outcome="done", carrier="TCP") == 1
        assert value("bytes_total", carrier="TCP") == 3 * TOKEN_BYTES
        assert value("transfer_seconds_count", carrier="TCP") == 1
        assert value("phase_seconds_total", phase="transfer") > 0
        sender.close()
        finish()
        assert value("failures_total", reason="peer_lost") == 1
        assert value("requests") == value("oldest_request_seconds") == value("peers", carrier="TCP") == 0
        receiver.set_model_id("c")
        assert [value("model_info", model_id=each) for each in ("a b", "c")] == [0, 1]
        receiver.register("3", pdfsm.BootstrapInfo("127.0.0.1", sender.port, 3))
        assert value("requests") == 1
    observe(tally.take_last())
    assert [value("requests"), value("model_info", model_id="c"), value("healthy")] == [0, 0, 1]
