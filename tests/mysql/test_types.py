"""Each value is right, and the same from a snapshot as from the log."""

import json
import random
import struct
from decimal import Decimal

import pytest

from tests.mysql.conftest import only_on

# A column's declaration, its type in the warehouse, and values as SQL writes them and as a query gives them.
COMMON = [
    ("tinyint", "tinyint", {"-128": -128, "127": 127}),
    ("tinyint unsigned", "utinyint", {"255": 255}),
    ("smallint unsigned", "usmallint", {"65535": 65535}),
    ("mediumint", "integer", {"-8388608": -8388608, "8388607": 8388607}),
    ("mediumint unsigned", "uinteger", {"16777215": 16777215}),
    ("int(5) zerofill", "uinteger", {"4294967295": 2**32 - 1, "7": 7}),
    ("bigint", "bigint", {str(-(2**63)): -(2**63)}),
    ("bigint unsigned", "ubigint", {str(2**64 - 1): 2**64 - 1}),
    (
        "decimal(12,2)",
        "decimal(12,2)",
        {"-0.05": Decimal("-0.05"), "9999999999.99": Decimal("9999999999.99")},
    ),
    ("decimal(9,9)", "decimal(9,9)", {"-0.100000001": Decimal("-0.100000001"), "0": 0}),
    ("decimal(18,0)", "decimal(18,0)", {"-1000000000": -1000000000, "0": 0}),
    ("decimal(65,30)", "varchar", {"-" + "9" * 35: "-" + "9" * 35 + "." + "0" * 30, "0.5": "0.5" + "0" * 29}),
    ("float", "float", {"16777216": 16777216, "1.2345678": Decimal("1.2345678")}),
    ("float(7,2)", "float", {"1.25": Decimal("1.25")}),
    (
        "double",
        "double",
        {"0.30000000000000004e0": Decimal("0.30000000000000004"), "1e300": Decimal("1e300")},
    ),
    ("bit(1)", "boolean", {"1": True, "0": False}),
    ("bit(10)", "ubigint", {"513": 513}),
    ("bit(64)", "ubigint", {str(2**64 - 1): 2**64 - 1}),
    ("year", "smallint", {"0": 0, "2155": 2155}),
    ("date", "date", {"'9999-12-31'": "9999-12-31", "'0001-01-01'": "0001-01-01"}),
    (
        "date",
        "varchar",
        {"'0000-00-00'": "0000-00-00", "'2027-02-00'": "2027-02-00", "'2027-01-02'": "2027-01-02"},
    ),
    ("datetime(3)", "timestamp", {"'2027-01-02 03:04:05.678'": "2027-01-02T03:04:05.678"}),
    ("datetime", "varchar", {"'0000-00-00'": "0000-00-00 00:00:00", "'2027-02-30'": "2027-02-30 00:00:00"}),
    ("timestamp(6) NULL", "timestamptz", {"'2028-02-29 12:00:00.000001'": "2028-02-29T10:00:00.000001Z"}),
    (
        "timestamp NULL",
        "varchar",
        {"0": "0000-00-00 00:00:00", "'2027-01-02 02:00:00'": "2027-01-02 00:00:00"},
    ),
    ("time", "time", {"'23:59:59'": "23:59:59", "0": "00:00:00"}),
    ("time(6)", "varchar", {"'-01:02:03.000004'": "-01:02:03.000004", "'838:59:59'": "838:59:59.000000"}),
    ("time(1)", "varchar", {"'-00:00:00.1'": "-00:00:00.1", "'-100:00:01'": "-100:00:01.0"}),
    ("char(100)", "varchar", {"'é 😀  '": "é 😀", "''": ""}),
    ("varchar(300)", "varchar", {"repeat('x', 300)": "x" * 300, r"'a\0\\\n '": "a\0\\\n "}),
    ("mediumtext", "varchar", {"repeat('é', 40000)": "é" * 40000}),
    ("varchar(9) CHARSET latin1", "varchar", {"'€é'": "€é", "x'81'": "\x81", "'a'": "a"}),
    ("char(9) CHARSET utf16", "varchar", {"'a😀 '": "a😀"}),
    ("text CHARSET sjis", "varchar", {"'日本'": "日本", "''": ""}),
    ("text CHARSET koi8r", "varchar", {"'Привет'": "Привет"}),
    ("binary(4)", "blob", {"x'0100'": "AQAAAA==", "''": "AAAAAA=="}),
    ("blob", "blob", {"x'ff00'": "/wA=", "''": ""}),
    ("point", "blob", {"point(0, 0)": "AAAAAAEBAAAAAAAAAAAAAAAAAAAAAAAAAA=="}),
    (
        r"enum('a,b','it''s','c\\d','é') CHARSET latin1",
        "varchar",
        {"1": "a,b", "2": "it's", "3": "c\\d", "4": "é"},
    ),
    ("enum('x')", "varchar", {"'no such'": ""}),
    (f"set({', '.join(repr(f's{n}') for n in range(64))})", "varchar", {"''": "", "'s63,s0'": "s0,s63"}),
    ("json", "json", {"""'{"a": [1, null, "é"]}'""": {"a": [1, None, "é"]}, "'[]'": []}),
]
OWN = {
    "mariadb": [
        (
            "uuid",
            "uuid",
            {
                f"'{text}'": text
                for text in ("123e4567-e89b-12d3-a456-426655440000", "0b9c2f6e-5d1a-4c3b-8e7f-2a6d4c8b1e90")
            },
        ),
        ("inet4", "varchar", {"'192.0.2.0'": "192.0.2.0"}),
        (
            "inet6",
            "varchar",
            {f"'{text}'": text for text in ("2001:db8::", "::ffff:192.0.2.1", "1::3:4:5:6:7:8", "::1")},
        ),
        ("text COMPRESSED", "varchar", {"repeat('ab', 500)": "ab" * 500, "'a'": "a", "''": ""}),
        ("varchar(255) COMPRESSED CHARSET latin1", "varchar", {"repeat('é', 255)": "é" * 255, "'a'": "a"}),
    ],
    "mysql": [("vector(1)", "blob", {"string_to_vector('[1]')": "AACAPw=="})],
}


