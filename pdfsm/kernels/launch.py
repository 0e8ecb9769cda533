"""Launching Triton kernels without paying for Triton's dispatch each time."""

from __future__ import annotations

import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

import torch

_WARP_THREADS = 32


@functools.cache
def triton_installed() -> bool:
    try:
        return importlib.util.find_spec("triton") is not None
    except ImportError:
        return False


class Launcher:
    """Runs an `unspecialised` kernel on the current stream of its first tensor's GPU."""

    def __init__(self, kernel: Any, num_warps: int) -> None:
        self._kernel, self._num_warps = kernel, num_warps
        self._compiled: dict[tuple[object, ...], Any] = {}

    def __call__(self, grid: tuple[int, int], tensors: tuple[torch.Tensor, ...], *integers: int) -> None:
        index = tensors[0].get_device()
        if index < 0:  # Host tensors, under Triton's interpreter.
            self._kernel[grid](*tensors, *integers)
            return
        if index != torch.cuda.current_device():
            with torch.cuda.device(index):
                self(grid, tensors, *integers)
            return
        key = (index, *[tensor.dtype for tensor in tensors])
        compiled = self._compiled.get(key)
        if compiled is None:
            self._compiled[key] = self._kernel[grid](*tensors, *integers, num_warps=self._num_warps)
            return
        addresses = [tensor.data_ptr() for tensor in tensors]
        compiled[(*grid, 1)](*addresses, *integers, stream=torch._C._cuda_getCurrentRawStream(index))

    def loaded(self, tensor: torch.Tensor) -> tuple[int, int, int]:
        """What the driver needs to launch a kernel of one tensor that has run on that tensor's GPU.

        That is its function, its threads per block, and its shared memory in bytes.
        """
        compiled = self._compiled[tensor.get_device(), tensor.dtype]
        return compiled.function, compiled.metadata.num_warps * _WARP_THREADS, compiled.metadata.shared


def unspecialised(num_warps: int = 4) -> Callable[[Callable[..., None]], Launcher]:
    """A kernel that compiles once per GPU and set of dtypes. It takes tensors, then annotated integers."""

    def decorate(function: Callable[..., None]) -> Launcher:
        import triton

        parameters = list(inspect.signature(function).parameters)
        return Launcher(triton.jit(function, do_not_specialize=parameters), num_warps)

    return decorate
