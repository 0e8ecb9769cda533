"""Whom an endpoint with these settings serves, and how many peers fit."""

from __future__ import annotations

from collections.abc import Iterator

from pdfsm._config import Config
from pdfsm.access.descriptors import LINK_DESCRIPTORS, descriptor_limit
from pdfsm.doctor.findings import Finding, ok, warning
from pdfsm.transports.base import Transport


def check_access(config: Config) -> Iterator[Finding]:
    if config.insecure and config.secret is None:
        cure = "set the same PDFSM_SECRET on both sides, and unset PDFSM_INSECURE"
        yield warning("access", "anyone who reaches an endpoint can read and forge transfers", cure)
    elif config.insecure:
        text = "paths that cannot check the secret, such as NIXL and Mooncake's TCP, are admitted"
        yield warning("access", text, "unset PDFSM_INSECURE unless you need one")
    elif config.secret is None:
        yield ok("access", "there is no secret, so only this user on this machine is served")
    else:
        yield ok("access", "only peers that know the secret are served")
    wanted = config.max_peers * (LINK_DESCRIPTORS + Transport.descriptors_per_peer)
    if (limit := descriptor_limit()) < wanted:
        text = (
            f"with a limit of {limit:,} open files, peers may be refused before max_peers={config.max_peers}"
        )
        yield warning("open files", text, f"run `ulimit -n {2 * wanted}`")
