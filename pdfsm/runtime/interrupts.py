"""Keeps Ctrl-C from tearing a step of the protocol in half, when that runs on the main thread."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

_SIGNALS = (int(signal.SIGINT), int(signal.SIGTERM))
_PATIENCE_S = 1.0


class DeferredSignals:
    """The host's handlers run on leaving the block. A signal repeated after a second goes through at once.

    It calls `_signal`, because `signal` takes several times as long to wrap the results.
    """

    __slots__ = ("_caught", "_handlers", "_inside", "_raised")

    def __enter__(self) -> DeferredSignals:
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._caught: dict[int, float] = {}
        self._raised: BaseException | None = None
        self._inside = False
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._catch)
            self._inside = True
        return self

    @property
    def has_caught(self) -> bool:
        return bool(self._caught)

    def __exit__(self, leaving: object, *_: object) -> None:
        self._inside = False  # First, so that a handler which an interrupt leaves in place defers nothing.
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        for number in self._caught:
            self._handlers[number](number, None)
        if self._raised is not None and leaving is None:  # In a user's guard, it only failed that request.
            raise self._raised

    def _catch(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if not self._inside or now - self._caught.setdefault(number, now) > _PATIENCE_S:
            self._caught.pop(number, None)
            _signal.signal(number, self._handlers[number])
            try:
                self._handlers[number](number, frame)
            except BaseException as error:
                self._raised = error
                raise
