"""Enough of wire version 1 to fail a mixed pair's requests at once, on both sides, naming both versions.

The two differ in how a rank introduces itself, and in all that moves bytes, which is never reached.
"""

from __future__ import annotations

from typing import Any

import msgspec

from pdfsm.wire.messages import WIRE_VERSION, Envelope, Hello, Message, PeerInfo, Welcome

MISMATCH = f"one speaks wire version 1, and the other version {WIRE_VERSION}. Install one release on both"
_PATHS = dict.fromkeys(("cuda_ipc", "shared_memory", "direct", "staged"), MISMATCH)


def encode(envelope: Envelope) -> bytes:
    def card(info: PeerInfo) -> list[object]:
        return [info.epoch, info.rank, info.ranks, info.address, "", _PATHS, 1, False, info.layout]

    def translated(message: Message) -> object:
        if isinstance(message, Hello):
            return "Hello", card(message.info), message.to_epoch
        return ("Welcome", card(message.info)) if isinstance(message, Welcome) else message

    *head, messages = msgspec.structs.astuple(envelope)
    return msgspec.msgpack.encode([*head, [translated(each) for each in messages]])


def decode(body: bytes) -> Envelope:
    *head, messages = msgspec.msgpack.decode(body, type=tuple[int, int, bool, int, list[list[Any]]])
    for message in messages:
        if message[:1] in (["Hello"], ["Welcome"]) and len(message) > 1 and isinstance(message[1], list):
            message[1] = [*message[1][:4], [], 1, False, None, {}, False, 1]
    return msgspec.msgpack.decode(msgspec.msgpack.encode([*head, messages]), type=Envelope)
