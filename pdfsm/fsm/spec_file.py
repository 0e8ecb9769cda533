"""Reads one spec file, which may be only a part of a lifecycle."""

from __future__ import annotations

import io
import json
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from pdfsm.fsm.spec import VERSION, Hook, Seconds, Signal, SpecError, State, Transition, unknown

MAX_SPEC_BYTES = 1 << 20


class _Fields(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    version: int
    extends: Annotated[str, msgspec.Meta(pattern=r"^[\w-]+$")] | None = None
    name: str = ""
    about: str = ""
    initial: str = ""
    sets: dict[str, tuple[str, ...]] = {}
    signals: dict[str, Any] = {}
    states: dict[str, Any] = {}
    transitions: tuple[Transition, ...] = ()
    ignore: dict[str, tuple[str, ...]] = {}
    hooks: tuple[Hook, ...] = ()
    timeouts: dict[str, Any] = {}
    events: tuple[str, ...] = ()


class SpecFile(NamedTuple):
    path: Path
    table: dict[str, Any]
    """Exactly the keys that the file has, with their types checked."""


def parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SPEC_BYTES + 1)
        if len(data) > MAX_SPEC_BYTES:
            raise SpecError(path, "file", f"larger than the limit of {MAX_SPEC_BYTES} bytes")
        # Editors on Windows save a byte order mark, CRLF or UTF-16.
        return tomllib.loads(io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read())
    except (OSError, UnicodeError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise SpecError(path, "file", str(error)) from None


def read(path: Path) -> SpecFile:
    table = parse(path)
    if table.get("version") not in range(1, VERSION + 1):
        raise SpecError(
            path, "version", f"is {table.get('version')!r}, and this release reads 1 to {VERSION}"
        )
    fields: _Fields = _convert(path, "", table, _Fields)
    for key, since in (("extends", 2), ("ignore", 3)):
        if key in table and fields.version < since:
            raise SpecError(path, key, f"needs `version = {VERSION}`")
    # msgspec does not name the keys of a mapping in its errors, so those are converted one by one.
    for name, entry in fields.signals.items():
        _convert(path, f"signals.{name}", entry, Signal)
    for name, entry in fields.states.items():
        if _convert(path, f"states.{name}", entry, State).ignore and fields.version == VERSION:
            raise SpecError(
                path, f"states.{name}.ignore", f"belongs in the table [ignore], as `{name} = [...]`"
            )
    for name, entry in fields.timeouts.items():
        _convert(path, f"timeouts.{name}", entry, Seconds)
    return SpecFile(path, table)


def _convert(path: Path, key: str, value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$")
        if found := re.fullmatch(r"Object contains unknown field `(.*)`", problem):
            table = {".tran": Transition, ".hook": Hook}.get(where[:5], kind)
            problem = unknown("field", found[1], table.__struct_encode_fields__)
        raise SpecError(path, (key + where.rstrip("`")).lstrip(".") or "top level", problem) from None
