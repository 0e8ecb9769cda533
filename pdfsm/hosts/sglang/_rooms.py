"""In SGLang's HTTP process: gives each prompt and sample of a call the room that every engine derives for it.

SGLang's own samples would share one room, so it refuses `n > 1`. Here they become a batch of single requests.
"""

from __future__ import annotations

import asyncio
import contextvars
import dataclasses
import functools
import secrets
from collections.abc import Callable
from typing import Any

import attrs
import msgspec
from sglang.srt.disaggregation.mode import FAKE_BOOTSTRAP_HOST
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.sampling.sampling_params import SamplingParams

from pdfsm.engine.handover import HandOver, Place, Ticket
from pdfsm.engine.hooks import wrap

_TICKET = "pdfsm_ticket"


@attrs.frozen
class RoutedCall:
    """An HTTP call that has `kv_transfer_params` in place of SGLang's own fields."""

    hand_over: HandOver
    admitted: asyncio.Event = attrs.Factory(asyncio.Event)


routed_call = contextvars.ContextVar[RoutedCall | None]("pdfsm_routed_call", default=None)


@functools.cache
def install() -> None:
    wrap(GenerateReqInput, "normalize_batch_and_arguments", _normalize)


def note_admitted() -> None:
    if (call := routed_call.get()) is not None:
        call.admitted.set()


def computed_ticket(req: Any) -> tuple[Ticket, Place] | None:
    """In the scheduler, which alone has the fingerprint that such a ticket needs. Raises `ValueError`."""
    if (text := (req.sampling_params.custom_params or {}).get(_TICKET)) is None:
        return None
    return msgspec.json.decode(str(text), type=tuple[Ticket, Place])


def _normalize(normalize: Callable[[Any], None], obj: Any) -> None:
    if (call := routed_call.get()) is not None:
        obj.bootstrap_host, obj.bootstrap_port, obj.bootstrap_room = *call.hand_over[:2], None
    rooms, hosts = obj.bootstrap_room, obj.bootstrap_host
    normalize(obj)
    samples = obj.parallel_sample_num
    is_paired = rooms is not None and (hosts[0] if isinstance(hosts, list) else hosts) not in (
        None,
        FAKE_BOOTSTRAP_HOST,
    )
    if call is None and not (is_paired and samples > 1):
        return
    ticket = Ticket.of_rooms(rooms) if call is None else call.hand_over.ticket
    if obj.is_single:
        obj.bootstrap_room = _enter(obj.sampling_params, ticket, Place())
        return
    places = [Place(prompt, sample) for prompt in range(obj.batch_size) for sample in range(samples)]
    if samples > 1:
        _spread(obj, places)
    obj.bootstrap_room = [
        _enter(each, ticket, place) for each, place in zip(obj.sampling_params, places, strict=False)
    ]


def _spread(obj: Any, places: list[Place]) -> None:
    """SGLang has repeated each prompt's fields sample by sample, and its answers go prompt by prompt."""
    prompts, sampling = obj.batch_size, obj.sampling_params
    for field in dataclasses.fields(obj):
        value = getattr(obj, field.name)
        if isinstance(value, list) and len(value) == len(places) and value[prompts] is value[0]:
            setattr(obj, field.name, [value[place.prompt] for place in places])
    if len(obj.rid) < len(places):
        obj.rid = [f"{obj.rid[place.prompt]}_{place.sample}" for place in places]
    obj.sampling_params = [_for_sample(sampling[place.prompt], place.sample or 0) for place in places]
    obj.batch_size, obj.parallel_sample_num = len(places), 1


def _for_sample(sampling: dict[str, Any], sample: int) -> dict[str, Any]:
    if not isinstance(seed := sampling.get("sampling_seed"), int):
        return sampling | {"n": 1}
    return sampling | {
        "n": 1,
        "sampling_seed": SamplingParams(sampling_seed=seed).for_sample(sample).sampling_seed,
    }


def _enter(sampling: dict[str, Any], ticket: Ticket, place: Place) -> int | None:
    """Returns the room. For a computed ticket, that is only SGLang's name for the request."""
    if not ticket.is_computed:
        return ticket.room(place)
    note = {_TICKET: msgspec.json.encode((ticket, place)).decode()}
    sampling["custom_params"] = {**(sampling.get("custom_params") or {}), **note}
    return secrets.randbits(62) + 1
