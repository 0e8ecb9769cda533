"""Live objects, written out flat. Equal snapshots mean that two of them will behave alike."""

from __future__ import annotations

import enum
import functools
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias, TypeVar, cast

import attrs
import msgspec
import numpy as np

from pdfsm._config import Config
from pdfsm._events import BootstrapInfo, FirstToken
from pdfsm.check.fake.host import Value
from pdfsm.check.fake.places import Pages, Pool, Rows
from pdfsm.check.fake.transport import Path
from pdfsm.check.scenario import Scenario, Script
from pdfsm.fsm.machine import Machine
from pdfsm.fsm.record import Record
from pdfsm.layout.pairing import ShardMapping
from pdfsm.layout.plan import Rect, Side
from pdfsm.layout.planner import Memory
from pdfsm.wire.messages import Failure

Snapshot: TypeAlias = tuple[Any, ...]
"""Atoms, and a `_Tag` ahead of the parts of anything else."""

_T = TypeVar("_T")
_ATOMS = frozenset(
    {type(None), bool, int, float, str, bytes, range, frozenset, Value, Pool, Pages, Rows, Scenario, Script}
)
_UNIQUE = (enum.Enum, Machine, Path, types.FunctionType)
_IMMUTABLE = (
    *_UNIQUE, msgspec.Struct, np.ndarray, types.MappingProxyType,
    Config, BootstrapInfo, FirstToken, ShardMapping, Memory, Rect, Side,
)  # fmt: skip
_MAPPINGS, _COLLECTIONS = (dict, OrderedDict), (list, deque, set)
# No guard or action reads these, so a restored object starts them afresh.
_STATISTICS: dict[str, Callable[[], Any]] = {
    "moved_bytes": int,
    "heard": int,
    "dropped": Counter,
    "busy": bool,
}
_UNORDERED = ("running", "voted")


class NotPlainData(TypeError):
    pass


@attrs.frozen(eq=False)
class _Tag:
    """With no `kind`, it stands for `about`. With `id`, for the object that was met in that place."""

    kind: Any
    about: Any
    """For a container its length, and for an object its fields."""
    statistics: tuple[str, ...] = ()
    unordered: tuple[str, ...] = ()


class Snapshots:
    def __init__(self) -> None:
        self._by_content: dict[Hashable, _Tag] = {}
        self._by_identity: dict[int, _Tag] = {}

    def share(self, value: _T) -> _T:
        """The one instance that stands for all immutable values like this one."""
        shared: _T = self._shared(value).about
        return shared

    def take(self, root: object) -> Snapshot:
        words: list[Any] = []
        met: dict[int, _Tag] = {}
        add, shared = words.append, self._by_identity

        def write(values: Iterable[Any]) -> None:
            for value in values:
                kind: type = type(value)
                if kind in _ATOMS:
                    add(value)
                elif (tag := met.get(id(value)) or shared.get(id(value))) is not None:
                    add(tag)
                elif kind is tuple:
                    add(_tag(kind, len(value)))
                    write(value)
                elif kind in _MAPPINGS or kind in _COLLECTIONS:
                    met[id(value)] = _tag(id, len(met))
                    add(_tag(kind, len(value)))
                    if value:
                        write(sorted(value) if kind is set else value)
                        if kind in _MAPPINGS:
                            write(value.values())
                elif _is_immutable(kind):
                    add(self._shared(value))
                elif kind is types.MethodType:
                    add(_tag(kind, 2))
                    write((value.__func__, value.__self__))
                else:
                    met[id(value)] = _tag(id, len(met))
                    add(tag := _object_tag(kind, tuple(vars(value)) if kind.__dictoffset__ else ()))
                    for name in tag.unordered:
                        getattr(value, name).sort()
                    write([getattr(value, name) for name in tag.about])

        write([root])
        return tuple(words)

    def _shared(self, value: object) -> _Tag:
        tag = self._by_identity.get(id(value))
        if tag is None:
            tag = self._by_content.setdefault(_content(value), _Tag(None, value))
            self._by_identity[id(tag.about)] = tag
        return tag


def restore(snapshot: Snapshot) -> Any:
    take, assign = iter(snapshot).__next__, object.__setattr__
    met: list[Any] = []

    def read(count: int) -> list[Any]:
        values = []
        for _ in range(count):
            value = take()
            if type(value) is _Tag:
                tag, kind, about = value, value.kind, value.about
                if kind is None:
                    value = about
                elif kind is id:
                    value = met[about]
                elif kind is tuple:
                    value = tuple(read(about))
                elif kind in _MAPPINGS:
                    met.append(value := kind())
                    if about:
                        value.update(zip(read(about), read(about), strict=True))
                elif kind in _COLLECTIONS:
                    met.append(value := kind())
                    if about:
                        (value.update if kind is set else value.extend)(read(about))
                elif kind is types.MethodType:
                    value = kind(*read(about))
                else:
                    met.append(value := object.__new__(kind))
                    for name, field in zip(about, read(len(about)), strict=True):
                        assign(value, name, field)
                    for name in tag.statistics:
                        assign(value, name, _STATISTICS[name]())
            values.append(value)
        return values

    return read(1)[0]


@functools.cache
def _tag(kind: Any, about: Any, statistics: tuple[str, ...] = (), unordered: tuple[str, ...] = ()) -> _Tag:
    return _Tag(kind, about, statistics, unordered)


@functools.cache
def _object_tag(kind: type, own_names: tuple[str, ...]) -> _Tag:
    if issubclass(kind, dict | list | tuple | set | int | str | np.generic):
        raise NotPlainData(f"the checker cannot copy a {kind.__name__}: keep plain data in `shared`")
    slots = [name for base in kind.__mro__ for name in getattr(base, "__slots__", ())]
    names = sorted(name for name in {*slots, *own_names} if not name.startswith("__"))
    return _tag(
        cast(Any, kind),
        tuple(name for name in names if name not in _STATISTICS),
        tuple(name for name in names if name in _STATISTICS),
        _UNORDERED if issubclass(kind, Record) else (),
    )


@functools.cache
def _is_immutable(kind: type) -> bool:
    return issubclass(kind, _IMMUTABLE)


def _content(value: Any) -> Hashable:
    kind: type = type(value)
    if kind in _ATOMS or isinstance(value, _UNIQUE):
        return kind, value
    if isinstance(value, Failure):
        return kind, value.reason, value.by_sender, value.is_surplus  # Its wording decides nothing.
    if isinstance(value, np.ndarray):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.astuple(value)
    elif attrs.has(kind):
        value = attrs.astuple(value, recurse=False)
    elif isinstance(value, dict | types.MappingProxyType):
        value = value.items()
    return kind, *map(_content, value)
