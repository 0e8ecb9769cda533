"""What is under test, and the sizes and timeouts that follow from its scale."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

import attrs

from pdfsm._config import Config

BUFFERS = 4
_MOST_BYTES, _LEAST_BYTES = 4 << 20, 1 << 20


@attrs.frozen(kw_only=True)
class Subject:
    transport: str
    path: str = ""
    mode: str = ""
    options: Mapping[str, Any] = attrs.Factory(dict)
    host: str = "127.0.0.1"
    secret: str = attrs.field(factory=secrets.token_hex, repr=False)
    insecure: bool = False
    rdma_device: str | None = None
    device: str = "cpu"
    scale: float = 1.0
    """How many times slower than usual the machine is."""

    @property
    def size_bytes(self) -> int:
        """Of a request."""
        return max(_LEAST_BYTES, _MOST_BYTES >> max(0, int(self.scale).bit_length() - 1))

    @property
    def buffer_bytes(self) -> int:
        return self.size_bytes // BUFFERS

    @property
    def patience_s(self) -> float:
        """For what must happen. Only a failing check waits this long."""
        return 20 * self.scale

    @property
    def quiet_s(self) -> float:
        """For what must not happen."""
        return 0.2 * self.scale

    @property
    def tick_s(self) -> float:
        return min(0.002 * self.scale, 0.02)

    def config(self, **fields: Any) -> Config:
        """The fence comes soon. No other timeout passes within the patience, unless `fields` says so."""
        long_s = 10 * self.patience_s
        defaults: dict[str, Any] = {
            **{each.name: long_s for each in attrs.fields(Config) if each.name.endswith("_timeout_s")},
            "drain_timeout_s": self.quiet_s,
            "transport": self.transport,
            "transport_options": self.options,
            "host": self.host,
            "port": 0,
            "secret": self.secret,
            "insecure": self.insecure,
            "rdma_device": self.rdma_device,
            "staging_bytes": 4 * self.size_bytes,
        }
        if self.path in ("staged", "direct"):
            defaults["mooncake_path"] = self.path
        return Config(**defaults | fields)
