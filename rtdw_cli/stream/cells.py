"""Lines of JSON objects as columns of untyped cells, the way that takes any line and keeps every digit."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream.arrays import Bytes, Indices, groups, joined_bytes, mask, offsets_of, only, spread
from rtdw_cli.stream.lines import decode_lines
from rtdw_cli.stream.shape import MAX_COLUMNS, RESERVED

NULL, BOOLEAN, NUMBER, STRING, NESTED = range(5)
_KIND_BY_INITIAL = np.full(256, NUMBER, np.uint8)
for _initials, _kind in ((b"n", NULL), (b"tf", BOOLEAN), (b'"', STRING), (b"{[", NESTED)):
    _KIND_BY_INITIAL[list(_initials)] = _kind
_KIND_BY_TYPE = {pa.string().id: STRING, pa.bool_().id: BOOLEAN}

_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])
_STRING = msgspec.json.Decoder(str)
_NAMES = msgspec.json.Decoder(list[str])


@dataclass(frozen=True)
class Cells:
    """One column. Unless parsed natively, `values` is text: a string's contents, anything else's JSON."""

    values: pa.Array
    mixed_kinds: Bytes | None = None

    @property
    def kind(self) -> int | None:
        """The kind of every cell that is not null, if they are of one."""
        if self.mixed_kinds is not None:
            return None
        return _KIND_BY_TYPE.get(self.values.type.id, NUMBER)

    @property
    def kinds(self) -> Bytes:
        if self.mixed_kinds is not None:
            return self.mixed_kinds
        return (mask(self.values.is_valid()) * (self.kind or NULL)).astype(np.uint8)

    @property
    def text(self) -> pa.StringArray:
        return self.values.cast(pa.string())


@dataclass
class Scan:
    """The cells of some lines. A bad line has null in every column."""

    columns: dict[str, Cells]
    before: dict[str, Cells] = field(default_factory=dict)
    has_before: pa.BooleanArray | None = None
    unchanged: pa.ListArray | None = None
    bad: dict[int, str] = field(default_factory=dict)


class TooSparse(Exception):
    """The lines have so many names between them that their columns, mostly null, would fill the memory."""


def scan_exactly(lines: pa.StringArray, most_cells: float = math.inf) -> Scan:
    scan = Scan({})
    scan.columns = _columns(lines, np.arange(len(lines)), len(lines), scan.bad, most_cells)
    if (before := scan.columns.pop("_before", None)) is not None:
        places = _nested_places(before, "{", '"_before" must be an object', scan.bad)
        if len(places):
            scan.before = _columns(before.values.take(places), places, len(lines), scan.bad, most_cells)
            scan.has_before = before.values.is_valid()
    if (unchanged := scan.columns.pop("_unchanged", None)) is not None:
        reason = '"_unchanged" must be a list of column names'
        places = _nested_places(unchanged, "[", reason, scan.bad)
        names, bad = decode_lines(unchanged.values.take(places), _NAMES)
        scan.bad.update(dict.fromkeys(places[list(bad)].tolist(), reason))
        scan.unchanged = spread(
            pa.array(names, pa.list_(pa.string())), np.delete(places, list(bad)), len(lines)
        )
    return scan


class Picker:
    """Takes a few columns as they are spelled, from lines that have only known members."""

    def __init__(self, known: Collection[str], picked: Collection[str], others_allowed: bool) -> None:
        fields = {f"f{number}": name for number, name in enumerate(picked if others_allowed else known)}
        row = msgspec.defstruct(
            "Row",
            [(each, msgspec.Raw, msgspec.Raw(b"null")) for each in fields],
            rename=fields,
            forbid_unknown_fields=not others_allowed,
            gc=False,
        )
        self._decoder = msgspec.json.Decoder(row)
        self._getters = {name: attrgetter(each) for each, name in fields.items() if name in picked}

    def pick(self, lines: pa.StringArray) -> dict[str, Cells] | None:
        """None at any surprise."""
        try:
            rows = self._decoder.decode_lines(joined_bytes(lines))
        except (ValueError, RecursionError):
            return None
        columns = {name: Cells(*_cells(_tokens(map(get, rows)))) for name, get in self._getters.items()}
        return {name: cells for name, cells in columns.items() if cells.values.null_count < len(rows)}


def _tokens(raw: Iterable[msgspec.Raw]) -> pa.StringArray:
    return pc.split_pattern(pa.array([b"\n".join(raw)], pa.binary()), b"\n").flatten().view(pa.string())


def _nested_places(cells: Cells, bracket: str, reason: str, bad: dict[int, str]) -> Indices:
    fits = (cells.kinds == NESTED) & mask(pc.starts_with(cells.values, bracket))
    bad.update(dict.fromkeys(np.flatnonzero(~fits & (cells.kinds != NULL)).tolist(), reason))
    return np.flatnonzero(fits)


def _columns(
    objects: pa.StringArray, places: Indices, length: int, bad: dict[int, str], most_cells: float
) -> dict[str, Cells]:
    """Columns of the given length, from the objects that stand at the given places."""
    decoded, failed = decode_lines(objects, _OBJECT)
    bad.update({int(places[index]): reason for index, reason in failed.items()})
    # Every member of every object goes in one array, so the cost follows the input however sparse it is.
    rows = np.repeat(np.delete(places, list(failed)), np.fromiter(map(len, decoded), np.int64, len(decoded)))
    if not len(rows):
        return {}
    names = pa.array(list(chain.from_iterable(decoded)), pa.string()).dictionary_encode()
    if len(names.dictionary) * length > most_cells:
        raise TooSparse
    text, kinds = _cells(_tokens(chain.from_iterable(map(dict.values, decoded))))
    codes = names.indices.to_numpy()
    too_wide = rows[codes >= MAX_COLUMNS + len(RESERVED)]
    bad.update(dict.fromkeys(too_wide.tolist(), f"a table can have at most {MAX_COLUMNS:,} columns"))
    members = groups(np.where(np.isin(rows, too_wide), -1, codes) if len(too_wide) else codes)
    columns, labels = {}, names.dictionary.to_pylist()
    for code, found in members.items():
        if code >= 0:
            own_kinds = np.zeros(length, np.uint8)
            own_kinds[rows[found]] = kinds[found]
            columns[labels[code]] = Cells(spread(text.take(found), rows[found], length), own_kinds)
    return columns


def _cells(tokens: pa.StringArray) -> tuple[pa.StringArray, Bytes]:
    """The values and the kinds of some JSON tokens."""
    data = np.frombuffer(joined_bytes(tokens), np.uint8)
    kinds = _KIND_BY_INITIAL[data[offsets_of(tokens)[:-1]]]
    text, is_string = tokens, kinds == STRING
    if is_string.any():
        unquoted = pc.binary_slice(tokens.view(pa.binary()), 1, -1).view(pa.string())
        text = unquoted if is_string.all() else pc.if_else(is_string, unquoted, tokens)
        if (data == ord("\\")).any():
            escaped = is_string & mask(pc.match_substring(tokens, "\\"))
            contents = _STRING.decode_lines(joined_bytes(tokens.filter(escaped)))
            text = pc.replace_with_mask(text, escaped, pa.array(contents, pa.string()))
    return only(text, kinds != NULL), kinds
