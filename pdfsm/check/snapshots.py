"""Copies of live objects, and keys that are equal when two of them will behave alike."""

from __future__ import annotations

import enum
import functools
import io
import pickle
import types
from collections import deque
from collections.abc import Hashable
from typing import Any, TypeVar

import attrs
import msgspec
import numpy as np

from pdfsm._config import Config
from pdfsm._events import BootstrapInfo
from pdfsm.check.fake.transport import Path
from pdfsm.check.pool import Value
from pdfsm.check.scenarios import Scenario, Script
from pdfsm.fsm.machine import Machine
from pdfsm.fsm.record import Record
from pdfsm.layout.pairing import ShardMapping
from pdfsm.layout.planner import Memory
from pdfsm.wire.messages import Failure

_T = TypeVar("_T")
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, range, Value})
_UNIQUE = (enum.Enum, Machine, Scenario, Script, Path)
_IMMUTABLE = (*_UNIQUE, msgspec.Struct, Config, BootstrapInfo, ShardMapping, Memory)

# No guard or action reads these, apart from `clocks`, which repeats each record's `running`.
_IRRELEVANT = {
    "moved_bytes",
    "dropped",
    "observer",
    "machines",
    "timeouts",
    "clocks",
    "_absence",
    "__weakref__",
    "__orig_class__",
}
_UNORDERED = {"running", "voted"}


class Snapshots:
    def __init__(self) -> None:
        self._shared: list[Any] = []
        self._by_content: dict[Hashable, int] = {}
        self._by_identity: dict[int, int] = {}

    def share(self, value: _T) -> _T:
        """The one instance that stands for all immutable values like this one."""
        shared: _T = self._shared[self._number(value)]
        return shared

    def save(self, root: object) -> bytes:
        file = io.BytesIO()
        pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.persistent_id = self._reference  # type: ignore[method-assign]
        pickler.dump(root)
        return file.getvalue()

    def load(self, saved: bytes) -> Any:
        """Only ever given what `save` returned in this process."""
        unpickler = pickle.Unpickler(io.BytesIO(saved))
        unpickler.persistent_load = self._shared.__getitem__  # type: ignore[method-assign]
        return unpickler.load()

    def key(self, root: object) -> Hashable:
        """The object graph, written out flat. An object met again is named by when it was first met."""
        words: list[Any] = []
        met: dict[int, int] = {}
        stack: list[Any] = [root]
        while stack:
            value = stack.pop()
            kind: type = type(value)
            if kind in _ATOMS:
                words.append(value)
            elif kind in (list, tuple, deque, set, frozenset):
                words += list, len(value)
                stack += sorted(value) if kind in (set, frozenset) else value
            elif isinstance(value, dict):
                words += dict, len(value)
                stack += _entries(value)
            elif _is_immutable(kind) or kind is np.ndarray:
                words += Snapshots, self._number(value)
            elif kind is types.MethodType:
                words.append(value.__func__)
                stack.append(value.__self__)
            elif id(value) in met:
                words += id, met[id(value)]
            else:
                met[id(value)] = len(met)
                words.append(kind)
                stack += [getattr(value, name) for name in _slots(kind)]
                if isinstance(value, Record):
                    words += *sorted(value.running), Record, *sorted(value.voted), Record
                if kind.__dictoffset__:
                    stack += [each for name, each in sorted(vars(value).items()) if name not in _IRRELEVANT]
        return tuple(words)

    def _reference(self, value: object) -> int | None:
        kind: type = type(value)
        return self._number(value) if _is_immutable(kind) else None

    def _number(self, value: object) -> int:
        number = self._by_identity.get(id(value))
        if number is None:
            number = self._by_content.setdefault(_content(value), len(self._shared))
            if number == len(self._shared):
                self._shared.append(value)
                self._by_identity[id(value)] = number
        return number


@functools.cache
def _is_immutable(kind: type) -> bool:
    return issubclass(kind, _IMMUTABLE)


@functools.cache
def _slots(kind: type) -> list[str]:
    names = [name for base in kind.__mro__ for name in getattr(base, "__slots__", ())]
    left_out = _IRRELEVANT | _UNORDERED if issubclass(kind, Record) else _IRRELEVANT
    return [name for name in names if name not in left_out]


def _entries(mapping: dict[Any, Any]) -> list[Any]:
    """Order matters, except among names, and among the ranks whose votes carry nothing."""
    unordered = all(
        type(key) is str or (type(key) is int and value is None) for key, value in mapping.items()
    )
    return [each for entry in (sorted(mapping.items()) if unordered else mapping.items()) for each in entry]


def _content(value: Any) -> Hashable:
    kind: type = type(value)
    if kind in _ATOMS or isinstance(value, _UNIQUE):
        return kind, value
    if isinstance(value, Failure):
        return kind, value.reason, value.by_sender  # Its wording decides nothing.
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.astuple(value)
    elif attrs.has(kind):
        value = attrs.astuple(value, recurse=False)
    elif isinstance(value, np.ndarray):
        value = value.tolist()
    elif isinstance(value, dict):
        value = value.items()
    return kind, *map(_content, value)
