"""What a request costs, counted in messages, copies, threads and bytes. Nothing here is timed."""

import threading
import tracemalloc

import numpy as np
import pytest
import torch

import pdfsm
from pdfsm.net.channel import Channel
from pdfsm.transports.mooncake import paths as mooncake
from pdfsm.transports.tcp.outbound import Streams
from pdfsm.wire import codec
from pdfsm.wire.messages import Ping, Pong
from tests.access.loopback import record_messages, recorded
from tests.cluster import shuffled_pair, succeed, transfer, until
from tests.faults import planted
from tests.faults.crowd import Crowd
from tests.pools import attention

CHUNK_TOKENS = 2000


def control_messages(side):
    messages = [each for parts in recorded(side) for each in codec.decode(parts, None).messages]
    return [type(each).__name__ for each in messages if not isinstance(each, Ping | Pong)]


@pytest.mark.parametrize("first", ["sender", "receiver"])
def test_a_request_that_is_one_transfer_costs_at_most_8_messages(cluster, path, first):
    shape, (source, destination) = attention(layers=32, page_size=16), shuffled_pair(1)
    sender, receiver = cluster.sender(shape, **path), cluster.receiver(shape, **path)
    transfer(sender, receiver, "the link's first", 9, 1)
    sender.fill(source, 256, 1)
    receiver.expect(destination, 256, 1)
    for side in (sender, receiver):
        side.run(record_messages)
    if first == "sender":
        sender.register("r", 1)
        sender.send("r", source, 256)
    receiver.register("r", sender.info(1))
    until(lambda: receiver.history("r"), receiver)
    receiver.receive("r", destination, 256)
    if first == "receiver":
        sender.register("r", 1)
        sender.send("r", source, 256)
    succeed("r", sender, receiver)
    messages = control_messages(sender) + control_messages(receiver)
    assert "TransferDone" in messages and len(messages) <= 8, messages


def count_copies_and_writes(host):
    def counted(name, real):
        return lambda *args: host.started.append(name) or real(*args)

    copier, host.started = planted.executor(host).copier, []
    copier.start = counted("copy", copier.start)
    for kind in (mooncake._Connection, Streams):
        kind.submit = counted("write", kind.submit)


def test_a_burst_of_64_requests_shares_a_few_copies_and_writes(cluster, path):
    """The receiver stands still during the burst, so that no timing decides how much is ready at once."""
    shape, (source, destination), rooms = attention(layers=4), shuffled_pair(1), range(64)
    sender, receiver = cluster.sender(shape, **path), cluster.receiver(shape, **path)
    for room in rooms:
        sender.fill([source[room]], 4, room)
        receiver.expect([destination[room]], 4, room)
        sender.register(f"r{room}", room)
        receiver.register(f"r{room}", sender.info(room))
        receiver.receive(f"r{room}", [destination[room]], 4)
    until(lambda: len(sender.events) == 64, sender)
    for side in (sender, receiver):
        side.run(count_copies_and_writes)
    planted.freeze(receiver)
    sender.run(lambda host: [host.endpoint.send(f"r{room}", [source[room]], 4) for room in rooms])
    planted.poll_for(0.1, sender)
    receiver.thaw()
    until(lambda: len(sender.events) == len(receiver.events) == 128, sender, receiver)
    for room in rooms:
        succeed(f"r{room}", sender, receiver)
    (sent,), (received,) = (side.run(lambda host: host.started) for side in (sender, receiver))
    assert sent and max(sent.count("copy"), sent.count("write"), len(received)) <= 4, (sent, received)


def python_threads(host):
    return sorted(each.name for each in threading.enumerate())


def test_a_sender_has_no_python_thread_per_peer(cluster, path):
    config = path | {"staging_bytes": 1 << 16}
    sender, crowd = cluster.sender(attention(), **config), Crowd(cluster, attention(), 8, **config)
    before = len(sender.run(python_threads)[0])
    crowd.succeed(sender, crowd.begin(sender, "r", 0, 30))
    until(lambda: len(sender.run(python_threads)[0]) <= before)
    assert sender.stats()[0].peers == 8


def test_a_receiver_has_no_python_thread_per_peer(cluster, transport):
    receiver = cluster.receiver(attention(), **transport)
    before = len(receiver.run(python_threads)[0])
    transfer(cluster.sender(attention(), 4, **transport), receiver)
    until(lambda: len(receiver.run(python_threads)[0]) <= before)
    assert receiver.stats()[0].peers == 4


def cost_of_chunks(chunks, partial):
    """Bytes allocated by both sides, as the sum of each chunk's peak, and bytes of control messages."""
    tokens, message_bytes, allocated_bytes = chunks * CHUNK_TOKENS, [], 0
    source, destination = (np.random.default_rng(seed).permutation(tokens) for seed in (1, 2))
    pools = torch.arange(tokens, dtype=torch.int32), torch.full((tokens,), -1, dtype=torch.int32)
    groups = {"kv": pdfsm.BufferGroup(partial=partial)}
    ours, theirs = (
        pdfsm.KVCache([pdfsm.Buffer("k", each.view(-1, 1, 1), "page token dim")], groups) for each in pools
    )
    config, real = pdfsm.Config(port=0, transport="local"), Channel.send
    Channel.send = lambda *args: message_bytes.extend(map(len, args[-1])) or real(*args)
    with pdfsm.KVSender(ours, config) as sender, pdfsm.KVReceiver(theirs, config) as receiver:
        sender.register("r", 1)
        receiver.register("r", pdfsm.BootstrapInfo("127.0.0.1", sender.port, 1))
        receiver.receive("r", destination, tokens)
        tracemalloc.start()
        for stop in range(CHUNK_TOKENS, tokens + 1, CHUNK_TOKENS):
            tracemalloc.reset_peak()
            before_bytes = tracemalloc.get_traced_memory()[0]
            sender.send("r", source, stop, last=stop == tokens)
            until(lambda stop=stop: receiver.stats().bytes_moved == 4 * stop)
            allocated_bytes += tracemalloc.get_traced_memory()[1] - before_bytes
        tracemalloc.stop()
        assert receiver.drain()[-1] == pdfsm.RemotePrefillDone("r")
    Channel.send = real
    assert np.array_equal(pools[1].numpy()[destination], source)
    return allocated_bytes, sum(message_bytes)


@pytest.mark.parametrize("partial", [False, True], ids=["tables stay", "tables travel"])
def test_a_million_tokens_in_500_chunks_cost_ten_times_a_tenth(cluster, partial):
    ((tenth, whole),) = cluster.side().run(lambda host: [cost_of_chunks(n, partial) for n in (50, 500)])
    assert whole[0] < 15 * tenth[0] and whole[1] < 15 * tenth[1], (tenth, whole)
