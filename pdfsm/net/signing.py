"""How an HTTP server and its client show each other that they know the secret, without sending it."""

from __future__ import annotations

import hmac
import secrets
import time

from pdfsm.net.http_server import Reply, Request
from pdfsm.wire.codec import sign

CHALLENGE, NONCE, SIGNATURE = "Pdfsm-Challenge", "Pdfsm-Nonce", "Pdfsm-Signature"
UNSIGNED: Reply = 401, b"the secret is missing or differs: set the same Config.secret on both sides"
_CHALLENGE_LIFE_NS = 30 * 10**9


class Signer:
    """The server's half. Each reply brings a challenge, which the next request signs."""

    def __init__(self, secret: bytes | None) -> None:
        self._secret, self._epoch = secret, secrets.token_hex(16)

    def reply(self, request: Request, status: int, body: bytes) -> None:
        headers = {}
        if self._secret is not None:
            nonce = request.headers.get(NONCE, "").encode()
            headers[CHALLENGE] = f"{self._epoch}.{time.monotonic_ns()}"
            headers[SIGNATURE] = sign(self._secret, b"reply", nonce, b"%d" % status, body).hex()
        request.reply(status, body, headers)

    def issued_ns(self, request: Request, body: bytes = b"") -> int | None:
        """When this server issued the challenge that the request has signed. None unless it did, lately."""
        if self._secret is None:
            return 0
        challenge, nonce, signature = (
            request.headers.get(name, "") for name in (CHALLENGE, NONCE, SIGNATURE)
        )
        fields = (each.encode() for each in (request.command, request.path, challenge, nonce))
        if not hmac.compare_digest(signature.encode(), sign(self._secret, *fields, body).hex().encode()):
            return None
        epoch, _, issued = challenge.partition(".")
        is_ours = epoch == self._epoch and issued.isdecimal()
        return int(issued) if is_ours and time.monotonic_ns() - int(issued) < _CHALLENGE_LIFE_NS else None
