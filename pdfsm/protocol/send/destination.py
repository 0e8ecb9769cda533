"""What a sending request knows of one receiver, and has told it."""

from __future__ import annotations

import attrs

from pdfsm.protocol.send.claimant import Claimant, SendSession


@attrs.define(eq=False)
class Destination:
    sessions: list[SendSession] = attrs.Factory(list)
    is_complete: bool = False
    announced: tuple[int, int, int, bool, bool] | None = None
    """`start`, `stop`, `layers`, `last` and `sealed` of its latest `ChunkReady`."""
    shown: tuple[int, bool] | None = None
    """`stop` and `last` of the chunk whose page tables it has."""

    @property
    def is_ready(self) -> bool:
        return self.is_complete and all(each.ready for each in self.sessions)

    @property
    def is_served(self) -> bool:
        sealed = self.announced is not None and self.announced[4]
        return sealed and all(each.finished for each in self.sessions)

    @property
    def may_be_reading(self) -> bool:
        return self.announced is not None and any(
            caps.mode == "read" for each in self.sessions for caps in each.peer.terms.agreed
        )

    def add(self, session: SendSession) -> None:
        self.sessions.append(session)
        claimant = session.claimant
        is_whole = claimant.is_complete and len(self.sessions) == claimant.count
        # If its stages leave a gap in another sender stage, that one names the layers. This one only waits.
        self.is_complete = is_whole and session.claim.buffers in (0, _buffers(claimant))


def _buffers(claimant: Claimant) -> int:
    return sum([len(stage.layout.buffers) for stage in claimant.stages.values() if stage.layout])
