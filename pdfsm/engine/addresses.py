"""An engine that is not told its machine's address stays on loopback. These name that mistake."""

from __future__ import annotations

import contextlib
import errno
import functools
import ipaddress
import socket

from pdfsm._config import Config, is_loopback
from pdfsm._events import BootstrapInfo
from pdfsm.engine.outcomes import GONE
from pdfsm.wire.messages import format_addr

_CURE = "set VLLM_HOST_IP, or SGLANG_HOST_IP, to its machine's address"


def why_absent(prefill: BootstrapInfo) -> str:
    """The detail of an abort, once a prefill that has answered does not know the room."""
    address = format_addr((prefill.host, prefill.port))
    if _is_loopback(prefill.host):
        return (
            f"{GONE}. Or it runs on another machine, and has given {address} as its address: there, {_CURE}"
        )
    return f"{GONE}: {address} does not know the request"


def check_way_back(config: Config, prefill_host: str) -> None:
    """Raises `ValueError` if that prefill is on another machine, and could not reach this decode."""
    if _is_loopback(own := config.advertise_host or config.host) and _is_elsewhere(prefill_host):
        raise ValueError(f"prefill is at {prefill_host}, and cannot reach this decode at {own}: {_CURE}")


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return is_loopback(host)
    return host == "localhost"


@functools.lru_cache(256)
def _is_elsewhere(host: str) -> bool:
    """Only an address of this machine can be bound. A name is not looked up, since that may block."""
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((host, 0))
    except (ValueError, OSError) as error:
        return getattr(error, "errno", None) == errno.EADDRNOTAVAIL
    return False
