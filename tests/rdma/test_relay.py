"""The relay between two plain sockets, one of which answers as a receiving engine does."""

import contextlib
import json
import socket
import socketserver
import threading

import pytest

from pdfsm.access.policy import Access
from pdfsm.transports.base import TransportError
from pdfsm.transports.mooncake import ports as mooncake_ports
from pdfsm.transports.mooncake import relay as mooncake_relay
from pdfsm.transports.mooncake.handshake import Gate, receive, send
from pdfsm.transports.mooncake.ports import Seal
from pdfsm.transports.mooncake.relay import Relay, RelayServer
from pdfsm.wire.messages import Descriptor
from tests.access.machines import connects, handshake_answers

HANDSHAKE, METADATA = 0, 1


class Peer(socketserver.BaseRequestHandler):
    def handle(self):
        peer = self.server
        kind, request = receive(self.request)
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
        send(self.request, kind, json.dumps(reply).encode())


@pytest.fixture
def linked():
    with socketserver.TCPServer(("127.0.0.1", 0), Peer) as peer:
        peer.name, peer.token, peer.key = f"127.0.0.1:{peer.server_address[1]}", "pdfsm-first", 1
        peer.is_running = threading.Event()
        peer.is_running.set()
        threading.Thread(target=peer.serve_forever, args=(0.01,), daemon=True).start()
        server, relay = RelayServer(), Relay(Descriptor(peer.name, (), b"pdfsm-first"), Access())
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
        send(engine, kind, json.dumps({"peer_nic_path": f"{relay.alias}@card"}).encode())
        return json.loads(receive(engine)[1])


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
        Relay(Descriptor(peer.name, (), b"pdfsm-first"), Access())


def test_the_engine_does_not_wait_for_a_frozen_peer(linked, monkeypatch):
    peer, relay = linked
    monkeypatch.setattr(mooncake_relay, "HANDSHAKE_TIMEOUT_S", 0.5)
    peer.is_running.clear()
    assert ask(relay, METADATA)["name"] == relay.alias
    with pytest.raises(ValueError, match="no whole message"):
        ask(relay, HANDSHAKE)
    assert "timed out" in relay.error


@pytest.fixture
def gated():
    """A gate, before a sealed listener that answers as an engine does."""
    try:
        seal = Seal(is_optional=False)
    except OSError as error:
        pytest.skip(str(error))
    with socketserver.TCPServer(("127.0.0.1", 0), Peer, bind_and_activate=False) as peer:
        peer.socket.close()
        peer.socket, outer = seal.listener, socket.create_server(("127.0.0.1", 0))
        peer.name, peer.token, peer.key = f"127.0.0.1:{outer.getsockname()[1]}", "pdfsm-first", 1
        peer.is_running = threading.Event()
        peer.is_running.set()
        threading.Thread(target=peer.serve_forever, args=(0.01,), daemon=True).start()
        with contextlib.closing(Gate(outer, peer.name, Access(b"secret"), seal)):
            yield peer.name, seal
        peer.shutdown()


def test_the_gate_passes_only_those_who_know_the_secret_and_there_is_no_way_round_it(gated):
    name, seal = gated
    Relay(Descriptor(name, (), b"pdfsm-first"), Access(b"secret")).listener.close()
    with pytest.raises(TransportError, match="cannot reach"):
        Relay(Descriptor(name, (), b"pdfsm-first"), Access(b"another"))
    (answer,) = handshake_answers([("127.0.0.1", int(name.rpartition(":")[2]))])
    assert b"rkey" not in answer
    for source in "127.0.0.1", "127.0.0.2":
        assert not connects(("127.0.0.1", seal.port), 0.3, (source, 0))


def test_on_a_kernel_that_cannot_seal_a_port_rdma_needs_insecure(monkeypatch):
    monkeypatch.setattr(mooncake_ports, "_TCP_MD5SIG_EXT", 999)
    with pytest.raises(OSError, match=r"no TCP_MD5SIG.*PDFSM_INSECURE=1"):
        Seal(is_optional=False)
    seal = Seal(is_optional=True)
    with seal.listener, seal.connect(30):
        seal.listener.accept()[0].close()
