"""An extend batch, as both implementations of the planner take it."""

from __future__ import annotations

from typing import NamedTuple

import torch


class ExtendBatch(NamedTuple):
    seq_lens: torch.Tensor
    prefix_lens: torch.Tensor
    new_lens: torch.Tensor
    pool_rows: torch.Tensor
    req_to_token: torch.Tensor
    num_tokens: int
    num_prefix_tokens: int

    def check_values(self) -> None:
        """Reads the batch back from its device, and names what does not add up."""
        num_rows, row_tokens = self.req_to_token.shape
        seq_lens, prefix_lens, new_lens, pool_rows = torch.stack(self[:4]).tolist()
        for n, (total, prefix, new, row) in enumerate(
            zip(seq_lens, prefix_lens, new_lens, pool_rows, strict=True)
        ):
            if min(prefix, new) < 0 or prefix + new != total:
                raise ValueError(
                    f"request {n} has {prefix} prefix and {new} new tokens, but seq_lens says {total}"
                )
            if not 0 <= row < num_rows or prefix > row_tokens:
                raise ValueError(
                    f"request {n} needs {prefix} slots of row {row} of req_to_token, "
                    f"which has {num_rows} rows of {row_tokens}"
                )
        if sum(seq_lens) != self.num_tokens:
            raise ValueError(f"seq_lens_sum is {self.num_tokens}, but seq_lens add up to {sum(seq_lens)}")
        if sum(prefix_lens) != self.num_prefix_tokens:
            raise ValueError(
                f"extend_prefix_lens_cpu adds up to {self.num_prefix_tokens}, "
                f"but extend_prefix_lens to {sum(prefix_lens)}"
            )


def share_bound(num_entries: int, num_requests: int, size: int) -> int:
    """The most entries that one rank can own, known without reading any length."""
    return min(num_entries, num_entries // size + num_requests)
