"""A buffer that is read at many places at once."""

import numpy as np
import pyarrow as pa

from rtdw_cli.stream.arrays import Bytes, Indices, stretches, strings

_SPARSE = 100  # times as many bytes between some values as in them
_PADDING = bytes(16)  # lets an integer be read wherever a value might have been


class Block:
    def __init__(self, data: bytearray) -> None:
        data += _PADDING
        self.data = data
        self.bytes = np.frombuffer(data, np.uint8)
        self._longs = np.ndarray(len(data) - 7, "<i8", data, strides=1)

    def little(self, places: Indices, width: int) -> Indices:
        """Unsigned little-endian integers of up to 8 bytes; those of 8 wrap around."""
        longs: Indices = self._longs[places]
        return longs if width == 8 else longs & ((1 << 8 * width) - 1)

    def big(self, places: Indices, width: int) -> Indices:
        """The same, big-endian."""
        if width == 0:
            return np.zeros(len(places), np.int64)
        longs: Indices = self._longs[places]
        return (longs.byteswap().view(np.uint64) >> np.uint64(64 - 8 * width)).view(np.int64)

    def texts(self, starts: Indices, ends: Indices) -> pa.StringArray:
        """The bytes between rising pairs of places."""
        offsets = np.concatenate([[0], np.cumsum(ends - starts)])
        if offsets[-1] * _SPARSE >= ends[-1] - starts[0]:
            return stretches(self.bytes, starts, ends)
        # Arrow would set aside room for the gaps too, which leaves the heap full of holes.
        places = np.repeat(starts - offsets[:-1], ends - starts) + np.arange(offsets[-1])
        return strings(self.bytes[places], offsets)

    def grid(self, places: Indices, width: int) -> Bytes:
        """A row of bytes for each place."""
        windows = np.ndarray((len(self.data) - width + 1, width), np.uint8, self.data, strides=(1, 1))
        return windows[places]
