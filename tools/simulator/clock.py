"""Simulated time, the one source of chance, and the transcript."""

from __future__ import annotations

import heapq
import random
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeAlias

Transcript: TypeAlias = Callable[[str], None]
Counts: TypeAlias = Counter[str | tuple[str, str]]


class Clock:
    def __init__(self, seed: int, transcript: Transcript | None = None) -> None:
        self.random, self.now = random.Random(seed), 0.0
        self.transcript = transcript
        """Takes each line, if anyone reads them. Writing one must draw no random number."""
        self.counts: Counts = Counter()
        self.scheduled = 0
        """Orders what is due at the same time."""
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []

    def at(self, time_s: float, function: Callable[..., None], *arguments: Any) -> None:
        self.scheduled += 1
        time_s = time_s if time_s > self.now else self.now
        heapq.heappush(self._agenda, (time_s, self.scheduled, function, arguments))

    def after(self, delay_s: float, function: Callable[..., None], *arguments: Any) -> None:
        self.scheduled += 1
        heapq.heappush(self._agenda, (self.now + delay_s, self.scheduled, function, arguments))

    def run(self, done: Callable[[], bool], limit_s: float) -> bool:
        """Whether `done()` came true within `limit_s`."""
        agenda, deadline_s = self._agenda, self.now + limit_s
        while not done():
            if not agenda or agenda[0][0] > deadline_s:
                self.now = deadline_s
                return False
            self.now, _, function, arguments = heapq.heappop(agenda)
            function(*arguments)
        return True

    def sleep(self, duration_s: float) -> None:
        self.run(bool, duration_s)

    def chance(self, probability: float) -> bool:
        return probability > 0 and self.random.random() < probability

    def jitter(self, mean_s: float) -> float:
        """Mostly short, and at most four times the mean."""
        share = self.random.random()
        return 4 * mean_s * share * share * share

    def say(self, who: str, text: str) -> None:
        if self.transcript:
            self.transcript(f"{self.now:9.4f} {who:<8} {text}".rstrip())

    def fault(self, kind: str, who: str, text: str = "") -> None:
        self.counts["fault", kind] += 1
        self.say(who, f"FAULT {kind} {text}")
