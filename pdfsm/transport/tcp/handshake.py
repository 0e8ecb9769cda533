"""How the two ends of a stream prove to each other that they have a registration's key.

The key is never sent. It is derived from the secret and a token that is new with each registration. The
token travels in the descriptor, which is signed and not hidden. Without a secret it is the only key.

    sender:    its nonce, and a proof over it. One that lacks this is dropped without an answer.
    receiver:  its nonce, and a proof over both
    sender:    a proof over both, which shows that the first was no replay
    receiver:  whether it would take another stream
"""

from __future__ import annotations

import hmac
import resource
import secrets
import socket
import struct
from typing import NamedTuple

from pdfsm.transport.base import TransportError
from pdfsm.transport.tcp.options import COMPRESSION
from pdfsm.wire.codec import sign

NONCE_BYTES, PROOF_BYTES = 16, 32
GREETING_BYTES = NONCE_BYTES + PROOF_BYTES
MORE, ENOUGH = b"m", b"e"
_VERSION = 1
_OFFER = struct.Struct("<BHBB32s")


class Offer(NamedTuple):
    """The data of a descriptor."""

    port: int
    streams: int
    compression: str
    token: bytes

    def encode(self) -> bytes:
        return _OFFER.pack(_VERSION, self.port, self.streams, COMPRESSION.index(self.compression), self.token)

    @classmethod
    def decode(cls, data: bytes) -> Offer:
        if data[:1] != bytes([_VERSION]):
            theirs = data[0] if data else "none"
            raise TransportError(f"the peer has version {theirs} of tcp, and this rank version {_VERSION}")
        try:
            _, port, streams, compression, token = _OFFER.unpack(data)
            return cls(port, streams, COMPRESSION[compression], token)
        except (struct.error, IndexError):
            raise TransportError("the peer's descriptor is malformed") from None


class Key:
    def __init__(self, secret: bytes | None, token: bytes) -> None:
        self._key = sign(secret or token, b"tcp key", token)

    def greeting(self) -> bytes:
        nonce = secrets.token_bytes(NONCE_BYTES)
        return nonce + sign(self._key, b"greeting", nonce)

    def made_greeting(self, greeting: bytes) -> bool:
        nonce, proof = greeting[:NONCE_BYTES], greeting[NONCE_BYTES:]
        return hmac.compare_digest(proof, sign(self._key, b"greeting", nonce))

    def challenge(self, greeting: bytes) -> bytes:
        nonce = secrets.token_bytes(NONCE_BYTES)
        return nonce + sign(self._key, b"challenge", greeting, nonce)

    def made_challenge(self, greeting: bytes, challenge: bytes) -> bool:
        nonce, proof = challenge[:NONCE_BYTES], challenge[NONCE_BYTES:]
        return hmac.compare_digest(proof, sign(self._key, b"challenge", greeting, nonce))

    def response(self, challenge: bytes) -> bytes:
        return sign(self._key, b"response", challenge)

    def made_response(self, challenge: bytes, response: bytes) -> bool:
        return hmac.compare_digest(response, self.response(challenge))


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def is_short_of_descriptors(newest: socket.socket) -> bool:
    """Then a peer gets one stream, so that more peers fit. A new descriptor takes the lowest free number."""
    return newest.fileno() > descriptor_limit() // 2
