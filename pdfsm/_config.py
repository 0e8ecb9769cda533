"""An endpoint's settings."""

from __future__ import annotations

import contextlib
import importlib.metadata
import ipaddress
import numbers
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any, Literal

import attrs

from pdfsm._environment import CONNECTOR_OPTIONS, read_variables, variable_of
from pdfsm._events import integer

MAX_MODEL_ID = 256
MAX_STAGES = 256
MAX_TIMEOUT_S = 1e9
TRANSPORT_GROUP = "pdfsm.transports"
BUILT_IN_TRANSPORTS = ("auto", "tcp", "mooncake", "local", "nixl")
_MAX_PING_INTERVAL_S = 1.0
_MAX_PARTNER_TIMEOUT_S = 2.0
_RETRY_INTERVAL_S = 0.05
_MIN_FENCE_TIMEOUT_S = 5.0

_INTEGERS = {
    "port": (0, 65535),
    "dp_size": (1, 65536),
    "dp_rank": (0, 65535),
    "pp_size": (1, MAX_STAGES),
    "pp_rank": (0, MAX_STAGES - 1),
    "staging_bytes": (4096, 1 << 40),
    "layer_interval": (1, 1 << 20),
    "max_top_logprobs": (0, 1 << 16),
    "trace_max_bytes": (1 << 20, 1 << 50),
    "max_peers": (1, 1 << 16),
    "max_unclaimed_rooms": (1, 1 << 24),
}
_CHOICES = {"mooncake_path": ("auto", "staged", "direct")}


