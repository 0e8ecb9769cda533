"""Lossless coding of a frame's bytes.

Every second byte of bf16 holds the sign and most of the exponent, and takes few values. With those bytes
set apart from the others, Zstandard's Huffman stage codes them in about three bits each.
"""

from __future__ import annotations

from array import array

import numpy as np
import numpy.typing as npt

from pdfsm.kernels import host_copy
from pdfsm.layout.plan import Rect, Side
from pdfsm.transports.base import TransportError

_ORIGIN = np.zeros(1, np.int64)


def encode(runs: array[int], size_bytes: int) -> bytes:
    import zstandard

    if len(runs) == 2:
        plain = host_copy.host_bytes(runs[0], size_bytes)
    else:
        plain = np.empty(size_bytes, np.uint8)
        host_copy.copy([_packing(runs, plain)])
    planes, even_bytes = np.empty(size_bytes, np.uint8), size_bytes & ~1
    planes[:even_bytes].reshape(2, -1)[:] = plain[:even_bytes].reshape(-1, 2).T
    planes[-1] = plain[-1]
    # KV has next to no repeats, so the search for them is kept as short as it can be. That doubles the speed.
    parameters = zstandard.ZstdCompressionParameters(
        strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7
    )
    return zstandard.ZstdCompressor(compression_params=parameters).compress(planes.data)


def decode(data: bytearray, runs: array[int], size_bytes: int) -> None:
    import zstandard

    try:
        if zstandard.frame_content_size(data) != size_bytes:
            raise TransportError("a compressed frame has another size than its runs")
        planes = np.frombuffer(zstandard.ZstdDecompressor().decompress(data), np.uint8)
    except zstandard.ZstdError as error:
        raise TransportError(f"a frame cannot be decompressed: {error}") from None
    plain = host_copy.host_bytes(runs[0], size_bytes) if len(runs) == 2 else np.empty(size_bytes, np.uint8)
    half = size_bytes // 2
    plain[: 2 * half : 2], plain[1::2], plain[-1] = planes[:half], planes[half : 2 * half], planes[-1]
    if len(runs) > 2:
        host_copy.copy([_packing(runs, plain).reversed()])


def _packing(runs: array[int], packed: npt.NDArray[np.uint8]) -> Rect:
    """A copy of the runs, one after the other, to `packed`."""
    addresses, lengths = np.frombuffer(runs, np.int64).reshape(-1, 2).T
    unit = int(np.gcd.reduce(lengths))
    offsets = np.arange(0, len(packed), unit)
    starts = np.repeat(addresses - (np.cumsum(lengths) - lengths), lengths // unit) + offsets
    target = Side(_ORIGIN + packed.ctypes.data, offsets, (), packed=True)
    return Rect(Side(_ORIGIN, starts, ()), target, (), unit)
