"""All ranks and the network between them. A rank's step is run once, and then looked up."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import attrs
import msgspec

from pdfsm._events import FailureReason
from pdfsm.check.fake.io import Store
from pdfsm.check.process import Process
from pdfsm.check.properties import Property, Violation
from pdfsm.check.scenario import Fault, Scenario
from pdfsm.check.snapshots import Snapshot, Snapshots
from pdfsm.check.state import Local, Parcel, State, index_of
from pdfsm.check.steps import Free, Step, mirror
from pdfsm.fsm.machine import Machine
from pdfsm.protocol.link.commands import Post
from pdfsm.wire.messages import WIRE_VERSION
from pdfsm.wire.routes import ROUTES_VERSION, NoRoute, RouteTable, SenderGroup

Move: TypeAlias = tuple[Free | Fault, int, str, Callable[..., State], tuple[Any, ...]]
"""Its kind, the rank it happens to, a label, and the function that makes it, with its arguments."""


class System:
    def __init__(self, scenario: Scenario, machines: Mapping[str, Machine]) -> None:
        self.scenario, self._machines, self._snapshots = scenario, machines, Snapshots()
        self._locals: dict[Snapshot, Local] = {}
        self._parcels: dict[int, Parcel] = {}
        size = scenario.senders + scenario.receivers
        self._sides = range(scenario.senders), range(scenario.senders, size)
        self._groups = [side for side in self._sides if len(scenario.group_of(side.start)) > 1]
        self._prompt_groups = [
            side
            for side in self._groups
            if ("receiver" if side.start else "sender") not in scenario.late_polls
        ]
        self.names = [
            f"{name} {rank}" if len(side) > 1 else name
            for name, side in zip(("sender", "receiver"), self._sides, strict=True)
            for rank in range(len(side))
        ]
        self.transcript: list[str] | None = None
        """If set, it is told what each step causes."""

    def initial(self) -> State:
        state = State(
            tuple(
                self._local(Process(self.scenario, self._machines, index)) for index in range(len(self.names))
            )
        )
        for index in self._sides[1] if self.scenario.linked else ():
            state = self._run(state, index, ("link_up", self._route(state)))
        while moves := [
            move
            for move in self.free_moves(state)
            if move[0] is Free.DUE and not move[2].startswith("the host")
        ]:
            state = self.make(state, moves[0])
        return state

    def make(self, state: State, move: Move) -> State:
        """Makes the move, and then those that are not worth a state of their own."""
        state = move[3](state, *move[4])
        while True:
            for side in self._prompt_groups:
                if self._can_poll(state, side):
                    state = self._poll(state, side, (0,) * len(side))
                    break
            else:
                for (to, link), queue in state.queues:
                    if link not in state.ranks[to].link_numbers and not queue[0].opens_link:
                        state = self._deliver(state, queue[0])  # Its link has ended.
                        break
                else:
                    return state

    def free_moves(self, state: State) -> list[Move]:
        moves = [
            move for index, local in enumerate(state.ranks) for move in self._own(state, index, local.free)
        ]
        for (to, _), queue in state.queues:
            moves.append((Free.DUE, to, queue[0].label, self._deliver, (queue[0],)))
        for side in self._groups:
            if self._can_poll(state, side):
                moves.append(
                    (Free.DUE, side[0], "polls with its group", self._poll, (side, (0,) * len(side)))
                )
        if not any(move[0] is Free.DUE for move in moves):
            for index, local in enumerate(state.ranks):
                moves += self._own(state, index, local.deadlines)
        for stray in state.strays:
            if isinstance(stray, Store):
                to, label = index_of(stray.to), "what was in doubt lands late"
            else:
                to, label = stray.connection[0], f"{stray.label} again"
            moves.append((Free.POSSIBLE, to, label, self._arrive, (stray,)))
        return moves

    def fault_moves(self, state: State) -> list[Move]:
        moves: list[Move] = []
        for index, local in enumerate(state.ranks):
            moves += self._own(state, index, local.faults)
            for connection in local.connections:
                label = f"its connection to {self.names[connection[0]]} breaks"
                moves.append((Fault.CUT, index, label, State.sever, ([connection],)))
        for (to, _), (parcel, *_) in state.queues:
            moves.append((Fault.LOSE, to, f"never {parcel.label}", State.dequeue, (parcel,)))
            moves.append(
                (Fault.REPEAT, to, f"{parcel.label}, and a copy stays on its way", self._repeat, (parcel,))
            )
        for side in self._groups:
            if self._can_poll(state, side):
                for held in itertools.product(*(range(len(state.ranks[index].ballots)) for index in side)):
                    label = f"polls with its group, whose last {list(held)} votes came too late"
                    moves.append((Fault.LAG, side[0], label, self._poll, (side, held)))
                for index in side:
                    for step in state.ranks[index].aborts:
                        label = f"{step.label} between its ballot and the group's count"
                        moves.append((Fault.LAG, index, label, self._poll_around, (side, index, step)))
        return [move for move in moves if move[0] in self.scenario.faults]

    def check_at_rest(self, state: State) -> None:
        """Nothing is due, and no deadline is left."""
        if waiting := self.waiting(state):
            raise Violation(Property.CAN_FINISH, f"nothing more can happen, and {waiting}")
        losers = sum(state.ranks[index].failures for index in self._sides[1])
        if self.scenario.losers not in (None, losers):
            problem = f"{losers} receivers fail, where there is no place for {self.scenario.losers}"
            raise Violation(Property.NO_NEEDLESS_FAILURE, problem)
        for name, local in zip(self.names, state.ranks, strict=True):
            if local.leftovers:
                raise Violation(
                    Property.NO_LEAK, f"all has ended, and {name} keeps {', '.join(local.leftovers)}"
                )
            for (counters, path), other in itertools.product(local.links.items(), state.ranks):
                if other is not local and (theirs := other.links.get(mirror(counters), path)) != path:
                    raise Violation(
                        Property.RANKS_AGREE, f"{name} takes the path {path}, and its peer {theirs}"
                    )

    def waiting(self, state: State) -> str:
        ranks = zip(self.names, state.ranks, strict=True)
        return ", ".join(
            f"{name} waits for {' and '.join(local.unended)} to end" for name, local in ranks if local.unended
        )

    # A rank's own steps.

    def _own(self, state: State, index: int, steps: list[Step]) -> Iterator[Move]:
        for kind, label, call, needs in steps:
            found = self._find(state, index, *needs) if needs else ()
            if found is not None:
                yield kind, index, label, self._run, (index, call + found)

    def _find(self, state: State, index: int, need: str, *about: Any) -> tuple[Any, ...] | None:
        """The further arguments of a step that depends on other ranks, or `None` if it cannot happen now."""
        ranks = state.ranks
        if need == "route":
            return (self._route(state),)
        if need == "source":
            peer = ranks[index_of(about[0])]
            if peer.name != about[0]:
                return (), None
            return tuple((each, peer.values.get(each)) for each in about[1]), peer.stops
        if need == "cut":
            met = bool(state.cut) and any(
                each in state.cut for each in ranks[index].connections if each[1] == about[0]
            )
        elif need == "ended":
            others = self._sides[index not in self._sides[0]] if about[1] else range(len(ranks))
            met = not any(about[0] in ranks[other].unended for other in others)
        elif need == "no_clock":
            met = not any(about[0] in local.clocks for local in ranks)
        elif need == "broken_group":
            met = not all(ranks[other].in_group for other in self._sides[index not in self._sides[0]])
        else:
            met = not any(about[0] in ranks[other].links for other in self._sides[index in self._sides[0]])
        return () if met else None

    def _route(self, state: State) -> _Answer:
        senders = state.ranks[: self.scenario.senders]
        stages = senders if self.scenario.sender_stages else senders[:1]
        needed = senders[:1] if self.scenario.sender_stages else senders  # The first has the server.
        is_up = all(local.serving for local in needed)
        return _Answer(tuple(each.info.epoch * each.serving for each in stages if is_up))

    def _run(self, state: State, index: int, call: tuple[Any, ...], events: list[str] | None = None) -> State:
        before = state.ranks[index]
        after, outputs = before.results.get(call) or self._execute(state, index, call)
        state = State((*state.ranks[:index], after, *state.ranks[index + 1 :]), *state[1:])
        for output in outputs:
            if isinstance(output, Parcel):
                state = state.enqueue(output)
            elif isinstance(output, Store):
                late = output.late
                state = (
                    state._replace(strays=state.strays | {output})
                    if late
                    else self._run(state, index_of(output.to), ("land", output))
                )
            elif events is not None:
                events.append(output)
            if self.transcript is not None and not isinstance(output, Store):
                sent = isinstance(output, Parcel) and output.label.split(" from ")[0].replace("gets", "sends")
                self.transcript.append(sent or f"{self.names[index]} emits {output}")
        if after.start != before.start:
            inbound = [each for local in state.ranks for each in local.connections if each[0] == index]
            state = state.sever(inbound + [each for each, _ in state.queues if each[0] == index])
        return state.tidy() if state.cut or state.strays else state

    def _execute(self, state: State, index: int, call: tuple[Any, ...]) -> tuple[Local, list[Any]]:
        before = state.ranks[index]
        method, *given = call
        arguments = [self._table(state, each) if isinstance(each, _Answer) else each for each in given]
        try:
            process, outputs = before.process().run(method, *arguments)
        except Violation:
            raise
        except (Exception, SystemExit) as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            raise Violation(Property.NO_EXCEPTION, f"{error!r} at {where.filename}:{where.lineno}") from error
        outputs = [self._parcel(index, each) if isinstance(each, Post) else each for each in outputs]
        before.results[call] = result = self._local(process), outputs
        return result

    def _table(self, state: State, answer: _Answer) -> RouteTable | NoRoute:
        if not answer.epochs:
            return NoRoute("it is down")
        stages = []
        for index, epoch in enumerate(answer.epochs):
            infos = [state.ranks[each].info for each in self.scenario.group_of(index)]
            addresses, pp_rank = tuple(info.address for info in infos), index if answer.epochs[1:] else None
            stages += [SenderGroup(epoch, addresses, infos[0].layout, WIRE_VERSION, pp_rank)] * bool(epoch)
        group = msgspec.structs.replace(stages[0], later_stages=tuple(stages[1:]))
        groups, partial = ({0: group}, {}) if all(answer.epochs) else ({}, {0: group})
        return RouteTable(ROUTES_VERSION, self.scenario.payload, 1, groups, partial=partial)

    def _local(self, process: Process) -> Local:
        snapshot = self._snapshots.take(process)
        if (local := self._locals.get(snapshot)) is None:
            local = self._locals[snapshot] = Local(process, snapshot, self._snapshots)
        return local

    # The group.

    def _can_poll(self, state: State, side: range) -> bool:
        group = state.ranks[side.start : side.stop]
        return any(local.urgent for local in group) and all(local.in_group for local in group)

    def _poll_around(self, state: State, side: range, index: int, step: Step) -> State:
        after = self._run(state, index, step.call)
        cast = len(after.ranks[index].ballots) - len(state.ranks[index].ballots)
        return self._poll(after, side, tuple(cast if each == index else 0 for each in side))

    def _poll(self, state: State, side: range, held_back: tuple[int, ...]) -> State:
        ballots = tuple(state.ranks[index].ballots[held] for index, held in zip(side, held_back, strict=True))
        seen: list[list[str]] = [[] for _ in side]
        for index, held, events in zip(side, held_back, seen, strict=True):
            state = self._run(state, index, ("count", held, ballots), events)
        # A rank that registers too late fails on its own.
        seen = [[each for each in events if FailureReason.GROUP_FAILED.name not in each] for events in seen]
        group = state.ranks[side.start : side.stop]
        if any(events != seen[0] for events in seen):
            raise Violation(Property.RANKS_AGREE, f"one poll gives the ranks {' and '.join(map(str, seen))}")
        if any(local.gathers for local in group):
            if not all(local.gathers for local in group):
                raise Violation(Property.RANKS_AGREE, "only some ranks join the gather")
            for index in side:
                state = self._run(
                    state, index, ("gather", tuple(cell for local in group for cell in local.shards))
                )
        return state

    # The network.

    def _parcel(self, index: int, post: Post) -> Parcel:
        post = self._snapshots.share(post)
        if id(post) not in self._parcels:
            names = "+".join(type(message).__name__ for message in post.message.messages)
            self._parcels[id(post)] = Parcel(
                post,
                (post.address[1] - 1, post.link),
                f"gets {names} from {self.names[index]}",
                names == "Hello",
            )
        return self._parcels[id(post)]

    def _deliver(self, state: State, parcel: Parcel) -> State:
        return self._run(state.dequeue(parcel), parcel.connection[0], ("deliver", parcel))

    def _repeat(self, state: State, parcel: Parcel) -> State:
        return self._deliver(state._replace(strays=state.strays | {parcel}), parcel)

    def _arrive(self, state: State, stray: Store | Parcel) -> State:
        state = state._replace(strays=state.strays - {stray})
        if isinstance(stray, Store):
            return self._run(state, index_of(stray.to), ("land", stray))
        return self._run(state, stray.connection[0], ("deliver", stray))


@attrs.frozen
class _Answer:
    """Stands for the bootstrap server's answer: each sender stage's epoch, or 0 if it is down."""

    epochs: tuple[int, ...]
