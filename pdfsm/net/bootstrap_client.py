"""Talks to a bootstrap server, or a status port. `http.client` knows no proxy variables, so none applies."""

from __future__ import annotations

import contextlib
import hmac
import http.client
import secrets
import socket

import msgspec

from pdfsm.access.policy import Access
from pdfsm.layout.buffers import MAX_RANKS, Name
from pdfsm.net.registry import unlisted_group
from pdfsm.net.signing import CHALLENGE, NONCE, SIGNATURE
from pdfsm.wire.codec import sign
from pdfsm.wire.messages import Address, Port
from pdfsm.wire.routes import ROUTES_VERSION, Complaint, NoRoute, Payload, Registration, RouteTable

_TIMEOUT_S = 2.0
_MAX_REPLY_BYTES = 256 << 20


class BootstrapError(Exception):
    def __init__(self, why: str, final: bool = False, status: int | None = None) -> None:
        super().__init__(why)
        self.final, self.status = final, status


class _Sizes(msgspec.Struct):
    prefill_tp_size: int | None
    prefill_dp_size: int | None
    pdfsm: msgspec.Raw = msgspec.Raw(b"null")


class _Version(msgspec.Struct):
    protocol: int


class _Rank(msgspec.Struct):
    rank_ip: Name
    rank_port: Port


class BootstrapClient:
    def __init__(self, server: Address, secret: bytes | None, insecure: bool = False) -> None:
        self.server, self._secret, self._access = server, secret, Access(secret, insecure)
        self._challenge = ""
        self._connection: http.client.HTTPConnection | None = None

    def register(self, registration: Registration) -> list[Complaint]:
        """Returns what receivers have said who cannot reach this rank."""
        reply = self.request("PUT", "/route", msgspec.json.encode(registration))
        with contextlib.suppress(msgspec.MsgspecError, ValueError, RecursionError):
            return msgspec.json.decode(reply, type=list[Complaint])
        return []

    def look_up(self, payload: Payload) -> RouteTable | NoRoute:
        try:
            table = self.table()
        except BootstrapError as error:
            return NoRoute(str(error), error.final, isinstance(error.__context__, ConnectionRefusedError))
        if table.payload != payload:
            return NoRoute(
                f"its sender moves {table.payload}, and this receiver {payload}. Check the port", final=True
            )
        return table

    def table(self) -> RouteTable:
        try:
            sizes = msgspec.json.decode(self._route(-1), type=_Sizes)
            version = msgspec.json.decode(sizes.pdfsm, type=_Version | None)
            if version is None:
                return self._unlisted_table(sizes)
            if version.protocol != ROUTES_VERSION:
                why = f"it speaks protocol {version.protocol}, and this side {ROUTES_VERSION}"
                raise BootstrapError(f"{why}. Install one release on both", final=True)
            return msgspec.json.decode(sizes.pdfsm, type=RouteTable)
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            raise BootstrapError(f"its answer is no route table ({error}). Check the port") from None

    def interrupt(self) -> None:
        """From another thread: ends the request under way."""
        with contextlib.suppress(AttributeError, OSError):
            self._connection.sock.shutdown(socket.SHUT_RDWR)  # type: ignore[union-attr]

    def request(self, method: str, path: str, body: bytes = b"") -> bytes:
        status, reply = self._exchange(method, path, body)
        if status == 401 and self._secret is not None:
            status, reply = self._exchange(method, path, body)  # Now with a fresh challenge.
        if status != 200:
            why = f"it answered {status}: {reply[:1000].decode(errors='replace')}"
            raise BootstrapError(why, final=status in (401, 403) and self._secret is None, status=status)
        return reply

    def _route(self, rank: int) -> bytes:
        return self.request("GET", f"/route?engine_rank={rank}&target_dp_group={min(rank, 0)}")

    def _unlisted_table(self, sizes: _Sizes) -> RouteTable:
        if not sizes.prefill_tp_size:
            raise BootstrapError("no sender rank has registered with it")
        if sizes.prefill_dp_size != 1 or not 0 < sizes.prefill_tp_size <= MAX_RANKS:
            raise BootstrapError("it is neither pdfsm nor a TokenSpeed encoder. Check the port", final=True)
        ranks = [msgspec.json.decode(self._route(rank), type=_Rank) for rank in range(sizes.prefill_tp_size)]
        group = unlisted_group([(each.rank_ip, each.rank_port) for each in ranks])
        return RouteTable(ROUTES_VERSION, "embedding", 1, {0: group})

    def _exchange(self, method: str, path: str, body: bytes) -> tuple[int, bytes]:
        headers, nonce = {"Content-Type": "application/json"}, secrets.token_hex(16)
        if self._secret is not None:
            signature = sign(
                self._secret, *(each.encode() for each in (method, path, self._challenge, nonce)), body
            )
            headers |= {CHALLENGE: self._challenge, NONCE: nonce, SIGNATURE: signature.hex()}
        try:
            self._connection = http.client.HTTPConnection(*self.server, timeout=_TIMEOUT_S)
            with contextlib.closing(self._connection) as connection:
                connection.connect()
                if objection := self._access.objection(connection.sock):
                    raise BootstrapError(objection, final=True)
                connection.request(method, path, body or None, headers)
                with connection.getresponse() as response:
                    reply = response.read(
                        _MAX_REPLY_BYTES
                        if response.length is None
                        else min(response.length, _MAX_REPLY_BYTES)
                    )
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise BootstrapError(str(error) or type(error).__name__) from None
        if self._secret is not None:
            if response.length:
                raise BootstrapError("its answer was cut off")
            expected = sign(self._secret, b"reply", nonce.encode(), b"%d" % response.status, reply).hex()
            if not hmac.compare_digest(response.getheader(SIGNATURE, "").encode(), expected.encode()):
                raise BootstrapError(
                    "its secret is missing or differs. Set the same Config.secret on both sides", final=True
                )
            self._challenge = response.getheader(CHALLENGE, "")
        return response.status, reply
