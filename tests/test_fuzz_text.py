"""Damaged NDJSON, CSV and envelopes, read in process: a right result or a clear error."""

import csv
import io
import json
import math
from decimal import Decimal

import pytest

from rtdw_cli.errors import Failure
from rtdw_cli.stream.blocks import Named
from rtdw_cli.stream.events import Batch
from rtdw_cli.stream.formats import FormatOptions, decoder_for
from rtdw_cli.stream.formats.decoder import Origin
from rtdw_cli.stream.reader import Reader, ReadOptions
from rtdw_cli.stream.shape import RESERVED
from tests import feeds
from tests.fuzzing import damaged, reshaped, rounds, showing
from tests.toolkit import PUBLIC_DATA

JSON_WORDS = [
    *rb'{ } [ ] " : , \ \u0000 \ud800 \u00e5 null true NaN Infinity - 0 .5 e400 E-400 "_op": "id":1,'.split(),
    *(b"12345678901234567890", b"\n", b"\r", b"\t", b" ", b"\xef\xbb\xbf", b"}{", b'"_table":"u",'),
]
CSV_WORDS = [*b', ; " "" 0 - . e9 1,5 true 2027-02-30'.split(), b"\n", b"\r\n", b"\r", b" ", b"\t", b"\x1a"]
ODD_VALUES = [
    *(None, True, 0, -1, 39, 2**31, 2**63, -(2**63) - 1, 10**40, 1.5, 1e308, 1e-308),
    *([], {}, [None], [[]], [{}], [1, "a"], {"a": None}, {"id": {}}, ["id", "id"]),
    *("", "id", "ID", "_op", "_before", "_table", 'a"b', "a\0", "é", "1e999999", "NaN", "AAAA", "9" * 50),
    *("insert", "update", "delete", "truncate", "schema", "commit", "open", "reject", "null", "infinity"),
    *("int[]", "decimal(99,2)", "numeric(0,0)", "struct(a int)", "enum('a')", "int); --", "map(int,int)"),
    *("0000-00-00", "9999-12-31T23:59:59-23:00", "2027-01-02 24:00:00", "-5877641-06-25"),
]
TYPED = {
    "id": ("bigint", 1),
    "total": ("decimal(12,2)", "19.90"),
    "rate": ("double", 0.25),
    "day": ("date", "2027-01-02"),
    "at": ("timestamptz", "2027-01-02T09:00:00Z"),
    "clock": ("time", "09:00:00"),
    "span": ("interval", "1 day"),
    "token": ("uuid", "0b9c2f6e-5d1a-4c3b-8e7f-2a6d4c8b1e90"),
    "photo": ("blob", "AAEC"),
    "tags": ("integer[]", "[1,2]"),
    "extra": ("json", '{"a":1}'),
}
ROW = {name: value for name, (_, value) in TYPED.items()}
STREAM = [
    {"_op": "open", "_source": "s", "_after": None},
    {"_op": "schema", "_table": "t", "key": ["id"], "columns": {name: it[0] for name, it in TYPED.items()}},
    {"_op": "truncate", "_table": "t", "_tx": 7},
    {"_table": "t", "_op": "insert", "_tx": 7, "_ts": "2027-01-02T09:00:00Z"} | ROW,
    {"_table": "t", "_op": "update", "_tx": 7, "_before": {"id": 2}, "_unchanged": ["day"]} | ROW,
    {"_table": "t", "_op": "delete", "_tx": 7, "id": 1},
    {"_op": "commit", "_source": "s", "_pos": "1", "_ts": "2027-01-02T09:00:00Z"},
]


def read(blocks, format_, relayed=False, **options):
    """Each row by its line number, and the numbers of the rejected lines."""
    formats = FormatOptions(format_, **options)
    origin = Origin(Named("f"), "t", Reader(ReadOptions(relayed=relayed)), formats)
    decoder = decoder_for("f", blocks[0], formats)(origin)
    rows, rejected = {}, set()
    for event in decoder.events(decoder.blocks(blocks)):
        if isinstance(event, Batch):
            rejected |= event.rejects.keys()
            for each in event.rows:
                each.values.validate(full=True)
                rows |= {line: (each, place) for place, line in enumerate(each.lines.tolist())}
    return rows, rejected


def as_lines(values):
    return "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in values).encode()


def strict_object(line):
    """The standard library's reading of a line, or None."""
    try:
        value = json.loads(line.decode(), parse_float=Decimal, parse_constant=int)
        json.dumps(value, default=str, ensure_ascii=False).encode()  # half a surrogate pair
    except (ValueError, ArithmeticError):
        return None
    return value if isinstance(value, dict) else None


