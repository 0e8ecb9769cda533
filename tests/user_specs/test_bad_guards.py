"""A user's rule costs at most its own request, and the other side hears of it."""

import signal
import urllib.error
import urllib.request

import pytest

from pdfsm import FailureReason as Reason
from tests.cluster import begin, endings, transfer, until
from tests.user_specs.test_running import DESTINATION, SHAPE, SOURCE, folder_with

AT_THE_DOOR = 'transitions = [{ from = ["live"], on = "registered", if = ["rules.guard"], fail = "no room" }]'
HANGS = "while not os.path.exists(__file__ + '.go'): time.sleep(0.01)"


def guarded(folder, name, body):
    source = f"import os, sys, time\ndef guard(request):\n if request.id == 'bad':\n  {body}"
    return {"spec_dir": folder_with(folder, name, AT_THE_DOOR, rules=source)}


@pytest.mark.parametrize("is_linked", [False, True])
@pytest.mark.parametrize("name", ["kv_send", "kv_receive"])
@pytest.mark.parametrize(
    ("body", "cause"), [("return True", "no room"), ("1 / 0", "ZeroDivision"), ("sys.exit(3)", "SystemExit")]
)
def test_a_refusal_at_registration_reaches_the_other_side(cluster, tmp_path, name, is_linked, body, cause):
    config = {name: guarded(tmp_path, name, body)}
    sender = cluster.sender(SHAPE, **config.get("kv_send", {}))
    receiver = cluster.receiver(SHAPE, 2, **config.get("kv_receive", {}))
    if is_linked:
        transfer(sender, receiver, "before", 5)
    begin(sender, receiver, "bad", 9, SOURCE, DESTINATION, 30)
    for ending in endings("bad", sender, receiver):
        assert ending.reason is Reason.POLICY and cause in ending.detail
    receiver.snapshot()
    transfer(sender, receiver)


def health(port):
    try:
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=10).read().decode()
    except urllib.error.HTTPError as error:
        return f"{error.code} {error.read().decode()}"


def test_a_guard_that_hangs_shows_as_ill_health(cluster, tmp_path):
    sender = cluster.sender(SHAPE, metrics_port=0, peer_timeout_s=0.5, **guarded(tmp_path, "kv_send", HANGS))
    ports = sender.port, sender.run(lambda host: host.endpoint.metrics_port)[0]
    assert [health(port) for port in ports] == ["OK", "OK"]
    sender.ranks[0].submit(lambda host: (host.endpoint.register("bad", 1), host.endpoint.poll()))
    for port in ports:
        until(lambda port=port: health(port).startswith("503") and "guard at" in health(port))
    (tmp_path / "rules.py.go").touch()
    sender.ranks[0].outcome()
    until(lambda: [health(port) for port in ports] == ["OK", "OK"])


def test_a_second_interrupt_in_a_guard_still_reaches_the_host(cluster, tmp_path):
    body = "[(os.kill(os.getpid(), 2), time.sleep(1.1)) for _ in range(2)]"
    config = guarded(tmp_path, "kv_send", body)
    (config["spec_dir"] / "kv_send.toml").write_text(
        'version = 2\nextends = "kv_send"\nhooks = [{ to = "Draining", do = ["rules.guard"] }]'
    )

    def serve(host):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        host.endpoint.register("bad", 1)
        host.endpoint.abort("bad")
        with pytest.raises(KeyboardInterrupt):
            while True:
                host.endpoint.poll()
        return host.endpoint.stats().healthy

    assert cluster.sender(SHAPE, **config).run(serve) == [True]
