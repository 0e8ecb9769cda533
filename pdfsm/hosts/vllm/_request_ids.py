"""vLLM spells a request's place in its HTTP call in the request's id."""

from __future__ import annotations

import hashlib
import itertools
import re
from typing import Any

from pdfsm.engine.handover import Place

_MAX_NAME = 200
_SAMPLE = re.compile(r"(\d{1,9})_(.*)", re.DOTALL)
_PROMPT = re.compile(r"(cmpl-.*?)-(\d{1,9})(?:-[0-9a-f]{8})?", re.DOTALL)
_serial = itertools.count()


def call_and_place(request_id: str) -> tuple[str, Place]:
    sample, prompt = None, 0
    if match := _SAMPLE.fullmatch(request_id):
        sample, request_id = int(match[1]), match[2]
    if match := _PROMPT.fullmatch(request_id):
        request_id, prompt = match[1], int(match[2])
    return hashlib.sha256(ascii(request_id).encode()).hexdigest()[:16], Place(prompt, sample)


def id_at(call: str, place: Place) -> str:
    return f"{place.sample or 0}_cmpl-{call}-{place.prompt}"


def name_transfer(request: Any) -> str:
    return f"{request.request_id[:_MAX_NAME]}/{next(_serial)}"


def request_of(transfer_id: str) -> str:
    return transfer_id.rpartition("/")[0]
