"""Envelopes as bytes: a versioned, authenticated last part, after any embedding frame."""

from __future__ import annotations

import hmac
from collections.abc import Sequence

import msgspec

from pdfsm.wire.messages import Envelope

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 64 << 20
MAGIC = b"pdfsm"
_HEADER = MAGIC + bytes([PROTOCOL_VERSION])
_UNSIGNED = bytes(32)
_BODY = len(_HEADER) + len(_UNSIGNED)

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Envelope).decode


class Malformed(ValueError):
    """`kind` is one of a few words, fit to be a metric's label."""

    def __init__(self, kind: str, detail: str = "") -> None:
        super().__init__(f"{kind}: {detail}" if detail else kind)
        self.kind = kind


def sign(secret: bytes | None, *parts: bytes) -> bytes:
    if secret is None:
        return _UNSIGNED
    mac = hmac.new(secret, digestmod="sha256")
    for part in parts:
        mac.update(len(part).to_bytes(8, "little"))
        mac.update(part)
    return mac.digest()


def encode(envelope: Envelope, frame: Sequence[bytes], secret: bytes | None) -> list[bytes]:
    body = _encode(envelope)
    return [*frame, _HEADER + sign(secret, _HEADER, *frame, body) + body]


def decode(parts: Sequence[bytes], secret: bytes | None) -> tuple[Envelope | None, Sequence[bytes]]:
    """The envelope, and the parts before it. A TokenSpeed peer sends no envelope, and cannot sign."""
    *frame, last = parts
    # An address of 8 bytes may happen to begin like the magic word.
    if not last.startswith(MAGIC) or (frame and len(last) == 8):
        if secret is not None:
            raise Malformed("unauthenticated")
        return None, parts
    if not last.startswith(_HEADER):
        raise Malformed("version", f"this release speaks {PROTOCOL_VERSION}")
    body = last[_BODY:]
    if not hmac.compare_digest(last[len(_HEADER) : _BODY], sign(secret, _HEADER, *frame, body)):
        raise Malformed("unauthenticated")
    try:
        return _decode(body), frame
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise Malformed("malformed", str(error)) from None