@pytest.mark.parametrize("metadata", ["MINIMAL", "FULL"])
def test_every_type(pipeline, db, rtdw, server, setting, metadata):
    setting("binlog_row_metadata", metadata)
    setting("time_zone", "+02:00")
    columns = COMMON + OWN[server.flavour] * (server.version >= (9, 0))
    cases = [[*values.items(), *[("NULL", None)] * 5][:5] for _, _, values in columns]

    def insert(first):
        rows = (f"({first + row}, {', '.join(case[row][0] for case in cases)})" for row in range(5))
        return f"INSERT INTO t VALUES {', '.join(rows)}"

    declarations = ", ".join(f"c{index} {declared}" for index, (declared, _, _) in enumerate(columns))
    lenient = "SET sql_mode = 'ALLOW_INVALID_DATES'"
    db.execute(lenient, f"CREATE TABLE t (id int PRIMARY KEY, {declarations})", insert(0))
    [*_, schema] = (line for line in pipeline.sync().lines if line["_op"] == "schema")
    assert list(schema["columns"].values())[1:] == [type_ for _, type_, _ in columns]
    db.execute(lenient, insert(10), insert(20), "UPDATE t SET id = id + 10 WHERE id >= 20")
    assert pipeline.sync().truncated == []
    _, *loaded = zip(*rtdw.rows("FROM t ORDER BY id"), strict=True)
    for (declared, _, _), case, values in zip(columns, cases, loaded, strict=True):
        assert list(values) == [expected for _, expected in case] * 3, declared
    pipeline.sync("--resync")  # it finds no difference, so it adds no version
    assert rtdw.value("SELECT count(*) FROM history.t WHERE id < 20 OR id >= 30") == 15


@only_on("mysql")
def test_a_value_that_outgrows_its_type_later(pipeline, db, rtdw):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, day date); INSERT INTO t VALUES (1, '2027-01-02')")
    pipeline.sync()
    db.execute("SET sql_mode = ''; INSERT INTO t VALUES (2, '0000-00-00')")
    pipeline.sync()
    assert rtdw.rows("FROM t ORDER BY id") == [(1, "2027-01-02"), (2, "0000-00-00")]


