"""The example transport with one flaw, chosen by the option `flaw`, and a transport that reads."""

import contextlib
import ctypes
import mmap
import os
import socket
import threading
import time

import numpy as np
import pdfsm_sockets as sockets

from pdfsm import transports

kept, lock = [], threading.Lock()


def paths(setup):
    flaw = setup.config.transport_options["flaw"]
    return [
        Flawed(setup, setup.cache, flaw),
        transports.staged(setup, lambda ring: Flawed(setup, ring, flaw)),
        Reads(setup, flaw),
    ]


class Flawed(sockets.Sockets):
    def __init__(self, setup, regions, flaw):
        super().__init__(setup, regions)
        self.caps = transports.Caps("flawed", "direct", "write", 8 << 20, 4)
        self.flaw, self.registered = flaw, 0
        if flaw == "transport-leaks-descriptor":
            os.eventfd(0)

    def register(self):
        self.registered += 1
        if self.flaw == "registers-once" and self.registered > 1:
            raise transports.TransportError("it is registered already")
        listener = Listener(self.setup, self.regions, self.flaw)
        if self.flaw == "leaks-registration":
            kept.append(listener)
        return listener

    def connect(self, descriptor):
        writer = Writer(descriptor, self.setup.wake, self.flaw)
        if self.flaw == "connect-blocks-others":
            with lock:
                writer.await_stored()
        elif self.flaw == "leaks-thread":
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        elif self.flaw == "leaks-descriptor":
            os.eventfd(0)
        elif self.flaw == "leaks-mapping":
            kept.append(mmap.mmap(-1, 4096))
        elif self.flaw == "leaks-pinned-memory":
            kept.append(memory := np.zeros(8192, np.uint8))
            ctypes.CDLL(None).mlock(ctypes.c_void_p(memory.ctypes.data), 8192)
        return writer


class Listener(sockets.Listener):
    def __init__(self, setup, regions, flaw):
        self.flaw = flaw
        super().__init__(setup, regions)

    def fence(self):
        if self.flaw == "fence-spares-connections":
            sockets.stop(self.socket, self.thread)
        elif self.flaw == "fence-spares-listener":
            for peer, thread in list(self.peers.items()):
                sockets.stop(peer, thread)
        elif self.flaw != "no-fence":
            super().fence()


class Writer(sockets.Writer):
    def __init__(self, descriptor, wake, flaw):
        self.flaw = flaw
        super().__init__(descriptor, (lambda: None) if flaw == "never-wakes" else wake)
        if flaw == "impatient":
            self.socket.settimeout(0.02)

    def submit(self, plan):
        write = Write(plan, self.socket, self.flaw)
        self.queue.put(write)
        while self.flaw == "submit-blocks" and write.status == "pending":
            time.sleep(0.001)
        return write

    def send(self, plan):
        runs = transports.runs(plan)
        if self.flaw == "drops-a-run" and len(runs) > 1:
            runs = runs[:-1]
        elif self.flaw == "drops-a-byte":
            runs[-1, 2] -= 1
        elif self.flaw == "rounds-up":
            runs[:, 2] += runs[:, 2] % 2
        try:
            with lock if self.flaw == "peers-take-turns" else contextlib.nullcontext():
                for source, destination, length in runs.tolist():
                    self.socket.sendall(self.take_key() + sockets.RUN.pack(destination, length))
                    self.socket.sendall(sockets.memory(source, length))
                if self.flaw != "done-early":
                    self.await_stored()
        except OSError:
            if self.flaw == "dies-with-peer":
                os.abort()
            raise

    def take_key(self):
        key, self.key = self.key, b""
        return key

    def await_stored(self):
        self.socket.sendall(self.take_key() + sockets.RUN.pack(0, 0))
        if not self.socket.recv(1):
            raise ConnectionError("the peer has gone")


class Write(sockets.Write):
    def __init__(self, plan, link, flaw):
        super().__init__(plan, link)
        self.flaw = flaw

    def poll(self):
        return "failed" if self.flaw == "failed-for-doubt" and self.status == "in_doubt" else self.status

    def cancel(self):
        if self.flaw != "no-cancel":
            super().cancel()


class Reads(transports.Transport):
    """No built-in transport reads host memory, so this one stands in for the mode."""

    def __init__(self, setup, flaw):
        self.caps, self.setup, self.flaw = transports.Caps("flawed", "read", "read", 8 << 20, 4), setup, flaw

    def register(self):
        return Source(self.setup, self.setup.cache)

    def connect(self, descriptor):
        return (CarelessReader if self.flaw == "close-leaves-reads" else Reader)(descriptor, self.setup.wake)


class Source(sockets.Listener):
    def serve(self, peer):
        try:
            with peer, peer.makefile("rb") as stream:
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if stream.read(sockets.KEY_BYTES) == self.key:
                    while len(header := stream.read(sockets.RUN.size)) == sockets.RUN.size:
                        peer.sendall(sockets.memory(*sockets.RUN.unpack(header)))
        except OSError:
            pass
        del self.peers[peer]


class Reader(sockets.Writer):
    def send(self, plan):
        key, self.key = self.key, b""
        self.socket.sendall(key)
        runs = transports.runs(plan)
        for batch in np.array_split(runs, -(-len(runs) // 256)):
            self.socket.sendall(b"".join(sockets.RUN.pack(at, length) for at, _, length in batch.tolist()))
            for _, destination, length in batch.tolist():
                rest = sockets.memory(destination, length).cast("B")
                while len(rest):
                    if not (count := self.socket.recv_into(rest)):
                        raise ConnectionError("the peer has gone")
                    rest = rest[count:]


class CarelessReader(Reader):
    def submit(self, plan):
        read = super().submit(plan)
        read.cancel = lambda: setattr(read, "status", "in_doubt")
        return read

    def close(self):
        self.queue.put(None)
