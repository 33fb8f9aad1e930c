"""Delimited text, through rtdw-load and through capture, which must agree."""

import csv
import io
import json
import random
from decimal import Decimal

import pytest

from rtdw_cli.errors import BadData
from rtdw_cli.stream.blocks import Input
from rtdw_cli.stream.events import Batch
from rtdw_cli.stream.formats import FormatOptions
from rtdw_cli.stream.formats.decoder import Origin
from rtdw_cli.stream.formats.delimited import Csv
from rtdw_cli.stream.reader import Reader, ReadOptions
from tests.toolkit import public_file

both_ways = pytest.mark.parametrize("way", ["rtdw-load {}", "rtdw-capture {} | rtdw-load"])


def load(rtdw, content, flags="", status=0, way="rtdw-load {}"):
    (rtdw.folder / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return rtdw.shell(way.format(f"t.csv {flags}"), status=status)


def decode(tmp_path, chunks, **options):
    """The rows as text by line, the rejected lines, and the final types."""
    (tmp_path / "t.csv").touch()
    source, reader = Input(str(tmp_path / "t.csv")), Reader(ReadOptions())
    source.close()
    decoder = Csv(Origin(source, "t", reader, FormatOptions(**options)))
    rows, rejected = {}, []
    for event in decoder.events(decoder.blocks(chunks)):
        if isinstance(event, Batch):
            rejected += event.rejects
            for part in event.rows:
                rows |= zip(
                    part.lines.tolist(), (list(row.values()) for row in part.values.to_pylist()), strict=True
                )
    return rows, sorted(rejected), reader.table("t").shape.types


def test_csv_spectrum(rtdw):
    files = sorted(public_file("csv-spectrum/csvs").iterdir())
    rtdw.run("load", *files)
    assert len(files) >= 8
    for file in files:
        expected = json.loads(public_file(f"csv-spectrum/json/{file.stem}.json").read_text())
        assert rtdw.query(f'select columns(*)::text from "{file.stem}"') == expected, file.name


@both_ways
def test_types_and_values(rtdw, way):
    load(
        rtdw,
        "id,zip,first,price,whole,big,day,at,ok,empty,_op,ID\n"
        "1,10001,00501,3,5.0,9007199254740993,2024-01-02,2024-01-02 03:04:05,TRUE,,x,a\n"
        '2,00501,10001,19.90,6.0,1,2024-01-03,2024-01-02T03:04:05.25,false,,y,""\n',
        way=way,
    )
    assert rtdw.rows("select column_name, column_type from (describe t) where column_name <> 'empty'") == [
        *[
            ("id", "BIGINT"),
            ("zip", "VARCHAR"),
            ("first", "VARCHAR"),
            ("price", "DOUBLE"),
            ("whole", "DOUBLE"),
        ],
        *[("big", "BIGINT"), ("day", "DATE"), ("at", "TIMESTAMP"), ("ok", "BOOLEAN")],
        *[("__op", "VARCHAR"), ("ID_2", "VARCHAR")],
    ]
    assert rtdw.rows("select zip, first, price, big, ok, empty, __op, ID_2 from t order by id") == [
        ("10001", "00501", 3, 9007199254740993, True, None, "x", "a"),
        ("00501", "10001", Decimal("19.9"), 1, False, None, "y", ""),
    ]


@both_ways
def test_a_code_in_a_later_file_turns_a_swept_key_into_text(rtdw, way):
    load(rtdw, "zip,n\n10001,1\n9,1\n", "--key zip", way=way)
    rtdw.run("sweep")
    load(rtdw, "zip,n\n9,2\n00501,2\n", way=way)
    assert rtdw.rows("from t order by zip") == [("00501", 2), ("10001", 1), ("9", 2)]


def test_one_column_whose_last_value_holds_a_semicolon(rtdw):
    load(rtdw, "name\nann\nbob\ncy;dee\n")
    assert rtdw.rows("from t") == [("ann",), ("bob",), ("cy;dee",)]


@both_ways
def test_a_third_field_from_row_50_on(rtdw, way):
    lines = [f"{n},x" + (",extra" if n >= 50 else "") for n in range(1, 101)]
    result = load(rtdw, "\n".join(["a,b", *lines, ""]), status=65, way=way)
    assert "t.csv:51: the header has 2 fields, but this line has 3" in result.stderr
    assert rtdw.value("select count(*) from t") == 49
    assert sorted(line for (line,) in rtdw.rows("select line from rejects")) == sorted(lines[49:])


@both_ways
def test_a_misfit_is_kept_with_its_line_number_and_can_be_replayed(rtdw, way):
    result = load(rtdw, 'n,note,price\n1,"two\nlines",1.5\n\nn/a,x,2.25\n', status=65, way=way)
    assert 't.csv:5: "n" is a number, but this row has "n/a"' in result.stderr
    rtdw.run("load", "--type", "n=text", "--replay-rejects")
    assert rtdw.rows("from t order by n") == [("1", "two\nlines", 1.5), ("n/a", "x", 2.25)]


def test_capture_heeds_a_type_given_to_the_loader(rtdw):
    load(rtdw, "n,m\n1,1\nn/a,2\n", status=65, way="rtdw-capture {} | rtdw-load --type n=text")
    load(rtdw, "n,m\n1,1\nn/a,2\nnone,3\n", way="rtdw-capture {} | rtdw-load")
    assert rtdw.rows("select n from t order by m") == [("1",), ("n/a",), ("none",)]


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("name,total,day\nZoë,1234.5,2024-02-01\n".encode("utf-16"), "--encoding utf-16"),
        ("name,total,day\nZoë,1234.5,2024-02-01\n".encode("cp1252"), "--encoding cp1252"),
        ("name;total;day\nZoë;1.234,5;2024-02-01\n", "--decimal-comma"),
        ("name,total,day\nZoë,1234.5,01/02/2024\n", "--date-format %d/%m/%Y"),
        ("Sales report,,\n,,\nname,total,day\nZoë,1234.5,2024-02-01\n", "--skip 2"),
        ("Sales report\nname;total;day\nZoë;1234.5;2024-02-01\n", "--skip 1"),
        ("Zoë,1234.5,2024-02-01\n", "--header name,total,day"),
    ],
)
def test_an_unclear_file_names_the_flag_that_reads_it(rtdw, content, flags):
    assert flags.split()[0] in load(rtdw, content, status=65).stderr
    load(rtdw, content, flags, way="rtdw-capture {} | rtdw-load")
    assert rtdw.rows("from t") == [("Zoë", 1234.5, "2024-02-01")]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffa,b\r\nx,1234.5\r\ny,2\r\n",
        "a,b\rx,1234.5\ry,2\r",
        "a,b\r\r\nx,1234.5\r\r\ny,2",
        "sep=;\na;b\nx;1234.5\ny;2\n",
        "a\tb\nx\t1234.5\ny\t2\n",
        '"a"|"b"\n"x"|"1234.5"\n"y"|"2"\n',
        '\n,\n a , b \nx,"1,234.5"\n,\n\ny, 2 \n\x1a',
        'a, b\nx, "1,234.5"\ny, 2\n',
        "a,b,\nx,1234.5,\ny,2,\n",
        "a,b\nx,1234.5\na,b\ny,+2\n",
    ],
)
def test_as_spreadsheets_save_it(tmp_path, content):
    rows, rejected, types = decode(tmp_path, [content.encode()])
    assert (list(rows.values()), rejected) == ([["x", 1234.5], ["y", 2]], [])
    assert types == {"a": "varchar", "b": "double"}


