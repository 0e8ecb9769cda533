"""Layers that were recorded without `begin_forward` are not taken for those of a later pass."""

import pytest

from tests.cluster import shuffled_pair, succeed, until
from tests.faults import planted
from tests.pools import attention

LAYERS = 3
SHAPE = attention(layers=LAYERS)
LAYER_BYTES = 30 * 2 * 4 * 8 * 2


def record(host):
    host.endpoint.step_counter.record_cache()


@pytest.mark.parametrize("unreserved", [LAYERS, 1], ids=["a pass", "a layer"])
def test_no_layer_leaves_before_it_is_computed(cluster, transport, unreserved):
    sender, receiver = cluster.sender(SHAPE, **transport), cluster.receiver(SHAPE, **transport)
    for room in range(2):  # At the start, and between two real passes.
        name, (source, destination) = f"r{room}", shuffled_pair(room)
        sender.run(lambda host: [record(host) for _ in range(unreserved)])
        sender.register(name, room)
        receiver.register(name, sender.info(room))
        receiver.receive(name, destination, 30)
        until(lambda name=name: sender.history(name), sender)
        sender.run(
            lambda host, name=name, source=source: host.endpoint.send(
                name, source, 30, ready=host.endpoint.begin_forward()
            )
        )
        for layer in range(LAYERS):
            planted.poll_for(0.02, sender, receiver)
            assert receiver.story(name)[0].moved_bytes <= layer * LAYER_BYTES
            sender.fill(source, 30, room, 0, layer)
            sender.run(record)
        receiver.expect(destination, 30, room)
        succeed(name, sender, receiver)
