"""The top of a delimited file: its delimiter, what stands above the header, and the columns' names."""

import csv
import io
import re
from contextlib import suppress
from typing import NamedTuple

import msgspec

from rtdw_cli.errors import BadData
from rtdw_cli.stream.formats import FormatOptions
from rtdw_cli.stream.formats.csv_records import NOT_UTF8
from rtdw_cli.stream.shape import LONG_NAME, MAX_COLUMNS, MAX_NAME, distinct_names, escape

DELIMITERS = ",;\t|"
_SAMPLE_BYTES = 1 << 20
_SAMPLE_RECORDS = 20
_EXCEL_HINT = re.compile(r'"?sep=([\t -~])"?\s*')
_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)?")


class Header(msgspec.Struct):
    names: list[str]
    unnamed: list[str]  # these are columns only once they hold something
    as_written: list[str]
    delimiter: str
    last_line: int
    is_quoted: bool = False  # then the writer quotes every text, and "" is how it spells nothing
    is_padded: bool = False  # a space follows each delimiter


class _Record(NamedTuple):
    fields: list[str]
    first_line: int
    last_line: int

    @property
    def filled(self) -> list[str]:
        return [each for each in self.fields if each]


def read_header(data: bytes, line: int, name: str, options: FormatOptions, usual: str) -> Header | None:
    """The header, if it is in this block, whose first line has the given number."""
    above = max((options.skip or 0) - line + 1, 0)
    parts = data.split(b"\n", min(above, len(data)))
    data, line = parts[above] if above < len(parts) else b"", line + above
    lines = list(io.StringIO(data[:_SAMPLE_BYTES].decode(errors="surrogateescape"), newline="\n"))
    delimiter = options.delimiter
    if lines and (hint := _EXCEL_HINT.fullmatch(lines[0])):
        delimiter, lines, line = delimiter or hint[1], lines[1:], line + 1
    if options.header:
        delimiter = delimiter or _delimiter(lines, line, usual)
        return _header(list(options.header), [], delimiter, line - 1)
    chosen = delimiter or _delimiter(lines, line, usual)
    records = _records(lines, line, chosen)
    is_cut = len(data) > _SAMPLE_BYTES and (not records or records[0].last_line == line + len(lines) - 1)
    if is_cut or (not records and any(each.replace(chosen, "").replace('"', "").strip() for each in lines)):
        raise BadData(
            f"{name}:{line}: the header can't be read: it is too long, or has a stray quote or line end.",
            "To name the columns yourself: --skip 1 --header a,b,c",
        )
    if not records:
        return None
    first = records[0]
    place = f"{name}:{first.first_line}"
    if options.skip is None:
        for candidate in delimiter or DELIMITERS:
            _refuse_title(first, _records(lines, line, candidate), place)
        _refuse_data(first, place)
    if re.search("[\udc80-\udcff]", "".join(first.fields)):
        raise BadData(f"{place}: {NOT_UTF8}.")
    if len(first.fields) > MAX_COLUMNS:
        raise BadData(f"{place}: a table can have at most {MAX_COLUMNS:,} columns.")
    if any(len(each) > MAX_NAME for each in first.fields):
        raise BadData(f"{place}: {LONG_NAME}.")
    header = _header(first.fields, first.fields, chosen, first.last_line)
    text = lines[first.first_line - line]
    header.is_quoted = text.startswith('"')
    header.is_padded = 0 < text.count(chosen) == text.count(chosen + " ")
    return header


def _header(given: list[str], as_written: list[str], delimiter: str, last_line: int) -> Header:
    names = distinct_names(escape(each) or f"column{number}" for number, each in enumerate(given, 1))
    unnamed = [name for name, each in zip(names, given, strict=True) if not each]
    return Header(names, unnamed, as_written, delimiter, last_line)


def _records(lines: list[str], first_line: int, delimiter: str) -> list[_Record]:
    """The first few that are not blank."""
    reader = csv.reader(
        (line.rstrip("\r\n") + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True
    )
    records, start = [], first_line
    with suppress(csv.Error):  # the sample ends there; the rows are judged when they are read
        for fields in reader:
            record = _Record([each.strip() for each in fields], start, first_line + reader.line_num - 1)
            start = record.last_line + 1
            if record.filled:
                records.append(record)
            if len(records) == _SAMPLE_RECORDS:
                break
    return records


def _delimiter(lines: list[str], line: int, usual: str) -> str:
    """The usual one if the header has it, or else the one that gives it the most fields."""
    lines = lines[next((index for index, text in enumerate(lines) if text.strip(DELIMITERS + " \r\n")), 0) :]
    unquoted = re.sub('"[^"]*"', "", "".join(lines[:_SAMPLE_RECORDS])).partition("\n")[0]
    counts = {each: unquoted.count(each) for each in usual + DELIMITERS}
    best = max(counts, key=counts.__getitem__)
    if counts[usual] and best != usual:  # a name may hold the other one, so the first row decides
        rows = _records(lines, line, best)[:2]
        return best if len({len(row.fields) for row in rows}) == 1 else usual
    return best


def _refuse_title(first: _Record, records: list[_Record], place: str) -> None:
    """A title is a short line above what looks like a header with its rows."""
    for index, record in enumerate(records[1:-1], 1):
        width, below = len(record.filled), records[index + 1 :]
        is_short = all(len(each.filled) == 1 or len(each.filled) <= width // 2 for each in records[:index])
        if (
            width > max(len(first.filled), 1)
            and is_short
            and not any(_NUMBER.fullmatch(each) for each in record.filled[:1] + record.filled[-1:])
            and 2 * sum(len(each.fields) == len(record.fields) for each in below) > len(below)
        ):
            raise BadData(
                f"{place}: this looks like a title, with the header on line {record.first_line}.",
                f"To start there: --skip {record.first_line - 1}\n"
                f"If this line is the header: --skip {first.first_line - 1}",
            )


def _refuse_data(first: _Record, place: str) -> None:
    if _NUMBER.fullmatch(first.fields[0]) or any(
        re.fullmatch(r"-?\d+[.,]\d+", each) for each in first.fields
    ):
        raise BadData(
            f"{place}: this looks like a row, not a header.",
            f"To name the columns: --header a,b,c\nIf this line is the header: --skip {first.first_line - 1}",
        )
