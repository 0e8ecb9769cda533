"""Caches at real addresses, and the values that belong in them. The reference uses no planner."""

import numpy as np

from pdfsm.layout.buffers import Axis, BufferLayout, GroupLayout, Layout
from tests.simulation.clock import Violation

FREE, UNWRITTEN, SCRATCH = -1, -2, -3
_CONTENT_STRIDE = 1 << 16


def values(content, *shape):
    """Every value differs from all others in the run."""
    return (np.arange(np.prod(shape), dtype=np.int32) + content * _CONTENT_STRIDE).reshape(shape)


def address(array):
    return array.__array_interface__["data"][0]


class Pool:
    """One rank's KV pages, as [buffer, page, token, head, value]."""

    def __init__(self, scenario, instance, rank):
        self.scenario, self.page_size = scenario, instance.page_size
        held = max(1, scenario.heads // instance.ranks)
        first = rank * scenario.heads // instance.ranks
        self.heads = slice(first, first + held)
        middle = (held, self.page_size) if instance.heads_first else (self.page_size, held)
        self.raw = np.full((2 * scenario.layers, instance.pages, *middle, scenario.width), FREE, np.int32)
        self.array = self.raw.swapaxes(2, 3) if instance.heads_first else self.raw
        self.bases = address(self.raw) + np.arange(len(self.raw)) * self.raw.strides[0]
        self.leased_at = {}
        """By page: the tick at which a live request got it."""
        inner, strides = (Axis("dim", scenario.width, 4),), self.array.strides[1:4]
        self.layout = Layout(
            (GroupLayout("kv", self.page_size, instance.pages),),
            tuple(
                BufferLayout(f"b{index}", 0, index // 2, "int32", 4, scenario.heads, *strides, inner)
                for index in range(len(self.raw))
            ),
        )

    def lease(self, pages, tick):
        self.array[:, pages] = UNWRITTEN
        self.leased_at.update(dict.fromkeys(pages, tick))

    def release(self, pages):
        self.array[:, pages] = FREE
        for page in pages:
            del self.leased_at[page]

    def reference(self, content, tokens):
        """[buffer, token, head, value] for this rank's heads."""
        whole = values(content, tokens, len(self.raw), self.scenario.heads, self.scenario.width)
        return whole.swapaxes(0, 1)[:, :, self.heads]

    def compute(self, pages, reference, start, stop, layers):
        buffers = slice(2 * layers.start, 2 * layers.stop)
        for token in range(start, stop):
            entry, offset = divmod(token, self.page_size)
            self.array[buffers, pages[entry], offset] = reference[buffers, token]

    def holds(self, pages, content, prefix, tokens):
        """Whether those tokens are in place, and the rest of their pages untouched."""
        found = self.array[:, pages].reshape(len(self.raw), -1, *self.array.shape[3:])
        expected = np.full_like(found, UNWRITTEN)
        expected[:, prefix:tokens] = self.reference(content, tokens)[:, prefix:]
        return np.array_equal(found, expected)

    def admit(self, write, asked_at, who):
        """Runs a write, which may change only pages whose owner had them when it was asked for."""
        before = self.raw.copy()
        write()
        for page in np.flatnonzero((before != self.raw).any(axis=(0, 2, 3, 4))).tolist():
            if self.leased_at.get(page, asked_at + 1) > asked_at:
                raise Violation(
                    "final means hands off", f"page {page} of {who} was written after its release"
                )
