"""Sorting a block's lines by table, and picking out its control lines, without parsing the rows."""

import re
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeVar

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtdw_cli.stream.arrays import Bytes, Indices, find, groups, mask, offsets_of, stretches, strings
from rtdw_cli.stream.events import OPS, Commit, Hold, Open, Reject, Resume, Schema, Truncate
from rtdw_cli.stream.lines import decode_lines

T = TypeVar("T")
ControlLine = Open | Schema | Truncate | Reject | Hold | Resume

_BEFORE_TABLE, _AFTER_TABLE = b'{"_table":"', b'","_op":"'
_PLAIN_NAME = re.compile(rb"[ !#-\[\]-~]+")
_OUR_ROW = re.compile(b"%s(%s)%s" % (re.escape(_BEFORE_TABLE), _PLAIN_NAME.pattern, _AFTER_TABLE))
_OUR_COMMIT = b'{"_op":"commit",'
_WORTH_A_PASS = 8  # a table with fewer than one line in so many is not looked for alone
_OP_INITIALS = np.isin(np.arange(256), [ord(op[0]) for op in OPS])


class _Address(msgspec.Struct, gc=False):
    table: str | None = msgspec.field(name="_table", default=None)
    op: str | None = msgspec.field(name="_op", default=None)


_ADDRESS = msgspec.json.Decoder(_Address)
_COMMIT = msgspec.json.Decoder(Commit)
_CONTROL = msgspec.json.Decoder(ControlLine)


@dataclass
class Routed:
    """Lines by their index in the block. Blank lines are nowhere."""

    lines: pa.StringArray
    rows: dict[str | None, Indices] = field(default_factory=dict)
    commits: list[Commit] = field(default_factory=list)
    commit_lines: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    controls: dict[int, ControlLine] = field(default_factory=dict)
    bad: dict[int, str] = field(default_factory=dict)
    bad_controls: dict[int, str] = field(default_factory=dict)  # the _op of each control line among the bad

    is_bare: bool = False  # no line was seen to have a _table or an _op
    cut_line: int | None = None  # the last, if it stops before its object does

    def pick(self, places: Indices) -> pa.StringArray:
        if places[-1] - places[0] + 1 == len(places):
            return self.lines.slice(int(places[0]), len(places))
        return self.lines.take(places)


def route(block: bytes, hopeful: bool = False) -> Routed:
    """If `hopeful`, a first line with no `_table` or `_op` stands for all, and the caller must check that."""
    data = np.frombuffer(block, np.uint8)
    ends = find(data, lambda piece: piece == ord("\n")) + 1
    offsets = np.concatenate([[0], ends, [] if block.endswith(b"\n") else [len(block)]]).astype(np.int64)
    routed = Routed(strings(block, offsets))
    left = np.arange(len(routed.lines))
    if not (data[offsets[:-1]] == ord("{")).all():
        left = left[~mask(pc.match_substring_regex(routed.lines.view(pa.binary()), r"^\s*$"))]
    if len(left) and not block.endswith(b"\n") and left[-1] == len(routed.lines) - 1:
        _decode(routed, left[-1:], _ADDRESS)
        if routed.bad:
            routed.cut_line, left = int(left[-1]), left[:-1]
    if not len(left):
        return routed
    if not block.startswith(b'{"_') and not _may_have_addresses(data[: offsets[1]] if hopeful else data):
        routed.rows[None], routed.is_bare = left, True
        return routed
    left, commit_lines = _by_prefix(routed, data, left)
    if len(left):
        commit_lines = np.union1d(commit_lines, _by_decoding(routed, left))
    if len(commit_lines):
        routed.commits, routed.commit_lines = _decode(routed, commit_lines, _COMMIT)
    return routed


