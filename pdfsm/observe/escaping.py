"""Keeps text from users and peers from forging log lines or steering a terminal."""

from __future__ import annotations


def escaped(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
