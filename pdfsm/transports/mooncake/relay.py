"""Stands between a sending engine and the peers' handshake ports, for RDMA. It carries no payload.

Mooncake knows a peer by host and port alone. It retries a failed write with the keys of whoever listens there
by then, and it waits 60 s for a frozen peer on threads that all peers share. So the engine is told a loopback
address in place of each peer's. Only the one engine that the peer named is reached through it, and in time.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import selectors
import socket
import threading

from pdfsm.access.policy import Access
from pdfsm.transports.base import TransportError
from pdfsm.transports.mooncake.handshake import METADATA, ask, receive, send
from pdfsm.wire.messages import Descriptor, format_addr

HANDSHAKE_TIMEOUT_S = 3.0
_FIRST_CONTACT_TIMEOUT_S = 60.0


class Relay:
    """To one receiving engine."""

    def __init__(self, descriptor: Descriptor, access: Access) -> None:
        """Blocks until the peer has answered, which holds up nobody else."""
        self._access = access
        self._name, self._token, self.error = descriptor.name, descriptor.data.decode(errors="replace"), ""
        try:
            self._metadata = self._fetch_metadata(_FIRST_CONTACT_TIMEOUT_S)
            # An address of its own, since an old write must not find a later relay on the same port.
            self.listener = socket.create_server((socket.inet_ntoa(_random_loopback()), 0))
        except (OSError, ValueError) as error:
            raise TransportError(f"Mooncake cannot reach {self._name}: {error}") from None
        self.listener.setblocking(False)
        ip, number = self.listener.getsockname()
        self.alias = format_addr((f"::ffff:{ip}" if "MC_USE_IPV6" in os.environ else ip, number))
        """What the engine calls the peer."""
        self._is_first = True
        self.cards: set[str] = set()
        """Those of the peer's that the engine has shaken hands with, as it names them."""

    def answer(self, engine: socket.socket) -> None:
        """Without a reply, the engine fails the writes that needed it."""
        with engine, contextlib.suppress(OSError, ValueError):
            engine.settimeout(HANDSHAKE_TIMEOUT_S)
            kind, request = receive(engine)
            if not self.error and (reply := self._reply(kind, request)) is not None:
                send(engine, kind, reply)

    def _reply(self, kind: int, request: bytes) -> bytes | None:
        try:
            if kind == METADATA:
                # An engine of ours registers nothing later. A TokenSpeed peer, which has no token, may.
                if not (self._token or self._is_first):
                    self._metadata = self._fetch_metadata(HANDSHAKE_TIMEOUT_S)
                self._is_first = False
                return json.dumps(self._metadata | {"name": self.alias, "rdma_server_name": ""}).encode()
            name = str(self._metadata.get("rdma_server_name") or self._metadata["name"])
            request = _renamed(request, self.alias, name)
            reply = ask(self._name, self._access, kind, request, HANDSHAKE_TIMEOUT_S)
            self._fetch_metadata(HANDSHAKE_TIMEOUT_S)  # If it is still there, then it gave that reply.
            reply = _renamed(reply, name, self.alias)
            match json.loads(reply):
                case {"local_nic_path": str(card)}:
                    self.cards.add(card)
            return reply
        except (OSError, ValueError) as error:
            self.error = f"Mooncake's handshake with {self._name} failed: {error}"
            return None

    def _fetch_metadata(self, timeout_s: float) -> dict[str, object]:
        match json.loads(ask(self._name, self._access, METADATA, b"{}", timeout_s)):
            case {"protocol": "rdma", "name": str(), "buffers": buffers} as metadata:
                if self._token and self._token not in str(buffers):
                    raise ValueError("another engine has taken its port")
                return dict(metadata)
        raise ValueError("it does not use RDMA, as this side does")


class RelayServer:
    """One thread accepts for all relays. Each request has its own, so that no peer waits for another."""

    def __init__(self) -> None:
        self._selector, self._lock = selectors.EpollSelector(), threading.Lock()
        self._stop, self._stopped = socket.socketpair()
        self._selector.register(self._stopped, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="pdfsm-relay", daemon=True)
        self._thread.start()

    def add(self, relay: Relay) -> None:
        with self._lock:
            self._selector.register(relay.listener, selectors.EVENT_READ, relay)

    def remove(self, relay: Relay) -> None:
        with self._lock, relay.listener, contextlib.suppress(KeyError, ValueError, OSError):
            self._selector.unregister(relay.listener)
            relay.listener.shutdown(socket.SHUT_RDWR)  # A forked child may hold it open.

    def close(self) -> None:
        with self._stop, self._stopped, self._selector:
            self._stop.shutdown(socket.SHUT_RDWR)
            self._thread.join()
            with self._lock:
                relays = [key.data for key in self._selector.get_map().values() if key.data is not None]
            for relay in relays:
                self.remove(relay)

    def _run(self) -> None:
        while True:
            for key, _ in self._selector.select():
                if (relay := key.data) is None:
                    return
                try:
                    with self._lock:
                        engine = relay.listener.accept()[0]
                    if not _is_own(engine):
                        engine.close()
                        continue
                    threading.Thread(
                        target=relay.answer, args=(engine,), name="pdfsm-relay", daemon=True
                    ).start()
                except (BlockingIOError, ConnectionError):
                    pass
                except (OSError, RuntimeError) as error:
                    relay.error = relay.error or f"Mooncake's handshake could not be passed on: {error}"
                    self.remove(relay)


def _is_own(connection: socket.socket) -> bool:
    """A relay proves the secret on behalf of whoever calls it, and any user can reach loopback."""
    with contextlib.suppress(OSError):
        return Access().trusts(connection)
    return False


def _random_loopback() -> bytes:
    return bytes([127, 1 + secrets.randbelow(254), secrets.randbelow(256), 1 + secrets.randbelow(254)])


def _renamed(message: bytes, old: str, new: str) -> bytes:
    """A handshake names each card as `host:port@card`."""
    return message.replace(f'"{old}@'.encode(), f'"{new}@'.encode())
