"""Writes over the streams, and what becomes of them when a stream or a peer stops."""

import socket
import threading

import numpy as np
import pytest

from pdfsm.layout.plan import Rect, Side
from pdfsm.transports.base import TransportError
from pdfsm.transports.tcp import inbound
from pdfsm.wire.messages import Descriptor
from tests.cluster import until
from tests.tcp.bare import GUARD_BYTES, End, ending

LARGE_BYTES = 48 << 20


@pytest.mark.parametrize("compression", ["off", "on"])
@pytest.mark.parametrize(("run_bytes", "count"), [(3, 5000), (4098, 2500), ((5 << 20) + 1, 3)])
def test_scattered_runs_arrive_across_frames_and_streams(run_bytes, count, compression):
    size_bytes, options = 2 * count * run_bytes, {"streams": 3, "compression": compression}
    sources, targets = (np.random.default_rng(seed).permutation(2 * count)[:count] for seed in (1, 2))
    with End(False, size_bytes, options) as receiver, End(True, size_bytes, options) as sender:
        sender.memory &= 15
        connection = sender.connect(receiver.descriptor)
        sides = (
            Side(np.array([sender.address]), sources * run_bytes, ()),
            Side(connection.addresses, targets * run_bytes, ()),
        )
        expected = receiver.before[GUARD_BYTES:-GUARD_BYTES].reshape(-1, run_bytes)
        expected[targets] = sender.memory.reshape(-1, run_bytes)[sources]
        assert ending(connection.submit([Rect(*sides, (), run_bytes)])) == "done"
        assert np.array_equal(receiver.whole, receiver.before)


def test_a_small_write_passes_a_large_one(monkeypatch):
    """The receiver stores nothing until both are submitted, and notes the order."""
    sizes, may_store, store = [], threading.Event(), inbound._store

    def noting(stream, regions, count, size_bytes, sent_bytes):
        may_store.wait()
        sizes.append(size_bytes)
        return store(stream, regions, count, size_bytes, sent_bytes)

    monkeypatch.setattr(inbound, "_store", noting)
    with End(False, LARGE_BYTES, {"streams": 1}) as receiver, End(True, LARGE_BYTES) as sender:
        connection = sender.connect(receiver.descriptor)
        handles = sender.write(connection), sender.write(connection, 0, 777)
        may_store.set()
        assert [ending(each) for each in handles] == ["done", "done"]
    assert sum(sizes[: sizes.index(777)]) < LARGE_BYTES // 4


@pytest.mark.parametrize(
    ("write_mib", "frames_mib"), [(20, [4, 8, 8]), (80, [10] * 8), (136, [8, *[16] * 8])]
)
def test_a_quick_link_takes_a_large_write_in_few_frames(monkeypatch, write_mib, frames_mib):
    sizes, store, size_bytes = [], inbound._store, write_mib << 20
    monkeypatch.setattr(inbound, "_store", lambda *about: sizes.append(about[3] >> 20) or store(*about))
    with End(False, size_bytes) as receiver, End(True, size_bytes) as sender:
        connection = sender.connect(receiver.descriptor)
        connection._meter.is_slow, connection._meter.look = False, lambda: None
        assert ending(sender.write(connection)) == "done"
        assert np.array_equal(receiver.memory, sender.memory) and sorted(sizes) == frames_mib


def test_a_write_past_the_registered_memory_fails():
    with End(False, 4096) as receiver, End(True, 8192) as sender:
        handle = sender.write(sender.connect(receiver.descriptor))
        assert ending(handle) == "in_doubt" and "refused a frame" in handle.error
        assert receiver.is_untouched()


def test_the_side_with_fewer_streams_decides():
    for ours, theirs in ((5, 2), (2, 5)):
        with (
            End(False, options={"streams": theirs}) as receiver,
            End(True, options={"streams": ours}) as sender,
        ):
            assert len(sender.connect(receiver.descriptor)._streams) == 1 + 2


def test_a_closed_port_is_named_with_the_cure():
    with End(False) as receiver:
        descriptor, port = receiver.descriptor, receiver.offer.port
    with End(True) as sender, pytest.raises(TransportError, match=rf"reach 127.0.0.1:{port}: .*the firewall"):
        sender.connect(descriptor)


def test_a_port_that_never_answers_is_given_up_in_time_and_at_close():
    errors = []

    def connect(sender):
        with pytest.raises(TransportError) as raised:
            sender.transport.connect(descriptor)
        errors.append(str(raised.value))

    with End(False) as receiver, socket.create_server(("127.0.0.1", 0)) as silent:
        descriptor = Descriptor(
            "127.0.0.1", (), receiver.offer._replace(port=silent.getsockname()[1]).encode()
        )
        with End(True, peer_timeout_s=0.05) as sender:
            connect(sender)
        with End(True, peer_timeout_s=600) as sender:
            threading.Thread(target=connect, args=(sender,)).start()
            until(lambda: sender.transport._station._dialer._dialling)
        until(lambda: len(errors) == 2)
    assert "does not answer in peer_timeout_s" in errors[0] and "the endpoint is closed" in errors[1]
