"""What two ranks conclude from each other's cards. Both conclude the same."""

from __future__ import annotations

import attrs

from pdfsm._events import FailureReason
from pdfsm.layout import pairing
from pdfsm.layout.pairing import Part, Ranked
from pdfsm.wire.messages import Card, Failure, Path, printable, spell


@attrs.define
class Terms:
    paths: list[Path]
    """Those both can take. The first is in use."""
    passed_over: list[str]
    parts: tuple[Part, ...] = ()
    verify: bool = False
    refusal: Failure | None = None

    @property
    def why(self) -> str:
        local = self.paths[0].transport == "local"
        return "; ".join(["both are on one machine" if local else "both have Mooncake", *self.passed_over])


def name(card: Card, sender: bool) -> str:
    side = "sender" if sender else "receiver"
    return f"{f'TokenSpeed {side}' if card.foreign else f'{side} rank {card.rank}'} at {spell(card.address)}"


def conclude(sender: Card, receiver: Card) -> Terms:
    terms = Terms(
        [], [], verify=(sender.verify or receiver.verify) and not (sender.foreign or receiver.foreign)
    )
    obstacles: dict[str, list[str]] = {}
    for path in Path:
        obstacle = _obstacle(path, sender, receiver)
        if obstacle is None:
            terms.paths.append(path)
        elif not terms.paths:
            obstacles.setdefault(obstacle, []).append(path)
    terms.passed_over = [f"not {' or '.join(paths)}, as {obstacle}" for obstacle, paths in obstacles.items()]

    def refuse(reason: FailureReason, problem: str) -> Terms:
        detail = f"{name(sender, True)} and {name(receiver, False)} {problem}"
        return attrs.evolve(terms, refusal=Failure(reason, printable(detail), by_sender=True))

    if (sender.layout is None) != (receiver.layout is None):
        return refuse(FailureReason.LAYOUT_MISMATCH, "differ: one moves KV cache, and the other embeddings")
    if sender.layout is not None and receiver.layout is not None:
        if problem := pairing.mismatch(sender.layout, receiver.layout):
            cure = "Load the same model and cache type on both sides."
            return refuse(FailureReason.LAYOUT_MISMATCH, f"cannot map their caches: {problem}. {cure}")
        ours = Ranked(sender.layout, sender.rank, sender.ranks)
        terms.parts = pairing.parts(ours, Ranked(receiver.layout, receiver.rank, receiver.ranks))
    if not terms.paths:
        return refuse(FailureReason.TRANSPORT_ERROR, f"share no transport: {'; '.join(terms.passed_over)}")
    return terms


def _obstacle(path: Path, sender: Card, receiver: Card) -> str | None:
    ours, theirs = (card.paths.get(path, "it is not supported") for card in (sender, receiver))
    if ours and ours == theirs:
        return ours
    if ours or theirs:
        return f"on the receiver {theirs}" if theirs else f"on the sender {ours}"
    if path.transport == "local" and sender.machine != receiver.machine:
        return "the two differ in machine, user or process namespace"
    exposed = {Path.DIRECT: receiver, Path.CUDA_IPC: sender}.get(path)
    if exposed is not None and (exposed.layout is None or len(exposed.bases) != len(exposed.layout.buffers)):
        return "the cache's addresses are missing"
    return None
