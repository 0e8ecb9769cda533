"""Connections that deliver in order, unless a fault says otherwise, and the bootstrap servers."""

import math
import re

import attrs

from pdfsm._config import secret_key
from pdfsm.wire import codec
from pdfsm.wire.messages import Hello, Ping, Pong, Welcome
from pdfsm.wire.routes import NoRoute, RouteTable, SenderGroup

_LATENCY_S = 0.004


@attrs.define(eq=False)
class Connection:
    """One direction of a link. It reaches the process that listened when it was made, and no later one."""

    source: object
    target: object
    last_arrival_s: float = 0.0
    losses: float = 0
    """How many of the next messages vanish."""
    lossy_until_s: float = 0.0
    """Until the other side can have noticed."""
    is_reset: bool = False

    def is_disturbed(self, link, now):
        """Between two ranks that are both up."""
        if self.target is None or not self.target.is_listening:
            return False
        is_late = max(self.lossy_until_s, self.last_arrival_s - 4 * _LATENCY_S) > now
        peer = self.source.node.peers.get(link)
        is_theirs = peer is not None and peer.group == self.target.host.epoch
        return is_late or (is_theirs and link not in self.target.node.peers)


class Network:
    def __init__(self, clock, scenario):
        self.clock, self.scenario = clock, scenario
        self.listeners = {}
        self.delayed_until_s = 0.0
        self.listings = {}
        """By server and DP rank: the host that registered last."""

    def send(self, rank, post):
        """False if the connection is known to be gone."""
        clock, connection = self.clock, rank.connections.get(post.link)
        if connection is None:
            connection = rank.connections[post.link] = Connection(rank, self.listeners.get(post.address))
        if connection.is_reset:
            return False
        for message in post.envelope.messages:
            clock.counts["heartbeats" if isinstance(message, Ping | Pong) else "messages"] += 1
        if clock.transcript:
            target = connection.target.name if connection.target else "nobody"
            clock.say(rank.name, f"-> {target}: {', '.join(map(_describe, post.envelope.messages))}")
        packet = post.envelope, post.frame
        if self.scenario.codec:
            packet = codec.encode(*packet, secret_key(rank.node.config))
        connection.last_arrival_s = max(connection.last_arrival_s, clock.now + clock.jitter(_LATENCY_S))
        clock.at(connection.last_arrival_s, self._arrive, connection, packet)
        return True

    def disturb(self, kind, ranks, others):
        """Strikes one direction of a link between the two groups, or all of them."""
        clock = self.clock
        found = [
            connection
            for sources, targets in ((ranks, others), (others, ranks))
            for rank in sources
            for connection in rank.connections.values()
            if connection.target in targets
        ]
        delay_s = clock.random.uniform(0.1, 3)
        for connection in [clock.random.choice(found)] if found and clock.chance(0.7) else found:
            clock.fault(kind, connection.source.name, f"-> {connection.target.name}")
            if kind == "long_delay":
                connection.last_arrival_s = max(connection.last_arrival_s, clock.now + delay_s)
                self.delayed_until_s = max(self.delayed_until_s, connection.last_arrival_s)
            else:
                connection.losses += 1 if kind == "lost_message" else math.inf
                connection.lossy_until_s = math.inf
                connection.is_reset |= kind == "reset"

    def look_up(self, server):
        """The answer, and how long it takes. The first rank of the first DP group serves it."""
        hosts = self.listings.get(server, {})
        if 0 not in hosts or not hosts[0].ranks[0].is_listening or hosts[0].ranks[0].is_frozen:
            return NoRoute("no answer"), 0.25
        groups = {
            dp_rank: SenderGroup(
                host.epoch,
                tuple(rank.node.card.address for rank in host.ranks),
                host.ranks[0].node.card.layout,
            )
            for dp_rank, host in hosts.items()
        }
        dp_size = hosts[0].instance.config.dp_size
        table = RouteTable(codec.PROTOCOL_VERSION, self.scenario.cargo, dp_size, groups)
        return table, self.clock.jitter(_LATENCY_S)

    def _arrive(self, connection, packet):
        clock, target = self.clock, connection.target
        if target is None or not target.is_listening:
            # A machine that lost power sends no reset.
            connection.is_reset |= target is None or not target.vanished
        elif connection.losses:
            connection.losses -= 1
        else:
            connection.lossy_until_s = min(connection.lossy_until_s, clock.now + 10 * _LATENCY_S)
            self._hand_over(target, packet)
            if clock.chance(self.scenario.repeat_rate):
                clock.counts["fault", "repeated_message"] += 1
                delay_s = clock.jitter(clock.random.choice((0.01, 0.5)))
                clock.after(delay_s, self._replay, target.node.card.address, packet)

    def _replay(self, address, packet):
        """To whoever has the address by now."""
        self._hand_over(self.listeners[address], packet)

    def _hand_over(self, target, packet):
        if self.scenario.codec:
            packet = codec.decode(packet, secret_key(target.node.config))
        target.receive(*packet)


def _describe(message):
    if isinstance(message, Hello | Welcome):
        return type(message).__name__  # Cards hold real addresses, which differ from process to process.
    return re.sub(r"(, \w+=(None|\(\)|b''))|<|: '\w+'>", "", repr(message))
