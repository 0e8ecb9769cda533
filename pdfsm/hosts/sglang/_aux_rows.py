"""SGLang's aux buffers: a row per request with the first token, its logprobs and its hidden state."""

from __future__ import annotations

from typing import Any

import msgspec
import torch

from pdfsm import FirstToken

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(dict[str, bytes]).decode
_FRAMING_BYTES = 2048
_DRAFT_SEED = "output_hidden_states"
"""A prefill without a draft model has only a placeholder for it."""


class AuxRows:
    """A row travels with the first token, so it is written only once its request has succeeded.

    Another engine sends the token alone, and decode makes a row of it.
    """

    def __init__(self, buffers: Any, kv_args: Any) -> None:
        tensors = {name: each for name, each in vars(buffers).items() if isinstance(each, torch.Tensor)}
        listed = {name: each for name, each in tensors.items() if each.data_ptr() in kv_args.aux_data_ptrs}
        if buffers.output_ids.device.type != "cpu":
            raise ValueError(
                "pdfsm needs SGLang's aux buffers on the CPU: unset SGLANG_MOONCAKE_CUSTOM_MEM_POOL"
            )
        self._buffers = buffers
        self._rows = {name: each.view(torch.uint8).numpy() for name, each in listed.items()}
        self._sizes = {name: each[0].nbytes for name, each in self._rows.items()}
        self._ids, self._cached = buffers.output_ids.numpy(), buffers.cached_tokens.numpy()
        self._logprobs = buffers.output_token_logprobs_val.numpy()
        self._top_ids = buffers.output_top_logprobs_idx.numpy()
        self._top_logprobs = buffers.output_top_logprobs_val.numpy()
        try:
            FirstToken(0, extra=bytes(sum(self._sizes.values()) + _FRAMING_BYTES))
        except ValueError as error:
            cure = "lower the size of sampling masks or of customized info"
            raise ValueError(f"an aux row is too large for pdfsm, as {error}: {cure}") from None

    def read(self, row: int, top_logprobs: int | None) -> FirstToken:
        """`top_logprobs` is None for a request that wants no logprobs."""
        top = slice(top_logprobs or 0)
        return FirstToken(
            max(0, self._ids[row, 0]),
            logprob=None if top_logprobs is None else self._logprobs[row, 0],
            top_logprobs=zip(self._top_ids[row, top].clip(0), self._top_logprobs[row, top], strict=True),
            cached_tokens=max(0, self._cached[row, 0]),
            extra=_encode({name: each[row].data for name, each in self._rows.items()}),
        )

    def write(self, row: int, token: FirstToken | None, room: int, top_logprobs: int | None) -> None:
        """Raises `ValueError` unless the token has all that this request needs."""
        if token is None:
            raise ValueError("prefill sent no first token, which SGLang's decode needs")
        if not token.extra:
            self._make_row(row, token, room, top_logprobs)
            return
        parts = _decode(token.extra)
        if len(parts.get(_DRAFT_SEED, b"")) != self._sizes[_DRAFT_SEED]:
            parts[_DRAFT_SEED] = bytes(self._sizes[_DRAFT_SEED])  # The model checks whatever a draft guesses.
        for name in parts.keys() | self._sizes.keys():
            if (theirs := len(parts.get(name, b""))) != (ours := self._sizes.get(name, 0)):
                raise ValueError(
                    f"prefill's aux buffers have rows of {theirs} bytes in {name}, and decode's of {ours}. "
                    "Give both the same options for sampling masks and checksums"
                )
        for name, part in parts.items():
            self._rows[name][row].data[:] = part

    def _make_row(self, row: int, token: FirstToken, room: int, top_logprobs: int | None) -> None:
        top = token.top_logprobs[: min(top_logprobs or 0, self._top_ids.shape[1])]
        if top_logprobs is not None and (token.logprob is None or len(top) < top_logprobs):
            raise ValueError(
                f"prefill did not send the first token's logprob and the {top_logprobs} best. "
                "Ask both servers for the same logprobs, and for no more than max_top_logprobs"
            )
        for rows in self._rows.values():
            rows[row] = 0
        self._ids[row, 0] = self._buffers.output_token_logprobs_idx[row, 0] = token.id
        self._cached[row, :2] = token.cached_tokens  # In all, and on the device.
        self._logprobs[row, 0] = token.logprob or 0.0
        self._top_ids[row, : len(top)] = [each for each, _ in top]
        self._top_logprobs[row, : len(top)] = [each for _, each in top]
        self._buffers.bootstrap_room.numpy()[row, 0] = room
