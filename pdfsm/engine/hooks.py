"""For what an engine does without telling its transfer layer."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any


def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """`around` runs in the method's place, and gets the method first. On a class, the instance is next."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs)

    setattr(owner, name, wrapper)


def caller_with(*attributes: str) -> Any:
    """The nearest object up the stack that has these, or None. An engine passes no reference to itself."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if all(inspect.getattr_static(owner, name, frame) is not frame for name in attributes):
            return owner
        frame = frame.f_back
    return None
