"""One state of a scenario: that of each rank, and what is on its way between them."""

from __future__ import annotations

from typing import Any, NamedTuple

import attrs

from pdfsm.check.fake.io import Store
from pdfsm.check.process import Process
from pdfsm.check.scenario import Fault
from pdfsm.check.snapshots import Snapshot, Snapshots, restore
from pdfsm.check.steps import Free, next_steps
from pdfsm.protocol.link.commands import Post


@attrs.frozen(eq=False)
class Parcel:
    post: Post
    connection: tuple[int, int]
    """The rank it goes to, and the link."""
    label: str
    opens_link: bool


class Local:
    """One state of one rank, and all that the others need to know of it."""

    def __init__(self, process: Process, snapshot: Snapshot, snapshots: Snapshots) -> None:
        self._snapshot = snapshot
        self._process: Process | None = process
        self.results: dict[tuple[Any, ...], tuple[Local, list[Any]]] = {}
        rank, manager, driver, host = process.rank, process.manager, process.driver, process.host
        steps = list(next_steps(process))
        self.free = [step for step in steps if isinstance(step.kind, Free) and step.kind is not Free.DEADLINE]
        self.deadlines = [step for step in steps if step.kind is Free.DEADLINE]
        self.faults = [step for step in steps if step.kind in host.scenario.faults]
        self.aborts = [step for step in steps if step.kind is Fault.ABORT]
        self.alive, self.in_group, self.start = process.alive, process.in_group, process.start
        self.name, self.info, self.failures = rank.name, rank.info, host.failures
        self.serving = process.alive and not manager.ctx.closed
        self.unended = [name for name, progress in host.scripts.items() if not progress.ended]
        self.links, self.open, self.leftovers = process.links(), set(rank.io.open), rank.leftovers()
        self.connections = [(peer.address[1] - 1, link) for link, peer in manager.peers.items()]
        self.link_numbers, self.clocks = set(manager.peers), {name for _, name in process.clocks()}
        self.values, self.stops, self.shards = dict(rank.source().values), rank.source().stops, host.shards()
        self.gathers, self.urgent = bool(host.gathers), driver.urgent
        votes, self.ballots = driver.votes, []
        for held_back in range(len(votes) + 1 if process.in_group else 0):
            self.ballots.append(snapshots.share(process.ballot(held_back)))
            driver.votes, driver.urgent = votes, self.urgent

    def process(self) -> Process:
        """One that the caller may change."""
        process, self._process = self._process, None
        return process or restore(self._snapshot)


class State(NamedTuple):
    ranks: tuple[Local, ...]
    queues: tuple[tuple[tuple[int, int], tuple[Parcel, ...]], ...] = ()
    cut: frozenset[tuple[int, int]] = frozenset()
    strays: frozenset[Store | Parcel] = frozenset()
    """Late writes and repeated messages, which arrive at any time or never."""

    def enqueue(self, parcel: Parcel) -> State:
        if parcel.connection in self.cut or not self.ranks[parcel.connection[0]].alive:
            return self
        queues = dict(self.queues)
        queues[parcel.connection] = (*queues.get(parcel.connection, ()), parcel)
        return State(self.ranks, tuple(sorted(queues.items())), self.cut, self.strays)

    def dequeue(self, parcel: Parcel) -> State:
        queues = [(each, queue[1:] if each == parcel.connection else queue) for each, queue in self.queues]
        return State(self.ranks, tuple([each for each in queues if each[1]]), self.cut, self.strays)

    def sever(self, connections: list[tuple[int, int]]) -> State:
        queues = tuple(each for each in self.queues if each[0] not in connections)
        return self._replace(queues=queues, cut=self.cut.union(connections))

    def tidy(self) -> State:
        """Forgets what can no longer have an effect."""
        ranks = self.ranks
        cut = [each for local in ranks for each in local.connections if each in self.cut]
        strays = [
            each
            for each in self.strays
            if (
                each.through in ranks[index_of(each.to)].open
                if isinstance(each, Store)
                else ranks[each.connection[0]].alive
            )
        ]
        return State(ranks, self.queues, frozenset(cut), frozenset(strays))


def index_of(name: str) -> int:
    """A rank is named by its index and its start."""
    return int(name.partition(".")[0])
