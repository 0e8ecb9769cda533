"""A rank of wire version 1 and one of today's both fail their requests, and name both versions.

The other side is played with the bytes that release ca52c2c sent, with only the link's numbers and the
addresses replaced. That release prints a path's text from the peer's card if no path is left to take.
"""

import contextlib
import http.server
import json
import threading
from pathlib import Path

import msgspec
import pytest
import zmq

import pdfsm
from pdfsm import FailureReason as Reason
from tests.access.loopback import http_request, post
from tests.cluster import PATIENCE_S, endings, transfer
from tests.pools import attention

SHAPE = attention(layers=1)
RECORDED = json.loads(Path(__file__).with_name("wire_version_1.json").read_text())
ROUTE = "/route?engine_rank=-1&target_dp_group=-1"
_HEADER_BYTES = 38
_ADDRESS, _PATHS, _LAYOUT = 3, 5, 8  # Their places in a card.


def names_both(text):
    return "wire version 1" in text and "version 2" in text


def recorded(kind):
    (message,) = msgspec.msgpack.decode(bytes.fromhex(RECORDED[kind])[_HEADER_BYTES:])[-1]
    return message


class OldRank:
    def __init__(self, listener):
        self.listener, self.address = listener, ["127.0.0.1", listener.bind_to_random_port("tcp://127.0.0.1")]
        self.header = bytes.fromhex(RECORDED["Hello"])[:_HEADER_BYTES]

    def say(self, side, *envelope):
        post(side, [[self.header + msgspec.msgpack.encode(envelope)]])

    def hear(self, kind):
        """The link, the nonce and the next message of that kind."""
        while True:
            assert self.listener.poll(1000 * PATIENCE_S), f"no {kind} came"
            (data,) = self.listener.recv_multipart()
            assert data[:_HEADER_BYTES] == self.header
            link, nonce, _, _, messages = msgspec.msgpack.decode(data[_HEADER_BYTES:])
            for message in messages:
                if message[0] == kind:
                    return link, nonce, message


@pytest.fixture
def old():
    with zmq.Context() as context, context.socket(zmq.PULL) as listener:
        yield OldRank(listener)


def assert_refuses_every_path(card):
    genuine = recorded("Hello")[1]
    assert [type(each) for each in card] == [type(each) for each in genuine[: len(card)]]
    assert card[_LAYOUT] == genuine[_LAYOUT], "or the old release would blame the layout"
    assert card[_PATHS].keys() == genuine[_PATHS].keys() and all(map(names_both, card[_PATHS].values()))


@contextlib.contextmanager
def serving(reply):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def test_an_old_receiver_and_a_new_sender(cluster, old):
    sender = cluster.sender(SHAPE)
    sender.register("r", 1)
    table, genuine = json.loads(http_request(sender.port, "GET", ROUTE)[1]), json.loads(RECORDED["route"])
    ours, theirs = (each["pdfsm"].pop("groups")["0"] for each in (table, genuine))
    # Version 1 skips fields that it does not know.
    assert (table["pdfsm"].pop("missing"), table["pdfsm"].pop("partial"), table.pop("model_id")) == (
        "",
        {},
        None,
    )
    assert table == genuine and ours.keys() >= theirs.keys() and ours["layout"] == theirs["layout"]
    hello = recorded("Hello")
    hello[1][_ADDRESS], hello[2] = old.address, ours["epoch"]
    old.say(sender, 7, 0, False, 0, [hello])
    link, nonce, (_, card) = old.hear("Welcome")
    assert_refuses_every_path(card)
    old.say(sender, link, nonce, False, 1, [recorded("Claim")])
    _, claim_id, (tag, code, detail, _) = old.hear("Cancel")[2]
    assert (claim_id, tag, code) == (recorded("Claim")[1], "Failure", "transport_error") and names_both(
        detail
    )
    (ending,) = endings("r", sender)
    assert ending.reason is Reason.TRANSPORT_ERROR and names_both(ending.detail)
    transfer(sender, cluster.receiver(SHAPE), "after", 2)


def test_an_old_sender_and_a_new_receiver(cluster, old):
    receiver, table = cluster.receiver(SHAPE), json.loads(RECORDED["route"])
    group = table["pdfsm"]["groups"]["0"]
    group["addresses"] = [old.address]
    with serving(table) as port:
        receiver.register("r", pdfsm.BootstrapInfo("127.0.0.1", port, 1))
        link, _, (_, card, to_epoch) = old.hear("Hello")
    assert to_epoch == group["epoch"]
    assert_refuses_every_path(card)
    welcome, cancel = recorded("Welcome"), recorded("Cancel")
    welcome[1][_ADDRESS] = old.address
    old.say(receiver, link, 7, True, 0, [welcome])
    _, cancel[1], *claim = old.hear("Claim")[2]
    known = recorded("Claim")[2:]
    assert claim[: len(known)] == known  # Version 1 skips the fields that follow its own.
    old.say(receiver, link, 7, True, 1, [cancel])
    (ending,) = endings("r", receiver)
    assert ending.reason is Reason.TRANSPORT_ERROR and names_both(ending.detail)
    transfer(cluster.sender(SHAPE), receiver, "after", 2)
