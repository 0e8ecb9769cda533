"""Opens the streams to a peer's registration."""

from __future__ import annotations

import contextlib
import errno
import secrets
import socket
import struct
import threading
from collections.abc import Iterator
from typing import Any

from pdfsm.access.descriptors import descriptor_limit
from pdfsm.access.policy import Access
from pdfsm.transports.base import TransportError
from pdfsm.transports.tcp import calls, handshake
from pdfsm.transports.tcp.handshake import Key
from pdfsm.wire.messages import Address, format_addr

# Time for three lost packets.
_REACH_TIMEOUT_S = 8.0
# A port that many call at once drops those who are slow to answer.
_TRIES = 3
_DISCARD_UNSENT = struct.pack("ii", 1, 0)


class _Dropped(ConnectionError):
    pass


class Dialer:
    def __init__(self, access: Access, answer_timeout_s: float) -> None:
        self._access, self._answer_timeout_s = access, answer_timeout_s
        self._lock, self._dialling, self._is_closed = threading.Lock(), set[socket.socket](), False

    def dial(self, address: Address, key: Key, count: int) -> list[socket.socket]:
        streams, name = list[socket.socket](), secrets.token_bytes(handshake.NAME_BYTES)
        try:
            found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
            # IPv4 wins, as it does where the peer resolves its own name.
            places = sorted(found, key=lambda each: each[0] != socket.AF_INET)
            while len(streams) < count:
                streams.append(self._open(places, key, name))
        except (OSError, UnicodeError) as error:
            for each in streams:
                each.close()
            raise TransportError(f"tcp cannot reach {format_addr(address)}: {_explain(error)}") from None
        return streams

    def close(self) -> None:
        """Ends the calls to `dial` that are waiting."""
        with self._lock:
            self._is_closed = True
            for each in self._dialling:
                calls.shut_down(each)

    def _open(self, places: list[Any], key: Key, name: bytes) -> socket.socket:
        """Takes the places that cannot be reached off the list."""
        tries = 0
        while True:
            family, *_, address = places[0]
            try:
                with self._socket(family) as stream:
                    stream.settimeout(_REACH_TIMEOUT_S)
                    stream.connect(address)
                    self._prove(stream, key, name)
                    return stream
            except _Dropped:
                if (tries := tries + 1) == _TRIES:
                    raise
            except OSError:
                if len(places) == 1:
                    raise
                del places[0]

    @contextlib.contextmanager
    def _socket(self, family: socket.AddressFamily) -> Iterator[socket.socket]:
        """It stays open unless this raises."""
        with self._lock:
            if self._is_closed:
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

    def _prove(self, stream: socket.socket, key: Key, name: bytes) -> None:
        if objection := self._access.objection(stream):
            raise ConnectionError(objection)
        stream.settimeout(self._answer_timeout_s)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _DISCARD_UNSENT)
        challenge = _exchange(stream, greeting := key.message("greeting"), handshake.MESSAGE_BYTES)
        if not key.made(challenge, "challenge", greeting):
            raise ConnectionError("whoever has that port lacks the key")
        _exchange(stream, key.message("response", challenge, name), len(handshake.ADMITTED))
        calls.make_stream(stream)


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
        raise _Dropped("it refuses this rank: the secrets differ, or it has replaced its memory")
    return answer


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return f"this process is at its limit of {descriptor_limit()} open files. Raise `ulimit -n`"
    if isinstance(error, TimeoutError | ConnectionRefusedError):
        return f"{error}. Check the firewall, advertise_host and port_range"
    return str(error)
