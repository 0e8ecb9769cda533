"""With `Config.secret`, routes and control messages come only from those who have it, and only once."""

import http.client
import json
import pickle
import secrets

import pytest
import torch

import pdfsm
from pdfsm import FailureReason as Reason
from pdfsm.hosts.tokenspeed._frames import EmbeddingTransferInfo, Status
from pdfsm.net.bootstrap_client import BootstrapClient, BootstrapError
from pdfsm.net.signing import CHALLENGE, NONCE, SIGNATURE
from pdfsm.wire import codec
from pdfsm.wire.messages import Bye, Envelope, Failure
from tests.access.loopback import await_dropped, http_request, post, record_messages, recorded
from tests.cluster import begin, endings, shuffled_pair, succeed, transfer, until
from tests.ops.test_deployment import with_names
from tests.pools import attention

SHAPE = attention()
SECRET = "correct horse"
ROUTE = "/route?engine_rank=0&target_dp_group=0"


def registration(port):
    fields = {"world_size": 1, "dp_size": 1, "rank_ip": "127.0.0.1", "rank_port": port, "engine_rank": 0}
    return json.dumps(fields).encode()


def signed(port, method, path, body=b"", secret=SECRET):
    """The headers of a request that the server at `port` accepts now."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", "/health")
    challenge, nonce = connection.getresponse().getheader(CHALLENGE), secrets.token_hex(16)
    connection.close()
    signature = codec.sign(
        secret.encode(), *(each.encode() for each in (method, path, challenge, nonce)), body
    )
    return {CHALLENGE: challenge, NONCE: nonce, SIGNATURE: signature.hex()}


def listed_port(port):
    return json.loads(http_request(port, "GET", ROUTE, None, signed(port, "GET", ROUTE))[1])["rank_port"]


@pytest.fixture
def server():
    with pdfsm.BootstrapServer(pdfsm.Config(port=0, secret=SECRET)) as started:
        yield started


def test_groups_with_one_secret_transfer_and_never_send_it(cluster, path):
    sides = cluster.side(2), cluster.side(2)
    for side, kind in zip(sides, ("KVSender", "KVReceiver"), strict=True):
        side.run(record_messages)
        side.start(kind, SHAPE, secret=SECRET, **path)
    transfer(*sides)
    for side in sides:
        assert recorded(side) and not any(
            SECRET.encode() in part for parts in recorded(side) for part in parts
        )
        assert side.stats()[0].dropped_messages == 0
    assert SECRET not in repr(pdfsm.Config(secret=SECRET))


@pytest.mark.parametrize(("ours", "theirs"), [(SECRET, None), (None, SECRET), (SECRET, "another")])
def test_a_wrong_or_missing_secret_fails_at_once_and_names_the_cure(cluster, ours, theirs):
    sender, stranger = cluster.sender(SHAPE, secret=ours), cluster.receiver(SHAPE, secret=theirs)
    stranger.register("r", sender.info(1))
    (ending,) = endings("r", stranger)
    assert ending.reason is Reason.BOOTSTRAP_REFUSED and "Config.secret" in ending.detail
    transfer(sender, cluster.receiver(SHAPE, secret=ours))


def test_a_stranger_can_neither_read_nor_replace_a_route(server):
    port, body = server.port, registration(1111)
    assert http_request(port, "PUT", "/route", body, signed(port, "PUT", "/route", body))[0] == 200
    forged = registration(2222)
    for headers in (
        {},
        signed(port, "PUT", "/route", forged, "another"),
        signed(port, "PUT", "/route", body),
        signed(port, "GET", "/route", forged),
    ):
        assert http_request(port, "PUT", "/route", forged, headers)[0] == 401
        status, reply = http_request(port, "GET", ROUTE, None, headers)
        assert status == 401 and b"1111" not in reply
    assert listed_port(port) == 1111


def test_without_a_secret_the_same_request_does_replace_the_route():
    with pdfsm.BootstrapServer(pdfsm.Config(port=0)) as server:
        for port in (1111, 2222):
            assert http_request(server.port, "PUT", "/route", registration(port))[0] == 200
        assert json.loads(http_request(server.port, "GET", ROUTE)[1])["rank_port"] == 2222


def test_a_replayed_registration_is_refused(server):
    port, old, new = server.port, registration(1111), registration(2222)
    headers = signed(port, "PUT", "/route", old)
    assert http_request(port, "PUT", "/route", old, headers)[0] == 200
    assert http_request(port, "PUT", "/route", new, signed(port, "PUT", "/route", new))[0] == 200
    assert http_request(port, "PUT", "/route", old, headers)[0] == 401
    assert listed_port(port) == 2222


def test_requests_to_an_earlier_start_of_the_server_are_refused():
    body = registration(1111)
    with pdfsm.BootstrapServer(pdfsm.Config(port=0, secret=SECRET)) as first:
        put, get = signed(first.port, "PUT", "/route", body), signed(first.port, "GET", ROUTE)
        assert http_request(first.port, "PUT", "/route", body, put)[0] == 200
        assert http_request(first.port, "GET", ROUTE, None, get)[0] == 200
    with pdfsm.BootstrapServer(pdfsm.Config(port=first.port, secret=SECRET)):
        assert http_request(first.port, "PUT", "/route", body, put)[0] == 401
        assert http_request(first.port, "GET", ROUTE, None, get)[0] == 401


def test_a_challenge_expires(server, monkeypatch):
    headers = signed(server.port, "GET", "/route")
    assert http_request(server.port, "GET", "/route", None, headers)[0] == 200
    monkeypatch.setattr("pdfsm.net.signing._CHALLENGE_LIFE_NS", 1)
    assert http_request(server.port, "GET", "/route", None, headers)[0] == 401


def test_a_replayed_answer_is_refused(server, monkeypatch):
    client = BootstrapClient(("127.0.0.1", server.port), SECRET.encode())
    client.request("GET", "/route")
    real = codec.sign

    def sign_for_another_request(secret, *parts):
        return real(secret, *((b"reply", b"0" * 32, *parts[2:]) if parts[0] == b"reply" else parts))

    monkeypatch.setattr("pdfsm.net.signing.sign", sign_for_another_request)
    with pytest.raises(BootstrapError, match="secret"):
        client.request("GET", "/route")


@pytest.mark.parametrize("target", [0, 1], ids=["sender", "receiver"])
def test_a_forged_message_is_dropped_although_it_fits_the_link(cluster, target):
    def goodbye(host):
        (peer,) = host.endpoint._manager.peers.values()
        bye = Bye(Failure(Reason.ABORTED.value, "forged", bool(target)))
        return [
            Envelope(peer.link, peer.nonce, bool(target), peer.received + ahead, (bye,)) for ahead in (0, 99)
        ]

    sides = cluster.sender(SHAPE, secret=SECRET), cluster.receiver(SHAPE, secret=SECRET)
    begin(*sides, "r", 1, *shuffled_pair(1), 30, first_token=pdfsm.LATER)
    until(sides[1].is_intact)
    (envelopes,) = sides[target].run(goodbye)
    forgeries = [[codec.encode(each, secret)] for each in envelopes for secret in (None, b"another")]
    forgeries += [[b"an unsigned frame", codec.encode(each, SECRET.encode())] for each in envelopes]
    for each in forgeries:  # The first one ends a connection.
        post(sides[target], [each])
    assert await_dropped(sides[target], 6) == {"unauthenticated": 6}
    sides[0].set_first_token("r", None)
    succeed("r", *sides)
    # The control: with the secret, the same envelopes end the link.
    post(sides[target], [[codec.encode(each, SECRET.encode())] for each in envelopes])
    until(lambda: sides[target].stats()[0].peers == 0)


@pytest.mark.parametrize("restarted", [True, False], ids=["earlier epoch", "same epoch"])
def test_a_replayed_conversation_moves_nothing(cluster, transport, restarted):
    sender, receiver = sides = cluster.side(), cluster.side()

    def start():
        sender.start("KVSender", SHAPE, secret=SECRET, **transport)
        receiver.start("KVReceiver", SHAPE, secret=SECRET, **transport)

    for side in sides:
        side.run(record_messages)
    start()
    transfer(sender, receiver, "old", 1)
    old = {sender: recorded(receiver), receiver: recorded(sender)}
    if restarted:
        sender.close()
        receiver.close()
        start()
    source, destination = shuffled_pair(2)
    sender.fill(source, 30, 2)
    sender.register("new", 1)
    sender.send("new", source, 30)
    moved = [side.stats()[0].bytes_moved for side in sides]
    for side in sides:
        post(side, old[side] + old[sender if side is receiver else receiver])  # Reflected ones too.
        assert await_dropped(side, sum(map(len, old.values()))).keys() <= {"stale", "foreign"}
    assert sender.poll() == [] and [side.stats()[0].bytes_moved for side in sides] == moved
    receiver.expect(destination, 30, 2)
    receiver.register("new", sender.info(1))
    receiver.receive("new", destination, 30)
    succeed("new", sender, receiver)


def test_a_hello_replayed_after_its_link_has_ended_claims_nothing(cluster):
    sender, gone = cluster.sender(SHAPE, secret=SECRET), cluster.side()
    gone.run(record_messages)
    transfer(sender, gone.start("KVReceiver", SHAPE, secret=SECRET), "old", 1)
    conversation = recorded(gone)
    gone.close()
    until(lambda: sender.stats()[0].peers == 0)
    post(sender, conversation)
    await_dropped(sender, len(conversation) - 1)
    assert sender.run(lambda host: host.endpoint._manager.rooms.by_number) == [{}]


def test_bare_embedding_frames_are_refused(cluster):
    encoder = cluster.side().start("EmbeddingSender", secret=SECRET)
    prefill = cluster.side().start("EmbeddingReceiver", secret=SECRET)
    encoder.register("r", 1)
    encoder.send("r", torch.ones(4, 8))
    own = f"127.0.0.1:{encoder.port}"
    frame = EmbeddingTransferInfo(1, "127.0.0.1", encoder.port, own, 4096, 0, 4, 8, "torch.float32", False, 1)
    post(encoder, [frame.to_zmq()])
    post(prefill, [Status(1, 5, 0).to_zmq()])
    assert await_dropped(encoder, 1) == await_dropped(prefill, 1) == {"unauthenticated": 1}
    assert encoder.poll() == [] and encoder.stats()[0].peers == 0
    prefill.register("r", [pdfsm.EmbeddingItem(encoder.info(1), 4, 8, torch.float32)])
    assert torch.equal(endings("r", encoder, prefill)[1].embeddings[0], torch.ones(4, 8))


@pytest.mark.parametrize("secret", [None, SECRET])
def test_nothing_is_unpickled(cluster, tmp_path, secret):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    data, key = pickle.dumps(Marker()), secret and secret.encode()
    header = codec.MAGIC + bytes([codec.WIRE_VERSION])
    for kind, shape in (
        ("KVSender", SHAPE),
        ("KVReceiver", SHAPE),
        ("EmbeddingSender", None),
        ("EmbeddingReceiver", None),
    ):
        side = cluster.side().start(kind, shape, secret=secret)
        for parts in [data], [data] * 13, [header + codec.sign(key, header, data) + data]:
            post(side, [parts])
        await_dropped(side, 3)
        if side.port:
            assert http_request(side.port, "PUT", "/route", data)[0] in (400, 401)
    assert not (tmp_path / "unpickled").exists()
    pickle.loads(data)
    assert (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "2001:db8::1"])
def test_a_host_beyond_loopback_needs_a_secret_or_insecure(host, monkeypatch):
    place = {"host": host, "advertise_host": "prefill"}
    with pytest.raises(
        ValueError, match=r"beyond loopback.*Config.secret \(PDFSM_SECRET\).*PDFSM_INSECURE=1"
    ):
        pdfsm.Config(**place)
    assert not pdfsm.Config(**place, secret=SECRET).insecure
    monkeypatch.setenv("PDFSM_INSECURE", "1")
    assert pdfsm.Config.from_env(**place).insecure is True
    for off in "", "0":
        monkeypatch.setenv("PDFSM_INSECURE", off)
        with pytest.raises(ValueError, match="beyond loopback"):
            pdfsm.Config.from_env(**place)


def test_insecure_is_a_real_bool(monkeypatch):
    for bad in "false", "0", 1, None:
        with pytest.raises(ValueError, match=r"insecure \(PDFSM_INSECURE\) must be True or False"):
            pdfsm.Config(insecure=bad)
    monkeypatch.setenv("PDFSM_INSECURE", "maybe")
    with pytest.raises(ValueError, match="PDFSM_INSECURE must be 0 or 1"):
        pdfsm.Config.from_env()


@pytest.mark.parametrize(
    "kind", ["KVSender", "KVReceiver", "EmbeddingSender", "EmbeddingReceiver", "BootstrapServer"]
)
def test_a_name_that_leads_beyond_loopback_is_refused_too(cluster, kind):
    """The address is reserved for documentation and no machine has it, so nothing is ever bound there."""

    def start(host, **config):
        config |= {"host": "prefill", "port": 0, "transport": "local"}
        if kind == "BootstrapServer":
            pdfsm.BootstrapServer(pdfsm.Config(**config))
        else:
            host.start(kind, SHAPE if kind.startswith("KV") else None, config, {})

    side = cluster.side()
    side.run(with_names(prefill="192.0.2.1"))
    with pytest.raises(ValueError, match=r"host prefill \(192.0.2.1\) is beyond loopback"):
        side.run(start)
    with pytest.raises(OSError, match="Cannot assign requested address"):
        side.run(lambda host: start(host, secret=SECRET))
