"""Opens the streams to a peer's registration."""

from __future__ import annotations

import contextlib
import errno
import random
import secrets
import socket
import struct
import threading
from collections.abc import Iterator
from typing import Any

from pdfsm.transport.base import TransportError
from pdfsm.transport.tcp import calls, handshake
from pdfsm.transport.tcp.handshake import Key
from pdfsm.wire.messages import Address, format_addr

# Time for three lost packets.
_REACH_TIMEOUT_S = 8.0
# A listener that many call at once drops some of them.
_TRIES, _FIRST_PAUSE_S = 6, 0.01
_DISCARD_UNSENT = struct.pack("ii", 1, 0)
_random = random.SystemRandom()


class Dialer:
    def __init__(self, answer_timeout_s: float) -> None:
        self._answer_timeout_s = answer_timeout_s
        self._lock, self._closed, self._dialling = threading.Lock(), threading.Event(), set[socket.socket]()

    def dial(self, address: Address, key: Key, most: int) -> list[socket.socket]:
        """At least one stream. More are only for speed."""
        streams, name = list[socket.socket](), secrets.token_bytes(handshake.NAME_BYTES)
        try:
            found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
            # IPv4 wins, as it does where the peer resolves its own name.
            places = sorted(
                [(each[0], each[4]) for each in found], key=lambda each: each[0] != socket.AF_INET
            )
            while len(streams) < most:
                stream, takes_more = self._open(places, key, name)
                streams.append(stream)
                if not takes_more or handshake.is_short_of_descriptors(stream):
                    break
        except (OSError, UnicodeError) as error:
            if not streams:
                raise TransportError(f"tcp cannot reach {format_addr(address)}: {_explain(error)}") from None
        return streams

    def close(self) -> None:
        """Ends the calls to `dial` that are waiting."""
        with self._lock:
            self._closed.set()
            for each in self._dialling:
                calls.shut_down(each)

    def _open(self, places: list[Any], key: Key, name: bytes) -> tuple[socket.socket, bool]:
        """Takes the places that cannot be reached off the list."""
        tries = 0
        while True:
            try:
                with self._socket(places[0][0]) as stream:
                    stream.settimeout(_REACH_TIMEOUT_S)
                    stream.connect(places[0][1])
                    return stream, self._prove(stream, key, name)
            except _Dropped:
                tries += 1
                if tries == _TRIES or self._closed.wait(_random.uniform(0, _FIRST_PAUSE_S * 2**tries)):
                    raise
            except OSError:
                if len(places) == 1:
                    raise
                del places[0]

    @contextlib.contextmanager
    def _socket(self, family: socket.AddressFamily) -> Iterator[socket.socket]:
        """It stays open unless this raises."""
        with self._lock:
            if self._closed.is_set():
                raise ConnectionAbortedError("the endpoint is closed")
            self._dialling.add(stream := socket.socket(family))
        with contextlib.ExitStack() as stack:
            stack.enter_context(stream)
            try:
                yield stream
            finally:
                with self._lock:
                    self._dialling.remove(stream)
            stack.pop_all()

    def _prove(self, stream: socket.socket, key: Key, name: bytes) -> bool:
        stream.settimeout(self._answer_timeout_s)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _DISCARD_UNSENT)
        challenge = _exchange(stream, greeting := key.message("greeting"), handshake.MESSAGE_BYTES)
        if not key.made(challenge, "challenge", greeting):
            raise ConnectionError("whoever has that port lacks the key")
        takes_more = _exchange(stream, key.message("response", challenge, name), 1) == handshake.MORE
        calls.make_stream(stream)
        return takes_more


class _Dropped(ConnectionError):
    pass


def _exchange(stream: socket.socket, message: bytes, answer_bytes: int) -> bytes:
    answer = b""
    try:
        stream.sendall(message)
        while len(answer) < answer_bytes and (more := stream.recv(answer_bytes - len(answer))):
            answer += more
    except TimeoutError:
        raise ConnectionError("it takes the connection, and does not answer in peer_timeout_s") from None
    except ConnectionError:
        pass
    if len(answer) < answer_bytes:
        raise _Dropped("it refuses this rank's key: the secrets differ, or it has replaced its memory")
    return answer


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return f"this process has all the {handshake.descriptor_limit()} descriptors that ulimit -n allows"
    if isinstance(error, TimeoutError | ConnectionRefusedError):
        return f"{error}. Check the firewall, advertise_host and port_range"
    return str(error)
