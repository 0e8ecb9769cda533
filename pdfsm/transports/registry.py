"""One rank's transports, best first. All their memory is allocated here, before the host takes the rest."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Sequence

import msgspec

from pdfsm._config import BUILT_IN_TRANSPORTS, TRANSPORT_GROUP
from pdfsm.transports.base import Registration, Transport, TransportError
from pdfsm.transports.cuda_ipc import cuda_ipc_paths
from pdfsm.transports.mooncake.paths import mooncake_paths
from pdfsm.transports.setup import NO_POOL, Factory, Setup, unavailable
from pdfsm.transports.shm import shared_memory_paths
from pdfsm.transports.tcp.paths import tcp_paths
from pdfsm.wire.messages import Caps

MODES = ("write", "staged", "read")
_MAX_PATHS = 64
_AUTO: tuple[Factory, ...] = (cuda_ipc_paths, shared_memory_paths, mooncake_paths, tcp_paths)
_NIXL = importlib.metadata.EntryPoint("nixl", "pdfsm.transports.nixl.paths:nixl_paths", TRANSPORT_GROUP)


class TransportRegistry:
    def __init__(self, setup: Setup) -> None:
        self.paths: list[Caps] = []
        self.transports: dict[str, Transport] = {}
        self.registrations: dict[str, Registration] = {}
        """The executor takes them over, and leaves none once it is closed."""
        try:
            for factory in factories(setup.config.transport):
                paths = factory(setup)
                self.transports |= {each.caps.path: each for each in paths if isinstance(each, Transport)}
                for each in paths:
                    self.paths.append(each if isinstance(each, Caps) else self._open(each, setup.is_sender))
            if not self.transports:
                reasons = "; ".join(f"not {caps.path}, as {caps.unavailable_reason}" for caps in self.paths)
                raise ValueError(f"transport={setup.config.transport!r} has no path to offer: {reasons}")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        while self.registrations:
            self.registrations.popitem()[1].fence()
        while self.transports:
            self.transports.popitem()[1].close()

    def _open(self, transport: Transport, is_sender: bool) -> Caps:
        caps = transport.caps
        try:
            if is_sender == (caps.mode == "read") and not transport.registers_on_demand:
                self.registrations[caps.path] = transport.register()
        except TransportError as error:
            if not transport.is_optional:
                raise
            self.transports.pop(caps.path).close()
            return unavailable(caps, str(error))
        return caps


def factories(name: str) -> Sequence[Factory]:
    """Those of `auto` also serve `local`, `mooncake` and `tcp`, and tell the peer why a path is ruled out."""
    if name == "nixl":
        return [_NIXL.load()]
    return _AUTO if name in BUILT_IN_TRANSPORTS else [_Plugin(name)]


class _Plugin:
    """Another package's factory, with a check of what it returns."""

    def __init__(self, name: str) -> None:
        found = list(importlib.metadata.entry_points(group=TRANSPORT_GROUP, name=name))
        if not found:
            raise ImportError(f"no package lists transport {name!r} in {TRANSPORT_GROUP}: install it here")
        packages = [each.dist.name if each.dist else each.module for each in found]
        if len(found) > 1:
            raise ImportError(f"{' and '.join(packages)} each offer transport {name!r}: keep only one")
        self._name, self._title = name, f"transport {name!r} ({found[0].value}, of {packages[0]})"
        try:
            self._factory = found[0].load()
        except Exception as error:
            raise ImportError(
                f"{self._title} cannot be imported: {error!r}. Install what it needs, or reinstall it"
            ) from error
        if not callable(self._factory):
            raise TypeError(f"{self._title} is not callable: its entry point must name a function of a Setup")

    def __call__(self, setup: Setup) -> Sequence[Transport | Caps]:
        try:
            paths = self._factory(setup)
        except Exception as error:
            error.add_note(f"It was raised by {self._title}.")
            raise
        listed = paths if isinstance(paths, list | tuple) else [paths]
        if problem := self._problem(paths):
            for each in listed:
                if isinstance(each, Transport):
                    each.close()
            raise TypeError(f"{self._title} {problem}")
        return list(listed) if setup.cache else [_staged_only(each) for each in listed]

    def _problem(self, paths: object) -> str:
        if not isinstance(paths, list | tuple) or not 0 < len(paths) <= _MAX_PATHS:
            return f"returned {paths!r:.80}: return a list of 1 to {_MAX_PATHS} Transport objects"
        seen: set[str] = set()
        for each in paths:
            caps = getattr(each, "caps", None) if isinstance(each, Transport) else each
            if not isinstance(caps, Caps):
                return f"returned {each!r:.80} as a path: subclass Transport, and set its caps to a Caps"
            try:
                # The peer would drop a handshake with these in it.
                msgspec.convert(msgspec.structs.astuple(caps), Caps)
            except msgspec.ValidationError as error:
                return f"has invalid {caps!r}: {error}. Names are strings, and limits positive integers"
            if caps.transport != self._name:
                return f"calls itself {caps.transport!r}: set Caps.transport to {self._name!r}"
            if caps.mode not in MODES:
                return f"has the unknown mode {caps.mode!r}: use one of {', '.join(MODES)}"
            if caps.path in seen:
                return f"has two paths named {caps.path!r}: give each a name of its own"
            if isinstance(each, Caps) != bool(caps.unavailable_reason):
                return f"must give {caps.path!r} as a Transport, or else as Caps with an unavailable_reason"
            seen.add(caps.path)
        return ""


def _staged_only(path: Transport | Caps) -> Transport | Caps:
    if isinstance(path, Caps) or path.caps.mode == "staged":
        return path
    path.close()
    return unavailable(path.caps, NO_POOL)
