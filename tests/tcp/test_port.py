"""What the port does with callers that lack the key, and with frames that make no sense."""

import contextlib
import os
import secrets
import socket
import threading

import numpy as np
import pytest

from pdfsm.access import door
from pdfsm.access.descriptors import open_descriptors
from pdfsm.transports.base import TransportError
from pdfsm.transports.tcp import frames, handshake
from pdfsm.transports.tcp.handshake import MESSAGE_BYTES, Key, Offer
from pdfsm.wire.messages import Descriptor
from tests.access import machines
from tests.cluster import until
from tests.tcp.bare import End, call, ending, frame, prove, read

SECRET = "correct horse"
FIRST = frames.region_address(0)
WRITE = frame([(FIRST, 4)], b"evil")


@pytest.fixture
def receiver():
    with End(False, secret=SECRET) as end:
        yield end


def key_of(receiver):
    return Key(SECRET.encode(), receiver.offer.token)


def is_served(receiver):
    with End(True, secret=SECRET) as sender:
        is_done = ending(sender.write(sender.connect(receiver.descriptor))) == "done"
        return is_done and np.array_equal(receiver.memory, sender.memory)


def test_a_frame_behind_the_proof_is_stored(receiver):
    with call(receiver) as link:
        prove(link, key_of(receiver))
        link.sendall(WRITE)
        assert read(link, frames.ANSWER.size) == frames.ANSWER.pack(1)
    assert receiver.memory[:4].tobytes() == b"evil"


@pytest.mark.parametrize("secret", [None, "another"])
def test_the_descriptor_alone_opens_nothing(receiver, secret):
    with End(True, secret=secret) as stranger, pytest.raises(TransportError, match="the secrets differ"):
        stranger.connect(receiver.descriptor)
    assert receiver.is_untouched() and is_served(receiver)


def test_a_caller_without_the_proof_hears_nothing(receiver):
    for opening in (WRITE * 2, secrets.token_bytes(MESSAGE_BYTES), key_of(receiver).message("response")):
        with call(receiver) as link:
            link.sendall(opening + WRITE)
            assert read(link, 1) == b""
    assert receiver.is_untouched()


@pytest.mark.parametrize("answer", ["replayed", "reflected"])
def test_what_was_overheard_opens_nothing(receiver, answer):
    with call(receiver) as link:
        greeting, response = prove(link, key_of(receiver))
    with call(receiver) as link:
        link.sendall(greeting)
        challenge = read(link, MESSAGE_BYTES)
        link.sendall((response if answer == "replayed" else challenge) + WRITE)
        assert len(challenge) == MESSAGE_BYTES and read(link, 1) == b""
    assert receiver.is_untouched()


def test_a_fence_ends_the_key_and_keeps_the_port(receiver):
    old_key, old_port = key_of(receiver), receiver.offer.port
    with call(receiver) as halfway, call(receiver) as admitted:
        prove(admitted, old_key)
        halfway.sendall(old_key.message("greeting"))
        response = old_key.message("response", read(halfway, MESSAGE_BYTES))
        receiver.registration.fence()
        receiver.register()
        for link, data in ((halfway, response + WRITE), (admitted, WRITE)):
            link.sendall(data)
            assert read(link, 1) == b""
    assert receiver.offer.port == old_port and receiver.is_untouched() and is_served(receiver)


def test_whoever_has_taken_the_port_gets_no_byte():
    heard = []

    def impostor():
        with server.accept()[0] as link:
            link.sendall(read(link, MESSAGE_BYTES))
            heard.append(read(link, 1))

    with socket.create_server(("127.0.0.1", 0)) as server, End(True, secret=SECRET) as sender:
        (thread := threading.Thread(target=impostor)).start()
        offer = Offer(server.getsockname()[1], 2, "off", bytes(32))
        with pytest.raises(TransportError, match="whoever has that port lacks the key"):
            sender.connect(Descriptor("127.0.0.1", (FIRST,), offer.encode()))
        thread.join()
    assert heard == [b""]


