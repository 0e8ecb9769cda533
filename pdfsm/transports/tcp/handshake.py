"""How the two ends of a stream prove to each other that they have a registration's key.

The key is never sent. It is derived from the secret and a token that is new with each registration. The
token travels in the descriptor, which is signed and not hidden. Without a secret it is the only key.

    sender:    a greeting, with its nonce. One without the proof is dropped, and gets no answer.
    receiver:  a challenge, with its nonce
    sender:    a response, with a name that its streams share. It shows that the greeting was no replay.
    receiver:  one byte, once the stream is admitted
"""

from __future__ import annotations

import hmac
import secrets
import struct
from typing import Literal, NamedTuple

from pdfsm.transports.base import TransportError
from pdfsm.transports.tcp.options import COMPRESSION
from pdfsm.wire.codec import sign

Step = Literal["greeting", "challenge", "response"]
NAME_BYTES, MESSAGE_BYTES = 16, 48
ADMITTED = b"+"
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
    """A message is a nonce or a name, and a proof over that, its step and the message before it."""

    def __init__(self, secret: bytes | None, token: bytes) -> None:
        self._key = sign(secret or token, b"tcp key", token)

    def message(self, step: Step, before: bytes = b"", name: bytes | None = None) -> bytes:
        name = secrets.token_bytes(NAME_BYTES) if name is None else name
        return name + sign(self._key, step.encode(), before, name)

    def made(self, message: bytes, step: Step, before: bytes = b"") -> bool:
        return hmac.compare_digest(message, self.message(step, before, message[:NAME_BYTES]))
