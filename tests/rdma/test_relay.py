"""The relay between two plain sockets, one of which answers as a receiving engine does."""

import json
import socket
import socketserver
import threading

import pytest

from pdfsm.transport import mooncake_relay
from pdfsm.transport.base import TransportError
from pdfsm.transport.mooncake_relay import Relay, RelayServer
from pdfsm.wire.messages import Descriptor

HANDSHAKE, METADATA = 0, 1


class Peer(socketserver.BaseRequestHandler):
    def handle(self):
        peer = self.server
        kind, request = mooncake_relay._receive(self.request)
        peer.is_running.wait()
        if kind == METADATA:
            reply = {
                "protocol": "rdma",
                "name": peer.name,
                "buffers": [{"name": peer.token, "rkey": peer.key}],
            }
        else:
            peer.asked_for = json.loads(request)["peer_nic_path"]
            reply = {"local_nic_path": f"{peer.name}@card"}
        mooncake_relay._send(self.request, kind, json.dumps(reply).encode())


@pytest.fixture
def linked():
    with socketserver.TCPServer(("127.0.0.1", 0), Peer) as peer:
        peer.name, peer.token, peer.key = f"127.0.0.1:{peer.server_address[1]}", "pdfsm-first", 1
        peer.is_running = threading.Event()
        peer.is_running.set()
        threading.Thread(target=peer.serve_forever, args=(0.01,), daemon=True).start()
        server, relay = RelayServer(), Relay(Descriptor(peer.name, (), b"pdfsm-first"))
        server.add(relay)
        yield peer, relay
        address = relay.listener.getsockname()
        server.close()
        peer.is_running.set()
        peer.shutdown()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def ask(relay, kind):
    with socket.create_connection(relay.listener.getsockname(), 30) as engine:
        mooncake_relay._send(engine, kind, json.dumps({"peer_nic_path": f"{relay.alias}@card"}).encode())
        return json.loads(mooncake_relay._receive(engine)[1])


def test_each_end_sees_the_name_that_it_knows(linked):
    peer, relay = linked
    assert ask(relay, METADATA)["name"] == relay.alias != peer.name
    assert ask(relay, HANDSHAKE) == {"local_nic_path": f"{relay.alias}@card"}
    assert peer.asked_for == f"{peer.name}@card"


def test_a_successor_on_the_same_port_is_never_reached(linked):
    peer, relay = linked
    ask(relay, METADATA)
    peer.token, peer.key = "pdfsm-second", 2
    assert ask(relay, METADATA)["buffers"][0]["rkey"] == 1
    with pytest.raises(ValueError, match="no whole message"):
        ask(relay, HANDSHAKE)
    assert "another engine has taken its port" in relay.error
    with pytest.raises(TransportError, match="another engine has taken its port"):
        Relay(Descriptor(peer.name, (), b"pdfsm-first"))


def test_the_engine_does_not_wait_for_a_frozen_peer(linked, monkeypatch):
    peer, relay = linked
    monkeypatch.setattr(mooncake_relay, "HANDSHAKE_TIMEOUT_S", 0.5)
    peer.is_running.clear()
    assert ask(relay, METADATA)["name"] == relay.alias
    with pytest.raises(ValueError, match="no whole message"):
        ask(relay, HANDSHAKE)
    assert "timed out" in relay.error