def _may_have_addresses(data: Bytes) -> bool:
    """Whether `"_op` or `"_ta` occurs."""
    marks = find(data, lambda piece: (piece[:-3] == ord('"')) & (piece[1:-2] == ord("_")), overlap=3)
    pairs = data[marks + 2].astype(np.uint16) << 8 | data[marks + 3]
    return bool(np.isin(pairs, [int.from_bytes(b"op"), int.from_bytes(b"ta")]).any())


def _by_prefix(routed: Routed, data: Bytes, left: Indices) -> tuple[Indices, Indices]:
    """Route the lines that begin as our writer begins them. Returns the others, and the commits."""
    lines = routed.lines.view(pa.binary())
    is_commit = mask(pc.starts_with(lines, _OUR_COMMIT))
    left = left[~is_commit[left]]
    while len(left) and (match := _OUR_ROW.match(lines[left[-1]].as_py())):
        initials = data.take(offsets_of(lines)[left] + match.end(), mode="clip")
        found = mask(pc.starts_with(lines, match[0]))[left] & _OP_INITIALS[initials]
        if np.count_nonzero(found) * _WORTH_A_PASS < len(lines):
            return _by_any_prefix(routed, data, left), np.flatnonzero(is_commit)
        routed.rows[match[1].decode()] = left[found]
        left = left[~found]
    return left, np.flatnonzero(is_commit)


def _by_any_prefix(routed: Routed, data: Bytes, left: Indices) -> Indices:
    """The same for all tables at once. Returns the other lines."""
    lines = routed.lines.view(pa.binary())
    starts = offsets_of(lines)[left].astype(np.int64)
    ends = starts + pc.find_substring(lines, _AFTER_TABLE).to_numpy()[left]
    starts += len(_BEFORE_TABLE)
    found = mask(pc.starts_with(lines, _BEFORE_TABLE))[left] & (ends > starts)
    found &= _OP_INITIALS[data.take(ends + len(_AFTER_TABLE), mode="clip")]
    if not found.any():
        return left
    candidates = np.flatnonzero(found)
    tables = stretches(data, starts[found], ends[found]).view(pa.binary()).dictionary_encode()
    names = tables.dictionary.to_pylist()
    for code, members in groups(tables.indices.to_numpy()).items():
        if _PLAIN_NAME.fullmatch(names[code]):
            routed.rows[names[code].decode()] = left[candidates[members]]
        else:
            found[candidates[members]] = False
    return np.delete(left, found)


def _by_decoding(routed: Routed, places: Indices) -> Indices:
    """Route lines of any spelling. Returns the commits."""
    addresses, places = _decode(routed, places, _ADDRESS)
    ops = pa.array(list(map(attrgetter("op"), addresses)), pa.string())
    is_commit = mask(pc.equal(ops, "commit"))
    is_control = mask(pc.is_in(ops, pa.array(["open", "schema", "truncate", "reject", "hold", "resume"])))
    if is_control.any():
        controls, control_lines = _decode(routed, places[is_control], _CONTROL)
        routed.controls.update(zip(control_lines.tolist(), controls, strict=True))
        sent = zip(places[is_control].tolist(), ops.filter(is_control).to_pylist(), strict=True)
        routed.bad_controls = {place: op for place, op in sent if place in routed.bad}
    is_row = ~(is_commit | is_control)
    tables = pa.array(list(map(attrgetter("table"), addresses)), pa.string()).filter(is_row)
    tables = tables.dictionary_encode(null_encoding="encode")
    row_lines = places[is_row]
    for code, members in groups(tables.indices.to_numpy()).items():
        name, found = tables.dictionary[code].as_py(), row_lines[members]
        routed.rows[name] = np.union1d(routed.rows[name], found) if name in routed.rows else found
    return places[is_commit]


def _decode(routed: Routed, places: Indices, decoder: "msgspec.json.Decoder[T]") -> tuple[list[T], Indices]:
    decoded, bad = decode_lines(routed.pick(places), decoder)
    routed.bad.update({int(places[index]): reason for index, reason in bad.items()})
    return decoded, np.delete(places, list(bad))
