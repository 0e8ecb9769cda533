"""A handle per request, for hosts that ask each request for its state. All share one `poll()` a round."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Protocol

from pdfsm import Event, Failed
from pdfsm.engine.outcomes import is_final

__all__ = ["StatusHandle", "StatusHandles"]


class _Endpoint(Protocol):
    def poll(self) -> list[Event]: ...

    def status(self, request_id: str) -> str | None: ...


class StatusHandles:
    """Takes over the endpoint's events. All ranks must make and poll their handles in the same order."""

    def __init__(self, endpoint: _Endpoint) -> None:
        self._endpoint, self._round = endpoint, 0
        self._live: dict[str, StatusHandle] = {}

    def add(self, request_id: str, on_event: Callable[[Event], None] | None = None) -> StatusHandle:
        """Call it after `register`, and before the next poll."""
        if request_id in self._live:
            raise ValueError(f"request {request_id!r} has a handle already")
        handle = self._live[request_id] = StatusHandle(self, request_id, on_event)
        return handle

    def poll(self) -> None:
        """Starts a round. A handle that is asked twice in one round does so by itself."""
        self._round += 1
        self.deal(self._endpoint.poll())

    def deal(self, events: Iterable[Event]) -> None:
        """For the events that `drain` and `close` return."""
        for event in events:
            if (handle := self._live.get(event.request_id)) is not None:
                if is_final(event):
                    handle.final_event = event
                    del self._live[event.request_id]
                if handle._on_event is not None:
                    handle._on_event(event)


class StatusHandle:
    def __init__(
        self, owner: StatusHandles, request_id: str, on_event: Callable[[Event], None] | None
    ) -> None:
        self.request_id = request_id
        self.final_event: Event | None = None
        self._owner, self._on_event, self._round = owner, on_event, -1

    def poll(self) -> str:
        """The name of the request's state. The pages are pdfsm's until it is "Success" or "Failed"."""
        owner = self._owner
        if self.final_event is None and self._round == owner._round:
            owner.poll()
        self._round = owner._round
        if self.final_event is not None:
            return "Failed" if isinstance(self.final_event, Failed) else "Success"
        return owner._endpoint.status(self.request_id) or "Bootstrapping"
