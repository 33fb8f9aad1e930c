"""Any SQLite column can hold any value. Each must arrive as it is, in the most useful type that holds all."""

from decimal import Decimal as D

import pytest

from tests.sqlite_app import App, snapshots

# The declared type, values as SQL, the warehouse's type, and the values as it spells them.
COLUMNS = [
    ("INTEGER", ["1", "-9223372036854775808"], "bigint", ["1", "-9223372036854775808"]),
    ("INTEGER", ["1", "'n/a'"], "varchar", ["1", "n/a"]),
    ("INTEGER", ["1", "2.5"], "decimal(20,1)", ["1.0", "2.5"]),
    ("INTEGER", ["9007199254740993", "1e300"], "varchar", ["9007199254740993", "1e+300"]),
    ("REAL", ["0.1 + 0.2", "-9e999"], "double", ["0.30000000000000004", "-inf"]),
    ("REAL", ["2", "''"], "varchar", ["2.0", ""]),
    ("NUMERIC(10,2)", ["19.9", "2"], "decimal(10,2)", ["19.90", "2.00"]),
    ("NUMERIC(10,2)", ["1.5", "0.1 + 0.2"], "decimal(25,17)", ["1.50000000000000000", "0.30000000000000004"]),
    ("DECIMAL(4,2)", ["1.5", "123456"], "decimal(8,2)", ["1.50", "123456.00"]),
    ("NUMERIC(10,2)", ["1.5", "'free'"], "varchar", ["1.5", "free"]),
    ("NUMERIC", ["9007199254740993", "1e-7"], "decimal(25,7)", ["9007199254740993.0000000", "0.0000001"]),
    ("NUMERIC", ["9007199254740993", "9e999"], "varchar", ["9007199254740993", "inf"]),
    ("BOOLEAN", ["TRUE", "FALSE"], "boolean", ["true", "false"]),
    ("BOOLEAN", ["1", "2"], "bigint", ["1", "2"]),
    ("DATE", ["'2024-02-29'", "NULL"], "date", ["2024-02-29", None]),
    ("DATE", ["'2024-02-29'", "'2023-02-29'"], "varchar", ["2024-02-29", "2023-02-29"]),
    (
        "DATETIME",
        ["'2024-01-01 10:00:00'", "'2024-01-01T10:00:00.5'"],
        "timestamp",
        ["2024-01-01 10:00:00", "2024-01-01 10:00:00.5"],
    ),
    (
        "DATETIME",
        ["'2024-01-01 10:00'", "'2024-01-01T10:00:00+02:00'"],
        "timestamptz",
        ["2024-01-01 10:00:00+00", "2024-01-01 08:00:00+00"],
    ),
    (
        "DATETIME",
        ["'2024-01-01T10:00'", "'2024-01-01 10:00:00.123456789'"],
        "varchar",
        ["2024-01-01T10:00", "2024-01-01 10:00:00.123456789"],
    ),
    ("DATETIME", ["1700000000", "0"], "bigint", ["1700000000", "0"]),
    ("TEXT", ["'00501'", "'a' || char(0) || '😀'"], "varchar", ["00501", "a\0😀"]),
    ("TEXT", ["'a'", "CAST(x'ff41' AS TEXT)"], "varchar", ["a", "X'FF41'"]),
    ("BLOB", ["x'00ff'", "x''"], "blob", ["\\x00\\xFF", ""]),
    ("BLOB", ["x'00ff'", "'text'"], "varchar", ["X'00FF'", "text"]),
    ("JSON", ["'{\"a\":[1]}'", "7"], "json", ['{"a":[1]}', "7"]),
    ("JSON", ["'{}'", "'{broken'"], "varchar", ["{}", "{broken"]),
    ("", ["1", "2"], "bigint", ["1", "2"]),
    ("", ["NULL", "0.5"], "double", [None, "0.5"]),
    ("", ["1.5", "'x'"], "varchar", ["1.5", "x"]),
]
CREATE = (
    f"CREATE TABLE t (id INTEGER PRIMARY KEY, {', '.join(f'c{n} {c[0]}' for n, c in enumerate(COLUMNS))})"
)


def insert(row):
    return f"INSERT INTO t VALUES ({row}, {', '.join(column[1][row] for column in COLUMNS)})"


def assert_as_listed(app):
    spelled = zip(*app.rtdw.rows("SELECT COLUMNS('^c')::VARCHAR FROM t ORDER BY id"), strict=True)
    found = zip(list(app.types("t").values())[1:], map(list, spelled), strict=True)
    assert [
        (type_.replace("timestamp with time zone", "timestamptz"), values) for type_, values in found
    ] == [column[2:] for column in COLUMNS]


def test_values_in_a_snapshot(rtdw):
    app = App(rtdw)
    app.install(f"{CREATE}; {insert(0)}; {insert(1)}")
    assert_as_listed(app)


