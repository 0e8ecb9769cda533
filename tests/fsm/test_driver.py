"""The real driver and the real specs, under any order of signals on any rank."""

import gc
import sys

import numpy as np
import pytest
import transitions
from hypothesis import given, settings
from hypothesis import strategies as st

import pdfsm
from pdfsm._lifecycles import shipped_machines
from pdfsm.fsm.record import Record
from pdfsm.layout.planner import Memory
from pdfsm.protocol.link import commands
from pdfsm.protocol.receive.kv import DstPages, KVRecvRequest
from pdfsm.protocol.receive.manager import RecvManager
from pdfsm.protocol.receive.recv_range import RecvRange
from pdfsm.protocol.send.kv import KVChunk, KVSendRequest
from pdfsm.protocol.send.manager import SendManager
from pdfsm.wire.messages import WIRE_VERSION, Caps, Descriptor, PeerInfo
from pdfsm.wire.routes import RouteTable, SenderGroup
from tests.cluster import until
from tests.pools import Pool, attention

LAYOUT = Pool(attention(layers=1, heads=6)).cache._describe(0, 1)[0]
MEMORY = Memory(np.zeros(2, np.int64), (np.arange(2),))
NAMES = ["a", "b", "c"]


class Side:
    """A group of managers. What they command waits in `pending` until the test lets it happen."""

    def __init__(self, kind, ranks):
        paths, host = (Caps("any", "staged", "staged", 1 << 20, 2),), ("receiver", "sender")[kind.IS_SENDER]
        infos = [
            PeerInfo(1 + kind.IS_SENDER, n, ranks, (host, n + 1), paths, 1 << 20, layout=LAYOUT)
            for n in range(ranks)
        ]
        seeds = [1000 * (n + 1) + 500 * kind.IS_SENDER for n in range(ranks)]
        self.managers = [
            kind(info, pdfsm.Config(), shipped_machines(), seed)
            for info, seed in zip(infos, seeds, strict=True)
        ]
        self.requests = [{} for _ in infos]
        self.pending = [[] for _ in infos]
        self.handed, self.events = set(), [[] for _ in infos]

    def register(self, rank, name):
        manager, room = self.managers[rank], NAMES.index(name)
        if name not in self.requests[rank]:
            info = pdfsm.BootstrapInfo("sender", 1, room)
            request = (
                KVSendRequest(manager, name, room, None, 1)
                if manager.IS_SENDER
                else KVRecvRequest(manager, name, info, None)
            )
            self.requests[rank][name] = request
            manager.register(request)

    def hand_over(self, rank, name):
        manager = self.managers[rank]
        if name in self.requests[rank] and (rank, name) not in self.handed:
            self.handed.add((rank, name))
            fact = (
                ("send", KVChunk(7, True, MEMORY))
                if manager.IS_SENDER
                else ("receive", DstPages(RecvRange(MEMORY, 7, 0, 7)))
            )
            manager.ctx.signal(self.requests[rank][name], *fact)

    def abort(self, rank, name):
        if name in self.requests[rank]:
            self.managers[rank].ctx.signal(self.requests[rank][name], "abort", f"on rank {rank}")

    def time_out(self, rank, name):
        request = self.requests[rank].get(name)
        if request is not None and request.running:
            self.managers[rank].driver.ring(request, request.running[-1])

    def poll(self, *_):
        """Returns each rank's events."""
        votes = [manager.driver.take_votes() for manager in self.managers]
        polled = []
        for manager, events in zip(self.managers, self.events, strict=True):
            manager.driver.count(votes)
            polled.append(manager.driver.events)
            events += manager.driver.events
            manager.driver.events = []
        return polled


def carry_out(sides, side, rank):
    """The oldest command of one manager. False if it has none."""
    manager, pending = side.managers[rank], side.pending[rank]
    pending += manager.flush()
    if not pending:
        return False
    match command := pending.pop(0):
        case commands.Post():
            sides[command.address[0]].managers[command.address[1] - 1].deliver(command.message)
        case commands.LookUp():
            group = SenderGroup(
                2, tuple(each.ctx.info.address for each in sides["sender"].managers), LAYOUT, WIRE_VERSION
            )
            manager.ctx.signal(command.route, "answered", RouteTable(1, "kv", 1, {0: group}))
        case commands.Register():
            manager.ctx.signal(command.buffer, "opened", Descriptor("ring"))
        case commands.Fence():
            manager.ctx.signal(command.buffer, "fenced")
        case commands.Connect():
            manager.ctx.signal(command.connection, "connected")
        case commands.Job(connection=None):
            manager.ctx.signal(command.owner, "copied", command)
        case commands.Job():
            manager.ctx.signal(command.connection, "ended", command)
    return True


def settle(sides):
    while sum(carry_out(sides, side, rank) for side in sides.values() for rank in range(len(side.managers))):
        pass


