"""What both explorers hold the protocol to."""

from __future__ import annotations

import enum


class Property(enum.StrEnum):
    ONE_ENDING = "one ending"
    DONE_MEANS_RIGHT = "done means right"
    HANDS_OFF = "no write after release"
    HOLDS = "a state holds what it says"
    FENCE_FAILED_IS_TRUE = "no false alarm"
    SPEC_RUNS = "the spec is what runs"
    RANKS_AGREE = "ranks agree"
    CAN_FINISH = "every state can finish"
    NO_LEAK = "nothing leaks"
    NO_NEEDLESS_FAILURE = "no failure without a cause"
    TOLD_AT_ONCE = "a latecomer is told at once"
    SERVED_AT_ONCE = "a healthy peer is served at once"
    NO_EXCEPTION = "no exception"


class Violation(Exception):
    def __init__(self, broken: Property, detail: str) -> None:
        super().__init__(f"{broken}: {detail}")
        self.broken, self.detail = broken, detail
