import contextlib
import os
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import torch

from pdfsm.kernels.cuda_driver import DeviceMemory
from pdfsm.kernels.device_copy import DeviceCopier
from pdfsm.kernels.raw_memory import tensor_at
from pdfsm.layout.plan import contiguous
from pdfsm.transports.ipc_handles import ExportedMemory, ImportedMemory, IpcUnavailable
from tests.kernels.devices import gpu

CARD = torch.device("cuda", 0)
COUNT = 1000
FIRSTS = (0, 600_000_000, 7)
EXPORTER = f"""
import sys, torch
from pdfsm.transports.ipc_handles import ExportedMemory, IpcUnavailable
pool, small = torch.arange(5 * 2**27, device="cuda"), torch.arange(7, 7 + {COUNT}, device="cuda")
torch.cuda.synchronize()
kept = []
try:
    for _ in range(2):
        regions = [(each.data_ptr(), each.nbytes) for each in (pool, pool[{FIRSTS[1]}:], small)]
        kept.append(ExportedMemory(pool.device, regions))
        print(kept[-1].handles.hex(), flush=True)
except IpcUnavailable as error:
    print(error, flush=True)
sys.stdin.read()
"""

DRIVER_EXPORTER = """
import sys, torch
from pdfsm.kernels.cuda_driver import DeviceMemory
from pdfsm.kernels.raw_memory import tensor_at
from pdfsm.transports.ipc_handles import ExportedMemory
memory = DeviceMemory(2**21, "cuda")
tensor_at(memory.address, 2**21, "cuda").fill_(7)
torch.cuda.synchronize()
print(ExportedMemory(torch.device("cuda"), [(memory.address, 1)]).handles.hex(), flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def exporter(script=EXPORTER, **environment):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def export_memory(device, addresses):
    return ExportedMemory(device, [(each, 1) for each in addresses]).handles


def next_export(process):
    return bytes.fromhex(process.stdout.readline())


def check_contents(memory):
    copier, landed = DeviceCopier(CARD), torch.empty(COUNT, dtype=torch.int64, device=CARD)
    torch.cuda.synchronize()
    for address, first in zip(memory.addresses, FIRSTS, strict=True):
        copier.copy([contiguous(address, landed.data_ptr(), landed.nbytes)])
        assert landed.tolist() == list(range(first, first + COUNT))


def crafted(**changes):
    allocations = [{"handle": bytes(64), "base": 4096}]
    fields = {
        "version": 1,
        "process": "",
        "gpu": uuid.uuid4(),
        "allocations": allocations,
        "places": [(0, 0)],
    }
    return msgspec.msgpack.encode(fields | changes)


@pytest.mark.parametrize(
    "exported",
    [
        b"",
        None,
        crafted()[:-1],
        crafted(version=2),
        crafted(places=[(1, 0)]),
        crafted(places=[(0, -1)]),
        crafted(allocations=[{"handle": bytes(63), "base": 4096}]),
    ],
    ids=["empty", "none", "cut", "version", "allocation", "offset", "handle"],
)
def test_malformed_handles_are_refused_before_the_driver_sees_them(exported):
    with pytest.raises(IpcUnavailable, match="malformed"):
        ImportedMemory(exported, CARD, 10)


def test_a_host_device_is_refused():
    with pytest.raises(IpcUnavailable, match="CUDA device"):
        export_memory(torch.device("cpu"), [4096])
    with pytest.raises(IpcUnavailable, match="CUDA device"):
        ImportedMemory(crafted(), torch.device("cpu"), 10)


@gpu
def test_imports_outlive_each_other_and_a_frozen_or_killed_exporter():
    with exporter() as process, ThreadPoolExecutor(1) as fresh_thread:
        exports = next_export(process), next_export(process)
        first = fresh_thread.submit(ImportedMemory, exports[0], CARD, 10).result()
        check_contents(first)
        assert first.room_bytes[:2] == [5 * 2**30, 5 * 2**30 - 8 * FIRSTS[1]]
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        second = ImportedMemory(exports[1], CARD, 10)
        first.close()
        first.close()
        check_contents(second)
        process.kill()
        process.wait()
        filler = torch.full((2**30,), -1, device=CARD)
        check_contents(second)
        second.close()
    with pytest.raises(IpcUnavailable, match="must be alive"):
        ImportedMemory(exports[0], CARD, 10)
    assert filler[-1] == -1


@gpu
def test_virtual_memory_is_mapped_whole_outlives_its_exporter_and_is_then_given_back():
    with exporter(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True") as process:
        handles, descriptors = next_export(process), set()
        for _ in range(2):
            ImportedMemory(handles, CARD, 30).close()
            descriptors.add(len(os.listdir("/proc/self/fd")))
        assert len(descriptors) == 1
        memory = ImportedMemory(handles, CARD, 30)
        process.kill()
        process.wait()
        check_contents(memory)
        assert tensor_at(memory.addresses[0], 5 * 2**30, CARD).view(torch.int64).diff().eq(1).all()
        address = memory.addresses[0]
        memory.close()
    with pytest.raises(IpcUnavailable, match="not memory"):
        export_memory(CARD, [address])
    with pytest.raises(IpcUnavailable, match="must be alive"):
        ImportedMemory(handles, CARD, 30)


@gpu
def test_an_allocator_that_exports_nothing_is_named_as_the_cause():
    with exporter(PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync") as process:
        assert "cudaMallocAsync" in process.stdout.readline()


@gpu
def test_a_process_imports_its_own_memory_as_it_is():
    pool = torch.zeros(COUNT, device=CARD)
    addresses = [pool.data_ptr(), pool[5:].data_ptr()]
    memory = ImportedMemory(export_memory(CARD, addresses), CARD, 10)
    assert memory.addresses == addresses
    memory.close()
    assert not pool.any()


@gpu
@pytest.mark.parametrize("pinned", [False, True])
def test_host_memory_is_not_exported(pinned):
    with pytest.raises(IpcUnavailable, match="not memory of cuda:0"):
        export_memory(CARD, [torch.zeros(8, pin_memory=pinned).data_ptr()])


@gpu
def test_driver_memory_is_exported_whichever_allocator_torch_uses():
    with exporter(DRIVER_EXPORTER, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True") as process:
        memory = ImportedMemory(next_export(process), CARD, 10)
        assert tensor_at(memory.addresses[0], 2**21, CARD).eq(7).all()
        memory.close()


@gpu
def test_driver_memory_is_freed_when_told_or_dropped():
    told, dropped = DeviceMemory(2**21, CARD), DeviceMemory(2**21, CARD)
    addresses = [told.address, dropped.address]
    export_memory(CARD, addresses)
    told.free()
    told.free()
    del dropped
    for address in addresses:
        with pytest.raises(IpcUnavailable, match="not memory"):
            export_memory(CARD, [address])
