"""Markers and parameters for tests that run on a real GPU."""

import contextlib
import os
import sys

import pytest
import torch

no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = pytest.param("cuda", marks=[pytest.mark.gpu, no_gpu])
on_every_device = pytest.mark.parametrize("device", ["cpu", CUDA])


def gpu(test):
    return pytest.mark.gpu(no_gpu(test))


@contextlib.contextmanager
def busy_stream():
    """Keeps the current stream busy, and fails if the body waited for it."""
    torch.cuda._sleep(2 * 10**9)
    done = torch.cuda.Event()
    done.record()
    yield
    assert not done.query(), "the host waited for the stream"
    done.synchronize()


def import_triton(device):
    """Triton, which runs kernels on the host only if it was first imported under its interpreter."""
    if not torch.cuda.is_available() and "triton" not in sys.modules:
        os.environ.setdefault("TRITON_INTERPRET", "1")
    triton = pytest.importorskip("triton")
    if device == "cpu" and not triton.knobs.runtime.interpret:
        assert torch.cuda.is_available(), "set TRITON_INTERPRET=1 before anything imports triton"
        pytest.skip("with a GPU, kernels are compiled for it and not interpreted")
