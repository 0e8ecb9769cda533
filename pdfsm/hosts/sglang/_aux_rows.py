"""SGLang's aux buffers: a row per request with the first token, its logprobs and its hidden state."""

from __future__ import annotations

from typing import Any

import msgspec
import torch

from pdfsm._events import MAX_EXTRA_BYTES, FirstToken

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[bytes]).decode
_FRAMING_BYTES = 1024


class AuxRows:
    """A row travels with the first token, so it is written only once its request has succeeded."""

    def __init__(self, buffers: Any, kv_args: Any) -> None:
        tensors = {each.data_ptr(): each for each in vars(buffers).values() if isinstance(each, torch.Tensor)}
        listed = [tensors[address] for address in kv_args.aux_data_ptrs]
        if listed[0].device.type != "cpu":
            raise ValueError(
                "pdfsm needs SGLang's aux buffers on the CPU: unset SGLANG_MOONCAKE_CUSTOM_MEM_POOL"
            )
        self._ids, self._rows = (
            buffers.output_ids.numpy(),
            [each.view(torch.uint8).numpy() for each in listed],
        )
        self._sizes = [each[0].nbytes for each in self._rows]
        if sum(self._sizes) + _FRAMING_BYTES > MAX_EXTRA_BYTES:
            raise ValueError(
                f"an aux row of {sum(self._sizes)} bytes exceeds pdfsm's limit of {MAX_EXTRA_BYTES}: "
                "lower the size of sampling masks or of customized info"
            )

    def read(self, row: int) -> FirstToken:
        return FirstToken(max(0, self._ids[row, 0]), extra=_encode([each[row].data for each in self._rows]))

    def write(self, row: int, token: FirstToken | None) -> None:
        """Raises `ValueError` unless prefill's row has the shape of ours."""
        parts = _decode(token.extra) if token is not None and token.extra else []
        if (sizes := [len(each) for each in parts]) != self._sizes:
            raise ValueError(
                f"prefill's aux buffers have rows of {sizes} bytes, and decode's of {self._sizes}. "
                "Give both the same options for speculative decoding, sampling masks and checksums"
            )
        for rows, part in zip(self._rows, parts, strict=True):
            rows[row].data[:] = part
