"""How prefill and decode find each other's request: the address, and a room for each prompt and sample.

One HTTP call may become several requests: a list of prompts, each with `n` samples. They share one set of
parameters, so a room also depends on the request's place in its call.
"""

from __future__ import annotations

import hashlib
import hmac
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any, NamedTuple

from pdfsm._config import Config, secret_key
from pdfsm._events import MAX_ROOM, BootstrapInfo, integer
from pdfsm.engine.addresses import check_way_back
from pdfsm.wire.codec import sign

# A prefill that has answered holds all requests of a call, or all its prompts, or only the one that answered.
ALL_SAMPLES, ALL_PROMPTS, ONE = "samples", "prompts", "one"
# Before prefill has begun, a router has named the rooms, or given both sides one `transfer_id`.
LISTED, PAIRED = "listed", "paired"
PREEMPTED = "prefill preempted it, and sends it again"
"""As an abort's detail: the transfer starts over in `next_room`."""
_ROOM_LIST = re.compile(r"[0-9]{1,20}(,[0-9]{1,20})*")


class Place(NamedTuple):
    prompt: int = 0
    sample: int | None = None
    """None in a call for one sample."""


class Ticket(NamedTuple):
    """Names the rooms of one call."""

    scope: str
    name: str
    engine_id: str = ""
    call: str = ""

    @classmethod
    def of_rooms(cls, rooms: object) -> Ticket:
        """From `bootstrap_room`: a room for each prompt, or the first of consecutive ones."""
        listed = rooms if isinstance(rooms, list) and rooms else [rooms]
        return cls(LISTED, ",".join(str(checked_room(each)) for each in listed))

    @classmethod
    def given_to_prefill(cls, params: Mapping[str, Any]) -> Ticket | None:
        """None if the router leaves the rooms to prefill."""
        if params.get("bootstrap_room") is not None:
            return cls.of_rooms(params["bootstrap_room"])
        return cls(PAIRED, params["transfer_id"]) if isinstance(params.get("transfer_id"), str) else None

    @property
    def is_computed(self) -> bool:
        """Prefill has answered already, so if it does not know the room, it never will."""
        return self.scope not in (LISTED, PAIRED)

    def room(self, place: Place, fingerprint: bytes = b"") -> int | None:
        """None if prefill holds nothing for this request. Only a computed ticket needs the fingerprint."""
        prompt, sample = place.prompt, place.sample or 0
        if self.scope == PAIRED:
            name = self.name
            while name.endswith(
                suffix := f"-{prompt}"
            ):  # Later releases of vLLM add it, in a list of prompts.
                name = name.removesuffix(suffix)
            return _room_of(name, prompt, sample)
        if self.scope == LISTED:
            rooms = self.name.split(",")
            room = int(rooms[prompt]) if prompt < len(rooms) else (int(rooms[0]) + prompt) % (MAX_ROOM + 1)
            return _room_of(room, sample) if sample else room
        if (sample and self.scope != ALL_SAMPLES) or (prompt and self.scope == ONE):
            return None
        if self.scope != ALL_SAMPLES and not prompt:
            return _room_of(self.engine_id, self.name)
        return _room_of(self.engine_id, self.call, prompt, sample, fingerprint)


class HandOver(NamedTuple):
    """Where a call's KV will be. Routers for vLLM carry it from prefill to decode as `kv_transfer_params`."""

    host: str
    port: int
    ticket: Ticket

    @classmethod
    def from_params(cls, params: Mapping[str, Any], config: Config, trusts_transfer_id: bool) -> HandOver:
        """Raises `ValueError`. With a secret, it takes only what an engine has signed."""
        if params.get("transfer_id") is not None and params.get("do_remote_prefill"):
            if not trusts_transfer_id:
                raise ValueError(
                    "no prefill can sign a transfer_id. If the proxy sets it, set trust_transfer_id"
                )
            url = _text(params, "remote_bootstrap_addr")
            address = urllib.parse.urlsplit(url if "//" in url else f"//{url}")
            found = cls.at(address.hostname, address.port, Ticket(PAIRED, _text(params, "transfer_id")))
        else:
            found = cls._signed_by_prefill(params, config)
        check_way_back(config, found.host)
        return found

    @classmethod
    def _signed_by_prefill(cls, params: Mapping[str, Any], config: Config) -> HandOver:
        engine_id, text = _text(params, "remote_engine_id"), _text(params, "remote_request_id")
        if len(parts := text.rsplit("/", 3)) != 4 or (parts[2] == LISTED and not _is_room_list(parts[0])):
            raise ValueError(f"remote_request_id {text!r} does not come from pdfsm")
        name, call, scope, signature = parts
        found = cls.at(
            params.get("remote_host"), params.get("remote_port"), Ticket(scope, name, engine_id, call)
        )
        check_signature(config, signature, found.host, found.port, *found.ticket)
        return found

    @classmethod
    def at(cls, host: Any, port: Any, ticket: Ticket) -> HandOver:
        """Raises `ValueError` unless that is an address."""
        info = BootstrapInfo(host, port, 0)
        return cls(info.host, info.port, ticket)

    def params(self, config: Config) -> dict[str, Any]:
        """The ticket travels in `remote_request_id`, so that a router has nothing new to pass on."""
        ticket, signature = self.ticket, signed(config, self.host, self.port, *self.ticket)
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": ticket.engine_id,
            "remote_request_id": "/".join([ticket.name, ticket.call, ticket.scope, signature]),
            "remote_host": self.host,
            "remote_port": self.port,
            "remote_block_ids": [],  # Unused here, but routers look for it.
        }

    def source(self, place: Place, fingerprint: bytes) -> BootstrapInfo | None:
        room = self.ticket.room(place, fingerprint)
        return None if room is None else BootstrapInfo(self.host, self.port, room)


def checked_room(room: object, least: int = 0) -> int:
    return integer("bootstrap_room", room, least, MAX_ROOM)


def next_room(room: int) -> int:
    return _room_of("again", room)


def signed(config: Config, *parts: object) -> str:
    secret = secret_key(config)
    return sign(secret, b"hand-over", ascii(parts).encode()).hex()[:32] if secret else ""


def check_signature(config: Config, signature: object, *parts: object) -> None:
    if config.secret and not hmac.compare_digest(ascii(signature), ascii(signed(config, *parts))):
        raise ValueError("no engine with this secret has signed them")


def _is_room_list(text: str) -> bool:
    return bool(_ROOM_LIST.fullmatch(text)) and max(map(int, text.split(","))) <= MAX_ROOM


def _room_of(*parts: object) -> int:
    """Never 0, which SGLang takes for no room, and within the signed integers that engines pass around."""
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:8]) >> 2 or 1


def _text(params: Mapping[str, Any], name: str) -> str:
    if not isinstance(value := params.get(name), str):
        raise ValueError(f"{name} must be a string, not {value!r}")
    return value
