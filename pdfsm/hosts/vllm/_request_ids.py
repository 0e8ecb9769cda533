"""`kv_transfer_params`, and how both sides derive a request's room from them.

One HTTP call may become several requests: a list of prompts, each with `n` samples. They share one set of
parameters, so a room also depends on the request's place in its call, which vLLM spells in the request id.
"""

from __future__ import annotations

import hashlib
import hmac
import itertools
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any, NamedTuple

from pdfsm._events import BootstrapInfo
from pdfsm.wire.codec import sign

_MAX_NAME = 200
_SAMPLE = re.compile(r"(\d{1,9})_(.*)", re.DOTALL)
_PROMPT = re.compile(r"(cmpl-.*?)-(\d{1,9})(?:-[0-9a-f]{8})?", re.DOTALL)
# What a prefill offers of one call: all its requests, all its prompts, or only the one that answered.
ALL_SAMPLES, ALL_PROMPTS, ONE = "samples", "prompts", "one"
_serial = itertools.count()


class Place(NamedTuple):
    call: str
    prompt: int
    sample: int | None

    @classmethod
    def of(cls, request_id: str) -> Place:
        sample, prompt = None, 0
        if match := _SAMPLE.fullmatch(request_id):
            sample, request_id = int(match[1]), match[2]
        if match := _PROMPT.fullmatch(request_id):
            request_id, prompt = match[1], int(match[2])
        return cls(_digest(request_id).hex()[:16], prompt, sample)


class Ticket(NamedTuple):
    """It travels in `remote_request_id`, so that a proxy has nothing new to pass on."""

    transfer_id: str
    call: str
    scope: str

    def room(self, engine_id: str, place: Place, fingerprint: bytes) -> int | None:
        """None if the sender holds nothing for this request."""
        sample = place.sample or 0
        if (sample and self.scope != ALL_SAMPLES) or (place.prompt and self.scope == ONE):
            return None
        if self.scope != ALL_SAMPLES and not place.prompt:
            return room_of(engine_id, self.transfer_id)
        return room_of(engine_id, self.call, place.prompt, sample, fingerprint)


def room_of(*parts: object) -> int:
    """It leaves space for the room after it."""
    return int.from_bytes(_digest(parts)[:8]) >> 2


def paired_room(params: Mapping[str, Any], place: Place) -> int:
    return room_of(_text(params, "transfer_id"), place.prompt, place.sample or 0)


def name_transfer(request: Any) -> str:
    return f"{request.request_id[:_MAX_NAME]}/{next(_serial)}"


def write_source(
    secret: bytes | None, engine_id: str, address: tuple[str, int], ticket: Ticket
) -> dict[str, Any]:
    signature = signed(secret, engine_id, *address, *ticket)
    return {
        "remote_engine_id": engine_id,
        "remote_request_id": "/".join([*ticket, signature]),
        "remote_host": address[0],
        "remote_port": address[1],
    }


def read_source(secret: bytes | None, params: Mapping[str, Any]) -> tuple[str, BootstrapInfo, Ticket]:
    engine_id, name = _text(params, "remote_engine_id"), _text(params, "remote_request_id")
    info = BootstrapInfo(params.get("remote_host"), params.get("remote_port"), 0)  # type: ignore[arg-type]
    *parts, signature = name.rsplit("/", len(Ticket._fields))
    if len(parts) != len(Ticket._fields):
        raise ValueError(f"remote_request_id {name!r} does not come from pdfsm")
    check_signature(secret, signature, engine_id, info.host, info.port, *parts)
    return engine_id, info, Ticket(*parts)


def read_paired_source(params: Mapping[str, Any], place: Place) -> BootstrapInfo:
    url = _text(params, "remote_bootstrap_addr")
    address = urllib.parse.urlsplit(url if "//" in url else f"//{url}")
    return BootstrapInfo(address.hostname or "", address.port or 0, paired_room(params, place))


def signed(secret: bytes | None, *parts: object) -> str:
    return sign(secret, b"vllm", ascii(parts).encode()).hex()[:32] if secret else ""


def check_signature(secret: bytes | None, signature: object, *parts: object) -> None:
    if secret and not hmac.compare_digest(ascii(signature), ascii(signed(secret, *parts))):
        raise ValueError("no engine with this secret has signed them")


def _text(params: Mapping[str, Any], name: str) -> str:
    if not isinstance(value := params.get(name), str):
        raise ValueError(f"{name} must be a string, not {value!r}")
    return value


def _digest(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()