def is_kept(sent, held, type_):
    if sent is None or held is None:
        return sent is held
    if type_ == "json":
        return strict_object(b'{"":%s}' % held.encode()) == {"": sent}
    if type_ == "double":
        return math.isfinite(held) and sent in (Decimal(repr(held)), Decimal(f"{held:.17g}"))
    return sent == held and isinstance(sent, bool) == isinstance(held, bool)


@pytest.mark.parametrize("nested", [{}, {"tags": [1, {"a": "b"}]}])
def test_each_json_line_is_kept_exactly_or_rejected(nested):
    good = as_lines([{"id": 17, "name": 'Åse "B"', "rate": 0.25, "paid": True} | nested])
    for rng in rounds(150):
        odd = damaged(rng, good, JSON_WORDS)
        data = good * 70 + odd + good  # so many that the fast parser meets the damage
        with showing(odd):
            try:
                rows, rejected = read([data], "ndjson")
            except Failure:
                assert b'"_' in odd
                continue
            for number, line in list(enumerate(data.split(b"\n"), 1))[69:]:
                assert (number in rows) + (number in rejected) == bool(line.strip())
                if number in rows:
                    sent, (found, place) = strict_object(line), rows[number]
                    assert sent is not None
                    for name in (sent.keys() | found.shape.columns.keys()) - RESERVED:
                        held = found.values[name][place].as_py() if name in found.shape.columns else None
                        assert is_kept(sent.get(name), held, found.shape.types.get(name)), name


def test_each_csv_row_is_what_the_standard_library_reads_or_is_rejected():
    head, good = b"a,b,c\nx,x,x\n", 'p,"q, ""r""",s\nÅ,"two\nlines",u\nv,,w\n'.encode()
    for rng in rounds(200):
        data = head + damaged(rng, good, CSV_WORDS)
        with showing(data):
            rows, rejected = read([data], "csv", skip=0)
            cut = rng.randrange(len(head), len(data) + 1)
            again = read([data[:cut], data[cut:]], "csv", skip=0)
            assert (again[0].keys(), again[1]) == (rows.keys(), rejected)
            lines = io.StringIO(data.decode(errors="surrogateescape"), newline="\n").readlines()
            accounted = 1
            for number, line in enumerate(lines, 1):
                if number in rows:
                    found, place = rows[number]
                    reader = csv.reader(lines[number - 1 :], strict=True)
                    assert [each[place].as_py() or "" for each in found.values.columns] == next(reader)
                    accounted = number + reader.line_num - 1
                elif number > accounted and line.strip(' ,"\r\n\x1a'):
                    assert rejected and min(rejected) <= number


def test_damaged_csv_of_any_type_gives_rows_or_a_clear_error():
    good = b'id;total;day;paid\r\n1;"1,234.50";2027-01-02;true\r\n2;7;2027-01-02 09:00;false\r\n'
    outcomes = set()
    for rng in rounds(150):
        data = damaged(rng, good, CSV_WORDS)
        options = rng.choice([{}, {"decimal_mark": ","}, {"date_formats": ("%d.%m.%Y",)}, {"skip": 1}])
        outcomes.add(outcome(data, "csv", rng, **options))
    assert outcomes >= {"rows", "rejects", "error"}


def feed_samples(name):
    """Our own spelling of the feed, and the public captures of it that are here."""
    columns = {"id": "integer", "total": "decimal(12,2)", "day": "date", "note": "text"}
    old, new = ({"id": 1, "total": 19.9, "day": "2027-01-02", "note": note} for note in "ab")
    changes = [("insert", old, None)]
    changes += [("update", new, old), ("delete", None, new)] * (name != "singer")
    yield getattr(feeds, name)(columns, changes)
    if name == "wal2json":
        yield feeds.wal2json_v1(columns, changes)
    for path in sorted((PUBLIC_DATA / name).glob("*")):
        if found := [json.loads(line) for line in path.read_bytes().splitlines()[:8] if strict_object(line)]:
            yield found


@pytest.mark.parametrize("name", ["ndjson", "debezium", "maxwell", "canal", "wal2json", "singer"])
def test_damaged_messages_give_rows_or_a_clear_error(name):
    samples, outcomes = [STREAM] if name == "ndjson" else list(feed_samples(name)), set()
    for rng in rounds(80):
        messages = rng.choice(samples)
        if rng.random() < 0.25:
            data = damaged(rng, as_lines(messages), JSON_WORDS)
        else:
            for _ in range(rng.randint(1, 4)):
                at = rng.randrange(len(messages))
                messages = [*messages[:at], reshaped(rng, messages[at], ODD_VALUES), *messages[at + 1 :]]
            data = as_lines(messages)
        outcomes.add(outcome(data, name, rng))
    assert outcomes >= {"rows", "rejects"}


def outcome(data, format_, rng, **options):
    with showing(data):
        try:
            _, rejected = read([data], format_, relayed=rng.random() < 0.3, **options)
        except Failure:
            return "error"
    return "rejects" if rejected else "rows"
