"""A small table of awkward values, and the SQL that is tried on it."""

from pathlib import Path

COLUMNS = {
    "id": "integer",
    "i": "integer",
    "j": "bigint",
    "u": "ubigint",
    "d": "decimal(9,3)",
    "f": "double",
    "b": "boolean",
    "s": "text",
    "day": "date",
    "naive": "timestamp",
    "instant": "timestamptz",
    "ref": "uuid",
    "gap": "interval",
    "list": "integer[]",
    "forever": "date",
    "a `b": "blob",
}
VALUES = {
    "id": [1, 2, 3, 4, 5],
    "i": [7, -7, 0, None, 7],
    "j": [2, 2, None, 0, "9007199254740993"],
    "u": ["18446744073709551614", 1, 0, None, 5],
    "d": ["2.500", "-2.505", "0.001", None, "10.100"],
    "f": [2.5, -0.3, "NaN", None, 1.005],
    "b": [True, False, None, True, True],
    "s": ["Straße\\", "\u00a0 ΟΔΟΣ İ ", "🙂!a'${x}", None, ""],
    "day": ["2024-01-31", "1500-03-01", "2027-01-03", None, "2020-12-31"],
    "naive": ["2022-03-13T02:30:59.999999", "1969-12-31T23:59:59.5", "2024-03-31T00:00:00", None, None],
    "instant": ["2022-11-06T06:30:00Z", "2022-11-06T07:30:00Z", "2027-01-01T01:00:00.000001Z", None, None],
    "ref": ["ffffffff-0000-0000-0000-111111111111", "00000000-0000-0000-0000-00000000000a", None, None, None],
    "gap": ["1 month", "30 days", None, None, None],
    "list": [[1, None], [], None, None, None],
    "forever": ["infinity", "2020-01-01", None, None, None],
    "a `b": ["AP8=", "", None, None, None],
}


def statements(name):
    return (Path(__file__).parent / f"{name}.sql").read_text().split("\n", 1)[1].split(";\n")[:-1]


def publish(rtdw):
    """In two runs, so that some files lack a column."""
    rows = [dict(zip(VALUES, row, strict=True)) for row in zip(*VALUES.values(), strict=True)]
    first = [
        {"_op": "schema", "key": ["id"], "columns": COLUMNS},
        {"_op": "schema", "_table": "empty", "key": [], "columns": {"n": "integer"}},
        {"id": 1},
        *rows[:4],
    ]
    for lines in (first, [rows[4] | {"late": "x"}]):
        rtdw.load(lines, "--table=t")
        rtdw.run("sweep", "--publish", "the [lake] 100%")
