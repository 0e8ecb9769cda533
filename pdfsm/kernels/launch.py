"""Launching Triton kernels without paying for Triton's dispatch each time."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

import torch


@functools.cache
def triton_installed() -> bool:
    try:
        return importlib.util.find_spec("triton") is not None
    except ImportError:
        return False


class Launcher:
    """Runs a kernel that specialises on nothing but its tensors' dtypes, on a card's current stream.

    The kernel must list every argument in `do_not_specialize` and annotate its integers.
    """

    def __init__(self, kernel: Any, num_warps: int = 4) -> None:
        self._kernel, self._num_warps = kernel, num_warps
        self.compiled: dict[tuple[object, ...], Any] = {}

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
        compiled = self.compiled.get(key)
        if compiled is None:
            self.compiled[key] = self._kernel[grid](*tensors, *integers, num_warps=self._num_warps)
            return
        addresses = [tensor.data_ptr() for tensor in tensors]
        compiled[(*grid, 1)](*addresses, *integers, stream=torch._C._cuda_getCurrentRawStream(index))
