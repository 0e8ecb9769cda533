"""What a check reports. Whatever is not ok has a cure."""

from __future__ import annotations

from typing import Literal

import attrs

from pdfsm.observe.escaping import escaped


@attrs.frozen
class Finding:
    """A warning rules out some uses, and a problem is something broken."""

    topic: str
    status: Literal["ok", "warning", "problem"]
    text: str = attrs.field(converter=escaped)
    cure: str = attrs.field(default="", converter=escaped)

    def __str__(self) -> str:
        line = f"{self.status:9}{self.topic:15}{self.text}"
        return f"{line}\n{'':24}Cure: {self.cure}" if self.cure else line


def ok(topic: str, text: str) -> Finding:
    return Finding(topic, "ok", text)


def warning(topic: str, text: str, cure: str) -> Finding:
    return Finding(topic, "warning", text, cure)


def problem(topic: str, text: str, cure: str) -> Finding:
    return Finding(topic, "problem", text, cure)
