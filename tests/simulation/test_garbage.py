"""A host may turn the cycle collector off, so reference counting alone must free an ended request."""

import gc
import graphlib
from collections import deque

import pytest

from pdfsm.protocol.link.commands import EventWatch, Job, Range
from pdfsm.protocol.link.request import Request
from pdfsm.protocol.receive.pending_claim import PendingClaim
from pdfsm.protocol.receive.session import RecvSession, Source
from pdfsm.protocol.receive.transfer import RecvSegment, Transfer
from pdfsm.protocol.send.request import RequestedSegment
from pdfsm.protocol.send.room import Room
from pdfsm.protocol.send.session import Claimant, SendSession
from pdfsm.protocol.send.transfer import SendTransfer
from tools.simulator.run import simulate
from tools.simulator.seeds import PROCESS_FAULTS, draw

PER_REQUEST = (
    Request, Source, RecvSession, Transfer, RecvSegment, SendTransfer, SendSession, RequestedSegment, Room,
    Claimant, Job, Range, EventWatch, PendingClaim,
)  # fmt: skip
CONTAINERS = (list, tuple, dict, set, deque)


@pytest.fixture
def uncollected():
    gc.freeze()
    gc.disable()
    yield
    gc.enable()
    gc.unfreeze()


def find_cycle(roots):
    objects, edges, stack = {}, {}, list(roots)
    while stack:
        each = stack.pop()
        if id(each) not in objects:
            others = [
                other for other in gc.get_referents(each) if isinstance(other, PER_REQUEST + CONTAINERS)
            ]
            objects[id(each)], edges[id(each)] = each, [id(other) for other in others]
            stack += others
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        return [type(objects[number]).__name__ for number in error.args[1]]
    return None


def test_an_ended_request_leaves_no_cycle(uncollected):
    # A killed rank's requests never end.
    seeds = [
        seed for seed in range(150) if all(each.kind not in PROCESS_FAULTS for each in draw(seed).faults)
    ]
    for seed in seeds:
        simulate(seed)
    roots = [each for each in gc.get_objects() if isinstance(each, PER_REQUEST)]
    assert len(seeds) > 75 and roots
    assert find_cycle(roots) is None
