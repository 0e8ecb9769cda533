"""The frames of the embedding link, byte for byte as TokenSpeed sends them."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

REGISTER_ROOM_SENTINEL = "None"
STATUS_FAILED, STATUS_SUCCESS = 0, 5
_MAX_PART_BYTES = 256


@attrs.define
class EmbeddingArgsRegisterInfo:
    """The register frame: a receiving rank names its memory."""

    room: str
    endpoint: str
    dst_port: int
    mooncake_session_id: str
    dst_embedding_ptr: int
    dst_deepstack_ptr: int = 0

    def to_zmq(self) -> list[bytes]:
        return _head(self)

    @classmethod
    def from_zmq(cls, parts: Sequence[bytes]) -> EmbeddingArgsRegisterInfo:
        _require(parts, 6, "register")
        return cls(_text(parts[0]), *_read_head(parts))


@attrs.define
class EmbeddingTransferInfo:
    """The pre-alloc frame: `n_tokens` of the item's `span` rows, from `row_start`, go to these addresses."""

    room: int
    endpoint: str
    dst_port: int
    mooncake_session_id: str
    dst_embedding_ptr: int
    dst_deepstack_ptr: int
    n_tokens: int
    hidden: int
    dtype: str
    has_deepstack: bool
    required_dst_info_num: int
    row_start: int = 0
    span: int = 0

    def to_zmq(self) -> list[bytes]:
        fields = self.n_tokens, self.hidden, self.dtype, int(self.has_deepstack), self.required_dst_info_num
        return _head(self) + _ascii(*fields, self.row_start, self.span)

    @classmethod
    def from_zmq(cls, parts: Sequence[bytes]) -> EmbeddingTransferInfo:
        _require(parts, 13, "pre-alloc")
        rows, hidden, deepstack, fanout, row_start, span = (
            _number(parts[index]) for index in (6, 7, 9, 10, 11, 12)
        )
        if deepstack > 1:
            raise ValueError(f"has_deepstack must be 0 or 1, not {deepstack}")
        head = _read_head(parts)
        return cls(
            _number(parts[0]), *head, rows, hidden, _text(parts[8]), bool(deepstack), fanout, row_start, span
        )


@attrs.frozen
class Status:
    room: int
    status: int
    engine_rank: int

    def to_zmq(self) -> list[bytes]:
        return _ascii(self.room, self.status, self.engine_rank)

    @classmethod
    def from_zmq(cls, parts: Sequence[bytes]) -> Status:
        _require(parts, 3, "status")
        return cls(*map(_number, parts[:3]))


def _head(frame: EmbeddingArgsRegisterInfo | EmbeddingTransferInfo) -> list[bytes]:
    addresses = [each.to_bytes(8, "little") for each in (frame.dst_embedding_ptr, frame.dst_deepstack_ptr)]
    return _ascii(frame.room, frame.endpoint, frame.dst_port, frame.mooncake_session_id) + addresses


def _read_head(parts: Sequence[bytes]) -> tuple[str, int, str, int, int]:
    return _text(parts[1]), _number(parts[2]), _text(parts[3]), _address(parts[4]), _address(parts[5])


def _ascii(*fields: object) -> list[bytes]:
    return [str(field).encode("ascii") for field in fields]


def _require(parts: Sequence[bytes], count: int, name: str) -> None:
    if len(parts) < count:
        raise ValueError(f"a {name} frame has {count} parts, not {len(parts)}")


def _text(part: bytes) -> str:
    if len(part) > _MAX_PART_BYTES:
        raise ValueError(f"a part of {len(part)} bytes exceeds the limit of {_MAX_PART_BYTES}")
    return bytes(part).decode("ascii")


def _number(part: bytes) -> int:
    text = _text(part)
    if not text.isdigit():
        raise ValueError(f"{text!r} is not a number")
    return int(text)


def _address(part: bytes) -> int:
    if len(part) != 8:
        raise ValueError(f"an address has 8 bytes, not {len(part)}")
    return int.from_bytes(part, "little")
