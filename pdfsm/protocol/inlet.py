"""Memory that peers write into, and the fence that ends their writing: `specs/inlet.toml`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pdfsm.fsm.record import Record, action, guard
from pdfsm.protocol.commands import DestroyInlet, Opened, OpenInlet
from pdfsm.protocol.ring import Ring
from pdfsm.wire.messages import Path

if TYPE_CHECKING:
    from pdfsm.protocol.intake import Intake, Piece


class Inlet(Record):
    """One generation of a ring, or of the engine that exposes the cache. A fence ends the generation."""

    __slots__ = ("intake", "opened", "orphans", "path", "pieces", "retired_bytes", "ring", "suspects")

    SPEC = "inlet"
    SIGNALS = frozenset(
        {"wanted", "opened", "broken", "orphaned", "settled", "fence", "destroyed", "closing"}
    )

    def __init__(self, intake: Intake, path: Path) -> None:
        super().__init__()
        self.intake, self.path = intake, path
        self.ring = None if path is Path.DIRECT else Ring(intake.node.config.staging_bytes)
        self.opened: Opened | None = None
        self.pieces: dict[Piece, None] = {}
        """Those that a peer may still write."""
        self.orphans: set[Piece] = set()
        """Those of them that no request wants any more."""
        self.suspects: set[Piece] = set()
        self.retired_bytes = 0

    @guard
    def has_no_orphans(self) -> bool:
        return not self.orphans

    @guard
    def has_overdue_orphans(self) -> bool:
        return not self.suspects.isdisjoint(self.orphans)

    @guard
    def is_half_retired(self) -> bool:
        return self.ring is not None and 2 * self.retired_bytes >= self.ring.size_bytes

    @action
    def open(self) -> None:
        self.intake.node.commands.append(OpenInlet(self, self.path))

    @action
    def admit(self, opened: Opened) -> None:
        self.opened = opened
        self.intake.stirred = True

    @action
    def mark_suspects(self) -> None:
        self.suspects = set(self.orphans)

    @action
    def step_aside(self) -> None:
        """New pieces go to the next generation."""
        del self.intake.inlets[self.path]
        self.intake.stirred = True

    @action
    def fail_queued(self, why: str | None) -> None:
        self.intake.fail_queued(self.path, why or "it took longer than bootstrap_timeout_s")

    @action
    def destroy(self) -> None:
        assert self.opened is not None
        for piece in self.pieces:
            self.intake.stop_listening(piece)
        self.intake.node.commands.append(DestroyInlet(self, self.opened.handle))

    @action
    def retry_pieces(self) -> None:
        for piece in list(self.pieces):
            self.intake.retry(piece)
        self.opened = None
