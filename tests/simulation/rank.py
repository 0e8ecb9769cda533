"""One process: a production node, with stand-ins for `runtime/loop.py` and `runtime/world.py`."""

import math
from collections import deque

from pdfsm.embedding.bridge import EncoderNode, PrefillNode
from pdfsm.protocol import commands
from pdfsm.protocol.receiver import ReceiverNode
from pdfsm.protocol.sender import SenderNode
from pdfsm.wire.messages import Card, Path, Pull
from tests.simulation.memory import Pool
from tests.simulation.promises import Witness
from tests.simulation.transport import Transport

_NODES = {"kv": (ReceiverNode, SenderNode), "embedding": (PrefillNode, EncoderNode)}
_WAKE_S = 0.001


class Rank:
    def __init__(self, host, index, address):
        run, instance = host.run, host.instance
        self.host, self.index, self.run, self.clock = host, index, run, run.clock
        self.name = f"{host.name}.{index}"
        self.pool = Pool(run.scenario, instance, index) if run.scenario.cargo == "kv" else None
        card = Card(
            group=host.epoch,
            rank=index,
            ranks=instance.ranks,
            address=address,
            machine="machine",
            paths={path: "" if path in instance.paths else "it is switched off" for path in Path},
            staging_bytes=instance.config.staging_bytes,
            verify=instance.config.verify,
            layout=self.pool and self.pool.layout,
            bases=tuple(self.pool.bases.tolist()) if self.pool else (),
            ipc=self.name.encode(),
        )
        self.witness = Witness(run, self.name)
        self.node = _NODES[run.scenario.cargo][instance.is_sender](
            card, instance.config, run.machines, run.new_number(), self.witness
        )
        self.driver, self.transport = self.node.driver, Transport(self)
        self.is_alive = self.is_listening = True
        self.is_alone = instance.ranks == 1
        self.is_closing = self.vanished = False
        self.thaws_s = 0.0
        self.published_halts = 0
        self.connections, self.watches, self.gathers = {}, [], []
        self.live = {}
        """By request id: the host's share of each live request."""
        self.backlog = deque()
        """The host's calls that wait for a poll or a freeze to end."""
        self._inbox, self._messages = deque(), []
        self._is_woken, self._alarm_s = False, math.inf

    @property
    def is_frozen(self):
        return self.clock.now < self.thaws_s

    def later(self, delay_s, function, *arguments):
        """Work of this process: a freeze holds it up, and a crash ends it."""
        self.clock.at(self.clock.now + delay_s, self._do, function, arguments)

    def _do(self, function, arguments):
        if self.clock.now < self.thaws_s:
            self.clock.at(self.thaws_s + self.clock.jitter(_WAKE_S), self._do, function, arguments)
        elif self.is_alive:
            function(*arguments)

    def submit(self, function, *arguments):
        self._inbox.append((function, arguments))
        self.wake()

    def receive(self, envelope, frame):
        self._messages.append((envelope, frame))
        self.wake()

    def wake(self):
        if not self._is_woken:
            self._is_woken = True
            self.later(self.clock.jitter(_WAKE_S), self._step)

    def feed(self):
        self.driver.now = self.clock.now
        while self._inbox:
            function, arguments = self._inbox.popleft()
            function(*arguments)

    def wake_if_owed(self):
        if self.node.has_work() or self.driver.next_deadline() < self._alarm_s:
            self.wake()

    def _step(self):
        self._is_woken = False
        self.feed()
        messages, self._messages = self._messages, []
        for envelope, frame in messages:
            self.node.deliver(envelope, frame)
        if self.watches:
            self._check_watches()
        self.driver.expire()
        for command in self.node.flush():
            self._execute(command)
        if self.driver.urgent:
            self.host.wake()
        if (deadline_s := self.driver.next_deadline()) < self._alarm_s:
            self._alarm_s = deadline_s
            self.clock.at(deadline_s, self._do, self._ring, (deadline_s,))

    def _ring(self, deadline_s):
        if deadline_s == self._alarm_s:
            self._alarm_s = math.inf
            if not self._is_woken:
                self._step()

    def _check_watches(self):
        for watch in self.watches:
            if not watch.over and (passed := watch.gate.stages_passed()) > watch.passed:
                watch.passed = passed
                self.node.signal(watch.request, "computed")
        self.watches = [watch for watch in self.watches if not watch.over]

    def _execute(self, command):
        match command:
            case commands.Post():
                self._post(command)
            case commands.Write():
                self.transport.write(command)
            case commands.Copy():
                self.transport.copy(command)
            case commands.Watch():
                self.watches.append(command)
                self.wake()
            case commands.HangUp(link):
                self.connections.pop(link, None)
                self.transport.hang_up(link)
            case commands.LookUp(route, server):
                answer, delay_s = self.run.network.look_up(server)
                self.later(delay_s, self.submit, self.node.signal, route, "answered", answer)
            case commands.OpenInlet():
                self.transport.open(command)
            case commands.DestroyInlet():
                self.transport.destroy(command)
            case _:
                raise NotImplementedError(f"the simulator cannot carry out {command!r}")

    def _post(self, post):
        for message in post.envelope.messages:
            if type(message) is Pull:
                self.run.pulled_at[message.number] = self.clock.tick
        if not self.run.network.send(self, post):
            del self.connections[post.link]
            self.submit(self.node.disconnected, post.link)
