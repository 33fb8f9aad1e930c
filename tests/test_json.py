"""Plain NDJSON: the value sent is the value read, or the line is kept in rejects."""

import base64
import json
import random
from decimal import Decimal

import pytest

from tests.toolkit import ndjson, parse, public_file

MANY = 50_000


def column_types(rtdw, table="t"):
    return dict(rtdw.rows(f"select column_name, column_type from (describe {table})"))


def test_a_column_first_seen_or_first_filled_late_holds_its_value(rtdw):
    rtdw.load([*({"id": n, "empty": None} for n in range(MANY)), {"empty": 7, "new": "x"}], "--table", "t")
    assert rtdw.rows("select count(*), max(empty), max(new) from t") == [(MANY + 1, 7, "x")]


def test_integers_widen_to_fractions_but_text_is_rejected_and_replayed(rtdw):
    result = rtdw.load(
        [*({"n": n} for n in range(MANY)), {"n": 2.6}, {"n": "0042"}], "--table", "t", status=65
    )
    assert f'stdin:{MANY + 2}: "n" is a number' in result.stderr and "--type n=text" in result.stderr
    assert rtdw.rows("select count(*), max(n) filter (n < 3) from t") == [(MANY + 1, Decimal("2.6"))]
    assert rtdw.rows("select table_name, place, line from rejects") == [
        ("t", f"stdin:{MANY + 2}", '{"n": "0042"}')
    ]
    assert "still in rejects: 1" in rtdw.run("load", "--replay-rejects", status=65).stderr
    rtdw.run("load", "--type", "n=text", "--replay-rejects")
    assert rtdw.rows("select count(*), count(*) filter (n in ('0042', '2.6')) from t") == [(MANY + 2, 2)]
    assert rtdw.rows("from rejects") == []


def test_a_replayed_line_never_overwrites_a_later_change(rtdw):
    lines = [{"id": 1, "n": 1}, {"id": 1, "n": "old"}, {"id": 2, "n": "only"}, {"id": 1, "n": 3}]
    rtdw.load(lines, "--table", "t", "--key", "id", "--prefix", "p_", status=65)
    rtdw.run("load", "--type", "n=text", "--replay-rejects")
    assert rtdw.rows("from p_t order by id") == [(1, "3"), (2, "only")]


NUMBERS = {
    "big_then_half": (["9007199254740993", "0.5"], []),
    "half_then_big": (["0.5"], ["9007199254740993"]),
    "digits_39": (["1"], ["1" * 39]),
    "digits_38": (["1", "9" * 38, str(2**64)], ["0.5"]),
    "wraps_128_bits": ([str(2**64)], [str(2**128 + 1)]),
    "long_fraction": (["0.5", "0.30000000000000004"], ["0.12345678901234567890123", "1234567890123456.78"]),
    "long_first": (["0.123456789012345678", "7"], []),
    "extremes": (["1.5", "1e300", "5e-324"], ["1e400", "1e-400"]),
}


@pytest.mark.parametrize("padding", [0, 200])
def test_numbers_keep_every_digit_or_are_rejected(rtdw, padding):
    lines = [
        f'{{"_table":"{table}","n":{number}}}'
        for table, (kept, rejected) in NUMBERS.items()
        for number in [kept[0]] * padding + kept + rejected
    ]
    rtdw.load(lines, status=65)
    sql = "; ".join(f"select distinct '{table}', n from {table}" for table in NUMBERS)
    assert set(rtdw.rows(sql)) == {(t, Decimal(n)) for t, (kept, _) in NUMBERS.items() for n in kept}
    assert set(rtdw.rows("select line from rejects")) == {
        (f'{{"_table":"{table}","n":{number}}}',) for table, (_, bad) in NUMBERS.items() for number in bad
    }


def test_nested_values_read_back_as_sent(rtdw):
    values = ["{}", "[]", '[1,"a"]', '{"a":1.10}', '{"b":{"c":[12345678901234567890123]}}', '"text"', "7"]
    rtdw.load([f'{{"id":{n},"v":{value}}}' for n, value in enumerate(values)], "--table", "t")
    rtdw.run("sweep")
    assert rtdw.run("query", "select v from t order by id").stdout == ndjson(f'{{"v":{v}}}' for v in values)
    assert rtdw.value("select v->>'a' from t where id = 3") == "1.1"