class _Options(Mapping[str, Any]):
    """A read-only copy. Unlike a `MappingProxyType`, it can be pickled."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


@attrs.frozen(kw_only=True)
class Config:
    """Every field is described in `docs/configuration.md`."""

    host: str = "127.0.0.1"
    advertise_host: str | None = None
    port: int = 8998
    port_range: tuple[int, int] | None = None
    bootstrap: tuple[str, int] | None = None
    dp_rank: int = 0
    dp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    secret: str | bytes | None = attrs.field(default=None, repr=False)
    insecure: bool = False
    model_id: str | None = None

    transport: str = "auto"
    # The values need not be hashable, and may be credentials.
    transport_options: Mapping[str, Any] = attrs.field(factory=dict, hash=False, repr=False)
    mooncake_path: Literal["auto", "staged", "direct"] = "auto"
    rdma_device: str | None = None
    staging_bytes: int = 128 << 20
    layer_interval: int = 1
    verify: bool = False

    bootstrap_timeout_s: float = 60.0
    claim_timeout_s: float = 600.0
    peer_timeout_s: float = 15.0
    transfer_timeout_s: float = 60.0
    drain_timeout_s: float = 10.0
    group_timeout_s: float = 120.0

    max_top_logprobs: int = 128
    max_peers: int = 512
    max_unclaimed_rooms: int = 65536

    metrics_port: int | None = None
    trace_dir: str | PurePath | None = None
    trace_max_bytes: int = 1 << 30
    spec_dir: str | PurePath | None = None

    @classmethod
    def from_env(cls, **defaults: Any) -> Config:
        """`PDFSM_HOST` sets `host`, and so on. `defaults` are for the fields that no variable sets."""
        given = {name: value for name, value in variables().items() if name not in CONNECTOR_OPTIONS}
        try:
            return cls(**(defaults | given))
        except ValueError as error:
            named = [variable_of(name) for name in given if re.search(rf"\b{name}\b", str(error))]
            raise ValueError(f"check {' and '.join(named)}: {error}" if named else str(error)) from None

    def __attrs_post_init__(self) -> None:
        check_model_id(self.model_id)
        for name, (low, high) in _INTEGERS.items():
            object.__setattr__(self, name, integer(name, getattr(self, name), low, high))
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        for name in _TIMEOUTS:
            value = getattr(self, name)
            if (
                isinstance(value, bool)
                or not isinstance(value, numbers.Real)
                or not 0 < float(value) <= MAX_TIMEOUT_S
            ):
                raise ValueError(
                    f"{name} must be above 0 and at most {MAX_TIMEOUT_S:g} seconds, not {value!r}"
                )
        if self.dp_rank >= self.dp_size:
            raise ValueError(f"dp_rank {self.dp_rank} must be below dp_size {self.dp_size}")
        if self.pp_rank >= self.pp_size:
            raise ValueError(f"pp_rank {self.pp_rank} must be below pp_size {self.pp_size}")
        if self.secret is not None and not (isinstance(self.secret, str | bytes) and self.secret):
            raise ValueError("secret must be None or a string that is not empty")
        if not isinstance(self.insecure, bool):
            raise ValueError(f"insecure (PDFSM_INSECURE) must be True or False, not {self.insecure!r}")
        if self.metrics_port is not None:
            object.__setattr__(self, "metrics_port", integer("metrics_port", self.metrics_port, 0, 65535))
        for name, folder in (("trace_dir", self.trace_dir), ("spec_dir", self.spec_dir)):
            if folder is not None and not (isinstance(folder, str | PurePath) and folder):
                raise ValueError(f"{name} must be None or the path of a folder, not {folder!r}")
        if self.rdma_device is not None and not (isinstance(self.rdma_device, str) and self.rdma_device):
            raise ValueError(
                f"rdma_device must be None, 'auto' or names with commas, not {self.rdma_device!r}"
            )
        self._check_transport()
        self._check_addresses()

    def _check_transport(self) -> None:
        name, options = self.transport, self.transport_options
        if name not in BUILT_IN_TRANSPORTS:
            installed = sorted(importlib.metadata.entry_points(group=TRANSPORT_GROUP).names)
            if name not in installed:
                known = ", ".join(dict.fromkeys([*BUILT_IN_TRANSPORTS, *installed]))
                raise ValueError(
                    f"transport must be one of {known}, not {name!r}. Any other needs a package that "
                    f"lists it in the entry point group {TRANSPORT_GROUP}"
                )
        if not isinstance(options, Mapping) or not all(isinstance(key, str) for key in options):
            raise ValueError("transport_options must be a mapping whose keys are strings")
        if options and name in ("mooncake", "local"):
            raise ValueError(f"transport={name!r} takes no transport_options, but got {', '.join(options)}")
        object.__setattr__(self, "transport_options", _Options(options))

    def _check_addresses(self) -> None:
        object.__setattr__(self, "host", _host("host", self.host))
        if self.advertise_host is not None:
            object.__setattr__(self, "advertise_host", _host("advertise_host", self.advertise_host))
        if (self.advertise_host or self.host) in ("0.0.0.0", "::"):
            raise ValueError(
                f"peers cannot connect to {self.host}: set advertise_host to an address they reach"
            )
        if is_address(self.host):  # A name is checked by the endpoint, which resolves it.
            check_exposure(self, self.host)
        if self.port_range is not None:
            if not isinstance(self.port_range, tuple | list) or len(self.port_range) != 2:
                raise ValueError(f"port_range must be a (low, high) pair, not {self.port_range!r}")
            low = integer("the low end of port_range", self.port_range[0], 1024, 65535)
            high = integer("the high end of port_range", self.port_range[1], low, 65535)
            object.__setattr__(self, "port_range", (low, high))
        if self.bootstrap is not None:
            if not isinstance(self.bootstrap, tuple | list) or len(self.bootstrap) != 2:
                raise ValueError(f"bootstrap must be a (host, port) pair, not {self.bootstrap!r}")
            host, port = self.bootstrap
            pair = _host("the bootstrap host", host), integer("the bootstrap port", port, 1, 65535)
            object.__setattr__(self, "bootstrap", pair)


_TIMEOUTS = [field.name for field in attrs.fields(Config) if field.name.endswith("_timeout_s")]


def variables() -> dict[str, Any]:
    return read_variables({field.name: str(field.type) for field in attrs.fields(Config)} | CONNECTOR_OPTIONS)


def check_model_id(value: object) -> None:
    if value is not None and not (
        isinstance(value, str) and 0 < len(value) <= MAX_MODEL_ID and value.isprintable()
    ):
        raise ValueError(
            f"model_id must be None or 1 to {MAX_MODEL_ID} printable characters, not {value!r:.300}"
        )


def check_exposure(config: Config, ip: str) -> None:
    """`ip` is what `config.host` stands for."""
    if config.secret is None and not config.insecure and not is_loopback(ip):
        where = ip if ip == config.host else f"{config.host} ({ip})"
        raise ValueError(
            f"host {where} is beyond loopback, so whoever reaches it could read and forge transfers. Set the "
            "same Config.secret (PDFSM_SECRET) on both sides, or on a network where everyone is trusted, "
            "set Config.insecure (PDFSM_INSECURE=1)"
        )


def is_loopback(ip: str) -> bool:
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_address(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return False


def _host(name: str, value: object) -> str:
    host = value.strip("[]") if isinstance(value, str) else ""
    with contextlib.suppress(ValueError):
        ipaddress.IPv6Address(host)
        return host
    if not re.fullmatch(r"[\w.-]{1,255}", host):
        raise ValueError(f"{name} must be an address or a host name, without a port, not {value!r}")
    return host


def timeouts(config: Config) -> dict[str, float]:
    """What a spec's `after` may name."""
    return {name: float(getattr(config, name)) for name in _TIMEOUTS} | {
        "ping_interval_s": min(config.peer_timeout_s / 4, _MAX_PING_INTERVAL_S),
        "partner_timeout_s": min(config.claim_timeout_s / 2, _MAX_PARTNER_TIMEOUT_S),
        "retry_interval_s": _RETRY_INTERVAL_S,
        "fence_timeout_s": max(float(config.drain_timeout_s), _MIN_FENCE_TIMEOUT_S),
    }


def secret_key(config: Config) -> bytes | None:
    return config.secret.encode(errors="surrogateescape") if isinstance(config.secret, str) else config.secret
