"""The receiving end of ZMQ's wire format (ZMTP 3.0), as a PULL socket speaks it.

ZMQ's own listener takes any number of connections, and messages of any number of parts, from anyone.
"""

from __future__ import annotations

from collections.abc import Iterator

from pdfsm.wire.codec import MAX_MESSAGE_BYTES

MAX_PARTS = 1024
_MORE, _LONG, _COMMAND = 1, 2, 4
_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
_READY = b"\x05READY\x0bSocket-Type\x00\x00\x00\x04PULL"
OPENING = _GREETING + bytes([_COMMAND, len(_READY)]) + _READY
"""All that this end ever says."""


class Reader:
    """Of one connection."""

    def __init__(self) -> None:
        self._buffer, self._parts, self._size_bytes = bytearray(), list[bytes](), 0
        self._is_greeted = self._is_ready = False

    def feed(self, data: bytes | memoryview) -> Iterator[list[bytes]]:
        """The messages that are whole by now. Raises `ValueError` if the connection must end."""
        buffer = self._buffer
        buffer += data
        if not self._is_greeted:
            if not buffer.startswith(_GREETING[:1]):
                raise ValueError("it does not speak ZMTP")
            if len(buffer) < len(_GREETING):
                return
            del buffer[: len(_GREETING)]
            self._is_greeted = True
        while buffer and len(buffer) >= (start := 9 if buffer[0] & _LONG else 2):
            flags, size_bytes = buffer[0], int.from_bytes(buffer[1:start])
            if self._size_bytes + size_bytes > MAX_MESSAGE_BYTES or len(self._parts) == MAX_PARTS:
                raise ValueError("the message is too large")
            if bool(flags & _COMMAND) == self._is_ready:
                raise ValueError("there is one command, and it comes first")
            if len(buffer) < start + size_bytes:
                return
            part = bytes(memoryview(buffer)[start : start + size_bytes])
            del buffer[: start + size_bytes]
            if flags & _COMMAND:
                self._is_ready = True
                continue
            self._parts.append(part)
            self._size_bytes += size_bytes
            if not flags & _MORE:
                parts, self._parts, self._size_bytes = self._parts, [], 0
                yield parts
