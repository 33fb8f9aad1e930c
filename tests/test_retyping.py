"""A column's type changes after its values were stored, swept or not."""

import pytest


@pytest.mark.parametrize("swept", [False, True])
def test_a_key_that_widened_and_then_became_text_is_still_one_key(rtdw, swept):
    columns = {"n": (1, 1.5), "day": ("2027-01-02", "2027-01-02T09:00:00Z")}
    first, wider = ({name: pair[end] for name, pair in columns.items()} for end in (0, 1))
    rtdw.load([first | {"v": "old"}], "--table", "t", "--key", "n,day")
    rtdw.load([wider | {"v": "old"}, first | {"v": "new"}], "--table", "t")
    if swept:
        rtdw.run("sweep")
    again = {"n": "1.5", "day": "2027-01-02T09:00:00Z", "v": "new"}
    rtdw.load([again], "--table", "t", "--type", "n=text", "--type", "day=text")
    assert rtdw.rows("from t order by n") == [("1", "2027-01-02T00:00:00Z", "new"), tuple(again.values())]
    assert rtdw.rows("select v, _end_op from history.t where n = '1' order by _seq") == [
        ("old", "update"),
        ("new", None),
    ]


def test_blobs_and_text_keep_the_spelling_that_was_sent(rtdw):
    rtdw.load([{"a": "/wA=", "b": "/wA="}], "--table", "t", "--type", "a=blob")
    rtdw.load([{"a": "x", "b": "QQ=="}], "--table", "t", "--type", "a=text", "--type", "b=blob")
    assert rtdw.rows("select a, b, hex(b) from t order by a") == [
        ("/wA=", "/wA=", "FF00"),
        ("x", "QQ==", "41"),
    ]


def test_items_and_coarse_types_are_never_rounded(rtdw):
    cases = {
        "int[][]": ([[1], [], None], [[1.5]]),
        "decimal(5,2)[]": (["1.50"], [1.555]),
        "struct(a int, b date[])": ({"a": 1, "b": ["2027-01-02"]}, {"a": 1, "b": ["2027-01-02T09:00:00"]}),
        "map(text, int)": ({"a": 1}, {"a": 1.5}),
        "timestamp_s": ("2027-01-02T09:00:00", "2027-01-02T09:00:00.7"),
        "timestamp_ms": ("2027-01-02T09:00:00.123", "2027-01-02T09:00:00+02:00"),
        "bignum": ("15", "1.5"),
    }
    schema = {"_op": "schema", "columns": {type_: type_ for type_ in cases}}
    rows = [{"exact": not end, type_: pair[end]} for type_, pair in cases.items() for end in (0, 1)]
    rtdw.load([schema, *rows], "--table", "t", status=65)
    sql = "select exact, count(*) from t group by 1; select count(*) from rejects"
    assert rtdw.rows(sql) == [(True, len(cases)), (len(cases),)]


def test_a_text_column_takes_any_type_whatever_it_once_was(rtdw):
    steps = [("bigint", 1), ("text", "y"), ("decimal(4,1)", "1.5"), ("date", "2027-01-02")]
    lines = [line for type_, it in steps for line in ({"_op": "schema", "columns": {"v": type_}}, {"v": it})]
    rtdw.load(lines, "--table", "t")
    assert rtdw.rows("FROM t ORDER BY v") == [("1",), ("1.5",), ("2027-01-02",), ("y",)]