STEPS = st.tuples(
    st.sampled_from(
        ["register"] * 4 + ["hand_over"] * 3 + ["work"] * 8 + ["poll"] * 3 + ["abort", "time_out"]
    ),
    st.sampled_from(["sender", "receiver"]),
    st.integers(0, 2),
    st.sampled_from(NAMES),
)


@settings(max_examples=300)
@given(st.integers(1, 3), st.integers(1, 3), st.lists(STEPS, min_size=20, max_size=120))
def test_one_ending_and_ranks_agree(senders, receivers, steps):
    sides = {"sender": Side(SendManager, senders), "receiver": Side(RecvManager, receivers)}
    troubled, incomplete = set(), set()

    def poll(side):
        polled = side.poll()
        incomplete.update(
            event.request_id for events in polled for event in events
            if getattr(event, "reason", None) is pdfsm.FailureReason.GROUP_FAILED
        )  # fmt: skip
        # The promise is for requests that every rank registered in time.
        sealed = {
            name
            for requests in side.requests
            for name, each in requests.items()
            if each.key.startswith(b"\xff")
        }
        incomplete.update(sealed)
        first, *others = (
            [event for event in events if event.request_id not in incomplete] for events in polled
        )
        assert all(events == first for events in others)

    for verb, name_of_side, rank, name in steps:
        side = sides[name_of_side]
        rank %= len(side.managers)
        if verb == "work":
            for _ in range(1 + 2 * NAMES.index(name)):
                carry_out(sides, side, rank)
        elif verb == "poll":
            poll(side)
        else:
            getattr(side, verb)(rank, name)
            troubled |= {name} if verb in ("abort", "time_out") else set()
    for side in sides.values():
        for rank in range(len(side.managers)):
            for name in NAMES:
                side.register(rank, name)
                side.hand_over(rank, name)
    for round_number in range(12):
        settle(sides)
        for side in sides.values():
            poll(side)
            for rank in range(len(side.managers)) if round_number > 3 else ():
                for name in troubled:
                    side.time_out(rank, name)
    for side in sides.values():
        for manager, events in zip(side.managers, side.events, strict=True):
            assert not manager.driver.voters and not manager.driver.tally.entries
            for name in NAMES:
                kinds = [type(event).__name__ for event in events if event.request_id == name]
                success = ["Bootstrapped", "Succeeded" if manager.IS_SENDER else "RemotePrefillDone"]
                assert kinds == success or (
                    name in troubled and kinds in (["Failed"], ["Bootstrapped", "Failed"])
                )


def test_transitions_fires_on_slotted_records_without_holding_them(monkeypatch):
    fired, trigger = [], transitions.Event.trigger
    monkeypatch.setattr(
        transitions.Event, "trigger", lambda self, *args: fired.append(self.name) or trigger(self, *args)
    )
    side = Side(SendManager, 1)
    side.register(0, "a")
    side.abort(0, "a")
    side.poll()
    assert fired == ["registered", "left", "fault", "drained"]  # Only what can change a state.
    assert not hasattr(side.requests[0]["a"], "__dict__")
    assert all(not machine._machine.models for machine in shipped_machines().values())
    side.requests[0].clear()
    gc.collect()
    assert not [
        each for each in gc.get_objects() if type(each) is KVSendRequest and each.ctx is side.managers[0].ctx
    ]


def count_calls(function):
    calls = []
    sys.setprofile(lambda *event: calls.append(event[1]))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(calls)


def test_an_idle_poll_does_the_same_work_with_1_or_10000_in_flight():
    with pdfsm.KVSender(Pool(attention()).cache, pdfsm.Config(port=0, transport="local")) as sender:
        work = []
        for rooms in (range(1), range(1, 10_000)):
            for room in rooms:
                sender.register(f"r{room}", room)
            until(lambda: sender.poll() == [] and not sender._turn.busy)
            work.append(count_calls(sender.poll))
        assert sender.stats().in_flight == 10_000
        assert work[0] == work[1] < 10
        assert len(sender.close()) == 10_000


@pytest.mark.parametrize("machine", shipped_machines().values(), ids=shipped_machines())
def test_every_guard_and_action_of_a_record_is_named_by_some_spec(machine):
    """A method that no spec names would be dead, or a decision taken outside the specs."""
    specs = [each.spec for each in shipped_machines().values()]
    named = {
        name for spec in specs for each in spec.transitions for name in (*each.do, *each.if_, *each.unless)
    }
    named |= {name for spec in specs for each in spec.signals.values() for name in (each.when, each.while_)}
    assert {*machine.guards, *machine.actions} - {Record.lacks_a_rank.__name__} <= named


def test_nothing_is_logged_at_the_level_at_which_servers_run(caplog):
    with caplog.at_level("INFO"):
        side = Side(SendManager, 1)
        side.register(0, "a")
        side.abort(0, "a")
        side.poll()
    assert side.events[0] and not caplog.records