def test_random_decimals_and_times_print_as_the_server_prints_them(pipeline, db):
    chance = random.Random(7)

    def digits(most):
        return "".join(chance.choices("0019", k=chance.randint(0, most)))

    def decimal(whole, scale):
        return lambda: f"{chance.choice('+-')}0{digits(whole)}.{digits(scale)}0"

    def time():
        return (
            f"'{chance.choice(['', '-'])}{chance.choice([0, 1, 99, 837])}:00:0{digits(1) or 0}.{digits(5)}0'"
        )

    sizes = [(chance.randint(1, 35), chance.randint(0, 30)) for _ in range(30)]
    makers = {f"decimal({whole + scale},{scale})": decimal(whole, scale) for whole, scale in sizes}
    makers |= {f"time({scale})": time for scale in range(7)}
    names = [f"c{index}" for index in range(len(makers))]
    rows = [f"({', '.join(make() for make in makers.values())})" for _ in range(100)]
    insert = f"INSERT INTO t ({', '.join(names)}) VALUES {', '.join(rows)}"
    declarations = ", ".join(map(" ".join, zip(names, makers, strict=True)))
    db.execute(
        f"CREATE TABLE t (id int PRIMARY KEY AUTO_INCREMENT, {declarations}) PARTITION BY HASH (id)", insert
    )
    pipeline.sync()
    db.execute("TRUNCATE t", insert)
    logged = [tuple(map(line.get, names)) for line in pipeline.sync().lines if line["_op"] == "insert"]
    assert logged == db.rows(f"SELECT {', '.join(f'concat({name})' for name in names)} FROM t ORDER BY id")


def test_labels_that_the_catalog_cannot_show(pipeline, db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, mood enum('😀', 'ok'))")
    pipeline.sync()
    db.execute("INSERT INTO t VALUES (1, 1), (2, 2)")
    pipeline.sync()
    pipeline.assert_equal("t")


def test_generated_hidden_and_many_columns(pipeline, db, rtdw, server):
    many = ", ".join(f"c{n} tinyint DEFAULT {n % 100 or 'NULL'}" for n in range(300))
    hidden = "UNIQUE (note)" if server.is_mariadb else "INDEX ((a + 5))"
    db.execute(
        "CREATE TABLE t (a int, twice int AS (a * 2) VIRTUAL, next int AS (a + 1) STORED,"
        f" unseen int DEFAULT 3 INVISIBLE, note text, {many}, {hidden})",
        "INSERT INTO t (a) VALUES (1), (2)",
    )
    pipeline.sync()
    db.execute("INSERT INTO t (a) VALUES (3); UPDATE t SET a = 10 WHERE a = 1; DELETE FROM t WHERE a = 2")
    assert pipeline.sync().truncated == []
    assert rtdw.rows("SELECT a, twice, next, unseen, c200, c299 FROM t ORDER BY a") == [
        (3, 6, 4, 3, None, 99),
        (10, 20, 11, 3, None, 99),
    ]


@only_on("mysql")
def test_json_from_the_log_is_the_text_that_select_gives(pipeline, db, rtdw):
    chance = random.Random(5)
    doubles = [struct.unpack("<d", struct.pack("<Q", chance.getrandbits(62)))[0] for _ in range(50)]
    doubles += [
        sign * digits * 10.0**power
        for power in range(-20, 22)
        for digits in (1, 1.5, 1 / 3)
        for sign in (1, -1)
    ]
    documents = [
        *doubles,
        [0.0, -0.0, 32767, -32768, 65535, 2**31, -(2**31), 2**63, -(2**63), 2**64 - 1, True, False, None],
        {"": {}, "long key": [[], {"a": '\x00\x1f\x7f\b\f"\\/😀'}], "b": "x" * 200},
        {"large": ["y" * 70_000, 70_000, {"n": -1}]},
    ]
    values = [f"CONVERT(x'{json.dumps(each).encode().hex()}' USING utf8mb4)" for each in documents]
    values.append(
        "json_array(-1.50, 0.001, DATE '2027-01-02', TIME '-100:00:01.5', TIMESTAMP '2027-01-02 03:04:05',"
        " x'00ff', CAST(repeat('z', 100) AS BINARY))"
    )
    db.execute("CREATE TABLE t (id int PRIMARY KEY AUTO_INCREMENT, j json)")
    pipeline.sync()
    db.execute(f"INSERT INTO t (j) VALUES ({'), ('.join(values)})")
    assert pipeline.sync().truncated == []
    assert rtdw.rows("SELECT id, j::VARCHAR FROM t ORDER BY id") == db.rows("SELECT * FROM t ORDER BY id")
    db.execute("SET binlog_row_value_options = PARTIAL_JSON", "UPDATE t SET j = json_replace(j, '$.b', 'c')")
    pipeline.sync()
    assert rtdw.rows("SELECT id, j::VARCHAR FROM t ORDER BY id") == db.rows("SELECT * FROM t ORDER BY id")
