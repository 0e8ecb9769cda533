"""What streams carry. A frame is a header, a table of runs and their bytes.

The table names each run by region and offset, so that no address of the receiver is known to a peer.

All answers come back on a peer's first stream, which carries no frames. A thread that sends a frame has its
socket locked meanwhile, and whoever read an answer there would wait for that.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence

from pdfsm.transports.base import TransportError

HEADER = struct.Struct("<QIII")
"""Its number, how many runs, their bytes, and the bytes that follow the table: fewer if compressed."""
ANSWER = struct.Struct("<Q")
"""The number of a frame that is stored, or `REFUSED`."""
REFUSED = 0
RUN_BYTES = 16
# One call takes 1,024 runs, and the sender needs one for the header.
MAX_RUNS = 1023
MAX_FRAME_BYTES = 16 << 20
_OFFSET_BITS = 44
_OFFSET_MASK = (1 << _OFFSET_BITS) - 1


def region_address(index: int) -> int:
    """What stands for that region in plans."""
    return index + 1 << _OFFSET_BITS


class Regions:
    """The memory that frames may reach."""

    def __init__(self, regions: Sequence[tuple[int, int]]) -> None:
        self._regions = {index + 1: (start, size_bytes) for index, (start, size_bytes) in enumerate(regions)}

    def place(self, table: bytearray, size_bytes: int) -> array[int]:
        """The table with this process's addresses in it. numpy would give up the GIL for this."""
        runs = array("Q", table)
        if sum(runs[1::2]) != size_bytes:
            raise TransportError("a frame has another size than its runs")
        for at in range(0, len(runs), 2):
            start, region_bytes = self._regions.get(runs[at] >> _OFFSET_BITS, (0, 0))
            offset = runs[at] & _OFFSET_MASK
            if not 0 < runs[at + 1] <= region_bytes - offset:
                raise TransportError("a frame reaches outside the registered memory")
            runs[at] = start + offset
        return runs