def test_stray_quotes_cost_only_their_own_lines(tmp_path):
    rows, rejected, _ = decode(tmp_path, [b'a,b\n5" disk,x\n"open,x\nq,"r"\n"s"t,x\nu\rv,x\n"w,x\ny,z\n'])
    assert (rows, rejected) == ({2: ['5" disk', "x"], 4: ["q", "r"], 8: ["y", "z"]}, [3, 5, 6, 7])


def test_only_an_early_word_turns_integers_into_text(tmp_path):
    content = "a,b\n1,1\nword,Total\nword,2\n" + "3,3\n" * 1000 + "4,word\n"
    _, rejected, types = decode(tmp_path, [content.encode()])
    assert (rejected, types) == ([3, 1005], {"a": "varchar", "b": "bigint"})


def test_a_missing_first_number_does_not_make_the_column_text(rtdw):
    assert "--null NA" in load(rtdw, "country,n\nNA,NA\nNO,2\n", status=65).stderr
    load(rtdw, "country,n\nNA,\nNO,2\n")
    assert rtdw.rows("from t") == [("NA", None), ("NO", 2)]


def test_nor_does_it_when_it_arrives_alone(tmp_path):
    with pytest.raises(BadData, match=r't\.csv:3: "n" has "2", a number, though it began with NA'):
        decode(tmp_path, [b"n\nNA\n", b"2\n"])


def test_null_words_and_impossible_dates(tmp_path):
    content = b"n,day\nNA,31.01.2024\n2,31.02.2024\n3,01.02.24\n4,NA\n"
    rows, rejected, types = decode(tmp_path, [content], nulls=("NA",), date_formats=("%d.%m.%Y",))
    assert (list(rows), rejected, types) == ([2, 5], [3, 4], {"n": "bigint", "day": "date"})


@pytest.mark.parametrize("seed", range(20))
def test_any_cutting_reads_as_the_csv_module_does(tmp_path, seed):
    chance = random.Random(seed)
    numbers = ["1", "-20", "300", "4000", "n/a", "007", "2.5", "A1", "word"]
    written = [
        ["é" + "".join(chance.choices('ab",;\n\r é', k=chance.randrange(6))), *chance.choices(numbers, k=2)]
        for _ in range(12)
    ]
    written[0][1:] = chance.choices(["1", "007", "2.5"], k=2)
    text = io.StringIO()
    csv.writer(text).writerows([["text", "x", "y"], *written])
    data = text.getvalue().encode()
    cuts = sorted(chance.sample(range(1, len(data)), 25))
    whole = decode(tmp_path, [data])
    pieces = decode(
        tmp_path, [data[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
    )
    assert pieces == whole
    rows, rejected, _ = whole
    for line, expected in zip(sorted([*rows, *rejected]), written, strict=True):
        for value, field in zip(rows.get(line, expected), expected, strict=True):
            assert value == type(value)(field)
