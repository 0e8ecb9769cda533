"""Whom an endpoint deals with: those who know its secret, or without one its own user on its own machine."""

from __future__ import annotations

import os
import socket

import attrs

from pdfsm._config import Config, secret_key
from pdfsm.access.owners import client_user, server_user

SECRET_CURE = "Set the same Config.secret (PDFSM_SECRET) on both sides"
INSECURE_CURE = "on a network where everyone is trusted, set Config.insecure (PDFSM_INSECURE=1)"


@attrs.frozen
class Access:
    secret: bytes | None = attrs.field(default=None, repr=False)
    insecure: bool = False

    @classmethod
    def of(cls, config: Config) -> Access:
        return cls(secret_key(config), config.insecure)

    def trusts(self, accepted: socket.socket) -> bool:
        """Whether that client is served without a proof. With a secret, none is."""
        return self.secret is None and (self.insecure or client_user(accepted) == os.geteuid())

    def objection(self, dialled: socket.socket) -> str:
        """Why that server must not be believed. With a secret, its signature shows that."""
        if self.secret is not None or self.insecure or (user := server_user(dialled)) == os.geteuid():
            return ""
        whose = "is on another machine or in a sandbox" if user is None else f"belongs to user {user}"
        return f"it {whose}, and without a secret pdfsm keeps to its own user and machine. {SECRET_CURE}"
