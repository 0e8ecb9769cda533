import ctypes
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pdfsm.kernels import cuda_driver, ready_event
from pdfsm.layout.plan import contiguous
from pdfsm.transports.ipc_handles import ImportedMemory, IpcUnavailable
from tests.kernels.devices import gpu
from tests.kernels.test_cuda_ipc import CARD, DRIVER_EXPORTER, export_memory, exporter, next_export
from tests.kernels.test_device_copy import copier_for, noise, with_both

on_either_thread = pytest.mark.parametrize("same_thread", [True, False], ids=["capturing", "other"])


def during_a_capture(work, same_thread, stream=None):
    count, graph = torch.zeros(1, device=CARD), torch.cuda.CUDAGraph()
    count.add_(1)
    torch.cuda.current_stream().synchronize()
    with torch.cuda.stream(stream or torch.cuda.Stream()), ThreadPoolExecutor(1) as other:
        graph.capture_begin()
        try:
            count.add_(1)
            result = work() if same_thread else other.submit(work).result()
            count.add_(1)
        finally:
            graph.capture_end()
    graph.replay()
    assert count.item() == 3
    return result


@gpu
@with_both
@on_either_thread
def test_copies(use_triton, same_thread):
    copier, src, dst = copier_for("cuda", use_triton), noise(2**28, "cuda"), noise(2**28, "cuda", 1)
    halves = [[contiguous(src.data_ptr() + at, dst.data_ptr() + at, 2**27)] for at in (0, 2**27)]

    def work():
        copy = copier.start(halves[0])
        while not copy.done():
            pass
        copier.copy(halves[1])

    during_a_capture(work, same_thread)
    assert torch.equal(dst, src)


@gpu
@on_either_thread
def test_ready_events_also_of_the_capturing_stream(same_thread):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        event = ready_event.record(CARD)

    def work():
        assert ready_event.record(CARD) is None
        while event.layers_done() != sys.maxsize:
            pass

    during_a_capture(work, same_thread, stream)


@gpu
@on_either_thread
def test_pinning(same_thread):
    memory = mmap.mmap(-1, 2**21)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    during_a_capture(lambda: cuda_driver.pin(address, len(memory)), same_thread)
    during_a_capture(lambda: cuda_driver.unpin(address), same_thread)


@gpu
@on_either_thread
def test_driver_memory(same_thread):
    memory = during_a_capture(lambda: cuda_driver.DeviceMemory(2**21, CARD), same_thread)
    during_a_capture(lambda: export_memory(CARD, [memory.address]), same_thread)
    during_a_capture(memory.free, same_thread)
    with pytest.raises(IpcUnavailable, match="not memory"):
        export_memory(CARD, [memory.address])


@gpu
def test_imports():
    with exporter(DRIVER_EXPORTER) as process:
        exported = next_export(process)
        for same_thread in (False, True):
            memory = during_a_capture(lambda: ImportedMemory(exported, CARD, 10), same_thread)
            during_a_capture(memory.close, same_thread)


@gpu
def test_torch_allocates_on_a_thread_that_ignores_captures():
    def work():
        cuda_driver.ignore_captures()
        torch.empty(2**26 + 1, dtype=torch.uint8, pin_memory=True)
        torch.empty(2**30 + 1, dtype=torch.uint8, device=CARD)

    during_a_capture(work, same_thread=False)
