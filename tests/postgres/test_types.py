"""Every type is exact, and the same from a snapshot and from the log."""

from decimal import Decimal

from psycopg.sql import Literal

ODD_TEXT = '\ufeffquote " comma , back \\ tab \t line \n return \r bell \a é 😀'
# A column's declaration, its type in the warehouse, and values: each as it is written and, if that differs,
# as the warehouse prints it.
CASES = [
    ("boolean", "BOOLEAN", ["true", "false"]),
    ("smallint", "SMALLINT", ["-32768"]),
    ("integer", "INTEGER", ["2147483647"]),
    ("bigint", "BIGINT", ["-9223372036854775808", "9007199254740993"]),
    ("oid", "UINTEGER", ["4294967295"]),
    ("real", "FLOAT", ["0.1", "3.4028235e+38", "1e-45", ("NaN", "nan")]),
    ("float8", "DOUBLE", ["0.30000000000000004", "5e-324", "-0.0", ("-Infinity", "-inf"), ("NaN", "nan")]),
    ("numeric(12,2)", "DECIMAL(12,2)", ["19.90", "-0.01"]),
    ("numeric(38,10)", "DECIMAL(38,10)", ["9" * 28 + "." + "9" * 10, "0.0000000001"]),
    ("numeric", "DECIMAL(18,4)", [("1", "1.0000"), "-0.1234", ("12345678901234", "12345678901234.0000")]),
    ("money", "DECIMAL(19,2)", ["-92233720368547758.08", "1234.50"]),
    ("text", "VARCHAR", [ODD_TEXT, "", "NULL", "\\N", "\\."]),
    ("char(3)", "VARCHAR", [("a", "a  ")]),
    ("bytea", "BLOB", [("\\x00ff41", "\\x00\\xFFA"), ""]),
    ("uuid", "UUID", ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"]),
    ("json", "JSON", ['{"a": 1.10, "a": [12345678901234567890123]}', "null", '"text"']),
    ("jsonb", "JSON", ['{"é": {}}']),
    ("date", "DATE", ["2024-02-29", "infinity", "-infinity", ("0044-03-15 BC", "0044-03-15 (BC)")]),
    (
        "timestamp",
        "TIMESTAMP",
        ["2024-02-29 23:59:59.999999", "infinity", ("0044-03-15 12:00 BC", "0044-03-15 (BC) 12:00:00")],
    ),
    (
        "timestamptz",
        "TIMESTAMP WITH TIME ZONE",
        [("2024-01-01 05:30+05:30", "2024-01-01 00:00:00+00"), "-infinity", "12345-01-01 00:00:00+00"],
    ),
    ("time", "TIME", ["24:00:00", "01:02:03.000004"]),
    ("timetz", "TIME WITH TIME ZONE", ["01:02:03.5-03:30"]),
    ("interval", "INTERVAL", ["-1 year -2 months 3 days -04:05:06.789", "100:00:00"]),
    ("integer[]", "INTEGER[]", [("{1,NULL,-3}", "[1, NULL, -3]"), ("{}", "[]")]),
    ("bigint[]", "BIGINT[]", [("{9007199254740993}", "[9007199254740993]")]),
    ("boolean[]", "BOOLEAN[]", [("{t,f}", "[true, false]")]),
    ("text[]", "VARCHAR[]", [('{a,"NULL",NULL,"","b,c"}', "[a, 'NULL', NULL, '', 'b,c']")]),
    ("mood[]", "VARCHAR[]", [("{glad}", "[glad]")]),
    ("mood", "VARCHAR", ["glad"]),
    ("price", "DECIMAL(6,2)", ["1.50"]),
    ("int4range", "VARCHAR", ["[1,5)", "empty"]),
    ("inet", "VARCHAR", ["192.0.2.1/24"]),
    ("point", "VARCHAR", ["(1.5,2)"]),
    ("box[]", "VARCHAR", ["{(1,1),(0,0);(2,2),(1,1)}"]),
    ("bit varying", "VARCHAR", ["0010"]),
]
# A declaration, an ordinary value, and one that only text holds.
MISFITS = [
    ("numeric(12,2)", "1.50", "NaN"),
    ("numeric", "1.5", "1" * 25 + "." + "2" * 25),
    ("numeric", "1.50", "-Infinity"),
    ("integer[]", "{1,2}", "{{1,2},{3,4}}"),
    ("text[]", "{a}", "[0:1]={a,b}"),
    ("date[]", "{2024-01-01}", '{"0044-03-15 BC"}'),
    ("timestamp", "2024-01-01 00:00:00", "294276-12-31 23:59:59"),
    ("json", "{}", "[" * 3000 + "]" * 3000),
]


def literal(value):
    return Literal(value).as_string()


def test_values_are_exact_whatever_the_servers_settings(pipeline, db, rtdw):
    columns = [f"c{number}" for number in range(len(CASES))]
    pairs = [[each if isinstance(each, tuple) else (each, each) for each in values] for _, _, values in CASES]
    rows = [[values[row] if row < len(values) else (None, None) for values in pairs] for row in range(6)]
    declared = ", ".join(f"{name} {case[0]}" for name, case in zip(columns, CASES, strict=True))
    db.execute(
        "CREATE TYPE mood AS ENUM ('glad'); CREATE DOMAIN price AS numeric(6,2)",
        f"CREATE TABLE samples (id int PRIMARY KEY, {declared})",
        *(
            f"INSERT INTO samples VALUES ({number}, {', '.join(literal(sent) for sent, _ in row)})"
            for number, row in enumerate(rows)
        ),
        "CREATE TABLE logged (LIKE samples INCLUDING ALL); CREATE TABLE bag (LIKE samples)",
        "ALTER TABLE bag REPLICA IDENTITY FULL; INSERT INTO bag TABLE samples",
        *(
            f"ALTER DATABASE {db.name} SET {setting}"
            for setting in (
                "DateStyle = 'German, DMY'",
                "TimeZone = 'Asia/Kathmandu'",
                "IntervalStyle = sql_standard",
                "bytea_output = escape",
                "extra_float_digits = -5",
            )
        ),
    )
    pipeline.sync()
    db.execute("INSERT INTO logged TABLE samples", "UPDATE bag SET id = id + 10")
    assert not pipeline.sync().truncated

    printed = ", ".join(f"{name}::VARCHAR AS {name}" for name in columns)
    for table in ("samples", "logged", "bag"):
        found = rtdw.rows(f"SELECT {printed} FROM {table} ORDER BY id")
        assert found == [tuple(shown for _, shown in row) for row in rows], table
    typed = ", ".join(f"typeof({name}) AS {name}" for name in columns)
    assert rtdw.rows(f"SELECT DISTINCT {typed} FROM logged") == [tuple(case[1] for case in CASES)]


def test_the_elements_of_a_text_array_are_exact(pipeline, db, rtdw):
    elements = [ODD_TEXT, "\ufeff", "{", "NULL", None, "\\", '"', " ", "a\\nb"]
    db.execute("CREATE TABLE lists (first text PRIMARY KEY, items text[])")
    with db.connect() as connection:
        connection.execute("INSERT INTO lists VALUES (%s, %s)", ["\ufeffmark", elements])
    pipeline.sync()
    assert rtdw.rows("SELECT * FROM lists") == [("\ufeffmark", elements)]


def test_a_column_turns_to_text_for_a_value_that_nothing_else_holds(pipeline, db, rtdw):
    declared = ", ".join(f"c{number} {case[0]}" for number, case in enumerate(MISFITS))
    usual, odd = (tuple(case[place] for case in MISFITS) for place in (1, 2))
    db.execute(
        f"CREATE TABLE logged ({declared}); ALTER TABLE logged REPLICA IDENTITY FULL",
        f"INSERT INTO logged VALUES ({', '.join(map(literal, usual))})",
        # The odd row comes blocks after the first.
        "CREATE TABLE copied AS"
        " SELECT logged.*, repeat('x', 1000) AS pad FROM logged, generate_series(1, 5000)",
        "ALTER TABLE copied REPLICA IDENTITY FULL",
        f"INSERT INTO copied VALUES ({', '.join(map(literal, odd))})",
    )
    pipeline.sync()
    assert rtdw.value("SELECT c0 + c1 FROM logged") == Decimal("3.00")
    deep = "REPLACE (c7::varchar AS c7)"  # it stays json under a Python that can parse it
    assert rtdw.rows(f"SELECT * EXCLUDE (pad) {deep}, count(*) AS n FROM copied GROUP BY ALL ORDER BY n") == [
        (*odd, 1),
        (*usual, 5000),
    ]
    db.execute(f"INSERT INTO logged VALUES ({', '.join(map(literal, odd))})")
    pipeline.sync()
    assert set(rtdw.rows(f"SELECT * {deep} FROM logged")) == {usual, odd}
    db.execute("DELETE FROM logged WHERE c0 = 1.5")
    assert not pipeline.sync().truncated
    assert rtdw.rows(f"SELECT * {deep} FROM logged") == [odd]


def test_a_numeric_with_no_size_grows_with_its_values(pipeline, db):
    db.execute(
        "CREATE TABLE sums (id numeric PRIMARY KEY, total numeric); INSERT INTO sums VALUES (1, 5), (2, 6)"
    )
    pipeline.sync()
    db.execute("INSERT INTO sums VALUES (1.5, 1 / 3.0)", "UPDATE sums SET total = 1e15 WHERE id = 1")
    assert not pipeline.sync().truncated
    db.execute("DELETE FROM sums WHERE id = 2")
    assert not pipeline.sync().truncated
    pipeline.assert_equal("sums")
