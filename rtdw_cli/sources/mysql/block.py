"""A buffer that is read at many places at once."""

import numpy as np

from rtdw_cli.stream.arrays import Bytes, Indices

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
        return (self._longs[places].byteswap().view(np.uint64) >> np.uint64(64 - 8 * width)).view(np.int64)

    def grid(self, places: Indices, width: int) -> Bytes:
        """A row of bytes for each place."""
        windows = np.ndarray((len(self.data) - width + 1, width), np.uint8, self.data, strides=(1, 1))
        return windows[places]
