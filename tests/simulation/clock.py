"""Simulated time, the one source of chance, and the transcript."""

import heapq
import random
from collections import Counter


class Violation(AssertionError):
    """A promise was broken."""

    def __init__(self, promise, problem):
        super().__init__(f"{promise}: {problem}")
        self.promise = promise


class Clock:
    def __init__(self, seed, transcript=None):
        self.random = random.Random(seed)
        self.now = 0.0
        self.tick = 0
        """Orders things that happen at the same time."""
        self.transcript = transcript
        """Takes each line, if anyone reads them. Writing one must draw no random number."""
        self.counts = Counter()
        self._agenda = []
        self._entries = 0

    def at(self, time_s, function, *arguments):
        self._entries += 1
        heapq.heappush(self._agenda, (max(time_s, self.now), self._entries, function, arguments))

    def after(self, delay_s, function, *arguments):
        self.at(self.now + delay_s, function, *arguments)

    def run(self, done, limit_s):
        """Whether `done()` came true within `limit_s`."""
        agenda, deadline_s = self._agenda, self.now + limit_s
        while not done():
            if not agenda or agenda[0][0] > deadline_s:
                self.now = deadline_s
                return False
            self.now, _, function, arguments = heapq.heappop(agenda)
            self.tick += 1
            function(*arguments)
        return True

    def sleep(self, duration_s):
        self.run(lambda: False, duration_s)

    def chance(self, probability):
        return probability > 0 and self.random.random() < probability

    def jitter(self, mean_s):
        """Mostly short, and at most four times the mean."""
        return 4 * mean_s * self.random.random() ** 3

    def say(self, who, text):
        if self.transcript:
            self.transcript(f"{self.now:9.4f} {who:<8} {text}")

    def fault(self, kind, who, text=""):
        self.counts["fault", kind] += 1
        self.say(who, f"FAULT {kind} {text}")
