"""Mooncake's handshake port, which on RDMA hands out the keys to registered memory and joins queue pairs.

The engine answers anyone. So its own listener is sealed, and a gate of ours has the port.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import secrets
import socket
import struct
import threading
from typing import Any

from pdfsm.access.door import Dialogue, Door, read_exactly
from pdfsm.access.policy import Access
from pdfsm.transports.mooncake.ports import Seal
from pdfsm.wire.codec import sign

METADATA = 1
_ENGINE_TIMEOUT_S, _PEER_TIMEOUT_S = 30.0, 3.0
# A connection carries one request and one reply. Each is a length, a kind and JSON.
_HEADER = struct.Struct("=QB")
_MAX_MESSAGE_BYTES = 16 << 20
_NONCE_BYTES, _MAX_REQUESTS = 16, 256


def send(connection: socket.socket, kind: int, message: bytes) -> None:
    connection.sendall(_HEADER.pack(len(message) + 1, kind) + message)


def receive(connection: socket.socket) -> tuple[int, bytes]:
    with connection.makefile("rb") as stream:
        if len(header := stream.read(_HEADER.size)) == _HEADER.size:
            size_bytes, kind = _HEADER.unpack(header)
            if (
                0 < size_bytes <= _MAX_MESSAGE_BYTES
                and len(body := stream.read(size_bytes - 1)) == size_bytes - 1
            ):
                return kind, body
    raise ValueError("no whole message came")


def metadata(engine: socket.socket) -> dict[str, Any]:
    """The engine then serves nobody else until that connection is closed, or for 5 s."""
    send(engine, METADATA, b"{}")
    answer = json.loads(receive(engine)[1])
    return answer if isinstance(answer, dict) else {}


def ask(name: str, access: Access, kind: int, request: bytes, timeout_s: float) -> bytes:
    """Through the gate of the engine with that name, which is its `host:port`."""
    host, _, port = name.rpartition(":")
    with socket.create_connection((host.strip("[]"), int(port)), timeout_s) as gate:
        if objection := access.objection(gate):
            raise ValueError(objection)
        if access.secret is not None:
            with gate.makefile("rb") as stream:
                gate.sendall(_proof(access.secret, name, stream.read(_NONCE_BYTES)))
        send(gate, kind, request)
        return receive(gate)[1]


def _proof(secret: bytes, name: str, nonce: bytes) -> bytes:
    return sign(secret, b"mooncake gate", name.encode(), nonce)


class Gate:
    def __init__(self, listener: socket.socket, name: str, access: Access, seal: Seal) -> None:
        self._name, self._access, self._seal = name, access, seal
        self._slots = threading.Semaphore(_MAX_REQUESTS)
        self.close = Door("gate", listener, self._meet, self._admit).close

    def _meet(self, peer: socket.socket) -> Dialogue[tuple[int, bytes]]:
        """It reads the whole request, so that a peer which freezes does not hold the engine's one thread."""
        if (secret := self._access.secret) is not None:
            peer.send(nonce := secrets.token_bytes(_NONCE_BYTES))
            proof = _proof(secret, self._name, nonce)
            if not hmac.compare_digest((yield from read_exactly(len(proof))), proof):
                return None
        elif not self._access.trusts(peer):
            return None
        size_bytes, kind = _HEADER.unpack((yield from read_exactly(_HEADER.size)))
        return kind, (yield from read_exactly(size_bytes - 1))

    def _admit(self, peer: socket.socket, request: tuple[int, bytes]) -> None:
        if self._slots.acquire(blocking=False):
            with contextlib.suppress(RuntimeError):
                threading.Thread(
                    target=self._pass, args=(peer, request), name="pdfsm-gate", daemon=True
                ).start()
                return
            self._slots.release()
        peer.close()

    def _pass(self, peer: socket.socket, request: tuple[int, bytes]) -> None:
        with peer, contextlib.suppress(OSError, ValueError):
            with self._seal.connect(_ENGINE_TIMEOUT_S) as engine:
                send(engine, *request)
                reply = receive(engine)
            peer.settimeout(_PEER_TIMEOUT_S)
            send(peer, *reply)
        self._slots.release()
