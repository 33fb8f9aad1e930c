"""Where the records of delimited text begin and end, and their fields.

Arrow parses them. It would guess at a stray quote, and it can't say on which line a record stood, so those
two things are worked out here.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rtdw_cli.stream.arrays import (
    Indices,
    Mask,
    count_line_ends,
    joined_bytes,
    mask,
    places_of,
    strings,
    whole,
)
from rtdw_cli.stream.lines import is_utf8

NOT_UTF8 = "this line is not UTF-8; name the file's encoding, as in --encoding cp1252"


class Quotes(NamedTuple):
    opens: Indices
    closes: Indices
    strays: Indices  # those that open a field and are not closed where it ends

    def outside(self, places: Indices) -> Indices:
        if not len(self.opens):
            return places
        last = np.searchsorted(self.opens, places) - 1
        return places[(last < 0) | (places > self.closes[last])]


@dataclass
class Records:
    fields: list[pa.StringArray]  # by column; null where a field is empty
    lines: Indices
    bad: dict[int, tuple[str, bytes]] = field(default_factory=dict)  # by line: why, and the record

    def where(self, keep: Mask) -> "Records":
        return Records([each.filter(keep) for each in self.fields], self.lines[keep], self.bad)


def quotes_in(data: bytes, delimiters: bytes, may_go_on: bool) -> Quotes:
    """If the data `may_go_on`, a field that is open at its end is taken to close there."""
    marks = places_of(b'"', data)
    if not len(marks):
        return Quotes(marks, marks, marks)
    if may_go_on or len(marks) % 2 == 0:
        opens, closes = marks[::2], marks[1::2]
        text = np.frombuffer(data, np.uint8)
        may_open, may_close = (
            np.isin(np.arange(256), list(delimiters + more)) for more in (b'"\n', b'"\r\n')
        )
        # Clipped at either end of the data, a quote's neighbour is itself.
        before, after = text.take(opens - 1, mode="clip"), text.take(closes + 1, mode="clip")
        if may_open[before].all() and may_close[after].all():
            return Quotes(opens, np.append(closes, len(data)), marks[:0])
    # A quote in the middle of a field, as in 5" disk, is only a character.
    edge, end = re.escape(delimiters), rb"|\Z" if may_go_on else b""
    pattern = rb'"(?<![^%b\n]")(?:(?:[^"]++|"")*+(?:"(?=[%b\r\n]|\Z)%b)|([^\n]*))' % (edge, edge, end)
    found = [(*match.span(), match[1] is not None) for match in re.finditer(pattern, data)]
    starts, stops, is_stray = np.array(found, np.int64).reshape(-1, 3).T
    return Quotes(starts, stops - 1, starts[is_stray > 0])


def record_ends(data: bytes, quotes: Quotes) -> Indices:
    return quotes.outside(places_of(b"\n", data)) + 1


def _bare_returns(data: bytes, quotes: Quotes) -> Indices:
    """The carriage returns that are neither part of a line end nor in quotes."""
    returns = places_of(b"\r", data)
    following = np.frombuffer(data, np.uint8).take(returns + 1, mode="clip")
    return quotes.outside(returns[(following != ord("\n")) & (following != ord("\r"))])


@dataclass(frozen=True)
class Splitter:
    delimiter: str
    width: int
    quotes_mean_text: bool  # so that "" is the empty string, and not null

    def split(self, data: bytes, layout: bytes, first_line: int) -> Records:
        """`layout` is the data with LF for its line ends."""
        quotes = quotes_in(layout, self.delimiter.encode(), may_go_on=False)
        returns = _bare_returns(layout, quotes)
        count = count_line_ends(layout) + (not layout.endswith(b"\n"))
        try:
            if not len(quotes.strays) and not len(returns) and len((fields := self._parse(data))[0]) == count:
                return Records(fields, np.arange(first_line, first_line + count))
        except pa.ArrowInvalid:
            pass
        return self._split_with_care(data, layout, quotes, returns, first_line)

    def _split_with_care(
        self, data: bytes, layout: bytes, quotes: Quotes, returns: Indices, first_line: int
    ) -> Records:
        offsets = np.unique(np.concatenate([[0], record_ends(layout, quotes), [len(data)]]))
        records = strings(data, offsets)
        raw = records.view(pa.binary())
        lines = first_line + np.searchsorted(places_of(b"\n", layout), offsets[:-1])
        delimiters = quotes.outside(places_of(self.delimiter.encode(), layout))
        widths = np.diff(np.searchsorted(delimiters, offsets)) + 1
        is_blank = mask(pc.match_substring_regex(raw, rf"^[ \r\n\x1a\x{ord(self.delimiter):02x}]*$"))
        reasons = {
            index: f"the header has {self.width} fields, but this line has {widths[index]}"
            for index in np.flatnonzero((widths != self.width) & ~is_blank).tolist()
        }
        for places, reason in (
            (returns, "this line has a carriage return outside quotes"),
            (quotes.strays, "a quote on this line is not closed at the end of its field"),
        ):
            reasons |= dict.fromkeys((np.searchsorted(offsets, places, side="right") - 1).tolist(), reason)
        if not is_utf8(records):
            suspects = np.flatnonzero(~mask(pc.string_is_ascii(records))).tolist()
            reasons |= {index: NOT_UTF8 for index in suspects if not is_utf8(records.slice(index, 1))}
        good = ~is_blank
        good[list(reasons)] = False
        bad = {int(lines[index]): (why, raw[index].as_py().rstrip(b"\r\n")) for index, why in reasons.items()}
        if not good.any():
            return Records([pa.array([], pa.string())] * self.width, lines[:0], bad)
        return Records(self._parse(joined_bytes(records.filter(good))), lines[good], bad)

    def _parse(self, data: bytes | pa.Buffer) -> list[pa.StringArray]:
        names = [str(number) for number in range(self.width)]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=not self.quotes_mean_text,
            ),
        )
        return [whole(column) for column in table.columns]
