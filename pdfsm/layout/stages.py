"""Whether the pipeline stages of the two sides hold the same buffers, each exactly once."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from pdfsm.layout.buffers import Layout
from pdfsm.layout.pairing import PACKING_CURE, unreadable

_LISTED_NAMES = 16


def overlap(side: str, stages: Sequence[Layout]) -> str | None:
    holders: dict[str, int] = {}
    for stage, layout in enumerate(stages):
        if twice := [each.name for each in layout.buffers if holders.setdefault(each.name, stage) != stage]:
            return f"stages {holders[twice[0]]} and {stage} of the {side} both hold {_listed(layout, twice)}"
    return None


def gap(side: str, stages: Sequence[Layout], other: Layout) -> str | None:
    """What `other` holds, and none of the side's stages."""
    held = {each.name: each for layout in stages for each in layout.buffers}
    if not (missing := [each for each in other.buffers if each.name not in held and not each.optional]):
        return None
    is_all_missing = len(missing) == len(other.buffers)
    return (
        unreadable("receiver" if side == "sender" else "sender", missing, held.values())
        or unreadable(side, held.values() if is_all_missing else (), other.buffers)
        or f"no stage of the {side} holds {_listed(other, [each.name for each in missing])}"
    )


def explained(problem: str) -> str:
    if problem.endswith(PACKING_CURE):
        return f"{problem}."
    return f"{problem}. Each side's stages must hold every layer once: check their first_layer."


def _listed(layout: Layout, names: Collection[str]) -> str:
    wanted = set(names)
    in_order = (each.name for each in sorted(layout.buffers, key=lambda each: each.layer))
    *first, last = (name for name in in_order if name in wanted)
    skipped = len(first) - _LISTED_NAMES
    shown = itertools.chain(first[:_LISTED_NAMES], [f"{skipped} more"] * (skipped > 0), [last])
    return ", ".join(shown)
