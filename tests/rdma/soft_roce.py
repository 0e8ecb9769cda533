"""The guest of `tools/run rdma`: a sender on rxe0 and a receiver on rxe1, with a cable between them."""

import contextlib
import os
import subprocess
import threading
import time
from pathlib import Path

import pytest

from tests.pools import attention

IN_THE_GUEST = [
    pytest.mark.opt_in,
    pytest.mark.skipif("PDFSM_RDMA_GUEST" not in os.environ, reason="run tools/run rdma"),
]
# A page of one buffer is 32 KiB, and all pages are 8 MiB.
SHAPE = attention(page_size=16, heads=8, dim=128)
PAGE_BYTES = 4 * 32768
# The guest is slow.
CONFIG = {"transport": "mooncake", "staging_bytes": 8 << 20, "peer_timeout_s": 120}


def start_sender(side, shape=SHAPE, **config):
    return side.start("KVSender", shape, **CONFIG | {"rdma_device": "rxe0"} | config)


def start_receiver(side, shape=SHAPE, **config):
    return side.start("KVReceiver", shape, **CONFIG | {"rdma_device": "rxe1"} | config)


def run(command):
    assert "PDFSM_RDMA_GUEST" in os.environ
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


def packets_received():
    return int(Path("/sys/class/infiniband/rxe1/ports/1/hw_counters/rcvd_pkts").read_text())


def tcp_bytes():
    """All TCP in these tests is to loopback addresses."""
    return int(Path("/sys/class/net/lo/statistics/rx_bytes").read_text())


def registered(_host=None):
    """The numbers of all memory regions on the sender's card. A number is not soon used again."""
    return [line.split()[3] for line in run("rdma resource show mr dev rxe0").splitlines()]


@contextlib.contextmanager
def cable(fault):
    """Applies to what the sender's card sends. Packets that are still held at the end are lost."""
    run(f"tc qdisc add dev cable0 root netem limit 100000 {fault}")
    try:
        yield
    finally:
        run("tc qdisc del dev cable0 root")


def packets_held():
    return int(run("tc -s qdisc show dev cable0").partition("backlog")[2].split()[1].rstrip("p"))


def watch_the_gil(host):
    """`host.stall_s` is the longest time for which a thread could not run."""

    def watch():
        while True:
            before = time.monotonic()
            time.sleep(0.005)
            host.stall_s = max(host.stall_s, time.monotonic() - before)

    host.stall_s = 0
    threading.Thread(target=watch, daemon=True).start()


def longest_stall_s(side):
    time.sleep(0.2)
    return side.run(lambda host: host.stall_s)[0]
