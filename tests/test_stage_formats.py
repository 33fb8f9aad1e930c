"""Files as a consumer reads them: by Python's csv, by slicing bytes, and by iconv."""

import random
import re
import shutil
import subprocess
from decimal import Decimal

import duckdb
import pytest

from rtdw_cli.errors import BadData, UsageError
from rtdw_cli.serving.stage.extracts import Extract
from rtdw_cli.serving.stage.flat_file import FlatFile, Label
from rtdw_cli.serving.stage.layout import read_layout
from rtdw_cli.serving.stage.settings import choose_settings
from tests.staged import only_file, records, schema
from tests.toolkit import ROOT, require

LEDGER = """
encoding = "{encoding}"
line_end = "{line_end}"

[tables.payments]
header = [
    {{ text = "H" }},
    {{ value = "table", width = 9 }},
    {{ value = "cycle", width = 4 }},
    {{ value = "rows", width = 5 }},
]
fields = [
    {{ text = "D" }},
    {{ column = "id", width = 5 }},
    {{ column = "payee", width = 12 }},
    {{ column = "amount", width = 9, decimals = 2, sign = "overpunch" }},
    {{ column = "rate", width = 7, decimals = 3 }},
    {{ column = "at", width = 12, format = "%Y%m%d%H%M" }},
    {{ column = "urgent", width = 1, true = "Y", false = "N" }},
]
trailer = [
    {{ text = "T" }},
    {{ value = "records", width = 6 }},
    {{ sum = "amount", width = 14, sign = "trailing" }},
    {{ sum = "rate", width = 12 }},
    {{ sum = "id", width = 8 }},
]
"""
RECORD_BYTES = 47


def zoned(digits):
    for sign, zone in ((1, "{ABCDEFGHI"), (-1, "}JKLMNOPQR")):
        if digits[-1] in zone:
            return sign * Decimal(digits[:-1] + str(zone.index(digits[-1])))
    raise AssertionError(digits)


@pytest.mark.parametrize(
    ("encoding", "iconv", "line_end", "ending"),
    [
        ("utf-8", "UTF-8", "crlf", b"\r\n"),
        ("cp037", "IBM037", "none", b""),
        ("cp1047", "IBM1047", "nel", b"\x15"),
    ],
)
def test_fixed_width_reads_back_with_its_control_totals(rtdw, encoding, iconv, line_end, ending):
    require(shutil.which("iconv"), "iconv")
    chance = random.Random(7)
    payments = [
        {
            "id": id_,
            "payee": chance.choice(["Åse Øst", "[a]^|!,\"'", "exactly 12 c", "=1+1", None]),
            "amount": str(Decimal(chance.choice([0, -5, chance.randint(1 - 10**9, 10**9 - 1)])).scaleb(-2)),
            "rate": chance.randint(-999_999, 999_999) / 1000,
            "at": "2027-06-30T22:30:00Z",
            "urgent": chance.random() < 0.5,
        }
        for id_ in range(300)
    ]
    rtdw.load(
        [schema("payments", ["id"], amount="decimal(12,2)", rate="double"), *payments], "--table", "payments"
    )
    rtdw.load([{"_table": "other", "n": 1}])
    (rtdw.folder / "ledger.toml").write_text(LEDGER.format(encoding=encoding, line_end=line_end))
    rtdw.run("stage", "out", "--layout", "ledger.toml", "--tz", "Europe/Oslo")
    data = only_file(rtdw.folder / "out")

    size = RECORD_BYTES + len(ending)
    assert len(data) == 302 * size
    assert {data[at + RECORD_BYTES : at + size] for at in range(0, len(data), size)} == {ending}
    if iconv != "UTF-8":
        data = subprocess.run(["iconv", "-f", iconv, "-t", "LATIN1"], input=data, capture_output=True).stdout
    header, *details, trailer = (data[at : at + RECORD_BYTES] for at in range(0, len(data), size))
    assert header == b"Hpayments 000100300".ljust(RECORD_BYTES)
    for line, payment in zip(details, payments, strict=True):
        assert line[:6] == b"D%05d" % payment["id"]
        assert line[6:18].decode("utf-8" if iconv == "UTF-8" else "latin-1").rstrip() == (
            payment["payee"] or ""
        )
        assert zoned(line[18:27].decode()) / 100 == Decimal(payment["amount"])
        assert int(line[27:34]) / 1000 == payment["rate"]
        assert line[34:] == b"202707010030" + (b"Y" if payment["urgent"] else b"N")
    cents = int(sum(Decimal(each["amount"]) for each in payments) * 100)
    rates = int(sum(Decimal(str(each["rate"])) for each in payments) * 1000)
    expected = f"T000302{abs(cents):013}{'-' if cents < 0 else '+'}{rates:012}{sum(range(300)):08}"
    assert trailer.decode() == expected.ljust(RECORD_BYTES)


