"""Tensors over memory that torch did not allocate."""

from __future__ import annotations

import torch


def indexed(device: torch.device | str) -> torch.device:
    """`device`, with the current GPU filled in where it names none."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def tensor_at(address: int, size_bytes: int, device: torch.device | str) -> torch.Tensor:
    """The bytes at `address` as a uint8 tensor on `device`. The caller keeps the memory alive."""
    if address <= 0 or size_bytes < 0:
        raise ValueError(f"{size_bytes} bytes at address {address:#x} are not a range of memory")
    device = indexed(device)
    # The CUDA array interface would guess the GPU from the address, wrongly for pinned and peer memory.
    storage = torch._C._construct_storage_from_data_pointer(address, device, size_bytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size_bytes,), (1,))
