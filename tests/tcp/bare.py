"""Both ends of `tcp` in the test's own process, and a caller that speaks its wire by hand."""

import contextlib
import socket

import numpy as np
import torch

import pdfsm
from pdfsm.layout.plan import contiguous
from pdfsm.transports.base import Transport
from pdfsm.transports.setup import Region, Setup
from pdfsm.transports.tcp import frames, handshake
from pdfsm.transports.tcp.paths import tcp_paths
from tests.cluster import PATIENCE_S, until

GUARD_BYTES = 4096


class End(contextlib.ExitStack):
    """Its one region lies in noise that nobody registers."""

    def __init__(self, is_sender, size_bytes=1 << 20, options=None, **config):
        super().__init__()
        self.whole = np.random.default_rng(int(is_sender)).integers(
            0, 256, size_bytes + 2 * GUARD_BYTES, np.uint8
        )
        self.memory, self.before = self.whole[GUARD_BYTES:-GUARD_BYTES], self.whole.copy()
        self.address = self.memory.ctypes.data
        config = pdfsm.Config(transport="tcp", transport_options=options or {}, staging_bytes=4096, **config)
        cache = [Region(self.address, size_bytes)]
        paths = tcp_paths(
            Setup(config, is_sender, config.host, torch.device("cpu"), cache, None, lambda: None)
        )
        for each in paths:
            assert isinstance(each, Transport)
            self.callback(each.close)
        self.transport = paths[0]
        if not is_sender:
            self.register()

    def register(self):
        self.registration = self.transport.register()
        self.descriptor = self.registration.descriptor
        self.offer = handshake.Offer.decode(self.descriptor.data)
        self.callback(self.registration.fence)

    def connect(self, descriptor):
        connection = self.transport.connect(descriptor)
        self.callback(connection.close)
        return connection

    def write(self, connection, start=0, size_bytes=None):
        size_bytes = size_bytes or len(self.memory)
        return connection.submit(
            [contiguous(self.address + start, connection.addresses[0] + start, size_bytes)]
        )

    def is_untouched(self):
        return np.array_equal(self.whole, self.before)


def ending(handle):
    return until(lambda: (status := handle.poll()) != "pending" and status)


def call(receiver):
    return socket.create_connection(("127.0.0.1", receiver.offer.port), PATIENCE_S)


def read(link, size_bytes):
    """Less if the other end hangs up."""
    data = b""
    with contextlib.suppress(ConnectionError):
        while len(data) < size_bytes and (more := link.recv(size_bytes - len(data))):
            data += more
    return data


def prove(link, key):
    """Returns what it said."""
    link.sendall(greeting := key.message("greeting"))
    link.sendall(response := key.message("response", read(link, handshake.MESSAGE_BYTES)))
    assert read(link, 1) == handshake.ADMITTED
    return greeting, response


def frame(runs, data, size_bytes=None):
    """`runs` are (address, length) pairs."""
    size_bytes = len(data) if size_bytes is None else size_bytes
    return (
        frames.HEADER.pack(1, len(runs), size_bytes, len(data)) + np.array(runs, np.uint64).tobytes() + data
    )
