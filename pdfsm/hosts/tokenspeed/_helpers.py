"""TokenSpeed's small functions."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import http.client
import importlib
import json
import queue
import random
import urllib.parse
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from pdfsm.engine.bootstrap import url_of
from pdfsm.engine.settings import read_config
from pdfsm.hosts.tokenspeed._records import TransferPoll
from pdfsm.hosts.tokenspeed._settings import failure_probability

_MAX_QUOTED_BYTES = 200


class FastQueue(queue.SimpleQueue[Any]):
    Empty = queue.Empty


def poll_and_all_reduce(pollers: Iterable[Any], gloo_group: Any) -> list[int]:
    """Each poller's lowest status over the ranks, which must hold the same pollers in the same order."""
    pollers, probability = list(pollers), failure_probability()
    # Every poller is polled even if it is to fail, since a handle's poll is itself collective.
    polls = [int(poller.poll()) for poller in pollers]
    if probability:
        polls = [int(TransferPoll.Failed) if random.random() < probability else poll for poll in polls]
    if not polls or (gloo_group is None and not dist.is_initialized()):
        return polls
    reduced = torch.tensor(polls, dtype=torch.uint8, device="cpu")
    dist.all_reduce(reduced, dist.ReduceOp.MIN, gloo_group)
    return reduced.tolist()


def kv_to_page_indices(kv_indices: Any, page_size: int) -> Any:
    indices = kv_indices if isinstance(kv_indices, torch.Tensor) else np.asarray(kv_indices, np.int64)
    return indices[::page_size] // page_size


def kv_to_page_num(num_kv_indices: int, page_size: int) -> int:
    return -(-num_kv_indices // page_size)


def group_concurrent_contiguous(
    src_indices: Any, dst_indices: Any
) -> tuple[list[list[int]], list[list[int]]]:
    """Splits both lists into the runs in which both rise by one."""
    src, dst = np.asarray(src_indices, np.int64), np.asarray(dst_indices, np.int64)
    if len(src) != len(dst):
        raise ValueError(f"there are {len(src)} source indices and {len(dst)} destinations")
    if not len(src):
        return [], []
    breaks = np.flatnonzero((np.diff(src) != 1) | (np.diff(dst) != 1)) + 1
    return [run.tolist() for run in np.split(src, breaks)], [run.tolist() for run in np.split(dst, breaks)]


@dataclasses.dataclass
class PDRegistryRequest:
    mode: str
    registry_url: str
    bootstrap_port: int | None = None

    def __post_init__(self) -> None:
        if self.mode not in ("prefill", "decode"):
            raise ValueError(f"mode must be prefill or decode, not {self.mode!r}")
        if (self.mode == "prefill") == (self.bootstrap_port is None):
            raise ValueError(
                f"prefill needs a bootstrap_port and decode takes none, not {self.bootstrap_port}"
            )


def register_disaggregation_server(
    mode: str, server_port: int, bootstrap_port: int | None, pdlb_url: str, *, timeout_s: float = 5.0
) -> None:
    """Announces this server to a load balancer. Raises `OSError` if that does not answer in time."""
    record = PDRegistryRequest(mode, "", bootstrap_port if mode == "prefill" else None)
    url = urllib.parse.urlsplit(pdlb_url)
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError(f"pdlb_url must be an http or https URL, not {pdlb_url!r}")
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    with contextlib.closing(
        kind(url.hostname, url.port or kind.default_port, timeout=timeout_s)
    ) as connection:
        connection.connect()
        # Without a setting, the address that reaches the balancer is the one that it can reach.
        host = read_config().advertise_host or connection.sock.getsockname()[0]
        record.registry_url = url_of(host, server_port)
        body = json.dumps(dataclasses.asdict(record))
        connection.request(
            "POST", f"{url.path.rstrip('/')}/register", body, {"Content-Type": "application/json"}
        )
        reply = connection.getresponse()
        if reply.status != 200:
            text = reply.read(_MAX_QUOTED_BYTES).decode(errors="replace")
            warnings.warn(f"the load balancer refused the registration: {reply.status} {text}", stacklevel=2)


class _AbortCode(enum.Enum):
    UnknownError = 522


@dataclasses.dataclass
class _FinishAbort:
    """Stands in for the host's `FINISH_ABORT` where the host is not installed."""

    message: str
    status_code: Any
    err_type: Any
    is_error: bool = True


def prepare_abort(req: Any, error_message: str, status_code: Any = None, err_type: Any = None) -> None:
    try:
        host = importlib.import_module("tokenspeed.runtime.engine.request_types")
        reason, codes = host.FINISH_ABORT, host.ABORT_CODE
    except ImportError:
        reason, codes = _FinishAbort, _AbortCode
    err_type = codes.UnknownError if err_type is None else err_type
    req.finished_reason = reason(error_message, status_code=status_code, err_type=err_type)
    if req.return_logprob:
        for kind in ("token", "top", "token_ids"):
            setattr(req, f"input_{kind}_logprobs_val", [])
            setattr(req, f"input_{kind}_logprobs_idx", [])