def test_values_that_arrive_one_by_one(rtdw):
    app = App(rtdw)
    app.install(CREATE)
    for row in range(2):
        app.run(insert(row))
        app.sync()
    assert_as_listed(app)


def test_widening_needs_no_snapshot(rtdw):
    app = App(rtdw)
    app.install("CREATE TABLE t (n INT, price NUMERIC(4,2), data BLOB); INSERT INTO t VALUES (1, 1.5, x'00')")
    app.run("INSERT INTO t VALUES ('n/a', 0.125, x'ff'); UPDATE t SET price = 2 WHERE n = 1")
    assert not snapshots(app.sync())
    assert rtdw.rows("SELECT n, price, hex(data) FROM t ORDER BY n") == [
        ("1", 2, "00"),
        ("n/a", D("0.125"), "FF"),
    ]


def test_a_misfit_late_in_a_snapshot(rtdw):
    app = App(rtdw)
    app.install("""
        CREATE TABLE t (id INTEGER PRIMARY KEY, price NUMERIC(10,2), padding TEXT);
        WITH RECURSIVE n (i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n WHERE i < 60)
        INSERT INTO t SELECT i, iif(i < 60, 1.5, 'free'), hex(zeroblob(50000)) FROM n
    """)
    assert rtdw.rows("SELECT price, count(*) FROM t GROUP BY 1 ORDER BY 1") == [("1.5", 59), ("free", 1)]


def test_rows_that_a_key_would_merge_stay_apart(rtdw):
    app = App(rtdw)
    app.install("""
        CREATE TABLE nulls (k TEXT PRIMARY KEY, v INT); INSERT INTO nulls VALUES ('a', 1);
        CREATE TABLE classes (k PRIMARY KEY, v INT); INSERT INTO classes VALUES (1, 1);
        CREATE TABLE texts (k PRIMARY KEY, v INT); INSERT INTO texts VALUES ('1', 1);
        CREATE TABLE times (k DATETIME PRIMARY KEY, v INT);
        INSERT INTO times VALUES ('2024-01-01 00:00:00', 1);
    """)
    app.run("""
        INSERT INTO nulls VALUES (NULL, 2), (NULL, 3); INSERT INTO classes VALUES ('1', 2);
        INSERT INTO texts VALUES (1, 2); INSERT INTO times VALUES ('2024-01-01T00:00:00', 2);
    """)
    app.sync()
    app.run("UPDATE nulls SET v = 4 WHERE v = 3; UPDATE classes SET v = 5 WHERE v = 1")
    app.sync()
    app.assert_mirrored("nulls", "times")
    assert rtdw.rows("FROM classes UNION ALL FROM texts ORDER BY v") == [
        ("1", 1),
        ("1", 2),
        ("1", 2),
        ("1", 5),
    ]


def test_a_key_is_given_up_after_rows_were_sent_under_it(rtdw):
    app = App(rtdw)
    app.install("CREATE TABLE t (k TEXT PRIMARY KEY, flag BOOLEAN); INSERT INTO t VALUES ('first', 1)")
    app.run("""
        WITH RECURSIVE n (i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n WHERE i < 21000)
        INSERT INTO t SELECT i, 1 FROM n;
        INSERT INTO t VALUES (NULL, 2), (NULL, 2);
    """)
    app.sync()
    assert rtdw.rows("SELECT count(*), count(k), sum(flag) FROM t") == [(21003, 21001, 21005)]


@pytest.mark.parametrize("encoding", ["UTF-8", "UTF-16le"])
def test_one_odd_value_among_many_changes(rtdw, encoding):
    cases = [
        ("INT", "7", "7.5", "7.5"),
        ("INT", "7", "-9223372036854775808", "-9223372036854775808"),
        ("INT", "7", "x'1331'", "X'1331'"),  # as JSONB, this is the number 1
        ("TEXT", "'é'", "x'00'", "X'00'"),
        ("TEXT", "NULL", "'\"' || char(10, 0, 128512)", '"\n\0😀'),
        ("", "'7'", "0.1 + 0.2", "0.30000000000000004"),
        ("INT", "7", "'7 '||'x'", "7 x"),
        *[("TEXT", "'a'", "CAST(x'ff' AS TEXT)", "X'FF'")] * (encoding == "UTF-8"),
    ]
    app = App(rtdw, encoding=encoding)
    app.install(
        ";".join(f"CREATE TABLE t{n} (id INTEGER PRIMARY KEY, v {c[0]})" for n, c in enumerate(cases))
    )
    for n, (_, usual, odd, _) in enumerate(cases):
        app.run(f"""
            WITH RECURSIVE n (i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n WHERE i < 300)
            INSERT INTO t{n} SELECT i, iif(i = 250, {odd}, {usual}) FROM n
        """)
    assert not snapshots(app.sync())
    picks = ", ".join(f"(SELECT v::VARCHAR FROM t{n} WHERE id = 250) AS v{n}" for n in range(len(cases)))
    assert rtdw.rows(f"SELECT {picks}") == [tuple(case[3] for case in cases)]
