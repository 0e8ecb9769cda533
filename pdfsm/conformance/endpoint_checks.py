"""Checks of whole requests, between real endpoints that use the path under test."""

from __future__ import annotations

import itertools
import tempfile
import time
from collections.abc import Sequence

from pdfsm.conformance.endpoint_rank import TOKEN_BYTES, EmbeddingRank, KVRank, Shape
from pdfsm.conformance.processes import Process, Processes, Violation, eventually, require

_rooms = itertools.count(1)
_PLAIN = Shape()
_PEER_TIMEOUT_S = 1.5


class _Request:
    """It starts at once. Each side is all the ranks of a group."""

    def __init__(
        self,
        run: Processes,
        senders: Sequence[Process],
        receivers: Sequence[Process],
        share: float = 1.0,
        prefix_tokens: int = 0,
    ) -> None:
        self.room, self._subject, self._ranks = next(_rooms), run.subject, [*receivers, *senders]
        tokens, port = max(1, int(share * run.subject.size_bytes) // TOKEN_BYTES - 3), senders[0]("port")
        for each in receivers:
            each("receive", self.room, port, tokens, prefix_tokens)
        for each in senders:
            each.begin("send", self.room, tokens)

    def ending(self, rank: Process, when: str) -> str:
        if not eventually(self._subject, lambda: rank("ending", self.room, doing=f"polling {when}")):
            raise Violation(f"a request hangs on the {rank.name} {when}:\n{rank('story', self.room)}")
        return str(rank("ending", self.room))

    def require_done(self, when: str) -> None:
        """A receiver checks its whole cache as soon as it hears of the success."""
        for rank in self._ranks:
            ending = self.ending(rank, when)
            require(ending == "done", f"a request failed on the {rank.name} {when}: {ending}")

    def require_ended(self, rank: Process, when: str, lost_sender: bool) -> None:
        """It must fail, unless the receiver can read the rest without the sender."""
        is_done = self.ending(rank, when) == "done"
        may_succeed = lost_sender and self._subject.mode == "read"
        require(may_succeed or not is_done, f"half a request was reported done {when}")


def _start(run: Processes, name: str, is_sender: bool, **fields: object) -> Process:
    return run.start(name, KVRank, is_sender, _PLAIN, 0, "", fields)


def _start_pair(run: Processes, **fields: object) -> tuple[Process, Process]:
    return _start(run, "sender", True, **fields), _start(run, "receiver", False, **fields)


def _stop_midway(run: Processes, sender: Process, receiver: Process, victim: Process) -> _Request:
    """Returns a request, in the middle of which the victim is frozen."""
    initiator = receiver if run.subject.mode == "read" else sender
    initiator("plant", "freeze")
    request = _Request(run, [sender], [receiver])
    initiator.await_frozen()
    if victim is not initiator:
        victim.freeze()
        initiator.thaw()
    return request


def _finish(run: Processes) -> None:
    living = [each for each in run.started if not each.killed]
    for each in living:
        require(each("is_healthy"), f"the {each.name}'s endpoint reports ill health")
    for each in living:
        each.begin("close")
    for each in living:
        each.result()


def unequal_layouts(run: Processes) -> None:
    """Scattered pages, between other TP sizes, page sizes and axis orders, with a prefix left alone."""
    head_first = "page head token dim"
    for shapes in ((Shape(16, ranks=2), Shape(1)), (Shape(32, head_first), Shape(8, ranks=2))):
        with tempfile.TemporaryDirectory() as folder:
            senders, receivers = (
                [
                    run.start(
                        f"{side} rank {rank}", KVRank, side == "sender", shape, rank, f"{folder}/{side}", {}
                    )
                    for rank in range(shape.ranks)
                ]
                for side, shape in zip(("sender", "receiver"), shapes, strict=True)
            )
            sizes = ((1 / 8, 21), (0, 0), (1 / 32, 0))
            for request in [_Request(run, senders, receivers, *size) for size in sizes]:
                request.require_done(f"from {shapes[0]} to {shapes[1]}")
            for each in senders + receivers:
                each.require_alive()
                each.kill()


def embeddings(run: Processes) -> None:
    """Tensors that were never registered move too."""
    sender, receiver = (run.start(side, EmbeddingRank, side == "sender") for side in ("sender", "receiver"))
    for request in [_Request(run, [sender], [receiver], share) for share in (1, 0)]:
        request.require_done("for an embedding")
    _finish(run)


def failed_transfer(run: Processes) -> None:
    """One transfer ends in doubt. Its request fails with the cause, its pages stay intact, the next works."""
    sender, receiver = _start_pair(run)
    (receiver if run.subject.mode == "read" else sender)("plant", "fail")
    request = _Request(run, [sender], [receiver])
    for each in (receiver, sender):
        ending = request.ending(each, "after a transfer failed")
        require(
            ending.startswith("TRANSPORT_ERROR"),
            f"after a transfer failed, the {each.name} reported {ending!r}",
        )
    _Request(run, [sender], [receiver]).require_done("after an earlier one failed")
    time.sleep(2 * run.subject.quiet_s)  # A staged path is fenced only now.
    _Request(run, [sender], [receiver]).require_done("after the fence")
    _finish(run)


def slow_peer(run: Processes) -> None:
    """Each side in turn runs only a fifth of the time, and no request fails."""
    sender, receiver = _start_pair(run)
    for slow, other in ((sender, receiver), (receiver, sender)):
        request, deadline = (
            _stop_midway(run, sender, receiver, slow),
            time.monotonic() + run.subject.patience_s,
        )
        time.sleep(run.subject.quiet_s)
        while not other("ending", request.room) and time.monotonic() < deadline:
            slow.freeze()
            time.sleep(run.subject.quiet_s / 10)
            slow.thaw()
            time.sleep(run.subject.quiet_s / 40)
        slow.thaw()
        request.require_done(f"with a slow {slow.name}")
    _finish(run)


def bad_neighbour(run: Processes) -> None:
    """While one peer is frozen in mid-transfer, and after it is killed, another is served."""
    sender, receiver = _start_pair(run)
    for is_sender in (True, False):
        bad = _start(run, f"bad {'sender' if is_sender else 'receiver'}", is_sender)
        _stop_midway(run, *((bad, receiver) if is_sender else (sender, bad)), bad)
        _Request(run, [sender], [receiver], 1 / 4).require_done(f"beside a frozen {bad.name[4:]}")
        bad.kill()
        _Request(run, [sender], [receiver], 1 / 4).require_done(f"beside a killed {bad.name[4:]}")


def frozen_peer(run: Processes) -> None:
    """A peer freezes in mid-transfer. The request fails, its pages are reused, and the thaw harms nothing."""
    sender, receiver = _start_pair(run, peer_timeout_s=_PEER_TIMEOUT_S * run.subject.scale)
    for frozen, other in ((sender, receiver), (receiver, sender)):
        request, when = _stop_midway(run, sender, receiver, frozen), f"after the {frozen.name} was thawed"
        request.require_ended(other, f"with the {frozen.name} frozen", lost_sender=frozen is sender)
        frozen.thaw()
        request.require_ended(frozen, when, lost_sender=frozen is sender)
        time.sleep(run.subject.quiet_s)
        for each in (sender, receiver):
            each("require_intact", when)
        _Request(run, [sender], [receiver]).require_done(when)
    _finish(run)


def restarted_peer(run: Processes) -> None:
    """A peer is killed in mid-transfer. The request fails, and its successor at the same port is served."""
    timeout_s = _PEER_TIMEOUT_S * run.subject.scale
    sender, receiver = _start_pair(run, peer_timeout_s=timeout_s)
    for is_sender in (True, False):
        port, (victim, other) = sender("port"), (sender, receiver) if is_sender else (receiver, sender)
        request, when = _stop_midway(run, sender, receiver, victim), f"after the {victim.name} was killed"
        victim.kill()
        successor = _start(run, f"new {victim.name}", is_sender, port=port, peer_timeout_s=timeout_s)
        request.require_ended(other, when, lost_sender=is_sender)
        sender, receiver = (successor, receiver) if is_sender else (sender, successor)
        _Request(run, [sender], [receiver]).require_done(f"{when} and restarted")
    _finish(run)