def test_a_misfit_fails_the_whole_cycle_and_uses_up_nothing(rtdw):
    rtdw.load([{"_table": "a", "city": "Oslo"}, {"_table": "b", "city": "Amsterdam"}])
    layout = rtdw.folder / "layout.toml"
    layout.write_text('fields = [{ column = "city", width = 5 }]')
    failed = rtdw.run("stage", "out", "--layout", layout, status=65)
    assert 'cycle 1: b: city: "Amsterdam" does not fit a width of 5.' in failed.stderr
    assert list((rtdw.folder / "out").iterdir()) == []
    layout.write_bytes(b'\xef\xbb\xbf# Saved on Windows\r\nfields = [{ column = "city", width = 9 }]\r\n')
    rtdw.run("stage", "out", "--layout", layout)
    assert [(rtdw.folder / "out" / f"{name}.000001.dat").read_text() for name in "ab"] == [
        "Oslo     \n",
        "Amsterdam\n",
    ]


@pytest.mark.parametrize(("format_", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_values_are_exact_unless_they_are_for_a_spreadsheet(rtdw, format_, delimiter):
    texts = ["=1+1", "-2 apples", 'a,"b"\tc', "two\nlines\r\n", " 00501 ", "", "\\N"]
    exact = {
        "big": "12345678901234567890.123456789",
        "x": "0.30000000000000004",
        "at": "2027-01-02T09:00:00.000001Z",
    }
    declared = schema("t", [], big="decimal(38,9)", x="double", at="timestamptz")
    rtdw.load([declared, *({"@text": text, "none": None, **exact} for text in texts)], "--table", "t")
    rtdw.run("stage", "feed", "--format", format_)
    data = only_file(rtdw.folder / "feed")
    assert [row["@text"] for row in records(data, delimiter)] == texts
    assert exact.items() <= records(data, delimiter)[0].items()
    assert f'{delimiter}""{delimiter}\n'.encode() in data  # the empty string, and then a null
    rtdw.run("stage", "sheet", "--format", format_, "--spreadsheet")
    marked = [row["'@text"] for row in records(only_file(rtdw.folder / "sheet"), delimiter)]
    assert marked == ["'=1+1", "'-2 apples", *texts[2:]]


@pytest.fixture(scope="module")
def connection():
    return duckdb.connect().execute("SET TimeZone = 'UTC'")


@pytest.fixture
def write(connection, tmp_path):
    def write(layout, rows, format_=None):
        (tmp_path / "layout.toml").write_text(layout)
        settings = choose_settings(
            None, format_, (), None, "", read_layout(tmp_path / "layout.toml"), "UTC", False
        )
        extract = Extract(f"({rows})", connection.sql(rows).columns)
        FlatFile(connection, settings, extract, Label("t", 7, None, 1, 2)).write(tmp_path / "file")
        return (tmp_path / "file").read_bytes()

    return write


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        ("-42", "width = 5", "-0042"),
        ("-42", "width = 5, pad = ' '", "  -42"),
        ("42", "width = 5, align = 'left'", "42   "),
        ("'ab'", "width = 4, align = 'right', pad = '*'", "**ab"),
        ("'12'", "width = 4, pad = '0'", "0012"),
        ("'é'", "width = 3", "é "),
        ("NULL::INT", "width = 3, decimals = 2", "   "),
        ("NULL::INT", "width = 3, null = '0'", "000"),
        ("NULL", "width = 8, format = '%Y%m%d'", " " * 8),
        ("NULL::INT", "width = 4, null = 'n/a'", " n/a"),
        ("0.05", "width = 1, decimals = 2", "5"),
        ("0", "width = 3, decimals = 2, pad = ' '", "  0"),
        ("1.2300", "width = 4, decimals = 2", "0123"),
        ("-0.5", "width = 6, decimals = 2, point = true", "-00.50"),
        ("19.99::DOUBLE", "width = 5, decimals = 2, sign = 'leading'", "+1999"),
        ("1.1::FLOAT", "width = 9, decimals = 8", "110000000"),
        ("1e22::DOUBLE", "width = 25, decimals = 2", "1" + "0" * 24),
        ("-0.0::DOUBLE", "width = 3, decimals = 1", "000"),
        ("'-19.90'", "width = 6, decimals = 1, sign = 'trailing'", "00199-"),
        ("-1.20", "width = 4, decimals = 2, sign = 'overpunch'", "012}"),
        (
            "12345678901234567890123456789012.345678",
            "width = 38, decimals = 6",
            "1234567890" * 3 + "12345678",
        ),
        ("DATE '2027-01-02'", "width = 7, format = '%Y%j'", "2027002"),
        ("TIME '09:05:00'", "width = 4, format = '%H%M'", "0905"),
        ("'2027-01-02'", "width = 8, format = '%d.%m.%y'", "02.01.27"),
        ("0", "width = 1, true = 'Y', false = 'N'", "N"),
    ],
)
def test_a_field(write, value, options, expected):
    assert (
        write(f"fields = [{{ column = 'v', {options} }}]", f"SELECT {value} AS v").decode() == expected + "\n"
    )


