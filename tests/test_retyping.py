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
