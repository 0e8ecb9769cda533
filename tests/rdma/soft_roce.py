"""The guest of `tools/run rdma`: a sender on rxe0 and a receiver on rxe1, with a cable between them."""

import contextlib
import os
import subprocess
import threading
import time
from pathlib import Path

import pytest

from tests.cluster import until
from tests.pools import attention

IN_THE_GUEST = [
    pytest.mark.opt_in,
    pytest.mark.skipif("TEST_RDMA_GUEST" not in os.environ, reason="run tools/run rdma"),
]
SHAPE = attention(page_size=16, heads=2, dim=64)
# The guest is slow.
CONFIG = {"transport": "mooncake", "staging_bytes": 2 << 20} | {
    f"{name}_timeout_s": 600 for name in ("peer", "bootstrap", "transfer")
}


def start_sender(side, shape=SHAPE, **config):
    return side.start("KVSender", shape, **CONFIG | {"rdma_device": "rxe0"} | config)


def start_receiver(side, shape=SHAPE, **config):
    return side.start("KVReceiver", shape, **CONFIG | {"rdma_device": "rxe1"} | config)


def run(command):
    assert "TEST_RDMA_GUEST" in os.environ
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


def packets_received():
    return _count("rxe1", "rcvd_pkts")


def tcp_bytes():
    """All TCP in these tests is to loopback addresses."""
    return int(Path("/sys/class/net/lo/statistics/rx_bytes").read_text())


def registered(_host=None):
    """The numbers of all memory regions on the sender's card. A number is not soon used again."""
    return [line.split()[3] for line in run("rdma resource show mr dev rxe0").splitlines()]


@contextlib.contextmanager
def packets_held(then):
    """What the sender's card sends stays on the cable. Afterwards it is "delivered" or "lost"."""
    # netem parts each packet from its queue pair, which could otherwise not be destroyed meanwhile.
    run("tc qdisc add dev cable0 root handle 1: netem delay 1ms limit 100000")
    run("tc qdisc add dev cable0 parent 1:1 handle 2: plug limit 100000000")
    before = _count("rxe0", "sent_pkts")
    try:
        yield lambda: _count("rxe0", "sent_pkts") > before
        if then == "delivered":
            # The card does not count packets for a queue pair that is gone.
            arrived = Path("/sys/class/net/cable1/statistics/rx_bytes")
            arrived_bytes = int(arrived.read_text())
            run("tc qdisc change dev cable0 parent 1:1 handle 2: plug release_indefinite")
            until(lambda: int(arrived.read_text()) > arrived_bytes + 4096)
            time.sleep(1)
    finally:
        run("tc qdisc del dev cable0 root")


def _count(card, counter):
    return int(Path("/sys/class/infiniband", card, "ports/1/hw_counters", counter).read_text())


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
