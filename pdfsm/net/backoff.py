"""How long to wait before asking a bootstrap server again."""

from __future__ import annotations

import random

_FIRST_S, _LONGEST_S = 0.025, 1.0
_random = random.SystemRandom()  # Ranks that the host has seeded alike must not ask in step.


def backoff_s(failures: int) -> float:
    return min(_FIRST_S * 1.5 ** min(failures, 32), _LONGEST_S) * _random.uniform(0.5, 1.0)
