"""Markers and parameters for tests that run on a real card."""

import contextlib

import pytest
import torch

no_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = pytest.param("cuda", marks=[pytest.mark.gpu, no_card])
on_every_device = pytest.mark.parametrize("device", ["cpu", CUDA])


def gpu(test):
    return pytest.mark.gpu(no_card(test))


@contextlib.contextmanager
def busy_stream():
    """Keeps the current stream busy, and fails if the body waited for it."""
    torch.cuda._sleep(2 * 10**9)
    done = torch.cuda.Event()
    done.record()
    yield
    assert not done.query(), "the host waited for the stream"
    done.synchronize()
