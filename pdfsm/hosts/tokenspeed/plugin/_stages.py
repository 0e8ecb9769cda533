"""Every pipeline stage runs a copy of one scheduler, so all must hear the same events in the same round."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from pdfsm import Bootstrapped, Event, Failed


class Stages:
    def __init__(self, group: Any, abort: Callable[[str, str], None]) -> None:
        """`group` has one rank of each stage."""
        self._group, self._abort, self._size = group, abort, group.size()
        self._bootstrapped: dict[str, int] = {}
        self._endings: dict[str, list[Event]] = {}

    def agree(self, ours: list[Event]) -> list[Event]:
        """A collective. An event counts once every stage has had it, and one failure is that of all."""
        news = torch.tensor([len(ours)], device="cpu")
        dist.all_reduce(news, group=self._group)
        if not news.item():
            return []
        heard: list[Any] = [None] * self._size
        dist.all_gather_object(heard, ours, self._group)
        return [agreed for events in heard for event in events if (agreed := self._count(event))]

    def _count(self, event: Event) -> Event | None:
        request_id = event.request_id
        if isinstance(event, Bootstrapped):
            self._bootstrapped[request_id] = count = self._bootstrapped.get(request_id, 0) + 1
            return event if count == self._size and request_id not in self._endings else None
        endings = self._endings.setdefault(request_id, [])
        endings.append(event)
        if len(endings) < self._size:
            if isinstance(event, Failed):
                self._abort(request_id, event.detail)
            return None
        del self._endings[request_id]
        self._bootstrapped.pop(request_id, None)
        return next((each for each in endings if isinstance(each, Failed)), event)
