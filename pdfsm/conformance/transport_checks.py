"""Checks of the contract in `transports/base.py`, on a bare transport."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence

import numpy as np

from pdfsm.conformance.processes import Process, Processes, eventually, require
from pdfsm.conformance.subject import BUFFERS
from pdfsm.conformance.transport_rank import Bytes, Copy, TransportRank, noise

_SENT, _BLANK, _REUSED = 1, 2, 3
"""Seeds of what memory holds."""
_LEAK_ROUNDS = 3


class _Pair:
    """An initiator and a target, not yet connected. Either may be one of another pair."""

    def __init__(
        self, run: Processes, initiator: Process | None = None, target: Process | None = None
    ) -> None:
        self.subject, reads = run.subject, run.subject.mode == "read"
        names, second = (
            ("receiver", "sender") if reads else ("sender", "receiver"),
            "second " * bool(run.started),
        )
        self.initiator = initiator or run.start(second + names[0], TransportRank, not reads)
        self.target = target or run.start(second + names[1], TransportRank, reads)
        self.sender, self.receiver = (self.target, self.initiator) if reads else (self.initiator, self.target)
        self.peer, caps = self.target.name, self.initiator("caps")
        self.limit_bytes = min(caps.max_transfer_bytes, self.subject.buffer_bytes)
        origin = np.zeros(1, np.int64)
        self.largest = [Copy(each, origin, origin, self.limit_bytes) for each in range(BUFFERS)]
        del self.largest[caps.max_in_flight :]
        if target is None:
            self.register()

    def register(self) -> None:
        self.descriptor = self.target("register")

    def connect(self, doing: str = "") -> None:
        self.initiator("connect", self.peer, self.descriptor, doing=doing)

    def fill(self) -> None:
        self.sender("fill", _SENT)
        self.receiver("fill", _BLANK)

    def move(self, copies: Sequence[Copy], doing: str = "") -> None:
        self.fill()
        self.initiator("move", self.peer, copies, doing=doing)
        wrong = np.count_nonzero(self.receiver("read") != self.expected(copies))
        runs = " and ".join(sorted({str(each.run_bytes) for each in copies}))
        require(not wrong, f"{wrong} bytes are wrong after runs of {runs} bytes were reported done")

    def expected(self, copies: Sequence[Copy]) -> Bytes:
        sent, memory = noise(self.subject, _SENT), noise(self.subject, _BLANK)
        for buffer, sources, destinations, size in copies:
            for source, destination in zip(sources.tolist(), destinations.tolist(), strict=True):
                memory[buffer, destination : destination + size] = sent[buffer, source : source + size]
        return memory

    def stream(self) -> None:
        """Keeps transfers under way, and returns once they are seen to land."""
        self.fill()
        self.initiator("submit", self.peer, self.largest, True)
        lands = eventually(self.subject, lambda: self.receiver("changed_bytes", _BLANK))
        require(lands, "nothing arrived from a healthy peer")

    def hang_up(self, doing: str) -> None:
        self.initiator("cancel", doing=f"in cancel, {doing}")
        self.initiator("ended")
        self.initiator("disconnect", self.peer, doing=f"in Connection.close, {doing}")

    def peek(self, addresses: Sequence[int]) -> Bytes | None:
        """The receiver's memory, even while it is frozen. `None` where only the receiver can read it."""
        if self.subject.device == "cpu":
            with contextlib.suppress(OSError), open(f"/proc/{self.receiver.pid}/mem", "rb") as memory:
                rows = []
                for address in addresses:
                    memory.seek(address)
                    rows.append(np.frombuffer(memory.read(self.subject.buffer_bytes), np.uint8))
                return np.stack(rows)
        return None