def test_awkward_names_stay_apart_and_inside_the_warehouse(rtdw):
    row = {
        "Id": 1,
        "id": 2,
        "a.b": 3,
        "a": {"b": 4},
        "q\"'": 5,
        "_id": 6,
        "_seq": 7,
        "c1": 8,
        "file_index": 9,
    }
    rtdw.load([{"_table": "../x"} | row, {"_table": "rejects", "mine": 1}, {"_table": "../X", "n": 1}])
    rtdw.load([{"_table": "../x", "id": 20, "Id": 10, "_ord": 11, "": 12}])
    expected = {("id_2" if name == "id" else name): value for name, value in row.items()}
    for _ in range(2):
        first, second = rtdw.query('from "../x" order by 1')
        assert first == expected | {"_ord": None, "_": None}
        assert (second["Id"], second["id_2"], second["_ord"], second["_"]) == (10, 20, 11, 12)
        rtdw.run("sweep")
    assert rtdw.rows('from rejects_2; from "../X_2"; select _seq_2 from history."../x" where c1 = 8') == [
        (1,),
        (1,),
        (7,),
    ]
    assert [path.name for path in rtdw.folder.iterdir()] == ["warehouse"]


def test_bad_lines_are_kept_byte_for_byte(rtdw):
    bad = [
        b"nonsense",
        b'{"a":"x"}{"a":"y"}',
        b"[1]",
        b'{"a":"\xff"}',
        rb'{"a":"\ud800"}',
        rb'{"a":"\udc00"}',
    ]
    bad += [
        b'{"a":NaN}',
        b'{"a":"x","_op":"upsert"}',
        b'{"a":"x","_ts":"noon"}',
        b'{"a":' + b"[" * 5000,
        b'{"a":"cut',
    ]
    good = [b'{"a":"fine"}'] * 100
    rtdw.run(
        "load", "--table", "t", stdin=b"\n".join([*good, *bad[:-1], b"", b" ", *good, bad[-1]]), status=65
    )
    assert rtdw.rows("select a, count(*) from t group by a") == [("fine", 200)]
    assert sorted(base64.b64decode(line) for (line,) in rtdw.rows("select bytes from rejects")) == sorted(bad)


def test_kinds_come_from_the_first_value(rtdw):
    first = {
        "d": "2027-01-02",
        "t": "2027-01-02T09:00:00",
        "z": "2027-01-02T09:00:00+02:00",
        "w": "2027-01-02",
    }
    first |= {"ns": "2027-01-02T09:00:00.123456789Z", "no": "2027-02-30", "b": True, "s": "007"}
    rtdw.load([first, {"w": "2027-01-03T10:00:00Z", "s": "2027-01-02"}], "--table", "t")
    zoned = "TIMESTAMP WITH TIME ZONE"
    assert list(column_types(rtdw).values()) == [
        "DATE",
        "TIMESTAMP",
        zoned,
        zoned,
        "VARCHAR",
        "VARCHAR",
        "BOOLEAN",
        "VARCHAR",
    ]
    assert rtdw.query("from t where b") == [
        first | {"z": "2027-01-02T07:00:00Z", "w": "2027-01-02T00:00:00Z"}
    ]


DECLARED = {
    "decimal(12,2)": (
        ["19.90", 19.9, "1e2", "-0.5000"],
        ["19.901", 1e11, "x", "0x10", "1e99999999999999999999"],
    ),
    "decimal(38,30)": (["0.000000000000000000000000000001"], ["123456789"]),
    "smallint": ([1, "2", 3.0], [1.5, 40000, "0x10", True]),
    "ubigint": ([str(2**64 - 1)], [-1, 2**64]),
    "hugeint": ([str(2**127 - 1)], [2**127, 1.5]),
    "float": ([0.1], [0.123456789012]),
    "double": (["NaN", "-Infinity", 1], [2**53 + 1]),
    "date": (["infinity", "2027-01-02", "0044-03-15 (BC)"], ["2027-01-02T10:00:00", "02/01/2027"]),
    "timestamptz": (["-infinity", "2027-01-02T09:00:00.123456Z"], ["2027-01-02T09:00:00.1234567Z"]),
    "time": (["24:00:00", "09:00:00.5"], ["25:00:00"]),
    "interval": (["1 month 2 days 00:00:00.000001"], ["soon", "00:00:01.0000005"]),
    "uuid": (["6f1c1c52-5d0b-4c0a-9d55-0b1e0f2a3c4d"], ["6f1c"]),
    "blob": (["AP8="], ["not base64"]),
    "integer[]": ([[1, None, 3]], [["a"]]),
}


