"""The log has text in each column's own character set. The server is the authority on what it means."""

import codecs

import numpy as np
import pyarrow as pa

from rtdw_cli.sources.mysql.server import Connection
from rtdw_cli.stream.arrays import joined_bytes, offsets_of, only, strings

_UTF8 = (None, "utf8", "utf8mb3", "utf8mb4", "binary")
# These the server converts by no table of its own.
_UNICODE = {"ucs2": "utf-16-be", "utf16": "utf-16-be", "utf16le": "utf-16-le", "utf32": "utf-32-be"}
_VALUES_A_QUERY, _BYTES_A_QUERY = 500, 1 << 18


class Charsets:
    def __init__(self, db: Connection) -> None:
        self._db = db
        self._alphabets: dict[str, str | None] = {}

    def to_utf8(self, stored: pa.StringArray, charset: str | None) -> pa.StringArray:
        if charset is None or charset in _UTF8:
            return stored
        if alphabet := self._alphabet(charset):
            return _by_alphabet(stored, alphabet)
        distinct = stored.view(pa.binary()).dictionary_encode()
        values = distinct.dictionary.to_pylist()
        if charset in _UNICODE:
            texts = [value.decode(_UNICODE[charset], "replace") for value in values]
        else:
            texts = self._by_server(values, charset)
        return pa.array(texts, pa.string()).take(distinct.indices)

    def _alphabet(self, charset: str) -> str | None:
        """The character of each byte, if the set has one byte to a character."""
        if charset not in self._alphabets:
            longest = self._db.value(
                f"SELECT maxlen FROM information_schema.character_sets WHERE character_set_name = '{charset}'"
            )
            self._alphabets[charset] = (
                self._by_server([bytes(range(256))], charset)[0] if longest == 1 else None
            )
        return self._alphabets[charset]

    def _by_server(self, values: list[bytes], charset: str) -> list[str]:
        texts: list[str] = []
        while rest := values[len(texts) : len(texts) + _VALUES_A_QUERY]:
            count = max(1, int(np.searchsorted(np.cumsum(list(map(len, rest))), _BYTES_A_QUERY)))
            converted = (f"CONVERT(_{charset} x'{value.hex()}' USING utf8mb4)" for value in rest[:count])
            texts += self._db.rows(f"SELECT {', '.join(converted)}")[0]
        return texts


def _by_alphabet(stored: pa.StringArray, alphabet: str) -> pa.StringArray:
    data = np.frombuffer(joined_bytes(stored), np.uint8)
    if not len(data) or (data.max() < 128 and alphabet[:128].encode() == bytes(range(128))):
        return stored
    sizes = np.array([len(character.encode()) for character in alphabet])
    edges = np.concatenate([[0], np.cumsum(sizes[data])])
    text = codecs.charmap_decode(data.tobytes(), "strict", alphabet)[0].encode()
    offsets = offsets_of(stored)
    return only(strings(text, edges[offsets - offsets[0]]), stored.is_valid().to_numpy(False))
