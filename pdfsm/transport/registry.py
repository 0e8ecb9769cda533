"""One rank's transports, best first. All their memory is allocated here, before the host takes the rest."""

from __future__ import annotations

from pdfsm.transport.base import Registration, Transport, TransportError
from pdfsm.transport.cuda_ipc import cuda_ipc_paths
from pdfsm.transport.mooncake import mooncake_paths
from pdfsm.transport.setup import Factory, Setup, unavailable
from pdfsm.transport.shm import shared_memory_paths
from pdfsm.wire.messages import Caps

_BUILT_IN: tuple[Factory, ...] = (cuda_ipc_paths, shared_memory_paths, mooncake_paths)


class TransportRegistry:
    def __init__(self, setup: Setup) -> None:
        self.paths: list[Caps] = []
        self.transports: dict[str, Transport] = {}
        self.registrations: dict[str, Registration] = {}
        """The executor takes them over, and leaves none once it is closed."""
        try:
            for factory in _BUILT_IN:
                for each in factory(setup):
                    self.paths.append(each if isinstance(each, Caps) else self._add(each, setup.is_sender))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        while self.registrations:
            self.registrations.popitem()[1].fence()
        while self.transports:
            self.transports.popitem()[1].close()

    def _add(self, transport: Transport, is_sender: bool) -> Caps:
        caps = transport.caps
        self.transports[caps.path] = transport
        try:
            if is_sender == (caps.mode == "read") and not transport.registers_on_demand:
                self.registrations[caps.path] = transport.register()
        except TransportError as error:
            if not transport.is_optional:
                raise
            self.transports.pop(caps.path).close()
            return unavailable(caps, str(error))
        return caps