def test_declared_types_take_exact_values_and_refuse_the_rest(rtdw):
    lines = []
    for number, (type_, (good, bad)) in enumerate(DECLARED.items()):
        lines.append(
            {"_op": "schema", "_table": f"t{number}", "key": ["id"], "columns": {"id": "int", "v": type_}}
        )
        lines += [{"_table": f"t{number}", "id": id_, "v": value} for id_, value in enumerate(good + bad)]
    rtdw.load(lines, status=65)
    rtdw.run("sweep")

    def exactly(value):
        try:
            return Decimal(str(value)) if Decimal(str(value)).is_finite() else value
        except ArithmeticError:
            return value

    sql = "; ".join(f"select v from t{number} order by id" for number in range(len(DECLARED)))
    assert rtdw.rows(sql) == [(exactly(value),) for good, _ in DECLARED.values() for value in good]
    assert rtdw.value("select count(*) from rejects") == sum(len(bad) for _, bad in DECLARED.values())


def test_declared_json_takes_both_spellings(rtdw):
    rtdw.load([{"v": '{"a": 1}'}, {"v": {"a": 1}}, {"v": "no json"}], "--table", "t", "--type", "v=json")
    assert rtdw.rows("from t") == [({"a": 1},), ({"a": 1},), ("no json",)]


def test_a_type_is_changed_only_if_every_stored_value_survives(rtdw):
    rtdw.load([{"a": 19.9, "b": 0.123}], "--table", "t")
    rtdw.load([{"a": "0.10"}], "--table", "t", "--type", "a=decimal(12,2)")
    refusal = rtdw.load([{"b": 1}], "--table", "t", "--type", "b=decimal(12,2)", status=65)
    assert "t.b has held double values" in refusal.stderr
    assert rtdw.run("query", "select sum(a) as a, sum(b) as b from t").stdout == '{"a":20.00,"b":0.123}\n'


@pytest.mark.parametrize("seed", range(2))
def test_where_input_is_cut_never_matters(rtdw, seed):
    choose = random.Random(seed)
    pool = [None, 1, 2**53 + 1, 2**70, 0.5, 1e300, "a", "2027-01-02", "2027-01-02T01:00:00Z", True, {"k": 1}]
    kinds = {f"c{n}": [None, *choose.sample(pool, 2)] for n in range(12)}
    rows = [{name: value} for name, some in kinds.items() for value in choose.choices(some, k=80)]
    choose.shuffle(rows)
    rows = [dict.fromkeys(kinds) | {"id": id_} | row for id_, row in enumerate(rows)]
    rtdw.load(rows, "--table", "whole", status=None)
    for start, stop in ((0, 5), (5, 20), (20, 400), (400, None)):
        rtdw.load(rows[start:stop], "--table", "cut", status=None)
    assert rtdw.query("from cut order by id") == rtdw.query("from whole order by id") != []


@pytest.mark.parametrize("name", ["bunyan", "ecs", "journald", "mongodb", "nextcloud"])
def test_real_logs_load_and_read_back(rtdw, name):
    path = public_file(f"logs/log-{name}.ndjson")
    rtdw.run("load", path, "--table", "t")
    sent, times = (
        parse(path.read_text()),
        [name for name, type_ in column_types(rtdw).items() if "TIME" in type_],
    )
    for sent_row, row in zip(sent, rtdw.query("from t"), strict=True):
        assert {key: row[key] for key in sent_row if key not in times} == {
            key: value for key, value in sent_row.items() if key not in times
        }


def test_limits_are_refused_line_by_line(rtdw):
    deep = json.loads("[" * 500 + "]" * 500)
    result = rtdw.load([{"a": deep}, {f"c{n}": 1 for n in range(2100)}], "--table", "t", status=65)
    assert "at most 2,000 columns" in result.stderr
    assert rtdw.query("from t") == [{"a": deep}]
