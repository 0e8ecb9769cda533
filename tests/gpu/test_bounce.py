"""Transfers over `tcp` that are large enough for the copy engines."""

import pytest
import torch

import pdfsm
from pdfsm.engine.gpu_memory import needed_bytes
from pdfsm.kernels.copy_stream import CopyStream
from pdfsm.layout.plan import contiguous
from pdfsm.transports.bounce import with_bounce_buffer
from pdfsm.transports.copier import GpuCopier
from pdfsm.transports.memory import Block
from tests.cluster import begin, shuffled_pair, succeed, transfer, until
from tests.pools import attention

pytestmark = pytest.mark.gpu
MIB = 1 << 20


def large(page_size=16, **fields):
    """8 KiB a token."""
    return attention(page_size=page_size, pages=4096 // page_size, device="cuda", heads=8, dim=128, **fields)


def note_moves(host):
    host.moves, move = [], CopyStream._move
    CopyStream._move = lambda stream, each: host.moves.append(each.is_before_kernel) or move(stream, each)


@pytest.mark.parametrize("verify", [False, True])
def test_unequal_tp_axis_order_and_page_size(cluster, verify):
    settings = {"transport": "tcp", "verify": verify}
    sender = cluster.sender(large(axes="kv page token head dim"), 2, **settings)
    receiver = cluster.receiver(large(8, axes="page head token dim"), **settings)
    for side in (sender, receiver):
        side.run(note_moves)
    transfer(sender, receiver, num_tokens=2041, prefix_tokens=6, pages=256)
    assert sender.run(lambda host: set(host.moves)) == [{False}] * 2
    assert receiver.run(lambda host: set(host.moves)) == [{True}]


def test_requests_that_move_at_once_share_the_buffer(cluster):
    sender, receiver = cluster.sender(large(), transport="tcp"), cluster.receiver(large(), transport="tcp")
    source, destination = shuffled_pair(1, 256)
    for room in range(4):
        pages = slice(64 * room, 64 * room + 64)
        begin(sender, receiver, f"r{room}", room, source[pages], destination[pages], 1024 - room, last=False)
    for room in range(4):
        sender.send(f"r{room}", source[64 * room : 64 * room + 64], 1024 - room)
    until(lambda: all(receiver.final(f"r{room}") for room in range(4)), sender, receiver)
    for room in range(4):
        succeed(f"r{room}", sender, receiver)


@pytest.mark.parametrize("buffer_mib", [32, 8])
def test_queued_copies_with_gaps_leave_other_memory_alone(buffer_mib):
    device = torch.device("cuda", 0)
    ring, source = Block.private(64 * MIB, device), torch.randint(1, 255, (32 * MIB,), device=device).byte()
    target, copier = torch.zeros_like(source), with_bounce_buffer(GpuCopier(device), ring, buffer_mib * MIB)
    expected, pieces = (
        torch.zeros_like(source),
        [[(7, 3 * MIB), (4 * MIB, 5 * MIB)], [(12 * MIB, 9 * MIB + 1)]],
    )
    for at, size in (piece for each in pieces for piece in each):
        expected[at : at + size] = source[at : at + size]
    torch.cuda.synchronize()
    for src, dst in (source.data_ptr(), ring.copy_address), (ring.copy_address, target.data_ptr()):
        copies = [
            copier.start([contiguous(src + at, dst + at, size) for at, size in each]) for each in pieces
        ]
        until(lambda copies=copies: all(each.poll() == "done" for each in copies))
    assert torch.equal(target, expected)


def test_the_engines_are_told_of_the_buffer():
    cache = pdfsm.KVCache.from_layers([torch.zeros(2, 2, 1, 8, device="cuda")])
    with pdfsm.KVReceiver(cache, config := pdfsm.Config(transport="tcp")) as receiver:
        buffer = receiver._progress.executor.transports["tcp_staged"].copier._buffer
        assert buffer.size_bytes == needed_bytes(config, sends=False, receives=True) == 128 * MIB
