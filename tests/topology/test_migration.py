"""Sessions that move: both endpoints on one cache, and a length that only the sender knows."""

import subprocess
import sys
from pathlib import Path

import pytest

import pdfsm
from pdfsm import FailureReason as Reason
from tests.cluster import endings, shuffled_pair, succeed, transfer, until
from tests.pools import Buf, Shape, attention, shuffled

SHAPE = attention()
SOURCE, DESTINATION = shuffled_pair(1)
EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "migrate.py"


def node(cluster, ranks, config):
    """A sender, with a receiver on the same cache and group in reserve."""

    def add_receiver(host):
        host.other = pdfsm.KVReceiver(host.pool.cache, pdfsm.Config(**config), host.group)

    side = cluster.sender(SHAPE, ranks, **config)
    side.run(add_receiver)
    return side


def switch_roles(*sides):
    def switch(host):
        host.endpoint, host.other = host.other, host.endpoint

    for side in sides:
        side.run(switch)


def test_a_session_goes_to_decode_on_to_another_and_back_for_the_next_turn(cluster, path):
    nodes = [node(cluster, ranks, path) for ranks in (2, 1, 2)]
    tables = [shuffled(16, seed) for seed in range(3)]
    held = 0
    for room, (num_tokens, prefix_tokens) in enumerate([(30, 0), (41, 0), (55, 30)]):
        source, target = room, (room + 1) % 3
        sender, receiver, name = nodes[source], nodes[target], f"r{room}"
        switch_roles(receiver)
        # Each node computes only what it adds, and passes on what it was given.
        sender.fill(tables[source], num_tokens, 1, held)
        receiver.expect(tables[target], num_tokens, 1, prefix_tokens)
        sender.register(name, room)
        receiver.register(name, sender.info(room))
        receiver.receive(name, tables[target], num_tokens, prefix_tokens=prefix_tokens)
        sender.send(name, tables[source], num_tokens)
        succeed(name, sender, receiver)
        switch_roles(receiver)
        held = num_tokens


def test_roles_switch_while_requests_move_the_other_way(cluster, path):
    left, right = node(cluster, 2, path), node(cluster, 1, path)
    switch_roles(right)
    left.fill(range(48, 56), 30, 9)
    left.register("slow", 9)
    right.register("slow", left.info(9))
    right.receive("slow", range(48, 56), 30)
    right.expect(range(48, 56), 30, 9)
    left.send("slow", range(48, 56), 30, first_token=pdfsm.LATER)
    until(right.is_intact)
    switch_roles(left, right)
    transfer(right, left, "back", 1, pages=32)
    switch_roles(left, right)
    left.set_first_token("slow", None)
    succeed("slow", left, right)


def test_the_bulk_moves_while_it_generates_and_the_sender_sets_the_length(cluster, path):
    groups = {"swa": pdfsm.BufferGroup(window=10), "state": pdfsm.BufferGroup(slots=True)}
    buffers = Buf("full"), Buf("swa", group="swa"), Buf("ssm", group="state", axes="slot channel dim")
    shape = Shape(buffers, groups=groups)
    sender, receiver = cluster.sender(shape, 2, **path), cluster.receiver(shape, 4, **path)
    source = {"kv": SOURCE, "swa": SOURCE[::-1], "state": [2]}
    destination = {"kv": DESTINATION, "swa": [-1] * 4 + DESTINATION[:30], "state": [5]}
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    receiver.receive("r", destination, 100, prefix_tokens={"swa": 16}, at_most=True)
    sender.fill(source, 30, 1)
    sender.send("r", {"kv": SOURCE}, 30, last=False)
    until(lambda: sum(each.bytes_moved for each in receiver.stats()) == 30 * 64)
    sender.fill(source, 37, 1, 30)
    sender.send("r", source, 37, first_token=pdfsm.FirstToken(3))
    receiver.expect(destination, 37, 1)
    assert succeed("r", sender, receiver).num_tokens == 37


@pytest.mark.parametrize(
    ("lengths", "receivers", "text"),
    [
        ([41], 1, "sends 41 tokens, and 8 to 40 are expected"),
        ([7], 1, "sends 7 tokens, and 8 to 40 are expected"),
        ([20, 21], 1, "tokens, and 2"),
        ([20, 21], 2, "the ranks moved 20 and 21 tokens"),
    ],
)
def test_a_length_that_does_not_fit_fails(cluster, lengths, receivers, text):
    sender, receiver = cluster.sender(SHAPE, len(lengths)), cluster.receiver(SHAPE, receivers)
    sender.register("r", 1)
    receiver.register("r", sender.info(1))
    receiver.receive("r", DESTINATION, 40, prefix_tokens=8, at_most=True)
    for rank, length in enumerate(lengths):
        sender.only(rank).send("r", SOURCE, length)
    (ending,) = endings("r", receiver)
    assert ending.reason is Reason.REQUEST_MISMATCH and text in ending.detail


@pytest.mark.hub
def test_the_example_moves_a_real_model_in_mid_answer():
    command = [sys.executable, EXAMPLE, "--prompt-tokens=200", "--moves=1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("MATCH: 32 tokens") and result.stdout.count("paused") == 2
