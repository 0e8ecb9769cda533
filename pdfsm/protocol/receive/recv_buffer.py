"""Memory that peers write into, and the fence that ends their writing: `specs/recv_buffer.toml`."""

from __future__ import annotations

from pdfsm.fsm.record import Record, action, guard
from pdfsm.layout.ring import Ring
from pdfsm.protocol.link.commands import Fence, Register
from pdfsm.protocol.link.context import Context
from pdfsm.wire.messages import BufferInfo, Caps, Descriptor


class RecvBuffer(Record):
    """A ring, or the cache itself. It outlives its registrations, each of which a fence ends."""

    __slots__ = ("ctx", "error", "exposed", "info", "path", "ring")

    SPEC = "recv_buffer"
    SIGNALS = frozenset({"wanted", "opened", "broken", "retired", "fence", "fenced", "closing"})
    SETS = frozenset({"unfenced"})

    def __init__(self, ctx: Context, caps: Caps) -> None:
        super().__init__()
        self.ctx, self.path = ctx, caps.path
        self.ring = Ring(caps.ring_bytes or ctx.config.staging_bytes) if caps.mode == "staged" else None
        self.info: BufferInfo | None = None
        """Set while new transfers may point into it."""
        self.exposed: dict[Record, int] = {}
        """The transfers that a peer may still write, with their sizes."""
        self.error = ""

    @property
    def retired_bytes(self) -> int:
        return sum([size_bytes for each, size_bytes in self.exposed.items() if "in_doubt" in each.sets])

    @guard
    def is_half_retired(self) -> bool:
        return self.ring is not None and 2 * self.retired_bytes >= self.ring.size_bytes

    @guard
    def is_closing(self) -> bool:
        return self.ctx.closed

    @action
    def register(self) -> None:
        self.ctx.command(Register(self, self.path))

    @action
    def note_descriptor(self, descriptor: Descriptor) -> None:
        self.info, self.error = (
            BufferInfo(self.path, descriptor, self.ring.size_bytes if self.ring else 0),
            "",
        )

    @action
    def note_slow_start(self) -> None:
        self.error = "it took longer than bootstrap_timeout_s"

    @action
    def note_error(self, why: str) -> None:
        self.error = why

    @action
    def clear_error(self) -> None:
        self.error = ""

    @action
    def fence(self) -> None:
        self.info = None
        self._tell_transfers("fencing")
        self.ctx.command(Fence(self, self.path))

    @action
    def release_transfers(self) -> None:
        self._tell_transfers("fenced")

    @action
    def give_up_transfers(self, why: str | None) -> None:
        self.error = f"its fence failed: {why or 'it did not end in time'}"
        self._tell_transfers("unfenced")

    def _tell_transfers(self, signal: str) -> None:
        for transfer in list(self.exposed):
            self.ctx.signal(transfer, signal)
