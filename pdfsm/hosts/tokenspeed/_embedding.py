"""TokenSpeed's embedding records, each with the way from it to `EmbeddingSender` or `EmbeddingReceiver`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from pdfsm import Config
from pdfsm.engine.raw_memory import bytes_at
from pdfsm.engine.settings import read_config
from pdfsm.hosts.tokenspeed._records import RoomError


@dataclass
class EmbeddingArgs:
    """A rank's rings. An address of 0 means that there is none."""

    engine_rank: int
    gpu_id: int
    ib_device: str | None
    embedding_data_ptr: int
    embedding_data_len: int
    deepstack_data_ptr: int = 0
    deepstack_data_len: int = 0


@dataclass
class EmbeddingManagerArgs:
    bootstrap_port: int
    tp_size: int
    bootstrap_host: str | None = None

    def config(self) -> Config:
        """For an `EmbeddingSender`, which joins the server at `bootstrap_host` or else starts one."""
        if self.bootstrap_host:
            return read_config(bootstrap=(self.bootstrap_host, self.bootstrap_port))
        return read_config(port=self.bootstrap_port)


@dataclass
class EmbeddingChunk:
    room: int
    src_embedding_ptr: int
    n_tokens: int
    hidden: int
    dtype: str
    nbytes: int
    src_deepstack_ptr: int = 0
    deepstack_width: int = 0
    deepstack_nbytes: int = 0
    copy_event: Any = None

    def tensors(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Views for `EmbeddingSender.send`. The current CUDA stream, or this call, awaits `copy_event`."""
        embedding = self._view(self.src_embedding_ptr, self.hidden, self.nbytes)
        deepstack = None
        if self.deepstack_width:
            deepstack = self._view(self.src_deepstack_ptr, self.deepstack_width, self.deepstack_nbytes)
        if self.copy_event is not None and embedding.is_cuda:
            torch.cuda.current_stream(embedding.device).wait_event(self.copy_event)
        elif self.copy_event is not None:
            self.copy_event.synchronize()
        return embedding, deepstack

    def _view(self, address: int, width: int, size_bytes: int) -> torch.Tensor:
        dtype = getattr(torch, self.dtype.removeprefix("torch."), None)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{self.dtype!r} is not the name of a torch dtype")
        if size_bytes != self.n_tokens * width * dtype.itemsize:
            raise ValueError(f"{size_bytes} bytes are not {self.n_tokens} rows of {width} {self.dtype}")
        return bytes_at(address, size_bytes).view(dtype).view(self.n_tokens, width)


class EmbeddingTransferError(RoomError):
    """A room's embedding did not arrive."""
