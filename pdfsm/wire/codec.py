"""Envelopes as bytes, versioned and authenticated."""

from __future__ import annotations

import hmac
from collections.abc import Sequence
from typing import Annotated, get_args

import msgspec

from pdfsm.wire.messages import MAX_BATCH, WIRE_VERSION, Envelope, Message, Pong

MAX_MESSAGE_BYTES = 64 << 20
MAGIC = b"pdfsm"
_HEADER = MAGIC + bytes([WIRE_VERSION])
_UNSIGNED = bytes(32)
_SIGNATURE = len(MAGIC) + 1
_BODY = _SIGNATURE + len(_UNSIGNED)
_TAGS = {kind.__struct_config__.tag for kind in get_args(Message)}


class _Tagged(msgspec.Struct, array_like=True):
    tag: str


class _Unparsed(msgspec.Struct, array_like=True):
    link: int
    nonce: int
    from_sender: bool
    sequence: int
    messages: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_BATCH)]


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


def encode(envelope: Envelope, secret: bytes | None) -> bytes:
    body = _encode(envelope)
    return _HEADER + sign(secret, _HEADER, body) + body


def decode(parts: Sequence[bytes], secret: bytes | None) -> Envelope | None:
    """`None` for what is no envelope, and so cannot be signed."""
    if len(parts) > 1 or not parts[0].startswith(MAGIC):
        if secret is not None:
            raise Malformed("unauthenticated")
        return None
    header, signature, body = parts[0][:_SIGNATURE], parts[0][_SIGNATURE:_BODY], parts[0][_BODY:]
    if header != _HEADER:
        raise Malformed("version", f"this release speaks {WIRE_VERSION}")
    if not hmac.compare_digest(signature, sign(secret, header, body)):
        raise Malformed("unauthenticated")
    try:
        return _decode_known(body)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise Malformed("malformed", str(error)) from None


def _decode_known(body: bytes) -> Envelope:
    try:
        return _decode(body)
    except msgspec.ValidationError:
        # A later release may add kinds of message. Each stands for nothing, as a pong does.
        envelope = msgspec.msgpack.decode(body, type=_Unparsed)
        envelope.messages = [
            each if msgspec.msgpack.decode(each, type=_Tagged).tag in _TAGS else msgspec.Raw(_encode(Pong()))
            for each in envelope.messages
        ]
        return _decode(_encode(envelope))
