"""When messages arrive, and whether: in order, unless a fault says otherwise. Also the bootstrap servers."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import attrs
import msgspec

from pdfsm._config import secret_key
from pdfsm.protocol.link.commands import Post
from pdfsm.wire import codec
from pdfsm.wire.messages import WIRE_VERSION, Address, Envelope, Hello, Message, Ping, Pong, Welcome
from pdfsm.wire.routes import ROUTES_VERSION, NoRoute, RouteTable, SenderGroup
from tools.simulator.clock import Clock
from tools.simulator.process import Process
from tools.simulator.scenario import Scenario

_LATENCY_S = 0.004


@attrs.define(eq=False)
class _Socket:
    """One direction of a link. It reaches the process that listened when it was made, and no later one."""

    source: Process
    link: int
    target: Process | None
    last_arrival_s: float = 0.0
    losses: float = 0
    """How many of the next messages vanish."""
    lossy_until_s: float = 0.0
    """Until the other side can have noticed."""

    def is_disturbed(self, now: float) -> bool:
        """Between two ranks that are both up."""
        if self.target is None or not (self.target.is_listening and self.source.is_listening):
            return False
        is_late = max(self.lossy_until_s, self.last_arrival_s - 4 * _LATENCY_S) > now
        peer = self.source.manager.peers.get(self.link)
        is_theirs = peer is not None and peer.epoch == self.target.rank.info.epoch
        return is_late or (is_theirs and self.link not in self.target.manager.peers)


class Network:
    def __init__(self, clock: Clock, scenario: Scenario) -> None:
        self._clock, self._scenario = clock, scenario
        self.listeners: dict[Address, Process] = {}
        self.processes: dict[str, Process] = {}
        """By name: all that ever started."""
        self._sockets: dict[tuple[Process, int], _Socket] = {}
        self._listings: dict[Address, dict[int, dict[int, Sequence[Process]]]] = {}
        """By server, DP rank and stage: the group that registered last."""
        self._delayed_until_s = 0.0

    def add(self, group: Sequence[Process]) -> None:
        self.listeners.update({each.address: each for each in group})
        self.processes.update({each.name: each for each in group})
        if (instance := group[0].instance).is_sender:
            stages = self._listings.setdefault(instance.server, {}).setdefault(instance.config.dp_rank, {})
            stages[instance.config.pp_rank] = group

    def send(self, source: Process, post: Post) -> None:
        clock, socket, envelope = self._clock, self._sockets.get((source, post.link)), post.message
        if socket is None:
            socket = _Socket(source, post.link, self.listeners.get(post.address))
            self._sockets[source, post.link] = socket
        for message in envelope.messages:
            clock.counts["heartbeats" if type(message) in (Ping, Pong) else "messages"] += 1
        if clock.transcript:
            target = socket.target.name if socket.target else "nobody"
            clock.say(source.name, f"-> {target}: {', '.join(map(_describe, envelope.messages))}")
        secret = secret_key(source.instance.config)
        packet = codec.encode(envelope, secret) if self._scenario.codec else envelope
        socket.last_arrival_s = max(socket.last_arrival_s, clock.now + clock.jitter(_LATENCY_S))
        clock.at(socket.last_arrival_s, self._arrive, socket, packet)

    def hang_up(self, source: Process, link: int) -> None:
        self._sockets.pop((source, link), None)

    def look_up(self, server: Address) -> tuple[RouteTable | NoRoute, float]:
        """The answer, and how long it takes. The first rank of the first DP group serves it."""
        groups = self._listings.get(server, {})
        if 0 not in groups or not (first := groups[0][0][0]).is_listening or first.is_frozen:
            return NoRoute("no answer"), 0.25
        listed = {}
        for dp_rank, stages in groups.items():
            head, *rest = map(_listed, stages.values())
            listed[dp_rank] = msgspec.structs.replace(head, later_stages=tuple(rest))
        table = RouteTable(ROUTES_VERSION, self._scenario.payload, first.instance.config.dp_size, listed)
        return table, self._clock.jitter(_LATENCY_S)

    def disturb(self, kind: str, ours: Sequence[Process], theirs: Sequence[Process]) -> None:
        """Strikes one direction of a link between the two groups, or all of them."""
        clock, found = self._clock, self._between(ours, theirs) + self._between(theirs, ours)
        delay_s = clock.random.uniform(0.1, 3)
        for socket in [clock.random.choice(found)] if found and clock.chance(0.7) else found:
            assert socket.target is not None
            clock.fault(kind, socket.source.name, f"-> {socket.target.name}")
            if kind == "long_delay":
                self._delay(socket, delay_s)
                continue
            socket.losses += 1 if kind == "lost_message" else math.inf
            socket.lossy_until_s = math.inf
            if kind == "reset":
                self._reset(socket)

    def delay(self, source: Process, target: Process, delay_s: float) -> None:
        for socket in self._between([source], [target]):
            self._delay(socket, delay_s)

    def disturbance(self) -> str | None:
        if self._clock.now < self._delayed_until_s:
            return "messages are held up, and even a dead rank's renew its lease"
        broken = next((each for each in self._sockets.values() if each.is_disturbed(self._clock.now)), None)
        return f"{broken.source.name} has a broken connection" if broken else None

    def _between(self, sources: Sequence[Process], targets: Sequence[Process]) -> list[_Socket]:
        return [each for each in self._sockets.values() if each.source in sources and each.target in targets]

    def _delay(self, socket: _Socket, delay_s: float) -> None:
        socket.last_arrival_s = max(socket.last_arrival_s, self._clock.now + delay_s)
        self._delayed_until_s = max(self._delayed_until_s, socket.last_arrival_s)

    def _reset(self, socket: _Socket) -> None:
        if self._sockets.get((socket.source, socket.link)) is socket:
            socket.source.rank.io.broken_links.add(socket.link)

    def _arrive(self, socket: _Socket, packet: Envelope | bytes) -> None:
        clock, target = self._clock, socket.target
        if target is None or not target.is_listening:
            if target is None or not target.vanished:
                self._reset(socket)
        elif socket.losses:
            socket.losses -= 1
        else:
            socket.lossy_until_s = min(socket.lossy_until_s, clock.now + 10 * _LATENCY_S)
            target.receive(packet)
            if clock.chance(self._scenario.noise_rate):
                clock.after(
                    clock.jitter(clock.random.choice((0.01, 0.5))), self._repeat, target.address, packet
                )

    def _repeat(self, address: Address, packet: Envelope | bytes) -> None:
        """To whoever has the address by now. Only a secret tells a flipped bit from a true message."""
        clock, target, kind = self._clock, self.listeners[address], "repeated_message"
        if isinstance(packet, bytes) and clock.chance(0.5):
            at, kind = clock.random.randrange(len(packet)), "garbage_message"
            flipped = bytes([packet[at] ^ 1]) + packet[at + 1 :]
            packet = packet[:at] + (flipped if target.instance.config.secret else b"")
        clock.counts["fault", kind] += 1
        if target.is_listening:
            target.receive(packet)


def _listed(group: Sequence[Process]) -> SenderGroup:
    info, addresses = group[0].rank.info, tuple(each.address for each in group)
    pp_rank = info.pp_rank if info.pp_size > 1 else None
    return SenderGroup(info.epoch, addresses, info.layout, wire=WIRE_VERSION, pp_rank=pp_rank)


def _describe(message: Message) -> str:
    if isinstance(message, Hello | Welcome):
        return type(message).__name__
    return re.sub(r", \w+=(None|\(\)|\{\}|b'')", "", repr(message))