@machines.as_root
def test_without_a_secret_another_user_is_refused_even_with_the_descriptor(cluster):
    def greet(_):
        with socket.create_connection(("127.0.0.1", offer.port)) as link:
            link.sendall(Key(None, offer.token).message("greeting"))
            return len(read(link, MESSAGE_BYTES))

    with End(False) as receiver:
        offer, caller = receiver.offer, cluster.side()
        assert caller.run(greet) == [MESSAGE_BYTES]
        caller.run(machines.as_another_user)
        assert caller.run(greet) == [0]


def test_silent_callers_cost_few_descriptors_and_keep_no_peer_out(receiver, monkeypatch):
    monkeypatch.setattr(door, "MAX_VISITORS", 8)
    before, threads = open_descriptors(), threading.active_count()
    with contextlib.ExitStack() as stack:
        links = [stack.enter_context(call(receiver)) for _ in range(40)]
        assert read(links[31], 1) == b""
        assert open_descriptors() <= before + len(links) + 8 and threading.active_count() == threads
        assert is_served(receiver)
    until(lambda: open_descriptors() <= before)


SENSELESS = {
    "past the end": frame([(FIRST + (1 << 20) - 3, 4)], b"evil"),
    "before the start": frame([(FIRST - 4, 4)], b"evil"),
    "another region": frame([(frames.region_address(1), 4)], b"evil"),
    "a good run and a bad one": frame([(FIRST, 4), (FIRST + (1 << 20), 4)], b"evilevil"),
    "lengths that wrap around": frame([(FIRST, (1 << 64) - 4), (FIRST, 8)], b"evil"),
    "longer than it says": frame([(FIRST, 8)], b"evil"),
    "an empty run": frame([(FIRST, 0), (FIRST, 4)], b"evil"),
    "too many runs": frames.HEADER.pack(1, 1 << 31, 4, 4),
    "too many bytes": frames.HEADER.pack(1, 1, 1 << 31, 1 << 30),
    "not compressed": frame([(FIRST, 64)], b"evil" * 8, 64),
}


@pytest.mark.parametrize("name", SENSELESS)
def test_a_senseless_frame_is_refused_before_a_byte_is_stored(receiver, name, caplog):
    with call(receiver) as link:
        prove(link, key_of(receiver))
        link.sendall(SENSELESS[name])
        assert read(link, frames.ANSWER.size + 1) == frames.ANSWER.pack(frames.REFUSED)
    until(lambda: "tcp streams were closed, as a frame" in caplog.text)
    assert receiver.is_untouched() and is_served(receiver)


def test_a_frame_that_would_unpack_to_more_than_its_runs_is_refused(receiver):
    import zstandard

    with call(receiver) as link:
        prove(link, key_of(receiver))
        link.sendall(frame([(FIRST, 4096)], zstandard.compress(bytes(1 << 24)), 4096))
        assert read(link, frames.ANSWER.size) == frames.ANSWER.pack(frames.REFUSED)
    assert receiver.is_untouched()


def test_a_frame_that_comes_byte_by_byte_lands_in_its_runs(receiver):
    """Each pause outlasts a thread's wait."""
    data, expected = os.urandom(9), receiver.memory.copy()
    for start, part in ((100, data[:2]), (7, data[2:3]), (50, data[3:])):
        expected[start : start + len(part)] = list(part)
    message = frame([(FIRST + 100, 2), (FIRST + 7, 1), (FIRST + 50, 6)], data)
    with call(receiver) as link:
        prove(link, key_of(receiver))
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for at in range(len(message)):
            link.sendall(message[at : at + 1])
            threading.Event().wait(0.025 if at >= len(message) - len(data) - 1 else 0.001)
        assert read(link, frames.ANSWER.size) == frames.ANSWER.pack(1)
    assert np.array_equal(receiver.memory, expected)


def test_another_version_is_named():
    with (
        End(True) as sender,
        pytest.raises(TransportError, match="version 9 of tcp, and this rank version 1"),
    ):
        sender.connect(Descriptor("127.0.0.1", (), b"\x09" + handshake.Offer(1, 1, "on", b"").encode()[1:]))
