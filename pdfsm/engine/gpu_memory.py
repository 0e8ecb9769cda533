"""How much of a GPU an endpoint will take. An engine sizes its cache first, and must leave that much."""

from __future__ import annotations

import torch

from pdfsm._config import Config
from pdfsm.transports import rdma_cards
from pdfsm.transports.cuda_ipc import LOCAL_GBPS
from pdfsm.transports.setup import ring_bytes
from pdfsm.transports.tcp.paths import bounce_bytes


def needed_bytes(config: Config, *, sends: bool, receives: bool) -> int:
    """On the current GPU. The rings of `tcp` and of shared memory are in host memory."""
    if not torch.cuda.is_available():
        return 0
    device, total = torch.device("cuda", torch.cuda.current_device()), 0
    if config.transport in ("auto", "local"):
        total += receives * ring_bytes(config, device, LOCAL_GBPS)
    if config.transport in ("auto", "tcp"):
        total += (sends + receives) * bounce_bytes(config)
    if config.transport in ("auto", "mooncake"):
        cards = rdma_cards.choose_connected(config.rdma_device, device)[0]
        total += bool(cards) * (sends + receives) * ring_bytes(config, device, rdma_cards.rate_gbps(cards))
    elif config.transport not in ("local", "tcp"):
        total += (sends + receives) * config.staging_bytes
    return total
