"""Compression is lossless, shrinks bf16, and turns itself on only where the link is the limit."""

import os
import struct
import subprocess
import sys
from array import array
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pdfsm
from pdfsm.transports.tcp import codec, meter
from tests.cluster import endings
from tests.conftest import skip_or_fail
from tests.tcp.bare import End, ending
from tools import slow_link

ROOT = Path(__file__).parents[2]


def bell_curve(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def bytes_sent(streams):
    """As the kernel counts them: `tcpi_bytes_acked`."""
    return sum(struct.unpack_from("Q", each.getsockopt(6, 11, 128), 120)[0] for each in streams)


@given(st.lists(st.sampled_from([1, 2, 3, 64, 1001, 4096]), min_size=1, max_size=12), st.randoms())
def test_any_runs_come_back_as_they_were(lengths, dice):
    source, target = np.random.default_rng(0).integers(0, 256, (2, 12 * 4100), np.uint8)
    starts = [
        [4100 * place + dice.randrange(4) for place in dice.sample(range(12), len(lengths))] for _ in "st"
    ]
    expected = target.copy()
    for start, given_start, length in zip(*starts, lengths, strict=True):
        expected[given_start : given_start + length] = source[start : start + length]
    sources, targets = (
        array(
            "Q",
            [
                n
                for start, length in zip(each, lengths, strict=True)
                for n in (memory.ctypes.data + start, length)
            ],
        )
        for memory, each in zip((source, target), starts, strict=True)
    )
    codec.decode(bytearray(codec.encode(sources, sum(lengths))), targets, sum(lengths))
    assert np.array_equal(target, expected)


def moves_fewer_bytes(cluster, source, target):
    values, pages = bell_curve(2, 64, 16, 4, 64), np.random.default_rng(0).permutation(64).tolist()

    def start(host, kind, kv):
        host.kv = kv.to(source if kind is pdfsm.KVSender else target)
        config = pdfsm.Config(port=0, transport="tcp", transport_options={"compression": "on"})
        host.endpoint = kind(pdfsm.KVCache.from_layers(host.kv[:1], host.kv[1:], total_heads=4), config)
        return getattr(host.endpoint, "port", None)

    def count(host):
        (remote,) = host.endpoint._progress.executor.remotes.values()
        return bytes_sent(getattr(remote.connection, "inner", remote.connection)._streams)

    sender, receiver = cluster.side(), cluster.side()
    [port] = sender.run(lambda host: start(host, pdfsm.KVSender, values))
    receiver.run(lambda host: start(host, pdfsm.KVReceiver, torch.zeros_like(values)))
    sender.register("r", 1)
    sender.send("r", list(range(64)), 1024)
    receiver.register("r", pdfsm.BootstrapInfo("127.0.0.1", port, 1))
    receiver.receive("r", pages, 1024)
    assert endings("r", sender, receiver)[1] == pdfsm.RemotePrefillDone("r")
    assert torch.equal(receiver.run(lambda host: host.kv[:, pages].cpu())[0], values)
    assert 0.6 < sender.run(count)[0] / values.nbytes < 0.75


def test_bf16_shrinks_between_endpoints(cluster):
    moves_fewer_bytes(cluster, "cpu", "cpu")


@pytest.mark.parametrize(
    ("sends", "receives", "is_noise", "shrinks"),
    [
        ("on", "auto", False, True),
        ("auto", "on", False, True),
        ("on", "off", False, False),
        ("off", "on", False, False),
        ("auto", "auto", False, False),
        ("on", "on", True, False),
    ],
)
def test_off_wins_over_on_and_noise_does_not_grow(sends, receives, is_noise, shrinks):
    with (
        End(False, options={"compression": receives}) as receiver,
        End(True, options={"compression": sends}) as sender,
    ):
        if not is_noise:
            sender.memory[:] = bell_curve(len(sender.memory) // 2).view(torch.uint8).numpy()
        connection = sender.connect(receiver.descriptor)
        assert ending(sender.write(connection)) == "done"
        assert np.array_equal(receiver.memory, sender.memory)
        share = bytes_sent(connection._streams) / len(sender.memory)
        assert share < 0.75 if shrinks else 1 < share < 1.005


class Gauge(meter.Meter):
    """Two streams, whose counts and clock the test sets."""

    def __init__(self, monkeypatch):
        self.now_s = self.sent_bytes = self.link_s = 0
        monkeypatch.setattr(meter, "time", self)
        monkeypatch.setattr(meter, "cores", lambda: 2)
        super().__init__("peer", [None, None])

    def monotonic(self):
        return self.now_s

    def _read(self):
        return [(self.sent_bytes / 2, self.link_s)] * 2

    def carry(self, bytes_per_s, link_share=1.0, frame_bytes=1 << 20):
        """For 50 ms, of which the rest is the peer's time or this rank's."""
        size_bytes = bytes_per_s * 0.05
        self.now_s, self.link_s = self.now_s + 0.05, self.link_s + 0.05 * link_share
        self.sent_bytes += size_bytes
        self.frames += size_bytes // frame_bytes
        self.look()
        return self.should_compress()


def test_auto_follows_the_link(monkeypatch):
    gauge = Gauge(monkeypatch)
    assert [gauge.carry(rate) for rate in (3e9, 125e6, 3e9, 125e6, 3e9, 3e9)] == [False, *[True] * 4, False]


@pytest.mark.parametrize(
    "traffic", [{"link_share": 0.02}, {"frame_bytes": 4096}], ids=["slow peer", "small writes"]
)
def test_a_low_rate_alone_is_no_slow_link(monkeypatch, traffic):
    gauge = Gauge(monkeypatch)
    assert not any([gauge.carry(100e6, **traffic) for _ in range(100)])  # noqa: C419


@pytest.mark.parametrize(
    ("share", "bytes_per_s", "pays"), [(0.68, 5e8, True), (0.99, 5e8, False), (0.68, 5e7, False)]
)
def test_auto_rests_while_it_does_not_pay(monkeypatch, share, bytes_per_s, pays):
    gauge, size_bytes = Gauge(monkeypatch), 32 << 20
    assert gauge.carry(125e6)
    gauge.note_coded(size_bytes, share * size_bytes, size_bytes / bytes_per_s)
    assert gauge.carry(125e6) == pays
    gauge.now_s += 10
    assert gauge.carry(125e6)


def test_auto_turns_on_over_a_link_that_is_held_to_a_rate(tmp_path):
    torch.save(bell_curve(8, 1024, 4, 64), tmp_path / "kv.pt")
    flags = [
        "--kv",
        tmp_path / "kv.pt",
        "--rate",
        "400mbit",
        "--repeats",
        "3",
        "--rounds",
        "2",
        "--streams",
        "2",
    ]
    run = subprocess.run(
        [sys.executable, "-m", "tools.slow_link", *flags], capture_output=True, text=True, cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )  # fmt: skip
    if run.returncode == slow_link.NOT_PERMITTED:
        skip_or_fail("namespaces", run.stderr)
    assert run.returncode == 0, run.stdout + run.stderr
    lines = [line.split() for line in run.stdout.splitlines() if line.startswith("compression")]
    carried = {words[1]: float(words[-1]) for words in lines}
    assert carried["on"] <= carried["auto"] < 0.9 < carried["off"], run.stdout