def exact_bytes(run: Processes) -> None:
    """Scattered runs of odd and even lengths arrive, and no other byte changes."""
    pair, random, buffer_bytes = _Pair(run), np.random.default_rng(0), run.subject.buffer_bytes
    pair.connect()
    pair.move(pair.largest)
    for lengths in ((1, 7, 128, 4099), (2, 4096, 65537, 1 << 17)):
        copies = []
        for buffer, length in enumerate(lengths):
            size = min(length, pair.limit_bytes)
            places = (buffer_bytes - 3) // size
            count = max(1, min(places // 2, pair.limit_bytes // size, run.subject.size_bytes >> 13))
            sources, destinations = (random.choice(places, count, replace=False) for _ in range(2))
            if run.subject.mode == "staged":  # A slot is one stretch.
                destinations = np.arange(count) + places - count
            copies.append(Copy(buffer, sources * size + 3, destinations * size + 1, size))
        pair.move(copies)


def true_status(run: Processes) -> None:
    """With the peer frozen no call blocks, `done` means stored, and nothing lands after `failed`."""
    pair, subject = _Pair(run), run.subject
    pair.connect()
    pair.move(pair.largest)
    pair.fill()
    addresses, origin = pair.receiver("addresses"), np.zeros(1, np.int64)
    # The first fits any socket's buffer.
    copies = [Copy(0, origin, origin, min(4096, pair.limit_bytes)), *pair.largest[1:]]
    pair.target.freeze()
    pair.initiator("submit", pair.peer, copies, doing="in submit, with its peer frozen")
    pair.initiator("is_idle", subject.quiet_s, doing="in poll, with its peer frozen")
    pair.initiator("cancel", doing="in cancel, with its peer frozen")
    ended, then = pair.initiator("ended"), pair.peek(addresses)
    pair.target.thaw()
    then = pair.receiver("read") if then is None else then
    time.sleep(subject.quiet_s)
    now, expected = pair.receiver("read"), pair.expected(copies)
    for copy, status, _ in ended:
        row = copy.buffer
        if status == "done":
            require(
                np.array_equal(then[row], expected[row]), "'done' was reported before the bytes were stored"
            )
        elif status == "failed":
            require(np.array_equal(then[row], now[row]), "bytes landed after 'failed': report 'in_doubt'")


def late_write(run: Processes) -> None:
    """Memory is reused after the fence, or after a reader's close, and a late transfer leaves it intact."""
    pair = _Pair(run)
    for is_frozen in (True, False):
        (_late_read if run.subject.mode == "read" else _late_write)(pair, is_frozen)
    pair.connect("connecting anew")
    pair.move(pair.largest, "after the fence")


def _late_write(pair: _Pair, is_frozen: bool) -> None:
    subject, sender, receiver, fenced = pair.subject, pair.sender, pair.receiver, pair.descriptor
    state = "frozen in mid-write" if is_frozen else "writing"

    def require_intact(which: str) -> None:
        sender("is_idle", subject.quiet_s)
        time.sleep(subject.quiet_s)
        changed = receiver("changed_bytes", _REUSED)
        require(not changed, f"{changed} bytes changed after the fence, {which}")

    pair.connect()
    pair.stream()
    if is_frozen:
        sender.begin("freeze_midway")
        sender.await_frozen()
    receiver("fence", doing=f"in fence, with the sender {state}")
    # Pages are the host's as soon as the fence returns. A ring is used only once it is registered again.
    if subject.mode == "write":
        receiver("fill", _REUSED)
    pair.register()
    if subject.mode == "staged":
        receiver("fill", _REUSED)
    sender.thaw()
    require_intact(f"from a sender that was {state}")
    pair.hang_up("after the peer's fence")
    if is_frozen:
        sender("begin_connect", "fenced", fenced)
        if sender("is_connected", "fenced", 5 * subject.quiet_s):
            sender("submit", "fenced", pair.largest)
            require_intact("over a new connection to the fenced descriptor")
            sender("cancel")
            sender("ended")
        sender("disconnect", "fenced")


def _late_read(pair: _Pair, is_frozen: bool) -> None:
    pair.connect()
    pair.stream()
    if is_frozen:
        pair.sender.freeze()
        pair.receiver("is_idle", pair.subject.quiet_s / 4, doing="in poll, with its peer frozen")
    pair.hang_up("with the sender frozen in mid-read" if is_frozen else "in mid-read")
    pair.receiver("fill", _REUSED)
    pair.sender.thaw()
    time.sleep(pair.subject.quiet_s)
    changed = pair.receiver("changed_bytes", _REUSED)
    require(not changed, f"{changed} bytes changed after the connection was closed")


def first_contact(run: Processes) -> None:
    """A peer that is frozen before the first contact holds up neither an old connection nor a new one."""
    healthy = _Pair(run)
    frozen, initiator = _Pair(run, healthy.initiator), healthy.initiator
    healthy.connect()
    frozen.fill()
    frozen.target.freeze()
    initiator("begin_connect", frozen.peer, frozen.descriptor)
    doing = "while its first contact with another peer is frozen"
    if initiator("is_connected", frozen.peer, run.subject.quiet_s, doing=doing):
        # Some libraries make contact only now.
        initiator("submit", frozen.peer, frozen.largest[-1:], doing=doing)
        initiator("is_idle", run.subject.quiet_s, doing=doing)
        initiator("set_aside")
    healthy.move(healthy.largest[:1], doing)
    initiator("disconnect", healthy.peer, doing=f"in Connection.close, {doing}")
    healthy.connect(f"connecting {doing}")
    healthy.move(healthy.largest[:1], doing)


def peer_death(run: Processes) -> None:
    """Either end is killed in mid-transfer. The other lives, and serves a new peer."""
    first = _Pair(run)
    first.connect()
    first.stream()
    # It finds the requests of a dead peer when it wakes.
    first.target.freeze()
    time.sleep(run.subject.quiet_s / 4)
    first.initiator.kill()
    first.target.thaw()
    second = _Pair(run, target=first.target)
    second.descriptor = first.descriptor
    if run.subject.mode != "read":
        second.target("fence", doing="in fence, after its peer was killed")
        second.register()
    second.connect()
    second.move(second.largest, "after another peer was killed")
    second.stream()
    second.target.kill()
    second.initiator("is_idle", run.subject.quiet_s, doing="in poll, after its peer was killed")
    second.hang_up("after its peer was killed")
    third = _Pair(run, second.initiator)
    third.connect("connecting, after another peer was killed")
    third.move(third.largest, "after another peer was killed")


def leaks(run: Processes) -> None:
    """Threads, descriptors and registrations do not grow with connections, fences or transports."""
    pair = _Pair(run)

    def use() -> None:
        pair.connect()
        pair.initiator("move", pair.peer, pair.largest[:1])
        pair.initiator("submit", pair.peer, pair.largest)
        pair.hang_up("in mid-transfer")
        pair.target("fence")

    def reconnect() -> None:
        use()
        pair.register()

    def reopen() -> None:
        use()
        for each in run.started:
            each("close")
            each("open")
        pair.register()

    _require_flat(run, reconnect, "a connection and a fence")
    _require_flat(run, reopen, "opening and closing the transport")


def _require_flat(run: Processes, repeat: Callable[[], None], what: str) -> None:
    repeat()
    time.sleep(run.subject.quiet_s)
    before = {each: each("held") for each in run.started}
    for _ in range(_LEAK_ROUNDS):
        repeat()

    def growth() -> list[str]:
        # One more may be a pool that has filled. A leak adds one in each round.
        return [
            f"the {each.name}'s {name} grew from {counts[name]} to {count}"
            for each, counts in before.items()
            for name, count in each("held").items()
            if count > counts[name] + 1
        ]

    if not eventually(run.subject, lambda: not growth(), run.subject.patience_s / 4):
        require(not (found := growth()), f"in {_LEAK_ROUNDS} rounds of {what}, {'; '.join(found)}")
