"""What a stream carries. A frame is a header, a table of runs and their bytes, and one byte answers it.

The table names each run by region and offset, so that no address of the receiver is known to a peer.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence

import numpy as np

from pdfsm.transport.base import TransportError

HEADER = struct.Struct("<III")
"""The number of runs, their bytes, and the bytes that follow the table: fewer if they are compressed."""
RUN_BYTES = 16
# One call takes 1,024 runs, and numpy keeps the GIL for up to 500 values.
MAX_RUNS = 500
MAX_FRAME_BYTES = 16 << 20
STORED, REFUSED = b"+", b"-"
_OFFSET_BITS = 44


def region_address(index: int) -> int:
    """What stands for that region in plans."""
    return index + 1 << _OFFSET_BITS


class Regions:
    """The memory that frames may reach."""

    def __init__(self, regions: Sequence[tuple[int, int]]) -> None:
        self._starts, self._sizes = np.array(regions, np.int64).T

    def place(self, table: bytearray, size_bytes: int) -> array[int]:
        """The table with this process's addresses in it."""
        runs = np.frombuffer(table, "<i8").reshape(-1, 2)
        addresses, lengths = runs.T
        indices, offsets = (addresses >> _OFFSET_BITS) - 1, addresses & (1 << _OFFSET_BITS) - 1
        if (
            ((indices < 0) | (indices >= len(self._sizes)) | (lengths <= 0)).any()
            or (lengths > self._sizes[indices] - offsets).any()
            or lengths.sum() != size_bytes
        ):
            raise TransportError("a frame reaches outside the registered memory")
        addresses[:] = self._starts[indices] + offsets
        return array("Q", table)
