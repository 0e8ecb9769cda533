"""One rank's transports. Bytes really move, by the production plans; when, and whether, is up to the dice."""

import zlib

import attrs
import numpy as np

from pdfsm.kernels import host_copy
from pdfsm.layout import planner
from pdfsm.layout.planner import Memory
from pdfsm.protocol.commands import Opened
from pdfsm.wire.messages import Path, Register
from tests.simulation.clock import Violation
from tests.simulation.memory import address

_BASE = 1 << 32
_BLOCK_BYTES = 64
_WORK_S = 0.004
_WRITE_FAULTS = ("refused_write", "failed_write", "late_write", "late_write", "slow_write", "held_write")
_LOCAL_FAULTS = ("refused_write", "slow_write", "held_write")


@attrs.define(eq=False)
class Landing:
    rank: object
    ring: np.ndarray
    destroyed: bool = False
    _asked_at: dict = attrs.Factory(dict)

    def stamp(self, write, asked_at):
        """Called as a write starts and as it lands. No later pull may have got its slot in between."""
        start = write.spans[0][0]
        for block in range(start // _BLOCK_BYTES, -(-(start + write.size_bytes) // _BLOCK_BYTES)):
            if self._asked_at.get(block, 0) > asked_at and not self.destroyed:
                problem = f"{self.rank.name} reused the slot of pull {write.pull.number} before it landed"
                raise Violation("done means right", problem)
            self._asked_at[block] = asked_at


class Transport:
    def __init__(self, rank):
        self.rank, self.node, self.run, self.clock = rank, rank.node, rank.run, rank.clock
        self.landings = []
        self.flying = {}
        """By write: whether its link can give it up. A copy into shared memory runs to its end."""

    # The receiving side.

    def open(self, command):
        if self.clock.chance(self.run.scenario.write_fault_rate / 8):
            self.clock.fault("failed_inlet", self.rank.name)
            self.run.troubled.add(self.rank.host.instance)
            self.rank.later(_WORK_S, self.rank.submit, self.node.signal, command.inlet, "broken", "no memory")
            return
        size_bytes = 0 if command.path is Path.DIRECT else self.node.config.staging_bytes
        name = f"{self.rank.name}/{len(self.landings)}"
        landing = self.run.landings[name] = Landing(self.rank, np.zeros(size_bytes, np.uint8))
        self.landings.append(landing)
        opened = Opened(Register(command.path, name, _BASE, size_bytes), landing)
        self.rank.later(self.clock.jitter(_WORK_S), self.rank.submit, self._admit, command.inlet, opened)

    def _admit(self, inlet, opened):
        self.node.signal(inlet, "opened", opened)
        opened.handle.destroyed = inlet.opened is None

    def destroy(self, command):
        self.rank.later(self.clock.jitter(5 * _WORK_S), self._destroyed, command)

    def _destroyed(self, command):
        command.handle.destroyed = True
        self.rank.submit(self.node.signal, command.inlet, "destroyed")

    def copy(self, copy):
        self.rank.later(self.clock.jitter(_WORK_S / 2), self._start_copy, copy, self.clock.tick)

    def _start_copy(self, copy, asked_at):
        is_in_place = isinstance(copy.source, Memory)
        if copy.revoked:
            self.rank.submit(self.node.copied, copy)
        elif is_in_place and self.clock.chance(self.run.scenario.write_fault_rate / 2):
            self.clock.fault("failed_import", self.rank.name)
            copy.error = "the sender's memory cannot be mapped"
            self.rank.submit(self.node.copied, copy)
        elif self.clock.chance(self.run.scenario.write_fault_rate / (1 if is_in_place else 4)):
            self.clock.fault("held_copy", self.rank.name)
            self.run.abort_now(self.rank, copy.piece.leg.item.request, at_sender=is_in_place)
            if is_in_place:  # So that the read can end before the news comes.
                self.run.delay_news(self._exporter(copy), self.rank)
            self.rank.later(self.clock.random.uniform(0, 0.3), self._end_copy, copy, asked_at)
        else:
            self.rank.later(self.clock.jitter(_WORK_S), self._end_copy, copy, asked_at)

    def _end_copy(self, copy, asked_at):
        source = copy.source
        if source is not None:
            if not isinstance(source, Memory):
                source += address(copy.handle.ring) - _BASE
            plan = planner.plan(copy.parts, copy.cuts, source, copy.destination)
            if self.rank.pool is not None:
                self.rank.pool.admit(lambda: host_copy.copy(plan), asked_at, self.rank.name)
            elif copy.destination.owner[0].flags.writeable:
                host_copy.copy(plan)
            else:
                raise Violation("final means hands off", f"a tensor of {self.rank.name} was written late")
        if isinstance(source, Memory) and self.clock.chance(0.8):  # Else the word could not be mapped.
            copy.held = self._exporter(copy).published_halts <= copy.halts
        if copy.verify:
            packed = np.empty(copy.size_bytes, np.uint8)
            plan = planner.plan(copy.parts, copy.cuts, address(packed), copy.destination)
            host_copy.copy([rect.reversed() for rect in plan])
            copy.checksum = zlib.crc32(packed)
        self.rank.submit(self.node.copied, copy)

    def _exporter(self, copy):
        return next(rank for rank in self.run.ranks if rank.name.encode() == copy.ipc)

    # The sending side.

    def write(self, write):
        self.flying[write] = True
        self.rank.later(self.clock.jitter(_WORK_S / 4), self._start, write)

    def hang_up(self, link):
        for write, can_give_up in list(self.flying.items()):
            if write.link == link and can_give_up:
                self._end(write, "the link has ended")

    def _start(self, write):
        clock, path = self.clock, write.pull.path
        if write not in self.flying or write.revoked:
            self._end(write, "the request has ended")
            return
        self.run.note_write()
        if write.verify:
            write.checksum = zlib.crc32(_gather(write))
        fault = self._draw_fault(write)
        if path is Path.CUDA_IPC or fault == "refused_write":
            self._end(write, fault)
            return
        if path is not Path.DIRECT:
            self.run.landings[write.landing.name].stamp(write, self.run.pulled_at[write.pull.number])
        delay_s = clock.jitter(2 * _WORK_S)
        if fault in ("late_write", "slow_write", "held_write"):
            delay_s += clock.random.uniform(0, clock.random.choice((0.1, 0.5, 3.0)))
        if fault == "held_write":
            self.run.abort_now(self.rank, write.leg[0])
        if path is Path.SHARED_MEMORY:
            self.flying[write] = False
            self.rank.later(delay_s, self._land, write, None, fault)
            return
        write.clean = False
        if fault in ("failed_write", "late_write"):
            self.rank.later(min(delay_s, clock.jitter(_WORK_S)), self._end, write, fault)
        if fault != "failed_write":
            # Without a gather, the engine reads the source as late as it writes.
            packed = _gather(write) if path is Path.STAGED and clock.chance(0.5) else None
            clock.after(delay_s, self._land, write, packed, fault)

    def _draw_fault(self, write):
        if write.pull.path is Path.CUDA_IPC or not self.clock.chance(self.run.scenario.write_fault_rate):
            return None
        kinds = _WRITE_FAULTS if write.pull.path.transport == "mooncake" else _LOCAL_FAULTS
        flips = ("flipped_bit",) if write.verify and write.pull.path is not Path.DIRECT else ()
        kind = self.clock.random.choice(kinds + flips)
        self.clock.fault(kind, self.rank.name, f"pull {write.pull.number}")
        self.run.troubled.add((write.leg[0].room_number,))
        return kind

    def _land(self, write, packed, fault):
        landing, path = self.run.landings[write.landing.name], write.pull.path
        if path is not Path.SHARED_MEMORY:
            if landing.destroyed or not landing.rank.is_alive:
                self.rank.later(0, self._end, write, "the receiver's engine is gone")
                return
            if landing.rank.is_frozen:
                self.clock.at(landing.rank.thaws_s + self.clock.jitter(0.1), self._land, write, packed, fault)
                return
        self.clock.say(landing.rank.name, f"pull {write.pull.number} lands")
        asked_at = self.run.pulled_at[write.pull.number]
        if path is Path.DIRECT:
            plan = planner.plan(write.parts, write.cuts, write.source, write.destination)
            landing.rank.pool.admit(lambda: host_copy.copy(plan), asked_at, landing.rank.name)
        else:
            landing.stamp(write, asked_at)
            packed = _gather(write) if packed is None else packed
            packed[0] ^= fault == "flipped_bit"
            for start, size_bytes in write.spans:
                landing.ring[start - _BASE :][:size_bytes], packed = packed[:size_bytes], packed[size_bytes:]
        if fault != "late_write":
            self.rank.later(self.clock.jitter(_WORK_S / 4), self._end, write, None)

    def _end(self, write, error):
        if write in self.flying:
            del self.flying[write]
            write.error, write.clean = error, write.clean or error is None
            self.rank.submit(self.node.written, write)


def _gather(write):
    packed = np.empty(write.size_bytes, np.uint8)
    host_copy.copy(planner.plan(write.parts, write.cuts, write.source, address(packed)))
    return packed
