"""A pdfsm transport over plain TCP sockets. It is written to be read, and is not fast."""

import contextlib
import ctypes
import queue
import secrets
import socket
import struct
import threading

import numpy as np

from pdfsm import transports

KEY_BYTES = 16
RUN = struct.Struct("!QQ")
"""The address and the length of the bytes that follow. A length of 0 ends a write, and is acknowledged."""


def paths(setup):
    """The entry point. The receiver's order decides, so its first path is the one taken."""
    options = dict(setup.config.transport_options)
    direct = options.pop("direct", False)
    if options:
        raise ValueError(f"sockets has only the option 'direct', not {', '.join(options)}")
    staged = transports.staged(setup, lambda ring: Sockets(setup, ring))
    # A socket cannot reach a GPU's memory, but the ring is in the host's.
    return [Sockets(setup, setup.cache), staged] if direct and setup.device.type == "cpu" else [staged]


class Sockets(transports.Transport):
    def __init__(self, setup, regions):
        self.caps = transports.Caps("sockets", "direct", "write", max_transfer_bytes=8 << 20, max_in_flight=4)
        self.setup, self.regions = setup, regions

    def register(self):
        return Listener(self.setup, self.regions)

    def connect(self, descriptor):
        return Writer(descriptor, self.setup.wake)


class Listener(transports.Registration):
    """Stores what peers send, on a thread for each."""

    def __init__(self, setup, regions):
        # With a new key each time, a late peer gets nowhere even if the port is used again.
        self.regions, self.key, self.peers = regions, secrets.token_bytes(KEY_BYTES), {}
        family = socket.AF_INET6 if ":" in setup.ip else socket.AF_INET
        self.socket = socket.create_server((setup.ip, 0), family=family)
        name = f"{setup.host}:{self.socket.getsockname()[1]}"
        addresses, sizes = zip(*regions, strict=True)
        self.descriptor = transports.Descriptor(name, addresses, self.key + np.array(sizes).tobytes())
        self.thread = threading.Thread(target=self.accept, daemon=True)
        self.thread.start()

    def fence(self):
        """Only these threads write the memory, so nothing lands once they have ended."""
        stop(self.socket, self.thread)
        for peer, thread in list(self.peers.items()):
            stop(peer, thread)

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                peer, _ = self.socket.accept()
                thread = self.peers[peer] = threading.Thread(target=self.serve, args=(peer,), daemon=True)
                thread.start()

    def serve(self, peer):
        with contextlib.suppress(OSError), peer, peer.makefile("rb") as stream:
            is_welcome = secrets.compare_digest(stream.read(KEY_BYTES), self.key)
            while is_welcome and len(header := stream.read(RUN.size)) == RUN.size:
                address, length = RUN.unpack(header)
                if not length:
                    peer.sendall(b".")
                elif any(start <= address <= start + size - length for start, size in self.regions):
                    stream.readinto(memory(address, length))
                else:
                    break
        del self.peers[peer]


class Writer(transports.Connection):
    """Its thread does what blocks, so that `submit` and `poll` never wait."""

    def __init__(self, descriptor, wake):
        host, _, port = descriptor.name.rpartition(":")
        self.socket = socket.create_connection((host, int(port)))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.addresses = np.array(descriptor.addresses)
        self.sizes = np.frombuffer(descriptor.data[KEY_BYTES:], np.int64)
        self.key, self.wake, self.queue = descriptor.data[:KEY_BYTES], wake, queue.SimpleQueue()
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.start()

    def submit(self, plan):
        write = Write(plan, self.socket)
        self.queue.put(write)
        return write

    def close(self):
        self.queue.put(None)
        stop(self.socket, self.thread)

    def run(self):
        while write := self.queue.get():
            try:
                self.send(write.plan)
                write.status = "done"
            except OSError as error:
                # Not "failed": bytes that have left may still be stored.
                write.error, write.status = str(error), "in_doubt"
            self.wake()

    def send(self, plan):
        key, self.key = self.key, b""
        self.socket.sendall(key)
        for source, destination, length in transports.runs(plan).tolist():
            self.socket.sendall(RUN.pack(destination, length), socket.MSG_MORE)
            self.socket.sendall(memory(source, length))
        self.socket.sendall(RUN.pack(0, 0))
        if not self.socket.recv(1):
            raise ConnectionError("the connection ended before the write was acknowledged")


class Write(transports.Handle):
    def __init__(self, plan, link):
        self.plan, self.link, self.status = plan, link, "pending"

    def poll(self):
        return self.status

    def cancel(self):
        shut_down(self.link)


def memory(address, length):
    return memoryview((ctypes.c_char * length).from_address(address))


def shut_down(link):
    """Wakes whoever waits on it."""
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)


def stop(link, thread):
    shut_down(link)
    thread.join()
    link.close()