@pytest.mark.parametrize(
    ("value", "options", "words"),
    [
        ("'abcd'", "width = 3", "width of 3"),
        ("'éé'", "width = 3", "width of 3"),
        ("-100", "width = 3", "width of 3"),
        ("10.00", "width = 3, decimals = 2", "width of 3"),
        ("1e30::DOUBLE", "width = 3, decimals = 2", "number"),
        ("1.005", "width = 9, decimals = 2", "2 decimals"),
        ("0.1::DOUBLE + 0.2::DOUBLE", "width = 9, decimals = 2", "0.30000000000000004"),
        ("1e-30::DOUBLE", "width = 9, decimals = 2", "2 decimals"),
        ("'nan'::DOUBLE", "width = 9, decimals = 2", "number"),
        ("'1.005'", "width = 9, decimals = 2", "2 decimals"),
        ("'n/a'", "width = 9, decimals = 0", "n/a"),
        ("-1", "width = 9, sign = 'none'", "negative"),
        ("'a' || chr(10)", "width = 9", "line break"),
        ("'infinity'::DATE", "width = 8, format = '%Y%m%d'", "not a date"),
        ("DATE '10000-01-01'", "width = 8, format = '%Y%m%d'", "width of 8"),
        ("2", "width = 1, true = 'Y', false = 'N'", "not a boolean"),
    ],
)
def test_a_value_is_never_cut_or_rounded(write, value, options, words):
    with pytest.raises(BadData, match=f"cycle 7: t: v: .*{words}"):
        write(f"fields = [{{ column = 'v', {options} }}]", f"SELECT {value} AS v")


def test_a_control_total_must_fit_too(write):
    with pytest.raises(BadData, match='the sum of v: "45"'):
        write(
            "fields = [{ column = 'v', width = 1 }]\ntrailer = [{ sum = 'v', width = 1 }]",
            "FROM range(10) t(v)",
        )


def test_a_character_that_the_encoding_lacks_fails(write):
    rows = "SELECT range AS n, if(range = 50000, '5 €', 'x') AS v FROM range(200000)"
    with pytest.raises(BadData, match="v: cp037 has no '€'"):
        write("encoding = 'cp037'", rows)


def test_characters_survive_the_cuts_between_chunks(write):
    data = write("encoding = 'utf-16'\nheadings = false", "SELECT repeat('€', 33) AS v FROM range(40000)")
    assert data.decode("utf-16") == ("€" * 33 + "\n") * 40000


def test_a_layout_shapes_csv_too(write):
    layout = """
        delimiter = ";"
        line_end = "crlf"
        fields = [{ column = "v", decimals = 2 }, { column = "s", width = 3, null = "-" }]
        trailer = [{ text = "END" }, { value = "records" }, { sum = "v" }]
    """
    rows = "FROM (VALUES (0.1::DOUBLE, 'a;b'), (0.2, NULL)) t(v, s)"
    assert write(layout, rows, "csv") == b'v;s\r\n0.10;"a;b"\r\n0.20;-\r\nEND;4;0.30\r\n'


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ("fields = [", "layout.toml is not TOML"),
        ("fields = [{ column = 'v', widht = 3 }]", "unknown field `widht`"),
        ("fields = [{ column = 'v', width = 0 }]", r"fields\[0\].width"),
        ("fields = [{ column = 'v', width = 3 }, { column = 'v' }]", "no width"),
        ("fields = [{ column = 'w', width = 3 }]", "does not have"),
        ("fields = [{ column = 'v', width = 3, align = 'left', pad = '0' }]", "change a number"),
        ("fields = [{ column = 'v', width = 3, format = '%Y' }]", "date format"),
        ("trailer = [{ column = 'v', width = 3 }]", "use `sum`"),
        ("encoding = 'ebcdic-x'", "unknown"),
        ("encoding = 'shift_jis'\nfields = [{ column = 'v', width = 3 }]", "one byte"),
        ("tables.other.fields = [{ column = 'v', width = 3 }]", "no fields for t"),
    ],
)
def test_a_wrong_layout_is_explained(write, layout, words):
    with pytest.raises(UsageError, match=words):
        write(layout, "SELECT 1 AS v")


def test_the_layout_in_the_manual(rtdw):
    example = re.search(r"```toml\n(.*?)```", (ROOT / "docs" / "stage.md").read_text("utf-8"), re.S)[1]
    (rtdw.folder / "layout.toml").write_text(example)
    order = {"id": 7, "city": "Oslo", "total": -19.9, "ordered_at": "2027-01-02T09:00:00"}
    rtdw.load([order], "--table", "orders")
    rtdw.run("stage", "out", "--layout", "layout.toml")
    text = only_file(rtdw.folder / "out").decode("cp037")
    assert text[62:].split() == [
        "Dinsert0000000007Oslo",
        "0000000199}20270102090000T000000001-00000000001990",
    ]
